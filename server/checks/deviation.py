"""How far a result lies from its reference, and how far it may."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.types import Routing

ROUTER_TOLERANCE = 2e-3  # its weights are float32 in every dtype
_TIE_MARGIN = 1e-3  # of a token's best score. Float32 sums in another order move a score by about 1e-6


class Deviation(NamedTuple):
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    @property
    def share(self) -> float:
        """Of the tolerance."""
        return self.error / self.tolerance

    def __str__(self) -> str:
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


def row_errors(got: Tensor, wanted: Tensor, order: float = 2) -> Tensor:
    """Each row's error as a share of its norm, along the last axis. Infinite where `got` is not finite.

    A row that is small only because its terms cancel still carries their rounding, so no row counts as much
    smaller than the average.
    """
    sizes = torch.linalg.vector_norm(wanted.float(), order, -1)
    floor = sizes.mean() / 4 + (torch.finfo(got.dtype).tiny if got.dtype != torch.float32 else 1e-30)
    errors = torch.linalg.vector_norm(got.float() - wanted, order, -1) / torch.maximum(sizes, floor)
    return errors.nan_to_num(math.inf, math.inf)


def measure(got: Tensor, wanted: Tensor, tolerance: float) -> Deviation | None:
    """The worst row, by its whole or by one element. Rows too large for `got`'s dtype don't count."""
    dtype, got, wanted = got.dtype, got.cpu(), wanted.cpu()
    sound = wanted.abs().amax(-1) < torch.finfo(dtype).max / 2
    if not sound.any():
        return None
    return Deviation(max(float(row_errors(got[sound], wanted[sound], p).max()) for p in (2, math.inf)), tolerance)


def exactly(equal: bool) -> Deviation:
    return Deviation(0.0 if equal else 1.0, 0.5)


def worst(*deviations: Deviation | None) -> Deviation | None:
    return max((deviation for deviation in deviations if deviation), key=lambda d: d.share, default=None)


def wrong_selections(scores: Tensor, bias: Tensor | None, ids: Tensor, routing: Routing) -> Tensor:
    """bool [tokens]: whether no way of breaking near-ties among `scores` [tokens, experts] selects `ids`."""
    merit, margin = scores if bias is None else scores + bias, _TIE_MARGIN * scores.amax(1, keepdim=True)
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
