"""Every architecture against transformers in float32."""

import pytest

from support.checkpoints import MODELS, oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.stock import assert_matches, stock


@pytest.mark.parametrize("name", MODELS)
def test_through_chunks_prefix_hits_and_preemption(name, poisoned):
    folder, model = stock(name)
    engine = LocalEngine(folder, max_num_batched_tokens=150, num_gpu_blocks_override=32)
    prompts = random_prompts([1, 2, 15, 16, 17, 100, 330])
    assert_matches(model, engine.generate(prompts, prompt_logprobs=2))
    assert any(chunk.start for plan in engine.plans for chunk in plan.replicas[0].chunks)

    tails = random_prompts([1, 20, 140], seed=1)  # short ones are absorbed, the long one is expanded
    replies = engine.generate([prompts[-1][:300] + tail for tail in tails])
    assert [reply.cached_tokens for reply in replies] == [288] * 3
    assert_matches(model, replies)

    replies = engine.generate(random_prompts([40] * 8, seed=2), max_tokens=50, prompt_logprobs=0)
    assert engine.stats[0].preemptions > 0
    assert_matches(model, replies)
    for reply in replies:
        best = oracle_logprobs(model, reply.prompt + reply.tokens[:-1])[39:].argmax(-1)
        assert reply.tokens == best.tolist()


def test_yarn_scales_the_softmax_by_the_query_width_and_leaves_the_rotation_alone():
    shape = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "kv_lora_rank": 512, "num_attention_heads": 2}
    folder, model = stock("deepseek_v2_lite", **shape, num_hidden_layers=1)  # factor 40, both mscales 0.707
    engine = LocalEngine(folder, self_check=False)
    config = engine.runner.model.config
    assert (
        config.layers[0].mixer.softmax_scale == pytest.approx(192**-0.5 * 1.59, rel=1e-3)
        and config.layers[0].mixer.rope.magnitude == 1
    )
    assert_matches(model, engine.generate(random_prompts([64]), prompt_logprobs=0))


def test_a_long_context_is_expanded_in_several_passes(monkeypatch):
    monkeypatch.setattr("mlaserve.server.runner.inputs.CONTEXT_KEYS", 128)
    folder, model = stock("deepseek_v2_lite")
    engine = LocalEngine(folder, max_model_len=1024, max_num_batched_tokens=700)
    long, other, fresh = random_prompts([600, 400, 150])
    engine.generate([long[:305], other[:200]], max_tokens=1)
    assert_matches(model, replies := engine.generate([fresh, long, other]))
    assert [reply.cached_tokens for reply in replies] == [0, 304, 192]


def test_top_logprobs_and_ranks():
    folder, model = stock("hy_v3")
    (reply,) = LocalEngine(folder).generate(random_prompts([20]), logprobs=5, prompt_logprobs=3, temperature=1.5)
    tokens = reply.prompt + reply.tokens
    entries = reply.prompt_logprobs + reply.logprobs
    for entry, token, row in zip(entries, tokens[1:], oracle_logprobs(model, tokens[:-1]), strict=True):
        best = row.topk(len(entry.top_ids))
        assert entry.top_ids == best.indices.tolist()
        assert entry.top_values == pytest.approx(best.values.tolist(), abs=1e-4)
        assert entry.rank == 1 + (row > row[token]).sum()
    assert [len(entry.top_ids) for entry in entries] == [3] * 19 + [5] * 8
