"""The models with KDA: against transformers where it has them, and K3 and K3.1 against a plain model. In float32."""

import pytest
import torch

from engine.test_host_memory import SMALL_DEVICE, evict_and_return
from engine.test_split_families import assert_pulled, hand_over, sides
from mlaserve.server.checks.operations import COMPARISONS
from parallel.workloads import mixed_work
from support import glm_next, kimi
from support.checkpoints import errors_against, oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.ranks import ThreadEngine, interpreted_ops
from support.stock import assert_matches

GLM = "glm5_next"
MODELS = [*kimi.MODELS, GLM]
SLOW = pytest.mark.slow
TWO_TOKENS = {"logit_bias": {5: 30.0, 8: 30.0}}  # so that a random drafter is right about half the time


def folder(name):
    return glm_next.folder() if name == GLM else kimi.tiny(name).folder


def oracle(name):
    return glm_next.oracle() if name == GLM else kimi.oracle(name)


def test_the_plain_model_without_k3s_additions_is_transformers_model():
    (prompt,) = random_prompts([100])
    plain = oracle_logprobs(kimi.tiny("kimi_linear").plain, prompt)
    assert (plain - oracle_logprobs(oracle("kimi_linear"), prompt)).abs().max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_through_chunks_prefix_hits_and_preemption(name, poisoned):
    """One-token rows and prompts shorter than a tile gave NaN in vllm-project/vllm#50649 and ROCm/ATOM#1750."""
    model = oracle(name)
    engine = LocalEngine(folder(name), max_num_batched_tokens=150, max_model_len=384, num_gpu_blocks_override=24)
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


QUICK_LAYOUTS = {"tp4": "kimi_k3", "dp2-ep": "kimi_k31", "dp2-tp2": "kimi_linear", "dp2-tp2-a2a": "kimi_k3"}


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        pytest.param(layout, name, marks=[SLOW] * (QUICK_LAYOUTS.get(layout) != name))
        for layout in ("tp4", "tp2-ep", "dp2-ep", "dp2-tp2", "dp2-tp2-a2a")
        for name in MODELS
    ],
)
def test_layouts(layout, name, poisoned):
    engine = ThreadEngine(folder(name), layout, max_num_batched_tokens=48)
    assert_matches(oracle(name), mixed_work(engine))


def test_the_next_turn_recomputes_at_most_a_page(poisoned):
    engine = LocalEngine(folder("kimi_k3"), self_check=False, block_size=32)
    (first,) = engine.generate(random_prompts([40]), max_tokens=30)
    (second,) = engine.generate([first.prompt + first.tokens + [7, 8, 9]], max_tokens=2)
    assert second.cached_tokens == 64
    assert_matches(oracle("kimi_k3"), [first, second])


def test_padding_and_an_idle_replica_write_no_state_slot(poisoned):
    """A lone request leaves one replica only padding to run, and the other some beside its prompt."""
    engine = ThreadEngine(folder("kimi_linear"), "dp2", enable_prefix_caching=False)
    pools = [[each.tensor.fill_(3.0) for each in runner.pools.allocations("state_slots")] for runner in engine.runners]
    assert_matches(oracle("kimi_linear"), engine.generate(random_prompts([5]), max_tokens=4))
    for replica, tensors in enumerate(pools):
        taken = {admit.state_slot for plan in engine.plans for admit in plan.replicas[replica].admits}
        assert len(taken) == (1, 0)[replica]
        for tensor in tensors:
            assert set((tensor != 3.0).flatten(1).any(1).nonzero()[:, 0].tolist()) == taken


@pytest.mark.parametrize(("layout", "drafts"), [("tp2", 3), pytest.param("dp2-a2a", 7, marks=SLOW)])
def test_partly_accepted_drafts_leave_the_state_of_plain_decoding(layout, drafts, poisoned):
    """A late prompt puts its chunks beside drafted rows, as in vllm-project/vllm#52792.

    The next turn resumes from a snapshot that drafts ran past.
    """
    engine = ThreadEngine(folder(GLM), layout, num_speculative_tokens=drafts, max_num_batched_tokens=48)
    prompts = random_prompts([21, 22, 23, 40])
    early = [engine.submit(prompt, max_tokens=16, **TWO_TOKENS) for prompt in prompts[:3]]
    while not engine.replies[early[0]].tokens:
        engine.advance()
    replies = engine.wait([*early, engine.submit(prompts[3], max_tokens=16, **TWO_TOKENS)])
    assert any(plan.graph and own.decode and own.chunks for plan in engine.plans for own in plan.replicas)
    accepted = engine.stats[0].accepted_by_position
    assert accepted[1] > 0 and accepted[-1] < accepted[0]
    plain = LocalEngine(folder(GLM), self_check=False).generate(prompts, max_tokens=16, **TWO_TOKENS)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    replies += engine.generate([prompts[0] + replies[0].tokens + [9]], max_tokens=2)
    assert replies[-1].cached_tokens == 32
    assert_matches(oracle(GLM), replies)


def test_no_draft_passes_the_end_of_the_context(poisoned):
    engine = ThreadEngine(folder(GLM), num_speculative_tokens=3, max_model_len=32, num_gpu_blocks_override=2)
    for room in (2, 5):
        replies = engine.generate(random_prompts([32 - room], seed=room), max_tokens=room, **TWO_TOKENS)
        assert len(replies[0].tokens) == room
        assert_matches(oracle(GLM), replies)


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=SLOW)])
def test_scores_of_blocks_that_come_in_many_rounds(deterministic, monkeypatch, poisoned):
    monkeypatch.setattr("mlaserve.models.specs.SCORE_BYTES", 2**13)
    monkeypatch.setattr("mlaserve.kernels.ops.Ops.prompt_block_tokens", lambda self, group: 7)
    engine = LocalEngine(folder(GLM), self_check=False, deterministic=deterministic)
    assert_matches(oracle(GLM), engine.generate(random_prompts([70, 50], seed=5), max_tokens=1, prompt_logprobs=0))


@pytest.mark.parametrize("name", ["kimi_k31", GLM, pytest.param("kimi_linear", marks=SLOW)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=SLOW)])
def test_deterministic_ignores_chunks_neighbours_and_drafts(name, dtype):
    flags = {"deterministic": True, "dtype": dtype, "enable_prefix_caching": False, "self_check": False}
    prompts = random_prompts([3, 30])
    (alone,) = LocalEngine(folder(name), **flags).generate(prompts[1:], max_tokens=3)
    engine = LocalEngine(folder(name), max_num_batched_tokens=17, num_speculative_tokens=int(name == GLM), **flags)
    assert alone.logprobs == engine.generate(prompts, max_tokens=3)[1].logprobs


@pytest.mark.parametrize("name", [GLM, pytest.param("kimi_k31", marks=SLOW)])
def test_an_fp8_cache_stays_close(name):
    """All keys are chosen here, so that no rounding can tip a choice."""
    engine = LocalEngine(folder(name), kv_cache_dtype="fp8", max_num_batched_tokens=8)
    errors = errors_against(oracle(name), engine.generate(random_prompts([22]), max_tokens=2, prompt_logprobs=0))
    assert 1e-4 < errors.median() < 0.05


@pytest.mark.parametrize(
    ("name", "drafts"), [(GLM, 2), *(pytest.param(name, 0, marks=SLOW) for name in ("kimi_linear", "kimi_k31"))]
)
def test_another_layouts_server_continues_from_the_state(name, drafts):
    """Through host memory, where the ranks' heads of each state are joined and cut anew."""
    prefill, decode = sides(folder(name), ("tp2", "tp4" if drafts == 0 else "tp1"), num_speculative_tokens=drafts)
    replies = hand_over(prefill, decode, random_prompts([50, 33]), max_tokens=3)
    assert_pulled(replies)
    assert_matches(oracle(name), replies)


def test_an_evicted_prefix_returns_from_host_memory_with_its_index_keys_and_its_snapshot(poisoned):
    """sgl-project/sglang#39692."""
    engine = ThreadEngine(folder("kimi_k31"), **SMALL_DEVICE)
    assert_matches(oracle("kimi_k31"), evict_and_return(engine, engine.runners, random_prompts([50]), max_tokens=2))


@SLOW
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu does more")
@pytest.mark.parametrize(("name", "drafts"), [("kimi_k31", 0), (GLM, 2)])
def test_on_the_triton_kernels(name, drafts):
    """In float32, with the GEMMs left to the reference."""
    ops = interpreted_ops(*set(COMPARISONS) - {"matmul", "experts", "sample"})
    engine = LocalEngine(folder(name), ops, num_speculative_tokens=drafts, self_check=False, max_num_batched_tokens=19)
    assert_matches(oracle(name), engine.generate(random_prompts([30]), max_tokens=4, prompt_logprobs=0, **TWO_TOKENS))
