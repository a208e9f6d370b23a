"""Which experts to move so that a layer's ranks get equal loads.

It improves on the present placement, a move at a time. So few experts travel, and every expert has a slot between any
two moves. An expert's copies share its load equally, and lie on different ranks.
"""

from collections.abc import Iterator

import numpy as np

from mlaserve.models.layout import Move
from mlaserve.models.placement import Placement

# As the busiest rank's load over the mean. The gap between the two keeps noise from moving anything.
_TOLERATED = 1.05
_GOAL = 1.02
_COPY_MARGIN = 1.1  # an expert takes over another's slot only if its copies are so much busier than the other's will be
_LEAST_GAIN = 0.005  # of a swap, as a share of the mean load


def rearrangement(layer: int, placement: Placement, load: np.ndarray) -> Iterator[Move]:
    """`load` is by expert. Each move is applied to `placement` as it is yielded."""
    if imbalance(placement, load) <= _TOLERATED:
        return
    for propose, swap in ((_new_copy, False), (_swap, True)):
        while slots := propose(placement, load):
            move = Move(layer, *slots, swap)
            placement.apply(move)
            yield move


def imbalance(placement: Placement, load: np.ndarray) -> float:
    by_rank = placement.by_rank(_by_slot(placement, load))
    return by_rank.max() / by_rank.mean() if load.any() else 1.0


def _by_slot(placement: Placement, load: np.ndarray) -> np.ndarray:
    return (load / placement.copies)[placement.held]


def _holds(placement: Placement) -> np.ndarray:
    """bool [ranks, experts]."""
    holds = np.zeros((placement.ranks, placement.experts), bool)
    holds[placement.owner, placement.held] = True
    return holds


def _new_copy(placement: Placement, load: np.ndarray) -> tuple[int, int] | None:
    """(target, source): the expert with the busiest copies takes the slot that will be missed least."""
    copies = placement.copies
    held = placement.held
    each = np.where(copies < placement.ranks, load / copies, 0)
    expert = each.argmax()
    free = (copies[held] > 1) & ~_holds(placement)[placement.owner, expert]
    cost = np.where(free, (load / np.maximum(copies - 1, 1))[held], np.inf)
    if cost.min() * _COPY_MARGIN >= each[expert]:
        return None
    return int(cost.argmin()), int((held == expert).argmax())


def _swap(placement: Placement, load: np.ndarray) -> tuple[int, int] | None:
    """The slot of the busiest rank and that of another, whose exchange leaves the busier of the two with the least."""
    held = placement.held
    owner = placement.owner
    by_slot = _by_slot(placement, load)
    by_rank = placement.by_rank(by_slot)
    busiest = by_rank.argmax()
    mean = by_rank.mean()
    if by_rank[busiest] <= _GOAL * mean:
        return None
    own = np.array(placement.shares[busiest])
    holds = _holds(placement)
    shifted = by_slot[own, None] - by_slot  # [own slots, all slots], like the next two
    doubles = holds[owner, held[own, None]] | holds[busiest, held]
    peak = np.where(doubles, np.inf, np.maximum(by_rank[busiest] - shifted, by_rank[owner] + shifted))
    if peak.min() > by_rank[busiest] - _LEAST_GAIN * mean:
        return None
    index, other = divmod(int(peak.argmin()), placement.slots)
    return int(own[index]), other
