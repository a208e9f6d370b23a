"""The indexer's scores of a sequence's cached keys, which is all of sparse attention that grows with the context.

Grid: tiles of each block's tokens, by splits of the keys. It depends on the longest context allowed, not on any length.
Tile: BLOCK_N keys by BLOCK_M columns, a column being one head of one token. The queries stay put while keys stream by.
Layout: keys are the left operand, so a token's heads lie along a thread's own registers, where their sum is cheap.
Bound: memory in decode, at 132 bytes a key. In prefill, FP8 matrix instructions and the ReLU between them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, load_columns, pdl_wait
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import IndexCache, IndexQueries, PagedPlan

# Many blocks fill the chip unsplit. But one long context among them would then be waited for, so it is still split.
_LONG_SPLIT = 4096  # keys
_LONG_SPLITS = 16


@triton.jit(do_not_specialize=["least_keys"])
def _score(
    queries, weights, cache, cache_scales, page_table, blocks, scores, least_keys, table_stride, score_stride, top_k,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, TILE_TOKENS: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tiles: tl.constexpr = (BLOCK_TOKENS + TILE_TOKENS - 1) // TILE_TOKENS
    block_index = tl.program_id(0) // tiles
    tile_start = tl.program_id(0) % tiles * TILE_TOKENS
    block = blocks + block_index * t.BLOCK_FIELDS
    tokens = tl.load(block + t.TOKENS)
    first = tl.load(block + t.FIRST)
    length = tl.load(block + t.END)
    page_table += tl.load(block + t.ROW) * table_stride
    split_keys = tl.cdiv(tl.maximum(tl.cdiv(length, tl.num_programs(1)), least_keys), BLOCK_N) * BLOCK_N
    start = tl.program_id(1) * split_keys
    end = tl.minimum(start + split_keys, length)
    if (tile_start >= tokens) | (length <= top_k) | (start >= end):
        return

    column = tl.arange(0, TILE_TOKENS * PADDED_HEADS)
    column_token = tile_start + column // PADDED_HEADS
    present = (column_token < tokens) & (column % PADDED_HEADS < HEADS)
    place = (first + column_token).to(tl.int64) * HEADS + column % PADDED_HEADS
    query = load_columns(queries + place * DIM, present, DIM, PADDED_DIM)
    weight = tl.load(weights + place, present, 0.0)
    token = tile_start + tl.arange(0, TILE_TOKENS)
    score_rows = scores + (block_index * BLOCK_TOKENS + token).to(tl.int64) * score_stride

    for tile in tl.range(start, end, BLOCK_N, num_stages=STAGES):
        position = tile + tl.arange(0, BLOCK_N)
        cached = position < end
        slot = tl.load(page_table + position // PAGE, cached, 0).to(tl.int64) * PAGE + position % PAGE
        keys = load_columns(cache + slot * DIM, cached, DIM, PADDED_DIM)
        by_head = tl.maximum(dot(keys, query.T), 0.0) * weight[None, :]
        by_token = tl.sum(tl.reshape(by_head, (BLOCK_N, TILE_TOKENS, PADDED_HEADS)), 2)
        if cache_scales is not None:  # they are positive, so they pass through the ReLU
            by_token *= tl.load(cache_scales + slot, cached, 0.0)[:, None]
        tl.store(score_rows[None, :] + position[:, None], by_token, cached[:, None] & (token < tokens)[None, :])


def score_index(runtime: Runtime, queries: IndexQueries, cache: IndexCache, plan: PagedPlan, top_k: int) -> Tensor:
    _, heads, dim = queries.values.shape
    page = cache.data.shape[1]
    capacity = plan.page_table.shape[1] * page
    scores = queries.weights.new_empty(len(plan.blocks) * plan.block_tokens, capacity, dtype=torch.float32)
    if capacity <= top_k:
        return scores

    # Another shape of tile may add the heads in another order, so under --deterministic a tile is always one token.
    padded_heads = padded(heads, 16)
    most_tokens = 1 if runtime.deterministic else padded(plan.block_tokens)
    columns = most_tokens * padded_heads
    usual = cache.scales is not None and dim == 128 and heads in (32, 64) and page >= 64
    tiles = runtime.tuning.pick(
        "index_scores", bytes=cache.data.element_size(), heads=padded_heads, columns=columns,
        hopper=int(runtime.hopper and usual),
    )  # fmt: skip
    tile_tokens = max(min(tiles.block_m // padded_heads, most_tokens), 1)
    programs = len(plan.blocks) * cdiv(plan.block_tokens, tile_tokens)
    filling = cdiv(int(tiles.split_programs * runtime.target.processors), programs)
    long_splits = min(cdiv(capacity, _LONG_SPLIT), _LONG_SPLITS)
    splits = min(max(filling, long_splits), cdiv(capacity, tiles.block_n))
    least_keys = tiles.block_n if filling >= long_splits else _LONG_SPLIT // max(filling, 1)
    arguments = *queries, *cache, plan.page_table, plan.blocks, scores, least_keys, plan.page_table.stride(0), capacity
    sizes: dict[str, Any] = {"HEADS": heads, "PAGE": page, "BLOCK_TOKENS": plan.block_tokens}
    sizes |= {"TILE_TOKENS": tile_tokens, "STAGES": tiles.num_stages}
    if tiles.variant == "hopper":
        from mlaserve.kernels.gpu.hopper.scores import score_prompt

        assert runtime.hopper and usual and (tiles.block_n, tiles.num_warps) == (64, 4)
        runtime.launch(score_prompt, (programs, splits), tiles, *arguments, top_k, **sizes)
    else:
        runtime.launch(
            _score, (programs, splits), tiles, *arguments, top_k,
            PADDED_HEADS=padded_heads, DIM=dim, PADDED_DIM=padded(dim, 32), BLOCK_N=tiles.block_n, **sizes,
        )  # fmt: skip
    return scores
