"""The fixed texts in Kimi K3's encoder. They stand inside its functions, so they are found by the code around them."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.prompt_formats.efforts import EFFORTS
from mlaserve.server.text.prompt_formats.encoder_file import EncoderFile

_NOTICE_WRITER = "_internal_system_message"  # is called with a message's type and its text
_TOOLS_WRITER = "_render_tool_declare"
_EFFORTS = "_VALID_THINKING_EFFORTS"


class Text(NamedTuple):
    """A literal, or an f-string with one value in it."""

    parts: tuple[str, ...]  # around the value

    def fill(self, value: str = "") -> str:
        return value.join(self.parts)


def read_efforts(encoder: EncoderFile) -> set[str]:
    efforts = encoder.constant(_EFFORTS, set[str]).intersection(EFFORTS)
    if not efforts:
        raise ConfigError(f"{encoder.path}: {_EFFORTS} names no known effort")
    return efforts


def read_tools_text(encoder: EncoderFile) -> Text:
    """The writer also has one for tools that are added later, under `if dynamic`."""
    writers = [node for node in encoder.tree.body if isinstance(node, ast.FunctionDef) and node.name == _TOOLS_WRITER]
    found = [
        node
        for writer in writers
        for node, condition in _walk(writer, None)
        if isinstance(node, ast.JoinedStr) and condition != "dynamic"
    ]
    return _only_text(encoder, found, f"text in {_TOOLS_WRITER}", has_value=True)


def read_notice(encoder: EncoderFile, kind: str, case: str | None = None, has_value: bool = False) -> Text:
    """The system message of this `kind` that is written under `if ... == case`."""
    found = []
    for node, condition in _walk(encoder.tree, None):
        match node:
            case ast.Call(func=ast.Name(id=name), args=[ast.Constant(value=written), text]):
                if name == _NOTICE_WRITER and written == kind and case in (None, condition):
                    found.append(text)
    return _only_text(encoder, found, f"{kind} message" + (f" for {case}" if case else ""), has_value)


def _walk(node: ast.AST, condition: object) -> Iterator[tuple[ast.AST, object]]:
    """Every node, with what the nearest `if` around it tests: a name, or the constant that it compares with."""
    yield node, condition
    body = node.body if isinstance(node, ast.If) else []
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, _tested(node) if child in body else condition)


def _tested(statement: ast.AST) -> object:
    match statement:
        case ast.If(test=ast.Name(id=name)):
            return name
        case ast.If(test=ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=value)])):
            return value
    return None


def _only_text(encoder: EncoderFile, found: list[ast.JoinedStr] | list[ast.expr], what: str, has_value: bool) -> Text:
    if len(found) != 1:
        raise ConfigError(f"{encoder.path} should have one {what}, and has {len(found)}")
    parts = [""]
    for piece in found[0].values if isinstance(found[0], ast.JoinedStr) else found:
        match piece:
            case ast.Constant(value=str(text)):
                parts[-1] += text
            case ast.FormattedValue(conversion=-1, format_spec=None):
                parts.append("")
            case _:
                raise ConfigError(f"{encoder.path}: the {what} is not a plain text")
    if len(parts) != 1 + has_value:
        raise ConfigError(f"{encoder.path}: the {what} holds {len(parts) - 1} values, not {int(has_value)}")
    return Text(tuple(parts))
