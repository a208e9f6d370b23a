"""The kernels of windowed attention, mHC and the n-gram memory, against their references."""

import pytest
import torch

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.packing import fake_quantize
from mlaserve.kernels.reference.sparse import read_index_keys
from mlaserve.kernels.samples import random_index, random_weight
from mlaserve.kernels.tuning import Rule, Tiles
from mlaserve.kernels.types import Activations, IndexCache, PagedPlan, Rotary, Routing, Streams, TokenPlaces
from support.compare import BF16, assert_rows_close, ints, on_gpu, slow_on_cpu
from support.interpreter import DEVICE, kernel_ops

PAGE = 16
PAGES = 40  # of a row


def rotary(dim):
    angles = 6 * torch.rand(PAGES * PAGE, dim // 2)
    return Rotary(torch.cat([angles.cos(), angles.sin()], 1), True)


def step_of(*runs):
    """(places, page table) for (first position, tokens) of each row, and then a token of padding."""
    table = torch.randperm(len(runs) * PAGES).int().view(len(runs), PAGES)
    rows = torch.cat([torch.full((count,), row) for row, (_, count) in enumerate(runs)])
    positions = torch.cat([torch.arange(start, start + count) for start, count in runs])
    slots = table[rows, positions // PAGE] * PAGE + positions % PAGE
    state_slots = torch.stack([torch.arange(len(runs)).flip(0)] * 3, 1).int()[:, 1]
    padded = (torch.cat([x.int(), ints([fill])]) for x, fill in ((positions, 0), (slots, -1), (rows, -1)))
    return TokenPlaces(*padded, state_slots), table


def weight_of(ops, form, *shape):
    return ops.prepare(random_weight(form, shape, BF16, DEVICE), BF16)


def assert_quantized_for(result, weight):
    data, scales = result.quantized_for(weight)
    dequantized = data.float() * scales.repeat_interleave(weight.activation_group, 1)[:, : data.shape[1]]
    assert_rows_close(dequantized, fake_quantize(result.values, weight))


@pytest.mark.parametrize(
    ("delayed", "kinds", "given", "dtype"),
    [(False, 3, False, BF16), (True, 3, True, BF16), (False, 1, False, torch.float32), (True, 0, False, BF16)],
)
@pytest.mark.parametrize("tokens", [3, 5, "prefill"])
def test_constrained_streams(ops, delayed, kinds, given, dtype, tokens):
    if tokens == "prefill":  # whose launches every batch gets under --deterministic
        ops, tokens = kernel_ops(deterministic=True), 3
    hidden, count = 160, 4
    logits = {3: 24, 1: 4, 0: 0}[kinds]
    projection = t.StreamProjection(
        torch.randn(logits, count * hidden) / 20, torch.rand(kinds) + 0.5, torch.randn(logits)
    )
    mixing = t.StreamMixing(count, projection if kinds else None, 2.0, 1e-3, 0.0, 1e-6, 20, delayed)
    feeds = weight_of(ops, "fp8_power_of_two", 1, 16, hidden)
    gain = torch.rand(hidden) + 0.5
    update = torch.randn(tokens, hidden * (count if given else 1), dtype=dtype)
    for streams in (Streams(torch.randn(tokens, count * hidden, dtype=dtype), torch.rand(tokens, 24)), None):
        normed, new = ops.mix_streams(update, streams, mixing, gain, feeds)
        wanted, wanted_new = Ops.mix_streams(update, streams, mixing, gain)
        assert_rows_close(normed.values, wanted.values)
        assert_rows_close(new.values, wanted_new.values)
        assert_rows_close(new.weights, wanted_new.weights, 1e-3)
        assert_quantized_for(normed, feeds)


def test_normalizing_latents(each_chip):
    projected = torch.randn(2, 192 + 96, dtype=BF16)
    arguments = projected, (torch.rand(192) + 0.5, torch.rand(96) + 0.5), 1e-6, ints([0, 77]), rotary(16)
    feeds = weight_of(each_chip, "fp8_power_of_two", 1, 16, 192)
    latent, entries = each_chip.normalize_latents(*arguments, feeds)
    wanted_latent, wanted_entries = Ops.normalize_latents(*arguments)
    assert_rows_close(latent.values, wanted_latent.values)
    assert_rows_close(entries, wanted_entries)
    assert_quantized_for(latent, feeds)


@pytest.mark.parametrize(
    ("ratio", "span", "fp8", "dim"),
    [(4, 8, True, 96), (128, 128, False, 32), (2, 2, False, 32), (2, 1, True, 32), slow_on_cpu(128, 128, True, 512)],
)
def test_pooling_from_the_step_and_from_the_ring(ops, ratio, span, fp8, dim):
    places, _ = step_of((0, 9), (126, 3), (255, 1))
    places.slots[7] = -1  # it would close an entry
    width = 2 * dim * span // ratio if span > 1 else dim
    rows = torch.randn(len(places.rows), width + 32)[:, 32:]
    ring = torch.randn(3, span + 6, width + 32)[..., 32:] if span > 1 else None
    pooling = t.Pooling(ratio, span, torch.randn(ratio, width // 2) if ratio > 2 else None, torch.rand(dim) + 0.5, 1e-6)
    _, cache = random_index(1, 1, dim, (3 * PAGES, max(PAGE // ratio, 1)), ops.fp8_dtype if fp8 else BF16, DEVICE)
    wanted_cache = IndexCache(*(part.clone() for part in cache if part is not None))
    unrotated, wanted_unrotated = torch.empty(2, len(rows), dim, dtype=BF16)
    table = rotary(16)

    ops.pool_entries(rows, ring, places, pooling, table, cache, PAGE, unrotated)
    Ops.pool_entries(rows, ring, places, pooling, table, wanted_cache, PAGE, wanted_unrotated)
    assert wanted_unrotated.any(1).sum() >= 2
    assert_rows_close(unrotated, wanted_unrotated)
    every_slot = torch.arange(cache.data.shape[:2].numel())
    assert_rows_close(read_index_keys(cache, every_slot), read_index_keys(wanted_cache, every_slot), 1e-2)


def test_a_ring_keeps_the_last_tokens_of_a_longer_chunk(ops):
    places, _ = step_of((3, 11), (40, 2))
    places.slots[12] = -1
    rows = torch.randn(14, 48, dtype=BF16), torch.randn(14, 200)[:, :160]
    rings = [torch.randn(2, 4, 48, dtype=BF16), torch.randn(2, 9, 160)]
    wanted = [ring.clone() for ring in rings]
    for token in range(12):
        for own, ring in zip(rows, wanted, strict=True):
            ring[places.state_slots[places.rows[token]], places.positions[token] % ring.shape[1]] = own[token]
    for implementation in (ops, Ops):
        copies = [ring.clone() for ring in rings]
        implementation.keep_rows(places, list(zip(rows, copies, strict=True)))
        assert all(map(torch.equal, copies, wanted))


def check_attention(ops, runs, kind, fp8=False, dtype=BF16, heads=3, dim=96, window=20, block=0):
    places, table = step_of(*runs)
    if block:
        places = TokenPlaces(*(x[:-1] for x in places[:3]), places.state_slots)
    tokens = len(places.rows)
    query = torch.randn(tokens, 16 + heads * dim, dtype=dtype)[:, 16:].unflatten(1, (heads, dim))
    entries = None
    if kind:
        ratio = 4 if kind == "listed" else 32
        _, cache = random_index(
            1, 1, dim, (table.numel(), max(PAGE // ratio, 1)), ops.fp8_dtype if fp8 else dtype, DEVICE
        )
        lists = None
        if kind == "listed":
            lists = torch.randint(table.numel() * 4, (tokens, 40), dtype=torch.int32)
            lists[torch.arange(40) >= (places.positions[:, None] + 1) // ratio] = 2**30  # never read
        entries = t.Entries(cache, ratio, PAGE, table, lists)
    settings = t.WindowSettings(window, 2 * torch.randn(heads), 2 * dim**-0.5, None if block else 1e-6, block)
    states = torch.randn(tokens, dim, dtype=dtype), torch.randn(len(runs), window + 4, dim, dtype=dtype)
    pooled = torch.randn(tokens, 56)[:, :40], torch.randn(len(runs), 6, 40)
    angles = rotary(16)
    results = []
    for implementation in (ops, Ops):
        pairs = [(rows, ring.clone()) for rows, ring in (states, pooled)]
        kept = [] if block else pairs[: 1 + bool(kind)]
        out = implementation.window_attention(query, *pairs[0], places, entries, settings, angles, kept)
        results.append((out[places.rows >= 0], [ring for _, ring in pairs]))
    (out, rings), (wanted, wanted_rings) = results
    assert_rows_close(out, wanted)
    assert all(map(torch.equal, rings, wanted_rings)) and torch.equal(rings[0], states[1]) == bool(block)


@pytest.mark.parametrize(("kind", "fp8"), [("listed", True), ("all", False)])
def test_attention_of_one_token_in_splits(each_chip, kind, fp8):
    check_attention(each_chip, [(600, 1)], kind, fp8)


@pytest.mark.parametrize(
    ("kind", "fp8", "dtype"), [("listed", False, torch.float32), ("all", True, BF16), (None, False, BF16)]
)
def test_attention_of_chunks_that_begin_in_the_ring(ops, kind, fp8, dtype):
    check_attention(ops, [(0, 5), (29, 7 if kind else 22)], kind, fp8, dtype)


@pytest.mark.parametrize("deterministic", [False, True])
def test_attention_to_whole_tiles_of_the_step_and_then_to_the_ring(deterministic):
    rule = Rule("sparse", Tiles(block_n=32, num_stages=1))
    check_attention(kernel_ops(deterministic=deterministic, rules=[rule]), [(9, 35)], "all", dim=32, window=40)


@pytest.mark.parametrize("heads", [on_gpu(16), on_gpu(128)])
def test_attention_of_prompts_at_the_published_sizes(each_chip, heads):
    check_attention(each_chip, [(0, 300), (77, 400)], "listed", True, heads=heads, dim=512, window=128)


def test_attention_of_a_block_of_drafts(ops):
    check_attention(ops, [(3, 3), (70, 3)], None, block=3)


@pytest.mark.parametrize("heads", [slow_on_cpu(16), slow_on_cpu(128)])
@pytest.mark.parametrize("kind", ["listed", "all"])
def test_attention_at_the_published_sizes(each_chip, heads, kind):
    check_attention(each_chip, [(126, 3), (600, 1)], kind, True, heads=heads, dim=512, window=128)


def test_index_queries(each_chip):
    _, cache = random_index(1, 1, 64, (1, 4), each_chip.fp8_dtype, DEVICE)
    query = torch.randn(2, 12 * 64 + 32, dtype=BF16)[:, :-32].unflatten(1, (12, 64))
    arguments = query, torch.randn(2, 28)[:, 16:], 0.3, ints([5, 300]), rotary(16), cache
    got, wanted = each_chip.index_queries(*arguments), Ops.index_queries(*arguments)
    assert_rows_close(got.weights, wanted.weights)
    assert_rows_close(got.values.float().flatten(1), wanted.values.float().flatten(1), 1e-2)


def test_an_entry_past_4000_tokens_is_retrieved():
    """vllm-project/vllm#52109: on gfx942 it was not. From a token's projections to its list, in that chip's FP8."""
    ops = kernel_ops("gfx942")
    ratio, page, needle, last = 4, 256, 1100, 4500
    pages = torch.randperm(18).int()
    angles = torch.arange(last + 1)[:, None] * torch.logspace(0, -3, 8)
    table = Rotary(torch.cat([angles.cos(), angles.sin()], 1), True)
    _, keys = random_index(1, 1, 64, (len(pages), page // ratio), ops.fp8_dtype, DEVICE)
    closing = ints([(needle + 1) * ratio - 1])
    slot = pages[closing // page] * page + closing % page
    key = torch.randn(1, 64)
    pooling = t.Pooling(ratio, 1, None, torch.ones(64), 1e-6)
    ops.pool_entries(key, None, TokenPlaces(closing, slot, ints([0]), ints([0])), pooling, table, keys, page)

    query = key.to(BF16).repeat(1, 16).view(1, 16, 64)
    queries = ops.index_queries(query, torch.ones(1, 16), 1.0, ints([last]), table, keys)
    plan = ops.plan_entries(PagedPlan(pages[None], ints([[0, 0, 1, last, last + 1, 0, 0, 0]]), 1), ratio, None)
    chosen = ints([[-1] * 16])
    scores = ops.score_index(queries, keys, plan, 16)
    ops.select_top(scores, plan._replace(blocks=plan.by_token[t.SEEN_ENTRIES]), page // ratio, chosen)
    assert scores[0, : last // ratio].argmax() == needle and slot // ratio in chosen


@pytest.mark.parametrize(("ratio", "candidates"), [(4, None), (2, (4, 3))])
def test_plans_in_terms_of_entries(ops, ratio, candidates):
    blocks = torch.zeros(4, t.BLOCK_FIELDS, dtype=torch.int32)
    blocks[:3, : t.START] = ints([[2, 0, 3, 0, 3], [0, 3, 2, 66, 68], [1, 5, 3, 30, 32]])  # the last passes its limit
    plan = PagedPlan(ints([[0]]), blocks, 3)
    got, wanted = ops.plan_entries(plan, ratio, candidates), Ops.plan_entries(plan, ratio, candidates)
    assert torch.equal(got.blocks, wanted.blocks) and torch.equal(got.by_token, wanted.by_token)
    assert wanted.by_token[t.SEEN_ENTRIES, :9, t.END].tolist() == [n // ratio for n in (1, 2, 3, 67, 68, 0, 31, 32, 32)]


def test_block_maxima(ops):
    scores = torch.randn(3, 8 * 700)
    blocks = torch.zeros(3, t.BLOCK_FIELDS, dtype=torch.int32)
    blocks[:, t.END] = ints([5600, 17, 0])
    got = ops.block_maxima(scores, blocks, 8)
    for row, count in enumerate((700, 3)):
        assert got[row, :count].tolist() == [*scores[row].view(-1, 8).amax(1)[: count - 1].tolist(), torch.inf]


@pytest.mark.parametrize(("form", "tokens"), [("fp8_power_of_two", 1), ("dense", 2), slow_on_cpu("fp8", 70)])
def test_a_matrix_for_each_group(each_chip, form, tokens):
    weight = weight_of(each_chip, form, 3, 64, 512)
    feeds = weight_of(each_chip, "fp8", 1, 16, 192)
    x = torch.randn(tokens, 3, 512, dtype=BF16)
    out = each_chip.grouped_matmul(x, weight, feeds)
    assert_rows_close(out.values, Ops.grouped_matmul(x, weight).values)
    if out.quantized:
        assert_quantized_for(out, feeds)


@pytest.mark.parametrize(("form", "rows"), [("fp8_power_of_two", 132), ("fp8_channel", 6)])
def test_a_gemv_for_each_group(form, rows):
    ops = kernel_ops(rules=[Rule("matmul", Tiles(block_n=16, block_k=256, num_warps=1, variant="gemv"))])
    weight = weight_of(ops, form, 2, rows, 416)
    x = torch.randn(2, 2, 416, dtype=BF16) * torch.logspace(-1, 1, 416, dtype=BF16)
    assert_rows_close(ops.grouped_matmul(x, weight).values, Ops.grouped_matmul(x, weight).values)


def test_groups_of_several_token_tiles(ops):
    weight = weight_of(ops, "fp8", 2, 32, 128)
    x = torch.randn(35, 2, 128, dtype=BF16)
    ops.runtime.tuning.fall_back()
    assert_rows_close(ops.grouped_matmul(x, weight).values, Ops.grouped_matmul(x, weight).values)


@pytest.mark.parametrize(("form", "tokens"), [("dense", 1), ("dense", 40), ("fp8", 3)])
def test_a_clamped_mlp(ops, form, tokens):
    weight = weight_of(ops, form, 1, 64, 256)
    x = Activations(torch.randn(tokens, 256, dtype=BF16))
    assert_rows_close(ops.matmul(x, weight, True, False, 0.5), Ops.matmul(x, weight, True, False, 0.5))


@pytest.mark.parametrize("hashed", [False, True])
def test_routing_by_the_root_of_softplus(ops, hashed):
    router = weight_of(ops, "dense", 1, 24, 64)
    x = torch.randn(4, 64, dtype=BF16) * torch.tensor([1, 12, 30, 1], dtype=BF16)[:, None]
    choice = t.HashedChoice(torch.rand(9, 24).topk(6).indices.int(), ints([8, 0, 3, -1])) if hashed else None
    arguments = x, router, None if hashed else torch.randn(24), Routing(6, "sqrtsoftplus", True, 2.5), ints([3]), choice
    (ids, weights), (wanted_ids, wanted_weights) = ops.route(*arguments), Ops.route(*arguments)
    assert torch.equal(ids, wanted_ids)
    assert torch.allclose(weights, wanted_weights, rtol=1e-3, atol=1e-12)


def test_hashing_ngrams(ops):
    places, _ = step_of((0, 4), (2, 1), (77, 2))
    primes = torch.tensor([16000057, 16000079, 16000081, 16000097, 16000121, 16000129])
    multipliers = torch.randint(2**63 // 99092, (4,)) | 1
    hashing = t.NgramHashing(torch.randint(99092, (50,)).int(), multipliers, primes, primes.cumsum(0) - primes, 2)
    arguments = torch.randint(50, (8,)).int(), torch.randint(99092, (3, 6, 1)).float(), places, hashing
    assert all(map(torch.equal, ops.hash_ngrams(*arguments), Ops.hash_ngrams(*arguments)))


@pytest.mark.parametrize("quantized", [True, False])
def test_reading_rows_of_a_table(ops, quantized):
    table = t.RowTable(torch.randn(4, 96, dtype=BF16), None, 1000)
    if quantized:
        codes = (torch.arange(384) % 256).to(torch.uint8).view(4, 96)
        table = t.RowTable(codes, torch.randint(120, 130, (4, 3), dtype=torch.uint8), 1000)
    rows = ints([[0, 1003, 1000], [0, 1001, 1002]])[:, 1:]
    got, wanted = ops.read_rows(rows, table, BF16), Ops.read_rows(rows, table, BF16)
    assert torch.equal(got.isnan(), wanted.isnan()) and torch.equal(got.nan_to_num(), wanted.nan_to_num())


def test_adding_a_memory(ops):
    streams = Streams(torch.randn(2, 4 * 160, dtype=BF16), torch.rand(2, 24))
    arguments = (
        torch.randn(2, 160, dtype=BF16),
        streams,
        torch.randn(2, 5 * 160, dtype=BF16),
        torch.randn(4, 160),
        1e-20,
    )
    assert_rows_close(ops.add_memory(*arguments), Ops.add_memory(*arguments))
