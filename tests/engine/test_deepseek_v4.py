"""DeepSeek-V4 against transformers, and V4.1 and the drafters against a plain model. All in float32."""

import pytest
import torch

from mlaserve.server.checks.operations import COMPARISONS
from parallel.workloads import mixed_work
from support.checkpoints import errors_against, oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.ranks import ThreadEngine, interpreted_ops
from support.stock import assert_matches
from support.v4 import WINDOW, oracle, tiny

TWO_TOKENS = {"logit_bias": {5: 30.0, 8: 30.0}}  # so that a random drafter is right about half the time


def tokens_of(replies):
    return [reply.tokens for reply in replies]


def test_the_plain_model_is_transformers_model():
    (prompt,) = random_prompts([270])
    assert (oracle_logprobs(tiny("v4").plain, prompt) - oracle_logprobs(oracle("v4"), prompt)).abs().max() < 1e-3


@pytest.mark.parametrize(("name", "longest"), [("v4", 400), ("v41", 150)])
def test_through_chunks_prefix_hits_and_preemption(name, longest, poisoned):
    model = oracle(name)
    engine = LocalEngine(tiny(name).folder, max_num_batched_tokens=150, num_gpu_blocks_override=32)
    prompts = random_prompts([1, 3, 4, WINDOW + 1, 127, longest])
    assert_matches(model, engine.generate(prompts, max_tokens=3, prompt_logprobs=2))
    assert any(chunk.start for plan in engine.plans for chunk in plan.replicas[0].chunks)

    # ROCm/ATOM#1417: a hit read the window of whichever request had its slot before.
    # vllm-project/vllm-ascend#10710: the shortest hit was 128 entries of ratio 128. Here it is a page of 16 tokens.
    engine.generate(random_prompts([30] * 3, seed=3), max_tokens=2)
    tails = random_prompts([1, 20], seed=1)
    replies = engine.generate([prompts[-1] + tail for tail in tails], max_tokens=2)
    assert all(longest - 16 <= reply.cached_tokens <= longest for reply in replies)
    assert_matches(model, replies)

    replies = engine.generate(random_prompts([60] * 8, seed=2), max_tokens=10)
    assert engine.stats[0].preemptions > 0
    assert_matches(model, replies)


@pytest.mark.parametrize("page", [64, 256])
def test_the_next_turn_recomputes_at_most_a_page_whatever_its_size(page, poisoned):
    """With 64 tokens a page, every other one holds an entry of ratio 128."""
    engine = LocalEngine(tiny("v4").folder, self_check=False, block_size=page)
    (first,) = engine.generate(random_prompts([250]), max_tokens=12)
    (second,) = engine.generate([first.prompt + first.tokens + random_prompts([130], seed=1)[0]], max_tokens=2)
    assert second.cached_tokens == 256
    assert_matches(oracle("v4"), [first, second])


@pytest.mark.parametrize("name", ["v4", "v41"])
def test_scores_that_come_in_many_rounds(name, monkeypatch, poisoned):
    monkeypatch.setattr("mlaserve.models.specs.SCORE_BYTES", 2**13)
    monkeypatch.setattr("mlaserve.kernels.ops.Ops.prompt_block_tokens", lambda self, group: 7)
    engine = LocalEngine(tiny(name).folder, self_check=False)
    assert_matches(oracle(name), engine.generate(random_prompts([70, 50], seed=5), max_tokens=1, prompt_logprobs=0))


def test_v41s_candidates_change_its_choice_in_these_tests():
    overrides = {"text_config": {"candidate_source_layer_id": -1}}
    engine = LocalEngine(tiny("v41").folder, self_check=False, hf_overrides=overrides)
    errors = errors_against(oracle("v41"), engine.generate(random_prompts([60]), max_tokens=1, prompt_logprobs=0))
    assert errors[:20].max() < 1e-3 and errors[20:].mean() > 1e-2  # five blocks of four


def test_a_copy_with_fp8_experts_and_no_expert_dtype():
    folder, plain = tiny("v4", expert_dtype=None, num_hidden_layers=1)
    assert_matches(plain, LocalEngine(folder).generate(random_prompts([20]), max_tokens=2, prompt_logprobs=0))


@pytest.mark.parametrize(
    ("layout", "name", "drafts"),
    [
        ("tp4", "v4", 0),
        ("dp2-ep", "v4", 2),
        ("dp2-tp2-a2a", "v4-dspark", 3),
        ("dp2-tp2", "v41", 2),  # six hash heads on four ranks
        pytest.param("dp2-tp4-a2a", "v41", 0, marks=pytest.mark.slow),  # more ranks than hash heads
    ],
)
def test_layouts(layout, name, drafts, poisoned):
    engine = ThreadEngine(tiny(name).folder, layout, max_num_batched_tokens=48, num_speculative_tokens=drafts)
    assert_matches(oracle(name), mixed_work(engine))


@pytest.mark.parametrize(("name", "layout", "drafts"), [("v4", "tp2", 3), ("v4-dspark", "tp1", 5), ("v41", "tp2", 3)])
def test_drafts_are_those_of_the_plain_drafter(name, layout, drafts, poisoned):
    folder, plain = tiny(name)
    engine = ThreadEngine(folder, layout, num_speculative_tokens=drafts, max_num_batched_tokens=32)
    engine.overlap = False  # so that the table is as the last output left it
    (text,) = random_prompts([40])
    for prompt in (text[:5], text, [*text[:33], 7]):  # inside the first window; in chunks; from a prefix hit
        request, table = engine.submit(prompt, max_tokens=12), engine.runners[0].table.requests
        while len(engine.replies[request].tokens) < 3:
            engine.advance()
            if tokens := engine.replies[request].tokens:
                (row,) = engine.scheduler.replicas[0].running
                assert table.pending[row].tolist() == [tokens[-1], *plain.drafts(prompt + tokens, drafts)]
        engine.scheduler.abort([request])
        while engine.flying:
            engine.advance()
    assert engine.replies[request].cached_tokens == 32


@pytest.mark.parametrize(("name", "drafts"), [("v4", 3), ("v4-dspark", 7), ("v41", 5)])
def test_partly_accepted_drafts_at_the_ends_of_blocks_change_nothing(name, drafts, poisoned):
    """vllm-project/vllm-ascend#9111: a compressor kept the rows of rejected drafts.

    The replies cross position 128 from four offsets, and the next turn resumes from a snapshot that drafts ran past.
    """
    folder = tiny(name).folder
    engine = ThreadEngine(folder, num_speculative_tokens=drafts, max_num_batched_tokens=256, self_check=True)
    prompts = random_prompts([119, 120, 121, 122])
    replies = engine.generate(prompts, max_tokens=16, **TWO_TOKENS)
    (stats,) = engine.stats
    assert stats.accepted_by_position[1] > 0 and stats.accepted_by_position[-1] < stats.accepted_by_position[0]
    plain = LocalEngine(folder, self_check=False).generate(prompts, max_tokens=16, **TWO_TOKENS)
    assert tokens_of(replies) == tokens_of(plain)
    replies += engine.generate([prompts[0] + replies[0].tokens + [9]], max_tokens=2)
    assert replies[-1].cached_tokens == 128
    assert_matches(oracle(name), replies)


@pytest.mark.parametrize("name", ["v4", "v4-dspark"])
def test_no_draft_passes_the_end_of_the_context(name, poisoned):
    engine = ThreadEngine(tiny(name).folder, num_speculative_tokens=3, max_model_len=32, num_gpu_blocks_override=2)
    for room in (2, 5):
        replies = engine.generate(random_prompts([32 - room], seed=room), max_tokens=room, **TWO_TOKENS)
        assert len(replies[0].tokens) == room
        assert_matches(oracle(name), replies)


@pytest.mark.parametrize("name", ["v4", "v41"])
def test_deterministic_bfloat16_ignores_chunks_neighbours_and_drafts(name):
    flags = {"deterministic": True, "dtype": "bfloat16", "enable_prefix_caching": False, "self_check": False}
    prompts = random_prompts([3, 46 if name == "v4" else 24])  # past index_topk, and past the candidates
    folder = tiny(name).folder
    (alone,) = LocalEngine(folder, **flags).generate(prompts[1:], max_tokens=3)
    engine = LocalEngine(folder, max_num_batched_tokens=17, num_speculative_tokens=1, **flags)
    assert alone.logprobs == engine.generate(prompts, max_tokens=3)[1].logprobs


@pytest.mark.parametrize("name", ["v4", pytest.param("v41", marks=pytest.mark.slow)])
def test_fp8_entries_stay_close(name):
    """All entries are chosen here, so that no rounding can tip a choice."""
    folder, plain = tiny(name, index_topk=64, **{"candidate_topk_blocks": 32} if name == "v41" else {})
    engine = LocalEngine(folder, kv_cache_dtype="fp8")
    assert {cache.dtype for _, _, cache in engine.runner.pools.allocations("pages")} == {
        torch.float8_e4m3fn,
        torch.float32,
    }
    errors = errors_against(plain, engine.generate(random_prompts([60]), max_tokens=2, prompt_logprobs=0))
    assert 1e-4 < errors.median() < 0.05


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu does more")
@pytest.mark.parametrize(
    ("name", "changes"), [("v4", {}), ("v41", {"num_hidden_layers": 5, "dspark_target_layer_ids": (3, 4)})]
)
def test_on_the_triton_kernels(name, changes):
    """In float32, where only the GEMMs quantize. So those are left to the reference."""
    folder, plain = tiny(name, **changes)
    names = set(COMPARISONS) - {"matmul", "grouped_matmul", "experts", "sample"}
    engine = LocalEngine(
        folder, interpreted_ops(*names), num_speculative_tokens=2, self_check=False, max_num_batched_tokens=33
    )
    assert_matches(plain, engine.generate(random_prompts([46]), max_tokens=4, prompt_logprobs=0, **TWO_TOKENS))
