"""Unpacking 4-bit weights in registers, from the order of `packing.shuffle`.

The compiler unpacks in the matrix instruction's own layout only if the result is made of loads and constants alone.
One run-time scalar in it would send every tile through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def load_scales(rows, step, columns, stride, BLOCK_K: tl.constexpr):
    """[rows, BLOCK_K / 32] for a step, if possible as 32-bit words: narrower loads are not pipelined.

    Zero past `columns`. `stride` is None where a row's scales are neighbours.
    """
    dtype: tl.constexpr = rows.dtype.element_ty
    groups: tl.constexpr = BLOCK_K // 32
    per_word: tl.constexpr = 32 // dtype.primitive_bitwidth
    if stride is not None or per_word == 1 or groups < per_word:
        group = step * groups + tl.arange(0, groups)[None, :]
        return tl.load(rows + (group if stride is None else group * stride), group * 32 < columns, 0)
    else:
        word = step * (groups // per_word) + tl.arange(0, groups // per_word)[None, :]
        words = tl.load(rows.to(tl.pointer_type(tl.int32)) + word, word * (32 * per_word) < columns, 0)
        if per_word == 2:
            parts = tl.join(words, words >> 16).to(tl.int16)
        else:
            parts = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.int8)
        return tl.reshape(parts, (rows.shape[0], groups)).to(dtype, bitcast=True)


@triton.jit
def _column_pairs(words, index: tl.constexpr, KIND: tl.constexpr, half: tl.constexpr, PTX: tl.constexpr):
    """Nibbles `index` and `index + 4` of each word, as the bits of two 16-bit floats."""
    nibbles = words >> 4 * index
    if KIND == "int4" and PTX and half == tl.bfloat16:  # the next case in one instruction, which ptxas does not find
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000F000F, 0x43004300, 0xEA;", "=r,r", [nibbles], tl.int32, is_pure=True, pack=1
        )
    elif KIND == "int4":  # into the mantissa of 128 or 1024
        return nibbles & 0x000F000F | (0x43004300 if half == tl.bfloat16 else 0x64006400)
    elif PTX and half == tl.bfloat16:  # the next case with one multiplication for both shifts, on another pipe
        odd: tl.constexpr = 4 * (index % 2)
        return (words >> 8 * (index // 2) & 0x000F000F << odd) * (0x1040 >> odd) & 0x81C081C0 - 2**32
    else:  # into the sign, the two lowest exponent bits and the highest mantissa bit
        return (nibbles & 0x00070007) << (6 if half == tl.bfloat16 else 9) | (nibbles & 0x00080008) << 12


@triton.jit
def placed(words, KIND: tl.constexpr, half: tl.constexpr, PTX: tl.constexpr):
    """Shuffled words [rows, columns / 8] to 16-bit floats [rows, columns / 32, 32] that hold a nibble's bits each."""
    rows: tl.constexpr = words.shape[0]
    groups: tl.constexpr = words.shape[1] // 4
    even = tl.join(_column_pairs(words, 0, KIND, half, PTX), _column_pairs(words, 2, KIND, half, PTX))
    odd = tl.join(_column_pairs(words, 1, KIND, half, PTX), _column_pairs(words, 3, KIND, half, PTX))
    pairs = tl.permute(tl.reshape(tl.join(even, odd), (rows, groups, 4, 4)), (0, 1, 3, 2))
    values = tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (rows, groups, 32))
    return values.to(half, bitcast=True)


@triton.jit
def unscaled(words, KIND: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    values = placed(words, KIND, half, PTX).to(half if PTX else tl.float32)
    if KIND == "int4":
        values -= 136.0 if half == tl.bfloat16 else 1032.0
    else:
        values *= 2.0**126 if half == tl.bfloat16 else 2.0**14
    return values.to(dtype) if PTX else values  # AMD emulates each bfloat16 operation, and its rounding


@triton.jit
def scale_values(scale, KIND: tl.constexpr, dtype: tl.constexpr):
    if KIND == "mxfp4":
        scale = (scale.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)  # the loader refuses 255, the NaN
    return scale.to(dtype)


@triton.jit
def unpack(words, scale, KIND: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    """With scales [rows, columns / 32], to weights [rows, columns]."""
    values = unscaled(words, KIND, dtype, PTX)
    values *= scale_values(scale, KIND, values.dtype)[:, :, None]
    return tl.reshape(values.to(dtype), (words.shape[0], words.shape[1] * 8))
