"""Asks the guides of a replica's requests for their masks, without letting a slow grammar hold up every step.

A decode row's mask depends on its last token, which is still being computed when the row is planned. So the plan goes
out without it, and the mask follows while the workers run that plan's forward pass:

    workers     | forward N | sample N | forward N + 1              | sample N + 1 | forward N + 2
    scheduler     plan N + 1             result N, masks N + 1, plan N + 2
"""

import time

import numpy as np

from mlaserve.server.ipc.wire import RowMask
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.roster import Roster

# Every request waits for masks that outlast the forward pass. Those of one grammar that are slow get only so much time
# a step, and its other slow requests sit the step out.
SLOW_MASK_SECONDS = 0.002
SLOW_MASKS_SECONDS = 0.02
OVERRUN_SECONDS = 0.1  # the same, for masks that turn out slow when their rows are in a step already
_ALL_BUT_DRAFTS = b""


class MaskAllowance:
    """The time that the slow masks of each grammar take in one step."""

    def __init__(self, seconds: float = SLOW_MASKS_SECONDS) -> None:
        self._allowed = seconds
        self._spent: dict[str | None, float] = {}

    def is_spent(self, request: Request) -> bool:
        return self._spent.get(request.grammar, 0) > self._allowed

    def charge(self, request: Request) -> None:
        """With its last mask."""
        if request.mask_seconds > SLOW_MASK_SECONDS:
            self._spent[request.grammar] = self._spent.get(request.grammar, 0) + request.mask_seconds


def resting_rows(roster: Roster, ready: np.ndarray) -> list[int]:
    """Of the rows that are `ready` to decode, those that sit the step out. They have the first turn at the next.

    A mask is expected to take as long as the request's last.
    """
    guided = roster.guided
    allowance = MaskAllowance()
    resting = []
    for row, request in list(guided.items()):
        if not ready[row] or request.mask_seconds <= SLOW_MASK_SECONDS:
            continue
        if allowance.is_spent(request):
            resting.append(row)
        else:
            allowance.charge(request)
            guided[row] = guided.pop(row)
    return resting


def decode_masks(roster: Roster, rows: list[int]) -> list[RowMask]:
    """For those of a step's guided rows that have not ended since it was planned.

    It is too late for a row to sit the step out. So where a grammar overruns, its other requests are preempted: their
    samples are dropped, and they take turns at starting again.
    """
    allowance = MaskAllowance(OVERRUN_SECONDS)
    masks = []
    for request in [roster.guided[row] for row in rows if row in roster.guided]:
        if allowance.is_spent(request):
            roster.preempt(request)
            continue
        if mask := next_mask(roster, request):
            masks.append(mask)
        allowance.charge(request)
    return masks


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
