"""Plans the steps of one data-parallel replica, and takes in their results.

A step is planned while earlier ones still run. That is safe because the device runs them in order:
a page or a row that is freed now can be handed out at once, and the results of its former owner
are dropped by their ticket. Decode rows are handled as arrays, with no loop over the requests.
"""

import itertools
import time
from array import array
from collections import deque
from typing import Literal, NamedTuple

import numpy as np

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Output, ReplicaStats, Start, TokenLogprob
from mlaserve.server.ipc.wire import SAMPLE, Admit, Chunk, Limits, ReplicaPlan, Result
from mlaserve.server.scheduler.pages import PagePool
from mlaserve.server.scheduler.policy import RANK, Policy
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.waiting import WaitingQueue

FAULT_MESSAGE = (
    "the model's result was not finite, or an expert answered with nothing but zeros; "
    "the reply was stopped rather than continued wrongly"
)

# Masks are computed between two steps, while every request waits. Those of one grammar that are slow get only so much
# time a step, and its other requests sit the step out.
SLOW_MASK_SECONDS = 0.002
SLOW_MASKS_SECONDS = 0.02
LOGPROBS_AT_ONCE = 2**18  # of a prompt; more than these are sent ahead of its first token


class _PlanDraft:
    """A step while it is being planned."""

    def __init__(self) -> None:
        self.plan = ReplicaPlan()
        self.pages: list[tuple[int, int, int]] = []  # as `ReplicaPlan.pages`
        self.tokens = 0
        self.slow_masks: dict[str | None, float] = {}  # seconds, by grammar


class _Flight(NamedTuple):
    """A planned step whose result has not come."""

    plan: ReplicaPlan
    rows: np.ndarray  # of its sequences
    tickets: np.ndarray
    chunk_tickets: list[int]


class Replica:
    def __init__(self, config: EngineConfig, limits: Limits, outputs: list[Output]) -> None:
        self.limits = limits
        self.page_size = config.block_size
        self.caching = config.enable_prefix_caching
        self.decode_len = 1 + config.num_speculative_tokens
        self._draft_room = max(config.num_speculative_tokens - 1, 0)  # the draft layer runs this far ahead
        self.pool = PagePool(limits.pages)
        self.stats = ReplicaStats()
        self.outputs = outputs
        self.stats.accepted_by_position = [0] * config.num_speculative_tokens
        self.waiting = WaitingQueue()
        self.running: dict[int, Request] = {}  # by row, in order of admission
        self.guided: dict[int, Request] = {}  # running, and in need of a mask for each step
        self._policy = Policy(config, limits, self.running)
        self._prefilling: dict[int, Request] = {}  # running, with known tokens still to plan
        self._unwritten: dict[bytes, Request] = {}  # keys of pages that a running request is about to write
        self._flights: deque[_Flight] = deque()
        self._free_rows = list(range(limits.max_seqs - 1, -1, -1))
        self._next_ticket = itertools.count(1)
        self._arrivals = itertools.count()

        def column(fill: int = 0) -> np.ndarray:
            return np.full(limits.max_seqs, fill, np.int64)

        self._ticket = column()  # new with each admission; 0: the row is free
        self._decoding = np.zeros(limits.max_seqs, bool)
        self._least, self._most = column(), column()  # bounds on the device's length, once the plans so far have run
        self._limit, self._room = column(), column()  # positions that it may ever need; that its pages hold
        self._alternatives = column(-1)  # logprobs wanted

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    def prefix_pages(self, request: Request) -> int:
        """How many leading pages this replica has, or is about to."""
        keys = request.page_keys() if self.caching else []
        cached = len(self.pool.find(keys))
        return cached + sum(1 for _ in itertools.takewhile(self._unwritten.__contains__, keys[cached:]))

    def add(self, request: Request) -> None:
        request.rank = (request.priority, next(self._arrivals))
        self._enqueue(request)

    def abort(self, request: Request) -> None:
        if request.row >= 0:
            self._vacate(request)
        else:
            self.waiting.remove(request)

    def current_stats(self) -> ReplicaStats:
        self.stats.running = len(self.running)
        self.stats.waiting = len(self.waiting)
        self.stats.kv_usage = 1 - self.pool.available / self.pool.count
        return self.stats

    def plan(self) -> tuple[ReplicaPlan, int, int]:
        """The next step, with its numbers of tokens and of sequences. If it is sent, call `launched`."""
        step = _PlanDraft()
        if self.waiting.first:
            self._admit_overtakers(step)  # first, because it may take a row from a request that decodes
        preemptions = self.stats.preemptions
        rows = self._decode_rows(step, resting=self._mask_decoding(step) if self.guided else [])
        step.tokens = len(rows) * self.decode_len
        if self._prefilling or self.waiting.first:
            for request, size in self._divide_budget(step, admits=preemptions == self.stats.preemptions).items():
                self._chunk(request, size, step)

        plan = step.plan
        plan.decode = rows.astype(np.int32).tobytes()
        pages = [entry for entry in step.pages if entry[0] in self.running]  # some may have lost their rows again
        plan.pages = array("i", itertools.chain.from_iterable(pages)).tobytes()
        if sampling := [chunk.row for chunk in plan.chunks if chunk.following == SAMPLE]:
            rows = np.concatenate([rows, sampling])
        wanted = np.flatnonzero(self._alternatives[rows] >= 0)
        plan.logprobs = list(zip(wanted.tolist(), self._alternatives[rows[wanted]].tolist(), strict=True))
        self._planned = _Flight(plan, rows, self._ticket[rows], [self._ticket[chunk.row] for chunk in plan.chunks])
        return plan, step.tokens, len(rows)

    def launched(self, graph: bool) -> None:
        self._flights.append(self._planned)
        self.stats.steps += 1
        self.stats.graph_steps += graph

    def _decode_rows(self, step: _PlanDraft, resting: list[int]) -> np.ndarray:
        """Give every decoding request room for its step. Where pages run out, some request yields."""
        ready = self._decoding & (self._least < self._limit)
        if resting:
            ready[resting] = False
        rows = np.flatnonzero(ready)
        needed = np.minimum(self._most[rows] + self.decode_len + self._draft_room, self._limit[rows])
        short = np.flatnonzero(needed > self._room[rows])
        preemptions = self.stats.preemptions
        for row, positions in zip(rows[short].tolist(), needed[short].tolist(), strict=True):
            while (request := self.running.get(row)) and len(request.pages) * self.page_size < positions:
                if self.pool.available:
                    step.pages.append((row, len(request.pages), page := self.pool.take()))
                    request.pages.append(page)
                    self._room[row] = len(request.pages) * self.page_size
                else:
                    self._preempt(self._policy.victim())
        if self.stats.preemptions > preemptions:
            rows = rows[self._decoding[rows]]
        self._least[rows] += 1
        self._most[rows] += self.decode_len
        return rows

    def _divide_budget(self, step: _PlanDraft, admits: bool) -> dict[Request, int]:
        """The size of each chunk: first what is reserved for overtakers, then the rest in the order of the line."""
        budget = self.limits.max_tokens - step.tokens
        cap = self._policy.chunk_cap(self.load)
        prefilling = sorted(self._prefilling.values(), key=RANK)
        sizes = self._policy.reserve(prefilling, self.waiting.first, budget, cap)
        budget -= sum(sizes.values())
        prefilling.reverse()
        while budget:
            request = self.waiting.first if admits else None
            if request and (not prefilling or request.rank < prefilling[-1].rank):
                admits = self._admit(request, step)
                if not admits:
                    continue
            elif prefilling:
                request = prefilling.pop()
            else:
                break
            reserved = sizes.get(request, 0)
            sizes[request] = min(reserved + budget, request.remaining, cap)
            budget -= sizes[request] - reserved
        return sizes

    def _admit_overtakers(self, step: _PlanDraft) -> None:
        for line in self.waiting.lines():  # small fanouts come first, so none of these is another's victim
            while line and self.waiting.first:
                request = line[0]
                if not self._policy.overtakes(request, self.waiting.first, self._prefilling.values()):
                    break
                if not self._admit_out_of_turn(request, self.waiting.first, step):
                    break

    def _admit_out_of_turn(self, request: Request, first: Request, step: _PlanDraft) -> bool:
        crowded = self._policy.is_crowded_out(request)
        if not (self._free_rows or crowded):
            return False
        if request is not first and not self._leaves_room(request, first):
            return False
        return self._admit(request, step, self._policy.crowding_victim(request) if crowded else None)

    def _leaves_room(self, request: Request, first: Request) -> bool:
        """Whether the first in line can start now, or else once the requests older than it have ended."""
        pages = self._pages_for(request) + self._pages_for(first) + self._headroom()
        if len(self._free_rows) > 1 and pages <= self.pool.available:
            return True
        younger = [other for other in self.running.values() if other.rank > first.rank]
        leaves_rows = len(self._free_rows) > 1 or 2 * (len(younger) + 1) <= self.limits.max_seqs
        return leaves_rows and pages + sum(len(other.pages) for other in younger) <= self.pool.count

    def _pages_for(self, request: Request) -> int:
        return -(-min(len(request.tokens) + self._draft_room, request.final_length - 1) // self.page_size)

    def _headroom(self) -> int:
        """Pages that an admission leaves free, or the running requests would soon evict it again."""
        return -(-len(self.running) // 4)

    def _admit(self, request: Request, step: _PlanDraft, victim: Request | None = None) -> bool:
        """Start a request, with pages for all its known tokens, if it fits. `victim` yields if that makes it fit."""
        if not (self._free_rows or victim):
            return False
        keys = request.page_keys() if self.caching else []
        shareable = [] if request.scores_prompt else keys
        hits = self.pool.find(shareable)
        if len(hits) < len(shareable) and shareable[len(hits)] in self._unwritten:
            return False  # waiting a step for those pages is cheaper than computing them twice
        count = self._pages_for(request)
        lacking = count - len(hits) + self.pool.cost_of_holding(hits) - self.pool.available
        if not victim:
            if lacking + self._headroom() > 0:
                return False
        elif lacking > 0 or not self._free_rows:
            if lacking > self.pool.gain_of_releasing(list(set(victim.pages) - set(hits))):
                return False
            self._preempt(victim)

        self.waiting.remove(request)
        if request.queued_seconds is None:
            request.queued_seconds = time.monotonic() - request.arrived
            request.cached_tokens = len(hits) * self.page_size
            self.stats.prefix_queries += len(request.tokens) if self.caching else 0
            self.stats.prefix_hits += request.cached_tokens
        self.pool.hold(hits)
        request.pages = hits + self.pool.take_many(count - len(hits))
        request.published = len(hits)
        request.planned = len(hits) * self.page_size
        self._unwritten.update(dict.fromkeys(keys[len(hits) :], request))
        self._occupy(request, step)
        return True

    def _occupy(self, request: Request, step: _PlanDraft) -> None:
        request.row = row = self._free_rows.pop()
        self.running[row] = self._prefilling[row] = request
        self._policy.started(request)
        if request.guide:
            self.guided[row] = request
        sampling = request.sampling
        self._ticket[row] = next(self._next_ticket)
        self._limit[row] = request.final_length - 1
        self._room[row] = len(request.pages) * self.page_size
        self._alternatives[row] = -1 if sampling.logprobs is None else sampling.logprobs
        penalized = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        history = request.tokens.tobytes() if penalized else b""
        step.plan.admits.append(Admit(row, request.prompt_length, sampling, request.seed, history))
        step.pages += zip(itertools.repeat(row), itertools.count(), request.pages)

    def _preempt(self, request: Request) -> None:
        self._vacate(request)
        self._enqueue(request)
        self.stats.preemptions += 1

    def _enqueue(self, request: Request) -> None:
        request.planned = 0
        if self.caching and not request.scores_prompt and self._policy.is_long(request):
            request.planned = len(self.pool.find(request.page_keys())) * self.page_size  # so it may be short after all
        self.waiting.add(request)

    def _chunk(self, request: Request, size: int, step: _PlanDraft) -> None:
        start = request.planned
        end = start + size
        row = request.row
        if end < len(request.tokens):
            following = request.tokens[end]
        else:
            # Nobody rests in a step without tokens: it would not be sent, and its admissions would be lost.
            if request.guide and ((step.tokens and self._must_rest(request, step)) or not self._mask(request, step)):
                return
            following = SAMPLE
            del self._prefilling[row]
            self._decoding[row] = True
            self._least[row] = self._most[row] = end
        scores = request.sampling.prompt_logprobs if request.scores_prompt else None
        step.plan.chunks.append(Chunk(row, start, request.tokens[start:end].tobytes(), following, scores))
        step.tokens += size
        request.planned = end

    def _mask_decoding(self, step: _PlanDraft) -> list[int]:
        """Returns the rows that sit this step out. They are the first to get their masks for the next."""
        resting = []
        for row, request in list(self.guided.items()):
            if not self._decoding[row]:
                continue
            if self._must_rest(request, step):
                resting.append(row)
            else:
                self.guided[row] = self.guided.pop(row)
                self._mask(request, step)
        step.slow_masks.clear()  # first tokens have an allowance of their own, or they would never get a turn
        return resting

    def _must_rest(self, request: Request, step: _PlanDraft) -> bool:
        return step.slow_masks.get(request.grammar, 0) > SLOW_MASKS_SECONDS

    def _mask(self, request: Request, step: _PlanDraft) -> bool:
        """False if the guide failed, which ends the request."""
        assert request.guide
        began = time.thread_time()
        try:
            mask = request.guide.mask() if request.guide.active else None
        except ValueError as error:
            self._fail(request, str(error))
            return False
        finally:
            if (seconds := time.thread_time() - began) > SLOW_MASK_SECONDS:
                step.slow_masks[request.grammar] = step.slow_masks.get(request.grammar, 0) + seconds
        if not request.guide.active and mask is None:
            request.guide = None
            del self.guided[request.row]
        elif mask is None and self.decode_len > 1:
            mask = b""  # allows every token but no drafts, which could run past the point where masking starts
        step.plan.masks.append((request.row, mask))
        return True

    def update(self, result: Result) -> None:
        flight = self._flights.popleft()
        chunks = zip(flight.plan.chunks, flight.chunk_tickets, result.faulty, result.prompt_logprobs, strict=True)
        for chunk, ticket, faulty, scores in chunks:
            if self._ticket[chunk.row] != ticket:
                continue
            request = self.running[chunk.row]
            if scores:
                self._take_scores(request, scores[request.scored - chunk.start :])  # a preempted one has had some
            if faulty:
                self._fault(request)
            elif chunk.following != SAMPLE:
                self._publish(request, chunk.start + chunk.size)

        samples = np.frombuffer(result.samples, np.int32).reshape(len(flight.rows), 2 + self.decode_len)
        alive = self._ticket[flight.rows] == flight.tickets
        if self.decode_len > 1:
            self._settle_drafts(flight, samples[:, 0], alive)
        logprobs = {index: scores for (index, _), scores in zip(flight.plan.logprobs, result.logprobs, strict=True)}
        rows = flight.rows.tolist()
        kept = samples[:, 0].tolist()
        tokens = samples[:, 2:].tolist()
        for index in np.flatnonzero(alive).tolist():
            self._extend(self.running[rows[index]], tokens[index][: kept[index]], logprobs.get(index))

    def _take_scores(self, request: Request, scores: list[TokenLogprob]) -> None:
        request.scored += len(scores)
        request.prompt_logprobs += scores
        if len(request.prompt_logprobs) * (1 + (request.sampling.prompt_logprobs or 0)) > LOGPROBS_AT_ONCE:
            self.outputs.append(Output(request.id, [], prompt_logprobs=request.prompt_logprobs))
            request.prompt_logprobs = []

    def _settle_drafts(self, flight: _Flight, kept: np.ndarray, alive: np.ndarray) -> None:
        decoded = np.flatnonzero(alive[: len(flight.plan.decode) // 4])
        rows = flight.rows[decoded]
        accepted = kept[decoded] - 1
        self._least[rows] += accepted
        self._most[rows] -= self.decode_len - 1 - accepted
        self.stats.drafts += len(rows)
        self.stats.draft_tokens += len(rows) * (self.decode_len - 1)
        self.stats.accepted_tokens += int(accepted.sum())
        for position in range(self.decode_len - 1):
            self.stats.accepted_by_position[position] += int(np.count_nonzero(accepted > position))

    def _extend(self, request: Request, tokens: list[int], logprobs: list[TokenLogprob] | None) -> None:
        known = request.tokens
        start = None
        if len(known) == request.prompt_length:
            scores = request.prompt_logprobs if request.scores_prompt else None
            start = Start(request.cached_tokens, request.queued_seconds or 0.0, scores)
        finish: Literal["stop", "length"] | None = None
        for count, token in enumerate(tokens, 1):
            if token < 0:
                return self._fault(request)
            known.append(token)
            if token in request.stop_ids or len(known) == request.final_length:
                finish = "stop" if token in request.stop_ids else "length"
                tokens = tokens[:count]
                logprobs = logprobs and logprobs[:count]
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
        first = request.published
        request.published = written // self.page_size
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
        row = request.row
        request.row = -1
        del self.running[row]
        self._policy.stopped(request)
        self._prefilling.pop(row, None)
        self.guided.pop(row, None)
        for key in request.page_keys()[request.published :] if self.caching else ():
            if self._unwritten.get(key) is request:
                del self._unwritten[key]
        self.pool.release(request.pages)
        request.pages = []
        self._ticket[row] = 0
        self._decoding[row] = False
        self._free_rows.append(row)
