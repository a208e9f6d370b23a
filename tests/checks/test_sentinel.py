"""Faults that begin after a clean start fail their own request, and nothing that they wrote is reused."""

import pytest
import torch
from checks import faults
from checks.rigs import ALIGNED

from mlaserve.kernels.packing import live_experts
from mlaserve.kernels.samples import random_weight
from mlaserve.kernels.types import Activations, ExpertWeights
from support.checkpoints import build_model, errors_against
from support.engines import LocalEngine, random_prompts
from support.interpreter import DEVICE, kernel_ops
from support.ranks import ThreadEngine, layout_flags
from support.stock import assert_matches, stock

MARKED = 7  # a token that no sound prompt holds


def prompts(lengths, seed=0):
    return [[token + (token == MARKED) for token in prompt] for prompt in random_prompts(lengths, seed=seed)]


def assert_failed(engine, replies):
    assert all(reply.finish == "error" and "not finite" in reply.error for reply in replies)
    assert sum(stats.sentinel_hits for stats in engine.stats) == len(replies)


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_nan_in_a_prompt_spares_its_neighbours_and_the_prefix_cache(drafts, caplog):
    folder, model = stock("deepseek_v3", draft=True)
    engine = LocalEngine(folder, max_num_batched_tokens=48, num_speculative_tokens=drafts)
    table = engine.runner.model.vocabulary.embedding.weight.data[0]
    sound, (before, prompt, after) = table[MARKED].clone(), prompts([20, 150, 30])
    prompt[70], table[MARKED] = MARKED, torch.nan
    first, hit, last = engine.generate([before, prompt, after], logit_bias={MARKED: -100})
    assert_failed(engine, [hit])
    assert not hit.tokens and "sentinel: 1 request" in caplog.text
    assert_matches(model, [first, last])

    table[MARKED] = sound
    (again,) = engine.generate([prompt])
    assert again.cached_tokens == 0
    assert_matches(model, [again])


def test_a_nan_in_the_cache_ends_a_reply_that_is_under_way():
    folder, model = stock("deepseek_v3", **ALIGNED)
    engine = LocalEngine(folder)
    ids = [engine.submit(prompt, max_tokens=30) for prompt in prompts([5, 5])]
    while len(engine.replies[ids[0]].tokens) < 3:
        engine.advance()
    victim = next(request for request in engine.scheduler.replicas[0].running.values() if request.id == ids[0])
    engine.runner.caches[1].data[victim.pages[0], 2, 0, 9] = torch.nan
    hit, other = engine.wait(ids)
    assert_failed(engine, [hit])
    assert 3 <= len(hit.tokens) <= 5  # what was already on its way
    hit.finish = "length"
    assert_matches(model, [hit, other])


def test_a_cached_page_that_goes_bad_fails_one_request_and_not_every_later_one():
    folder, model = stock("deepseek_v3", **ALIGNED)
    engine, (prompt,) = LocalEngine(folder), prompts([40])
    engine.generate([prompt])
    engine.drain()
    engine.poison_pages(slice(None))
    assert_failed(engine, engine.generate([prompt]))
    replies = [*engine.generate([prompt]), *engine.generate([prompt])]
    assert [reply.cached_tokens for reply in replies] == [0, 32]
    assert_matches(model, replies)


@pytest.mark.parametrize("layout", ["tp1", "tp2", "dp2-ep", "dp2-tp2-a2a"])
def test_an_expert_that_starts_to_answer_with_zeros_on_one_rank(layout):
    """The other experts and ranks hide it from the sum, which stays finite and plausible."""
    folder, model = stock("deepseek_v3", **ALIGNED)
    engine = ThreadEngine(folder, **layout_flags(layout))
    assert_matches(model, engine.generate(prompts([40, 40])))
    moe = engine.runners[-1].model.layers[1].feed_forward
    down, favourite = moe.held.down.data, moe.bias[moe.held.first :].argmax()
    saved, down[favourite] = down[favourite].clone(), 0
    assert_failed(engine, engine.generate(later := prompts([100, 100], seed=1)))

    down[favourite] = saved
    replies = engine.generate(later)
    assert [reply.cached_tokens for reply in replies] == [0, 0]
    assert_matches(model, replies)


def test_rows_that_all_to_all_starts_to_lose():
    def losing(run, x, out):
        return run(x, out).zero_() if x.is_floating_point() and len(x) < 8 else run(x, out)

    engine = ThreadEngine(stock("deepseek_v3", **ALIGNED)[0], **layout_flags("dp2-a2a"))
    faults.wrap(engine.runners[0].model.mesh.world, "all_to_all", losing)
    (reply,) = engine.generate(prompts([30]))
    assert len(reply.tokens) == 1  # the prompt's large round was sound
    assert_failed(engine, [reply])


def test_an_expert_that_is_stored_as_zeros_is_no_fault(tmp_path):
    model = build_model("deepseek_v3")
    model.model.layers[1].mlp.experts.down_proj.data[:8] = 0
    model.model.layers[2].mlp.experts.gate_up_proj.data[8:] = 0
    model.save_pretrained(tmp_path)
    assert_matches(model, LocalEngine(tmp_path).generate(prompts([100, 3])))


@pytest.mark.parametrize("kernels", [False, True], ids=["reference", "kernels"])
@pytest.mark.parametrize(
    ("dtype", "form", "gate_up", "down", "token"),
    [
        (torch.float16, "dense", 1e-3, 1e-3, 1),  # the result underflows
        (torch.float16, "dense", 3e-5, 1e3, 1),  # the hidden values do
        (torch.float16, "dense", 1, 1, 2e-5),  # because the token is tiny
        (torch.float16, "int4", 1e-3, 1e-3, 1),
        (torch.bfloat16, "fp8", 2e-6, 1e3, 1),  # the hidden values lie under FP8's smallest scale
    ],
)
def test_a_tiny_but_healthy_expert_is_no_fault(dtype, form, gate_up, down, token, kernels):
    """Expert 0 rightly gives zeros. Expert 1 is of the usual size, and its zeros are a fault."""
    torch.manual_seed(0)
    ops, device = (kernel_ops(), DEVICE) if kernels else (faults.ChipLikeOps(), torch.device("cpu"))
    matrices = [random_weight(form, (2, rows, 128), dtype, device) for rows in (256, 128)]
    for matrix, factor in zip(matrices, (gate_up, down), strict=True):
        (matrix.data if matrix.scale is None else matrix.scale)[0] *= factor
    matrices = [ops.prepare(matrix, dtype) for matrix in matrices]
    held = ExpertWeights(*matrices, 0, 2, live_experts(*matrices, dtype))
    (held.down.data if held.down.scale is None else held.down.scale)[1] = 0
    x = torch.randn(2, 128, device=device) * torch.tensor([[token], [1]], device=device)
    ids = torch.tensor([[0], [1]], dtype=torch.int32, device=device)
    out = ops.experts(Activations(x.to(dtype)), ids, torch.ones(2, 1, device=device), held)
    assert not out[0].any() and out[1].isnan().all()


def test_a_tiny_expert_in_float16_is_served(tmp_path):
    model = build_model("deepseek_v3")
    for layer in model.model.layers[1:]:
        layer.mlp.experts.gate_up_proj.data[::2] *= 1e-3
        layer.mlp.experts.down_proj.data[::2] *= 1e-3
    model.save_pretrained(tmp_path)
    replies = LocalEngine(tmp_path, dtype="float16").generate(prompts([100, 3]))
    assert errors_against(model, replies).median() < 0.01
