"""The matrix instructions: D = A·B + C for square tiles of 16 or 32, summed in float64 and rounded once.

The 64 lanes form groups of `size`. In A and B, a lane holds a run along K of row (or column) `lane % size`, and the
groups follow each other along K. In C and D it holds column `lane % size`, four consecutive rows in four registers,
and the groups follow each other along the rows.
"""

import numpy as np

from emulator.errors import Unsupported
from emulator.isa.formats import E8M0, VALUES, from_bf16
from emulator.isa.instruction import decodes
from emulator.isa.operands import reader, register
from emulator.waves import LANES

_MX_FORMATS = {0: "fp8", 1: "bf8", 4: "fp4"}  # by `cbsz` for A, and by `blgp` for B
_MX_BLOCK = 32  # values along K that share a scale


def _numbers(raw, form, arch):
    """float64 [waves, 64, values] of each lane's bytes."""
    if form == "bf16":
        return from_bf16(raw.view(np.uint16)).astype(np.float64)
    if form in ("f16", "f32"):
        return raw.view(np.float16 if form == "f16" else np.float32).astype(np.float64)
    if form == "fp4":
        raw = np.stack([raw & 15, raw >> 4], -1).reshape(len(raw), LANES, -1)
    return VALUES[arch][form].take(raw)


def _matrix_reader(instruction, text, form, size, runs=1):
    """float64 [waves, size, K]. With two `runs`, all lanes' second halves follow all their first halves."""
    source = register(text)

    def read(waves):
        numbers = _numbers(waves.lane_bytes(source.first, source.count), form, instruction.arch)
        by_group = numbers.reshape(len(waves), LANES // size, size, runs, -1)
        return by_group.transpose(0, 2, 3, 1, 4).reshape(len(waves), size, -1)

    return read


def _scaled(read_matrix, text, byte, size):
    """A lane's scale belongs to its row, and to the block along K that its group numbers."""
    read_word = reader(text)

    def read(waves):
        scales = np.broadcast_to(E8M0[read_word(waves) >> 8 * byte & 255], (len(waves), LANES))
        by_row = scales.reshape(len(waves), LANES // size, size).transpose(0, 2, 1)
        return read_matrix(waves) * by_row.repeat(_MX_BLOCK, 2)

    return read


def _multiply(instruction, read_a, read_b, size):
    result = register(instruction.operands[0])
    addend = register(instruction.operands[3])
    constant = None if addend else reader(instruction.operands[3], "f32")

    def execute(waves):
        product = read_a(waves) @ read_b(waves).transpose(0, 2, 1)
        by_group = product.reshape(len(waves), result.count // 4, LANES // size, 4, size)
        in_registers = by_group.transpose(1, 3, 0, 2, 4).reshape(result.count, len(waves), LANES)
        start = waves.vgpr[addend.first : addend.first + addend.count].view(np.float32) if addend else constant(waves)
        waves.set_whole_vgprs(result.first, (in_registers + start).astype(np.float32).view(np.uint32))

    return execute


@decodes(r"v_mfma_f32_(16|32)x\1x\d+_(f32|f16|bf16)()")
@decodes(r"v_mfma_f32_(16|32)x\1x\d+_(fp8|bf8)_(fp8|bf8)")
def _mfma(instruction, size, form_a, form_b):
    read_a = _matrix_reader(instruction, instruction.operands[1], form_a, int(size))
    read_b = _matrix_reader(instruction, instruction.operands[2], form_b or form_a, int(size))
    return _multiply(instruction, read_a, read_b, int(size))


@decodes(r"v_mfma(_scale)?_f32_(16|32)x\2x\d+_f8f6f4")
def _mx_mfma(instruction, scaled, size):
    modifiers = instruction.modifiers
    low_bits = modifiers.pop("op_sel", [0, 0]) if scaled else None  # of the number of each scale's byte
    high_bits = modifiers.pop("op_sel_hi", [0, 0]) if scaled else None
    readers = []
    for side, modifier in enumerate(["cbsz", "blgp"]):
        form = _MX_FORMATS.get(modifiers.pop(modifier, 0))
        if form is None:
            raise Unsupported("FP6")
        read = _matrix_reader(instruction, instruction.operands[1 + side], form, int(size), 1 if form == "fp4" else 2)
        if scaled:
            read = _scaled(read, instruction.operands[4 + side], low_bits[side] + 2 * high_bits[side], int(size))
        readers.append(read)
    return _multiply(instruction, *readers, int(size))
