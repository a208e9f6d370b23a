"""Tool calls, and the description of a markup for them, from which reading, writing and grammars all follow."""

import json
import secrets
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from mlaserve.server.text.broken_json import read_object
from mlaserve.server.text.params import MAX_TOOL_NAME, NOT_IN_TOOL_NAME, Schema

# Parts of patterns. Both are bounded, so that a stream holds back little while it waits for the rest of a tag.
GAP = r"\s{0,64}"
NAME = rf"(?P<name>[^\s{NOT_IN_TOOL_NAME}][^{NOT_IN_TOOL_NAME}]{{0,{MAX_TOOL_NAME - 1}}}?)"

INVALID: Any = object()  # in place of a JSON value
NOT_STRINGS = ("null", "boolean", "number", "array", "object")  # JSON's other types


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
    json_open: str = ""  # may hold {type}
    has_entities: bool = False  # in names and keys, `&` and `"` are written as in XML

    def value_opens(self, types: Iterable[str]) -> list[str]:
        """The distinct texts that open a value of one of these JSON types."""
        typed = (self.string_open if kind == "string" else self.json_open.format(type=kind) for kind in types)
        return list(dict.fromkeys(text or self.value_open for text in typed))

    def spell(self, name: str) -> str:
        return name.replace("&", "&amp;").replace('"', "&quot;") if self.has_entities else name

    def unspell(self, written: str) -> str:
        return written.replace("&quot;", '"').replace("&amp;", "&") if self.has_entities else written

    def write(self, values: dict[str, Any], escape: Callable[[str], str]) -> str:
        arguments = []
        for key, value in values.items():
            (value_open,) = self.value_opens([json_type(value)])
            before = self.key_open + escape(self.spell(key)) + self.key_close + value_open
            arguments.append(before + escape(value if isinstance(value, str) else dump_json(value)) + self.value_close)
        return self.between.join(arguments)


class Frame(msgspec.Struct, frozen=True, kw_only=True):
    """Where all of a reply stands in elements: `(think_open ... think_close)? answer_open ... answer_close CALLS? end`.

    The prompt opens the first of them.
    """

    opener: str  # the token that starts every opening tag
    closer: str  # and every closing tag
    think_open: str
    think_close: str
    answer_open: str
    answer_close: str
    end: str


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
    first_index: int = 0
    tags: ArgumentTags | None = None
    # Around a JSON object that stands in place of `tags`.
    object_open: str = ""
    object_close: str = ""
    tail: str = ""
    end: str  # "": the calls are a JSON list after `begin`
    between: str = ""
    close: str = ""
    id: str = ""  # with {name} and {index}, where the model reads the ids of past calls and knows no other form
    frame: Frame | None = None

    @property
    def is_list(self) -> bool:
        return not self.end

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which a reply's content ends and its calls start."""
        return tuple(dict.fromkeys(filter(None, (self.open.strip(), self.begin, *self.other_begins))))

    def spell(self, name: str) -> str:
        return self.tags.spell(name) if self.tags else name

    def write(self, calls: list[Call], escape: Callable[[str], str] = str) -> str:
        parts = []
        for place, call in enumerate(calls, self.first_index):
            head = self.head.format(name=escape(self.spell(call.name)), index=id_index(call, self.id) or place)
            parts.append(head + self._write_arguments(call, escape) + self.tail)
        if self.is_list:
            return f"{self.begin}[{self.between.join(parts)}]"
        return self.open + self.between.join(self.begin + part + self.end for part in parts) + self.close

    def _write_arguments(self, call: Call, escape: Callable[[str], str]) -> str:
        if self.object_open and not isinstance(load_json(call.arguments), dict):
            return self.object_open + escape(call.arguments) + self.object_close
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


def json_type(value: Any) -> str:
    """Integers count as numbers."""
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "number")


def load_json(text: str) -> Any:
    """The value, or `INVALID`."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return INVALID


def dump_json(value: Any) -> str:
    """As chat templates write it."""
    return json.dumps(value, ensure_ascii=False)
