"""Norms, rotation and the cache write, in one launch a layer.

Grid:   (tokens, parts of a token's row): MLA's latent, key and query, or runs of TILE heads.
Tile:   a whole part, in one warp's registers.
Layout: the projection's contiguous rows, changed in place, and the pages of `KVCache`.
Bound:  the latency of a few dependent loads: the slot, the position, the angles.
Why:    a program is one warp, since a second could read a short row after the first wrote it.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import packing
from mlaserve.kernels.gpu.norm import normalize
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, load_columns, pdl_wait, store_columns
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import KVCache, Rotary

# The parts of a cache entry, as its scales number them.
_VALUE_PART = tl.constexpr(0)
_KEY_PART = tl.constexpr(1)


@triton.jit
def rotated(x, angles, DIM: tl.constexpr, ADJACENT: tl.constexpr):
    """Rotate [rows, padded DIM]. `angles` points to the table's row: one pointer, or a column of one per row."""
    columns = tl.arange(0, x.shape[1])[None, :]
    half: tl.constexpr = DIM // 2
    if ADJACENT:
        pair = columns // 2
        leads = columns % 2 == 0
        partner = columns ^ 1
    else:
        pair = columns % half
        leads = columns < half
        partner = (columns + half) % DIM
    cos = tl.load(angles + pair, columns < DIM, 0.0)
    sin = tl.load(angles + half + pair, columns < DIM, 0.0)
    wide = x.to(tl.float32)
    if ADJACENT:
        even, odd = tl.split(tl.reshape(wide, (x.shape[0], x.shape[1] // 2, 2)))
        other = tl.reshape(tl.join(odd, even), x.shape)
    else:
        other = tl.gather(wide, tl.broadcast_to(partner, x.shape), 1)
    return (wide * cos + other * tl.where(leads, -sin, sin)).to(x.dtype)


@triton.jit
def _write(
    cache, scales, entries, present, values,
    PART: tl.constexpr, OFFSET: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Cache one part of `entries`, which number the cache's (slot, head) pairs. It starts at column OFFSET."""
    if scales is not None:
        largest: tl.constexpr = 224.0 if cache.dtype.element_ty == tl.float8e4b8 else 448.0
        values = values.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(values), 1), packing.SMALLEST_KV_AMAX) / largest
        tl.store(scales + entries * 2 + PART, scale, present)
        values /= scale[:, None]
    store_columns(cache + entries * WIDTH + OFFSET, present, values.to(cache.dtype.element_ty), DIM)


@triton.jit
def _normalized(rows, present, gain, eps, DIM: tl.constexpr, PADDED: tl.constexpr):
    values = load_columns(rows, present, DIM, PADDED)
    if gain is not None:
        columns = tl.arange(0, PADDED)[None, :]
        values = normalize(values, tl.load(gain + columns, columns < DIM, 0.0), eps, DIM)
    return values


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _store_latent(
    projected, query_norm, latent_norm, positions, table, slots, cache, scales, width, eps,
    QUERY: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr, ADJACENT: tl.constexpr,
    PADDED_QUERY: tl.constexpr, PADDED_LATENT: tl.constexpr, PADDED_ROPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    zero = tl.zeros((1,), tl.int64)
    row = projected + token * width + zero
    always = zero == 0
    if tl.program_id(1) == _VALUE_PART:
        gain = load_columns(latent_norm + zero, always, LATENT, PADDED_LATENT)
        pdl_wait(PDL)
        slot = tl.load(slots + token) + zero
        row = row + width - LATENT - ROPE
        latent = normalize(load_columns(row, always, LATENT, PADDED_LATENT), gain, eps, LATENT)
        store_columns(row, always, latent, LATENT)
        _write(cache, scales, slot, slot >= 0, latent, _VALUE_PART, 0, LATENT, LATENT + ROPE)
    elif tl.program_id(1) == _KEY_PART:
        pdl_wait(PDL)
        slot = tl.load(slots + token) + zero
        row = row + width - ROPE
        angles = table + tl.load(positions + token) * ROPE
        key = rotated(load_columns(row, always, ROPE, PADDED_ROPE), angles, ROPE, ADJACENT)
        store_columns(row, always, key, ROPE)
        _write(cache, scales, slot, slot >= 0, key, _KEY_PART, LATENT, ROPE, LATENT + ROPE)
    elif query_norm is not None:
        gains = load_columns(query_norm + zero, always, QUERY, PADDED_QUERY)
        pdl_wait(PDL)
        store_columns(row, always, normalize(load_columns(row, always, QUERY, PADDED_QUERY), gains, eps, QUERY), QUERY)


def store_latent(
    runtime: Runtime,
    projected: Tensor,
    query_norm: Tensor | None,
    latent_norm: Tensor,
    eps: float,
    positions: Tensor,
    rotary: Rotary,
    slots: Tensor,
    cache: KVCache,
) -> None:
    assert projected.is_contiguous()
    query = 0 if query_norm is None else len(query_norm)
    latent = cache.value_dim
    rope = rotary.table.shape[1]
    runtime.launch(
        _store_latent, (len(projected), 3 if query else 2), Tiles(num_warps=1),
        projected, query_norm, latent_norm, positions, rotary.table, slots, cache.data, cache.scales,
        projected.shape[1], eps, QUERY=query, LATENT=latent, ROPE=rope, ADJACENT=rotary.adjacent_pairs,
        PADDED_QUERY=padded(query), PADDED_LATENT=padded(latent), PADDED_ROPE=padded(rope, 2),
        launch_next_early=len(projected) == 1,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _store_grouped(
    projected, query_norm, key_norm, positions, table, slots, cache, scales, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ADJACENT: tl.constexpr,
    TILE: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * TILE
    row = projected + token * ((HEADS + 2 * KV_HEADS) * DIM)
    angles = table + tl.load(positions + token) * DIM
    if first < HEADS:
        head = first + tl.arange(0, TILE)
        query = _normalized(row + head * DIM, head < HEADS, query_norm, eps, DIM, PADDED)
        store_columns(row + head * DIM, head < HEADS, rotated(query, angles, DIM, ADJACENT), DIM)
    else:
        head = first - tl.cdiv(HEADS, TILE) * TILE + tl.arange(0, TILE)
        slot = tl.load(slots + token).to(tl.int64)
        present = (head < KV_HEADS) & (slot >= 0)
        entries = slot * KV_HEADS + head
        key = _normalized(row + (HEADS + head) * DIM, present, key_norm, eps, DIM, PADDED)
        value = load_columns(row + (HEADS + KV_HEADS + head) * DIM, present, DIM, PADDED)
        _write(cache, scales, entries, present, value, _VALUE_PART, 0, DIM, 2 * DIM)
        _write(cache, scales, entries, present, rotated(key, angles, DIM, ADJACENT), _KEY_PART, DIM, DIM, 2 * DIM)


def store_grouped(
    runtime: Runtime,
    projected: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    positions: Tensor,
    rotary: Rotary,
    slots: Tensor,
    cache: KVCache,
) -> None:
    assert projected.is_contiguous()
    kv_heads = cache.data.shape[2]
    dim = cache.value_dim
    tile = 4
    heads = projected.shape[1] - 2 * kv_heads
    runtime.launch(
        _store_grouped, (len(projected), cdiv(heads, tile) + cdiv(kv_heads, tile)), Tiles(num_warps=1),
        projected, *(norms or (None, None)), positions, rotary.table, slots, cache.data, cache.scales, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, ADJACENT=rotary.adjacent_pairs, TILE=tile, PADDED=padded(dim),
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rotate(
    x, positions, table, token_stride, head_stride, heads,
    DIM: tl.constexpr, ADJACENT: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)
    rows = x + token * token_stride + head * head_stride
    angles = table + tl.load(positions + token) * DIM
    store_columns(
        rows, head < heads, rotated(load_columns(rows, head < heads, DIM, PADDED), angles, DIM, ADJACENT), DIM
    )


def rotate(runtime: Runtime, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
    tokens, heads, dim = x.shape
    tile = 16
    runtime.launch(
        _rotate, (tokens, cdiv(heads, tile)), Tiles(num_warps=1), x, positions, rotary.table, x.stride(0), x.stride(1),
        heads, DIM=dim, ADJACENT=rotary.adjacent_pairs, TILE=tile, PADDED=padded(dim),
    )  # fmt: skip
