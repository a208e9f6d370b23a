"""How expanded attention reads a `KeyMask`. The Hopper kernel shares these, so they make no tile of their own."""

import triton
import triton.language as tl


@triton.jit
def load_mask(rows, present, words, position, columns):
    """[queries, keys] of int32, which is 0 where a query skips a key. `columns` counts the keys from `position`.

    `rows` points at each query's `words`. A tile need not begin with a word, so 32 bits are cut from each two.
    """
    first = position >> 5
    low = tl.load(rows + first, present & (first < words), 0)
    bits = low[:, None] & (columns * 0)[None, :]
    for part in tl.static_range((columns.shape[0] + 31) // 32):
        high = tl.load(rows + first + part + 1, present & (first + part + 1 < words), 0)
        both = high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)
        bits = tl.where((columns >> 5 == part)[None, :], (both >> (position & 31)).to(tl.int32)[:, None], bits)
        low = high
    # In NVIDIA's layout of scores, bits 1 and 2 of a column come from the lane. The rest of the shift is then constant.
    return bits >> (columns & 0b00110)[None, :] & (1 << (columns & 0b11001))[None, :]
