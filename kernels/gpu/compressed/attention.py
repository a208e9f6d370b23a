"""One softmax over a token's window, its entries and a sink, for decode and prefill alike.

Grid:   tokens, by tiles of their heads, by splits of their keys. Few tokens are split to fill the chip, then merged.
        Further programs of the merge write the rings.
Tile:   BLOCK_M heads by BLOCK_N keys. The window's tiles come first. They are narrow where they have two sources,
        the step and the ring. In a prompt, most lie wholly in the step, and have a pipelined loop of their own.
Layout: a key is also the value, so it is loaded once for both GEMMs. FP8 entries have a scale each.
Bound:  the gather: 128 window entries, and `index_topk` or context / 128 others.
Why:    the query's norm and both rotations are done here, which saves two passes over [tokens, heads, 512].
        Under --deterministic all of the window's tiles are narrow. They then begin at fixed distances from the token,
        so the result does not depend on where a chunk began.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.compressed.entries import rotated_tail
from mlaserve.kernels.gpu.rings import PLACES, in_step, keep_in_ring, keep_rows, place_arguments, ring_arguments
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, load_columns, pdl_wait, store_columns
from mlaserve.kernels.gpu.softmax import LOG2_E, online_softmax_finish, online_softmax_step
from mlaserve.kernels.gpu.sparse.attention import merged
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Entries, Rotary, TokenPlaces, WindowSettings

_WIDEST_WINDOW_TILE = 16
_MOST_SPLITS = 64
_MERGED_ELEMENTS = 4096  # in a program


@triton.jit
def _as_operand(x, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """`x` in DTYPE. On NVIDIA a copy hides where it came from.

    Seeing FP8 or joined pairs, the compiler would lay out both operands for 8 bits, and read the keys back from shared
    memory in pieces. It would also widen them for each GEMM, with a slow instruction.
    """
    if PTX and DTYPE.primitive_bitwidth == 16:
        narrow = x.to(tl.float32).to(DTYPE)
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [narrow], narrow.dtype, is_pure=False, pack=2)
    else:
        return x.to(DTYPE)


@triton.jit
def _take_in(query, keys, key_scales, seen, scale, total, row_max, row_sum):
    """The scales of FP8 keys go on scores and weights, so that no key is rounded again."""
    scores = dot(query, keys.T)
    if key_scales is not None:
        scores *= key_scales[None, :]
    scores = tl.where(seen[None, :], scores, -float("inf"))
    weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
    if key_scales is not None:
        weights *= key_scales[None, :]
    return dot(weights.to(keys.dtype), keys, total * decay[:, None]), row_max, row_sum


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=PLACES)
def _attend_window(
    positions, slots, rows, state_slots, state_stride, queries, query_stride, current, ring, sinks, table,
    cache, cache_scales, page_table, table_stride, lists, out, part_out, part_lse, scale, query_eps, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROPE: tl.constexpr,
    WINDOW: tl.constexpr, PADDED_WINDOW: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr,
    RATIO: tl.constexpr, PAGE: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
    STEP_TILES: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head_tiles: tl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    head = tl.program_id(0) % head_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    split = tl.program_id(0) // head_tiles % splits
    token = (tl.program_id(0) // head_tiles // splits).to(tl.int64)
    present = head < HEADS
    sink = tl.load(sinks + head, present, 0.0)

    # Few tokens wait for chains of loads, so each is issued as soon as its address is known.
    pdl_wait(PDL)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    query = load_columns(queries + token * query_stride + head * DIM, present, DIM, PADDED)
    if row < 0:
        return
    ring += tl.load(state_slots + row * state_stride).to(tl.int64) * (LENGTH * DIM)

    # The window's keys are counted back from the newest. The first `fresh` of its `near` keys are in the step.
    if BLOCK > 0:
        newest = token - token % BLOCK + (BLOCK - 1)
        newest_position = tl.load(positions + newest - (BLOCK - 1)) + (BLOCK - 1)
        fresh = BLOCK
    else:
        newest = token
        newest_position = position
        fresh = tl.sum(in_step(positions, rows, token, position, row, tl.arange(0, PADDED_WINDOW)).to(tl.int32))
    near = tl.minimum(newest_position + 1, WINDOW + BLOCK)
    far = 0
    if cache is not None:
        far = (position + 1) // RATIO
        if lists is not None:
            far = tl.minimum(far, TOP_K)
    near_tiles = tl.cdiv(near, BLOCK_W)
    split_tiles = tl.cdiv(near_tiles + tl.cdiv(far, BLOCK_N), splits)
    first_tile = split * split_tiles
    end_tile = first_tile + split_tiles

    angles = table + position.to(tl.int64) * ROPE
    if BLOCK_M <= 16:  # loaded for each head, they lie as the query does. More heads would spill
        angles += tl.zeros((BLOCK_M, 1), tl.int32)
    query = query.to(tl.float32)
    if query_eps is not None:
        query *= tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) / DIM + query_eps)
    query = _as_operand(rotated_tail(query, angles, DIM, ROPE), queries.dtype.element_ty, PTX)
    total = tl.zeros((BLOCK_M, PADDED), tl.float32)
    # The first split starts as if it had seen one key with the sink's score, and a value of 0.
    row_max = tl.where(split == 0, sink * LOG2_E, -float("inf"))
    row_sum = tl.where(split == 0, tl.full((BLOCK_M,), 1.0, tl.float32), 0.0)

    always = tl.full((BLOCK_N,), True, tl.int1)
    first_narrow = first_tile
    if STEP_TILES:  # there is one split
        whole = tl.minimum(fresh, near) // BLOCK_N * BLOCK_N
        for start in tl.range(0, whole, BLOCK_N, num_stages=STAGES):
            own = load_columns(current + (newest - start - tl.arange(0, BLOCK_N)) * DIM, always, DIM, PADDED)
            total, row_max, row_sum = _take_in(query, own, None, always, scale, total, row_max, row_sum)
        first_narrow = whole // BLOCK_W

    columns = tl.arange(0, PADDED)[None, :]
    for tile in tl.range(first_narrow, tl.minimum(end_tile, near_tiles), num_stages=1):
        back = tile * BLOCK_W + tl.arange(0, BLOCK_W)
        seen = back < near
        in_ring = ring + tl.where(seen, newest_position - back, 0) % LENGTH * DIM
        keys = load_columns(in_ring, seen & (back >= fresh), DIM, PADDED)
        in_current = current + (newest - back)[:, None] * DIM + columns
        keys = tl.load(in_current, (seen & (back < fresh))[:, None] & (columns < DIM), keys)
        total, row_max, row_sum = _take_in(query, keys, None, seen, scale, total, row_max, row_sum)

    if cache is not None:
        end = tl.minimum((end_tile - near_tiles) * BLOCK_N, far)
        for start in tl.range(tl.maximum(first_tile - near_tiles, 0) * BLOCK_N, end, BLOCK_N, num_stages=STAGES):
            number = start + tl.arange(0, BLOCK_N)
            read = tl.minimum(number, end - 1)  # in place of an absent entry, which saves a predicate on every load
            if lists is not None:
                slot = tl.load(lists + token * TOP_K + read)
            else:
                closing = (read + 1) * RATIO - 1
                page = tl.load(page_table + row * table_stride + closing // PAGE)
                slot = page * ((PAGE + RATIO - 1) // RATIO) + closing % PAGE // RATIO
            place = slot.to(tl.uint32).to(tl.int64)
            entries = load_columns(cache + place * DIM, always, DIM, PADDED)
            entries = _as_operand(entries, query.dtype, PTX)
            scales = None if cache_scales is None else tl.load(cache_scales + place)
            total, row_max, row_sum = _take_in(query, entries, scales, number < end, scale, total, row_max, row_sum)

    mixed, lse = online_softmax_finish(total, row_max, row_sum)
    mixed = rotated_tail(mixed, angles, DIM, ROPE, BACKWARDS=True).to(out.dtype.element_ty)
    if splits > 1:
        part = (token * HEADS + head) * splits + split
        store_columns(part_out + part * DIM, present, mixed, DIM)
        tl.store(part_lse + part, lse, present)
    else:
        store_columns(out + (token * HEADS + head) * DIM, present, mixed, DIM)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=PLACES)
def _merge_and_keep(
    positions, slots, rows, state_slots, state_stride, part_out, part_lse, out, splits,
    first, first_stride, first_ring, second, second_stride, second_ring,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK_N: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token has a program for each BLOCK_N columns of each head, and then one for each ring."""
    pdl_wait(PDL)
    spans: tl.constexpr = (DIM + BLOCK_N - 1) // BLOCK_N
    job = tl.program_id(1)
    if job < HEADS * spans:
        head = tl.program_id(0).to(tl.int64) * HEADS + job // spans
        columns = job % spans * BLOCK_N + tl.arange(0, BLOCK_N)
        split = tl.arange(0, SPLITS)
        mixed = merged(part_out, part_lse, head * splits + split, split < splits, columns, DIM)
        tl.store(out + head * DIM + columns, mixed, columns < DIM)
    elif first is not None:
        places = positions, slots, rows, state_slots, state_stride
        number = job - HEADS * spans
        keep_in_ring(number, places, first, first_stride, first_ring, second, second_stride, second_ring, FIRST, SECOND)


def window_attention(
    runtime: Runtime,
    query: Tensor,
    current: Tensor,
    ring: Tensor,
    places: TokenPlaces,
    entries: Entries | None,
    settings: WindowSettings,
    rotary: Rotary,
    kept: Sequence[tuple[Tensor, Tensor]] = (),
) -> Tensor:
    tokens, heads, dim = query.shape
    assert query.stride(1) == dim and current.is_contiguous() and ring.is_contiguous() and rotary.adjacent_pairs
    fp8 = entries is not None and entries.cache.scales is not None
    bucket = runtime.bucket(tokens)
    tiles = runtime.tuning.pick(
        "sparse", format="fp8" if fp8 else "dense", bytes=query.element_size(), heads=heads, tokens=bucket, window=1
    )
    block_w = min(tiles.block_n, _WIDEST_WINDOW_TILE)
    most_tiles = cdiv(settings.window + settings.block, block_w)
    far: tuple[Tensor | int | None, ...] = (None,) * 5
    sizes = {"RATIO": 0, "PAGE": 0, "TOP_K": 0}
    if entries and entries.lists is not None:
        far = *entries.cache, None, None, entries.lists
        sizes |= {"RATIO": entries.ratio, "TOP_K": entries.lists.shape[1]}
        most_tiles += cdiv(entries.lists.shape[1], tiles.block_n)
    elif entries:
        far = *entries.cache, entries.page_table, entries.page_table.stride(0), None
        sizes |= {"RATIO": entries.ratio, "PAGE": entries.page_size}
        most_tiles += cdiv(entries.page_table.shape[1] * entries.page_size // entries.ratio, tiles.block_n)

    head_tiles = cdiv(heads, tiles.block_m)
    filling = int(tiles.split_programs * runtime.target.processors) // (bucket * head_tiles)
    splits = max(min(filling, most_tiles, _MOST_SPLITS), 1)
    parts = tokens * heads * splits if splits > 1 else 1
    out = query.new_empty(query.shape)
    part_out = out.new_empty(parts, dim)
    part_lse = out.new_empty(parts, dtype=torch.float32)
    runtime.launch(
        _attend_window, (tokens * splits * head_tiles,), tiles, *place_arguments(places),
        query, query.stride(0), current, ring, settings.sinks, rotary.table, *far, out, part_out, part_lse,
        settings.scale * math.log2(math.e), settings.query_eps, splits,
        HEADS=heads, DIM=dim, PADDED=padded(dim, 16), ROPE=rotary.table.shape[1],
        WINDOW=settings.window, PADDED_WINDOW=padded(settings.window), LENGTH=ring.shape[1], BLOCK=settings.block,
        BLOCK_M=tiles.block_m, BLOCK_W=block_w, BLOCK_N=tiles.block_n, STAGES=tiles.num_stages,
        STEP_TILES=splits == 1 and not runtime.deterministic, PTX=runtime.ptx, launch_next_early=False, **sizes,
    )  # fmt: skip
    if splits == 1:
        keep_rows(runtime, places, kept)
        return out

    padded_splits = 8 if splits <= 8 else _MOST_SPLITS
    columns = min(_MERGED_ELEMENTS // padded_splits, padded(dim))
    rings, ring_sizes = ring_arguments(kept)
    runtime.launch(
        _merge_and_keep, (tokens, heads * cdiv(dim, columns) + len(kept)), Tiles(num_warps=4 if bucket == 1 else 2),
        *place_arguments(places), part_out, part_lse, out, splits, *rings,
        HEADS=heads, DIM=dim, SPLITS=padded_splits, BLOCK_N=columns, launch_next_early=tokens == 1, **ring_sizes,
    )  # fmt: skip
    return out
