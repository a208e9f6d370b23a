"""Norms, rotation and the cache write."""

import pytest
import torch

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.samples import random_cache
from mlaserve.kernels.types import Rotary
from support.compare import BF16, assert_rows_close, ints
from support.interpreter import DEVICE, EMULATED, GPU, kernel_ops

SLOTS, POSITIONS = [47, 3, -1, 16, -1], [9, 0, 0, 49, 0]


def rotary(dim, adjacent):
    angles = 6 * torch.rand(50, dim // 2)
    return Rotary(torch.cat([angles.cos(), angles.sin()], 1), adjacent)


def check_store(ops, store, projected, cache, changed):
    """`store(ops, projected, cache)`; padding rows are poisoned, and must write nothing."""
    real, slots, every = ints(SLOTS) >= 0, ints(SLOTS)[ints(SLOTS) >= 0], torch.arange(48)
    projected[~real] = torch.nan
    exact = cache._replace(data=Ops.read_cache(cache, every, torch.float32).view(cache.data.shape), scales=None)
    before, expected = exact.data.flatten(0, 1).clone(), projected.float()
    store(Ops, expected, exact)
    store(ops, projected, cache)
    assert_rows_close(projected[real][:, changed], expected[real][:, changed])
    after, untouched = Ops.read_cache(cache, every, torch.float32), ~torch.isin(every, slots)
    assert_rows_close(after[slots], exact.data.flatten(0, 1)[slots], 1e-2 if cache.scales is None else 5e-2)
    assert after[untouched].equal(before[untouched])


@pytest.mark.parametrize(("query", "latent", "rope", "adjacent"), [(1536, 512, 64, True), (0, 80, 24, False)])
@pytest.mark.parametrize("fp8", [None, "sm90", "gfx942"][: 2 if GPU or EMULATED else 3])
def test_latent_entries(query, latent, rope, adjacent, fp8):
    ops, table = kernel_ops(fp8 or "sm90"), rotary(rope, adjacent)
    cache = random_cache((3, 16, 1), latent, rope, True, BF16, ops.fp8_dtype if fp8 else BF16, DEVICE)
    norms = torch.rand(query) + 0.5 if query else None, torch.rand(latent) + 0.5
    projected = torch.randn(5, (query or 96) + latent + rope, dtype=BF16)
    projected[0, -rope:], projected[1, -rope:] = 448, -1e-20  # the scales follow each entry

    def store(ops, projected, cache):
        ops.store_latent(projected, *norms, 1e-6, ints(POSITIONS), table, ints(SLOTS), cache)

    check_store(ops, store, projected, cache, slice(None))


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(16, 8, 64, False), (5, 1, 48, True)])
@pytest.mark.parametrize("fp8", [False, True])
def test_grouped_entries(ops, heads, kv_heads, dim, normed, fp8):
    cache = random_cache((3, 16, kv_heads), dim, dim, False, BF16, ops.fp8_dtype if fp8 else BF16, DEVICE)
    norms, table = tuple(torch.rand(2, dim) + 0.5) if normed else None, rotary(dim, False)

    def store(ops, projected, cache):
        ops.store_grouped(projected, norms, 1e-5, ints(POSITIONS), table, ints(SLOTS), cache)

    check_store(ops, store, torch.randn(5, heads + 2 * kv_heads, dim, dtype=BF16), cache, slice(heads))


@pytest.mark.parametrize("adjacent", [False, True])
def test_rotation_is_a_complex_product(ops, adjacent):
    whole, table = torch.randn(5, 20, 96), rotary(64, adjacent)
    order = torch.arange(64) if adjacent else torch.arange(64).view(2, 32).T.flatten()
    turn = torch.complex(*table.table[POSITIONS, None].chunk(2, -1))
    expected = torch.view_as_real(torch.view_as_complex(whole[..., 32:][..., order].unflatten(-1, (32, 2))) * turn)
    for implementation in (ops, Ops):
        x = whole.clone()
        implementation.rotate(x[..., 32:], ints(POSITIONS), table)
        assert_rows_close(x[..., 32:][..., order], expected.flatten(-2))
        assert x[..., :32].equal(whole[..., :32])
