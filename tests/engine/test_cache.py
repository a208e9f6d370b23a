"""Faults of paging and padding that other servers have had."""

import pytest
import torch

from mlaserve.server.ipc.messages import Sampling
from mlaserve.server.ipc.wire import GraphShape
from mlaserve.server.runner import dummy, logprobs
from mlaserve.server.runner.graphs import graph_shapes
from mlaserve.server.text.choice import Choice, Decoding, Prompt
from support.checkpoints import oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches, stock


def engine_of(name="deepseek_v3", **flags):
    folder, model = stock(name)
    return LocalEngine(folder, self_check=False, **flags), model


def snapshot(runner):
    """The bytes of every slot, in all layers: [slots, bytes]."""
    parts = [part for cache in runner.caches for part in (cache.data, cache.scales) if part is not None]
    return torch.cat([part.flatten(0, 1).flatten(1).view(torch.uint8) for part in parts], 1)


@pytest.mark.parametrize(
    ("name", "kv", "drafts"), [("deepseek_v3", "auto", 0), ("deepseek_v3", "fp8", 2), ("hy_v3", "fp8", 0)]
)
def test_padding_writes_no_kv_and_changes_no_real_row(name, kv, drafts, poisoned):
    folder, flags = stock(name, draft=True)[0], {"kv_cache_dtype": kv, "num_speculative_tokens": drafts}
    engine, prompts = ThreadEngine(folder, **flags), random_prompts([3, 16, 9, 30, 1])
    (runner,), before = engine.runners, snapshot(engine.runners[0])
    replies = engine.generate(prompts, max_tokens=6)
    assert {GraphShape(8), GraphShape(64, mixed=True)} <= {plan.graph for plan in engine.plans}
    assert (snapshot(runner) != before).any(1).sum() == sum(len(prompt) + 5 for prompt in prompts)
    unpadded = LocalEngine(folder, self_check=False, deterministic=True, **flags)  # its prompts read the cache too
    for padded, plain in zip(replies, unpadded.generate(prompts, max_tokens=6), strict=True):
        assert padded.tokens == plain.tokens and (padded.values - plain.values).abs().max() < 1e-3

    before = snapshot(runner)
    for shape in graph_shapes(runner.limits):  # what capturing a graph runs
        runner.launch(dummy.dummy_plan(runner, 0, graph=shape))
    assert torch.equal(snapshot(runner), before)


def test_a_prompt_of_exactly_two_pages_sent_twice():
    engine, model = engine_of()
    first, second = (engine.generate(random_prompts([32]))[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 16) and first.tokens == second.tokens
    assert_matches(model, [first, second])


@pytest.mark.parametrize("runs", [False, True])
def test_an_aborted_prefill_shares_no_page_that_it_did_not_write(runs):
    engine, model = engine_of(max_num_batched_tokens=40)
    (prompt,) = random_prompts([100])
    request = engine.submit(prompt)
    step = engine.runner.launch(engine.scheduler.plan())
    if runs:
        engine.scheduler.update(engine.runner.result(step))
        step = engine.runner.launch(engine.scheduler.plan())
    engine.scheduler.abort([request])
    engine.scheduler.update(engine.runner.result(step))
    engine.poison_pages(slice(2 * runs, None))
    (reply,) = engine.generate([prompt])
    assert reply.cached_tokens == 32 * runs and not engine.replies[request].tokens
    assert_matches(model, [reply])


def test_a_pool_of_128_tokens_refuses_what_cannot_fit_and_preempts_the_rest_harmlessly():
    engine, model = engine_of(max_model_len=None, num_gpu_blocks_override=8)
    assert engine.runner.limits.max_model_len == 128  # which is what makes the HTTP layer answer 400
    (long,) = engine.generate(random_prompts([200]))
    assert (long.finish, long.error) == ("error", "the request does not fit the context")
    prompts, settings = random_prompts([24] * 8), {"max_tokens": 40, "temperature": 1.0, "seed": 1}
    settings |= {"frequency_penalty": 0.5, "repetition_penalty": 1.3}  # their counts must survive too
    replies = engine.generate(prompts, **settings)
    assert engine.stats[0].preemptions > 0 and engine.stats[0].kv_usage == 0
    assert [reply.tokens for reply in replies] == [
        reply.tokens for reply in engine_of()[0].generate(prompts, **settings)
    ]
    assert {len(reply.tokens) for reply in replies} == {40}
    assert_matches(model, replies)


def test_prompt_logprobs_of_8192_tokens_over_163840_never_hold_all_the_logits(monkeypatch):
    shape = {"vocab_size": 163840, "hidden_size": 8, "num_attention_heads": 2, "head_dim": 4, "num_hidden_layers": 1}
    folder, model = stock("hy_v3", **shape, max_position_embeddings=8200)
    engine = LocalEngine(folder, max_model_len=8200, max_num_batched_tokens=8192, max_num_seqs=1, self_check=False)
    vocabulary, sizes = engine.runner.model.vocabulary, []

    def logits(states, whole=vocabulary.logits):
        sizes.append(len(states))
        return whole(states)

    monkeypatch.setattr(vocabulary, "logits", logits)
    (reply,) = engine.generate(random_prompts([8192], 163840), max_tokens=1, prompt_logprobs=0)
    assert sum(sizes) == 8192 and max(sizes) * 163840 <= logprobs.LOGITS_AT_ONCE <= 2**24
    with torch.inference_mode():
        expected = model(torch.tensor([reply.prompt[:300]])).logits[0].log_softmax(-1)[range(300), reply.prompt[1:301]]
    assert len(reply.prompt_logprobs) == 8191 and (reply.values[:300] - expected).abs().max() < 1e-3


def test_many_prompt_logprobs_come_in_parts_and_none_twice_after_a_preemption(monkeypatch):
    monkeypatch.setattr("mlaserve.server.scheduler.results.LOGPROBS_AT_ONCE", 50)
    engine, model = engine_of(max_num_batched_tokens=16)
    (prompt,) = random_prompts([100])
    choice, parts = Choice(Prompt(prompt), Sampling(max_tokens=1), Decoding([b""] * 331), None), []
    engine.submit(prompt, max_tokens=1, prompt_logprobs=1)
    replica = engine.scheduler.replicas[0]
    while not choice.finish:
        for output in engine.receive().outputs:
            choice.take(output)
            parts.append(len(output.prompt_logprobs or []))
        if replica.stats.steps == 4:
            replica.roster.preempt(*replica.running.values())
    assert parts == [32, 32, 32, 0] and replica.stats.preemptions == 1
    expected = oracle_logprobs(model, prompt)[range(99), prompt[1:]]
    assert [score.value for score in choice.prompt.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)
