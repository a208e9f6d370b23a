"""A family with windows and recurrent states, added from outside, on the real scheduler and runner."""

import re

import pytest
import torch

from engine import toy
from mlaserve.models.errors import ConfigError
from mlaserve.server.checks.selfcheck import SelfCheckFailed, recheck_graph
from mlaserve.server.cli import plan
from mlaserve.server.cli.main import parse
from mlaserve.server.runner import dummy
from mlaserve.server.runner.graphs import graph_shapes
from mlaserve.server.runner.isolation import isolated
from support.engines import LocalEngine, random_prompts
from support.graphs import capture_eager_graphs

SAMPLED = {"temperature": 1.0, "seed": 3}  # drafts share the noise, so many are kept


@pytest.fixture(autouse=True)
def family(monkeypatch):
    toy.register(monkeypatch)


def prompts(*lengths, seed=0):
    return random_prompts(lengths, toy.VOCABULARY, seed)


def engine_with_graphs(model, **flags):
    engine = LocalEngine(model.folder, **{"max_model_len": 128, "max_num_batched_tokens": 40} | flags)
    capture_eager_graphs(engine.runner)
    engine.scheduler.limits = engine.runner.limits
    return engine


def assert_plain(model, replies):
    for reply in replies:
        tokens = reply.prompt + reply.tokens
        expected = model.logprobs(tokens)[range(len(reply.prompt) - 1, len(tokens) - 1), reply.tokens]
        assert reply.finish == "length" and (reply.values - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("mixers", "drafts"),
    [
        (("window", "attention", "recurrent"), 0),
        (("window", "attention", "recurrent"), 3),
        (("recurrent", "window"), 1),
    ],
    ids=["hybrid", "hybrid-drafts", "no-pages"],
)
def test_two_turns_with_hits_preemption_and_padding_equal_the_plain_model(mixers, drafts, tmp_path, poisoned):
    model = toy.Toy(tmp_path, mixers)
    engine = engine_with_graphs(model, num_speculative_tokens=drafts, num_gpu_blocks_override=10)
    (first,) = engine.generate(prompts(45), max_tokens=25, **SAMPLED)
    (second,) = engine.generate([first.prompt + first.tokens + [3, 4]], **SAMPLED)
    assert second.cached_tokens == 64
    crowd = engine.generate(prompts(20, 1, 17, 30, 16, seed=1), max_tokens=30, **SAMPLED)
    assert_plain(model, [first, second, *crowd])
    stats = engine.stats[0]
    assert stats.preemptions and stats.graph_steps == stats.steps
    assert not drafts or 0 < stats.accepted_tokens < stats.draft_tokens


def test_warm_up_and_idle_checks_run_and_spare_the_snapshots(tmp_path):
    model = toy.Toy(tmp_path)
    engine = engine_with_graphs(model, num_speculative_tokens=2, max_num_seqs=2)
    runner = engine.runner
    with isolated(runner):
        for step in [*dummy.every_variant(runner), dummy.largest_prefill(runner), dummy.largest_decode(runner)]:
            runner.launch(step)
    first = engine.generate(prompts(*[20] * 6), **SAMPLED)
    engine.drain()

    def slots():
        return torch.cat([allocation.raw.flatten() for allocation in runner.pools.allocations("state_slots")])

    before = slots()
    for turn, shape in enumerate(graph_shapes(runner.limits)):
        runner.launch(dummy.dummy_plan(runner, 0, graph=shape))  # all padding, as at a capture
        recheck_graph(runner, turn)
    assert torch.equal(slots(), before)
    again = engine.generate(prompts(*[20] * 6), **SAMPLED)
    assert [reply.cached_tokens for reply in again] == [16] * 6
    assert_plain(model, first + again)


def test_a_recurrent_drafter_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="drafter keeps a recurrent state"):
        LocalEngine(toy.Toy(tmp_path, draft_mixer="recurrent").folder, num_speculative_tokens=1)


@pytest.mark.parametrize("mixers", [("attention",), ("attention", "window", "recurrent")])
def test_plan_shows_state_slots_only_where_there_are_some(mixers, tmp_path, capsys):
    toy.Toy(tmp_path, mixers)
    assert (
        plan.run(parse(["plan", str(tmp_path), "--gpu", "h100", "--max-num-seqs", "100", "--dtype", "float32"])[1]) == 0
    )
    shown = capsys.readouterr().out
    sizes = re.findall(r"^-tp 1  .* 400 of (\S+) MiB", shown, re.MULTILINE)
    if len(mixers) == 1:
        assert "state slots" not in shown and "MiB" not in shown
    else:  # the window's five tokens and one recurrent state, in float32
        assert [float(size) * 2**20 for size in sizes] == pytest.approx([6 * toy.HIDDEN * 4], rel=0.01)


def test_the_self_check_sees_a_fault_at_the_far_end_of_a_long_window(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "TAPS", toy.TAPS * 8)
    model = toy.Toy(tmp_path)
    LocalEngine(model.folder)
    step = toy.Convolution.step
    monkeypatch.setattr(toy.Convolution, "step", lambda self, ring, *token: step(self, ring[:20], *token))
    with pytest.raises(SelfCheckFailed, match="attention"):
        LocalEngine(model.folder)
