"""Faults that other collectives over peer memory have had. Each scenario passes, and fails once its fault is planted.

Those of the start are in test_peer_start.py, and those of the caches in tests/amd/test_peer_code.py.
"""

import threading
import time

import pytest
import torch

from mlaserve.kernels.gpu.peers import collectives
from support.interpreter import GPU
from support.peers import POLL, linked

pytestmark = [
    pytest.mark.skipif(GPU, reason="needs Triton's interpreter"),
    pytest.mark.parametrize("planted", [False, True]),
]


def test_aiter_3928_a_replay_with_frozen_arguments_reads_no_old_data(planted, monkeypatch):
    if planted:
        monkeypatch.setattr(collectives, "end_round", lambda state, number: None)

    def job(links):
        recorded = []
        launch, links.launch = links.launch, lambda *arguments, **named: recorded.append((arguments, named))
        x = torch.zeros(4)
        out = collectives.one_shot(links, x)
        ((arguments, named),) = recorded
        sums = []
        for turn in range(3):
            time.sleep(0.1 * links.rank)
            x.fill_(turn)
            launch(*arguments, **named)
            sums.append(out[0].item())
        return sums

    with linked(2) as rig:
        assert (rig.each(job) == [[0, 2, 4]] * 2) != planted


def test_aiter_3514_a_fast_rank_overwrites_nothing_that_a_slow_one_has_yet_to_read(planted, monkeypatch):
    """Rank 1 sends its first round, and reads only once rank 0 has sent its second."""
    if planted:
        monkeypatch.setattr(collectives, "_bank", lambda number, bank: 0)
    slow_has_sent, fast_is_ahead, here = threading.Event(), threading.Event(), threading.local()

    def pause():
        if here.rank == 1:
            slow_has_sent.set()
            assert fast_is_ahead.wait(60)
        elif here.turn == 1:
            fast_is_ahead.set()
        time.sleep(0.002)

    def job(links):
        here.rank = links.rank
        assert links.rank == 1 or slow_has_sent.wait(60)
        sums = []
        for here.turn in range(2):
            sums.append(collectives.one_shot(links, torch.full((4,), 1.0 + here.turn))[0].item())
        return sums

    with linked(2) as rig:
        rig.memory.pause = pause
        rig.restart((20 if planted else 5000) * POLL)
        assert (rig.each(job) == [[2, 4]] * 2) != planted
        assert rig.stalled[1] == planted, "the round numbers make even that fault a loud one"
