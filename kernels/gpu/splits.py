"""Splitting paged attention along the keys: a plan once a step, and a merge of the parts in each layer.

The grid and the scratch memory depend on the batch and the chip, never on the lengths.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.gpu.softmax import LOG2_E, online_softmax_finish, online_softmax_step
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Splits

UNIT = 64  # splits start at multiples of this many keys
_MOST_BLOCKS = 2048  # more than this fill the chip without splitting
_EARLY_BLOCKS = 32  # up to here, the next launch gains by loading its weights before the merge has its inputs


@triton.jit(do_not_specialize=["count", "wave", "most"])
def _plan(
    blocks, page_table, work, first_pages, merges, count, wave, most, table_row,
    LANES: tl.constexpr, UNIT: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Cuts each block evenly, into parts of at most `longest` units of keys.

    Grid:   a program for each work item. Program i writes item i and merge i.
    Tile:   all blocks, a lane each.
    Layout: `blocks`, `work` and `merges` are rows of `types.BLOCK_FIELDS`.
    Bound:  latency: a chain of reductions over the blocks.
    Why:    every program works out the whole plan and keeps its own row, so none waits for another.
    """
    pdl_wait(PDL)
    item = tl.program_id(0)
    block = tl.arange(0, LANES)
    field = tl.arange(0, t.BLOCK_FIELDS)
    used = tl.load(blocks + block * t.BLOCK_FIELDS + t.TOKENS, block < count, 0) > 0
    units = tl.where(used, tl.maximum(tl.cdiv(tl.load(blocks + block * t.BLOCK_FIELDS + t.END, used, 0), UNIT), 1), 0)
    total = tl.maximum(tl.sum(units), 1)
    longest = tl.cdiv(total, most)
    for waves in range(most // wave, 1, -1):  # fewer parts are better if they fill whole waves, and nearly equally
        tried = tl.cdiv(total * 9, waves * wave * 8)
        longest = tl.where(tl.sum(tl.cdiv(units, tried)) <= waves * wave, tried, longest)
    even = tl.cdiv(total, wave)
    for slack in tl.static_range(4, -1, -1):  # somewhat longer parts are better if they then all run at once
        tried = even + tl.cdiv(even * slack, 16)
        longest = tl.where(tl.sum(tl.cdiv(units, tried)) <= wave, tried, longest)
    parts = tl.cdiv(units, longest)
    shared = tl.where(parts > 1, parts, 0)
    part_ends = tl.cumsum(parts, 0)
    first_slots = tl.cumsum(shared, 0) - shared

    mine = (part_ends - parts <= item) & (item < part_ends)
    part = item - tl.sum(tl.where(mine, part_ends - parts, 0))
    of = tl.sum(tl.where(mine, parts, 0))
    size = tl.sum(tl.where(mine, units, 0))
    source = blocks + tl.sum(tl.where(mine, block, 0)) * t.BLOCK_FIELDS
    start = size * part // tl.maximum(of, 1) * UNIT
    end = size * (part + 1) // tl.maximum(of, 1) * UNIT
    end = tl.minimum(end, tl.load(source + t.END, of > 0, 0))
    entry = tl.where(field == t.START, start, tl.where(field == t.END, end, tl.load(source + field, of > 0, 0)))
    entry = tl.where(field == t.SLOT, tl.sum(tl.where(mine, first_slots, 0)) + part, entry)
    tl.store(work + item * t.BLOCK_FIELDS + field, tl.where(field == t.SPLITS, of, entry))
    keys = start + tl.arange(0, 2) * UNIT
    pages = tl.load(page_table + tl.load(source + t.ROW, of > 0, 0) * table_row + keys // PAGE, keys < end, 0)
    tl.store(first_pages + 2 * item + tl.arange(0, 2), pages)

    if item < tl.minimum(count, most):
        mine = (parts > 1) & (tl.cumsum((parts > 1).to(tl.int32), 0) == item + 1)
        of = tl.sum(tl.where(mine, parts, 0))
        entry = tl.load(blocks + tl.sum(tl.where(mine, block, 0)) * t.BLOCK_FIELDS + field, of > 0, 0)
        entry = tl.where(field == t.SLOT, tl.sum(tl.where(mine, first_slots, 0)), entry)
        tl.store(merges + item * t.BLOCK_FIELDS + field, tl.where(field == t.SPLITS, of, entry))


def plan_splits(
    runtime: Runtime, page_table: Tensor, blocks: Tensor, page: int, tiles: Tiles, per_item: int
) -> Splits | None:
    """A work item takes `per_item` programs."""
    count = len(blocks)
    processors = runtime.target.processors
    most = int(tiles.split_programs * processors) // per_item
    if runtime.deterministic or count > _MOST_BLOCKS or most < 2:
        return None
    wave = max(min(most, tiles.max_programs * processors // per_item), 1)
    work = blocks.new_empty(count + most, t.BLOCK_FIELDS)
    first_pages = blocks.new_empty(count + most, 2)
    merges = blocks.new_empty(min(count, most), t.BLOCK_FIELDS)
    lanes = 256 if count <= 256 else _MOST_BLOCKS
    runtime.launch(
        _plan, (len(work),), Tiles(num_warps=lanes // 256), blocks, page_table, work, first_pages, merges, count, wave,
        most, page_table.stride(0), LANES=lanes, UNIT=max(UNIT, tiles.block_n), PAGE=page,
    )  # fmt: skip
    return Splits(work, first_pages, merges, most + len(merges), wave)


@triton.jit(do_not_specialize=["count"])
def _merge(
    merges, part_out, part_lse, out, lse, count,
    HEADS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, VALUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Weighs the splits' results by their log-sum-exp. A split without keys has weight 0 and zeros.

    Grid:   (query rows of some merges, spans of the value); further merges are looped over.
    Tile:   one query row's BLOCK_N columns, BLOCK_M splits at a time.
    Layout: `part_out` is [slots, BLOCK_TOKENS, HEADS, VALUE], and `part_lse` lacks the last axis.
    Bound:  the latency of reading the parts from the L2 cache.
    Why:    a fixed order gives the same bits in every run. The grid is small, since often nothing was split.
    """
    rows: tl.constexpr = BLOCK_TOKENS * HEADS
    index = tl.program_id(0) // rows
    row = tl.program_id(0) % rows
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    # The plan may be read early: this kernel starts only once the attention before it has waited for the plan.
    tokens, first, slot, splits = _merge_entry(merges, index, count)
    pdl_wait(PDL)
    while tokens > 0:  # the merges in use come first
        index += tl.num_programs(0) // rows
        following = _merge_entry(merges, index, count)
        present = row < tokens * HEADS
        total = tl.zeros((1, BLOCK_N), tl.float32)
        row_max = tl.full((1,), -float("inf"), tl.float32)
        row_sum = tl.zeros((1,), tl.float32)
        for start in range(0, tl.where(present, splits, 0), BLOCK_M):
            split = start + tl.arange(0, BLOCK_M)
            place = (slot + split) * rows + row
            scores = tl.load(part_lse + place, split < splits, -float("inf"))
            mask = (split < splits)[:, None] & (columns < VALUE)[None, :]
            parts = tl.load(part_out + place[:, None] * VALUE + columns[None, :], mask, 0.0).to(tl.float32)
            weights, decay, row_max, row_sum = online_softmax_step(scores[None, :], LOG2_E, row_max, row_sum)
            total = total * decay[:, None] + tl.sum(parts * tl.reshape(weights, (BLOCK_M, 1)), 0)[None, :]
        total, row_lse = online_softmax_finish(total, row_max, row_sum)
        target = first.to(tl.int64) * HEADS + row
        tl.store(out + target * VALUE + columns[None, :], total, present & (columns < VALUE)[None, :])
        tl.store(lse + target + tl.arange(0, 1), row_lse, present & (tl.program_id(1) == 0))
        tokens, first, slot, splits = following


@triton.jit
def _merge_entry(merges, index, count):
    entry = merges + index * t.BLOCK_FIELDS
    exists = index < count
    first = tl.load(entry + t.FIRST, exists, 0)
    slot = tl.load(entry + t.SLOT, exists, 0)
    return tl.load(entry + t.TOKENS, exists, 0), first, slot, tl.load(entry + t.SPLITS, exists, 0)


def merge(
    runtime: Runtime,
    splits: Splits,
    blocks: int,
    block_tokens: int,
    parts: tuple[Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
) -> None:
    _, heads, value = out.shape
    rows = block_tokens * heads
    bucket = runtime.bucket(blocks)
    tiles = runtime.tuning.pick("merge", rows=bucket * rows, splits=padded(splits.wave // bucket))
    count = len(splits.merges)
    columns = min(tiles.block_n, padded(value))
    spans = cdiv(value, columns)
    at_once = min(count, cdiv(16 * runtime.target.processors, rows * spans))  # often none is in use
    runtime.launch(
        _merge, (at_once * rows, spans), tiles, splits.merges, *parts, out, lse, count,
        launch_next_early=bucket <= _EARLY_BLOCKS, HEADS=heads, BLOCK_TOKENS=block_tokens, VALUE=value,
        BLOCK_M=tiles.block_m, BLOCK_N=columns,
    )  # fmt: skip
