"""What DeepSeek's prompts share from V3.2 on."""

from typing import Any, ClassVar

from mlaserve.server.text.history import Turn
from mlaserve.server.text.markups import dsml
from mlaserve.server.text.prompt_formats.base import EncoderFormat, PromptSources
from mlaserve.server.text.tools import dump_json

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"


class DeepSeekFormat(EncoderFormat):
    tokens: ClassVar[tuple[str, ...]] = (BOS, EOS, USER, ASSISTANT)
    tools_constant: ClassVar[str]  # the encoder's name for its instructions on calling tools
    tag_fields: ClassVar[dict[str, str]] = {}  # the names of tags, where those instructions leave them open

    def __init__(self, sources: PromptSources) -> None:
        super().__init__(sources)
        self._fields = self.tag_fields | {
            "dsml_token": dsml.TOKEN,
            "thinking_start_token": self.think_tags.start,
            "thinking_end_token": self.think_tags.end,
        }
        self._tool_instructions = self._encoder.needed_for(
            "tools", "tools", lambda: self._encoder.pattern(self.tools_constant, ["tool_schemas", *self._fields])
        )

    def _think_tag(self, thinks: bool) -> str:
        return self.think_tags.start if thinks else self.think_tags.end

    def _tools(self, functions: list[dict[str, Any]]) -> str:
        if not functions:
            return ""
        schemas = self._escape.text("\n".join(map(dump_json, functions)))
        return "\n\n" + self._tool_instructions().format(tool_schemas=schemas, **self._fields)

    def _assistant(self, turn: Turn, shows_reasoning: bool) -> str:
        """All that follows the think tag which opens a reply."""
        tags = self.think_tags
        content = self.part_separator(turn.role).join(turn.parts)
        reasoning = turn.reasoning or ""
        if not reasoning and tags.end in content:  # as a server without a reasoning parser returned it
            reasoning, _, content = content.partition(tags.end)
            reasoning = reasoning.removeprefix(tags.start)
        shown = self._escape.text(reasoning) + tags.end if shows_reasoning else ""
        calls = "\n\n" + self.tool_format.write(turn.calls, self._escape.text) if turn.calls else ""
        return shown + self._escape.text(content) + calls + EOS
