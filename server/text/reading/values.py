"""From the text between an argument's tags to its JSON, passed on as early as its type is certain."""

from collections.abc import Callable
from typing import Any

from mlaserve.server.text.reading.scanner import Sink
from mlaserve.server.text.reading.value_types import JSON_TYPES, Allowed
from mlaserve.server.text.tools import INVALID, dump_json, load_json

_SHORT = 256  # characters. No longer text is a number, a boolean or null
_DIGITS = "-0123456789"
_INITIALS = {
    "null": "nN",
    "boolean": "tfTF",
    "integer": _DIGITS,
    "number": _DIGITS,
    "string": '"',
    "array": "[",
    "object": "{",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_UNQUOTED = frozenset(JSON_TYPES.values()) - {"string"}


class ValueWriter:
    """A text is read as JSON if it is JSON of a wanted type. Any other is a string, unchanged."""

    def __init__(self, allowed: Allowed, is_string: bool | None, sink: Sink) -> None:
        """`is_string` is what the markup says, if it does. It holds unless the schema rules it out."""
        self._sink = sink
        self._strings = allowed.strings
        self._wanted = allowed.types - {"string"} if "string" in allowed.types else _UNQUOTED
        self._may_be_string = "string" in allowed.types or not allowed.types
        if is_string and self._may_be_string:
            self._wanted = frozenset()
        elif is_string is False:
            self._wanted |= {"null", "string"}
            self._may_be_string = False
        self._initials = {initial for kind in self._wanted for initial in _INITIALS[kind]}
        self._pieces: list[str] = []  # all of the text while it is held or short
        self._length = 0
        self._initial = ""  # the first character that is no blank
        self._convert: Callable[[str], str] | None = None  # None: the text is held

    def add(self, text: str) -> None:
        self._length += len(text)
        if not self._convert or self._length <= _SHORT:
            self._pieces.append(text)
        if self._convert:
            self._sink(self._convert(text))
            return
        self._initial = self._initial or text.lstrip()[:1]
        if self._is_string():
            self._sink('"')
            self._convert = _in_string
        elif self._length > _SHORT and self._initial and not self._may_be_string:
            self._convert = str  # a long array or object cannot wait to be checked
        if self._convert:
            self._sink(self._convert("".join(self._pieces)))

    def close(self) -> Any:
        """Returns the value if it is short, and otherwise `INVALID`."""
        text = value = "".join(self._pieces)
        if self._convert is _in_string:
            self._sink('"')
        elif not self._convert:
            source = text.strip() if self._may_be_string else _PYTHON_WORDS.get(text.strip(), text.strip())
            loaded = load_json(source)
            if JSON_TYPES.get(type(loaded)) in self._wanted and text not in self._strings:
                value = loaded
                self._sink(source)
            else:
                self._sink(dump_json(text))
        return value if self._length <= _SHORT else INVALID

    def _is_string(self) -> bool:
        if not self._initial:
            return not self._wanted
        return self._initial not in self._initials or (self._length > _SHORT and self._initial not in '"[{')


def _in_string(text: str) -> str:
    return dump_json(text)[1:-1]
