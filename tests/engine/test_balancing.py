"""The scheduler's side of expert balancing: which experts move, and when."""

import logging

import numpy as np
import pytest
from simulate_balancing import simulate

from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import Layout, Move
from mlaserve.models.placement import Placement
from mlaserve.server.config import make_config
from mlaserve.server.ipc.messages import ReplicaStats
from mlaserve.server.ipc.wire import Limits
from mlaserve.server.scheduler.balancing import MOVES_A_STEP, Balancer
from mlaserve.server.scheduler.rearranging import imbalance, rearrangement


@pytest.mark.parametrize(("ranks", "redundant"), [(8, 0), (8, 32), (32, 32)])
def test_zipf_routing_leaves_the_busiest_rank_within_15_percent_of_the_mean(ranks, redundant):
    outcome = simulate(ranks, redundant, exponent=1.0, seed=0)
    assert outcome.plain > 1.3 and outcome.balanced <= 1.15


def test_between_any_two_moves_every_expert_has_a_slot_and_no_rank_holds_one_twice():
    generator = np.random.default_rng(0)
    kinds = set()
    for _ in range(60):
        ranks, experts = generator.integers(2, 10), generator.integers(1, 30)
        layout = Layout(dp=ranks, redundant_experts=generator.integers(min(experts * (ranks - 1), 20) + 1))
        placement, mirror = Placement(experts, layout), Placement(experts, layout)
        for _ in range(3):
            load = (100 * generator.pareto(1.0, experts)).astype(int) * (generator.random(experts) < 0.8)
            for move in rearrangement(0, placement, load):
                mirror.apply(move)
                kinds.add(move.swap)
                assert set(mirror.held) == set(range(experts))
                assert all(len(set(mirror.held[own.start : own.stop])) == len(own) for own in mirror.shares)
                assert mirror.owner[move.source] != mirror.owner[move.target]
            assert (mirror.held == placement.held).all()
    assert kinds == {False, True}


def test_no_load_and_noise_move_nothing():
    placement = Placement(64, Layout(dp=8))
    assert not list(rearrangement(0, placement, np.zeros(64, int)))
    assert not list(rearrangement(0, placement, np.random.default_rng(0).poisson(1000, 64)))


def test_the_last_copy_cannot_be_overwritten_and_more_copies_than_fit_are_refused():
    with pytest.raises(ValueError, match="last copy of expert 0"):
        Placement(4, Layout(dp=2)).apply(Move(0, 0, 3, swap=False))
    with pytest.raises(ConfigError, match=r"5 as num_redundant_experts.*room for 4 copies"):
        Placement(4, Layout(dp=2, redundant_experts=5))


class Ranks:
    """Stand-ins for four ranks, with layers of 16 and 12 experts. A step's result comes after the next one's plan."""

    def __init__(self, **settings):
        config = make_config(
            model="m", data_parallel_size=4, enable_expert_parallel=True, enable_eplb=True, eplb_config=settings
        )
        self.stats = ReplicaStats()
        self.balancer = Balancer(config, Limits(2, 1, 1, 1, (), balanced_layers=(16, 12)), self.stats)
        self.placements = [Placement(experts, config.layout) for experts in (16, 12)]
        self.moves = []  # of each step
        self._unread = 0
        self._flying = None

    def run(self, steps, favourites):
        for _ in range(steps):
            balancing = self.balancer.plan()
            if self._flying:
                self.balancer.update(self._flying)
            self.moves.append(balancing.moves if balancing else [])
            for move in self.moves[-1]:
                self.placements[move.layer].apply(move)
            self._unread += np.concatenate([self._load(placement, favourites) for placement in self.placements])
            self._flying = balancing and self._unread.tobytes()
            self._unread *= not balancing

    def imbalance(self, favourites):
        return max(imbalance(each, self._load(each, favourites)[: each.experts]) for each in self.placements)

    def _load(self, placement, favourites):
        load = np.full(placement.experts, 12)
        load[favourites] = 120
        return np.concatenate([load, (load // placement.copies)[placement.held]])


def test_only_the_window_counts_and_a_step_has_few_moves():
    ranks = Ranks(window_size=10, step_interval=400)
    ranks.run(90, favourites=[8, 9, 10, 11])
    ranks.run(11, favourites=[0, 1, 2, 3])
    assert not any(ranks.moves) and ranks.stats.expert_imbalance > 2
    ranks.run(200, favourites=[0, 1, 2, 3])
    assert len(ranks.moves[101]) == MOVES_A_STEP == max(map(len, ranks.moves)) and ranks.moves[102]
    assert ranks.imbalance([0, 1, 2, 3]) == ranks.stats.expert_imbalance == 1
    assert ranks.stats.expert_moves == 2 * sum(map(len, ranks.moves))

    ranks.run(400, favourites=[0, 1, 2, 3])
    assert not any(ranks.moves[200:]), "a steady load"


def test_a_window_may_span_several_intervals():
    ranks = Ranks(window_size=25, step_interval=8, num_redundant_experts=4)
    ranks.run(40, favourites=[0])
    ranks.run(10, favourites=[5])
    assert [placement.copies[0] > 1 for placement in ranks.placements] == [True, True]
    ranks.run(40, favourites=[5])
    assert [placement.copies[5] for placement in ranks.placements] == [4, 4]


def test_without_use_async_one_step_takes_all_moves():
    ranks = Ranks(step_interval=40, use_async=False)
    ranks.run(30, favourites=[0, 1, 2, 3])
    assert [step for step, moves in enumerate(ranks.moves) if moves] == [11] and ranks.imbalance([0, 1, 2, 3]) == 1


def test_the_log_of_balancedness(caplog):
    caplog.set_level(logging.INFO, "mlaserve.server.scheduler.balancing")
    Ranks(log_balancedness=True, log_balancedness_interval=2).run(5, favourites=[0])
    # In two steps the ranks' mean is 2 * (75 + 63) tokens, and the first rank has 2 * (156 + 144).
    line = "avg_tokens=276.00, max_tokens=600, balancedness=0.4600"
    assert caplog.messages == [f"expert load up to step {step}: {line}" for step in (2, 4)]
