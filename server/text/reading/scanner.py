"""Reading text that arrives in pieces as if it were all there.

A reader is a generator, which yields when it needs more text. It learns of a match only once more text cannot change
it, so how the text is cut never matters. For that, a pattern must end with fixed text, and match a bounded length.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


@cache
def pattern(source: str) -> regex.Pattern:
    """Only for sources that no request can vary."""
    return regex.compile(source, regex.DOTALL)


def literal(*texts: str) -> str:
    """The source of a pattern for any of these markers, without the blanks around them."""
    return f"(?:{'|'.join(regex.escape(text.strip()) for text in texts)})"


def discard(text: str) -> None:
    pass


class Scanner:
    """A match's positions hold until the reader next yields."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # what lies before has been read
        self.ended = False
        self._hoard: list[str] | None = None  # the pieces since `await_end`

    def add(self, text: str, last: bool) -> None:
        self.ended = last
        if self._hoard is not None:
            self._hoard.append(text)
            if not last:
                return
            text = "".join(self._hoard)
        self.text = self.text[self.at :] + text
        self.at = 0

    def take(self, count: int) -> str:
        start = self.at
        self.at += count
        return self.text[start : self.at]

    def take_rest(self) -> str:
        return self.take(len(self.text) - self.at)

    def until(self, sought: regex.Pattern, sink: Sink) -> Reading[regex.Match | None]:
        """Pass on the text before the next match, which stays unread.

        None if the text ends first. What was on its way to a match then stays unread.
        """
        while True:
            match = sought.search(self.text, self.at, partial=True)
            if (count := (match.start() if match else len(self.text)) - self.at) > 0:
                sink(self.take(count))
            if match and not match.partial:
                return match
            if self.ended:
                return None
            yield

    def peek(self, sought: regex.Pattern) -> Reading[regex.Match | None]:
        """The match right here, left unread. It is `partial` if the text ended on the way to one."""
        while (match := sought.match(self.text, self.at, partial=True)) and match.partial and not self.ended:
            yield
        return match

    def accept(self, sought: regex.Pattern) -> Reading[regex.Match | None]:
        """Read the match right here, if there is a whole one."""
        match = yield from self.peek(sought)
        if not match or match.partial:
            return None
        self.at = match.end()
        return match

    def skip(self, sought: regex.Pattern) -> Reading[regex.Match | None]:
        """Like `accept`, but also reads, and so drops, a match that the text's end cut short."""
        match = yield from self.peek(sought)
        if match:
            self.at = match.end()
        return match if match and not match.partial else None

    def await_end(self) -> Reading[None]:
        """Afterwards `text` holds all that is left."""
        self._hoard = []
        while not self.ended:
            yield
