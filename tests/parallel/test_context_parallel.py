"""Decode context parallelism, against transformers and against one rank. The caches start as NaN."""

import functools
import json
import random

import pytest
import torch
from checks import context_mutants, faults
from checks.mutation import clean_replies, judge
from checks.rigs import start_ranks, verified
from compile_deployments import DEPLOYMENTS
from count_collectives import count

from engine.test_draft_checkpoints import assert_drafts_follow
from engine.test_split_families import Side, hand_over
from mlaserve.kernels import types as t
from mlaserve.models.batch import Batch, Context, Expanded
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import parse_config, read_config
from mlaserve.models.layout import Layout
from mlaserve.models.mesh import RankGroup
from mlaserve.models.turns import own_blocks, with_own_tokens
from mlaserve.server.checks import report
from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.config import make_config
from mlaserve.server.engine.preflight import read_model
from mlaserve.server.memory.capacity import planner_for
from mlaserve.server.runner import inputs
from support import kimi, v4
from support.compare import ints
from support.engines import LocalEngine, ProcessEngine, poison, random_prompts
from support.plain_drafters import pair
from support.ranks import ThreadEngine, interpreted_ops, layout_flags
from support.stock import assert_matches, stock

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def workload(engine):
    """Requests shorter than the group, chunks of each kind, a prefix hit, and a sampled reply."""
    prompts = random_prompts([1, 2, 17, 40, 150])
    ragged = [engine.submit(prompt, max_tokens=3 + len(prompt) % 5, prompt_logprobs=0) for prompt in prompts]
    replies = engine.wait(ragged)
    tails = [[5, 6], *random_prompts([140], seed=1)]  # absorbed, and expanded over the gathered prefix
    replies += [reply for tail in tails for reply in engine.generate([prompts[-1] + tail], max_tokens=4)]
    return replies + engine.generate([[3]], temperature=1.0, seed=7)


@functools.cache
def alone(folder):
    return workload(LocalEngine(folder, self_check=False))


def assert_agrees(engine, folder, model, page):
    replies = workload(engine)
    assert_matches(model, replies)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in alone(folder)]
    assert [reply.cached_tokens for reply in replies[5:7]] == [149 // page * page] * 2


@pytest.mark.parametrize(
    ("layout", "name", "recipe", "drafts"),
    [
        ("tp3-dcp3", "deepseek_v3", None, 3),
        ("dp2-tp2-dcp2", "deepseek_v2_lite", None, 0),
        slow("dp2-tp4-dcp2", "deepseek_v2_lite", None, 0),
        slow("tp6-dcp6", "deepseek_v3", "fp8", 2),
        slow("tp6-dcp2", "deepseek_v2", None, 0),
        slow("tp5-dcp5-ep", "glm4_moe_lite", None, 2),
        slow("dp2-tp2-dcp2-a2a", "deepseek_v3", "mxfp4", 1),
        slow("dp3-tp2-dcp2", "moonlight", "int4", 0),
    ],
)
def test_layouts_with_padded_steps(layout, name, recipe, drafts, poisoned):
    folder, model = stock(name, recipe, draft=drafts > 0)
    engine = ThreadEngine(folder, layout, max_num_batched_tokens=144, num_speculative_tokens=drafts)
    assert_agrees(engine, folder, model, engine.config.page_size)
    assert {bool(plan.graph and plan.graph.mixed) for plan in engine.plans if plan.graph} == {False, True}
    if drafts:  # a wrong drafter would change no reply
        plain = ThreadEngine(folder, "tp1", max_num_batched_tokens=144, num_speculative_tokens=drafts)
        workload(plain)
        accepted = [sum(group.accepted_tokens for group in each.stats) for each in (engine, plain)]
        assert accepted[0] == accepted[1] > 0


@pytest.mark.parametrize(
    ("layout", "name", "flags"),
    [
        ("tp2-dcp2", "kimi_k3", {}),
        slow("tp4-dcp4", "kimi_k3", {}),
        slow("dp2-tp2-dcp2-a2a", "kimi_linear", {}),
        slow("tp4-dcp2", "kimi_k3", {"kv_offloading_size": 0.01}),
    ],
)
def test_state_slots_beside_shared_pages(layout, name, flags, poisoned):
    """A prefix hit resumes from a snapshot at the end of a larger page."""
    engine = ThreadEngine(kimi.tiny(name).folder, layout, max_num_batched_tokens=144, **flags)
    replies = workload(engine)
    assert_matches(kimi.oracle(name), replies)
    assert [reply.cached_tokens for reply in replies[5:7]] == [128] * 2


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        slow("dspark@kimi_k3", "tp4-dcp4"),
        slow("dspark-causal", "tp2-dcp2"),
        slow("mla", "tp2-dcp2"),
        slow("llama", "tp2-dcp2"),
    ],
)
def test_a_draft_checkpoints_logits_are_the_plain_drafters(kind, layout, poisoned):
    """DSpark's first draft after one token sees later ones, on ranks that hold nothing before it."""
    both = pair(kind)
    engine = ThreadEngine(both.folder, layout, max_num_batched_tokens=32, **both.flags(5))
    for prompt in random_prompts([1, 61]):
        assert_drafts_follow(engine, both.drafter, prompt)


@pytest.mark.parametrize("layout", [slow("tp2-dcp2"), slow("dp2-tp2-dcp2"), slow("tp6-dcp3")])
def test_in_real_processes_the_same_memory_holds_more_tokens(layout):
    folder, model = stock("deepseek_v3")
    flags = layout_flags(layout) | {"kv_cache_memory_bytes": 2**20}
    ranks = flags["decode_context_parallel_size"]
    plain = LocalEngine(folder, self_check=False, kv_cache_memory_bytes=2**20).runner.limits.pages * 16
    with ProcessEngine(folder, **flags) as engine:
        assert engine.ready.kv_tokens == ranks * plain
        assert_agrees(engine, folder, model, 16 * ranks)


def test_many_short_hits_are_expanded_over_contexts_that_end_amid_a_round(monkeypatch):
    """A pass holds several requests' keys, and a request's keys span passes."""
    monkeypatch.setattr(inputs, "CONTEXT_KEYS", 37)
    folder, model = stock("deepseek_v3")
    engine = ThreadEngine(folder, "tp3-dcp3")
    (prefix,) = random_prompts([49])
    engine.generate([prefix], max_tokens=1)
    gathered = []
    with engine.runners[0].model.hooks.intercepting(lambda name, run, *rest: gathered.append(name) or run(*rest)):
        replies = engine.generate([prefix + tail for tail in random_prompts([90, 91, 92], seed=1)], max_tokens=1)
    assert "read_cache" in gathered and "pack_partials" not in gathered
    assert [reply.cached_tokens for reply in replies] == [48] * 3
    assert_matches(model, replies)


def test_preempted_requests_resume():
    folder, model = stock("deepseek_v3")
    engine = ThreadEngine(folder, "tp2-dcp2", num_gpu_blocks_override=4, max_model_len=128)
    assert_matches(model, engine.generate(random_prompts([28, 30, 25]), max_tokens=12))
    assert engine.stats[0].preemptions


def test_the_sentinel_sees_damage_on_a_rank_that_does_not_report():
    folder, model = stock("deepseek_v3")
    engine = ThreadEngine(folder, "tp2-dcp2")
    prompts = random_prompts([40, 5])
    engine.generate(prompts[:1], max_tokens=1)
    poison(engine.runners[1], "pages", slice(None))
    damaged, sound = engine.generate(prompts, max_tokens=2)
    assert damaged.error and not damaged.tokens
    assert_matches(model, [sound, *engine.generate(prompts[:1], max_tokens=2)])  # the prefix has left the cache


def test_an_fp8_cache_is_the_same_as_on_one_rank():
    folder, _ = stock("deepseek_v3", num_hidden_layers=1)  # deeper, a last bit could tip a rounding
    flags = {"kv_cache_dtype": "fp8", "block_size": 32}
    one = workload(ThreadEngine(folder, "tp1", **flags))
    for ours, plain in zip(workload(ThreadEngine(folder, "tp2-dcp2", **flags | {"block_size": 16})), one, strict=True):
        assert ours.tokens == plain.tokens and (ours.values - plain.values).abs().mean() < 1e-4


def test_deterministic_replies_ignore_their_neighbours_and_the_prefix_cache():
    folder, model = stock("deepseek_v3", num_hidden_layers=1)
    engine = ThreadEngine(folder, "tp3-dcp3", deterministic=True)
    prompts = random_prompts([4, 50, 1])
    (first,) = engine.generate(prompts[1:2], max_tokens=3)
    crowded = engine.generate(prompts, max_tokens=3)
    assert first.logprobs == crowded[1].logprobs and crowded[1].cached_tokens == 48
    assert_matches(model, crowded)


@pytest.mark.parametrize(("layout", "cache"), [("tp2-dcp2", "auto"), slow("tp6-dcp3", "fp8")])
def test_an_evicted_prefix_returns_from_host_memory(layout, cache):
    folder, _ = stock("deepseek_v3")
    flags = {"kv_offloading_size": 0.01, "num_gpu_blocks_override": 4, "max_model_len": 128, "kv_cache_dtype": cache}
    engine = ThreadEngine(folder, layout, **flags)
    prompts = random_prompts([100])
    engine.generate(prompts, max_tokens=1)
    (on_device,) = engine.generate(prompts, max_tokens=3)
    engine.generate(random_prompts([100] * 2, seed=9), max_tokens=1)
    for runner in engine.runners:
        poison(runner, "pages", slice(None))
    (from_host,) = engine.generate(prompts, max_tokens=3)
    assert from_host.logprobs == on_device.logprobs and engine.stats[0].external_hits == 96


@pytest.mark.parametrize("sides", [(("tp1", 32), ("tp2-dcp2", 16)), slow((("tp6-dcp2", 16), ("dp2", 32)))])
def test_state_goes_to_another_layout_with_pages_of_the_same_size(sides):
    folder, model = stock("deepseek_v3")
    roles = "kv_producer", "kv_consumer"
    servers = [Side(folder, layout, role, block_size=size) for (layout, size), role in zip(sides, roles, strict=True)]
    replies = hand_over(*servers, random_prompts([70, 33]), max_tokens=3)
    assert [(reply.error, reply.cached_tokens) for reply in replies] == [(None, 64), (None, 32)]
    assert_matches(model, replies)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"max_model_len": 2},
        {"max_model_len": 7},
        {"max_num_batched_tokens": 2},
        {"max_model_len": 400, "kv_cache_dtype": "fp8", "dtype": "bfloat16", "num_speculative_tokens": 3},
    ],
)
def test_the_self_check_of_graphs_and_of_every_variant_raises_no_false_alarm(flags, monkeypatch, poisoned):
    """As on a GPU. Under tiny limits, some ranks never hold a token."""
    faults.use_eager_graphs(monkeypatch)
    folder, _ = stock("deepseek_v3", draft=True)
    runners = start_ranks(folder, **layout_flags("tp3-dcp3"), **{"max_num_batched_tokens": 300} | flags)
    assert runners[-1].limits.buckets
    assert [finding for finding in check_kernels(runners[-1], every_variant=True) if not finding.deviation.ok] == []


@pytest.mark.slow
def test_verify_passes_on_kimi_k3():
    assert not report.faults(verified(kimi.tiny("kimi_k3").folder, start_ranks, **layout_flags("tp4-dcp4")))


@pytest.mark.parametrize("flags", [{"num_speculative_tokens": 2}, slow({"kv_cache_dtype": "fp8", "dtype": "bfloat16"})])
def test_verify_passes(flags):
    ranks = verified(stock("deepseek_v3", draft=True)[0], start_ranks, **layout_flags("tp3-dcp3"), **flags)
    assert not report.faults(ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "at_every_start"),
    [
        (context_mutants.a_rank_masks_by_its_own_positions, True),
        (context_mutants.a_rank_also_keeps_the_others_tokens, True),
        (context_mutants.a_prompt_sees_only_the_first_ranks_context, False),  # a start expands no context
    ],
)
def test_a_planted_fault_is_caught(plant, at_every_start, monkeypatch):
    clean_replies(context_mutants.DEPLOYMENT)
    plant(monkeypatch)
    verdict = judge(context_mutants.DEPLOYMENT)
    assert verdict.moved > 0.03 and verdict.verify and (verdict.self_check or not at_every_start), verdict


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_on_the_triton_kernels(poisoned):
    folder, model = stock("deepseek_v3", draft=True, layers=1, first_k_dense_replace=0, num_attention_heads=3)
    engine = ThreadEngine(folder, "tp3-dcp3", lambda rank: interpreted_ops(), num_speculative_tokens=1)
    assert_matches(model, engine.generate(random_prompts([1, 5]), max_tokens=3))


@pytest.mark.parametrize("seed", range(8))
def test_each_key_that_a_token_sees_is_on_one_rank(seed):
    """Drafts need their global positions. A block may end before its tokens do, or let them all see its end."""
    draw = random.Random(seed)
    ranks, width = draw.choice([2, 3, 8]), draw.choice([1, 4])
    spans = [(draw.randint(0, width), draw.randint(0, 12), draw.randint(1, 14)) for _ in range(20)]
    blocks = ints([[row, row * width, *span, 0, 0, 0] for row, span in enumerate(spans)])
    seen = [[] for _ in range(20 * width)]
    for rank in range(ranks):
        for _, token, tokens, position, end in own_blocks(blocks, width, RankGroup(ranks, rank))[:, : t.START].tolist():
            assert end > 0 or not tokens
            seen[token] += [key * ranks + rank for key in range(min(position + 1, end) if tokens else 0)]
    wanted = [min(position + i + 1, end) * (i < tokens) for tokens, position, end in spans for i in range(width)]
    assert [sorted(keys) for keys in seen] == [list(range(count)) for count in wanted]


@pytest.mark.parametrize("seed", range(8))
def test_a_gathered_context_is_in_its_order(seed):
    draw = random.Random(seed)
    ranks = draw.choice([2, 3, 8])
    runs = [range(start := draw.randint(0, 999), start + draw.randint(1, 20)) for _ in range(draw.randint(1, 6))]
    slots = ints([slot for run in runs for slot in run])
    expanded = Expanded(slice(0), None, None, [Context(slots, torch.empty(len(runs), 4), None)], None)
    batch = Batch(*[slots] * 6, paged=(), paged_tokens=0, expanded=expanded)
    contexts = [with_own_tokens(batch, RankGroup(ranks, rank)).expanded.contexts[0] for rank in range(ranks)]
    gathered = torch.cat([context.slots * ranks + rank for rank, context in enumerate(contexts)])
    assert all(torch.equal(gathered[context.order], slots) for context in contexts)


@pytest.mark.parametrize("name", ["deepseek_v32", "hy_v3", "v4", "kimi_k31"])
def test_other_kinds_of_attention_are_refused_by_name(name):
    own = {"v4": v4, "kimi_k31": kimi}.get(name)
    folder = own.tiny(name).folder if own else stock(name)[0]
    family = read_config(folder).model_type
    with pytest.raises(ConfigError, match=f"--decode-context-parallel-size 2 is not supported for {family}: "):
        read_model(make_config(model=str(folder), **layout_flags("tp2-dcp2")))


def test_it_must_divide_the_tensor_parallel_size():
    with pytest.raises(ConfigError, match="--decode-context-parallel-size 4 must divide --tensor-parallel-size 6"):
        make_config(model="", **layout_flags("tp6-dcp4"))


def test_plan_offers_eight_ranks_nearly_eight_times_the_tokens():
    planner = planner_for(make_config(model=""), parse_config(DEPLOYMENTS["r1-fp8"][0]), 140 * 2**30)
    tokens = {fit.layout: fit.kv_tokens for fit in planner.fitting(most_gpus=8)}
    assert 7.5 <= tokens[Layout(8, dcp=8)] / tokens[Layout(8)] <= 8


def test_a_decode_step_has_two_more_collectives_a_layer(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEPLOYMENTS["r1-fp8"][0] | {"num_hidden_layers": 4}))
    plain, shared = (count(tmp_path, flags, rows=2) for flags in ("-tp 8", "-tp 8 -dcp 8"))
    assert shared == plain | {"dcp all_gather": [2 * 16 * 576 * 2] * 4, "dcp all_to_all": [2 * 128 * 520 * 2] * 4}
