"""Steps with chunks, padded to the shapes that graphs are captured for."""

import pytest
from msgspec.structs import replace

from mlaserve.server.ipc.wire import GRAPH_CHUNKS, GraphShape
from support.engines import LocalEngine, random_prompts
from support.graphs import capture_eager_graphs
from support.stock import assert_matches, stock


def engine_with_graphs(name, **flags):
    folder, model = stock(name, draft=True)
    engine = LocalEngine(folder, self_check=False, **flags)
    capture_eager_graphs(engine.runner)
    engine.scheduler.limits = engine.runner.limits
    return engine, model


@pytest.mark.parametrize(("name", "drafts"), [("deepseek_v3", 0), ("deepseek_v3", 2), ("hy_v3", 1)])
def test_prompts_that_join_decoding_rows_match_transformers(name, drafts, poisoned):
    engine, model = engine_with_graphs(name, num_speculative_tokens=drafts, max_num_batched_tokens=150)
    (long,), ids = random_prompts([200], seed=1), []
    for index, prompt in enumerate([*random_prompts([5, 64, 1]), long, [*long[:180], 7], *random_prompts([30, 2])]):
        ids.append(engine.submit(prompt, max_tokens=14, prompt_logprobs=1 if index % 2 else None))
        engine.advance()
    assert_matches(model, replies := engine.wait(ids))
    assert replies[4].cached_tokens and all(plan.graph for plan in engine.plans)
    assert {plan.graph.size for plan in engine.plans if plan.graph.mixed and plan.replicas[0].decode} == {64, 128, 150}


def test_too_many_chunks_or_too_much_attention_run_eagerly():
    engine, model = engine_with_graphs("deepseek_v3", max_num_seqs=40)
    engine.scheduler.limits = replace(engine.scheduler.limits, graph_pairs=100 * 50)
    for lengths, graph in (
        ([2] * GRAPH_CHUNKS, GraphShape(64, mixed=True)),
        ([2] * (GRAPH_CHUNKS + 1), None),
        ([100], GraphShape(128, mixed=True)),
        ([102], None),
    ):
        engine.plans.clear()
        assert_matches(model, engine.generate(random_prompts(lengths, seed=sum(lengths)), max_tokens=1))
        assert [plan.graph for plan in engine.plans] == [graph]
