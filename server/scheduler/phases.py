"""Which phase of the start each rank is in, and the deadline for its next sign of progress."""

import time
from collections.abc import Iterable

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import FIRST_PHASE
from mlaserve.server.process.child import EngineDied
from mlaserve.server.process.nodes import start_timeout


class Phases:
    """A rank has a deadline only while it works: not before its node has launched it, nor while it waits for others."""

    def __init__(self, config: EngineConfig) -> None:
        self._timeout = start_timeout(config)
        self._names = dict.fromkeys(range(config.world_size), "waiting for its node to join and download")
        self._progressed: dict[int, float] = {}  # of the ranks that have been launched
        self._waiting: set[int] = set()
        for rank in config.ranks:
            self.report(rank, FIRST_PHASE)

    def report(self, rank: int, name: str) -> None:
        if name == FIRST_PHASE and rank in self._progressed:  # its node's word was overtaken by its own
            return
        self._names[rank] = name
        self._progressed[rank] = time.monotonic()

    def wait(self, rank: int) -> None:
        """The rank has voted, or is ready."""
        self.report(rank, FIRST_PHASE)
        self._waiting.add(rank)

    def resume(self) -> None:
        """A vote has ended."""
        self._progressed.update(dict.fromkeys(self._waiting, time.monotonic()))
        self._waiting.clear()

    def check(self) -> None:
        oldest = time.monotonic() - self._timeout
        hung = [rank for rank, last in self._progressed.items() if last < oldest and rank not in self._waiting]
        if not hung:
            return
        reason = f"the start has made no progress for {self._timeout:g} s (--distributed-timeout-seconds): "
        reason += self._describe(hung)
        if others := self._names.keys() - hung:  # a hung collective stops ranks that are not at fault, too
            reason += f". Meanwhile, {self._describe(others)}"
        raise EngineDied(reason)

    def describe(self) -> str:
        return self._describe(self._names)

    def _describe(self, ranks: Iterable[int]) -> str:
        by_phase: dict[str, list[int]] = {}
        for rank in sorted(ranks):
            phase = "waiting for the others" if rank in self._waiting else f'in the phase "{self._names[rank]}"'
            by_phase.setdefault(phase, []).append(rank)
        return "; ".join(
            f"rank {members[0]} is {phase}" if len(members) == 1 else f"ranks {members} are {phase}"
            for phase, members in by_phase.items()
        )
