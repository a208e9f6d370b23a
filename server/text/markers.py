"""Finding strings in text that arrives piece by piece."""

from bisect import bisect_left
from collections.abc import Iterable


class Markers:
    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(set(markers) - {""})
        self._longest = max(map(len, self._markers), default=0)
        self.initials = frozenset(marker[0] for marker in self._markers)

    def find(self, text: str) -> tuple[int, str]:
        """The position and text of the marker that ends first, which does not depend on how the text was cut up.

        Without one: the position from which the text might still grow into a marker, and "".
        """
        if self.initials.isdisjoint(text):
            return len(text), ""
        found = [(at + len(marker), at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            return min(found)[1:]
        return self.unfinished(text), ""

    def unfinished(self, text: str) -> int:
        """Where the longest end of `text` starts that is the beginning of a marker and not all of it."""
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self.initials:
                tail = text[at:]
                index = bisect_left(self._markers, tail + "\0")
                if index < len(self._markers) and self._markers[index].startswith(tail):
                    return at
        return len(text)
