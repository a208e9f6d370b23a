"""From a conversation to a prompt, whatever its format, and to how the reply may reason."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from mlaserve.models.errors import ConfigError
from mlaserve.server.ipc.messages import Reasoning
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.history import Turn, read_history
from mlaserve.server.text.params import Conversation, Tool
from mlaserve.server.text.prompt_formats.base import (
    THINKING_SWITCHES,
    JsonAnswer,
    PromptFormat,
    PromptInput,
    PromptSources,
)
from mlaserve.server.text.token_cache import TokenCache

# vLLM's names. Any of them will do: the prompt format knows the tags, and a prompt shows whether one is open.
REASONING_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"),
    *("kimi_k2", "kimi_k3", "glm45", "glm47", "hy_v3", "hy_v4"),
)
_LONGEST_OPENING = 256  # of a reply in a prompt: its reasoning tags and the blanks around them


class Chat:
    def __init__(self, prompt_format: PromptFormat, sources: PromptSources) -> None:
        reasoning_parser = sources.config.reasoning_parser
        if reasoning_parser not in (None, *REASONING_PARSERS):
            names = ", ".join(REASONING_PARSERS)
            raise ConfigError(f"--reasoning-parser {reasoning_parser} is not supported; these are: {names}")
        self._prompt_format = prompt_format
        self._tokenizer = tokenizer = sources.tokenizer
        self._token_cache = TokenCache(tokenizer)
        self._escaper = sources.escape
        self._escape = sources.escape.mark
        self._defaults = _with_switches(sources.config.default_chat_template_kwargs)
        self.tool_format = prompt_format.tool_format
        self._frame = self.tool_format.frame if self.tool_format else None
        # In a frame, the answer cannot be found without finding the reasoning too.
        self.parses_reasoning = reasoning_parser is not None or self._frame is not None
        self._answer_open = self._frame.answer_open if self._frame else ""
        self._tags = tags = prompt_format.think_tags
        opening_tag = "|".join(map(re.escape, filter(None, (*tags, self._answer_open))))
        self._trailing_tags = re.compile(rf"(?:(?:{opening_tag})\s*)+\Z")
        self._turn_markers = {id for text, id in tokenizer.controls.items() if not any(text in tag for tag in tags)}

    def render(self, conversation: Conversation, answer: JsonAnswer | None = None) -> str:
        """The prompt, in which the markers that came from the caller are escaped."""
        continues = bool(conversation.continue_final_message)
        opens = not continues if conversation.add_generation_prompt is None else conversation.add_generation_prompt
        if continues and opens:
            raise RequestError("continue_final_message excludes add_generation_prompt", "continue_final_message")
        effort = {"reasoning_effort": conversation.reasoning_effort} if conversation.reasoning_effort else {}
        choice = conversation.tool_choice
        given = PromptInput(
            turns=read_history(conversation.messages),
            functions=[msgspec.to_builtins(tool.function) for tool in conversation.tools or []],
            tool_choice="named" if isinstance(choice, Tool) else choice or "auto",
            json_answer=answer,
            documents=conversation.documents,
            variables=self._defaults | _with_switches(effort | (conversation.chat_template_kwargs or {})),
            opens_reply=opens,
        )
        return self._render_unfinished(given) if continues else self._prompt_format.render(given)

    def length(self, text: str) -> int:
        return len(text) - text.count(self._escape) * len(self._escape)

    def windows(self, text: str, cache_salt: str | None) -> Iterator[list[int]]:
        if self._tokenizer.splits_exactly or self._escape in text:
            return self._token_cache.windows(text, self._escape, cache_salt)
        return self._tokenizer.windows(text)

    def reasoning(self, ids: list[int], budget: int | None, calls_allowed: bool) -> Reasoning | None:
        """How the reply to this prompt may reason; None if it will not, or if reasoning is not parsed."""
        if not self.parses_reasoning:
            if budget is not None:
                raise RequestError("a budget needs a server started with --reasoning-parser", "thinking_token_budget")
            return None
        start = next((at for at in range(len(ids), 0, -1) if ids[at - 1] in self._turn_markers), 0)
        turn = self._tokenizer.decode(ids[start:])
        opened = turn.rfind(self._tags.start)
        closed = turn.rfind(self._tags.end)
        if closed > opened or (self._frame and turn.rfind(self._answer_open) > opened):
            return None
        # Models start their calls without closing their reasoning. A mere JSON list is too weak a sign of that.
        format = self.tool_format
        interrupt = format.triggers[0] if calls_allowed and format and not format.is_list else ""
        if self._frame:  # the next element, be it the answer or the calls
            interrupt = self._frame.opener
        return Reasoning(
            start=self._tags.start, end=self._tags.end, interrupt=interrupt, open=opened >= 0, budget=budget
        )

    def _render_unfinished(self, given: PromptInput) -> str:
        """Formats trim a finished message and drop its reasoning. So they get a stand-in, and the text is put there."""
        *earlier, last = given.turns
        if last.calls:
            raise RequestError("a message with tool calls cannot be continued", "continue_final_message")
        stand_in = self._escape[::-1]
        turns = [*earlier, replace(last, parts=[stand_in], reasoning=None)]
        start, found, _ = self._prompt_format.render(replace(given, turns=turns)).partition(stand_in)
        if not found:
            raise RequestError("the chat template drops the message to be continued", "continue_final_message")
        text = self._prompt_format.part_separator(last.role).join(last.parts)
        if last.role != "assistant":
            return start + self._escaper.text(text)
        text = self._with_reasoning(last, self._escaper.text(text, self._tags))
        if text.lstrip().startswith(self._tags.start):  # in place of the empty reasoning that the format has written
            own = self._trailing_tags.search(start, max(len(start) - _LONGEST_OPENING, 0))
            start = start[: own.start()] if own else start
        return start + text

    def _with_reasoning(self, turn: Turn, content: str) -> str:
        """An unfinished reply as the model would have written it. Without content, its reasoning goes on."""
        tags = self._tags
        if content.lstrip().startswith(tags.start):
            return content
        if turn.reasoning:
            answer = tags.end + self._answer_open + content if content else ""
            return tags.start + self._escaper.text(turn.reasoning) + answer
        return tags.start + content if tags.end in content else content


def _with_switches(variables: dict[str, Any]) -> dict[str, Any]:
    """Whichever way reasoning is switched on or off, every family learns of it."""
    settings = [variables[name] for name in THINKING_SWITCHES if isinstance(variables.get(name), bool)]
    if isinstance(effort := variables.get("reasoning_effort"), str):
        settings.append(effort not in ("none", "no_think"))
    return dict.fromkeys(THINKING_SWITCHES, settings[0]) | variables if settings else variables
