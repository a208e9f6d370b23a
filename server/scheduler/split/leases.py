"""The prefill side: keeps a prompt's state in host memory until its decode server has it, or the lease runs out."""

import logging
from dataclasses import dataclass, field

from mlaserve.server.ipc.wire import Grant, Pool, Report, Seal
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
    Renewed,
    prompt_digest,
)
from mlaserve.server.scheduler.split.surroundings import Surroundings

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Lease:
    request: Request
    replica: Replica
    pinned: Pinned
    expires: float
    claimed: bool = False
    withdrawn: bool = False


@dataclass
class _Sealing:
    lease: _Lease
    asker: bytes
    claim: Claim
    blocks: dict[Pool, list[int]]
    reports: dict[int, Report] = field(default_factory=dict)  # by member of the replica


class Leases:
    def __init__(self, around: Surroundings) -> None:
        self.answers: list[tuple[bytes, Answer]] = []  # to be sent, each to its asker
        self._around = around
        self._gates = {replica: Gate(replica, around.config.sides, 2**31) for replica in around.contacts}
        self._waiting: dict[int, tuple[Request, Replica]] = {}  # by id, like the next
        self._computing: dict[int, tuple[Request, Replica]] = {}
        self._leases: dict[str, _Lease] = {}  # by ticket, the first to expire first
        self._sealing: dict[int, _Sealing] = {}  # by the order's id
        for replica in around.contacts:
            replica.cache.on_withdraw = self._withdraw

    def add(self, request: Request, replica: Replica) -> None:
        if not request.prompt_pages:  # nothing to keep, as the decode server knows too
            return self._around.enter(request, replica)
        self._waiting[request.id] = request, replica
        replica.expected += 1
        self._gates[replica].add(request)

    def advance(self) -> None:
        now = self._around.clock()
        while self._leases and (first := next(iter(self._leases.values()))).expires < now:
            first.replica.stats.leases_expired += 1
            logger.warning("a lease on %d pages of KV ran out before a decode server was done", first.pinned.pages)
            self._end(first)
        for replica, gate in self._gates.items():
            for request in gate.passing():
                self._computing[request.id] = self._waiting.pop(request.id)
                replica.expected -= 1
                self._around.enter(request, replica)

    def finish(self, request_id: int, sound: bool) -> None:
        """Call before anything more is planned, while all that the request wrote is still cached."""
        if request_id not in self._computing:
            return
        request, replica = self._computing.pop(request_id)
        if not sound:
            return self._gates[replica].give_back(request)
        self._leases[_ticket(request)] = _Lease(request, replica, replica.cache.pin(request), self._expiry())
        replica.stats.leases += 1

    def abort(self, ids: list[int]) -> None:
        for request_id in ids:
            self.finish(request_id, sound=False)
            if request_id in self._waiting:
                request, replica = self._waiting.pop(request_id)
                replica.expected -= 1
                self._gates[replica].remove(request)
        aborted = set(ids)
        for lease in [lease for lease in self._leases.values() if lease.request.id in aborted]:
            self._end(lease)

    def hear(self, asker: bytes, question: Question) -> None:
        if isinstance(question, Claim):
            self._claim(asker, question)
        elif isinstance(question, Release):
            if lease := self._leases.get(question.ticket):
                self._end(lease)
        else:
            for ticket in filter(self._leases.__contains__, question.tickets):
                lease = self._leases[ticket] = self._leases.pop(ticket)
                lease.expires = self._expiry()
            self.answers.append((asker, Renewed([ticket for ticket in question.tickets if ticket not in self._leases])))

    def take(self, report: Report) -> None:
        if not (sealing := self._sealing.get(report.id)):
            return
        sealing.reports[report.member] = report
        lease = sealing.lease
        claim = sealing.claim
        contacts = self._around.contacts[lease.replica]
        if len(sealing.reports) < len(contacts):
            return
        del self._sealing[report.id]
        reports = [sealing.reports[member] for member in range(len(contacts))]
        # Had the lease ended meanwhile, the checksums could be of another prompt's state.
        reason = self._lapse(claim.ticket) or next((each.error for each in reports if each.error), None)
        grant = Grant(sealing.blocks, contacts, [each.checksums for each in reports])
        answer = Refused(claim.id, reason) if reason else Granted(claim.id, claim.ticket, lease.pinned.pages, grant)
        self.answers.append((sealing.asker, answer))

    def _claim(self, asker: bytes, claim: Claim) -> None:
        if reason := self._lapse(claim.ticket) or self._objection(self._leases[claim.ticket], claim):
            logger.warning("refused a decode server its KV: %s", reason)
            return self.answers.append((asker, Refused(claim.id, reason)))
        lease = self._leases[claim.ticket]
        lease.claimed = True
        pinned = lease.pinned
        blocks = pinned.blocks.copy()
        blocks["pages"] = blocks["pages"][claim.known_pages : pinned.pages]
        order = Seal(next(self._around.ids), blocks, claim.ranks)
        self._sealing[order.id] = _Sealing(lease, asker, claim, blocks)
        lease.replica.cache.transfers.append(order)

    def _lapse(self, ticket: str) -> str | None:
        if ticket not in self._leases:
            return NO_LEASE
        return "its sentinel has withdrawn this prompt's state" if self._leases[ticket].withdrawn else None

    def _objection(self, lease: _Lease, claim: Claim) -> str | None:
        ours = self._around.identity
        theirs = claim.identity
        differences = [
            f"{key} is {ours[key]} on the prefill server and {theirs.get(key)!s:.40} on the decode server"
            for key in ours
            if ours[key] != theirs.get(key)
        ]
        if differences:
            return "; ".join(differences)
        if claim.prompt != prompt_digest(lease.request):
            return "the ticket is for another prompt or cache_salt"
        return NO_LEASE if lease.claimed else None

    def _withdraw(self, keys: list[bytes]) -> None:
        """Prompts that share any page share their first."""
        for lease in self._leases.values():
            lease.withdrawn |= lease.request.page_keys()[:1] == keys[:1]

    def _end(self, lease: _Lease) -> None:
        del self._leases[_ticket(lease.request)]
        lease.replica.cache.unpin(lease.pinned.blocks)
        lease.replica.stats.leases -= 1
        self._gates[lease.replica].give_back(lease.request)

    def _expiry(self) -> float:
        return self._around.clock() + self._around.config.lease_seconds


def _ticket(request: Request) -> str:
    assert request.handoff
    return request.handoff.ticket
