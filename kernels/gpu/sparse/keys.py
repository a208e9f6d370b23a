"""The indexer's norm, rotation, quantization and cache write, in one launch.

Grid: tokens, by one program for the key and one for every BLOCK_H query heads.
Layout: a head is loaded as two tiles, its rotated part and its plain part.
Bound: launch latency in decode, and memory in prefill. The key is finished in place, so a program is one warp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import packing
from mlaserve.kernels.gpu.cache import rotated
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, load_columns, pdl_wait, store_columns
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import IndexCache, IndexQueries, IndexSettings, Rotary

_BLOCK_H = 8


@triton.jit
def load_head(rows, present, DIM: tl.constexpr, ROPE: tl.constexpr, ROPE_FIRST: tl.constexpr, PADDED: tl.constexpr):
    """The rotated part and the plain part, in float32."""
    rope = load_columns(rows + (0 if ROPE_FIRST else DIM - ROPE), present, ROPE, PADDED)
    plain = load_columns(rows + (ROPE if ROPE_FIRST else 0), present, DIM - ROPE, PADDED)
    return rope.to(tl.float32), plain.to(tl.float32)


@triton.jit
def store_head(rows, present, rope, plain, DIM: tl.constexpr, ROPE: tl.constexpr, ROPE_FIRST: tl.constexpr):
    """Returns each row's scale, which is 1 unless the rows are in FP8."""
    element: tl.constexpr = rows.dtype.element_ty
    scale = tl.full(rows.shape, 1.0, tl.float32)
    if element.is_fp8():
        fp8_max: tl.constexpr = 224.0 if element == tl.float8e4b8 else 448.0
        largest = tl.max(tl.maximum(tl.abs(rope), tl.abs(plain)), 1)
        scale = tl.maximum(largest, packing.SMALLEST_KV_AMAX) / fp8_max
        rope /= scale[:, None]
        plain /= scale[:, None]
    store_columns(rows + (0 if ROPE_FIRST else DIM - ROPE), present, rope.to(element), ROPE)
    store_columns(rows + (ROPE if ROPE_FIRST else 0), present, plain.to(element), DIM - ROPE)
    return scale


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _store_index(
    query, key, weights, gain, bias, positions, table, slots, cache, cache_scales, out_values, out_weights,
    query_stride, key_stride, eps, weight_scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, ROPE_FIRST: tl.constexpr, ADJACENT: tl.constexpr,
    PADDED: tl.constexpr, BLOCK_H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    angles = table + tl.load(positions + token).to(tl.int64) * ROPE
    if tl.program_id(1) == 0:
        zero = tl.zeros((1,), tl.int64)
        always = zero == 0
        row = key + token * key_stride + zero
        key_rope, key_plain = load_head(row, always, DIM, ROPE, ROPE_FIRST, PADDED)
        gain_rope, gain_plain = load_head(gain + zero, always, DIM, ROPE, ROPE_FIRST, PADDED)
        bias_rope, bias_plain = load_head(bias + zero, always, DIM, ROPE, ROPE_FIRST, PADDED)
        columns = tl.arange(0, PADDED)[None, :]
        mean = tl.sum(key_rope + key_plain) / DIM
        key_rope = tl.where(columns < ROPE, key_rope - mean, 0.0)
        key_plain = tl.where(columns < DIM - ROPE, key_plain - mean, 0.0)
        inverse_size = tl.rsqrt(tl.sum(key_rope * key_rope + key_plain * key_plain) / DIM + eps)
        key_rope = rotated(key_rope * inverse_size * gain_rope + bias_rope, angles, ROPE, ADJACENT)
        key_plain = key_plain * inverse_size * gain_plain + bias_plain
        store_head(row, always, key_rope, key_plain, DIM, ROPE, ROPE_FIRST)
        slot = tl.load(slots + token) + zero
        key_scale = store_head(cache + slot * DIM, slot >= 0, key_rope, key_plain, DIM, ROPE, ROPE_FIRST)
        if cache_scales is not None:
            tl.store(cache_scales + slot, key_scale, slot >= 0)
    else:
        head = (tl.program_id(1) - 1) * BLOCK_H + tl.arange(0, BLOCK_H)
        present = head < HEADS
        place = token * HEADS + head
        weight = tl.load(weights + place, present, 0.0).to(tl.float32)
        rope, plain = load_head(query + token * query_stride + head * DIM, present, DIM, ROPE, ROPE_FIRST, PADDED)
        rope = rotated(rope, angles, ROPE, ADJACENT)
        scale = store_head(out_values + place * DIM, present, rope, plain, DIM, ROPE, ROPE_FIRST)
        tl.store(out_weights + place, weight * weight_scale * scale, present)


def store_index(
    runtime: Runtime,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    settings: IndexSettings,
    positions: Tensor,
    rotary: Rotary,
    slots: Tensor,
    cache: IndexCache,
) -> IndexQueries:
    tokens, heads, dim = query.shape
    rope = rotary.table.shape[1]
    assert query.stride()[1:] == (dim, 1) and key.stride(1) == 1 and weights.is_contiguous()
    out = IndexQueries(cache.data.new_empty(query.shape), weights.new_empty(weights.shape, dtype=torch.float32))
    runtime.launch(
        _store_index, (tokens, 1 + cdiv(heads, _BLOCK_H)), Tiles(num_warps=1),
        query, key, weights, settings.gain, settings.bias, positions, rotary.table, slots, *cache, *out,
        query.stride(0), key.stride(0), settings.eps, settings.weight_scale,
        HEADS=heads, DIM=dim, ROPE=rope, ROPE_FIRST=settings.rope_first, ADJACENT=rotary.adjacent_pairs,
        PADDED=padded(max(rope, dim - rope)), BLOCK_H=_BLOCK_H, launch_next_early=tokens == 1,
    )  # fmt: skip
    return out
