"""What loads, stores and atomics share in every memory: how a lane's bytes lie in its registers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emulator.isa.bits import LOGIC
from emulator.isa.instruction import any_of

# Bytes, by the last part of a global opcode and of an LDS opcode.
SIZES = {"byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2}
SIZES |= {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
SIZES |= {"b8": 1, "u8": 1, "i8": 1, "b16": 2, "u16": 2, "i16": 2, "b32": 4, "b64": 8, "b96": 12, "b128": 16}
_SIGNED = {"sbyte", "sshort", "i8", "i16"}

UNIT = any_of(SIZES) + "(_d16|_d16_hi)?"  # two groups of a pattern: the unit, and the half of the register


class Atomic(NamedTuple):
    combine: Callable  # of what memory holds, and the operand
    kind: str


ATOMICS = {
    "add": Atomic(np.add, "u32"),
    "sub": Atomic(np.subtract, "u32"),
    "smin": Atomic(np.minimum, "i32"),
    "smax": Atomic(np.maximum, "i32"),
    "umin": Atomic(np.minimum, "u32"),
    "umax": Atomic(np.maximum, "u32"),
    "swap": Atomic(lambda _, operand: operand, "b32"),
    **{name: Atomic(LOGIC[name], "b32") for name in ("and", "or", "xor")},
}


def receive(waves, first, data, unit, half=None):
    """Puts `data` [waves, 64, bytes] into the VGPRs from `first` on.

    A `d16` load zeroes the register's other half, as it does on these chips, whose registers have ECC.
    """
    size = data.shape[2]
    if size >= 4:
        words = data.view(np.uint32)
    else:
        words = data.view(f"{'i' if unit in _SIGNED else 'u'}{size}").astype(np.uint32)
    if half:
        words = words << 16 if half == "_d16_hi" else words & 0xFFFF
    waves.set_vgprs(first, words.transpose(2, 0, 1))


def send(waves, first, unit, half=None):
    """uint8 [waves, 64, bytes]."""
    size = SIZES[unit]
    start = 2 if half == "_d16_hi" else 0
    return waves.lane_bytes(first, -(-size // 4))[..., start : start + size]
