"""How a GEMM is cut into jobs: a tile of tokens, a split-K part and a run of weight rows.

There are three kinds of token tile. One matrix: `count` tokens, BLOCK_M at a time. Sorted experts: a row of `table`.
Unsorted experts, where two tokens seldom share one: each (token, choice) pair is a tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Pairs(NamedTuple):
    """Which expert multiplies which pair. A pair's place is its row of the result."""

    ids: Tensor  # int32 [tokens, choices]
    first: int  # the id of matrix 0
    valid: Tensor | None
    table: Tensor | None = None  # int32 [1 + tiles, 4]: the number of tiles, then (matrix, first place, end) of each
    sources: Tensor | None = None  # the token at each sorted place
    from_tokens: bool = True  # or the input is by place too


def job_arguments(pairs: Pairs | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, int, int]:
    """(table, sources, ids, valid, first, choices), with None for what the kernel does not read."""
    if pairs is None:
        return None, None, None, None, 0, 1
    if pairs.table is not None:
        return pairs.table, pairs.sources if pairs.from_tokens else None, None, None, 0, 1
    return None, None, pairs.ids, pairs.valid, pairs.first, pairs.ids.shape[1]


def most_token_tiles(pairs: Pairs | None, count: int, tile: int) -> int:
    if pairs is None:
        return -(-count // tile)
    return count if pairs.table is None else len(pairs.table) - 1


@triton.jit
def count_token_tiles(table, ids, valid, count, choices, BLOCK_M: tl.constexpr):
    if table is not None:
        return tl.load(table)
    elif ids is not None:
        return count if valid is None else tl.minimum(count, tl.load(valid) * choices)
    else:
        return (count + BLOCK_M - 1) // BLOCK_M


@triton.jit
def locate(job, token_tiles, split_k, runs, table, ids, first, stack, count, BLOCK_M: tl.constexpr):
    """The job's matrix, its places from `low` up to `high`, which may be none, its split and its run."""
    # Eight token tiles take turns on each weight tile, so that both stay in the L2 cache.
    cluster = job // (8 * runs) * 8
    turns = tl.minimum(token_tiles * split_k - cluster, 8)
    tile = cluster + (job - cluster * runs) % turns
    run = (job - cluster * runs) // turns
    tile, split = tile // split_k, tile % split_k
    if table is not None:
        entry = table + 4 + tile * 4
        matrix = tl.load(entry)
        low = tl.load(entry + 1)
        high = tl.load(entry + 2)
    elif ids is not None:
        matrix = tl.load(ids + tile) - first
        low = tile
        high = tl.where((matrix >= 0) & (matrix < stack), low + 1, low)
    else:
        matrix = 0
        low = tile * BLOCK_M
        high = count
    return matrix, low, high, split, run


@triton.jit
def input_rows(places, present, sources, ids, choices, FROM_TOKENS: tl.constexpr):
    if sources is not None:
        places = tl.load(sources + places, present, 0)
    elif ids is not None and FROM_TOKENS:
        places //= choices
    return places.to(tl.int64)
