"""Rotation, and the way into and out of the KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.packing import FP8_MAX, SMALLEST_KV_AMAX
from mlaserve.kernels.reference.dense import rmsnorm
from mlaserve.kernels.types import KVCache, Rotary


def rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> None:
    """In place, on [tokens, heads, dim]."""
    cos, sin = rotary.table[positions.long(), None].chunk(2, -1)
    first, second = (x[..., 0::2], x[..., 1::2]) if rotary.adjacent_pairs else x.chunk(2, -1)
    turned = first * cos - second * sin, second * cos + first * sin
    first.copy_(turned[0])
    second.copy_(turned[1])


def store_latent(
    projected: Tensor,
    query_norm: Tensor | None,
    latent_norm: Tensor,
    eps: float,
    positions: Tensor,
    rotary: Rotary,
    slots: Tensor,
    cache: KVCache,
) -> None:
    """Finish MLA's down-projection [tokens, query | latent | key] in place, and cache its last two parts."""
    entry = projected[:, None, -cache.data.shape[-1] :]
    latent = entry[..., : cache.value_dim]
    key = entry[..., cache.value_dim :]
    if query_norm is not None:
        query = projected[:, : len(query_norm)]
        query.copy_(rmsnorm(query, query_norm, eps))
    latent.copy_(rmsnorm(latent, latent_norm, eps))
    rotate(key, positions, rotary)
    write_cache(cache, slots, latent, key)


def store_grouped(
    projected: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    positions: Tensor,
    rotary: Rotary,
    slots: Tensor,
    cache: KVCache,
) -> None:
    """On [tokens, query heads | key heads | value heads, dim]: finish queries in place; cache keys and values."""
    kv_heads = cache.data.shape[2]
    query, key, value = projected.split([projected.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    for index, part in enumerate((query, key)):
        if norms is not None:
            part.copy_(rmsnorm(part, norms[index], eps))
        rotate(part, positions, rotary)
    write_cache(cache, slots, value, key)


def write_cache(cache: KVCache, slots: Tensor, value: Tensor, key: Tensor) -> None:
    """`value` and `key` are [tokens, heads, dim]. In FP8 each gets a scale of its own, from its largest element."""
    real = slots >= 0
    where = slots[real].long()
    parts = [value[real], key[real]]
    if cache.scales is not None:
        largest = FP8_MAX[cache.data.dtype]
        sizes = [F.pad(part.float().abs(), (0, 1), value=SMALLEST_KV_AMAX) for part in parts]  # a key part may be empty
        scales = [size.amax(-1, keepdim=True) / largest for size in sizes]
        parts = [part.float() / scale for part, scale in zip(parts, scales, strict=True)]
        cache.scales.flatten(0, 1)[where] = torch.cat(scales, -1)
    cache.data.flatten(0, 1).view(torch.uint8)[where] = torch.cat(parts, -1).to(cache.data.dtype).view(torch.uint8)


def read_cache(cache: KVCache, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """[slots, heads, value | key]."""
    if cache.scales is None:
        return cache.data.flatten(0, 1).index_select(0, slots).to(dtype)
    entries = cache.data.flatten(0, 1).view(torch.uint8).index_select(0, slots).view(cache.data.dtype).float()
    scales = cache.scales.flatten(0, 1).index_select(0, slots)
    entries[..., : cache.value_dim] *= scales[..., :1]
    entries[..., cache.value_dim :] *= scales[..., 1:]
    return entries.to(dtype)
