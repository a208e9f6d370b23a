"""Making entries: each token's for the window, and a pooled one for each block that closes.

Grid:   a program a token, and for the window a second one for the query's latent. Most tokens close no block.
Tile:   a whole entry. Pooling takes BLOCK_M of its tokens at a time, with a running softmax for each channel.
Layout: a token's values and gates lie side by side in float32, in the step's rows or in the ring.
Bound:  latency. A block of 128 tokens is 512 KiB for one program, but only every 128th token has one.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import FP8_POWER_OF_TWO
from mlaserve.kernels.gpu.gemv_fp8 import feeds_a_gemv
from mlaserve.kernels.gpu.norm import normalize
from mlaserve.kernels.gpu.quantize import quantize_fp8, quantized_for_next, store_quantized
from mlaserve.kernels.gpu.rings import PLACES, in_step, place_arguments
from mlaserve.kernels.gpu.runtime import Runtime, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, IndexCache, Pooling, Rotary, TokenPlaces, Weight

_POOLED_AT_ONCE = 8  # tokens


@triton.jit
def rotated_tail(x, angles, DIM: tl.constexpr, ROPE: tl.constexpr, BACKWARDS: tl.constexpr = False):
    """Float32 [rows, padded DIM], with the adjacent pairs of its last ROPE columns turned by a row of the table."""
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE) // 2
    turns = (pair >= 0) & (pair < ROPE // 2)
    cos = tl.load(angles + pair, turns, 1.0)
    sin = tl.load(angles + ROPE // 2 + pair, turns, 0.0)
    if BACKWARDS:
        sin = -sin
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _normalize_latents(
    projected, latent_gain, entry_gain, positions, table, latents, data, scales, entries, eps,
    RANK: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, PADDED_RANK: tl.constexpr, PADDED_DIM: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    projected += token * (RANK + DIM)
    if tl.program_id(1) == 0:
        ranks = tl.arange(0, PADDED_RANK)
        gains = tl.load(latent_gain + ranks, ranks < RANK, 0.0)
        pdl_wait(PDL)
        latent = normalize(tl.load(projected + ranks, ranks < RANK, 0.0), gains, eps, RANK)
        tl.store(latents + token * RANK + ranks, latent, ranks < RANK)
        if ACTIVATIONS.quantized:
            store_quantized(latent, data, scales, token, 0, RANK, GROUP, ACTIVATIONS)
    else:
        columns = tl.arange(0, PADDED_DIM)[None, :]
        gain = tl.load(entry_gain + columns, columns < DIM, 0.0)
        pdl_wait(PDL)
        entry = normalize(tl.load(projected + RANK + columns, columns < DIM, 0.0).to(tl.float32), gain, eps, DIM)
        entry = rotated_tail(entry, table + tl.load(positions + token).to(tl.int64) * ROPE, DIM, ROPE)
        tl.store(entries + token * DIM + columns, entry, columns < DIM)


def normalize_latents(
    runtime: Runtime,
    projected: Tensor,
    gains: tuple[Tensor, Tensor],
    eps: float,
    positions: Tensor,
    rotary: Rotary,
    feeds: Weight | None = None,
) -> tuple[Activations, Tensor]:
    tokens = len(projected)
    rank, dim = map(len, gains)
    assert projected.is_contiguous() and rotary.adjacent_pairs
    latents, buffers, activations, group = quantized_for_next(projected.new_empty(tokens, rank), feeds)
    entries = projected.new_empty(tokens, dim)
    runtime.launch(
        _normalize_latents, (tokens, 2), Tiles(),
        projected, *gains, positions, rotary.table, latents.values, *buffers, entries, eps,
        RANK=rank, DIM=dim, ROPE=rotary.table.shape[1], PADDED_RANK=padded(rank, group), PADDED_DIM=padded(dim),
        GROUP=group, ACTIVATIONS=activations, launch_next_early=feeds_a_gemv(tokens, activations),
    )  # fmt: skip
    return latents, entries


@triton.jit
def _pool(
    current, stride, ring, ring_stride, bias, positions, rows, token, position, row,
    RATIO: tl.constexpr, SPAN: tl.constexpr, LENGTH: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
):  # fmt: skip
    """[1, PADDED]. It starts at the newest token, so that the first tile has a finite gate in every channel."""
    width: tl.constexpr = SPAN // RATIO * DIM  # of the values, and of the gates
    columns = tl.arange(0, PADDED)[None, :]
    top = tl.full((1, PADDED), -float("inf"), tl.float32)
    mass = tl.zeros((1, PADDED), tl.float32)
    total = tl.zeros((1, PADDED), tl.float32)
    for start in range(0, SPAN, BLOCK_M):
        back = start + tl.arange(0, BLOCK_M)[:, None]
        exists = position >= back
        fresh = in_step(positions, rows, token, position, row, back)
        own = tl.where(back < RATIO, width - DIM, 0) + columns  # the block before gives its first halves
        in_current = current + (token - back) * stride + own
        in_ring = ring + tl.where(exists, position - back, 0) % LENGTH * ring_stride + own
        from_current = fresh & (columns < DIM)
        from_ring = exists & ~fresh & (columns < DIM)
        values = tl.load(in_current, from_current, 0.0) + tl.load(in_ring, from_ring, 0.0)
        gates = tl.load(in_current + width, from_current, 0.0) + tl.load(in_ring + width, from_ring, 0.0)
        if bias is not None:
            gates += tl.load(bias + (RATIO - 1 - back % RATIO) * width + own, columns < DIM, 0.0)
        gates = tl.where(exists, gates, -float("inf"))

        new_top = tl.maximum(top, tl.max(gates, 0, keep_dims=True))
        shares = tl.exp(gates - new_top)
        decay = tl.exp(top - new_top)
        mass = mass * decay + tl.sum(shares, 0, keep_dims=True)
        total = total * decay + tl.sum(shares * values, 0, keep_dims=True)
        top = new_top
    return total / mass


@triton.jit(do_not_specialize_on_alignment=PLACES)
def _pool_entries(
    positions, slots, rows, state_slots, state_stride, current, stride, ring, ring_stride, bias, gain, table,
    cache, cache_scales, unrotated, eps,
    RATIO: tl.constexpr, SPAN: tl.constexpr, LENGTH: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROPE: tl.constexpr, SLOTS_PER_ENTRY: tl.constexpr, BLOCK_M: tl.constexpr, FP8: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)[None, :]
    inside = columns < DIM
    position = tl.load(positions + token)
    slot = tl.load(slots + token)
    if (slot < 0) | ((position + 1) % RATIO != 0):
        if unrotated is not None:
            tl.store(unrotated + token * DIM + columns, 0.0, inside)
        return

    if ring is None:
        entry = tl.load(current + token * stride + columns, inside, 0.0).to(tl.float32)
    else:
        row = tl.load(rows + token)
        own_ring = ring + tl.load(state_slots + row * state_stride).to(tl.int64) * LENGTH * ring_stride
        entry = _pool(
            current, stride, own_ring, ring_stride, bias, positions, rows, token, position, row,
            RATIO, SPAN, LENGTH, DIM, PADDED, BLOCK_M,
        )  # fmt: skip
    entry = normalize(entry, tl.load(gain + columns, inside, 0.0), eps, DIM)
    if unrotated is not None:
        tl.store(unrotated + token * DIM + columns, entry, inside)
    entry = rotated_tail(entry, table + (position + 1 - RATIO).to(tl.int64) * ROPE, DIM, ROPE)

    place = (slot // SLOTS_PER_ENTRY).to(tl.int64)
    if cache_scales is None:
        tl.store(cache + place * DIM + columns, entry, inside)
    else:
        values, scale = quantize_fp8(entry, cache.dtype.element_ty, FP8)
        tl.store(cache + place * DIM + columns, values, inside)
        tl.store(cache_scales + place + tl.arange(0, 1), scale)


def pool_entries(
    runtime: Runtime,
    rows: Tensor,
    ring: Tensor | None,
    places: TokenPlaces,
    pooling: Pooling,
    rotary: Rotary,
    cache: IndexCache,
    page_size: int,
    unrotated: Tensor | None = None,
) -> None:
    dim = len(pooling.gain)
    warps = 4 if pooling.span <= _POOLED_AT_ONCE else 8
    assert rotary.adjacent_pairs
    runtime.launch(
        _pool_entries, (len(rows),), Tiles(num_warps=warps, num_stages=1), *place_arguments(places),
        rows, rows.stride(0), ring, None if ring is None else ring.stride(1), pooling.bias, pooling.gain, rotary.table,
        *cache, unrotated, pooling.eps,
        RATIO=pooling.ratio, SPAN=pooling.span, LENGTH=0 if ring is None else ring.shape[1], DIM=dim,
        PADDED=padded(dim), ROPE=rotary.table.shape[1], SLOTS_PER_ENTRY=page_size // cache.data.shape[1],
        BLOCK_M=min(pooling.span, _POOLED_AT_ONCE), FP8=FP8_POWER_OF_TWO,
    )  # fmt: skip
