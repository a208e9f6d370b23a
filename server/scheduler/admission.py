"""Whether a waiting request can start: it needs a row, and pages for all its known tokens."""

from collections.abc import Iterator

from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.roster import Roster

_REQUESTS_PER_SPARE_PAGE = 4


def admit(roster: Roster, request: Request, victim: Request | None = None) -> bool:
    """Start the request if it fits. `victim` yields if that makes it fit."""
    if not (roster.free_rows or victim):
        return False
    match = roster.cache.match(request)
    if match.growing:  # waiting a step for those pages is cheaper than computing them twice
        return False
    shortfall = roster.cache.shortfall(request, match)
    if not victim:
        if shortfall + _headroom(roster) > 0:
            return False
        if roster.running and roster.cache.prefetch(request, match):  # their steps go on while its hit arrives
            return False
    elif shortfall > 0 or not roster.free_rows:
        if shortfall > roster.cache.relief(victim, match):
            return False
        roster.preempt(victim)
    roster.start(request, match)
    return True


def admit_overtakers(roster: Roster) -> Iterator[Request]:
    """Start the small requests that the policy lets pass large ones."""
    waiting = roster.waiting
    for line in waiting.lines():  # small fanouts come first, so none of these is another's victim
        while line and waiting.first:
            request = line[0]
            if not roster.policy.overtakes(request, waiting.first, roster.prefilling.values()):
                break
            if not _admit_out_of_turn(roster, request, waiting.first):
                break
            yield request


def _admit_out_of_turn(roster: Roster, request: Request, first: Request) -> bool:
    crowded_out = roster.policy.is_crowded_out(request)
    if not (roster.free_rows or crowded_out):
        return False
    if request is not first and not _leaves_room(roster, request, first):
        return False
    return admit(roster, request, roster.policy.crowding_victim(request) if crowded_out else None)


def _leaves_room(roster: Roster, request: Request, first: Request) -> bool:
    """Whether the first in line can start now, or else once the requests older than it have ended."""
    cache = roster.cache
    pages = cache.pages_needed(request) + cache.pages_needed(first) + _headroom(roster)
    rows_for_both = len(roster.free_rows) > 1
    if rows_for_both and pages <= cache.pages.available:
        return True
    younger = [other for other in roster.running.values() if other.rank > first.rank]
    leaves_rows = rows_for_both or 2 * (len(younger) + 1) <= cache.max_running
    return leaves_rows and pages + sum(len(other.pages) for other in younger) <= cache.pages.count


def _headroom(roster: Roster) -> int:
    """Pages that an admission leaves free, or the running requests would soon evict it again."""
    return -(-len(roster.running) // _REQUESTS_PER_SPARE_PAGE)
