"""Sparse attention's kernels, each on given inputs, since rounding may flip a selection that is made from scores."""

import pytest
import torch
import torch.nn.functional as F

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.sparse import cache_slots, read_index_keys, sequences
from mlaserve.kernels.samples import decode_blocks, random_cache, random_index
from mlaserve.kernels.types import (
    IndexSettings,
    PagedPlan,
    Rotary,
    StreamMixing,
    StreamProjection,
    Streams,
    longest_masked,
)
from support.compare import BF16, assert_rows_close, ints, on_gpu
from support.interpreter import DEVICE, GPU, kernel_ops

LATENT, ROPE = (512, 64) if GPU else (64, 16)
FP8_TOLERANCE = 0.045  # of a row's length. Three bits of mantissa give 0.027


def plan_of(lengths, tokens, page):
    """And the pool's size in pages, half of which nobody owns."""
    pages = 2 * sum(-(-length // page) for length in lengths)
    table, blocks = decode_blocks(lengths, tokens, page, pages, DEVICE)
    blocks[:, t.TOKENS] = torch.minimum(blocks[:, t.TOKENS], blocks[:, t.END])
    return PagedPlan(table, blocks, tokens), pages


def poison_all_but(slots, *tensors):
    for tensor in (tensor.flatten(0, 1).view(torch.uint8) for tensor in tensors if tensor is not None):
        kept = tensor[slots]
        tensor.fill_(0x80 if tensors[0].dtype == torch.float8_e4m3fnuz and tensor.shape[-1] > 8 else 0xFF)
        tensor[slots] = kept


@pytest.mark.parametrize(
    ("heads", "dim", "rope", "rope_first", "adjacent", "fp8"),
    [(32, 128, 64, True, False, True), (9, 128, 64, False, True, True), (3, 48, 16, False, False, False)],
)
def test_index_queries_and_keys(each_chip, heads, dim, rope, rope_first, adjacent, fp8):
    dtype = BF16 if fp8 else torch.float32
    projected = torch.randn(4, 16 + heads * dim + dim, dtype=dtype) + 0.3
    query, key = projected[:, 16:-dim].unflatten(1, (heads, dim)), projected[:, -dim:]
    weights, gain, bias = torch.randn(4, heads, dtype=dtype), torch.rand(dim) + 0.5, torch.randn(dim)
    angles, positions, slots = torch.rand(50, rope // 2) * 6, ints([49, 0, 7, 3]), ints([31, 0, -1, 16])

    def turned(x):  # as a product of complex numbers
        x, part = x.float().clone(), slice(rope) if rope_first else slice(-rope, None)
        pairs = x[..., part].unflatten(-1, (-1, 2)) if adjacent else x[..., part].unflatten(-1, (2, -1)).mT
        turn = torch.polar(torch.ones(()), angles[positions.long(), None])
        pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turn))
        return x

    wanted_key = turned(F.layer_norm(key.float(), (dim,), gain, bias, 1e-6)[:, None])[:, 0]
    wanted_query = turned(query) * weights.float()[..., None] * 0.25
    for ops in (Ops, each_chip):
        _, cache = random_index(1, heads, dim, (2, 16), each_chip.fp8_dtype if fp8 else dtype, DEVICE)
        before = read_index_keys(cache, torch.arange(32))
        settings = IndexSettings(gain, bias, 1e-6, rope_first, 0.25)
        rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1), adjacent)
        own_key = projected.clone()[:, -dim:]
        queries = ops.store_index(query, own_key, weights, settings, positions, rotary, slots, cache)
        tolerance = FP8_TOLERANCE if fp8 else None
        assert_rows_close(own_key, wanted_key)
        assert_rows_close(queries.values.float() * queries.weights[..., None], wanted_query, tolerance)
        after = read_index_keys(cache, torch.arange(32))
        assert_rows_close(after[[31, 0, 16]], wanted_key[[0, 1, 3]], tolerance)
        assert (after != before).any(1).nonzero()[:, 0].tolist() == [0, 16, 31]


@pytest.mark.parametrize(
    ("heads", "dim", "lengths", "tokens", "page", "fp8"),
    [
        (32, 128, [200, 0, 17, 65], 1, 64, True),
        (64, 128, [131, 18], 3, 16, True),
        (5, 48, [70, 19], 8, 16, False),
        on_gpu(64, 128, [137_000, 2049, 60_001], 4, 64, True),
        on_gpu(32, 128, [20_000] * 40, 8, 256, True),
    ],
)
def test_scores(each_chip, heads, dim, lengths, tokens, page, fp8):
    plan, pages = plan_of(lengths, tokens, page)
    stored = each_chip.fp8_dtype if fp8 else torch.float32
    queries, cache = random_index(len(lengths) * tokens, heads, dim, (pages, page), stored, DEVICE)
    blocks = list(sequences(plan))
    slots = [cache_slots(block.pages, torch.arange(block.end), page) for block in blocks]
    poison_all_but(torch.cat(slots), *cache)
    for ops in (Ops, each_chip):
        scores = ops.score_index(queries, cache, plan, 16)
        for block, own in zip(blocks, slots, strict=True):
            by_head = torch.einsum("thd,kd->thk", queries.values.float()[block.tokens], read_index_keys(cache, own))
            wanted = (by_head.relu() * queries.weights[block.tokens, :, None]).sum(1)
            assert_rows_close(scores[block.score_rows, : block.end], wanted, 2e-3 if fp8 else None)


SCORES = {
    "normal": lambda *shape: torch.randn(shape),
    "negative": lambda *shape: -1 - torch.rand(shape),
    "few values": lambda *shape: torch.randint(-1, 2, shape).float(),
    "signed zeros": lambda *shape: torch.randn(shape) * 0,
    "rising": lambda *shape: torch.arange(shape[1]).float().repeat(shape[0], 1),
    "last bits": lambda *shape: 1 + torch.randint(40, shape) * 2.0**-23,
    "every magnitude": lambda *shape: (torch.randn(shape) * 30).exp() * torch.randn(shape),
}


def check_top_k(ops, kind, top_k, lengths, tokens):
    plan, _ = plan_of(lengths, tokens, 16)
    scores = SCORES[kind](len(lengths) * tokens, plan.page_table.shape[1] * 16)
    wanted = torch.full((len(scores), top_k), -7, dtype=torch.int32)
    masked = {}  # the positions that each row's mask is to hold
    for block in sequences(plan):
        for row, visible in zip(block.score_rows.tolist(), block.visible.tolist(), strict=True):
            values = scores[row, :visible].tolist()
            best = sorted(sorted(range(visible), key=lambda position: (-values[position], position))[:top_k])
            wanted[row] = F.pad(cache_slots(block.pages, torch.tensor(best), 16), (0, top_k - len(best)), value=-1)
            masked[row, visible] = best
            scores[row, visible if block.end > top_k else 0 :] = torch.nan
    for backend in (Ops, ops):
        out = torch.full_like(wanted, -7)
        mask = out.new_empty(len(out), longest_masked(top_k) // 32) if max(lengths) <= longest_masked(top_k) else None
        backend.select_top(scores, plan, 16, out, mask)
        assert torch.equal(out, wanted)
        for (row, visible), best in masked.items() if mask is not None else ():
            bits = mask[row, :, None] >> torch.arange(32) & 1
            assert bits.flatten()[:visible].nonzero()[:, 0].tolist() == best


@pytest.mark.parametrize("kind", SCORES)
def test_top_k_is_exact_and_breaks_ties_by_position(ops, kind):
    check_top_k(ops, kind, 12, [13, 0, 1, 33, 129], tokens=2)  # a segment is 128


@pytest.mark.parametrize(("top_k", "lengths"), [(12, [7, 20, 50, 96]), (2048, [2000, 4000, 8000, 16_384])])
def test_top_k_as_a_mask(ops, top_k, lengths):
    check_top_k(ops, "few values", top_k, lengths, tokens=2)


def test_top_k_through_three_levels(ops):
    check_top_k(ops, "normal", 16, [128 * 8 + 70], tokens=1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SCORES)
def test_top_k_of_2048_up_to_a_million_positions(ops, kind):
    check_top_k(ops, kind, 2048, [2049, 4097, 16_385, 60_000, 137_000, 2**20], tokens=2)


def test_top_k_of_scores_that_are_not_finite_still_lists_distinct_visible_slots(ops):
    plan, _ = plan_of([150], 1, 16)
    bits = ints([0x7FC00000, -1, 0x7F800000, -0x800000, 0x7FFFFFFF])  # NaNs of both signs, and both infinities
    out = torch.empty(1, 16, dtype=torch.int32)
    ops.select_top(bits[torch.randint(5, (1, 160))].view(torch.float32), plan, 16, out)
    assert len(set(out[0].tolist()) & set(cache_slots(plan.page_table[0], torch.arange(150), 16).tolist())) == 16


def attention_inputs(ops, heads, lengths, tokens, top_k, fp8, dtype=BF16):
    plan, pages = plan_of(lengths, tokens, 16)
    cache = random_cache((pages, 16, 1), LATENT, ROPE, True, dtype, ops.fp8_dtype if fp8 else dtype, DEVICE)
    lists = torch.full((len(lengths) * tokens, top_k), 2**30, dtype=torch.int32)
    Ops.select_top(torch.randn(len(lists), max(lengths)), plan, 16, lists)
    real = lists[:, 0] < 2**30
    poison_all_but(lists[real][lists[real] >= 0].long(), cache.data, cache.scales)
    return torch.randn(len(lists), heads, LATENT + ROPE, dtype=dtype), cache, plan, lists, real


def attend(ops, query, cache, plan, lists, sinks):
    out = query.new_empty(*query.shape[:2], LATENT)
    ops.sparse_attention(query, cache, plan, lists, sinks, 0.07, out)
    return out


@pytest.mark.parametrize(
    ("heads", "lengths", "tokens", "top_k", "fp8", "has_sinks"),
    [
        (8, [150], 1, 96, False, True),
        (20, [70, 0, 3], 2, 40, True, False),
        (3, [9] * 5 + [50], 3, 24, False, True),
        *(on_gpu(heads, [9000, 2049, 700], 2, 2048, fp8, fp8) for heads in (8, 24, 64, 128) for fp8 in (False, True)),
        on_gpu(16, [3000] * 70, 8, 2048, False, False),
    ],
)
def test_attention_over_lists(each_chip, heads, lengths, tokens, top_k, fp8, has_sinks):
    query, cache, plan, lists, real = attention_inputs(each_chip, heads, lengths, tokens, top_k, fp8)
    sinks = torch.randn(heads) * 2 + 4 if has_sinks else None
    out = attend(each_chip, query, cache, plan, lists, sinks)
    assert_rows_close(out[real], attend(Ops, query.float(), cache, plan, lists, sinks)[real])
    assert out[~real].isnan().all()


def test_the_reference_over_a_list_is_a_softmax_with_one_more_score(ops):
    query, cache, plan, lists, _ = attention_inputs(ops, 3, [20], 1, 24, False, torch.float32)
    sinks, entries = torch.randn(3) + 2, cache.data.flatten(0, 2)[lists[0, :20].long()]
    weights = torch.cat([query[0] @ entries.T * 0.07, sinks[:, None]], 1).softmax(1)[:, :20]
    assert_rows_close(attend(Ops, query, cache, plan, lists, sinks)[0], weights @ entries[:, :LATENT])


def test_a_list_from_an_earlier_position_is_shorter_than_its_token_could_see(ops):
    query, cache, plan, lists, _ = attention_inputs(ops, 4, [10], 1, 24, False)
    lists[0, 8:] = -1
    assert_rows_close(
        attend(ops, query, cache, plan, lists, None), attend(Ops, query.float(), cache, plan, lists, None)
    )


def test_deterministic_scores_and_attention_do_not_depend_on_the_batch():
    ops = kernel_ops(deterministic=True)
    query, cache, plan, lists, _ = attention_inputs(ops, 8, [90, 60], 2, 48, False)
    queries, keys = random_index(4, 32, 128, cache.data.shape[:2], ops.fp8_dtype, DEVICE)
    alone = PagedPlan(plan.page_table, plan.blocks[:1].clone(), 1)
    alone.blocks[0, t.TOKENS] = 1
    together, apart = (ops.score_index(queries, keys, own, 48)[0, :89] for own in (plan, alone))
    assert torch.equal(together, apart)
    assert torch.equal(*(attend(ops, query, cache, own, lists, None)[0] for own in (plan, alone)))


def test_the_gate(ops):
    x, logits = torch.randn(2, 3, 1100, dtype=BF16)
    wanted = x.float() / (1 + (-logits.float()).exp())
    ops.gate(x, logits)
    assert_rows_close(x, wanted)


@pytest.mark.parametrize(
    ("tokens", "hidden", "count", "kinds", "first"),
    [(17, 200, 4, 2, False), (2, 96, 4, 2, True), (1, 96, 3, 1, False), on_gpu(300, 6144, 4, 2, False)],
)
def test_mixing_streams(ops, tokens, hidden, count, kinds, first):
    matrix = torch.randn(kinds * count, count * hidden) / hidden**0.5
    projection = StreamProjection(matrix, torch.randn(kinds), torch.randn(kinds * count))
    mixing = StreamMixing(count, projection, 2.0, 0.01, 0.01, 1e-5)
    update, gain = torch.randn(tokens, hidden, dtype=BF16), torch.rand(hidden) + 0.5
    streams = None if first else Streams(torch.randn(tokens, count * hidden, dtype=BF16), torch.rand(tokens, 2 * count))
    normed, new = ops.mix_streams(update, streams, mixing, gain)
    wanted, wanted_new = Ops.mix_streams(update, streams, mixing, gain)
    assert_rows_close(normed.values, wanted.values)
    assert_rows_close(new.values, wanted_new.values)
    assert_rows_close(new.weights, wanted_new.weights, 1e-3)
