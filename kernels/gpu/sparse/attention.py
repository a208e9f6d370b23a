"""Absorbed MLA over a list of cache slots for each token, for decode and prefill alike.

Grid: tokens, by tiles of their heads, by splits of the list. Few tokens are split to fill the chip, and then merged.
Tile: BLOCK_M heads by BLOCK_N listed entries. No two tokens share a list, so a tile's rows are one token's heads.
Layout: each entry is gathered whole, and loaded once for both of its GEMMs.
Bound: with few heads, the gather: 2.4 MB a token at 2,048 entries, from L2 in prefill. From 64 heads, the GEMMs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, load_columns, pdl_wait, store_columns
from mlaserve.kernels.gpu.softmax import LOG2_E, online_softmax_finish, online_softmax_step
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import KVCache, PagedPlan

_MOST_SPLITS = 32
_MERGED_COLUMNS = 128  # in a program


@triton.jit(do_not_specialize=["splits"])
def _attend_list(
    query, cache, scales, blocks, lists, sinks, out, part_out, part_lse, scale, splits, query_stride,
    HEADS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, TOP_K: tl.constexpr, VALUE: tl.constexpr, KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr, PADDED_KEY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    head_tiles: tl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    head = tl.program_id(0) % head_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    split = tl.program_id(0) // head_tiles % splits
    row = tl.program_id(0) // head_tiles // splits  # among the blocks' tokens
    block = blocks + row // BLOCK_TOKENS * t.BLOCK_FIELDS
    token = (tl.load(block + t.FIRST) + row % BLOCK_TOKENS).to(tl.int64)
    listed = tl.minimum(tl.load(block + t.POSITION) + row % BLOCK_TOKENS + 1, TOP_K)
    if row % BLOCK_TOKENS >= tl.load(block + t.TOKENS):
        return
    split_entries = tl.cdiv(tl.cdiv(listed, splits), BLOCK_N) * BLOCK_N
    start = split * split_entries
    end = tl.minimum(start + split_entries, listed)

    present = head < HEADS
    query += token * query_stride + head * (VALUE + KEY)
    query_latent = load_columns(query, present, VALUE, PADDED_VALUE)
    query_rope = load_columns(query + VALUE, present, KEY, PADDED_KEY)
    total = tl.zeros((BLOCK_M, PADDED_VALUE), tl.float32)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:  # the first split starts as if it had seen one key with that score, and a value of 0
        row_max = tl.where(split == 0, tl.load(sinks + head, present, 0.0) * LOG2_E, row_max)
        row_sum = tl.where(split == 0, 1.0, row_sum)

    lists += token * TOP_K
    first_slot = tl.load(lists)  # is read in place of an absent entry, which saves a predicate on every load
    always = tl.full((BLOCK_N,), True, tl.int1)
    for tile in tl.range(start, end, BLOCK_N, num_stages=STAGES):
        entry = tile + tl.arange(0, BLOCK_N)
        slot = tl.load(lists + tl.minimum(entry, end - 1))
        chosen = (entry < end) & (slot >= 0)
        slot = tl.where(slot >= 0, slot, first_slot).to(tl.uint32).to(tl.int64)
        rows = cache + slot * (VALUE + KEY)
        latents = load_columns(rows, always, VALUE, PADDED_VALUE).to(query_rope.dtype)
        ropes = load_columns(rows + VALUE, always, KEY, PADDED_KEY).to(query_rope.dtype)
        if scales is None:
            scores = dot(query_latent, latents.T, dot(query_rope, ropes.T))
        else:  # they go on scores and weights, so that no entry is rounded again
            latent_scale = tl.load(scales + 2 * slot)[None, :]
            rope_scale = tl.load(scales + 2 * slot + 1)[None, :]
            scores = dot(query_rope, ropes.T) * rope_scale + dot(query_latent, latents.T) * latent_scale
        scores = tl.where(chosen[None, :], scores, -float("inf"))
        weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
        if scales is not None:
            weights *= latent_scale
        total = dot(weights.to(latents.dtype), latents, total * decay[:, None])

    mixed, lse = online_softmax_finish(total, row_max, row_sum)
    if splits > 1:
        place = (row.to(tl.int64) * HEADS + head) * splits + split
        store_columns(part_out + place * VALUE, present, mixed.to(out.dtype.element_ty), VALUE)
        tl.store(part_lse + place, lse, present)
    else:
        store_columns(out + (token * HEADS + head) * VALUE, present, mixed.to(out.dtype.element_ty), VALUE)


@triton.jit
def merged(part_out, part_lse, place, used, columns, VALUE: tl.constexpr):
    """From the splits at `place` that are `used`. One that saw no entry has weight 0 and holds zeros."""
    lse = tl.load(part_lse + place, used, -float("inf"))
    parts = tl.load(part_out + place[:, None] * VALUE + columns[None, :], used[:, None] & (columns < VALUE), 0.0)
    weights = tl.exp(lse - tl.max(lse))
    return tl.sum(parts.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    blocks, part_out, part_lse, out, splits,
    HEADS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, VALUE: tl.constexpr, SPLITS: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """BLOCK_N columns of one head of one token."""
    pdl_wait(PDL)
    row = tl.program_id(0) // HEADS
    block = blocks + row // BLOCK_TOKENS * t.BLOCK_FIELDS
    real = row % BLOCK_TOKENS < tl.load(block + t.TOKENS)
    token = (tl.load(block + t.FIRST) + row % BLOCK_TOKENS).to(tl.int64)
    split = tl.arange(0, SPLITS)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    place = tl.program_id(0).to(tl.int64) * splits + split
    mixed = merged(part_out, part_lse, place, real & (split < splits), columns, VALUE)
    tl.store(out + (token * HEADS + tl.program_id(0) % HEADS) * VALUE + columns, mixed, real & (columns < VALUE))


def sparse_attention(
    runtime: Runtime,
    query: Tensor,
    cache: KVCache,
    plan: PagedPlan,
    lists: Tensor,
    sinks: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    _, heads, width = query.shape
    value = cache.value_dim
    top_k = lists.shape[1]
    assert cache.latent and query.stride(1) == width and out.is_contiguous() and lists.is_contiguous()
    rows = len(plan.blocks) * plan.block_tokens
    tokens = runtime.bucket(rows)
    tiles = runtime.tuning.pick(
        "sparse", format="dense" if cache.scales is None else "fp8", bytes=cache.dtype.itemsize, heads=heads,
        tokens=tokens,
    )  # fmt: skip
    head_tiles = cdiv(heads, tiles.block_m)
    filling = int(tiles.split_programs * runtime.target.processors) // (tokens * head_tiles)
    splits = max(min(filling, top_k // tiles.block_n, _MOST_SPLITS), 1)
    parts = rows * heads * splits if splits > 1 else 1
    part_out = out.new_empty(parts, value)
    part_lse = out.new_empty(parts, dtype=torch.float32)
    runtime.launch(
        _attend_list, (rows * splits * head_tiles,), tiles, query, cache.data, cache.scales, plan.blocks, lists, sinks,
        out, part_out, part_lse, scale * math.log2(math.e), splits, query.stride(0),
        HEADS=heads, BLOCK_TOKENS=plan.block_tokens, TOP_K=top_k, VALUE=value, KEY=width - value,
        PADDED_VALUE=padded(value, 16), PADDED_KEY=padded(width - value, 16),
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, STAGES=tiles.num_stages,
    )  # fmt: skip
    if splits > 1:
        columns = min(_MERGED_COLUMNS if splits > 8 else 4 * _MERGED_COLUMNS, padded(value))
        runtime.launch(
            _merge_splits, (rows * heads, cdiv(value, columns)), Tiles(num_warps=1),
            plan.blocks, part_out, part_lse, out, splits,
            HEADS=heads, BLOCK_TOKENS=plan.block_tokens, VALUE=value, SPLITS=_MOST_SPLITS if splits > 8 else 8,
            BLOCK_N=columns, launch_next_early=rows == 1,
        )  # fmt: skip


@triton.jit
def _gate(x, logits, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    opening = tl.sigmoid(tl.load(logits + offsets, inside, 0.0).to(tl.float32))
    tl.store(x + offsets, tl.load(x + offsets, inside, 0.0).to(tl.float32) * opening, inside)


def gate(runtime: Runtime, x: Tensor, logits: Tensor) -> None:
    tokens, width = x.shape
    block_n = 1024  # no fewer than the program has threads, since it works in place
    assert x.is_contiguous() and logits.is_contiguous()
    runtime.launch(_gate, (tokens, cdiv(width, block_n)), Tiles(), x, logits, WIDTH=width, BLOCK_N=block_n)
