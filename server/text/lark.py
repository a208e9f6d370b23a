"""Writing grammars in llguidance's dialect of Lark. Lower-case names are rules, and upper-case ones are terminals."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from mlaserve.server.text.tokenizer import any_of
from mlaserve.server.text.tools import ToolFormat

AFTER_REASONING = r"/\n{1,2}/?"  # models leave a blank line after their reasoning
# Between two tokens of JSON: a space, or a line break and 16 levels of indentation.
JSON_BLANKS = r" | ?\r?\n( {0,64}|\t{1,16})"
_ANY_TEXT = "/(?s:.*)/"
# The lexer takes the longest terminal and never goes back, so all markup is cut at the same places.
_MARKUP_PIECE = re.compile(r"\w+|\W")


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str, ascii_classes: bool = False) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw' if ascii_classes else '')}/" if pattern else '""'


def json_rule(relaxed: dict[str, Any]) -> str:
    return f"%json {msgspec.json.encode(relaxed | {'x-guidance': {'whitespace_pattern': JSON_BLANKS}}).decode()}"


def either(first: str, second: str) -> str:
    """Joins two whole grammars, whose names may clash."""
    return _nested(top="start: @first | @second", first=first, second=second)


def framed(
    format: ToolFormat, controls: dict[str, int], *, answer: str, calls: str, allows_prose: bool, after_reasoning: bool
) -> str:
    """Puts whole grammars into the elements of the format's frame. `answer` or `calls` may be "", for none."""
    frame = format.frame
    assert frame
    lark = LarkWriter(controls)
    opening = lark.markup(frame.answer_open) if after_reasoning else ""  # otherwise the prompt holds it
    closing = lark.markup(frame.answer_close)
    replies = [f"{opening} @answer {closing}"] if answer else []
    if allows_prose:
        prose = lark.text_without([*format.triggers, frame.answer_close])
        replies.append(f"{opening} {prose} {closing} @calls?")
    elif calls:
        replies.append(f"{opening} {closing} @calls")
    if calls and after_reasoning:
        replies.append("@calls")
    parts = {name: grammar for name, grammar in (("answer", answer), ("calls", calls)) if grammar}
    return _nested(top=lark.grammar(f"({' | '.join(replies)}) {lark.markup(frame.end)}"), **parts)


def _nested(**named: str) -> str:
    """The first is the whole, and refers to the others by `@name`."""
    return json.dumps({"grammars": [{"name": name, "lark_grammar": lark} for name, lark in named.items()]})


class LarkWriter:
    """Collects a grammar's definitions. Its methods return expressions, for use in further rules."""

    def __init__(self, controls: dict[str, int]) -> None:
        """A control token matches only where a rule names its id, and never as text."""
        self._controls = controls
        self._markers = any_of(controls)
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._names.setdefault(("rule", body), f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("terminal", body), f"TERMINAL_{len(self._names)}")

    def markup(self, text: str) -> str:
        """Exactly this text, with its markers as control tokens."""
        symbols: list[str] = []
        for index, part in enumerate(self._markers.split(text)):
            is_marker = index % 2
            symbols += [f"<[{self._controls[part]}]>"] if is_marker else map(quote, _MARKUP_PIECE.findall(part))
        return " ".join(symbols)

    def text_without(self, barred: Iterable[str], allowed: str = _ANY_TEXT) -> str:
        """A terminal for the texts that match `allowed`, and in which none of `barred` is spelled out."""
        return self.terminal(f"({allowed}) & ~({_ANY_TEXT} ({' | '.join(map(quote, barred))}) {_ANY_TEXT})")

    def text_then(self, text: str, markup: str) -> str:
        """The terminal `text` would swallow the start of `markup`, so the two become one up to a control token."""
        plain = self._markers.split(markup, maxsplit=1)[0]
        return f"{self.terminal(f'{text} {quote(plain)}') if plain else text} {self.markup(markup[len(plain) :])}"

    def other_controls(self, markups: Iterable[str]) -> str | None:
        """Any one control token that is no part of `markups`; None if there is none."""
        taken = {marker for markup in markups for marker in self._markers.findall(markup)}
        ranges: list[range] = []
        for id in sorted(id for marker, id in self._controls.items() if marker not in taken):
            start = ranges.pop().start if ranges and ranges[-1].stop == id else id
            ranges.append(range(start, id + 1))
        return f"<[{','.join(f'{ids[0]}-{ids[-1]}' for ids in ranges)}]>" if ranges else None
