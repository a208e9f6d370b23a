"""How a GEMM is cut into jobs: a tile of tokens, a split-K part, and a run of neighbouring tiles of weight rows.

There are three kinds of token tile:
- one matrix: `count` tokens, BLOCK_M at a time;
- sorted experts: a row of the tile table;
- unsorted experts, where two tokens seldom share one: each (token, choice) pair by itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The tile table is int32 [1 + tiles, TILE_FIELDS]. Row 0 starts with the number of tiles; the others have these fields.
TILE_MATRIX = tl.constexpr(0)
TILE_LOW = tl.constexpr(1)  # the tile's first place
TILE_HIGH = tl.constexpr(2)  # the end of its matrix's places
TILE_FIELDS = tl.constexpr(4)

_CLUSTER = tl.constexpr(8)  # token tiles that take turns on a weight tile, so that both stay in the L2 cache


class Pairs(NamedTuple):
    """Which expert multiplies which (token, choice) pair. A pair's place is its row of the result."""

    ids: Tensor  # int32 [tokens, choices]
    first: int  # the id of matrix 0
    valid: Tensor | None  # int32 [1]: how many tokens are real
    table: Tensor | None = None  # the tile table, where the pairs are sorted by expert
    sources: Tensor | None = None  # the token at each sorted place
    from_tokens: bool = True  # or the input is by place too


class JobArguments(NamedTuple):
    """`Pairs` as a GEMM kernel's arguments, in their order. What the kernel does not read is None."""

    table: Tensor | None = None
    sources: Tensor | None = None
    ids: Tensor | None = None
    valid: Tensor | None = None
    first: int = 0
    choices: int = 1


class GemmSchedule(NamedTuple):
    """In a kernel: what turns a job's number into a `GemmJob`."""

    token_tiles: tl.tensor
    split_k: tl.tensor
    runs: tl.tensor
    table: tl.tensor
    ids: tl.tensor
    first: tl.tensor
    stack: tl.tensor
    places: tl.tensor  # tokens, or pairs
    k_steps: tl.tensor


class GemmJob(NamedTuple):
    matrix: tl.tensor
    low: tl.tensor  # its places go from here up to `high`, and may be none
    high: tl.tensor
    k_part: tl.tensor
    run: tl.tensor


def job_arguments(pairs: Pairs | None) -> JobArguments:
    if pairs is None:
        return JobArguments()
    if pairs.table is not None:
        return JobArguments(table=pairs.table, sources=pairs.sources if pairs.from_tokens else None)
    return JobArguments(ids=pairs.ids, valid=pairs.valid, first=pairs.first, choices=pairs.ids.shape[1])


def most_token_tiles(pairs: Pairs | None, count: int, block_m: int) -> int:
    if pairs is None:
        return -(-count // block_m)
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
def count_jobs(schedule):
    return schedule.token_tiles * schedule.split_k * schedule.runs


@triton.jit
def locate(number, schedule, BLOCK_M: tl.constexpr):
    """The `GemmJob` with this number. Each split-K part of a token tile takes a turn of its own in a cluster."""
    runs = schedule.runs
    cluster = number // (runs * _CLUSTER) * _CLUSTER
    turns = tl.minimum(schedule.token_tiles * schedule.split_k - cluster, _CLUSTER)
    turn = cluster + (number - cluster * runs) % turns
    run = (number - cluster * runs) // turns
    tile = turn // schedule.split_k
    k_part = turn % schedule.split_k
    if schedule.table is not None:
        entry = schedule.table + TILE_FIELDS + tile * TILE_FIELDS
        matrix = tl.load(entry + TILE_MATRIX)
        low = tl.load(entry + TILE_LOW)
        high = tl.load(entry + TILE_HIGH)
    elif schedule.ids is not None:
        matrix = tl.load(schedule.ids + tile) - schedule.first
        held = (matrix >= 0) & (matrix < schedule.stack)
        low = tile
        high = tl.where(held, low + 1, low)
    else:
        matrix = 0
        low = tile * BLOCK_M
        high = schedule.places
    return GemmJob(matrix, low, high, k_part, run)


@triton.jit
def first_k_step(k_part, schedule):
    """Of a split-K part, which ends where the next one begins."""
    return schedule.k_steps * k_part // schedule.split_k


@triton.jit
def input_rows(places, present, sources, ids, choices, FROM_TOKENS: tl.constexpr):
    """The row of the input that each place multiplies."""
    if sources is not None:
        places = tl.load(sources + places, present, 0)
    elif ids is not None and FROM_TOKENS:
        places //= choices
    return places.to(tl.int64)
