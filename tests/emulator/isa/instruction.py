"""An instruction's text taken apart, and the table from opcodes to their decoders."""

import functools
import re
from typing import NamedTuple

from emulator.errors import Unsupported

_ENCODING = re.compile(r"_(e32|e64|sdwa|dpp)$")
_WORD = re.compile(r"(?:\([^)]*\)|\S)+")  # parentheses may hold spaces
_DECODERS = []


class Instruction(NamedTuple):
    text: str
    opcode: str  # without the encoding's suffix
    encoding: str  # "e32", "e64", "sdwa", "dpp" or ""
    operands: list[str]
    modifiers: dict  # a decoder pops those that it implements
    next_address: int
    arch: str


def parse(line, arch):
    """Operands are joined by commas, and modifiers follow: `ds_read_b32 v0, v1 offset:16`."""
    mnemonic, *words = _WORD.findall(line.text)
    count = min(1 + sum(word.endswith(",") for word in words), len(words))
    operands = [word.rstrip(",") for word in words[:count]]
    modifiers = dict(map(_parse_modifier, words[count:]))
    suffix = _ENCODING.search(mnemonic)
    opcode = _ENCODING.sub("", mnemonic)
    return Instruction(line.text, opcode, suffix[1] if suffix else "", operands, modifiers, line.next_address, arch)


def _parse_modifier(word):
    name, _, value = word.partition(":")
    if value.startswith("["):
        return name, [int(item) for item in value.strip("[]").split(",")]
    if re.match(r"-?\d", value):
        return name, int(value, 0)
    return name, value or True


def decodes(pattern):
    """Registers `decoder(instruction, *groups)` for the opcodes that match `pattern` as a whole."""

    def register(decoder):
        _DECODERS.append((re.compile(pattern), decoder))
        return decoder

    return register


def any_of(names):
    """A group of a pattern."""
    return f"({'|'.join(names)})"


@functools.cache
def find_decoder(opcode):
    """(decoder, the groups of its pattern)."""
    found = [(decoder, match.groups()) for pattern, decoder in _DECODERS if (match := pattern.fullmatch(opcode))]
    if not found:
        raise Unsupported(f"the opcode {opcode}")
    assert len(found) == 1, f"{opcode} has several decoders"
    return found[0]
