"""When to have the workers check a graph again. A graph that was right at the start can go wrong later."""

from mlaserve.server.ipc.wire import Recheck

# A request that arrives during a check waits for two steps, so checks are rare, and only follow a pause.
_PAUSE_SECONDS = 5
_PERIOD_SECONDS = 60


class IdleChecks:
    def __init__(self, now: float) -> None:
        self._turn = 0
        self._busy = now
        self._checked = now

    def due(self, now: float, idle: bool) -> Recheck | None:
        """`idle`: no request holds a row of the workers' tables, which a check overwrites."""
        if not idle:
            self._busy = now
        if now < self._busy + _PAUSE_SECONDS or now < self._checked + _PERIOD_SECONDS:
            return None
        self._checked = now
        self._turn += 1
        return Recheck(self._turn - 1)
