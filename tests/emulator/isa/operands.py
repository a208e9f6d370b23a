"""Operands as functions: a reader takes the waves and gives typed values, and a writer takes both.

Types have the names that opcodes give them, such as "u32". A reader may return a view of a register.
"""

import re
from typing import NamedTuple

import numpy as np

from emulator.errors import Unsupported
from emulator.waves import EXEC, FIRST_AGPR, M0, VCC

DTYPES = {
    "b16": np.uint16,
    "u16": np.uint16,
    "i16": np.int16,
    "f16": np.float16,
    "b32": np.uint32,
    "u32": np.uint32,
    "i32": np.int32,
    "f32": np.float32,
    "b64": np.uint64,
    "u64": np.uint64,
    "i64": np.int64,
}
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)")


class Register(NamedTuple):
    vector: bool
    first: int
    count: int


class Field(NamedTuple):
    """Part of a 32-bit register."""

    shift: int
    bits: int


DWORD = Field(0, 32)
WORDS = [Field(0, 16), Field(16, 16)]

_NAMED = {
    "vcc": Register(False, VCC, 2),
    "vcc_lo": Register(False, VCC, 1),
    "vcc_hi": Register(False, VCC + 1, 1),
    "m0": Register(False, M0, 1),
    "exec": Register(False, EXEC, 2),
    "exec_lo": Register(False, EXEC, 1),
    "exec_hi": Register(False, EXEC + 1, 1),
}


def width(kind):
    return int(kind[1:])


def register(text):
    """None for any other operand."""
    match = _REGISTER.fullmatch(text)
    if not match:
        return _NAMED.get(text)
    file, single, low, high = match.groups()
    first = int(single or low)
    count = int(high or first) - first + 1
    return Register(file != "s", first + FIRST_AGPR * (file == "a"), count)


def signed16(text):
    """The immediate of a branch or of a SOPK instruction, which is printed without its sign."""
    return ((int(text, 0) & 0xFFFF) ^ 0x8000) - 0x8000


def _constant(text, kind):
    """Its bits, as [1, 1]."""
    if not _NUMBER.fullmatch(text) or ("." in text and width(kind) == 64):
        raise Unsupported(f"the operand {text} as {kind}")
    if "." in text:
        bits = int(np.array(float(text), DTYPES[f"f{width(kind)}"]).view(DTYPES[f"u{width(kind)}"]))
    else:
        bits = int(text, 0)
    if kind == "i64" and 2**31 <= bits < 2**32:  # a literal has 32 bits, and is extended by the operand's type
        bits -= 2**32
    return np.array([[bits % 2**64]], np.uint64).astype(np.uint64 if width(kind) == 64 else np.uint32)


def _bits_reader(text, kind):
    """uint64 for a 64-bit type, else uint32."""
    source = register(text)
    if text in ("scc", "src_scc"):
        return lambda waves: waves.scc.astype(np.uint32)
    if source is None:
        constant = _constant(text, kind)
        return lambda waves: constant
    first = source.first
    if width(kind) == 64:
        return (lambda waves: waves.vgpr_pair(first)) if source.vector else (lambda waves: waves.sgpr_pair(first))
    return (lambda waves: waves.vgpr[first]) if source.vector else (lambda waves: waves.sgpr[first])


def _then(read, change):
    return lambda waves: change(read(waves))


def _unwrap(text, *patterns):
    """(the operand inside an input modifier, whether it had that modifier)."""
    for pattern in patterns:
        if match := re.fullmatch(pattern, text):
            return match[1], True
    return text, False


def reader(text, kind="b32", field=DWORD, shuffle=None):
    """The steps are the hardware's: `shuffle(waves, bits)` across lanes, the field, the absolute value, the sign."""
    text, negated = _unwrap(text, r"-([a-z|].*)", r"neg\((.*)\)")
    text, absolute = _unwrap(text, r"\|(.*)\|", r"abs\((.*)\)")
    text, extended = _unwrap(text, r"sext\((.*)\)")
    read_bits = _bits_reader(text, kind)
    read = (lambda waves: shuffle(waves, read_bits(waves))) if shuffle else read_bits
    if field != DWORD:
        read = _then(read, lambda bits: extract(bits, field, extended))
    if width(kind) == 16:
        read = _then(read, lambda bits: bits.astype(np.uint16))
    sign = 1 << (width(kind) - 1)
    if absolute:
        read = _then(read, lambda bits: bits & (sign - 1))
    if negated:
        read = _then(read, lambda bits: bits ^ sign)
    dtype = DTYPES[kind]
    return read if kind[0] in "bu" else lambda waves: read(waves).view(dtype)


def extract(bits, field, signed=False):
    at_top = bits << (32 - field.shift - field.bits)
    if signed:
        return (at_top.view(np.int32) >> (32 - field.bits)).view(np.uint32)
    return at_top >> (32 - field.bits)


def _words(values, kind):
    """uint32 [registers, ...] of `values` converted to the type. Integers wrap, and floats round to even."""
    values = values.astype(DTYPES[kind], copy=False)
    if width(kind) == 64:
        return np.ascontiguousarray(values)[..., None].view(np.uint32).transpose(2, 0, 1)
    if width(kind) == 16:
        return values.view(np.uint16).astype(np.uint32)[None]
    return values.view(np.uint32)[None]


def scalar_writer(text, kind="b32"):
    first = register(text).first
    return lambda waves, values: waves.set_sgprs(first, _words(values, kind))


def vector_writer(text, kind="b32", field=DWORD, preserve=False):
    """`write(waves, values, lanes=None)`. The bits outside `field` become zero, unless `preserve` is set."""
    first = register(text).first
    inside = ((1 << field.bits) - 1) << field.shift

    def write(waves, values, lanes=None):
        words = _words(values, kind)
        if field != DWORD:
            words = (words << field.shift) & inside
            if preserve:
                words = words | waves.vgpr[first] & (inside ^ 0xFFFFFFFF)
        waves.set_vgprs(first, words, lanes)

    return write
