"""The prompts of Kimi K3 and K3.1, as the publisher's encoder makes them. Histories that it refuses are served too."""

import json
from typing import Any

from mlaserve.server.text.history import Turn, order_results
from mlaserve.server.text.markups import xtml
from mlaserve.server.text.markups.xtml import FRAME, close_tag, open_tag
from mlaserve.server.text.prompt_formats.base import EncoderFormat, PromptInput, PromptSources, ThinkTags
from mlaserve.server.text.prompt_formats.efforts import known_effort
from mlaserve.server.text.prompt_formats.kimi_k3_texts import read_efforts, read_notice, read_tools_text
from mlaserve.server.text.tools import Call

_DEFAULT_EFFORT = "max"  # set by the publisher's tokenizer, which calls the encoder


class KimiK3Format(EncoderFormat):
    model_name = "Kimi K3"
    encoder_name = "encoding_k3.py"
    markup_name = "kimi_k3"
    tokens = (xtml.OPEN, xtml.CLOSE, xtml.SEP, xtml.END_OF_MESSAGE)
    think_tags = ThinkTags(FRAME.think_open, FRAME.think_close)

    def __init__(self, sources: PromptSources) -> None:
        super().__init__(sources)
        encoder = self._encoder
        self._tools_text = encoder.needed_for("tools", "tools", lambda: read_tools_text(encoder))
        self._efforts = encoder.needed_for(
            "reasoning",
            "reasoning_effort",
            lambda: (read_efforts(encoder), read_notice(encoder, "thinking-effort", has_value=True)),
        )
        self._choice_texts = encoder.needed_for(
            "a tool_choice",
            "tool_choice",
            lambda: {case: read_notice(encoder, "tool-choice", case) for case in ("required", "none")},
        )
        self._answer_texts = encoder.needed_for(
            "a JSON format",
            "response_format",
            lambda: (
                read_notice(encoder, "response-format", "json_object"),
                read_notice(encoder, "response-format", "json_schema", has_value=True),
            ),
        )

    def _render(self, given: PromptInput) -> str:
        thinks = given.variables.get("thinking") is not False
        pieces = [*self._notices_before(given, thinks), *self._turns(given.turns, thinks), *self._notices_after(given)]
        if given.opens_reply:
            pieces += [open_tag("message", role="assistant"), FRAME.think_open if thinks else FRAME.answer_open]
        return "".join(pieces)

    def _notices_before(self, given: PromptInput, thinks: bool) -> list[str]:
        notices = []
        if given.functions:
            tools = [{"type": "function", "function": function} for function in given.functions]
            notices.append(_notice("tool-declare", self._tools_text().fill(self._json(tools))))
        if thinks:
            known, text = self._efforts()
            asked = given.variables.get("thinking_effort") or given.variables.get("reasoning_effort")
            notices.append(_notice("thinking-effort", text.fill(known_effort(asked or _DEFAULT_EFFORT, known))))
        return notices

    def _notices_after(self, given: PromptInput) -> list[str]:
        notices = []
        if given.functions and given.tool_choice in ("required", "none"):
            notices.append(_notice("tool-choice", self._choice_texts()[given.tool_choice].fill()))
        if answer := given.json_answer:
            any_object, with_schema = self._answer_texts()
            text = any_object.fill() if answer.schema is None else with_schema.fill(self._json(answer.schema))
            notices.append(_notice("response-format", text))
        return notices

    def _turns(self, turns: list[Turn], thinks: bool) -> list[str]:
        messages = []
        calls: list[Call] = []  # of the latest reply
        places: dict[str | None, int] = {}  # of those calls, by their ids
        results = 0  # since that reply
        for turn in order_results(turns):
            attributes = {"name": turn.name} if turn.name else {}
            body = self._content(turn)
            if turn.role == "assistant":
                calls = turn.calls
                places = {call.id: place for place, call in enumerate(calls)}
                results = 0
                body = self._reply(turn, body, thinks)
            elif turn.role == "tool":
                place = places.get(turn.call_id, results) if len(places) == len(calls) else results
                results += 1
                attributes = {
                    "tool": calls[place].name if place < len(calls) else turn.name or "",
                    "index": f"{results}",
                }
            values = {key: self._alone(self.tool_format.spell(value)) for key, value in attributes.items()}
            messages.append(_message(body, role=turn.role, **values))
        return messages

    def _reply(self, turn: Turn, content: str, thinks: bool) -> str:
        reasoning = self._escape.text(turn.reasoning) if turn.reasoning and turn.reasoning.strip() else ""
        thought = FRAME.think_open + reasoning + FRAME.think_close if thinks else ""
        calls = self.tool_format.write(turn.calls, self._alone) if turn.calls else ""
        return thought + FRAME.answer_open + content + FRAME.answer_close + calls

    def _alone(self, text: str) -> str:
        """The encoder tokenizes an attribute's value by itself, so no token joins it to the quotes around it."""
        return self._escape.cut + self._escape.text(text) + self._escape.cut

    def _json(self, value: Any) -> str:
        return self._escape.text(json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True))


def _message(body: str, **attributes: str) -> str:
    return open_tag("message", **attributes) + body + close_tag("message") + xtml.END_OF_MESSAGE


def _notice(kind: str, text: str) -> str:
    return _message(text.strip(), role="system", type=kind)
