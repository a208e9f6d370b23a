"""The requests of one replica that wait for a row, preempted ones included."""

from bisect import bisect_left, insort

from mlaserve.server.scheduler.policy import RANK
from mlaserve.server.scheduler.request import Request


class WaitingQueue:
    """Ordered by rank. Requests of about one fanout and length form a line, so that finding a small one is quick."""

    def __init__(self) -> None:
        self.first: Request | None = None
        self._lines: dict[tuple[int, int], list[Request]] = {}  # none is empty
        self._line_of: dict[int, tuple[int, int]] = {}  # by the request's id

    def __len__(self) -> int:
        return len(self._line_of)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._line_of

    def lines(self) -> list[list[Request]]:
        """From the smallest fanout and the shortest prompts up. They change along with the queue."""
        return [self._lines[key] for key in sorted(self._lines)]

    def add(self, request: Request) -> None:
        key = self._line_of[request.id] = (request.fanout.bit_length(), request.remaining.bit_length())
        insort(self._lines.setdefault(key, []), request, key=RANK)
        if self.first is None or request.rank < self.first.rank:
            self.first = request

    def remove(self, request: Request) -> None:
        key = self._line_of.pop(request.id)
        line = self._lines[key]
        del line[0 if line[0] is request else bisect_left(line, request.rank, key=RANK)]
        if not line:
            del self._lines[key]
        if request is self.first:
            self.first = min([line[0] for line in self._lines.values()], key=RANK) if self._lines else None
