"""Sparse attention in the engine. Parity with transformers is in test_parity.py, and layouts are in tests/parallel."""

import pytest
import torch
import transformers

from mlaserve.kernels.ops import Ops
from mlaserve.models.errors import ConfigError
from support.checkpoints import errors_against, oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches, drafting, stock

TOP_K = 24
LONGEST_MASKED = 8 * TOP_K


def calls_of(engine, name, run):
    """The arguments of every call of one operation during `run()`."""
    seen = []

    def note(called, operation, *arguments):
        result = operation(*arguments)
        if called == name:
            seen.append([x.clone() if isinstance(x, torch.Tensor) else x for x in arguments])
        return result

    with engine.runner.model.hooks.intercepting(note):
        run()
    return seen


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_across_index_topk_and_across_the_end_of_masking(name, poisoned):
    """ml-explore/mlx-lm#1453: nonsense from exactly `index_topk` on."""
    folder, model = stock(name)
    engine = LocalEngine(folder, self_check=False, enable_prefix_caching=False)
    (text,) = random_prompts([LONGEST_MASKED + 1], seed=3)
    for length in (TOP_K - 2, TOP_K, TOP_K + 1, LONGEST_MASKED, LONGEST_MASKED + 1):

        def run(length=length):
            assert_matches(model, engine.generate([text[:length]], max_tokens=4, prompt_logprobs=0))

        assert bool(calls_of(engine, "prefill_attention", run)) == (length <= LONGEST_MASKED)


@pytest.mark.parametrize(("name", "adjacent"), [("deepseek_v32", True), ("glm_moe_dsa", False)])
def test_the_other_pairing_in_the_indexer_would_show_only_past_index_topk(name, adjacent):
    folder, model = stock(name)
    engine = LocalEngine(folder, self_check=False, hf_overrides={"indexer_rope_interleave": adjacent})
    errors = errors_against(model, engine.generate(random_prompts([60]), max_tokens=1, prompt_logprobs=0))
    assert errors[:TOP_K].max() < 1e-3 and errors[TOP_K:].mean() > 1e-2


def test_masked_chunks_whose_contexts_are_cut_in_the_middle_of_a_word(monkeypatch, poisoned):
    monkeypatch.setattr("mlaserve.server.runner.inputs.CONTEXT_KEYS", 40)
    folder, model = stock("glm_moe_dsa")
    engine = LocalEngine(folder, self_check=False)
    first, second = random_prompts([190, 180], seed=4)
    engine.generate([first[:49], second[:33]], max_tokens=1)
    assert_matches(model, replies := engine.generate([first, second], max_tokens=2))
    assert [reply.cached_tokens for reply in replies] == [48, 32]


def test_scores_that_come_in_many_rounds(monkeypatch, poisoned):
    """vllm-project/vllm#40018: garbage once a prefill's scores were split."""
    monkeypatch.setattr("mlaserve.models.specs.SCORE_BYTES", 3 * 8 * 512 * 4)
    monkeypatch.setattr(Ops, "prompt_block_tokens", lambda self, group: 8)
    folder, model = stock("deepseek_v32")
    engine = LocalEngine(folder, self_check=False)

    def run():
        assert_matches(model, engine.generate(random_prompts([150, 210], seed=5), max_tokens=1, prompt_logprobs=0))

    assert len(calls_of(engine, "score_index", run)) >= 2 * 12


def test_glms_head_widths_under_mxfp4_attention():
    """vllm-project/vllm#51915: the absorbed FP4 product was wrong for a width of 192."""
    sizes = {"qk_nope_head_dim": 192, "v_head_dim": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    folder, model = stock("glm_moe_dsa", "mxfp4-attention", **sizes)
    assert_matches(model, LocalEngine(folder).generate(random_prompts([30]), prompt_logprobs=0))


def test_only_layers_with_an_indexer_score_and_keep_index_keys():
    engine = LocalEngine(stock("glm_moe_dsa")[0], self_check=False)
    assert [cache.index_keys is not None for cache in engine.runner.caches] == [True, False, True]
    assert len(calls_of(engine, "score_index", lambda: engine.generate([[5] * 30], max_tokens=1))) == 2


@pytest.mark.parametrize("shared", [False, True])
def test_later_drafts_reuse_the_list_of_the_last_kept_token_only_if_the_config_says_so(shared, poisoned):
    folder, reference = drafting("glm_moe_dsa", gain=0.18)
    overrides = {"index_share_for_mtp_iteration": shared}
    engine = LocalEngine(folder, self_check=False, num_speculative_tokens=3, hf_overrides=overrides)
    prompts = random_prompts([40])
    lists = []

    def watch(layer, point, tensor):
        if (layer, point) == (2, "selection"):
            lists.append(tensor.clone())

    with engine.runner.model.hooks.watching(watch):
        (reply,) = engine.generate(prompts, max_tokens=20)
    assert_matches(reference.model, [reply])
    assert 0 < engine.stats[0].accepted_tokens < engine.stats[0].draft_tokens
    first, second, third = lists[:3]  # of the prompt's step, whose last token is the one kept
    assert [torch.equal(later[0], first[39]) for later in (second, third)] == [shared, shared]
    reused = [(lists[at] == lists[at + 1]).all(1).any() for at in range(3, 15, 3)]
    assert all(reused) == shared


@pytest.mark.parametrize("name", ["glm_moe_dsa", "hy_v4"])
def test_deterministic_replies_ignore_chunks_and_neighbours(name):
    folder, _ = stock(name)
    flags = {"deterministic": True, "enable_prefix_caching": False, "self_check": False}
    prompts = random_prompts([4, 31, 9])
    (alone,) = LocalEngine(folder, **flags).generate(prompts[1:2], max_tokens=3)
    crowded = LocalEngine(folder, max_num_batched_tokens=13, **flags).generate(prompts, max_tokens=3)[1]
    assert alone.logprobs == crowded.logprobs


def test_hy4s_test_checkpoint_is_what_transformers_reads():
    folder, model = stock("hy_v4")
    read = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    assert torch.allclose(oracle_logprobs(read, [5, 6, 7]), oracle_logprobs(model, [5, 6, 7]), atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"index_topk": 8192}, "index_topk may be at most 4096"),
        ({"indexer_types": ["shared", "full", "full"]}, "first layer is to share an indexer"),
        ({"indexer_types": ["full"]}, "indexer_types needs 'full' or 'shared'"),
        ({"indexer_types": ["full"] * 3}, "layers.1.self_attn.indexer.* is missing"),
        ({"layer_types": ["sliding_attention"] * 3}, "must all be sparse"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(overrides, message):
    with pytest.raises(ConfigError, match=message):
        ThreadEngine(stock("glm_moe_dsa")[0], hf_overrides=overrides)
