"""The decode side: brings a request's state into host memory, and only then lets the request join its replica.

A pull waits at the gate, is claimed, is read, and at last keeps its blocks pinned until the request has started. Blocks
that are being read into have no key, so nothing can hit them before every rank has found its checksums right.
"""

import logging
from dataclasses import dataclass, field
from functools import partial

from mlaserve.server.ipc.messages import Address
from mlaserve.server.ipc.wire import MOST_PULLS, Pool, Pull, Report
from mlaserve.server.process.nodes import PULSE_SECONDS, SILENCE_SECONDS
from mlaserve.server.scheduler.cache import Pinned
from mlaserve.server.scheduler.replica import Replica
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.split.gate import Gate
from mlaserve.server.scheduler.split.protocol import (
    NO_LEASE,
    Answer,
    Claim,
    Granted,
    Question,
    Refused,
    Release,
    Renew,
    prompt_digest,
)
from mlaserve.server.scheduler.split.surroundings import Surroundings

logger = logging.getLogger(__name__)

MOST_PEERS = 256  # at once; each takes a socket
_SECONDS_PER_TOKEN = 0.001  # that a pull may take, beyond a lease's length: some 50 MB/s


@dataclass(eq=False)
class _Pull:
    request: Request
    replica: Replica
    address: Address
    ticket: str
    prompt: bytes  # its digest
    pinned: Pinned | None = None  # what this server has of the prompt; None: still at the gate
    started: float = 0.0
    deadline: float = float("inf")
    targets: dict[Pool, list[int]] = field(default_factory=dict)  # once it is being read
    pages: int = 0  # how far the state will then reach
    reports: list[Report] = field(default_factory=list)

    @property
    def awaits_grant(self) -> bool:
        return self.pinned is not None and not self.targets


@dataclass
class _Peer:
    renewed: float = float("-inf")
    asked: float = float("inf")  # when the first question went that has had no answer since
    pulls: dict[int, _Pull] = field(default_factory=dict)  # the open ones, by the request's id


class Pulls:
    def __init__(self, around: Surroundings) -> None:
        self.questions: list[tuple[Address, Question]] = []  # to be sent
        self.peers: dict[Address, _Peer] = {}
        self._around = around
        self._gates = {replica: Gate(replica, around.config.sides, MOST_PULLS) for replica in around.contacts}
        self._open: dict[int, _Pull] = {}  # by the request's id, which has not joined its replica yet
        self._active: dict[int, _Pull] = {}  # those of them that have passed the gate
        self._reading: dict[int, _Pull] = {}  # by the order's id. Its request may have gone
        self._delivered: dict[int, _Pull] = {}  # by the request's id, which waits in its replica

    def add(self, request: Request, replica: Replica) -> None:
        assert request.handoff and request.handoff.peer
        if not request.prompt_pages:
            return self._around.enter(request, replica)
        pull = _Pull(request, replica, request.handoff.peer, request.handoff.ticket, prompt_digest(request))
        if pull.address not in self.peers and len(self.peers) == MOST_PEERS:
            return self._give_up(pull, f"{MOST_PEERS} other prefill servers are being pulled from")
        self._open[request.id] = pull
        self.peers.setdefault(pull.address, _Peer()).pulls[request.id] = pull
        replica.expected += 1
        self._gates[replica].add(request)

    def advance(self) -> None:
        now = self._around.clock()
        for address, peer in list(self.peers.items()):
            if now > peer.asked + SILENCE_SECONDS:
                self.hear(address, Refused(None, f"it has not answered for {SILENCE_SECONDS} s"))
            elif now > peer.renewed + min(PULSE_SECONDS, self._around.config.lease_seconds / 4):
                peer.renewed = now
                self._ask(address, Renew([pull.ticket for pull in peer.pulls.values()]))
        for pull in [pull for pull in self._active.values() if now > pull.deadline]:
            self._fail(pull, f"it did not arrive within {pull.deadline - pull.started:.0f} s")
        for pull in [pull for pull in self._delivered.values() if pull.request.queued_seconds is not None]:
            self._free(self._delivered.pop(pull.request.id))
        for replica, gate in self._gates.items():
            for request in gate.passing(partial(self._has_no_twin, replica)):
                self._claim(self._open[request.id], now)

    def abort(self, ids: list[int]) -> None:
        for request_id in ids:
            if pull := self._open.get(request_id):
                self._abandon(pull)
            elif pull := self._delivered.pop(request_id, None):
                self._free(pull)

    def hear(self, address: Address, answer: Answer) -> None:
        if not (peer := self.peers.get(address)):
            return
        peer.asked = float("inf")
        if isinstance(answer, Granted):
            if (pull := peer.pulls.get(answer.id)) and pull.ticket == answer.ticket and pull.awaits_grant:
                self._read(pull, answer)
        elif isinstance(answer, Refused):
            for request_id in list(peer.pulls) if answer.id is None else peer.pulls.keys() & {answer.id}:
                self._fail(peer.pulls[request_id], answer.reason)
        else:  # a server that has restarted will never answer the claim
            unknown = set(answer.unknown)
            for pull in [pull for pull in peer.pulls.values() if pull.ticket in unknown]:
                if pull.awaits_grant:
                    self._fail(pull, NO_LEASE)

    def take(self, report: Report) -> None:
        if not (pull := self._reading.get(report.id)):
            return
        pull.reports.append(report)
        if report.error and pull.request.id in self._open:
            self._fail(pull, report.error)
        if len(pull.reports) < len(self._around.contacts[pull.replica]):
            return
        del self._reading[report.id]
        if pull.request.id in self._open:
            self._accept(pull)
        else:
            self._free(pull)

    def _has_no_twin(self, replica: Replica, request: Request) -> bool:
        """Of a prompt's several choices, the first one's pull serves all."""
        prompt = self._open[request.id].prompt
        return not any(pull.prompt == prompt and pull.replica is replica for pull in self._active.values())

    def _claim(self, pull: _Pull, now: float) -> None:
        request = pull.request
        self._active[request.id] = pull
        pull.pinned = pinned = pull.replica.cache.pin(request)
        if pinned.pages == request.prompt_pages or request.scores_prompt:  # the second takes no hits
            return self._deliver(pull)
        pull.started = now
        pull.deadline = now + self._around.config.lease_seconds + request.prompt_length * _SECONDS_PER_TOKEN
        ranks = len(self._around.contacts[pull.replica])
        known = len(pinned.blocks["pages"])
        self._ask(pull.address, Claim(request.id, pull.ticket, self._around.identity, pull.prompt, known, ranks))

    def _read(self, pull: _Pull, granted: Granted) -> None:
        assert pull.pinned
        if granted.pages <= pull.pinned.pages:
            return self._deliver(pull)
        cache = pull.replica.cache
        counts: dict[Pool, int] = {
            "pages": max(granted.pages - len(pull.pinned.blocks["pages"]), 0),
            "state_slots": int(cache.takes_snapshots),
        }
        offered = {pool: len(blocks) for pool, blocks in granted.grant.blocks.items()}
        if granted.pages > pull.request.prompt_pages or offered != counts or not granted.grant.contacts:
            return self._fail(pull, "it granted something else than was claimed")
        pull.pages = granted.pages
        cache.unpin({"state_slots": pull.pinned.blocks.pop("state_slots")})  # the gate counted one snapshot
        pull.targets = {pool: cache.host[pool].take_many(count) for pool, count in counts.items()}
        order = Pull(next(self._around.ids), granted.grant, pull.targets, pull.deadline - self._around.clock())
        self._reading[order.id] = pull
        cache.transfers.append(order)

    def _accept(self, pull: _Pull) -> None:
        assert pull.pinned
        cache = pull.replica.cache
        cache.adopt(pull.request, pull.pages, pull.targets)
        cache.unpin(pull.pinned.blocks)
        cache.unpin(pull.targets)
        pull.pinned = cache.pin(pull.request)  # by their keys, some of which may have had blocks already
        stats = pull.replica.stats
        stats.transfers += 1
        stats.transferred_bytes += sum(report.nbytes for report in pull.reports)
        stats.transfer_seconds += self._around.clock() - pull.started
        pull.targets = {}
        self._deliver(pull)

    def _deliver(self, pull: _Pull) -> None:
        self._close(pull)
        self._delivered[pull.request.id] = pull
        self._around.enter(pull.request, pull.replica)

    def _fail(self, pull: _Pull, reason: str) -> None:
        self._abandon(pull)
        self._give_up(pull, reason)

    def _give_up(self, pull: _Pull, reason: str) -> None:
        message = "the prompt's KV could not be pulled from the prefill server at {}:{}: {}".format(
            *pull.address, reason
        )
        pull.replica.stats.transfer_failures += 1
        if self._around.config.kv_load_failure_policy == "fail":
            return self._around.fail(pull.request, message)
        logger.warning("%s. It is computed here", message)
        self._around.enter(pull.request, pull.replica)

    def _abandon(self, pull: _Pull) -> None:
        """Blocks that are being read into stay held until every rank has reported."""
        self._close(pull)
        if not pull.pinned:
            self._gates[pull.replica].remove(pull.request)
        elif not pull.targets:
            self._free(pull)

    def _close(self, pull: _Pull) -> None:
        request_id = pull.request.id
        del self._open[request_id]
        self._active.pop(request_id, None)
        pull.replica.expected -= 1
        self.questions.append((pull.address, Release(pull.ticket)))
        peer = self.peers[pull.address]
        del peer.pulls[request_id]
        if not peer.pulls:
            del self.peers[pull.address]

    def _free(self, pull: _Pull) -> None:
        assert pull.pinned
        pull.replica.cache.unpin(pull.targets)
        pull.replica.cache.unpin(pull.pinned.blocks)
        self._gates[pull.replica].give_back(pull.request)

    def _ask(self, address: Address, question: Question) -> None:
        peer = self.peers[address]
        peer.asked = min(peer.asked, self._around.clock())
        self.questions.append((address, question))
