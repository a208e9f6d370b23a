"""The scheduler's deadline for each phase of the start, against ranks that a test plays over its real socket."""

from types import SimpleNamespace

import msgspec
import pytest
import zmq

from mlaserve.server.config import make_config
from mlaserve.server.ipc.sockets import open_socket, ranks_address
from mlaserve.server.ipc.wire import FIRST_PHASE, Join, Limits, Phase, Vote
from mlaserve.server.process.child import EngineDied, Launch
from mlaserve.server.scheduler import phases
from mlaserve.server.scheduler.ranks import Ranks
from support.nodes import free_port


class Start:
    def __init__(self, context, folder, clock, **flags):
        config = make_config(model="m", tensor_parallel_size=2, master_port=free_port(), **flags)
        self.ranks = Ranks(context, Launch(config, "", folder, None), {})
        self.clock = clock
        self.peers = [open_socket(context, zmq.DEALER) for _ in range(3)]  # two ranks, and another node
        for peer in self.peers:
            peer.connect(ranks_address(config, folder))

    def say(self, peer, message):
        self.peers[peer].send(msgspec.msgpack.encode(message))
        assert self.ranks.socket.poll(30_000)
        list(self.ranks.results())

    def wait(self, seconds):
        self.clock.now += seconds
        self.ranks.phases.check()


@pytest.fixture
def begin(tmp_path_factory, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(phases, "time", SimpleNamespace(monotonic=lambda: clock.now))
    context = zmq.Context()
    yield lambda **flags: Start(context, str(tmp_path_factory.mktemp("s")), clock, **flags)
    context.destroy(linger=0)


@pytest.mark.parametrize(("timeout", "limit"), [(1, 300), (900, 900)])
def test_a_silent_rank_is_named_with_its_phase_and_a_waiting_one_is_not_blamed(begin, timeout, limit):
    start = begin(distributed_timeout_seconds=timeout)
    start.say(0, Vote(0, 0))
    for _ in range(5):  # slow, but alive
        start.say(1, Phase(1, "loading weights"))
        start.wait(limit - 1)
    expected = rf'for {limit} s .*: rank 1 is in the phase "loading weights"\. Meanwhile, rank 0 is waiting'
    with pytest.raises(EngineDied, match=expected):
        start.wait(2)


def test_the_deadline_runs_anew_after_a_vote_and_ends_with_the_limits(begin):
    start = begin()
    start.say(0, Phase(0, "capturing graphs"))
    start.say(0, Vote(0, 0))
    start.wait(599)
    start.say(1, Vote(1, 0))
    start.wait(599)
    start.say(1, Limits(8, 1, 8, 1, ()))
    with pytest.raises(EngineDied, match=r'seconds\): rank 0 is in the phase "capturing graphs"\. Meanwhile, rank 1'):
        start.wait(2)


def test_another_node_has_no_deadline_until_it_launches_its_ranks(begin):
    start = begin(local_ranks=1)
    start.say(0, Vote(0, 0))
    start.wait(10_000)
    start.say(2, Join([1], {}))
    start.wait(10_000)  # its download
    start.say(2, Phase(1, FIRST_PHASE))
    with pytest.raises(EngineDied, match=f'rank 1 is in the phase "{FIRST_PHASE}"'):
        start.wait(601)
