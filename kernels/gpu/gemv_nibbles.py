"""A GEMV's arithmetic on 4-bit weights, in the order of `packing.shuffle`.

A piece is [rows, words]. With `block_k` at 32 times the threads along a row, each holds one run of 32 columns, which
lie in one scale group. So the scales go on the sums of a run.

A nibble is not converted: under a mask, its bits are a float32 that is its value times a tiny power of two. The token
is raised to make up for part of that, and the sums for the rest. A value of 2 ** 28 or more gives a NaN or infinity.
"""

import triton
import triton.language as tl

from mlaserve.kernels.gpu.nibbles import column_pairs, scale_values

_RAISE = tl.constexpr(100)  # the token's exponents, by this much


@triton.jit
def load_scales(rows, stride, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr):
    """A tuple of [rows, runs]."""
    pieces = ()
    columns = tl.arange(0, BLOCK_K // 32)[None, :] * 32
    for start in tl.static_range(0, COLUMNS, BLOCK_K):
        piece = tl.load(rows[:, None] + (start + columns) // GROUP * stride, start + columns < COLUMNS, 0)
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def load_token(x_rows, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    """For each piece, eight float32 [rows, words]: the columns that nibbles 0, 4, 1, 5 and so on of a word meet."""
    dtype: tl.constexpr = x_rows.dtype.element_ty
    pairs = x_rows.to(tl.pointer_type(tl.int32))[:, None]
    words = tl.arange(0, BLOCK_K // 8)[None, :]
    pieces = ()
    for start in tl.static_range(0, COLUMNS // 8, BLOCK_K // 8):
        piece = ()
        for index in tl.static_range(4):
            pair = tl.load(pairs + 4 * (start + index) + words // 4 * 16 + words % 4, start + words < COLUMNS // 8, 0)
            for half in tl.static_range(2):
                value = (pair >> 16 * half).to(tl.int16).to(dtype, bitcast=True)
                piece += (value.to(tl.float32),)  # type: ignore[assignment]
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def _nibble_times(words, x, NIBBLE: tl.constexpr, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """A float32's lowest 24 bits count in steps of 2 ** -149. E2M1's bits, put into a bfloat16, in 2 ** -126."""
    if FORMAT.element == "uint":
        moved: tl.constexpr = 0 if NIBBLE < 6 else 8
        place: tl.constexpr = 4 * NIBBLE - moved
        bits = words >> moved & 15 << place
    else:
        place: tl.constexpr = 0  # type: ignore[no-redef]
        halves = column_pairs(words, NIBBLE % 4, FORMAT, tl.bfloat16, PTX)
        bits = halves << 16 if NIBBLE < 4 else halves & -(1 << 16)
    return bits.to(tl.float32, bitcast=True) * (x * 2.0 ** (_RAISE - place))


@triton.jit
def _by_run(by_word):
    return tl.sum(tl.reshape(by_word, (by_word.shape[0], by_word.shape[1] // 4, 4)), 2)


@triton.jit
def row_dots(weights, scales, token, FORMAT: tl.constexpr, PTX: tl.constexpr):
    """[rows], from three tuples of pieces."""
    lowered: tl.constexpr = 149 if FORMAT.element == "uint" else 126
    total = tl.zeros(scales[0].shape, tl.float32)
    for piece in tl.static_range(len(weights)):
        sums = tl.zeros(weights[piece].shape, tl.float32)
        for index in tl.static_range(8):
            sums += _nibble_times(weights[piece], token[piece][index], index // 2 + index % 2 * 4, FORMAT, PTX)
        sums = _by_run(sums) * 2.0 ** (lowered - _RAISE)
        if FORMAT.zero_point:
            columns = token[piece][0]
            for index in tl.static_range(1, 8):
                columns += token[piece][index]
            sums -= FORMAT.zero_point * _by_run(columns)
        total += sums * scale_values(scales[piece], FORMAT, tl.float32)
    return tl.sum(total, 1)
