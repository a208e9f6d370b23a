"""One replica's requests, waiting or running, and the moves between the two."""

import itertools
import time

import numpy as np

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Output, Outputs, ReplicaStats
from mlaserve.server.ipc.wire import Limits
from mlaserve.server.scheduler.cache import CacheManager, PrefixMatch
from mlaserve.server.scheduler.policy import Policy
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.waiting import WaitingQueue

NO_LOGPROBS = -1


class RowColumns:
    """What a step needs to know of each row, as arrays, so that planning it takes no loop over the decode rows."""

    def __init__(self, rows: int, most_recent: int) -> None:
        self.ticket = np.zeros(rows, np.int64)  # new with each admission; 0: the row is free
        self.decoding = np.zeros(rows, bool)  # all its known tokens are planned
        self.min_length = np.zeros(rows, np.int64)  # bounds on the device's length, once the plans so far have run
        self.max_length = np.zeros(rows, np.int64)
        self.limit = np.zeros(rows, np.int64)  # positions that it may ever need
        self.room = np.zeros(rows, np.int64)  # positions that its pages hold
        self.alternatives = np.full(rows, NO_LOGPROBS, np.int64)  # to report beside each token
        self.request_id = np.zeros(rows, np.int64)
        self.until_event = np.zeros(rows, np.int64)  # fewer tokens than these neither end it nor complete a page
        self.recent = np.zeros((rows, most_recent), np.int32)  # those since its last event, which its request lacks
        self.recent_count = np.zeros(rows, np.int64)


class Roster:
    def __init__(self, config: EngineConfig, limits: Limits, cache: CacheManager, outputs: Outputs) -> None:
        self.cache = cache
        self.outputs = outputs
        self.stats = ReplicaStats(accepted_by_position=[0] * config.num_speculative_tokens)
        self.waiting = WaitingQueue()
        self.running: dict[int, Request] = {}  # by row, like the next two; in order of admission
        self.prefilling: dict[int, Request] = {}  # running, with known tokens still to plan
        self.guided: dict[int, Request] = {}  # running, and in need of a mask for each step
        self.is_stop = np.zeros(1, bool)  # by token: any request so far would stop on it; past the end, none
        self.free_rows = list(range(cache.max_running - 1, -1, -1))
        self.columns = RowColumns(cache.max_running, cache.page_size + config.num_speculative_tokens)
        self.policy = Policy(config, limits, self.running)
        self._tickets = itertools.count(1)
        self._arrivals = itertools.count()

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, request: Request) -> None:
        request.rank = (request.priority, next(self._arrivals))
        self._enqueue(request)

    def start(self, request: Request, match: PrefixMatch) -> None:
        """From waiting to running. There must be a row, and no shortfall of pages."""
        self.waiting.remove(request)
        self.cache.reserve(request, match)
        request.planned = len(match.pages) * self.cache.page_size
        if request.queued_seconds is None:
            request.queued_seconds = time.monotonic() - request.arrived
            self._count_hit(request, match)

        row = request.row = self.free_rows.pop()
        self.running[row] = request
        self.prefilling[row] = request
        if request.guide:
            self.guided[row] = request
        self.policy.started(request)
        logprobs = request.sampling.logprobs
        self.columns.ticket[row] = next(self._tickets)
        self.columns.limit[row] = request.final_length - 1
        self.columns.room[row] = len(request.pages) * self.cache.page_size
        self.columns.alternatives[row] = NO_LOGPROBS if logprobs is None else logprobs
        self.columns.request_id[row] = request.id
        self.columns.until_event[row] = 0  # its first token is one
        self._note_stops(request)

    def start_decoding(self, request: Request) -> None:
        """Its last chunk is planned."""
        row = request.row
        del self.prefilling[row]
        self.columns.decoding[row] = True
        self.columns.min_length[row] = len(request.tokens)
        self.columns.max_length[row] = len(request.tokens)

    def catch_up(self, request: Request) -> None:
        """Complete a running request's tokens."""
        columns = self.columns
        row = request.row
        request.tokens.frombytes(columns.recent[row, : columns.recent_count[row]].tobytes())
        columns.recent_count[row] = 0

    def preempt(self, request: Request) -> None:
        self.vacate(request)
        self._enqueue(request)
        self.stats.preemptions += 1

    def abort(self, request: Request) -> None:
        if request.row >= 0:
            self.vacate(request)
        else:
            self.waiting.remove(request)

    def fail(self, request: Request, reason: str) -> None:
        self.outputs.append(Output(request.id, [], "error", error=reason))
        self.vacate(request)

    def vacate(self, request: Request) -> None:
        """Its results from the steps in flight will be dropped, by their ticket."""
        self.catch_up(request)
        row = request.row
        request.row = -1
        del self.running[row]
        self.prefilling.pop(row, None)
        self.guided.pop(row, None)
        self.policy.stopped(request)
        self.cache.release(request)
        self.columns.ticket[row] = 0
        self.columns.decoding[row] = False
        self.free_rows.append(row)

    def _count_hit(self, request: Request, match: PrefixMatch) -> None:
        """As in vLLM, the device's hits and the host's count apart."""
        on_device = max(len(match.resident) - request.prefetched_pages, 0) * self.cache.page_size
        request.cached_tokens = request.planned
        request.external_tokens = request.planned - on_device
        self.stats.prefix_queries += len(request.tokens) if self.cache.caching else 0
        self.stats.prefix_hits += on_device
        self.stats.external_queries += len(request.tokens) - on_device if self.cache.host_pages.count else 0
        self.stats.external_hits += request.external_tokens

    def _note_stops(self, request: Request) -> None:
        if request.stop_ids:
            missing = max(request.stop_ids) + 2 - len(self.is_stop)
            if missing > 0:
                self.is_stop = np.pad(self.is_stop, (0, missing))
            self.is_stop[list(request.stop_ids)] = True

    def _enqueue(self, request: Request) -> None:
        request.planned = 0
        if self.policy.is_long(request):  # with its prefix hit, it may be short after all
            request.planned = len(self.cache.match(request).pages) * self.cache.page_size
        self.waiting.add(request)
