"""What lets `sparse.scores` and `sparse.top_k` choose among entries: queries, plans, and the best score of each block.

Those kernels count keys by position. A plan whose positions are numbers of entries makes them work unchanged. So does
a choice among candidates, whose list serves as a token's own page table, of pages as long as a block.
Bound: launch latency, but for the maxima, which read all scores once more.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.cache import rotated
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.gpu.sparse.keys import load_head, store_head
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import IndexCache, IndexQueries, PagedPlan, Rotary

_BLOCK_H = 8
_MAXIMA_AT_ONCE = 512
_MOST_MAXIMA_PROGRAMS = 16  # for a row


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _index_queries(
    query, weights, positions, table, out_values, out_weights, query_stride, weight_stride, weight_scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, ADJACENT: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    present = head < HEADS
    place = token * HEADS + head
    weight = tl.load(weights + token * weight_stride + head, present, 0.0).to(tl.float32)
    rope, plain = load_head(query + token * query_stride + head * DIM, present, DIM, ROPE, False, PADDED)
    rope = rotated(rope, table + tl.load(positions + token).to(tl.int64) * ROPE, ROPE, ADJACENT)
    scale = store_head(out_values + place * DIM, present, rope, plain, DIM, ROPE, False)
    tl.store(out_weights + place, weight * weight_scale * scale, present)


def index_queries(
    runtime: Runtime,
    query: Tensor,
    weights: Tensor,
    weight_scale: float,
    positions: Tensor,
    rotary: Rotary,
    cache: IndexCache,
) -> IndexQueries:
    tokens, heads, dim = query.shape
    rope = rotary.table.shape[1]
    assert query.stride()[1:] == (dim, 1)
    out = IndexQueries(cache.data.new_empty(query.shape), weights.new_empty(weights.shape, dtype=torch.float32))
    runtime.launch(
        _index_queries, (tokens, cdiv(heads, _BLOCK_H)), Tiles(num_warps=1),
        query, weights, positions, rotary.table, *out, query.stride(0), weights.stride(0), weight_scale,
        HEADS=heads, DIM=dim, ROPE=rope, ADJACENT=rotary.adjacent_pairs, PADDED=padded(max(rope, dim - rope)),
        BLOCK_H=_BLOCK_H, launch_next_early=tokens == 1,
    )  # fmt: skip
    return out


@triton.jit
def _store_block(place, row, first, tokens, keys):
    """One whose tokens all see `keys`."""
    field = tl.arange(0, t.BLOCK_FIELDS)
    block = tl.where(field == t.ROW, row, tl.where(field == t.FIRST, first, 0))
    block = tl.where((field == t.TOKENS) & (keys > 0), tokens, block)
    tl.store(place + field, tl.where((field == t.POSITION) | (field == t.END), keys, block))


@triton.jit
def _plan_entries(
    blocks, whole, by_token,
    BLOCK_TOKENS: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr, MOST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each token of each block."""
    pdl_wait(PDL)
    index = tl.program_id(0) // BLOCK_TOKENS
    offset = tl.program_id(0) % BLOCK_TOKENS
    block = blocks + index * t.BLOCK_FIELDS
    row = tl.load(block + t.ROW)
    first = tl.load(block + t.FIRST)
    tokens = tl.load(block + t.TOKENS)
    position = tl.load(block + t.POSITION)
    end = tl.load(block + t.END)
    if offset == 0:
        most_visible = tl.where(tokens > 0, tl.minimum(position + tokens, end) // RATIO, 0)
        _store_block(whole + index * t.BLOCK_FIELDS, row, first, tokens, most_visible)

    token = first + offset
    visible = tl.where(offset < tokens, tl.minimum(position + offset + 1, end) // RATIO, 0)
    by_token += tl.program_id(0) * t.BLOCK_FIELDS
    _store_block(by_token, row, token, 1, visible)
    if SIZE > 0:
        kind = tl.num_programs(0) * t.BLOCK_FIELDS
        count = tl.cdiv(visible, SIZE)
        _store_block(by_token + kind, row, token, 1, count)
        _store_block(by_token + 2 * kind, token, token, 1, visible - tl.maximum(count - MOST, 0) * SIZE)


def plan_entries(runtime: Runtime, plan: PagedPlan, ratio: int, candidates: tuple[int, int] | None) -> PagedPlan:
    rows = len(plan.blocks) * plan.block_tokens
    size, most = candidates or (0, 0)
    whole = torch.empty_like(plan.blocks)
    by_token = whole.new_empty(3 if candidates else 1, rows, t.BLOCK_FIELDS)
    runtime.launch(
        _plan_entries, (rows,), Tiles(num_warps=1), plan.blocks, whole, by_token,
        BLOCK_TOKENS=plan.block_tokens, RATIO=ratio, SIZE=size, MOST=most,
    )  # fmt: skip
    return PagedPlan(plan.page_table, whole, plan.block_tokens, by_token=by_token)


@triton.jit
def _block_maxima(scores, blocks, out, width, SIZE: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    count = tl.cdiv(tl.load(blocks + row * t.BLOCK_FIELDS + t.END), SIZE)
    for start in range(tl.program_id(1) * BLOCK_N, count, tl.num_programs(1) * BLOCK_N):
        block = start + tl.arange(0, BLOCK_N)
        own = scores + (row * width + block[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
        best = tl.max(tl.load(own, (block < count - 1)[:, None], float("inf")), 1)
        tl.store(out + row * width + block, best, block < count)


def block_maxima(runtime: Runtime, scores: Tensor, blocks: Tensor, size: int) -> Tensor:
    rows, width = len(scores), scores.shape[1] // size
    assert scores.is_contiguous() and scores.shape[1] % size == 0
    out = scores.new_empty(rows, width)
    programs = min(cdiv(width, _MAXIMA_AT_ONCE), _MOST_MAXIMA_PROGRAMS)
    runtime.launch(
        _block_maxima, (rows, programs), Tiles(), scores, blocks, out, width, SIZE=size, BLOCK_N=_MAXIMA_AT_ONCE
    )
    return out
