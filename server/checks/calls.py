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
