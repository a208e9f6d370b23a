"""Attention over pages, for absorbed MLA and for grouped queries, split along the keys.

Grid:   a program for each tile of query rows, of each KV head, of each work item (see `splits`).
Tile:   `block_m` query rows (tokens x heads of one KV head) by `block_n` keys of one page.
Layout: the pages of `KVCache`. Under MLA one load serves as the value and as the key's first part.
Bound:  reading the cache; with many heads for a KV head, the matrix instructions.
Why:    the heads of a KV head are the rows of one GEMM, so its entries are read once for each tile of them.

`max_programs` programs fit a processor at once. Keys that do not share out evenly over those are cut finer, into
about `split_programs` per processor.

Where one GEMM feeds another, Triton deals the first one's rows to the warps, and warps that get none repeat the others'
work. Two variants avoid that. "keys_left" swaps the operands, so that the warps share out the keys. "split_keys" masks
under an `if` and adds the two parts' scores itself, which hides from Triton that the GEMMs are chained. A row's sum
spans warps there, so it is taken once, at the end. The variant "hopper" is `hopper.wide` with 64 rows and four warps,
and otherwise `hopper.paged`.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, load_columns, pdl_wait, program_number, store_columns
from mlaserve.kernels.gpu.softmax import online_softmax_finish, online_softmax_step
from mlaserve.kernels.gpu.splits import UNIT, merge, plan_splits
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import KVCache, PagedPlan


@triton.jit
def _product(a, b, total, SWAPPED: tl.constexpr):
    """a @ b, plus any `total`."""
    if SWAPPED:
        return dot(b.T, a.T, None if total is None else total.T).T
    else:
        return dot(a, b, total)


@triton.jit
def _attend_pages(
    query, cache, scales, page_table, work, out, lse, part_out, part_lse, scale, query_token, table_row,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_TOKENS: tl.constexpr, PAGE: tl.constexpr,
    VALUE: tl.constexpr, KEY: tl.constexpr, LATENT: tl.constexpr, PADDED_VALUE: tl.constexpr, PADDED_KEY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, KEYS_LEFT: tl.constexpr, SPLIT_KEYS: tl.constexpr,
    STAGES: tl.constexpr, DIES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tiles: tl.constexpr = (BLOCK_TOKENS * GROUP + BLOCK_M - 1) // BLOCK_M
    number = program_number(DIES)
    tile = number % tiles
    kv_head = number // tiles % KV_HEADS
    work += number // (tiles * KV_HEADS) * t.BLOCK_FIELDS
    tokens = tl.load(work + t.TOKENS)
    first = tl.load(work + t.FIRST)
    position = tl.load(work + t.POSITION)
    start = tl.load(work + t.START)
    end = tl.load(work + t.END)
    page_table += tl.load(work + t.ROW) * table_row
    slot = tl.load(work + t.SLOT)
    splits = tl.load(work + t.SPLITS)
    if tile * BLOCK_M >= tokens * GROUP:
        return
    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    present = row < tokens * GROUP
    query += (first + token).to(tl.int64) * query_token + head * (VALUE + KEY if LATENT else KEY)
    if LATENT:
        query_latent = load_columns(query, present, VALUE, PADDED_VALUE)
        query += VALUE
    query_key = load_columns(query, present, KEY, PADDED_KEY)
    visible = tl.minimum(position + token + 1, end)

    total = tl.zeros((BLOCK_M, PADDED_VALUE), tl.float32)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    key_sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # Page numbers come 32 at a time, ahead of the inner loop, whose loads then depend on no other load.
    lane = tl.arange(0, 32)
    offsets = tl.arange(0, BLOCK_N)
    for first_page in range(start // PAGE, tl.cdiv(end, PAGE), 32):
        pages = tl.load(page_table + first_page + lane, (first_page + lane) * PAGE < end, 0)
        low = tl.maximum(start, first_page * PAGE)
        high = tl.minimum(end, (first_page + 32) * PAGE)
        for key in tl.range(low, high, BLOCK_N, num_stages=STAGES):
            page = tl.sum(tl.where(lane == key // PAGE - first_page, pages, 0))
            entry = (page.to(tl.int64) * PAGE + key % PAGE) * KV_HEADS + kv_head
            rows = cache + entry * (VALUE + KEY) + offsets * (KV_HEADS * (VALUE + KEY))
            cached = key + offsets < end
            values = load_columns(rows, cached, VALUE, PADDED_VALUE).to(query_key.dtype)
            keys = load_columns(rows + VALUE, cached, KEY, PADDED_KEY).to(query_key.dtype)
            scores = _product(query_key, keys.T, None, KEYS_LEFT)
            if scales is not None:  # they go on scores and weights, so that no entry is rounded again
                own = scales + entry * 2 + offsets * (2 * KV_HEADS)
                value_scale = tl.load(own, cached, 0.0)[None, :]
                scores *= tl.load(own + 1, cached, 0.0)[None, :]
                if LATENT:
                    scores += _product(query_latent, values.T, None, KEYS_LEFT) * value_scale
            elif LATENT and SPLIT_KEYS:  # Triton would fold a plain sum back into the GEMM
                scores = tl.fma(scores, 1.0, dot(query_latent, values.T))
            elif LATENT:
                scores = _product(query_latent, values.T, scores, KEYS_LEFT)
            if not SPLIT_KEYS or key + BLOCK_N > tl.minimum(position + 1, end):
                scores = tl.where((key + offsets)[None, :] < visible[:, None], scores, -float("inf"))
            weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
            if SPLIT_KEYS:
                key_sums = key_sums * decay[:, None] + weights
            if scales is not None:
                weights *= value_scale
            total = _product(weights.to(values.dtype), values, total * decay[:, None], KEYS_LEFT)

    total, row_lse = online_softmax_finish(total, row_max, tl.sum(key_sums, 1) if SPLIT_KEYS else row_sum)
    heads: tl.constexpr = KV_HEADS * GROUP
    corner = 0
    if SPLIT_KEYS and KV_HEADS == 1:  # counted from the tile's corner, the rows' places take no registers in the loop
        corner = tile * BLOCK_M
        token = 0
        head = tl.arange(0, BLOCK_M)
        present = head < tokens * GROUP - corner
    if splits > 1:
        place = (slot * BLOCK_TOKENS + token) * heads + corner + head
        store_columns(part_out + place * VALUE, present, total.to(out.dtype.element_ty), VALUE)
        tl.store(part_lse + place, row_lse, present)
    else:
        target = (first + token).to(tl.int64) * heads + corner + head
        store_columns(out + target * VALUE, present, total.to(out.dtype.element_ty), VALUE)
        tl.store(lse + target, row_lse, present)


def _suits_hopper(runtime: Runtime, cache: KVCache) -> bool:
    usual = cache.latent and (cache.value_dim, cache.data.shape[3]) == (512, 576) and cache.dtype.itemsize == 2
    return runtime.hopper and usual and cache.data.shape[1] >= UNIT


def _tiles(runtime: Runtime, blocks: int, block_tokens: int, heads: int, cache: KVCache) -> tuple[Tiles, int]:
    """The tiles, and the programs that one work item takes."""
    kv_heads = cache.data.shape[2]
    rows = block_tokens * heads // kv_heads
    judged = heads // kv_heads if runtime.deterministic else rows  # there, drafts must not change the tiles
    tiles = runtime.tuning.pick(
        "paged", format="dense" if cache.scales is None else "fp8", bytes=cache.dtype.itemsize,
        width=cache.data.shape[3], rows=judged, blocks=runtime.bucket(blocks),
        hopper=int(_suits_hopper(runtime, cache)),
    )  # fmt: skip
    return tiles, kv_heads * cdiv(rows, tiles.block_m)


def plan_paged(
    runtime: Runtime, page_table: Tensor, blocks: Tensor, block_tokens: int, heads: int, cache: KVCache
) -> PagedPlan:
    tiles, per_item = _tiles(runtime, len(blocks), block_tokens, heads, cache)
    splits = plan_splits(runtime, page_table, blocks, cache.data.shape[1], tiles, per_item)
    return PagedPlan(page_table, blocks, block_tokens, splits)


def paged_attention(
    runtime: Runtime, query: Tensor, cache: KVCache, plan: PagedPlan, scale: float, out: Tensor, lse: Tensor
) -> None:
    assert query.stride(1) == query.shape[2] and out.is_contiguous() and lse.is_contiguous()
    heads = query.shape[1]
    value = cache.value_dim
    _, page, kv_heads, width = cache.data.shape
    tiles, per_item = _tiles(runtime, len(plan.blocks), plan.block_tokens, heads, cache)
    splits = plan.splits
    table = plan.page_table
    work, part_rows = (splits.work, splits.slots * plan.block_tokens * heads) if splits else (plan.blocks, 1)
    parts = out.new_empty(part_rows, value), lse.new_empty(part_rows)
    grid = (len(work) * per_item,)
    rest = table, work, out, lse, *parts, scale * math.log2(math.e), query.stride(0), table.stride(0)
    sizes: dict[str, Any] = {"BLOCK_TOKENS": plan.block_tokens, "PAGE": page, "BLOCK_M": tiles.block_m}
    sizes |= {"VALUE": value, "KEY": width - value}
    if tiles.variant == "hopper":
        from mlaserve.kernels.gpu.hopper.paged import attend_pages
        from mlaserve.kernels.gpu.hopper.wide import attend_wide

        assert _suits_hopper(runtime, cache) and tiles.block_n == UNIT
        first_pages = splits and splits.first_pages
        kernel = attend_wide if (tiles.block_m, tiles.num_warps) == (64, 4) else attend_pages
        runtime.launch(kernel, grid, tiles, query, cache.data, cache.scales, *rest, first_pages, HEADS=heads, **sizes)
    else:
        runtime.launch(
            _attend_pages, grid, tiles, query, cache.data, cache.scales, *rest,
            KV_HEADS=kv_heads, GROUP=heads // kv_heads, LATENT=cache.latent,
            PADDED_VALUE=padded(value, 16), PADDED_KEY=padded(width - value, 16),
            BLOCK_N=math.gcd(tiles.block_n, page), STAGES=tiles.num_stages, DIES=runtime.target.dies, **sizes,
            KEYS_LEFT=tiles.variant == "keys_left", SPLIT_KEYS=tiles.variant == "split_keys",
        )  # fmt: skip
    if splits:
        merge(runtime, splits, len(plan.blocks), plan.block_tokens, parts, out, lse)
