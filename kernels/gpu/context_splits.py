"""Splitting expanded attention along a context's keys, where a chunk has too few tiles of queries to fill the chip.

The first split goes on from the earlier result, in place. The others leave theirs in scratch memory, for the merge.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, cdiv, load_columns, pdl_wait, store_columns
from mlaserve.kernels.gpu.softmax import LOG2_E, online_softmax_finish, online_softmax_step
from mlaserve.kernels.tuning import Tiles, padded

_MOST_SPLITS = 16
_MOST_WAVES = 8  # of programs after splitting, which bounds the scratch memory
_SPLIT_COST = 6  # a program's start, its end and its share of the merge take about as long as so many tiles of keys
_MERGED_ROWS = 16


class Parts(NamedTuple):
    """The results of all splits but the first. A log-sum-exp of -inf marks a row that nothing has written."""

    out: Tensor  # [splits - 1, tokens, heads, value]
    lse: Tensor  # [splits - 1, tokens, heads]


def count_splits(runtime: Runtime, tiles: Tiles, programs: int, keys: int) -> int:
    """With how many splits `programs` of `keys` each end soonest. `split_programs` of them run on a processor."""
    wave = int(tiles.split_programs * runtime.target.processors)
    most = min(_MOST_WAVES * wave // programs, _MOST_SPLITS)

    def duration(splits: int) -> int:
        return cdiv(programs * splits, wave) * (cdiv(keys, splits * tiles.block_n) + _SPLIT_COST)

    best = min(range(1, most + 1), key=duration) if most > 1 else 1
    return max(best, 2) if wave and runtime.only_compiles else best  # so that warm-up meets the merge at any size


def new_parts(out: Tensor, splits: int) -> Parts:
    lse = out.new_full((splits - 1, *out.shape[:2]), -torch.inf, dtype=torch.float32)
    return Parts(out.new_empty(splits - 1, *out.shape), lse)


@triton.jit
def keys_of_split(split, splits, keys, BLOCK_N: tl.constexpr):
    """How many of a segment's keys lie before the split's, and how many it has. The last splits may have none."""
    length = tl.cdiv(keys, splits * BLOCK_N) * BLOCK_N
    before = tl.minimum(split * length, keys)
    return before, tl.minimum(keys - before, length)


@triton.jit(do_not_specialize=["rows", "parts"])
def _merge_context(
    out, lse, part_out, part_lse, rows, parts,
    VALUE: tl.constexpr, PADDED: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Weighs the splits' results by their log-sum-exp.

    Grid:   tiles of the `rows`, which are (token, head) pairs.
    Tile:   BLOCK_M whole rows, of one split after the other.
    Layout: see `Parts`.
    Bound:  reading the parts.
    Why:    a fixed order gives the same bits in every run.
    """
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    present = row < rows
    total = load_columns(out + row * VALUE, present, VALUE, PADDED).to(tl.float32)
    row_max = tl.load(lse + row, present, 0.0) * LOG2_E
    row_sum = tl.where(row_max == -float("inf"), 0.0, 1.0)
    for part in range(parts):
        place = row + part * rows
        score = tl.load(part_lse + place, present, -float("inf"))
        result = load_columns(part_out + place * VALUE, present, VALUE, PADDED).to(tl.float32)
        weight, decay, row_max, row_sum = online_softmax_step(score[:, None], LOG2_E, row_max, row_sum)
        total = total * decay[:, None] + tl.where(score[:, None] == -float("inf"), 0.0, result * weight)
    total, row_lse = online_softmax_finish(total, row_max, row_sum)
    tl.debug_barrier()  # every warp has read the earlier result
    store_columns(out + row * VALUE, present, total, VALUE)
    tl.store(lse + row, row_lse, present)


def merge_context(runtime: Runtime, parts: Parts, out: Tensor, lse: Tensor) -> None:
    value = out.shape[2]
    runtime.launch(
        _merge_context, (cdiv(lse.numel(), _MERGED_ROWS),), Tiles(), out, lse, *parts, lse.numel(), len(parts.out),
        VALUE=value, PADDED=padded(value), BLOCK_M=_MERGED_ROWS,
    )  # fmt: skip
