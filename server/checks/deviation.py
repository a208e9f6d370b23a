"""How far a result lies from its reference, and how far it may."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.types import Routing

ROUTER_TOLERANCE = 2e-3  # its weights are float32 in every dtype
_TIE_MARGIN = 1e-3  # of a token's best score. Float32 sums in another order move a score by about 1e-6


class Deviation(NamedTuple):
    error: float  # infinite if the result is not finite; NaN if the reference is not
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    @property
    def share(self) -> float:
        """Of the tolerance."""
        return math.inf if math.isnan(self.error) else self.error / self.tolerance

    def __str__(self) -> str:
        if math.isnan(self.error):
            return "the reference is not finite either, so a weight or an input is damaged"
        return f"error {self.error:.2g}, tolerance {self.tolerance:.2g}"


class Finding(NamedTuple):
    operation: str
    shape: str  # the arguments, in words
    deviation: Deviation
    layer: int | None = None

    def __str__(self) -> str:
        return f"{self.operation} ({self.shape}): {self.deviation}"


def rounding_tolerance(dtype: torch.dtype) -> float:
    """For a result that was rounded to `dtype` a few times, after a long float32 sum."""
    return max(4 * torch.finfo(dtype).eps, 2e-4)


def row_errors(got: Tensor, wanted: Tensor, order: float = 2, cancels: bool = True) -> Tensor:
    """Each row's error as a share of its norm, along the last axis. Infinite where either side is not finite.

    A row that is small only because its terms cancel still carries their rounding. So unless `cancels` is off, no
    row counts as much smaller than the average. None counts as smaller than a row of subnormal numbers.
    """
    sizes = torch.linalg.vector_norm(wanted.float(), order, -1)
    subnormal = max(torch.finfo(got.dtype).tiny, 1e-30) * wanted.shape[-1] ** (1 / order)
    sizes = torch.maximum(sizes, sizes.mean() / 4) if cancels else sizes
    errors = torch.linalg.vector_norm(got.float() - wanted, order, -1) / (sizes + subnormal)
    return errors.nan_to_num(math.inf, math.inf)


def measure(got: Tensor, wanted: Tensor, tolerance: float, cancels: bool = True) -> Deviation | None:
    """`tolerance` is for the worst element. Errors even out over a row, which gets 2/3 of it, and their mean gets 1/3.

    Rows too large for `got`'s dtype don't count. None if no row does.
    """
    if not wanted.numel():
        return None
    largest = wanted.abs().amax(-1, keepdim=True)
    counted = largest < torch.finfo(got.dtype).max / 2
    got = torch.where(counted, got, 0)
    wanted = torch.where(counted, wanted, 0)
    whole = row_errors(got, wanted, 2, cancels)
    element = row_errors(got, wanted, math.inf, cancels)
    figures = largest.max(), counted.sum(), element.max(), whole.max(), whole.sum()
    top, rows, worst_element, worst_row, total = torch.stack(figures).tolist()  # the one wait for the device
    if not math.isfinite(top):
        return Deviation(math.nan, tolerance)
    if not rows:
        return None
    return worst(
        Deviation(worst_element, tolerance),
        Deviation(worst_row, tolerance * 2 / 3),
        Deviation(total / rows, tolerance / 3),
    )


def exactly(equal: bool) -> Deviation:
    return Deviation(0.0 if equal else 1.0, 0.5)


def worst(*deviations: Deviation | None) -> Deviation | None:
    return max((deviation for deviation in deviations if deviation), key=lambda d: d.share, default=None)


def wrong_selections(scores: Tensor, bias: Tensor | None, ids: Tensor, routing: Routing) -> Tensor:
    """bool [tokens]: whether no way of breaking near-ties among `scores` [tokens, experts] selects `ids`."""
    merit = scores if bias is None else scores + bias
    margin = _TIE_MARGIN * scores.amax(1, keepdim=True)
    ids = ids.long()
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ids.clamp(0, scores.shape[1] - 1), True)
    wrong = (chosen.sum(1) != routing.top_k) | ((ids < 0) | (ids >= scores.shape[1])).any(1)
    rivals = ~chosen
    if routing.top_groups < routing.groups:
        grouped = merit.unflatten(1, (routing.groups, -1))
        worth = grouped.topk(min(2 if routing.scoring == "sigmoid" else 1, grouped.shape[2])).values.sum(2)
        last_in, first_out = worth.topk(routing.top_groups + 1).values[:, -2:].split(1, 1)
        used = chosen.view(grouped.shape).any(2)
        kept = used | (worth > first_out + margin)
        wrong |= (used & (worth < last_in - margin)).any(1) | (kept.sum(1) > routing.top_groups)
        rivals &= kept.repeat_interleave(grouped.shape[2], 1)
    weakest = torch.where(chosen, merit, math.inf).amin(1, keepdim=True)
    return wrong | (rivals & (merit > weakest + margin)).any(1)
