"""An exact top-k that does not sort: search for the k-th best score, then keep what reaches it, in its order.

Grid: tokens, by segments of the most candidates that the launch allows. Programs past a token's own end at once.
Tile: a segment of SEGMENT scores, read once into registers. Each step of the search counts those above a guess.
Layout: the choice is packed into words of 32 bits. Each place in the list then finds its bit, so no store scatters.
A token with several segments gets the best of each as its candidates in the next launch, until one segment is left.
The order of positions is kept throughout, so a tie goes to the earlier one on every rank and in every batch.
Bound: the search's steps, each a sum across the program. There are about 7, and never more than 48.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, ordered_bits, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import PagedPlan, longest_masked

_SHORTEST_SEGMENT = 128  # a quarter of it is one word of a mask
_SCORES_PER_THREAD = 32
_MANY_ROWS = 32  # from here on, half as many threads are faster on an H100, since more programs then share a processor
_GUESSED_STEPS = tl.constexpr(16)  # the later ones bisect
_LOWEST = tl.constexpr(-(2**31))
_HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit
def _as_float(key):
    return ordered_bits(key).to(tl.float32, bitcast=True)


@triton.jit
def _log_odds(reach, count):
    """Of a bell curve's scores, this falls about evenly with the threshold that `reach` of them pass.

    A float's bits are a rough logarithm of it, which is enough for a guess.
    """
    passing = tl.cast(reach + 0.5, tl.int32, bitcast=True)
    failing = tl.cast(count - reach + 0.5, tl.int32, bitcast=True)
    return (passing - failing).to(tl.float32)


@triton.jit
def _threshold(keys, present, count, TOP_K: tl.constexpr):
    """A key that exactly TOP_K reach, or else the TOP_K-th largest. Absent keys are the lowest, and never a guess.

    The guesses are those of the false position method, with Anderson and Björck's correction.
    """
    low = tl.min(tl.where(present, keys, _HIGHEST))
    high = tl.max(keys)
    reach_low = count
    wanted = _log_odds(tl.minimum(count, TOP_K), count)
    miss_low = _log_odds(count, count) - wanted  # above 0
    miss_high = _log_odds(tl.zeros_like(count), count) - wanted  # below 0
    moved_low = False
    step = 0
    while (low < high) & (reach_low > TOP_K):
        share = miss_low / (miss_low - miss_high)
        guess = ordered_bits(_as_float(low) + share * (_as_float(high) - _as_float(low)))
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and without overflow
        guess = tl.where((step < _GUESSED_STEPS) & (low < guess) & (guess <= high), guess, middle)
        reach = tl.sum((keys >= guess).to(tl.int32))
        enough = reach >= TOP_K

        miss = _log_odds(reach, count) - wanted
        progress = 1 - miss / tl.where(enough, miss_low, miss_high)
        stuck = (step > 0) & (enough == moved_low)  # the other end stays twice in a row, so it gets less weight
        weight = tl.where(stuck, tl.where(progress > 0, progress, 0.5), 1.0)
        miss_low = tl.where(enough, miss, miss_low * weight)
        miss_high = tl.where(enough, miss_high * weight, miss)
        low = tl.where(enough, guess, low)
        high = tl.where(enough, high, guess - 1)
        reach_low = tl.where(enough, reach, reach_low)
        moved_low = enough
        step += 1
    return low, reach_low


@triton.jit
def _count_bits(word):
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _find_bit(word, rank):
    """The set bit that has `rank` set bits below it."""
    bit = tl.zeros_like(rank)
    for level in tl.static_range(5):
        below = _count_bits(word >> bit.to(tl.uint32) & (1 << (16 >> level)) - 1)
        bit += tl.where(rank >= below, 16 >> level, 0)
        rank -= tl.where(rank >= below, below, 0)
    return bit


@triton.jit
def _pack(flags):
    """[words, 32] to uint32 [words]. The gather leaves each word in one thread, where the sum leaves it in eight."""
    words = tl.sum(tl.where(flags, 1 << tl.arange(0, 32)[None, :], 0), 1)
    return tl.gather(words, tl.arange(0, flags.shape[0]), 0).to(tl.uint32)


@triton.jit
def _choose(scores, count, readable, TOP_K: tl.constexpr, WORDS: tl.constexpr):
    """The best of `count` scores, as bits. The load stops only at `readable`, which lets it be a wide one."""
    word_start = tl.arange(0, WORDS)[:, None] * 32
    lane = word_start + tl.arange(0, 32)[None, :]
    values = tl.load(scores + lane, (word_start < count) & (lane < readable), 0.0)
    keys = tl.where(lane < count, ordered_bits(tl.where(values == 0, 0.0, values)), _LOWEST)  # -0 ties with 0
    threshold, reach = _threshold(keys, lane < count, count, TOP_K)
    words = _pack(keys >= threshold)
    if reach > TOP_K:  # of those that tie with the threshold, the last are dropped
        above = _pack(keys > threshold)
        tied = words ^ above
        ties = _count_bits(tied)
        room = TOP_K - tl.sum(_count_bits(above)) - (tl.cumsum(ties, 0) - ties)
        first_dropped = _find_bit(tied, tl.maximum(room, 0)).to(tl.uint32)
        words = above | tl.where(room >= ties, tied, tied & (1 << first_dropped) - 1)
    return words


@triton.jit
def _list_bits(words, PLACES: tl.constexpr):
    """The numbers of the first PLACES set bits."""
    counts = _count_bits(words)
    before = tl.cumsum(counts, 0) - counts
    place = tl.arange(0, PLACES)
    index = tl.zeros_like(place)  # a binary search for the last word with at most `place` bits before it
    for level in tl.static_range(1, 10):
        if words.shape[0] >> level:
            further = index + (words.shape[0] >> level)
            index = tl.where(tl.gather(before, further, 0) <= place, further, index)
    return index * 32 + _find_bit(tl.gather(words, index, 0), place - tl.gather(before, index, 0))


@triton.jit
def _best(scores, count, readable, mask, mask_words, TOP_K: tl.constexpr, PADDED_K: tl.constexpr, SIZE: tl.constexpr):
    """Which of `count` <= SIZE candidates are kept, in their order."""
    words = _choose(scores, count, readable, TOP_K, SIZE // 32)
    if mask is not None:
        word = tl.arange(0, SIZE // 32)
        tl.store(mask + word, words.to(tl.int32), word < mask_words)
    return _list_bits(words, PADDED_K)


@triton.jit
def _select(
    scores, positions, next_scores, next_positions, page_table, blocks, out, mask, mask_words,
    stride, next_stride, table_stride,
    LEVEL: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr, SEGMENT: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """At level 0 the candidates are all visible positions, and `positions` is None."""
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    segment = tl.program_id(1)
    block = blocks + row // BLOCK_TOKENS * t.BLOCK_FIELDS
    token = (row % BLOCK_TOKENS).to(tl.int32)
    pages = page_table + tl.load(block + t.ROW) * table_stride
    out += (tl.load(block + t.FIRST) + token).to(tl.int64) * TOP_K
    if mask is not None:
        mask += (tl.load(block + t.FIRST) + token).to(tl.int64) * mask_words
    candidates = tl.minimum(tl.load(block + t.POSITION) + token + 1, tl.load(block + t.END))
    candidates = tl.where(token < tl.load(block + t.TOKENS), candidates, 0)
    for _ in tl.static_range(LEVEL):
        survivors = candidates // SEGMENT * TOP_K + tl.minimum(candidates % SEGMENT, TOP_K)
        candidates = tl.where(candidates > SEGMENT, survivors, 0)  # 0: an earlier launch has finished it
    start = segment * SEGMENT
    if start >= candidates:
        return

    count = tl.minimum(candidates - start, SEGMENT)
    readable = stride - start
    scores += row * stride + start
    place = tl.arange(0, PADDED_K)
    if count <= TOP_K:  # all are kept, and if they are all of the token's, none was scored
        kept = place
        if mask is not None:
            tl.store(mask + place, -1, place < tl.minimum(tl.cdiv(count, 32), mask_words))
    elif count <= SEGMENT // 4:  # a step of the search costs by the tile, whatever is in it
        kept = _best(scores, count, readable, mask, mask_words, TOP_K, PADDED_K, SEGMENT // 4)
    elif count <= SEGMENT // 2:
        kept = _best(scores, count, readable, mask, mask_words, TOP_K, PADDED_K, SEGMENT // 2)
    else:
        kept = _best(scores, count, readable, mask, mask_words, TOP_K, PADDED_K, SEGMENT)

    filled = place < tl.minimum(count, TOP_K)
    position = start + kept if positions is None else tl.load(positions + row * stride + start + kept, filled, 0)
    if candidates <= SEGMENT:
        slots = tl.load(pages + position // PAGE, filled, 0) * PAGE + position % PAGE
        tl.store(out + place, tl.where(filled, slots, -1), place < TOP_K)
    elif next_scores is not None:
        offsets = row * next_stride + segment * TOP_K + place
        tl.store(next_scores + offsets, tl.load(scores + kept, filled, 0.0), place < TOP_K)
        tl.store(next_positions + offsets, position, place < TOP_K)


def select_top(
    runtime: Runtime, scores: Tensor, plan: PagedPlan, page_size: int, out: Tensor, mask: Tensor | None = None
) -> None:
    top_k = out.shape[1]
    segment = padded(longest_masked(top_k), _SHORTEST_SEGMENT)
    assert 2 * top_k <= segment <= 2**14 and scores.is_contiguous() and out.is_contiguous()
    lanes = 64 if runtime.target.amd else 32
    rows = len(scores)
    crowded = not runtime.target.amd and runtime.bucket(rows) >= _MANY_ROWS
    per_thread = _SCORES_PER_THREAD * (2 if crowded else 1)
    # Left alone, ptxas spills to fit a second program, for which few rows have no use.
    options = {} if runtime.target.amd or crowded else {"maxnreg": 128}
    tiles = Tiles(num_warps=max(segment // (per_thread * lanes), 1), options=options)
    candidates: tuple[Tensor, Tensor | None] = scores, None  # their scores, and their positions
    level = 0
    while True:
        width = candidates[0].shape[1]
        segments = cdiv(width, segment)
        shape = rows, segments * top_k
        survivors = (scores.new_empty(shape), out.new_empty(shape)) if segments > 1 else None
        masking = (mask, mask.shape[1]) if mask is not None and level == 0 else (None, None)
        runtime.launch(
            _select, (rows, segments), tiles, *candidates, *(survivors or (None, None)),
            plan.page_table, plan.blocks, out, *masking, width, shape[1], plan.page_table.stride(0),
            LEVEL=level, TOP_K=top_k, PADDED_K=padded(top_k), SEGMENT=segment, PAGE=page_size,
            BLOCK_TOKENS=plan.block_tokens,
        )  # fmt: skip
        if survivors is None:
            return
        candidates = survivors
        level += 1
