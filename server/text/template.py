"""A publisher's chat template, run in a sandbox with the helpers that transformers gives it."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.tokenizer import Tokenizer, read_text


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class Template:
    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        self.source = source
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        self.reserved = {"messages", "tools", "documents", "add_generation_prompt", *helpers, *tokens}
        try:
            self._compiled = sandbox.from_string(source, globals=helpers | tokens)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template is invalid at line {error.lineno}: {error.message}") from error

    def render(self, **variables: Any) -> str:
        try:
            return self._compiled.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way on messages it did not expect
            raise RequestError("the chat template rejects these messages", "messages", detail=str(error)) from error

    def attempt(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> str:
        """The prompt, or "" if the template rejects these."""
        try:
            return self.render(messages=messages, tools=tools, add_generation_prompt=True)
        except RequestError:
            return ""


def load_template(folder: Path, tokenizer: Tokenizer, override: str | None) -> Template | None:
    """`override` is a file's name or the template itself."""
    source: Any = tokenizer.config.get("chat_template")
    if override is not None:
        source = override if "{{" in override or "{%" in override else read_text(Path(override).expanduser())
    elif (folder / "chat_template.jinja").exists():
        source = read_text(folder / "chat_template.jinja")
    elif source is None and (folder / "chat_template.json").exists():
        source = read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source}.get("default")
    return Template(source, tokenizer.named) if source else None
