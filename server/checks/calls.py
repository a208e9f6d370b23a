"""What the comparisons of single calls share.

A comparison takes an operation and then its arguments. It runs the operation, and returns its result and the
deviation of every row from the float32 reference. Rows whose inputs are not finite are padding and are not compared;
if there are no others, the deviation is None.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlaserve.server.checks.deviation import Deviation

Run = Callable[..., Any]
Outcome = tuple[Any, Deviation | None]

# The KV cache has taken nearly all the memory by now, so the references work on this many elements at a time.
ELEMENTS_AT_ONCE = 2**25


def finite_rows(x: Tensor) -> Tensor:
    """bool [rows], without a copy of `x`."""
    return x.sum(tuple(range(1, x.ndim)), dtype=torch.float32).isfinite()


def row_batches(real: Tensor, elements_per_row: int) -> tuple[Tensor, ...]:
    """The indices of the `real` rows, in batches of a bounded size."""
    rows = real.nonzero()[:, 0]
    return rows.split(max(ELEMENTS_AT_ONCE // max(elements_per_row, 1), 1)) if len(rows) else ()


def beyond(nearest: Tensor, got: Tensor, wanted: Tensor) -> Tensor:
    """`wanted`, plus what each element of `got` is further from it than the `nearest` that its format can hold."""
    return wanted + ((got - wanted).abs() - (nearest - wanted).abs()).clamp(min=0)


class SlotGuard:
    """Around a write to `slots` of `pages`: nothing may change beside them, nor where a clamped or wrapped -1 lands."""

    def __init__(self, pages: Tensor, slots: Tensor) -> None:
        self._entries = pages.flatten(0, 1).view(torch.uint8)
        places, inverse, counts = slots.unique(return_inverse=True, return_counts=True)
        neighbours = torch.cat([places - 1, places + 1, places.new_tensor([0, -1])]) % len(self._entries)
        self._neighbours = neighbours[~torch.isin(neighbours, places)]
        self._before = self._entries[self._neighbours]
        self.written_once = ((counts == 1) & (places >= 0))[inverse]  # in a small pool, made-up rows share pages

    def intact(self) -> bool:
        return torch.equal(self._entries[self._neighbours], self._before)
