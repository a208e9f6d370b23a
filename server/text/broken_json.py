"""Reading the arguments of a past call, which the model may have left unfinished or a little wrong."""

import json
import re
from typing import Any

import pydantic_core

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SURROGATE_PAIR = r"(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
_NO_SURROGATE = r"(?i:(?!d[89a-f])[0-9a-f]{4})"
_ESCAPE = re.compile(
    rf'(?P<sound>\\(?:["\\/bfnrt]|u{_SURROGATE_PAIR}|u{_NO_SURROGATE}))'
    r"|(?P<lone_surrogate>\\u[0-9a-fA-F]{4})"
    r"|[\\\x00-\x1f]"  # these lack one
)


def read_object(text: str) -> dict[str, Any]:
    """As much of an object as the text holds, which may be nothing."""
    value = _read(text) or _read(_STRING.sub(_mend_string, text))
    return value if isinstance(value, dict) else {}


def _read(text: str) -> Any:
    try:
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def _mend_string(string: re.Match[str]) -> str:
    return _ESCAPE.sub(_mend_escape, string[0])


def _mend_escape(escape: re.Match[str]) -> str:
    if escape["lone_surrogate"]:
        return r"\ufffd"
    return escape["sound"] or json.dumps(escape[0])[1:-1]
