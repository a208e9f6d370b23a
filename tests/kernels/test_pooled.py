"""Index keys that stand for blocks of tokens: the references and the kernels, against the formulas written out."""

import pytest
import torch
import torch.nn.functional as F

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.sparse import read_index_keys
from mlaserve.kernels.types import BLOCK_FIELDS, IndexCache, KeyPooling, KVCache, PagedPlan, Rotary, TokenPlaces
from support.compare import BF16, assert_rows_close, ints

SIZE, PAGE = 4, 16


@pytest.mark.parametrize("fp8", [False, True])
def test_pooling_keys_from_the_step_and_from_the_ring(ops, fp8):
    """One request's chunk runs from position 6 to 12. Another's token would close a block, but writes no state."""
    dim, length = 96, 6
    history = torch.randn(13, 2 * dim).to(BF16)
    ring = torch.empty(2, length, 2 * dim, dtype=BF16)
    ring[1, torch.arange(3, 6)] = history[3:6]
    rows = torch.cat([history[:1], history[6:]]).repeat(1, 2)[:, : 2 * dim]
    positions = ints([3, *range(6, 13)])
    slots = torch.where(positions > 3, 2 * PAGE + positions, -1)
    places = TokenPlaces(positions, slots, ints([1] + [0] * 7), ints([[1, 9], [0, 9]])[:, 0])
    pooling = KeyPooling(torch.rand(dim) + 0.5, torch.randn(dim), 1e-6, torch.randn(SIZE, dim))
    keys, gates = history[4:12].float().view(2, SIZE, -1).chunk(2, 2)
    normed = F.layer_norm(keys, [dim], pooling.gain, pooling.bias, 1e-6)
    expected = (normed * (gates + pooling.position_bias).softmax(1)).sum(1)

    for pool in (Ops.pool_keys, ops.pool_keys):
        data = torch.zeros(3, PAGE // SIZE, dim).to(ops.fp8_dtype if fp8 else torch.float32)
        cache = IndexCache(data, torch.zeros(3, PAGE // SIZE, 1) if fp8 else None)
        pool(rows, ring, places, pooling, cache)
        stored = read_index_keys(cache, torch.arange(12))
        assert_rows_close(stored[9:11], expected, 0.04 if fp8 else None)
        assert not stored[:9].any() and not stored[11].any()


def test_listing_the_tokens_of_chosen_blocks(ops):
    """vllm-project/vllm#54359, #56380: a page of keys is shorter than one of tokens. Unchosen places hold anything."""
    chosen = ints([[99, 99], [21, 99], [20, 12], [22, 13], [99, 99]])
    places = TokenPlaces(ints([1, 6, 21, 23, 5]), ints([0, 0, 0, -1, -1]), ints([1, 1, 1, 1, -1]), ints([0, 0]))
    lists = [[80, 81], [84, 85, 86, 87, 84, 85, 86], [*range(80, 84), *range(48, 52), 52, 53]]
    lists += [[*range(88, 92), *range(52, 56)], []]
    for module in (Ops, ops):
        listed = module.list_tokens(chosen, places, ints([[7, 8], [5, 3]]), PAGE, SIZE)
        assert listed.tolist() == [own + [-1] * (12 - len(own)) for own in lists]


@pytest.mark.parametrize("fp8", [False, True])
def test_latents_without_a_shared_key(ops, fp8):
    """GLM-5.3-Flash's cache entry is its latent alone."""
    latent, heads = 64, 3
    projected, gain = torch.randn(5, latent).to(BF16), torch.rand(latent) + 0.5
    query, key_up = torch.randn(1, heads, 32).to(BF16), (torch.randn(heads, 32, latent) / 6).to(BF16)
    entries = F.rms_norm(projected.float(), [latent], gain, 1e-5)
    data = torch.zeros(1, PAGE, 1, latent).to(ops.fp8_dtype if fp8 else BF16)
    cache = KVCache(data, torch.empty(1, PAGE, 1, 2) if fp8 else None, latent, True, BF16)
    rotary, zeros = Rotary(torch.empty(1, 0), True), ints([0] * 5)
    ops.store_latent(projected, None, gain, 1e-5, zeros, rotary, ints(range(5)), cache)
    stored = Ops.read_cache(cache, torch.arange(5), torch.float32)[:, 0]
    assert_rows_close(stored, entries, 0.04 if fp8 else 0.01)

    absorbed = ops.absorb_query(query, key_up, zeros[:1], rotary)
    assert_rows_close(absorbed, (query[0, :, None].float() @ key_up.float()).transpose(0, 1))
    plan = PagedPlan(ints([[0]]), ints([[0, 0, 1, 4, 5] + [0] * (BLOCK_FIELDS - 5)]), 1)
    out = torch.empty(1, heads, latent, dtype=BF16)
    ops.sparse_attention(absorbed, cache, plan, ints([[0, 1, 4, -1]]), None, 0.1, out)
    listed = stored[[0, 1, 4]]
    assert_rows_close(out, (absorbed.float() @ listed.T * 0.1).softmax(2) @ listed)
