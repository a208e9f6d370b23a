"""Conversions between number formats. Those named `scalef32` also scale, by the exponent of a float32 operand."""

import numpy as np

from emulator.isa.encodings import Encoding
from emulator.isa.formats import E8M0, VALUES, from_bf16, to_bf16, to_f16, to_fp8
from emulator.isa.instruction import any_of, decodes
from emulator.isa.operands import DTYPES, WORDS, reader, vector_writer
from emulator.isa.vector_alu import Operation, lane_by_lane

_NARROW = {"bf16": to_bf16, "f16": to_f16}


def _to_integer(kind):
    """Towards zero and saturating. NaN gives 0."""
    limits = np.iinfo(DTYPES[kind])

    def compute(x):
        return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(np.int64)

    return Operation(compute, f"{kind} f32")


_PLAIN = ["f32_i32", "f32_u32", "f32_f16", "f16_f32", "f16_i16", "f16_u16"]  # as numpy converts them
CONVERSIONS = {
    **{name: Operation(lambda x: x, name.replace("_", " ")) for name in _PLAIN},
    **{f"f32_ubyte{n}": Operation(lambda x, n=n: x >> 8 * n & 255, "f32 u32") for n in range(4)},
    "i32_f32": _to_integer("i32"),
    "u32_f32": _to_integer("u32"),
    "f32_bf16": Operation(from_bf16, "f32 b16"),
    "pk_bf16_f32": Operation(lambda low, high: to_bf16(low) | to_bf16(high) << 16, "b32 f32"),
    "pk_f16_f32": Operation(lambda low, high: to_f16(low) | to_f16(high) << 16, "b32 f32"),
}


@decodes("v_cvt_" + any_of(CONVERSIONS))
def _convert(instruction, name):
    return lane_by_lane(instruction, CONVERSIONS[name])


def _scale_reader(instruction, scaled):
    if not scaled:
        return lambda waves: np.float64(1)
    read = reader(instruction.operands[-1], "b32")
    return lambda waves: E8M0[read(waves) >> 23 & 255]


@decodes(r"v_cvt_(scalef32_)?pk_fp8_f32")
def _to_fp8(instruction, scaled):
    """Two values, into the half of the register that the last `op_sel` names."""
    sources = [reader(text, "f32") for text in instruction.operands[1:3]]
    read_scale = _scale_reader(instruction, scaled)
    half = instruction.modifiers.pop("op_sel", [0])[-1]
    write = vector_writer(instruction.operands[0], "b32", WORDS[half], preserve=True)

    def execute(waves):
        scale = read_scale(waves)
        low, high = (to_fp8(read(waves) / scale, instruction.arch, waves.saturates) for read in sources)
        write(waves, low | high << 8)

    return execute


@decodes(r"v_cvt_(scalef32_)?(pk_)?(f32)_(fp8|bf8|fp4)")
@decodes(r"v_cvt_(scalef32_)(pk_)(f16|bf16)_(fp8|bf8|fp4)")
def _from_narrow(instruction, scaled, packed, result, source):
    """One value or a pair. SDWA says which, or `op_sel` does, as a binary number with its low bit first."""
    values = VALUES[instruction.arch][source]
    code_bits = 4 if source == "fp4" else 8
    count = 2 if packed else 1
    place = sum(bit << index for index, bit in enumerate(instruction.modifiers.pop("op_sel", [])))
    shifts = [code_bits * (place * count + index) for index in range(count)]
    (read,) = Encoding(instruction).sources(instruction.operands[1:2], ["b32"])
    read_scale = _scale_reader(instruction, scaled)
    write = vector_writer(instruction.operands[0], "b64" if packed and result == "f32" else "b32")

    def execute(waves):
        codes = read(waves)
        scale = read_scale(waves)
        numbers = [values[codes >> shift & (len(values) - 1)] * scale for shift in shifts]
        if result == "f32":
            write(waves, np.stack(numbers, -1).astype(np.float32).view(f"u{4 * count}")[..., 0])
        else:
            low, high = map(_NARROW[result], numbers)
            write(waves, low | high << 16)

    return execute
