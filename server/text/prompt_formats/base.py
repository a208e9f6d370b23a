"""What a prompt format is given, and what it provides."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.escape import Escaper
from mlaserve.server.text.history import Role, Turn
from mlaserve.server.text.template import Template
from mlaserve.server.text.tokenizer import Tokenizer
from mlaserve.server.text.tools import ToolFormat


class ThinkTags(NamedTuple):
    start: str = "<think>"
    end: str = "</think>"


class PromptSources(Struct, frozen=True, kw_only=True):
    config: TextConfig
    folders: tuple[Path, ...]  # the tokenizer's, then the model's
    tokenizer: Tokenizer
    template: Template | None
    escape: Escaper


class PromptInput(Struct, frozen=True, kw_only=True):
    """All of it is the caller's, so a format passes every text through `escape`."""

    turns: list[Turn]
    functions: list[dict[str, Any]]  # the tools' definitions
    may_call: bool
    documents: list[dict[str, Any]] | None
    variables: dict[str, Any]  # `thinking` and `enable_thinking` are both there, or neither
    opens_reply: bool


class PromptFormat(ABC):
    tool_format: ToolFormat | None
    think_tags = ThinkTags()

    def __init__(self, sources: PromptSources) -> None:
        self._escape = sources.escape

    @classmethod
    def has_files(cls, sources: PromptSources) -> bool:
        """Whether the checkpoint holds the files of its own that this format reads."""
        return True

    @abstractmethod
    def render(self, given: PromptInput) -> str: ...

    def part_separator(self, role: Role) -> str:
        """What the prompt shows between the text parts of one message."""
        return "\n"
