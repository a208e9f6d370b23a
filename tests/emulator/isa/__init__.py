"""The instruction set of CDNA3 (gfx942) and CDNA4 (gfx950), as far as Triton's kernels use it.

Each module registers decoders. A decoder does all that depends only on an instruction's text, and returns a function
that executes it on `Waves`. Whatever no decoder understands raises `Unsupported`, down to a single modifier.
"""

from collections.abc import Callable
from typing import NamedTuple

from emulator.errors import Unsupported
from emulator.isa import (  # noqa: F401 (they register their decoders)
    control,
    conversions,
    cross_lane,
    global_memory,
    lds,
    mfma,
    packed_alu,
    scalar_alu,
    vector_alu,
)
from emulator.isa.instruction import Instruction, find_decoder, parse


class Decoded(NamedTuple):
    instruction: Instruction
    execute: Callable  # of the waves; returns None, or one of `control`'s events


class Instructions(dict):
    """`Decoded` by address. Each is decoded when a wave first reaches it."""

    def __init__(self, lines, arch):
        self.lines = lines
        self._arch = arch

    def __missing__(self, address):
        instruction = parse(self.lines[address], self._arch)
        decoder, groups = find_decoder(instruction.opcode)
        execute = decoder(instruction, *groups)
        if instruction.modifiers:
            raise Unsupported(f"the modifiers {instruction.modifiers}")
        self[address] = Decoded(instruction, execute)
        return self[address]

    def text_at(self, address):
        return self.lines[address].text if address in self.lines else "no instruction"
