"""Layouts against one rank and transformers, in float32. Formats and speculation ride along."""

import pytest
import torch

from mlaserve.models.errors import ConfigError
from parallel.workloads import assert_agrees, mixed_work
from support.engines import LocalEngine, ProcessEngine, random_prompts
from support.ranks import ThreadEngine, interpreted_ops, layout_flags
from support.stock import assert_matches, stock


def run(kind, layout, name, recipe, drafts):
    folder, model = stock(name, recipe, draft=drafts > 0)
    flags = {"max_num_batched_tokens": 48, "num_speculative_tokens": drafts}
    if kind == "threads":
        assert_agrees(ThreadEngine(folder, layout, **flags), folder, model)
    else:
        with ProcessEngine(folder, **layout_flags(layout), **flags) as engine:
            assert (engine.ready.max_model_len, engine.ready.kv_tokens) == (512, 8 * 512)
            assert_agrees(engine, folder, model)


# DP2 x TP4 is in test_public_faults.py, and further layouts in test_nodes.py and test_failures.py.
@pytest.mark.parametrize(
    ("layout", "name", "recipe", "drafts"),
    [
        ("tp2", "deepseek_v3", "fp8", 0),
        ("tp3", "deepseek_v2", None, 0),
        ("tp4", "hy_v3", None, 1),  # two KV heads, so each is on two ranks
        ("dp2-tp2", "deepseek_v3", "mxfp4", 2),
        ("dp3-ep", "deepseek_v3", "int4", 0),  # 16 experts on three ranks
        ("dp2-tp2-a2a", "hy_v3", None, 2),  # ten experts on four ranks
    ],
)
def test_in_real_processes(layout, name, recipe, drafts):
    run("processes", layout, name, recipe, drafts)


@pytest.mark.parametrize(
    ("layout", "name", "recipe", "drafts"),
    [
        ("tp3", "hy_v3", "fp8", 0),  # a rank's query heads straddle the two KV heads
        ("tp5", "glm4_moe_lite", None, 0),
        ("tp2", "granitemoe", None, 0),
        ("tp3-ep", "granitemoe", None, 0),  # eight experts on three ranks
        ("tp3-a2a", "deepseek_v3", "fp8", 3),
        ("dp3-ep", "glm4_moe_lite", None, 2),
        ("dp3-tp3-a2a", "deepseek_v2_lite", None, 0),  # more ranks than experts
        ("tp2", "deepseek_v32", "fp8", 2),
        ("dp2-ep", "deepseek_v32", None, 0),
        ("dp2-tp2-a2a", "glm_moe_dsa", "mxfp4", 3),
        ("dp2-tp3", "glm_moe_dsa", None, 0),
        ("tp3-ep", "hy_v4", None, 1),
        ("dp2-tp2", "hy_v4", None, 0),
        ("dp2-tp3", "moonlight", "int4", 0),  # more ranks than groups of 32 in an expert's width
    ],
)
def test_awkward_cuts_with_padded_decode_steps(layout, name, recipe, drafts, poisoned):
    run("threads", layout, name, recipe, drafts)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("layout", ["dp2", "tp2-a2a"])
@pytest.mark.slow
def test_the_triton_kernels_take_what_sharded_layers_give_them(layout, poisoned):
    folder, model = stock("deepseek_v3", draft=True, layers=1, first_k_dense_replace=0, num_attention_heads=2)
    engine = ThreadEngine(folder, layout, lambda rank: interpreted_ops(), num_speculative_tokens=1)
    assert_matches(model, engine.generate(random_prompts([3]), max_tokens=2))


@pytest.mark.parametrize("layout", ["tp3", "dp3-a2a"])
def test_deterministic_replies_ignore_their_neighbours(layout):
    engine = ThreadEngine(stock("hy_v3")[0], layout, deterministic=True, enable_prefix_caching=False)
    prompts = random_prompts([4, 9, 2, 6])
    alone, crowded = engine.generate(prompts[2:3], max_tokens=3)[0], engine.generate(prompts, max_tokens=3)[2]
    assert alone.logprobs == crowded.logprobs


def test_fp8_kv_is_the_same_on_one_rank_and_on_several():
    folder, _ = stock("hy_v3", num_hidden_layers=1)  # deeper, a last bit could tip a rounding
    one = mixed_work(LocalEngine(folder, kv_cache_dtype="fp8", self_check=False))
    for ours, alone in zip(mixed_work(ThreadEngine(folder, "dp2-tp3", kv_cache_dtype="fp8")), one, strict=True):
        assert ours.tokens == alone.tokens and (ours.values - alone.values).abs().mean() < 1e-4


def test_an_impossible_layout_is_refused_naming_those_that_work():
    with pytest.raises(ConfigError, match=r"8 is impossible.*20 attention heads.*work: 1, 2, 4, 5, 10, 20,"):
        ProcessEngine(stock("glm4_moe_lite")[0], tensor_parallel_size=8)
