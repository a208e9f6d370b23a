"""An exact top-k that does not sort: search for the k-th best score, then keep what reaches it, in its order.

Grid: tokens, by segments of the most candidates that the launch allows. Programs past a token's own end at once.
Tile: a segment of SEGMENT scores, read once into registers. Each step of the search counts those above a guess.
A token with several segments gets the best of each as its candidates in the next launch, until one segment is left.
The order of positions is kept throughout, so a tie goes to the earlier one on every rank and in every batch.
Bound: the search's steps, each a sum across the program. There are about 8, and never more than 44.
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
_GUESSED_STEPS = tl.constexpr(12)
_LOWEST = tl.constexpr(-(2**31))
_HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit
def _as_float(key):
    return ordered_bits(key).to(tl.float32, bitcast=True)


@triton.jit
def _threshold(keys, present, count, TOP_K: tl.constexpr):
    """A key that exactly TOP_K reach, or else the TOP_K-th largest. Absent keys are the lowest, and never a guess."""
    low = tl.min(tl.where(present, keys, _HIGHEST))
    high = tl.max(keys)
    reach_low = count  # at least TOP_K
    above_high = 0  # fewer than TOP_K
    step = 0
    while (low < high) & (reach_low > TOP_K):
        # In the tail of a bell curve, the logarithm of the count falls about evenly with the score.
        upper = tl.log2(reach_low.to(tl.float32))
        share = (upper - tl.log2(TOP_K + 0.0)) / (upper - tl.log2(above_high + 0.5))
        guess = ordered_bits(_as_float(low) + share * (_as_float(high) - _as_float(low)))
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and without overflow
        guess = tl.where((step < _GUESSED_STEPS) & (low < guess) & (guess <= high), guess, middle)
        reach = tl.sum((keys >= guess).to(tl.int32))
        enough = reach >= TOP_K
        low = tl.where(enough, guess, low)
        reach_low = tl.where(enough, reach, reach_low)
        high = tl.where(enough, high, guess - 1)
        above_high = tl.where(enough, above_high, reach)
        step += 1
    return low


@triton.jit
def _keep_best(
    scores, positions, first_position, count, pages, next_scores, next_positions, out, mask, mask_words, last,
    TOP_K: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Of `count` <= SIZE candidates. If they are the `last`, their slots go to `out` and their bits to `mask`."""
    lane = tl.arange(0, SIZE)
    present = lane < count
    values = tl.load(scores + lane, present, 0.0)
    keys = tl.where(present, ordered_bits(tl.where(values == 0, 0.0, values)), _LOWEST)  # -0 ties with 0
    threshold = _threshold(keys, present, count, TOP_K)

    above = keys > threshold
    tied = present & (keys == threshold)
    both = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # no count passes 2 ** 14
    before = tl.cumsum(both, 0) - both
    ties_kept = TOP_K - (tl.sum(both) & 0xFFFF)
    ties_before = before >> 16
    kept = above | (tied & (ties_before < ties_kept))
    place = (before & 0xFFFF) + tl.minimum(ties_before, ties_kept)
    position = first_position + lane if positions is None else tl.load(positions + lane, kept, 0)
    if last:
        tl.store(out + place, tl.load(pages + position // PAGE, kept, 0) * PAGE + position % PAGE, kept)
        if mask is not None:
            word = tl.arange(0, SIZE // 32)
            bits = tl.reshape(kept.to(tl.int32) << lane % 32, (SIZE // 32, 32))
            tl.store(mask + word, tl.sum(bits, 1), word < mask_words)
    elif next_scores is not None:
        tl.store(next_scores + place, _as_float(keys), kept)
        tl.store(next_positions + place, position, kept)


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
    last = candidates <= SEGMENT
    scores += row * stride + start
    if positions is not None:
        positions += row * stride + start
    if next_scores is not None:
        next_scores += row * next_stride + segment * TOP_K
        next_positions += row * next_stride + segment * TOP_K
    if candidates <= TOP_K:  # only at level 0: all are chosen, and none was scored
        position = tl.arange(0, PADDED_K)
        slots = tl.load(pages + position // PAGE, position < count, 0) * PAGE + position % PAGE
        tl.store(out + position, tl.where(position < count, slots, -1), position < TOP_K)
        if mask is not None:
            tl.store(mask + position, -1, position < tl.cdiv(count, 32))
    elif count <= SEGMENT // 4:  # a step of the search costs by the tile, whatever is in it
        _keep_best(
            scores, positions, start, count, pages, next_scores, next_positions, out, mask, mask_words, last,
            TOP_K, PAGE, SEGMENT // 4,
        )  # fmt: skip
    elif count <= SEGMENT // 2:
        _keep_best(
            scores, positions, start, count, pages, next_scores, next_positions, out, mask, mask_words, last,
            TOP_K, PAGE, SEGMENT // 2,
        )  # fmt: skip
    else:
        _keep_best(
            scores, positions, start, count, pages, next_scores, next_positions, out, mask, mask_words, last,
            TOP_K, PAGE, SEGMENT,
        )  # fmt: skip


def select_top(
    runtime: Runtime, scores: Tensor, plan: PagedPlan, page_size: int, out: Tensor, mask: Tensor | None = None
) -> None:
    top_k = out.shape[1]
    segment = padded(longest_masked(top_k), _SHORTEST_SEGMENT)
    assert segment >= 2 * top_k and scores.is_contiguous() and out.is_contiguous()
    lanes = 64 if runtime.target.amd else 32
    tiles = Tiles(num_warps=max(segment // (_SCORES_PER_THREAD * lanes), 1))
    rows = len(scores)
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
