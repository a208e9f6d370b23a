"""The whole engine on the Triton kernels, under graphs."""

import pytest
import torch
from msgspec.structs import replace

from support.engines import LocalEngine, random_prompts
from support.guides import assert_guided_and_free_replies_are_the_models, start_chain_guide
from support.stock import assert_matches, stock

pytestmark = pytest.mark.gpu
FLAGS = {"device": "cuda", "max_num_batched_tokens": 256, "max_num_seqs": 24, "num_gpu_blocks_override": 200}


def engine_for(name, recipe=None, draft=False, **flags):
    folder, model = stock(name, recipe, draft)
    engine = LocalEngine(folder, **FLAGS | flags)
    limits = engine.runner.limits
    engine.scheduler.limits = replace(limits, token_buckets=limits.token_buckets[:2])  # longer steps stay eager
    assert not engine.runner.model.ops.runtime.tuning.generic
    return engine, model


def outcome(replies):
    return [(reply.tokens, reply.values.tolist()) for reply in replies]


FAMILIES = ["deepseek_v2_lite", "deepseek_v3", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa", "hy_v4", "hy_v3"]


@pytest.mark.parametrize("name", [*FAMILIES, "granitemoe"])
def test_float32_matches_transformers_through_chunks_prefix_hits_and_preemption(name):
    engine, model = engine_for(name, num_gpu_blocks_override=32)
    prompts = random_prompts([1, 2, 15, 16, 17, 100, 330])
    assert_matches(model, engine.generate(prompts, prompt_logprobs=2))
    tails = random_prompts([1, 20, 140], seed=3)  # under some seeds two index scores tie within float32's rounding
    replies = engine.generate([prompts[-1][:300] + tail for tail in tails])
    assert [reply.cached_tokens for reply in replies] == [288] * 3
    assert_matches(model, replies)
    assert_matches(model, engine.generate(random_prompts([40] * 8, seed=2), max_tokens=50))
    assert engine.stats[0].preemptions
    assert {plan.graph and plan.graph.mixed for plan in engine.plans} == {None, False, True}


def test_graphs_agree_with_eager_steps():
    prompts = random_prompts(range(3, 40, 2))
    engines = [engine_for("deepseek_v3", enforce_eager=eager)[0] for eager in (False, True)]
    graphed, eager = (
        engine.wait([engine.submit(prompt, max_tokens=len(prompt)) for prompt in prompts]) for engine in engines
    )
    assert [engine.stats[0].graph_steps > 0 for engine in engines] == [True, False]
    for one, other in zip(graphed, eager, strict=True):
        assert one.tokens == other.tokens
        torch.testing.assert_close(one.values, other.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["deepseek_v3", "glm_moe_dsa"])
def test_drafts_inside_graphs_change_no_token(name):
    engine, model = engine_for(name, draft=True, num_speculative_tokens=3)
    plain, _ = engine_for(name, draft=True)
    prompts = random_prompts([1, 30, 300])
    replies = engine.generate(prompts, max_tokens=40)
    assert_matches(model, replies)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain.generate(prompts, max_tokens=40)]
    assert engine.stats[0].draft_tokens and engine.stats[0].graph_steps


@pytest.mark.parametrize("drafts", [0, 2])
def test_steps_that_await_masks_run_in_halves_and_match_transformers(drafts, monkeypatch):
    engine, model = engine_for("deepseek_v3", draft=True, num_speculative_tokens=drafts, start_guide=start_chain_guide)
    launch_forward = engine.runner.launch_forward
    overlapped = []

    def behind_a_stall(plan):
        """The forward pass is launched while the device is still busy with what came before."""
        torch.cuda._sleep(100_000_000)
        stall = torch.cuda.Event()
        stall.record()
        unsampled = launch_forward(plan)
        if plan.graph:
            overlapped.append(not stall.query() and engine.scheduler.in_flight == 2)
        return unsampled

    assert_guided_and_free_replies_are_the_models(engine, model)
    assert {plan.graph and plan.graph.mixed for plan in engine.plans if plan.awaits_masks} == {None, False, True}
    monkeypatch.setattr(engine.runner, "launch_forward", behind_a_stall)
    assert_guided_and_free_replies_are_the_models(engine, model)
    assert sum(overlapped) > len(overlapped) / 2  # pinning a new buffer may wait


@pytest.fixture(scope="module", params=["deepseek_v3", "glm_moe_dsa"])
def half(request):
    """In bfloat16, so on the chip's own tiles. Without a prefix cache, a repeated batch runs the same steps."""
    return engine_for(request.param, dtype="bfloat16", enable_prefix_caching=False)[0]


def repeatable(engine):
    replies = engine.generate(random_prompts([5, 60, 200, 33, 9]), max_tokens=20, temperature=1.0, seed=1)
    engine.drain()
    return outcome(replies)


def test_graphs_outlive_other_shapes_and_a_poisoned_allocator(half):
    """ROCm/aiter#5193."""
    before = repeatable(half)
    for prompt in random_prompts(range(1, 201)):
        half.generate([prompt], max_tokens=1)
    half.drain()
    torch.cuda.empty_cache()
    poison = [torch.full((2**exponent,), torch.nan, device="cuda") for exponent in range(7, 24) for _ in range(16)]
    assert repeatable(half) == before
    assert all(tensor.isnan().all() for tensor in poison)


def test_nothing_compiles_after_the_warm_up(half, monkeypatch):
    """vllm-project/vllm#49349."""
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for rows in (1, 3, 16, 17):
        half.generate(random_prompts(range(rows, 25 * rows + 1, 25), seed=rows), max_tokens=3)
        half.generate(random_prompts([rows] * rows), max_tokens=3, temperature=0.8, top_k=5, prompt_logprobs=1)
    assert not compiled


def test_a_stalled_stream_reads_each_steps_own_inputs(half, monkeypatch):
    """vllm-project/vllm#25279."""
    before, launch = repeatable(half), half.runner.launch

    def stalled(plan):
        torch.cuda._sleep(50_000_000)
        return launch(plan)

    monkeypatch.setattr(half.runner, "launch", stalled)
    assert repeatable(half) == before
