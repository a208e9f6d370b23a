"""Unpacking 4-bit weights in registers, from the order of `packing.shuffle`.

The compiler unpacks in the matrix instruction's own layout only if the result is made of loads and constants alone.
One run-time scalar in it would send every tile through shared memory. So a global scale goes on the sums instead.
"""

import triton
import triton.language as tl


@triton.jit
def load_groups(rows, step, columns, stride, GROUP: tl.constexpr, BLOCK_K: tl.constexpr):
    """The scales or zero points [rows, groups] of one step, and zeros past `columns`.

    `stride` is None where a row's are neighbours. They are then read as 32-bit words: narrower loads are not pipelined.
    """
    dtype: tl.constexpr = rows.dtype.element_ty
    groups: tl.constexpr = max(BLOCK_K // GROUP, 1)
    per_word: tl.constexpr = 32 // dtype.primitive_bitwidth
    if stride is not None or per_word == 1 or groups < per_word:
        first = step * groups if BLOCK_K >= GROUP else step // (GROUP // BLOCK_K)
        group = first + tl.arange(0, groups)[None, :]
        return tl.load(rows + (group if stride is None else group * stride), group * GROUP < columns, 0)
    else:
        word = step * (groups // per_word) + tl.arange(0, groups // per_word)[None, :]
        words = tl.load(rows.to(tl.pointer_type(tl.int32)) + word, word * (GROUP * per_word) < columns, 0)
        if per_word == 2:
            parts = tl.join(words, words >> 16).to(tl.int16)
        else:
            parts = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.int8)
        return tl.reshape(parts, (rows.shape[0], groups)).to(dtype, bitcast=True)


@triton.jit
def column_pairs(words, INDEX: tl.constexpr, FORMAT: tl.constexpr, HALF: tl.constexpr, PTX: tl.constexpr):
    """Nibbles INDEX and INDEX + 4 of each word, as the bits of two 16-bit floats of the type HALF."""
    nibbles = words >> 4 * INDEX
    if FORMAT.element == "uint":  # into the mantissa of 128 (bfloat16) or of 1024 (float16)
        if PTX and tl.bfloat16 == HALF:  # in one instruction, which ptxas does not find
            return tl.inline_asm_elementwise(
                "lop3.b32 $0, $1, 0x000F000F, 0x43004300, 0xEA;", "=r,r", [nibbles], tl.int32, is_pure=True, pack=1
            )
        else:
            return nibbles & 0x000F000F | (0x43004300 if tl.bfloat16 == HALF else 0x64006400)
    elif PTX and tl.bfloat16 == HALF:  # the next case with one multiplication for both shifts, on another pipe
        odd_shift: tl.constexpr = 4 * (INDEX % 2)
        unshifted = words >> 8 * (INDEX // 2) & 0x000F000F << odd_shift
        return unshifted * (0x1040 >> odd_shift) & 0x81C081C0 - 2**32
    else:  # E2M1 into the two lowest exponent bits, the highest mantissa bit, and the sign
        magnitudes = (nibbles & 0x00070007) << (6 if tl.bfloat16 == HALF else 9)
        return magnitudes | (nibbles & 0x00080008) << 12


@triton.jit
def _in_column_order(first, second, third, fourth, HALF: tl.constexpr):
    """The four pairs of 16-bit floats that come of each word [rows, columns / 8], as [rows, columns / 32, 32]."""
    rows: tl.constexpr = first.shape[0]
    runs: tl.constexpr = first.shape[1] // 4  # of 32 columns
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
    pairs = tl.permute(tl.reshape(pairs, (rows, runs, 4, 4)), (0, 1, 3, 2))
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(halves, (rows, runs, 32)).to(HALF, bitcast=True)


@triton.jit
def as_half_bits(words, FORMAT: tl.constexpr, HALF: tl.constexpr, PTX: tl.constexpr):
    """Shuffled words [rows, columns / 8] to 16-bit floats [rows, columns / 32, 32] that hold a nibble's bits each."""
    first = column_pairs(words, 0, FORMAT, HALF, PTX)
    third = column_pairs(words, 2, FORMAT, HALF, PTX)
    second = column_pairs(words, 1, FORMAT, HALF, PTX)
    fourth = column_pairs(words, 3, FORMAT, HALF, PTX)
    return _in_column_order(first, second, third, fourth, HALF)


@triton.jit
def unscaled(words, FORMAT: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr, NARROW: tl.constexpr = True):
    """The elements' values [rows, columns / 32, 32], in DTYPE if NARROW.

    Otherwise they stay in float32, which suits AMD: it emulates each bfloat16 operation and its rounding.
    """
    half: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    values = as_half_bits(words, FORMAT, half, PTX).to(half if NARROW else tl.float32)
    if FORMAT.element == "uint":
        values -= (128.0 if half == tl.bfloat16 else 1024.0) + FORMAT.zero_point
    else:  # the difference between the exponents' biases
        values *= 2.0**126 if half == tl.bfloat16 else 2.0**14
    return values.to(DTYPE) if NARROW else values


@triton.jit
def _sixty_fourths(words, FORMAT: tl.constexpr):
    """The integers of `unscaled` over 64, in bfloat16, with one shift and four masks a word.

    A bfloat16 whose high byte is zero is its low byte times 2^-133. So both nibbles of that byte need only a mask.
    Every step is exact, whether or not the compiler fuses them.
    """
    upper = words >> 8
    tiny = _in_column_order(words & 0x000F000F, words & 0x00F000F0, upper & 0x000F000F, upper & 0x00F000F0, tl.bfloat16)
    rows: tl.constexpr = tiny.shape[0]
    runs: tl.constexpr = tiny.shape[1]
    ones = tl.full((rows, runs), 1.0, tl.bfloat16)
    factors = tl.join(ones * 2.0**127, ones * 2.0**123)  # eight columns of low nibbles, then eight of high ones
    values = tl.reshape(tiny, (rows, runs, 2, 2, 8)) * factors[:, :, None, :, None] - FORMAT.zero_point / 64
    return tl.reshape(values, (rows, runs, 32))


@triton.jit
def scale_values(scales, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """Bytes are decoded by their bits, since gfx942 has no e4m3. The loader refuses NaNs and negative scales."""
    if FORMAT.scale == "e8m0":
        scales = (scales.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)
    elif FORMAT.scale == "e4m3":  # float16's exponent has a bias that is larger by 8
        scales = (scales.to(tl.int16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8
    return scales.to(DTYPE)


@triton.jit
def unpack(
    words, scales, zero_points, FORMAT: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr, NARROW: tl.constexpr
):
    """Weights [rows, columns], before any global scale. `scales` and `zero_points` are [rows, groups]."""
    rows: tl.constexpr = words.shape[0]
    columns: tl.constexpr = words.shape[1] * 8
    groups: tl.constexpr = scales.shape[1]
    shrunk: tl.constexpr = NARROW and not PTX and FORMAT.element == "uint" and tl.bfloat16 == DTYPE
    unit: tl.constexpr = 64 if shrunk else 1
    values = _sixty_fourths(words, FORMAT) if shrunk else unscaled(words, FORMAT, DTYPE, PTX, NARROW)
    if groups != values.shape[1]:
        values = tl.reshape(values, (rows, groups, columns // groups))
    if FORMAT.group_zero_points:
        values -= (zero_points.to(tl.float32) * (1 / unit)).to(values.dtype)[:, :, None]
    values *= (scale_values(scales, FORMAT, values.dtype) * unit)[:, :, None]
    if not NARROW and FORMAT.element == "e2m1" and tl.bfloat16 == DTYPE:  # exact, and gfx942 rounds in software
        values = (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return tl.reshape(values.to(DTYPE), (rows, columns))


@triton.jit
def scaled_sums(words, scales, zero_points, x, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """Integer weights times `x` [groups * tokens, columns], whose rows are zero outside their own group.

    Scales and zero points then apply to the sums, and a weight needs no arithmetic. It is multiplied with the offset
    that `as_half_bits` leaves on it, and the sum of `x` says what that added.
    """
    rows: tl.constexpr = words.shape[0]
    groups: tl.constexpr = scales.shape[1]
    raised = tl.reshape(as_half_bits(words, FORMAT, x.dtype, PTX), (rows, x.shape[1]))
    shape: tl.constexpr = (rows, groups, x.shape[0] // groups)
    offset = (128.0 if tl.bfloat16 == x.dtype else 1024.0) + FORMAT.zero_point
    if FORMAT.group_zero_points:
        offset += zero_points.to(tl.float32)[:, :, None]
    x_sums = tl.reshape(tl.dot(tl.full(raised.shape, 1.0, x.dtype), x.T), shape)
    sums = tl.reshape(tl.dot(raised, x.T), shape) - offset * x_sums
    return tl.reshape(sums * scale_values(scales, FORMAT, tl.float32)[:, :, None], (rows, x.shape[0]))
