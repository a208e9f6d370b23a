"""Index keys that each stand for a block of tokens, and the way back from chosen blocks to tokens.

Grid:   a program a token in both. Most tokens close no block.
Tile:   a block's keys and gates; a token's whole list.
Layout: a block lies in one page, so its key's slot is that of its tokens, divided by its size.
Bound:  the latency of a few dependent loads.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import packing
from mlaserve.kernels.gpu.rings import PLACES, in_step, place_arguments
from mlaserve.kernels.gpu.runtime import Runtime, load_columns, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import IndexCache, KeyPooling, TokenPlaces


@triton.jit(do_not_specialize_on_alignment=PLACES)
def _pool_keys(
    positions, slots, rows, state_slots, state_stride, current, stride, ring, gain, bias, position_bias, cache, scales,
    eps, SIZE: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, LENGTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot < 0) | (position % SIZE != SIZE - 1):
        return
    row = tl.load(rows + token)
    member = tl.arange(0, SIZE)
    back = SIZE - 1 - member
    fresh = in_step(positions, rows, token, position, row, back)
    new = current + (token - back) * stride
    old = (
        ring + (tl.load(state_slots + row * state_stride).to(tl.int64) * LENGTH + (position - back) % LENGTH) * 2 * DIM
    )
    keys = load_columns(new, fresh, DIM, PADDED).to(tl.float32) + load_columns(old, ~fresh, DIM, PADDED)
    gates = load_columns(new + DIM, fresh, DIM, PADDED).to(tl.float32) + load_columns(old + DIM, ~fresh, DIM, PADDED)

    columns = tl.arange(0, PADDED)
    inside = columns < DIM
    keys = tl.where(inside[None, :], keys - tl.sum(keys, 1, keep_dims=True) / DIM, 0.0)
    keys *= tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) / DIM + eps)
    keys = keys * tl.load(gain + columns, inside, 0.0)[None, :] + tl.load(bias + columns, inside, 0.0)[None, :]
    gates += load_columns(position_bias + member * DIM, member >= 0, DIM, PADDED)
    shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    key = tl.sum(shares * keys, 0) / tl.sum(shares, 0)

    if scales is not None:
        largest: tl.constexpr = 224.0 if cache.dtype.element_ty == tl.float8e4b8 else 448.0
        scale = tl.maximum(tl.max(tl.abs(key)), packing.SMALLEST_KV_AMAX) / largest
        tl.store(scales + slot // SIZE, scale)
        key /= scale
    tl.store(cache + slot // SIZE * DIM + columns, key.to(cache.dtype.element_ty), inside)


def pool_keys(
    runtime: Runtime, rows: Tensor, ring: Tensor, places: TokenPlaces, pooling: KeyPooling, cache: IndexCache
) -> None:
    size, dim = pooling.position_bias.shape
    assert ring.is_contiguous() and rows.stride(1) == 1
    runtime.launch(
        _pool_keys, (len(rows),), Tiles(num_warps=1), *place_arguments(places), rows, rows.stride(0), ring,
        pooling.gain, pooling.bias, pooling.position_bias, *cache, pooling.eps,
        SIZE=size, DIM=dim, PADDED=padded(dim), LENGTH=ring.shape[1],
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["positions", "rows"])
def _list_tokens(
    chosen, positions, rows, page_table, out, table_stride,
    BLOCKS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token).to(tl.int64)
    position = tl.load(positions + token)
    seen = tl.where(row >= 0, position + 1, 0)
    complete = tl.minimum(seen // SIZE, BLOCKS) * SIZE
    index = tl.arange(0, PADDED)
    in_blocks = tl.load(chosen + token * BLOCKS + index // SIZE, index < complete, 0) * SIZE + index % SIZE
    page = tl.load(page_table + row * table_stride + position // PAGE, row >= 0, 0)
    in_open_block = page * PAGE + (seen - seen % SIZE) % PAGE + index - complete
    slots = tl.where(index < complete, in_blocks, tl.where(index < complete + seen % SIZE, in_open_block, -1))
    width: tl.constexpr = (BLOCKS + 1) * SIZE
    tl.store(out + token * width + index, slots, index < width)


def list_tokens(
    runtime: Runtime, chosen: Tensor, places: TokenPlaces, page_table: Tensor, page_size: int, size: int
) -> Tensor:
    tokens, blocks = chosen.shape
    out = runtime.new_indices(chosen, tokens, (blocks + 1) * size)
    runtime.launch(
        _list_tokens, (tokens,), Tiles(), chosen, places.positions, places.rows, page_table, out, page_table.stride(0),
        BLOCKS=blocks, SIZE=size, PAGE=page_size, PADDED=padded(out.shape[1]),
    )  # fmt: skip
    return out
