"""The prompts of DeepSeek-V3.2, as its publisher's encoder makes them. Histories that it refuses are served too."""

import logging
from pathlib import Path
from typing import Any

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.history import Turn, fold_late_system, order_results
from mlaserve.server.text.markups import choose_format, dsml
from mlaserve.server.text.prompt_formats.base import PromptFormat, PromptInput, PromptSources
from mlaserve.server.text.prompt_formats.encoder_file import read_pattern
from mlaserve.server.text.tools import dump_json

logger = logging.getLogger(__name__)

_ENCODER = "encoding/encoding_dsv32.py"
_BOS = "<｜begin▁of▁sentence｜>"
_EOS = "<｜end▁of▁sentence｜>"
_USER = "<｜User｜>"
_ASSISTANT = "<｜Assistant｜>"


class DeepSeekV32Format(PromptFormat):
    def __init__(self, sources: PromptSources) -> None:
        super().__init__(sources)
        self.tool_format = choose_format(sources.config.tool_call_parser or "deepseek_v32", [])
        self._missing_tokens = [text for text in (_BOS, _EOS, _USER, _ASSISTANT) if text not in sources.tokenizer.added]
        self._constants = {
            "dsml_token": dsml.TOKEN,
            "thinking_start_token": self.think_tags.start,
            "thinking_end_token": self.think_tags.end,
        }
        self._instructions: str | None = None  # on calling tools
        if path := _encoder_path(sources):
            try:
                self._instructions = read_pattern(path, "TOOLS_SYSTEM_TEMPLATE", ["tool_schemas", *self._constants])
            except ConfigError as error:
                logger.warning("Requests with tools will be refused: %s", error)
        else:
            logger.warning("Requests with tools will be refused: %s has no %s", sources.folders[-1], _ENCODER)

    @classmethod
    def has_files(cls, sources: PromptSources) -> bool:
        return _encoder_path(sources) is not None

    def render(self, given: PromptInput) -> str:
        if self._missing_tokens:
            raise RequestError(
                f"the tokenizer has no {self._missing_tokens[0]}, so it is not DeepSeek-V3.2's: "
                "start the server with --chat-template, or use /v1/completions",
                "messages",
            )
        if given.documents:
            raise RequestError("this model's prompts have no place for documents", "documents")
        turns = order_results(fold_late_system(given.turns, otherwise="system"))
        if turns[0].role != "system":
            turns = [Turn("system", []), *turns]
        # Reasoning is shown only from the last user message on.
        last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
        thinks = given.variables.get("thinking") is True
        thinks_from = last_user if thinks else len(turns)

        pieces = [_BOS, self._content(turns[0]), self._tools(given.functions)]
        for at in range(1, len(turns)):
            pieces.append(self._turn(turns, at, thinks_from))
            if turns[at].role == "user" and (at + 1 < len(turns) or given.opens_reply):
                pieces += [_ASSISTANT, self._think_tag(at >= thinks_from)]
        if given.opens_reply and turns[-1].role in ("system", "assistant"):
            pieces += [_ASSISTANT, self._think_tag(thinks)]
        return "".join(pieces)

    def _turn(self, turns: list[Turn], at: int, thinks_from: int) -> str:
        turn = turns[at]
        if turn.role == "system":
            return self._content(turn)
        if turn.role == "user":
            return _USER + self._content(turn)
        if turn.role == "assistant":
            return self._assistant(turn, shows_reasoning=at > thinks_from)
        # The results of one turn's calls share a block, and the assistant goes on after it without a role marker.
        text = f"\n<result>{self._content(turn)}</result>"
        if turns[at - 1].role != "tool":
            text = "\n\n<function_results>" + text
        if at + 1 == len(turns) or turns[at + 1].role != "tool":
            text += "\n</function_results>\n\n" + self._think_tag(at >= thinks_from)
        return text

    def _think_tag(self, thinks: bool) -> str:
        return self.think_tags.start if thinks else self.think_tags.end

    def _content(self, turn: Turn) -> str:
        return self._escape.text(self.part_separator(turn.role).join(turn.parts))

    def _tools(self, functions: list[dict[str, Any]]) -> str:
        if not functions:
            return ""
        if self._instructions is None:
            raise RequestError(
                f"tools need the instructions in the checkpoint's {_ENCODER}, which is missing or unreadable: "
                "copy it from deepseek-ai/DeepSeek-V3.2 and restart the server",
                "tools",
            )
        schemas = self._escape.text("\n".join(map(dump_json, functions)))
        return "\n\n" + self._instructions.format(tool_schemas=schemas, **self._constants)

    def _assistant(self, turn: Turn, shows_reasoning: bool) -> str:
        tags = self.think_tags
        content = self.part_separator(turn.role).join(turn.parts)
        reasoning = turn.reasoning or ""
        if not reasoning and tags.end in content:  # as a server without a reasoning parser returned it
            reasoning, _, content = content.partition(tags.end)
            reasoning = reasoning.removeprefix(tags.start)
        shown = self._escape.text(reasoning) + tags.end if shows_reasoning else ""
        calls = "\n\n" + dsml.V32.format.write(turn.calls, self._escape.text) if turn.calls else ""
        return shown + self._escape.text(content) + calls + _EOS


def _encoder_path(sources: PromptSources) -> Path | None:
    return next((folder / _ENCODER for folder in sources.folders if (folder / _ENCODER).exists()), None)
