"""Ends a JSON number whose digits go on and on. llguidance has no such limit, so it is laid over the grammar's mask."""

import re

MAX_DIGITS = 40  # before the point, and after it: an integer of 128 bits has 39
MAX_EXPONENT_DIGITS = 3

_OVERLONG = re.compile(
    rb"[:,\[>\s]-?(?:(?:\d+\.)?\d{%d,}|[\d.]+[eE][+-]?\d{%d,})\Z" % (MAX_DIGITS, MAX_EXPONENT_DIGITS)
)
_TAIL_BYTES = 256  # more than the longest number that the limits allow


class NumberTokens:
    """Sets of a vocabulary's tokens, as integers whose bit i stands for token i."""

    def __init__(self, tokens: list[bytes]) -> None:
        self.by_first_digit = dict.fromkeys(b"0123456789", 0)
        self.of_strings = 0  # a few that may follow a digit in a string, but never in a number
        for id, token in enumerate(tokens):
            if token[:1].isdigit():
                self.by_first_digit[token[0]] |= 1 << id
            elif token in (b'"', b"x"):
                self.of_strings |= 1 << id
        self.digits = sum(self.by_first_digit.values())


class NumberLimit:
    def __init__(self, tokens: NumberTokens) -> None:
        self._tokens = tokens
        self._tail = b" "  # the reply's last bytes; a number may also start it

    def advance(self, piece: bytes) -> None:
        self._tail = (self._tail + piece)[-_TAIL_BYTES:]

    def narrow(self, allowed: int) -> int:
        tokens = self._tokens
        if not self._tail[-1:].isdigit() or allowed & tokens.of_strings or not _OVERLONG.search(self._tail):
            return allowed
        # Where it cannot end yet, as 0.000 that must be positive cannot, it has to go on with another digit.
        return allowed & ~tokens.digits or allowed & ~tokens.by_first_digit[self._tail[-1]] or allowed
