"""Paged and ragged attention, and the GEMMs around absorbed MLA."""

import pytest
import torch
import torch.nn.functional as F

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu import prefill
from mlaserve.kernels.gpu.context_splits import count_splits, merge_context
from mlaserve.kernels.gpu.miscompiles import MiscompiledError
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.samples import decode_blocks, random_cache
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Rule, Tiles, Tuning, default_rules
from mlaserve.kernels.types import KeyMask, KVCache, Rotary
from mlaserve.server.runner.dummy import EXPANDED_CHUNKS
from support.compare import BF16, assert_rows_close, ints, on_gpu, slow_on_cpu
from support.interpreter import DEVICE, GPU, kernel_ops

LATENT, ROPE = (512, 64) if GPU else (64, 16)


def poison_unused(cache, table, lengths):
    page = cache.data.shape[1]
    unused = torch.ones(cache.data.shape[:2], dtype=torch.bool)
    for row, length in enumerate(lengths):
        keys = torch.arange(length)
        unused[table[row, keys // page], keys % page] = False
    if cache.scales is None:
        cache.data[unused] = torch.nan
    else:
        cache.data.view(torch.uint8)[unused] = 0x80 if cache.data.dtype == torch.float8_e4m3fnuz else 0x7F
        cache.scales[unused] = torch.nan


def attend(ops, query, cache, table, blocks, tokens):
    out, lse = query.new_empty(*query.shape[:2], cache.value_dim), torch.empty(query.shape[:2])
    ops.paged_attention(query, cache, ops.plan_paged(table, blocks, tokens, query.shape[1], cache), 0.07, out, lse)
    return out, lse


def check_paged(ops, heads, lengths, tokens=1, page=64, kv_heads=None, dims=(LATENT, ROPE), dtype=BF16, fp8=False):
    pages = 2 * sum(-(-length // page) for length in lengths)
    stored = ops.fp8_dtype if fp8 else dtype
    cache = random_cache((pages, page, kv_heads or 1), *dims, kv_heads is None, dtype, stored, DEVICE)
    table, blocks = decode_blocks(lengths, tokens, page, pages, DEVICE)
    poison_unused(cache, table, lengths)
    query = torch.randn(len(lengths) * tokens, heads, dims[1] if kv_heads else sum(dims), dtype=dtype)
    real = torch.tensor(lengths).repeat_interleave(tokens) > 0
    query[~real] = torch.nan
    out, lse = attend(ops, query, cache, table, blocks, tokens)
    expected, expected_lse = attend(Ops, query.float(), cache, table, blocks, tokens)
    assert_rows_close(out[real], expected[real])
    torch.testing.assert_close(lse[real], expected_lse[real], atol=1e-3, rtol=0)
    assert out[~real].isnan().all()


def test_the_reference_is_scaled_dot_product_attention():
    cache = random_cache((3, 16, 2), 32, 32, False, torch.float32, torch.float32, DEVICE)
    table, blocks = decode_blocks([40], 40, 16, 3, DEVICE)
    query, (value, key) = torch.randn(40, 6, 32), cache.data[table[0]].flatten(0, 1)[:40].transpose(0, 1).chunk(2, -1)
    expected = F.scaled_dot_product_attention(
        query.transpose(0, 1), key, value, is_causal=True, scale=0.07, enable_gqa=True
    )
    assert_rows_close(attend(Ops, query, cache, table, blocks, 40)[0], expected.transpose(0, 1))


@pytest.mark.parametrize("heads", [1, 4, 5, 8, 12, 16, 20, 32, 64, 100, 128])
def test_any_head_count(ops, heads):
    """ROCm/aiter#1468."""
    check_paged(ops, heads, [70, 0, 9])


@pytest.mark.parametrize("heads", [16, slow_on_cpu(32), slow_on_cpu(128)])
@pytest.mark.parametrize("fp8", [False, True])
def test_real_widths_on_each_chips_tiles(each_chip, heads, fp8):
    check_paged(each_chip, heads, [131], dims=(512, 64), fp8=fp8)


@pytest.mark.parametrize("variant", ["keys_left", "split_keys"])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_other_ways_to_share_a_tile_among_warps(variant, fp8):
    ops = kernel_ops(rules=[Rule("paged", Tiles(block_m=16, block_n=64, num_stages=1, variant=variant))])
    check_paged(ops, 5, [131, 64, 3], tokens=3, dims=(128, 16), fp8=fp8)


def test_split_keys_places_several_tiles_of_rows_in_splits():
    tiles = Tiles(block_m=16, block_n=32, num_stages=1, split_programs=3, variant="split_keys")
    check_paged(kernel_ops(processors=8, rules=[Rule("paged", tiles)]), 12, [200, 0, 9], tokens=3, dims=(64, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_under_deterministic_a_row_has_the_same_bits_with_and_without_drafts(fp8):
    """The drafts reach into a further tile of keys."""
    ops = kernel_ops(deterministic=True)
    cache = random_cache((3, 64, 1), 512, 64, True, BF16, ops.fp8_dtype if fp8 else BF16, DEVICE)
    table, blocks = decode_blocks([130], 4, 64, 3, DEVICE)
    query = torch.randn(4, 128, 576, dtype=BF16)
    together, _ = attend(ops, query, cache, table, blocks, 4)
    for token in range(4):
        alone = decode_blocks([127 + token], 1, 64, 3, DEVICE)[1]
        assert attend(ops, query[token : token + 1], cache, table, alone, 1)[0][0].equal(together[token])


@pytest.mark.parametrize("heads", [on_gpu(16), on_gpu(128)])
def test_an_fp8_cache_of_small_entries_keeps_its_precision(ops, heads):
    """DeepSeek's latent norms have gains of about 0.01, and such scales are below float16's normal numbers."""
    cache = random_cache((4, 64, 1), 512, 64, True, BF16, ops.fp8_dtype, DEVICE)
    cache.scales.mul_(2e-6 / cache.scales.mean())
    table, blocks = decode_blocks([200], 1, 64, 4, DEVICE)
    query = 300 * torch.randn(1, heads, 576, dtype=BF16)
    expected, _ = attend(Ops, query.float(), cache, table, blocks, 1)
    assert_rows_close(attend(ops, query, cache, table, blocks, 1)[0], expected)


def test_empty_and_wholly_masked_splits_carry_no_weight():
    """ROCm/aiter#3641."""
    ops = kernel_ops(processors=8)
    check_paged(ops, 4, [1, 3, 4096])
    check_paged(ops, 4, [260], tokens=8)


@pytest.mark.parametrize("page", [16, 32, 256])
def test_a_poisoned_page_tail_is_never_read(ops, page):
    """flashinfer-ai/flashinfer#941."""
    check_paged(ops, 4, [13, 600], page=page)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(ops, dtype):
    check_paged(ops, 3, [100, 5], tokens=3, dims=(80, 24), dtype=dtype)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(16, 8, 64), (8, 1, 128), (6, 2, 48)])
@pytest.mark.parametrize("fp8", [False, True])
def test_grouped_queries(ops, heads, kv_heads, dim, fp8):
    check_paged(ops, heads, [150, 0, 20], tokens=2, kv_heads=kv_heads, dims=(dim, dim), fp8=fp8)


def test_grouped_prompt_blocks_on_each_chips_tiles(each_chip):
    check_paged(each_chip, 8, [90, 8], tokens=each_chip.prompt_block_tokens(8), kv_heads=1, dims=(128, 128))


@pytest.mark.parametrize(("heads", "tokens"), [on_gpu(16, 1), on_gpu(16, 4), on_gpu(128, 1)])
def test_long_and_many_rows(ops, heads, tokens):
    check_paged(ops, heads, [100_000], tokens)
    check_paged(ops, heads, torch.randint(tokens, 3000, (300,)).tolist(), tokens)


def test_a_block_without_keys_gives_zero_and_minus_infinity(ops):
    cache = random_cache((1, 64, 1), LATENT, ROPE, True, BF16, BF16, DEVICE)
    blocks = ints([[0, 0, 1, 0, 0, 0, 0, 0]])
    for implementation in (ops, Ops):
        out, lse = attend(implementation, torch.randn(1, 4, LATENT + ROPE, dtype=BF16), cache, ints([[0]]), blocks, 1)
        assert not out.any() and lse.isneginf().all()


@pytest.mark.gpu
def test_slots_past_32_bit_offsets(ops):
    """vllm-project/vllm#47671."""
    slot, rotary = 3_800_000, Rotary(torch.rand(4, 64), True)
    cache = KVCache(torch.empty(slot // 64 + 1, 64, 1, 576, dtype=BF16), None, 512, True, BF16)
    projected = torch.randn(1, 576, dtype=BF16)
    ops.store_latent(projected, None, torch.ones(512), 1e-6, ints([0]), rotary, ints([slot]), cache)
    assert cache.data[-1, 0].equal(projected)
    blocks = ints([[0, 0, 1, 0, 1, 0, 0, 0]])
    out, _ = attend(ops, torch.randn(1, 16, 576, dtype=BF16), cache, ints([[slot // 64]]), blocks, 1)
    assert_rows_close(out[0], projected[:, :512].expand(16, -1))


def test_splits_cover_every_key_once():
    ops, cache = kernel_ops(processors=12), random_cache((1, 64, 1), LATENT, ROPE, True, BF16, BF16, DEVICE)
    for lengths in ([1], [163_840], [5000, 0, 64, 65, 900], [300] * 30):
        table, blocks = decode_blocks(lengths, 1, 64, 2600, DEVICE)
        reached = [0] * len(lengths)
        for item in ops.plan_paged(table, blocks, 1, 16, cache).splits[0].tolist():
            if item[t.TOKENS]:
                assert item[t.START] == reached[item[t.ROW]] < item[t.END]
                reached[item[t.ROW]] = item[t.END]
        assert reached == lengths


def check_prefill(ops, heads, dims, sizes, contexts, chunk, dtype=BF16, share=None, scale=0.1):
    """Each sequence against its own tokens, then against its context, `chunk` keys at a time.

    With `share`, a query selects about that share of the keys, and always the first.
    """
    words = -(-max(map(sum, zip(sizes, contexts, strict=True))) // 32)
    chosen = torch.rand(sum(sizes), 32 * words) < (share or 1)
    chosen[:, 0] = True
    bits = (chosen.view(-1, words, 32).long() << torch.arange(32)).sum(2).int()
    (nope, rope, width), query = dims, torch.randn(sum(sizes), heads, dims[0] + dims[1], dtype=dtype)
    entries = [torch.randn(c + s, heads, nope + width, dtype=dtype) for c, s in zip(contexts, sizes, strict=True)]
    shared = [torch.randn(len(part), 16 + rope, dtype=dtype) for part in entries]
    out, lse = query.new_empty(len(query), heads, width), torch.empty(query.shape[:2])
    firsts = [sum(sizes[:index]) for index in range(len(sizes))]
    own = [slice(context, None) for context in contexts]
    passes = [[slice(start, min(start + chunk, c)) for c in contexts] for start in range(0, max(contexts), chunk)]
    for spans in (own, *passes):
        keys, shared_keys = (
            [part[span] for part, span in zip(parts, spans, strict=True)] for parts in (entries, shared)
        )
        segments = ints([(firsts[i], sizes[i], sum(map(len, keys[:i])), len(keys[i])) for i in range(len(sizes))])
        key, value = torch.cat(keys).tensor_split([nope], 2)
        mask = KeyMask(bits, ints([span.start for span in spans])) if share else None
        shared_key = torch.cat(shared_keys)[:, 16:]
        ops.prefill_attention(query, key, shared_key, value, segments, scale, out, lse, spans is not own, mask)
    for first, size, context, part, rotated in zip(firsts, sizes, contexts, entries, shared, strict=True):
        key = torch.cat([part[..., :nope], rotated[:, None, 16:].expand(-1, heads, -1)], -1).float()
        scores = scale * torch.einsum("qhd,khd->hqk", query[first : first + size].float(), key)
        scores.masked_fill_(~chosen[first : first + size, : len(key)].tril(context), -torch.inf)
        assert_rows_close(
            out[first : first + size], torch.einsum("hqk,khd->qhd", scores.softmax(-1), part[..., nope:].float())
        )
        torch.testing.assert_close(lse[first : first + size], scores.logsumexp(-1).T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_a_prefill_without_context_beside_one_with_it(ops, implementation):
    """ROCm/aiter#1455."""
    check_prefill(ops if implementation == "kernel" else Ops, 3, (32, 16, 48), [20, 5], [0, 300], chunk=128)


@pytest.mark.parametrize("variant", ["staggered", "held_queries"])
@pytest.mark.parametrize(("dims", "share"), [((48, 16, 32), None), ((32, 16, 48), 0.3), ((48, 32, 16), None)])
def test_the_other_orders_of_a_prefills_work(variant, dims, share):
    """The queries' tail is two parts, the shared part alone, and two parts that need padding."""
    ops = kernel_ops(rules=[Rule("prefill", Tiles(block_m=32, block_n=16, num_stages=1, variant=variant))])
    check_prefill(ops, 1, dims, [70, 3], [37, 0], chunk=32, share=share)


@pytest.mark.parametrize("variant", ["", "staggered", "held_queries"])
@pytest.mark.parametrize("share", [None, 0.02])
def test_a_long_context_is_split_for_a_short_chunk(variant, share, monkeypatch):
    """The second prompt's keys run out before the last split, and the third has none."""
    merged = []
    monkeypatch.setattr(prefill, "merge_context", lambda *given: merged.append(merge_context(*given)))
    tiles = Tiles(block_m=16, block_n=16, num_stages=1, split_programs=2, variant=variant)
    ops = kernel_ops(rules=[Rule("prefill", tiles)])
    check_prefill(ops, 1, (32, 16, 48), [9, 3, 2], [301, 20, 0], chunk=250, share=share)
    assert len(merged) == 2


@pytest.mark.parametrize("dims", [(128, 64, 128), slow_on_cpu((192, 64, 256))])
def test_a_split_context_on_each_chips_tiles(each_chip, dims):
    check_prefill(each_chip, 1, dims, [5], [330], chunk=330, share=0.5)


@pytest.mark.parametrize(
    ("programs", "keys", "splits"),
    [(64, 16384, 2), (32, 16384, 4), (140, 16384, 6), (264, 16384, 1), (1024, 16384, 1), (32, 64, 1), (1, 16384, 16)],
)
def test_splits_fill_whole_waves(programs, keys, splits):
    runtime = Runtime(TARGETS["sm90"], Tuning("sm90"))
    assert count_splits(runtime, Tiles(block_n=64, split_programs=1), programs, keys) == splits
    assert count_splits(runtime, Tiles(block_n=64), programs, keys) == 1


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("heads", [8, 12, 16, 20, 24, 32, 48, 64, 96, 128])
def test_the_self_checks_chunks_are_split_wherever_a_served_one_is(arch, heads):
    runtime = Runtime(TARGETS[arch], Tuning(arch))

    def any_split(tiles, sizes):
        return any(count_splits(runtime, tiles, heads * -(-size // tiles.block_m), 16384) > 1 for size in sizes)

    for tiles in (rule.use for rule in default_rules(arch) if rule.kernel == "prefill"):
        assert any_split(tiles, EXPANDED_CHUNKS) == any_split(tiles, range(129, 8193, 64))


def test_a_rule_that_holds_queries_for_unaligned_keys_is_named():
    ops = kernel_ops(rules=[Rule("prefill", Tiles(variant="held_queries"))])
    with pytest.raises(MiscompiledError, match=r"runs of 8 columns.* rule 1 of"):
        check_prefill(ops, 1, (20, 16, 16), [5], [0], chunk=32)


@pytest.mark.parametrize("dims", [(128, 64, 128), slow_on_cpu((192, 64, 256))])
def test_a_neighbours_nans_reach_no_other_prompt(ops, dims):
    nope, rope, width = dims
    query, key, shared, value = (torch.randn(40, 1, size, dtype=BF16) for size in (nope + rope, nope, rope, width))
    for operand in (query, key, shared, value):
        operand[9:] = torch.nan
    out, lse = query.new_empty(40, 1, width), torch.empty(40, 1)
    segments = ints([(0, 9, 0, 9), (9, 31, 9, 31)])
    ops.prefill_attention(query, key, shared[:, 0], value, segments, 0.1, out, lse, False)
    own = (x[:9, 0].float() for x in (query, torch.cat([key, shared], 2), value))
    assert_rows_close(out[:9, 0], F.scaled_dot_product_attention(*own, is_causal=True, scale=0.1))


def test_ragged_prefill_on_each_chips_tiles(each_chip):
    check_prefill(each_chip, 1, (128, 64, 128), [1, 200, 31], [70, 0, 3], chunk=128)


@pytest.mark.parametrize("dims", [(128, 64, 128), (192, 64, 256)])
def test_masked_prefill_on_each_chips_tiles(each_chip, dims):
    """Passes begin in the middle of a word, and many queries select none of a pass's keys."""
    for ops in (Ops, each_chip):
        check_prefill(ops, 1, dims, [2, 75], [70, 37], chunk=45, share=0.1)


@pytest.mark.parametrize("share", [None, 0.2, 0.002])
@pytest.mark.parametrize(("heads", "dims"), [on_gpu(16, (128, 64, 128)), on_gpu(20, (192, 64, 256))])
def test_long_prefills(ops, heads, dims, share):
    check_prefill(ops, heads, dims, [3000, 1, 777, *[9] * 150], [5000, 100, 0, *[0] * 150], chunk=4001, share=share)


@pytest.mark.parametrize("share", [None, 0.002])
@pytest.mark.parametrize(("heads", "dims"), [on_gpu(16, (128, 64, 128)), on_gpu(20, (192, 64, 256))])
def test_short_chunks_after_long_contexts(ops, heads, dims, share):
    check_prefill(ops, heads, dims, [140], [9000], chunk=8000, share=share)
    check_prefill(ops, heads, dims, [600, 3, 130], [12_000, 70, 0], chunk=12_000, share=share)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("heads", "dims"), [on_gpu(16, (128, 64, 128)), on_gpu(20, (192, 64, 256))])
def test_prefills_whose_later_tiles_score_far_higher(ops, heads, dims, dtype):
    """Scores spread by about 8, so a running max is passed both within its slack and beyond."""
    check_prefill(ops, heads, dims, [1500], [2000], chunk=2000, dtype=dtype, scale=0.5)


@pytest.mark.parametrize(("tokens", "adjacent"), [(1, True), (70, False)])
def test_absorption_and_expansion(each_chip, tokens, adjacent):
    heads, nope, latent = (16, 128, 512) if GPU else (2, 48, 160)
    key_up, value_up = (torch.randn(heads, 2 * nope, latent, dtype=BF16) / 10).chunk(2, 1)
    query = torch.randn(tokens, heads * (nope + 64) + 16, dtype=BF16)[:, :-16].unflatten(1, (heads, -1))
    positions, rotary = torch.randint(50, (tokens,), dtype=torch.int32), Rotary(torch.randn(50, 64), adjacent)
    absorbed = each_chip.absorb_query(query, key_up, positions, rotary)
    assert_rows_close(absorbed, Ops.absorb_query(query.float(), key_up.float(), positions, rotary))
    mixed, out = absorbed[..., :latent].contiguous(), query.new_empty(tokens, heads, nope)
    each_chip.expand_values(mixed, value_up, out)
    assert_rows_close(out, torch.einsum("thl,hvl->thv", mixed.float(), value_up.float()))
