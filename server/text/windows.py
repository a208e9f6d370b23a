"""Tokenizing a long text a window at a time, because the `tokenizers` library takes 180 times a text's size in memory.

Two windows overlap, and the second starts at a word of the first. They are joined only where they agree on the tokens
of the overlap's first half, so the ids are those of the whole text. That also holds inside a word that is longer than
a window: a BPE encoding is the right one if every pair of neighbours is.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from mlaserve.server.text.errors import RequestError

WINDOW = 2**17  # characters, like the next two
OVERLAP = 2**12
LONGEST_WINDOW = 2**20
_TRIES = 4  # starts of the next window, before the present one is doubled
_BLANKS = re.compile(r"[^\S\r\n]*")
# The newlines or ASCII letters that trail punctuation end its word. At the start of a text, they would take in more.
_PUNCTUATION = re.compile(r" ?(?:[^\w\s]|_)")
_OPEN_TAIL = re.compile(r"[\r\n]++\s|[A-Za-z]++[^\x00-\x7f]")

Encoding = Any  # `tokenizers.Encoding`, with offsets


def encode_windows(text: str, encode: Callable[[str], Encoding]) -> Iterator[list[int]]:
    reader = _Reader(text)
    start = 0
    size = WINDOW
    window = encode(reader.window(start, size))
    while start + size < len(text):
        ids = window.ids
        settled = _token_at(window, size - OVERLAP // 2)  # what follows the window cannot change the tokens before it
        for token in _restarts(window, size, text, start):
            following_start = start + window.token_to_chars(token)[0]
            following = encode(reader.window(following_start, WINDOW))
            if token < settled and following.ids[: settled - token] == ids[token:settled]:
                yield ids[:token]
                start = following_start
                size = WINDOW
                window = following
                break
        else:
            size *= 2
            if size > LONGEST_WINDOW:
                raise RequestError(f"the text holds a run of over {LONGEST_WINDOW} characters that cannot be split")
            window = encode(reader.window(start, size))
    yield window.ids


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._blanks = range(0)  # the latest run that was followed to its end

    def window(self, start: int, size: int) -> str:
        """Split patterns join blanks to a newline at any distance, so a window that ends among such blanks gets one."""
        text = self._text
        end = start + size
        if not text[end - 1 : end].isspace():
            return text[start:end]
        if end not in self._blanks and (run := _BLANKS.match(text, end)):
            self._blanks = range(end, run.end())
        return text[start:end] + ("\n" if text.startswith(("\r", "\n"), self._blanks.stop) else "")


def _token_at(window: Encoding, character: int) -> int:
    """The first token that starts at this character or later."""
    low = 0
    high = len(window)
    while low < high:
        middle = (low + high) // 2
        if window.token_to_chars(middle)[0] < character:
            low = middle + 1
        else:
            high = middle
    return low


def _restarts(window: Encoding, size: int, text: str, start: int) -> Iterator[int]:
    """Tokens at which the next window could start, from the overlap's start backwards."""
    token = _token_at(window, size - OVERLAP)
    for _ in range(_TRIES):
        token = min(token, len(window)) - 1
        if token < 1:
            return
        word_start, word_end = window.word_to_tokens(window.token_to_word(token))
        word_at = window.token_to_chars(word_start)[0]
        if word_at >= size // 2:
            token = word_start
        elif word_end < _token_at(window, size - 3 * OVERLAP // 4):
            token = word_end
        else:  # inside a very long word
            at = window.token_to_chars(token)[0]
            token = _token_at(window, at)  # a character may span several tokens
            if _PUNCTUATION.match(text, start + word_at) and _OPEN_TAIL.match(text, start + at):
                return
        if token:
            yield token
