"""Both sides of the split, as the scheduler sees them. A side that the server's role lacks never gets a request."""

from typing import NamedTuple

from mlaserve.server.ipc.wire import Report
from mlaserve.server.scheduler.replica import Replica
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.split.leases import Leases
from mlaserve.server.scheduler.split.pulls import Pulls
from mlaserve.server.scheduler.split.surroundings import Surroundings


class Split(NamedTuple):
    leases: Leases
    pulls: Pulls

    def add(self, request: Request, replica: Replica) -> None:
        assert request.handoff
        (self.pulls if request.handoff.peer else self.leases).add(request, replica)

    def advance(self) -> None:
        """Do what has become due or possible."""
        self.leases.advance()
        self.pulls.advance()

    def abort(self, ids: list[int]) -> None:
        self.leases.abort(ids)
        self.pulls.abort(ids)

    def take(self, report: Report) -> None:
        self.leases.take(report)
        self.pulls.take(report)


def open_split(around: Surroundings) -> Split:
    return Split(Leases(around), Pulls(around))
