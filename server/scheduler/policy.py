"""Who goes first, and who yields.

Requests are served by rank: by priority, then in order of arrival. Two kinds of large job would then hold up small
ones for their whole length, so each must share with the requests of its priority:

- A long prompt yields up to half of each step's tokens to prompts of at most half its remaining length.
- A large fanout (`n` times the prompts of one call) yields up to half of the tokens and of the rows to fanouts of at
  most half its size.

A large job keeps the other half, so it cannot starve, and it gets whatever the small ones leave, so steps stay full.
Jobs of about one size never overtake each other, because sharing would only delay the earlier one.
"""

from collections.abc import Collection
from operator import attrgetter

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import Limits
from mlaserve.server.scheduler.request import Request

RANK = attrgetter("rank")


class Policy:
    """For one replica, whose `running` requests it reads."""

    def __init__(self, config: EngineConfig, limits: Limits, running: dict[int, Request]) -> None:
        self._running = running
        self._threshold = config.long_prefill_token_threshold
        self._step_tokens = limits.max_tokens
        self._half_step = max(limits.max_tokens // 2, 1)
        self._long = min(self._threshold or self._half_step, self._half_step)
        self._rows_of_fanout: dict[int, int] = {}  # for fanouts above 1

    def started(self, request: Request) -> None:
        if request.fanout > 1:
            self._rows_of_fanout[request.fanout] = self._rows_of_fanout.get(request.fanout, 0) + 1

    def stopped(self, request: Request) -> None:
        if request.fanout > 1:
            self._rows_of_fanout[request.fanout] -= 1
            if not self._rows_of_fanout[request.fanout]:
                del self._rows_of_fanout[request.fanout]

    def is_long(self, request: Request) -> bool:
        return self._threshold != 0 and request.remaining > self._long

    def chunk_cap(self, load: int) -> int:
        """As in vLLM, a threshold that is given by name spares only a request that is alone."""
        return self._threshold if self._threshold and load > 1 else self._step_tokens

    def overtakes(self, request: Request, first: Request, prefilling: Collection[Request]) -> bool:
        """Whether a waiting request should start now, before `first` in line or beside the prompts under way."""
        if request.priority > first.priority:
            return False
        if not (
            self._yields(first, request)
            or any(self._yields(other, request) for other in prefilling)
            or self.is_crowded_out(request)
        ):
            return False
        # More of them than the next step can serve would only hold rows and pages.
        return sum(other.remaining for other in prefilling if other.remaining < 2 * request.remaining) < self._half_step

    def reserve(self, prefilling: list[Request], first: Request | None, budget: int, cap: int) -> dict[Request, int]:
        """Half of the budget for the prompts that have overtaken, shortest first. `prefilling` is sorted by rank."""
        sizes: dict[Request, int] = {}
        if not prefilling:
            return sizes
        oldest = first if first and first.rank < prefilling[0].rank else prefilling[0]
        overtakers = [request for request in prefilling if request is not oldest and self._yields(oldest, request)]
        budget //= 2
        for request in sorted(overtakers, key=attrgetter("remaining")):
            if size := min(request.remaining, budget, cap):
                sizes[request] = size
                budget -= size
        return sizes

    def is_crowded_out(self, request: Request) -> bool:
        """Whether larger fanouts could give up a row and still hold half of those in use."""
        if not self._rows_of_fanout:
            return False
        held = sum(rows for fanout, rows in self._rows_of_fanout.items() if fanout >= 2 * request.fanout)
        return 2 * (held - 1) >= len(self._running)

    def crowding_victim(self, request: Request) -> Request | None:
        """The sequence that yields to a request that is crowded out."""
        larger = (other for other in self._running.values() if other.fanout >= 2 * request.fanout)
        last = max(larger, key=RANK)
        return last if last.priority >= request.priority else None

    def victim(self) -> Request:
        """The sequence that yields when pages run out."""
        last = max(self._running.values(), key=RANK)
        return (self.is_crowded_out(last) and self.crowding_victim(last)) or last

    def _yields(self, large: Request, small: Request) -> bool:
        if large.priority < small.priority:
            return False
        if large.fanout >= 2 * small.fanout:
            return True
        return large.remaining >= 2 * small.remaining and self.is_long(large)
