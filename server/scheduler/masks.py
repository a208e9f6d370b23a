"""Asks the guides of a replica's requests for their masks, without letting a slow grammar hold up every step."""

import time

from mlaserve.server.ipc.wire import RowMask
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.roster import Roster

# Every request waits while masks are computed. Those of one grammar that are slow get only so much time a step, and
# its other requests sit the step out.
SLOW_MASK_SECONDS = 0.002
SLOW_MASKS_SECONDS = 0.02
_ALL_BUT_DRAFTS = b""


class MaskAllowance:
    """The time that the slow masks of each grammar take in one step."""

    def __init__(self) -> None:
        self._seconds: dict[str | None, float] = {}

    def is_spent(self, request: Request) -> bool:
        return self._seconds.get(request.grammar, 0) > SLOW_MASKS_SECONDS

    def charge(self, request: Request) -> None:
        if request.mask_seconds > SLOW_MASK_SECONDS:
            self._seconds[request.grammar] = self._seconds.get(request.grammar, 0) + request.mask_seconds


def next_mask(roster: Roster, request: Request) -> RowMask | None:
    """For the token after its known ones. None if the guide failed, which ends the request."""
    guide = request.guide
    assert guide
    began = time.thread_time()
    try:
        mask = guide.mask() if guide.active else None
    except ValueError as error:
        roster.fail(request, str(error))
        return None
    finally:
        request.mask_seconds = time.thread_time() - began
    if mask is None and guide.active:
        mask = _ALL_BUT_DRAFTS  # drafts could run past the point where masking starts
    elif mask is None:
        request.guide = None
        del roster.guided[request.row]
    return request.row, mask
