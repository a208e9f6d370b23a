"""Sampling from shares of the vocabulary, and one sum in place of two under data parallelism."""

import pytest
import torch
from count_collectives import ALL_TO_ALL, count

from mlaserve.kernels.ops import Ops
from mlaserve.models import mesh
from mlaserve.models.layout import Layout
from support.engines import LocalEngine, random_prompts
from support.ranks import ThreadEngine, Threads
from support.stock import assert_matches, stock

UNFILTERED = [{}, {"temperature": 1.5, "seed": 1}, {"temperature": 1.0, "seed": 2, "repetition_penalty": 1.7}]


def tokens_of(engine, settings, **shared):
    prompts = random_prompts([5, 2, 9, 3][: len(settings)])
    ids = [engine.submit(p, **{"logprobs": None} | own | shared) for p, own in zip(prompts, settings, strict=True)]
    return [reply.tokens for reply in engine.wait(ids)]


def count_gathered_logits(engine):
    vocabulary, calls = engine.runners[0].model.vocabulary, []
    gathered = vocabulary.gathered
    vocabulary.gathered = lambda logits: calls.append(len(logits)) or gathered(logits)
    return calls


@pytest.mark.parametrize(
    ("layout", "name", "drafts"),
    [("tp3", "deepseek_v2", 0), pytest.param("dp2-tp2", "deepseek_v3", 2, marks=pytest.mark.slow)],
)
def test_shares_draw_one_ranks_tokens_and_only_filters_and_logprobs_gather_logits(layout, name, drafts, poisoned):
    folder, _ = stock(name, draft=drafts > 0)
    alone, engine = LocalEngine(folder, self_check=False), ThreadEngine(folder, layout, num_speculative_tokens=drafts)
    calls = count_gathered_logits(engine)
    assert tokens_of(engine, UNFILTERED) == tokens_of(alone, UNFILTERED)
    assert drafts or not calls
    for needy in ({"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.5}, {"logprobs": 2}):
        calls.clear()
        settings = [{"temperature": 2.0, "seed": 3} | needy, *UNFILTERED[:2]]
        assert tokens_of(engine, settings, max_tokens=3) == tokens_of(alone, settings, max_tokens=3) and calls
    calls.clear()
    tokens_of(engine, [{"top_p": 0.3}] * 3, max_tokens=2)  # greedy, in the rows that had filters
    assert drafts or not calls


def test_a_sampler_that_is_wrong_on_shares_is_not_used(caplog):
    class ForgetsItsPlace(Ops):
        def sample(self, logits, table, rows, positions, share=None):
            return Ops.sample(logits, table, rows, positions, share and share._replace(first=0))

    folder, _ = stock("deepseek_v2")
    engine = ThreadEngine(folder, "tp2", lambda rank: ForgetsItsPlace())
    assert "every step gathers all logits" in caplog.text
    assert tokens_of(engine, UNFILTERED) == tokens_of(LocalEngine(folder, self_check=False), UNFILTERED)


def test_steps_on_both_sides_of_the_limit_for_one_sum(monkeypatch, poisoned):
    monkeypatch.setattr(mesh, "MOST_MERGED_TOKENS", 16)
    folder, model = stock("deepseek_v3")
    engine = ThreadEngine(folder, "dp2-tp2-ep")
    assert_matches(model, engine.generate(random_prompts([21, 4]), max_tokens=3, prompt_logprobs=0))
    assert {plan.graph.size * 2 > 16 for plan in engine.plans} == {False, True}


def test_a_settled_sum_is_a_true_partial_sum_and_serves_only_its_own_tensor():
    threads = Threads(Layout(tp=3))

    def on_rank(rank):
        group, total = threads.meshes[rank].tp, torch.arange(6000.0).view(2, -1)
        partial = group.as_partial(total)
        assert (group.all_reduce(torch.ones(2, 3000)) == 3).all()
        assert group.all_reduce(partial) is total
        assert torch.equal(group.all_reduce(partial), torch.arange(6000.0).view(2, -1)), "this time it travels"

    threads.each(on_rank)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("-tp 2", {"tp all_reduce": 7, "tp all_gather": 1}),
        ("-dp 2 -tp 2", {"tp all_reduce": 5, "dp all_gather": 2, "world all_reduce": 2, "tp all_gather": 1}),
        ("-dp 2", {"dp all_gather": 2, "dp reduce_scatter": 2}),
        (f"-dp 2 -tp 2 {ALL_TO_ALL}", {"tp all_reduce": 5, "world all_to_all": 4, "tp all_gather": 3}),
    ],
)
def test_the_collectives_of_one_dense_and_two_sparse_layers(flags, wanted):
    messages = count(stock("deepseek_v3")[0], f"{flags} --dtype bfloat16 --max-model-len 128", rows=2)
    assert {kind: len(calls) for kind, calls in messages.items()} == wanted
