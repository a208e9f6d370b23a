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
_BLANKS_TO_NEWLINE = re.compile(r"[^\S\r\n]*+[\r\n]")
_NEWLINES_TO_BLANK = re.compile(r"[\r\n]++\s")

Encoding = Any  # `tokenizers.Encoding`, with offsets


def encode_windows(text: str, encode: Callable[[str], Encoding]) -> Iterator[list[int]]:
    start = 0
    size = WINDOW
    window = encode(_window_text(text, start, size))
    while start + size < len(text):
        ids = window.ids
        settled = _token_at(window, size - OVERLAP // 2)  # what follows the window cannot change the tokens before it
        for token in _restarts(window, size, text, start):
            following_start = start + window.token_to_chars(token)[0]
            following = encode(_window_text(text, following_start, WINDOW))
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
            window = encode(_window_text(text, start, size))
    yield window.ids


def _window_text(text: str, start: int, size: int) -> str:
    """Split patterns join blanks to a newline at any distance, so a window that ends among such blanks gets one."""
    end = start + size
    return text[start:end] + ("\n" if text[end - 1 : end].isspace() and _BLANKS_TO_NEWLINE.match(text, end) else "")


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
        word_start = window.word_to_tokens(window.token_to_word(token))[0]
        word_at = window.token_to_chars(word_start)[0]
        if word_at >= size // 2:
            token = word_start
        else:
            at = window.token_to_chars(token)[0]
            token = _token_at(window, at)  # a character may span several tokens
            # Newlines that trail punctuation end their word; at the start of a text, they would take in the blanks too.
            if _NEWLINES_TO_BLANK.match(text, start + at) and not text[start + word_at : start + at].isspace():
                return
        if token:
            yield token
