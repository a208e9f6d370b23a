"""Tool calls, and the description of a markup for them, from which reading, writing and grammars all follow."""

import json
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from mlaserve.server.text.broken_json import read_object
from mlaserve.server.text.params import MAX_TOOL_NAME, NOT_IN_TOOL_NAME, Schema

# Parts of patterns. Both are bounded, so that a stream holds back little while it waits for the rest of a tag.
GAP = r"\s{0,64}"
NAME = rf"(?P<name>[^\s{NOT_IN_TOOL_NAME}][^{NOT_IN_TOOL_NAME}]{{0,{MAX_TOOL_NAME - 1}}}?)"

INVALID: Any = object()  # in place of a JSON value


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Call(msgspec.Struct):
    name: str
    arguments: str  # a JSON object, unless the call was cut off or the model went wrong
    id: str = msgspec.field(default_factory=new_call_id)


def id_index(call: Call, id_form: str) -> str | None:
    """The digits of the index in the call's id, if that has the form of `ToolFormat.id`."""
    stem = id_form.format(name=call.name, index="")
    digits = call.id.removeprefix(stem)
    return digits if digits != call.id and digits.isascii() and digits.isdigit() else None


class ArgumentTags(msgspec.Struct, frozen=True, kw_only=True):
    """An argument is `key_open KEY key_close value_open VALUE value_close`. A string stands bare, all else as JSON."""

    key_open: str
    key_close: str
    value_open: str
    value_close: str
    between: str = ""  # two arguments
    # In place of `value_open`, where the markup says which of the two a value is.
    string_open: str = ""
    json_open: str = ""

    def pair(self, key: str, is_string: bool) -> tuple[str, str]:
        """The texts before and after a value."""
        value_open = (self.string_open if is_string else self.json_open) or self.value_open
        return self.key_open + key + self.key_close + value_open, self.value_close

    def write(self, values: dict[str, Any], escape: Callable[[str], str]) -> str:
        arguments = []
        for key, value in values.items():
            before, after = self.pair(escape(key), isinstance(value, str))
            arguments.append(before + escape(value if isinstance(value, str) else dump_json(value)) + after)
        return self.between.join(arguments)


class ToolFormat(msgspec.Struct, frozen=True, kw_only=True):
    """A reply's calls are `open (begin head ARGUMENTS tail end)+ close`, with `between` between two calls.

    ARGUMENTS are a JSON object, or `tags` where there are any. Blanks around the markers do not matter in reading.
    """

    open: str = ""
    begin: str
    other_begins: tuple[str, ...] = ()  # that the model writes too
    head: str  # holds {name}, and perhaps {index}
    # Reads a head leniently. It holds NAME, and may hold the group `id`. It must end with fixed text: if that is not
    # the head's own, in the group `next`.
    head_pattern: str = ""
    tags: ArgumentTags | None = None
    tail: str = ""
    end: str  # "": the calls are a JSON list after `begin`
    between: str = ""
    close: str = ""
    id: str = ""  # with {name} and {index}, where the model reads the ids of past calls and knows no other form

    @property
    def is_list(self) -> bool:
        return not self.end

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which a reply's content ends and its calls start."""
        return tuple(dict.fromkeys(filter(None, (self.open.strip(), self.begin, *self.other_begins))))

    def write(self, calls: list[Call], escape: Callable[[str], str] = str) -> str:
        parts = []
        for place, call in enumerate(calls):
            head = self.head.format(name=escape(call.name), index=id_index(call, self.id) or place)
            parts.append(head + self._write_arguments(call, escape) + self.tail)
        if self.is_list:
            return f"{self.begin}[{self.between.join(parts)}]"
        return self.open + self.between.join(self.begin + part + self.end for part in parts) + self.close

    def _write_arguments(self, call: Call, escape: Callable[[str], str]) -> str:
        return self.tags.write(read_object(call.arguments), escape) if self.tags else escape(call.arguments)


class Markup(NamedTuple):
    """A format, and how to tell that a checkpoint uses it."""

    clue: str  # a pattern, sought in a sample prompt and then in the added tokens. It may hold the group `suffix`
    format: ToolFormat
    with_suffix: Callable[[str], ToolFormat] | None = None  # where a checkpoint may end all its tags' names with one


class ToolUse(msgspec.Struct, frozen=True, kw_only=True):
    """The calls that a reply may make."""

    format: ToolFormat
    schemas: dict[str, Schema]  # each tool's parameters, by its name. With none, calls are read and left out
    strict: frozenset[str] = frozenset()  # the names of the tools that ask for it
    forced: bool = False  # the reply must be calls
    several: bool = True
    past_ids: frozenset[str] = frozenset()  # which no new call may have


# A JSON list of names and arguments. Without a marker, it carries forced calls for models that have no format.
JSON_LIST = ToolFormat(begin="", head='{{"name": "{name}", "arguments": ', tail="}", end="", between=", ")


def arguments_text(arguments: Any) -> str:
    """Arguments as JSON text, whether they came as that, as a value, as nothing, or encoded once too often."""
    text = arguments if isinstance(arguments, str) else dump_json(arguments)
    while text.lstrip().startswith('"') and (inner := load_json(text)) is not INVALID:
        text = inner
    return "{}" if text.strip() in ("", "null") else text


def load_json(text: str) -> Any:
    """The value, or `INVALID`."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return INVALID


def dump_json(value: Any) -> str:
    """As chat templates write it."""
    return json.dumps(value, ensure_ascii=False)
