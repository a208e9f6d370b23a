"""One data-parallel replica, as the scheduler sees it: its requests, its cache, and its steps in flight.

| Part         | Job                                                     |
|--------------|---------------------------------------------------------|
| `roster`     | Who waits and who runs, in which row                    |
| `policy`     | Who goes first, and who yields                          |
| `cache`      | Pages, state slots, and the prefix cache over them      |
| `planning`   | From those to a step's plan, with `admission`, `masks`  |
| `results`    | From a step's result back to them                       |

A step is planned while the one before it still runs, so a plan knows only bounds on the lengths of its decode rows.
"""

from collections import deque

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Outputs, ReplicaStats
from mlaserve.server.ipc.wire import Limits, Result, RowMask
from mlaserve.server.scheduler.masks import decode_masks
from mlaserve.server.scheduler.planning import PlannedStep, StepPlanner
from mlaserve.server.scheduler.results import ResultReader
from mlaserve.server.scheduler.roster import Roster
from mlaserve.server.scheduler.stateful import cache_manager


class Replica:
    def __init__(self, config: EngineConfig, limits: Limits, outputs: Outputs) -> None:
        self.cache = cache_manager(config, limits)
        self.roster = Roster(config, limits, self.cache, outputs)
        self.running = self.roster.running
        self.stats = self.roster.stats
        self.expected = 0  # requests that will join it once a transfer lets them
        self._limits = limits
        self._decode_len = 1 + config.num_speculative_tokens
        self._reader = ResultReader(self.roster, self._decode_len)
        self._in_flight: deque[PlannedStep] = deque()

    @property
    def load(self) -> int:
        return self.roster.load + self.expected

    def current_stats(self) -> ReplicaStats:
        self.stats.running = len(self.running)
        self.stats.waiting = len(self.roster.waiting) + self.expected
        self.stats.deferred = self.expected
        self.stats.kv_usage = self.cache.usage
        pages = self.cache.host_pages
        if pages.count:
            self.stats.host_usage = pages.filled
            pools = self.cache.host.values()
            self.stats.host_stores = sum(pool.stores for pool in pools)
            self.stats.host_loads = sum(pool.loads for pool in pools)
            self.stats.host_pinned = sum(pool.count - pool.available for pool in pools)
        return self.stats

    def plan(self) -> PlannedStep:
        """If it is sent, call `launched`."""
        return StepPlanner(self.roster, self._limits, self._decode_len).run()

    def launched(self, step: PlannedStep, graph: bool) -> None:
        self.cache.sent()
        self._in_flight.append(step)
        self.stats.steps += 1
        self.stats.graph_steps += graph
        self._ask_for_snapshots()

    def masks(self) -> list[RowMask]:
        """For the guided decode rows of the one step in flight."""
        (step,) = self._in_flight
        return decode_masks(self.roster, step.guided_rows)

    def update(self, result: Result) -> None:
        self._reader.read(self._in_flight.popleft(), result)
        self._ask_for_snapshots()

    def _ask_for_snapshots(self) -> None:
        """For the requests that may complete a page in a step, once that step is alone in flight.

        Only then is it known where its rows start, while the copies can still go with the very next plan. With at
        most two steps in flight, every step has such a moment.
        """
        if not self.cache.takes_snapshots or len(self._in_flight) != 1:
            return
        (step,) = self._in_flight
        columns = self.roster.columns
        page_size = self.cache.page_size
        for chunk, ticket in zip(step.plan.chunks, step.chunk_tickets, strict=True):
            end = chunk.start + chunk.size
            if end % page_size == 0 and columns.ticket[chunk.row] == ticket:
                self.cache.snapshot(self.running[chunk.row], end)
        rows = step.rows[: step.decoding]
        rows = rows[columns.ticket[rows] == step.tickets[: step.decoding]]
        boundaries = columns.max_length[rows] // page_size * page_size
        reached = boundaries >= columns.min_length[rows]
        for row, boundary in zip(rows[reached].tolist(), boundaries[reached].tolist(), strict=True):
            self.cache.snapshot(self.running[row], boundary)
