"""Plans the steps of one data-parallel group, and takes in their results.

A step is planned while earlier ones still run. That is safe because the device runs them in order:
a page or a row that is freed now can be handed out at once, and the results of its former owner
are dropped by their ticket. Decode rows are handled as arrays, with no loop over the requests.
"""

import itertools
import time
from collections import OrderedDict, deque
from typing import Literal, NamedTuple

import numpy as np

from mlaserve.server.config import EngineConfig
from mlaserve.server.messages import GroupStats, Logprob, Output, Start
from mlaserve.server.scheduler.pages import PagePool
from mlaserve.server.scheduler.request import Request
from mlaserve.server.wire import SAMPLE, Admit, Chunk, GroupPlan, Limits, Result

FAULT_MESSAGE = (
    "the model's result was not finite, or an expert answered with nothing but zeros; "
    "the reply was stopped rather than continued wrongly"
)


class _Flight(NamedTuple):
    """A planned step whose result has not come."""

    plan: GroupPlan
    rows: np.ndarray  # of its sequences
    tickets: np.ndarray
    chunk_tickets: list[int]


class Group:
    def __init__(self, config: EngineConfig, limits: Limits, outputs: list[Output]) -> None:
        self.limits, self.page_size, self.caching = limits, config.block_size, config.enable_prefix_caching
        self.width = 1 + config.num_speculative_tokens
        self._draft_room = max(config.num_speculative_tokens - 1, 0)  # the draft layer runs this far ahead
        self.pool, self.stats, self.outputs = PagePool(limits.pages), GroupStats(), outputs
        self.waiting: OrderedDict[int, Request] = OrderedDict()  # by id; a dict's first item is slow to find
        self.running: dict[int, Request] = {}  # by row, in order of admission
        self.guided: dict[int, Request] = {}  # running, and in need of a mask for each step
        self._preempted: deque[Request] = deque()
        self._prefilling: dict[int, Request] = {}  # running, with known tokens still to plan
        self._unwritten: dict[bytes, Request] = {}  # keys of pages that a running request is about to write
        self._flights: deque[_Flight] = deque()
        self._free_rows = list(range(limits.max_seqs - 1, -1, -1))
        self._next_ticket = itertools.count(1)

        def column(fill: int = 0) -> np.ndarray:
            return np.full(limits.max_seqs, fill, np.int64)

        self._ticket = column()  # new with each admission; 0: the row is free
        self._decoding = np.zeros(limits.max_seqs, bool)
        self._least, self._most = column(), column()  # bounds on the device's length, once the plans so far have run
        self._limit, self._room = column(), column()  # positions that it may ever need; that its pages hold
        self._alternatives = column(-1)  # logprobs wanted

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting) + len(self._preempted)

    def prefix_pages(self, request: Request) -> int:
        """How many leading pages this group has, or is about to."""
        keys = request.page_keys() if self.caching else []
        cached = len(self.pool.find(keys))
        return cached + sum(1 for _ in itertools.takewhile(self._unwritten.__contains__, keys[cached:]))

    def abort(self, request: Request) -> None:
        if request.row >= 0:
            self._vacate(request)
        elif not self.waiting.pop(request.id, None):
            self._preempted.remove(request)

    def current_stats(self) -> GroupStats:
        self.stats.running, self.stats.waiting = len(self.running), self.load - len(self.running)
        self.stats.kv_usage = 1 - self.pool.available / self.pool.count
        return self.stats

    def plan(self) -> tuple[GroupPlan, int, int]:
        """The next step, with its numbers of tokens and of sequences. If it is sent, call `launched`."""
        plan, pages = GroupPlan(), list[tuple[int, int, int]]()
        preemptions = self.stats.preemptions
        for request in [request for request in self.guided.values() if self._decoding[request.row]]:
            self._mask(request, plan)
        rows = self._decode_rows(pages)
        budget = self.limits.max_tokens - len(rows) * self.width
        for request in list(self._prefilling.values()):
            budget -= self._chunk(request, budget, plan)
        while budget and preemptions == self.stats.preemptions and (admitted := self._admit(plan, pages)):
            budget -= self._chunk(admitted, budget, plan)
            if admitted.row < 0:  # its guide failed, and a plan must not give one row to two requests
                break

        plan.decode = rows.astype(np.int32).tobytes()
        plan.pages = np.array([entry for entry in pages if self._ticket[entry[0]]], np.int32).tobytes()
        if sampling := [chunk.row for chunk in plan.chunks if chunk.following == SAMPLE]:
            rows = np.concatenate([rows, sampling])
        wanted = np.flatnonzero(self._alternatives[rows] >= 0)
        plan.logprobs = list(zip(wanted.tolist(), self._alternatives[rows[wanted]].tolist(), strict=True))
        self._planned = _Flight(plan, rows, self._ticket[rows], [self._ticket[chunk.row] for chunk in plan.chunks])
        return plan, self.limits.max_tokens - budget, len(rows)

    def launched(self, graph: bool) -> None:
        self._flights.append(self._planned)
        self.stats.steps += 1
        self.stats.graph_steps += graph

    def _decode_rows(self, pages: list[tuple[int, int, int]]) -> np.ndarray:
        """Give every decoding request room for its step. Where pages run out, the latest to be admitted yield."""
        rows = np.flatnonzero(self._decoding & (self._least < self._limit))
        needed = np.minimum(self._most[rows] + self.width + self._draft_room, self._limit[rows])
        short = needed > self._room[rows]
        for row, positions in zip(rows[short].tolist(), needed[short].tolist(), strict=True):
            while (request := self.running.get(row)) and len(request.pages) * self.page_size < positions:
                if self.pool.available:
                    pages.append((row, len(request.pages), page := self.pool.take()))
                    request.pages.append(page)
                    self._room[row] += self.page_size
                else:
                    self._preempted.appendleft(victim := next(reversed(self.running.values())))
                    self._vacate(victim)
                    self.stats.preemptions += 1
        rows = rows[self._decoding[rows]]
        self._least[rows] += 1
        self._most[rows] += self.width
        return rows

    def _admit(self, plan: GroupPlan, pages: list[tuple[int, int, int]]) -> Request | None:
        """Start the first request in line, with pages for all its known tokens, if it fits."""
        request = self._preempted[0] if self._preempted else next(iter(self.waiting.values()), None)
        if request is None or not self._free_rows:
            return None
        keys = request.page_keys() if self.caching else []
        shareable = [] if request.scores_prompt else keys
        hits = self.pool.find(shareable)
        if len(hits) < len(shareable) and shareable[len(hits)] in self._unwritten:
            return None  # waiting a step for those pages is cheaper than computing them twice
        limit = request.final_length - 1
        count = -(-min(len(request.tokens) + self._draft_room, limit) // self.page_size)
        headroom = -(-len(self.running) // 4)  # or the running requests would soon evict it again
        if count - len(hits) + self.pool.cost_of_holding(hits) + headroom > self.pool.available:
            return None

        if self._preempted:
            self._preempted.popleft()
        else:
            del self.waiting[request.id]
            request.queued_seconds = time.monotonic() - request.arrived
            request.cached_tokens = len(hits) * self.page_size
            self.stats.prefix_queries += len(request.tokens) if self.caching else 0
            self.stats.prefix_hits += request.cached_tokens
        self.pool.hold(hits)
        request.pages = hits + [self.pool.take() for _ in range(count - len(hits))]
        request.published, request.planned = len(hits), len(hits) * self.page_size
        request.row = row = self._free_rows.pop()
        self.running[row] = self._prefilling[row] = request
        if request.guide:
            self.guided[row] = request
        self._unwritten.update((key, request) for key in keys[len(hits) :])
        sampling = request.sampling
        self._ticket[row], self._limit[row], self._room[row] = next(self._next_ticket), limit, count * self.page_size
        self._alternatives[row] = -1 if sampling.logprobs is None else sampling.logprobs
        penalized = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        history = request.tokens.tobytes() if penalized else b""
        plan.admits.append(Admit(row, request.prompt_length, sampling, request.seed, history))
        pages += ((row, index, page) for index, page in enumerate(request.pages))
        return request

    def _chunk(self, request: Request, budget: int, plan: GroupPlan) -> int:
        start, row, known = request.planned, request.row, len(request.tokens)
        request.planned = end = min(start + budget, known)
        if end == start or (end == known and request.guide and not self._mask(request, plan)):
            return 0
        if end == known:
            del self._prefilling[row]
            self._decoding[row], self._least[row], self._most[row] = True, end, end
        following = SAMPLE if end == known else request.tokens[end]
        scores = request.sampling.prompt_logprobs if request.scores_prompt else None
        plan.chunks.append(Chunk(row, start, request.tokens[start:end].tobytes(), following, scores))
        return end - start

    def _mask(self, request: Request, plan: GroupPlan) -> bool:
        """False if the guide failed, which ends the request."""
        assert request.guide
        try:
            mask = request.guide.mask() if request.guide.active else None
        except ValueError as error:
            self._fail(request, str(error))
            return False
        if not request.guide.active and mask is None:
            request.guide = None
            del self.guided[request.row]
        elif mask is None and self.width > 1:
            mask = b""  # allows every token but no drafts, which could run past the point where masking starts
        plan.masks.append((request.row, mask))
        return True

    def update(self, result: Result) -> None:
        flight = self._flights.popleft()
        chunks = zip(flight.plan.chunks, flight.chunk_tickets, result.faulty, result.prompt_logprobs, strict=True)
        for chunk, ticket, faulty, scores in chunks:
            if self._ticket[chunk.row] != ticket:
                continue
            request = self.running[chunk.row]
            request.prompt_logprobs += scores
            if faulty:
                self._fault(request)
            elif chunk.following != SAMPLE:
                self._publish(request, chunk.start + chunk.size)

        samples = np.frombuffer(result.samples, np.int32).reshape(len(flight.rows), 2 + self.width)
        alive = self._ticket[flight.rows] == flight.tickets
        if self.width > 1:
            self._settle_drafts(flight, samples[:, 0], alive)
        logprobs = {index: scores for (index, _), scores in zip(flight.plan.logprobs, result.logprobs, strict=True)}
        rows, kept, tokens = flight.rows.tolist(), samples[:, 0].tolist(), samples[:, 2:].tolist()
        for index in np.flatnonzero(alive).tolist():
            self._extend(self.running[rows[index]], tokens[index][: kept[index]], logprobs.get(index))

    def _settle_drafts(self, flight: _Flight, kept: np.ndarray, alive: np.ndarray) -> None:
        decoded = np.flatnonzero(alive[: len(flight.plan.decode) // 4])
        rows, accepted = flight.rows[decoded], kept[decoded] - 1
        self._least[rows] += accepted
        self._most[rows] -= self.width - 1 - accepted
        self.stats.drafts += len(rows)
        self.stats.draft_tokens += len(rows) * (self.width - 1)
        self.stats.accepted_tokens += int(accepted.sum())

    def _extend(self, request: Request, tokens: list[int], logprobs: list[Logprob] | None) -> None:
        known, start = request.tokens, None
        if len(known) == request.prompt_length:
            scores = request.prompt_logprobs if request.scores_prompt else None
            start = Start(request.cached_tokens, request.queued_seconds, scores)
        finish: Literal["stop", "length"] | None = None
        for count, token in enumerate(tokens, 1):
            if token < 0:
                return self._fault(request)
            known.append(token)
            if token in request.stop_ids or len(known) == request.final_length:
                finish = "stop" if token in request.stop_ids else "length"
                tokens, logprobs = tokens[:count], logprobs and logprobs[:count]
                break
            if request.guide:
                try:
                    request.guide.advance(token)
                except ValueError as error:
                    return self._fail(request, str(error))
        self.outputs.append(Output(request.id, tokens, finish, logprobs, start))
        if len(known) > (request.published + 1) * self.page_size:
            self._publish(request, len(known) - 1)
        if finish:
            self._vacate(request)

    def _publish(self, request: Request, written: int) -> None:
        first, request.published = request.published, written // self.page_size
        for index in range(first, request.published if self.caching else 0):
            key = request.page_keys()[index]
            self.pool.publish(request.pages[index], key)
            self._unwritten.pop(key, None)

    def _fault(self, request: Request) -> None:
        self.stats.sentinel_hits += 1
        self.pool.withdraw(request.pages)  # the cause may lie in a page that was sound when it was published
        self._fail(request, FAULT_MESSAGE)

    def _fail(self, request: Request, reason: str) -> None:
        self.outputs.append(Output(request.id, [], "error", error=reason))
        self._vacate(request)

    def _vacate(self, request: Request) -> None:
        row, request.row = request.row, -1
        del self.running[row]
        self._prefilling.pop(row, None)
        self.guided.pop(row, None)
        for key in request.page_keys()[request.published :] if self.caching else ():
            if self._unwritten.get(key) is request:
                del self._unwritten[key]
        self.pool.release(request.pages)
        request.pages, request.prompt_logprobs = [], []
        self._ticket[row], self._decoding[row] = 0, False
        self._free_rows.append(row)
