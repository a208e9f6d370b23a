"""One plan a step for all data-parallel replicas."""

import bisect
import gc
import itertools
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Constraint, Output, Outputs, Sampling, Submit, Update
from mlaserve.server.ipc.wire import (
    GRAPH_CHUNKS,
    Copies,
    GraphShape,
    Limits,
    Masks,
    Plan,
    Reachable,
    ReplicaPlan,
    Result,
)
from mlaserve.server.scheduler.balancing import Balancer
from mlaserve.server.scheduler.replica import Replica
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.split.sides import Split, open_split
from mlaserve.server.scheduler.split.surroundings import Surroundings

if TYPE_CHECKING:
    from mlaserve.server.scheduler.guides import Guide

logger = logging.getLogger(__name__)

DEPTH = 2  # steps in flight: one runs while the next is planned and sent. Snapshots rely on there being no more
# A replica with a request's prefix gets it, unless it is ahead of the least loaded by this many requests,
# plus one for each so many tokens of prefix. Otherwise one system prompt would send everything to one replica.
_SLACK_REQUESTS = 8
_TOKENS_PER_SLACK = 256


def calm_collector() -> None:
    """A step's outputs are many small objects without cycles. Left alone, the collector would walk them repeatedly."""
    gc.freeze()
    gc.set_threshold(200_000)


class Scheduler:
    def __init__(
        self, config: EngineConfig, limits: Limits, start_guide: "Callable[[Sampling], Future[Guide]] | None" = None
    ) -> None:
        assert limits.draft_lookahead <= 1, "a chunk carries only one following token"
        self.config = config
        self.limits = limits
        self._start_guide = start_guide
        self._outputs: Outputs = []
        self.replicas = [Replica(config, limits, self._outputs) for _ in range(config.data_parallel_size)]
        self.compiling: dict[int, tuple[Request, Future[Guide]]] = {}
        self._placed: dict[int, tuple[Request, Replica]] = {}
        self._results: list[deque[Result]] = [deque() for _ in self.replicas]
        self._seeds = random.Random(config.seed)
        self._constraint: Constraint | None = None  # of the latest `Submit`
        self._latest: Request | None = None
        self._owes_masks = False  # to the last plan
        self._split: Split | None = None
        self._balancer = Balancer(config, limits, self.replicas[0].stats) if limits.balanced_layers else None
        self.in_flight = 0

    def join_split(self, ranks: list[Reachable], clock: Callable[[], float] = time.monotonic) -> Split:
        """From here on, requests may have a `handoff`."""
        assert self.config.kv_transfer_config
        size = self.config.tensor_parallel_size
        contacts = {
            replica: [rank.contact for rank in ranks[index * size : (index + 1) * size]]
            for index, replica in enumerate(self.replicas)
        }
        config = self.config.kv_transfer_config
        around = Surroundings(config, ranks[0].identity, contacts, itertools.count(), clock, self._enter, self._fail)
        self._split = open_split(around)
        return self._split

    def submit(self, submit: Submit) -> None:
        if submit.same_constraint:
            submit = replace(submit, sampling=replace(submit.sampling, constraint=self._constraint))
        sampling = submit.sampling
        self._constraint = sampling.constraint
        seed = self._seeds.getrandbits(64) if sampling.seed is None else sampling.seed
        sibling = self._latest if submit.same_prompt else None
        private = not self.config.enable_prefix_caching
        request = Request(submit, seed, self.config.page_size, self.limits.draft_lookahead, sibling, private)
        self._latest = request
        if not 0 < request.prompt_length < request.final_length <= self.limits.max_model_len:
            self._fail(request, "the request does not fit the context")
        elif sampling.constraint:
            assert self._start_guide
            self.compiling[request.id] = request, self._start_guide(sampling)
        else:
            self._place(request)

    def abort(self, ids: list[int]) -> None:
        self._forget_finished()
        for request_id in ids:
            self.compiling.pop(request_id, None)  # the compile goes on, as others may wait for it
            if request_id in self._placed:
                request, replica = self._placed.pop(request_id)
                replica.roster.abort(request)
        if self._split:
            self._split.abort(ids)

    def reset_prefix_cache(self) -> None:
        for replica in self.replicas:
            replica.cache.reset()

    def plan(self) -> Plan | None:
        """None if there is nothing to do until a result or a request comes, or until `masks` has been called."""
        self._collect_guides()
        if self._split:
            self._split.advance()
        if self.in_flight >= DEPTH or self._owes_masks:
            return None
        steps = [replica.plan() for replica in self.replicas]
        tokens = [step.tokens for step in steps]
        if not any(tokens):
            return None
        plans = [step.plan for step in steps]
        sequences = [len(step.rows) for step in steps]
        graph = self._graph_for(plans, max(tokens), max(sequences))
        for replica, step in zip(self.replicas, steps, strict=True):
            replica.launched(step, graph=graph is not None)
        self.in_flight += 1
        self._owes_masks = any(step.guided_rows for step in steps)
        balancing = self._balancer.plan() if self._balancer else None
        return Plan(plans, tokens, sequences, graph, awaits_masks=self._owes_masks, balancing=balancing)

    def copies(self) -> Copies | None:
        """Call when there is no plan to carry them. Another server waits for transfers, and for a lease's copies."""
        caches = [replica.cache for replica in self.replicas]
        if not self._split or self._owes_masks or not any(cache.copies or cache.transfers for cache in caches):
            return None
        plans = [ReplicaPlan(copies=cache.copies.copy(), transfers=cache.transfers.copy()) for cache in caches]
        for cache in caches:
            cache.sent()
        return Copies(plans)

    def masks(self) -> Masks | None:
        """If the last plan awaits masks, and the tokens that they depend on have come."""
        if not self._owes_masks or self.in_flight > 1:
            return None
        self._owes_masks = False
        return Masks([replica.masks() for replica in self.replicas])

    def update(self, result: Result) -> bool:
        """Whether this result completed a step."""
        self._results[result.replica].append(result)
        if not all(self._results):
            return False
        if self._balancer and (reading := self._results[0][0].expert_load):
            self._balancer.update(reading)
        for index, (replica, results) in enumerate(zip(self.replicas, self._results, strict=True)):
            hits = replica.stats.sentinel_hits
            replica.update(results.popleft())
            if replica.stats.sentinel_hits > hits:
                logger.error(
                    "sentinel: %d request(s) in replica %d met non-finite values or a zeroed expert row, and were "
                    "failed. Run `mlaserve verify` with the same flags",
                    replica.stats.sentinel_hits - hits,
                    index,
                )
        self.in_flight -= 1
        if self._split:
            self._forget_finished()
        return True

    def take_update(self) -> Update:
        self._forget_finished()
        update = Update(self._outputs.copy(), [replica.current_stats() for replica in self.replicas])
        update.stats[0].deferred += len(self.compiling)
        update.stats[0].waiting += len(self.compiling)
        self._outputs.clear()
        return update

    def _graph_for(self, plans: list[ReplicaPlan], tokens: int, sequences: int) -> GraphShape | None:
        limits = self.limits
        mixed = any(plan.chunks for plan in plans)
        sizes = limits.token_buckets if mixed else limits.buckets
        size = tokens if mixed else sequences
        if not sizes or size > sizes[-1]:
            return None
        for chunks in (plan.chunks for plan in plans):
            pairs = sum(chunk.size * (chunk.start + chunk.size // 2) for chunk in chunks)
            if len(chunks) > GRAPH_CHUNKS or pairs > limits.graph_pairs:
                return None
        return GraphShape(sizes[bisect.bisect_left(sizes, size)], mixed)

    def _forget_finished(self) -> None:
        for output in (output for output in self._outputs if isinstance(output, Output) and output.finish):
            self._placed.pop(output.id, None)
            if self._split:
                self._split.leases.finish(output.id, sound=output.finish != "error")

    def _collect_guides(self) -> None:
        for request, future in list(self.compiling.values()):
            if not future.done():
                continue
            del self.compiling[request.id]
            if error := future.exception():
                self._fail(request, str(error))
            else:
                request.guide = future.result()
                self._place(request)

    def _place(self, request: Request) -> None:
        replica = self._choose_replica(request)
        if request.handoff:
            assert self._split
            self._split.add(request, replica)
        else:
            self._enter(request, replica)

    def _enter(self, request: Request, replica: Replica) -> None:
        replica.roster.add(request)
        self._placed[request.id] = request, replica

    def _fail(self, request: Request, reason: str) -> None:
        """For one that is in no replica."""
        self._outputs.append(Output(request.id, [], "error", error=reason))

    def _choose_replica(self, request: Request) -> Replica:
        if request.replica is not None or len(self.replicas) == 1:
            return self.replicas[request.replica or 0]
        by_load = sorted(self.replicas, key=attrgetter("load"))
        lightest = by_load[0]
        pages = {replica: replica.cache.affinity(request) for replica in by_load}
        closest = max(by_load, key=pages.__getitem__)
        slack = _SLACK_REQUESTS + pages[closest] * self.config.page_size // _TOKENS_PER_SLACK
        return closest if closest.load <= lightest.load + slack else lightest
