"""What a prompt format is given, and what it provides."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import Struct

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.escape import Escaper
from mlaserve.server.text.history import Role, Turn
from mlaserve.server.text.markups import FORMATS
from mlaserve.server.text.params import Schema
from mlaserve.server.text.prompt_formats.encoder_file import EncoderFile
from mlaserve.server.text.template import Template
from mlaserve.server.text.tokenizer import Tokenizer
from mlaserve.server.text.tools import ToolFormat

THINKING_SWITCHES = ("thinking", "enable_thinking")  # each family reads one of them


class ThinkTags(NamedTuple):
    start: str = "<think>"
    end: str = "</think>"


class PromptSources(Struct, frozen=True, kw_only=True):
    config: TextConfig
    folders: tuple[Path, ...]  # the tokenizer's, then the model's
    tokenizer: Tokenizer
    template: Template | None
    escape: Escaper


class JsonAnswer(NamedTuple):
    schema: Schema | None  # None: any object


class PromptInput(Struct, frozen=True, kw_only=True):
    """All of it is the caller's, so a format passes every text through `escape`."""

    turns: list[Turn]
    functions: list[dict[str, Any]]  # the tools' definitions
    tool_choice: Literal["auto", "none", "required", "named"]
    json_answer: JsonAnswer | None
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


class EncoderFormat(PromptFormat):
    """For a model whose publisher ships an encoder in place of a chat template."""

    model_name: ClassVar[str]
    encoder_name: ClassVar[str]  # its path in a checkpoint
    markup_name: ClassVar[str]  # of the calls that its prompts show
    tokens: ClassVar[tuple[str, ...]]  # that every prompt needs
    tool_format: ToolFormat

    def __init__(self, sources: PromptSources) -> None:
        super().__init__(sources)
        self._encoder = EncoderFile(sources.folders, self.encoder_name)
        self._missing_tokens = [text for text in self.tokens if text not in sources.tokenizer.added]
        self.tool_format = FORMATS[self.markup_name]
        if (parser := sources.config.tool_call_parser) not in (None, self.markup_name):
            raise ConfigError(
                f"--tool-call-parser {parser} cannot read {self.model_name}'s calls: use {self.markup_name}"
            )

    @classmethod
    def has_files(cls, sources: PromptSources) -> bool:
        return EncoderFile(sources.folders, cls.encoder_name).path is not None

    def render(self, given: PromptInput) -> str:
        if self._missing_tokens:
            raise RequestError(
                f"the tokenizer has no {self._missing_tokens[0]}, so it is not {self.model_name}'s: "
                "start the server with --chat-template, or use /v1/completions",
                "messages",
            )
        if given.documents:
            raise RequestError("this model's prompts have no place for documents", "documents")
        for name in THINKING_SWITCHES:
            if not isinstance(given.variables.get(name), bool | None):
                raise RequestError(f"{name} must be true or false", "chat_template_kwargs")
        return self._render(given)

    @abstractmethod
    def _render(self, given: PromptInput) -> str: ...

    def _content(self, turn: Turn) -> str:
        return self._escape.text(self.part_separator(turn.role).join(turn.parts))
