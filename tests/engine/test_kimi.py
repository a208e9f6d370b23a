"""The models with KDA: against transformers where it has them, and K3 and K3.1 against a plain model. In float32."""

import pytest

from parallel.workloads import mixed_work
from support.checkpoints import oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.kimi import MODELS, oracle, tiny
from support.ranks import ThreadEngine
from support.stock import assert_matches


def test_the_plain_model_without_k3s_additions_is_transformers_model():
    (prompt,) = random_prompts([100])
    plain = oracle_logprobs(tiny("kimi_linear").plain, prompt)
    assert (plain - oracle_logprobs(oracle("kimi_linear"), prompt)).abs().max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_through_chunks_prefix_hits_and_preemption(name, poisoned):
    """One-token rows and prompts shorter than a tile gave NaN in vllm-project/vllm#50649 and ROCm/ATOM#1750."""
    model = oracle(name)
    engine = LocalEngine(tiny(name).folder, max_num_batched_tokens=150, max_model_len=384, num_gpu_blocks_override=24)
    prompts = random_prompts([1, 2, 5, 65, 200])
    assert_matches(model, engine.generate(prompts, max_tokens=3, prompt_logprobs=2))
    assert any(chunk.start for plan in engine.plans for chunk in plan.replicas[0].chunks)

    # sgl-project/sglang#39692: a restored prefix lacked its index keys. Other requests have had its slot meanwhile.
    engine.generate(random_prompts([20] * 3, seed=3), max_tokens=2)
    replies = engine.generate([prompts[-1] + tail for tail in random_prompts([1, 20], seed=1)], max_tokens=2)
    assert [reply.cached_tokens for reply in replies] == [192] * 2
    assert_matches(model, replies)

    replies = engine.generate(random_prompts([60] * 6, seed=2), max_tokens=10)
    assert engine.stats[0].preemptions > 0
    assert_matches(model, replies)


@pytest.mark.parametrize(
    ("layout", "name"),
    [("tp4", "kimi_k3"), ("dp2-ep", "kimi_k31"), ("dp2-tp2-a2a", "kimi_k3"), ("dp2-tp2", "kimi_linear")],
)
def test_layouts(layout, name, poisoned):
    engine = ThreadEngine(tiny(name).folder, layout, max_num_batched_tokens=48)
    assert_matches(oracle(name), mixed_work(engine))
