"""Requests wait here until their state has room in a replica's host memory, so that pinning it cannot fail."""

from bisect import insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from mlaserve.server.scheduler.replica import Replica
from mlaserve.server.scheduler.request import Request


class Gate:
    """Of one side of one replica. Two sides get half each, or two such servers could wait for each other forever."""

    def __init__(self, replica: Replica, sides: int, most_requests: int) -> None:
        cache = replica.cache
        self._pages = cache.host_pages.count // sides
        self._requests = min(cache.host_snapshots.count // sides or most_requests, most_requests)  # a snapshot each
        self._waiting: list[Request] = []

    def add(self, request: Request) -> None:
        insort(self._waiting, request, key=attrgetter("priority"))

    def remove(self, request: Request) -> None:
        """One that still waits."""
        self._waiting.remove(request)

    def passing(self, is_ready: Callable[[Request], bool] = bool) -> Iterator[Request]:
        while self._waiting and self._requests and self._waiting[0].prompt_pages <= self._pages:
            if not is_ready(self._waiting[0]):
                return
            request = self._waiting.pop(0)
            self._pages -= request.prompt_pages
            self._requests -= 1
            yield request

    def give_back(self, request: Request) -> None:
        """One that has passed."""
        self._pages += request.prompt_pages
        self._requests += 1
