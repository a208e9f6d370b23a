"""Only sampling waits for a grammar's masks."""

import re
import sys
from types import SimpleNamespace

import bench_constrained
import pytest
from msgspec.structs import replace

from engine.world import World
from mlaserve.server.ipc.messages import Constraint
from mlaserve.server.scheduler import masks
from support.engines import LocalEngine
from support.graphs import capture_eager_graphs
from support.guides import assert_guided_and_free_replies_are_the_models, start_chain_guide
from support.stock import stock


@pytest.fixture
def clock(monkeypatch):
    """Each mask of `timed_world` takes `clock.cost` seconds."""
    clock = SimpleNamespace(now=0.0, cost=0.0)
    monkeypatch.setattr(masks, "time", SimpleNamespace(thread_time=lambda: clock.now))
    return clock


def timed_world(clock, **settings):
    def mask():
        clock.now += clock.cost

    world = World(**settings)
    world.make_guide = lambda sampling: SimpleNamespace(active=True, mask=mask, advance=lambda token: None)
    return world


def test_a_guided_request_leaves_two_steps_in_flight_on_every_replica(clock):
    world = timed_world(clock, replicas=2)
    world.submit([1, 2], max_tokens=9, constraint=Constraint())
    world.submit([3, 4], max_tokens=12)
    plans = [world.plan()]
    for _ in range(11):
        plans.append(world.plan())
        assert world.scheduler.in_flight == 2
        assert world.scheduler.masks() is None, "the token that they depend on has not come"
        world.finish_step()
    assert [plan.sequences for plan in plans] == [[1, 1]] * 9 + [[1, 0]] * 3
    assert [plan.awaits_masks for plan in plans] == [False] + [True] * 8 + [False] * 3
    world.assert_true_replies()


def test_a_plan_gets_its_masks_before_the_next_plan_even_if_its_request_is_gone(clock):
    world = timed_world(clock)
    request = world.submit([1, 2], constraint=Constraint())
    world.submit([3, 4])
    world.plan()
    assert world.plan().awaits_masks
    world.abort(request)
    world.finish_step()
    assert world.scheduler.plan() is None
    assert world.scheduler.masks().replicas == [[]]
    assert not world.scheduler.plan().awaits_masks


def test_masks_that_all_turn_slow_at_once_hold_up_a_step_for_a_bounded_time(clock):
    world = timed_world(clock, rows=64)
    for _ in range(50):
        world.submit([1, 2], max_tokens=12, constraint=Constraint(grammar="one"))
    free = world.submit([3, 4], max_tokens=12)
    world.plan()
    for step in range(12):
        clock.now = 0.0
        clock.cost = 0.03 if step >= 3 else 0.0
        world.plan()
        world.finish_step()
        assert clock.now <= masks.OVERRUN_SECONDS + masks.SLOW_MASKS_SECONDS + 2 * clock.cost
    assert list(world.ends) == [free]
    world.assert_true_replies()


@pytest.mark.parametrize("drafts", [0, 2])
def test_steps_in_halves_match_transformers(drafts, poisoned):
    folder, model = stock("deepseek_v3", draft=True)
    engine = LocalEngine(folder, start_guide=start_chain_guide, self_check=False, num_speculative_tokens=drafts)
    capture_eager_graphs(engine.runner)
    limits = engine.runner.limits
    engine.scheduler.limits = replace(limits, token_buckets=limits.token_buckets[:2])
    assert_guided_and_free_replies_are_the_models(engine, model)
    assert {plan.graph and plan.graph.mixed for plan in engine.plans if plan.awaits_masks} == {None, False, True}


def test_the_benchmark_runs_a_real_grammar_on_one_of_two_replicas(monkeypatch, capsys):
    flags = "--tiny --clients 3 --input-len 8 --output-len 6 --rounds 1 --data-parallel-size 2"
    monkeypatch.setattr(sys, "argv", ["bench_constrained.py", "v2-lite", *flags.split()])
    bench_constrained.main()
    free, constrained, ratio = map(float, re.findall(r": +([\d.]+)", capsys.readouterr().out))
    assert ratio == pytest.approx(constrained / free, rel=0.02)
