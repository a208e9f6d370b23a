"""One layer of a trace: the tensors that it showed, and the verdict on each against the reference's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.models.config import ModelConfig
from mlaserve.models.hooks import ENDS
from mlaserve.models.specs import ResidualSpec
from mlaserve.server.checks.deviation import Deviation, Finding, exactly, rounding_tolerance, row_errors
from mlaserve.server.checks.reference import Reference
from mlaserve.server.checks.residuals import PLAIN_RESIDUALS, Points
from mlaserve.server.checks.trace import Trace

_HEADROOM = 3  # times the error of the reference's own rough copy
_GAIN_TOLERANCE = 0.02


class Scope(NamedTuple):
    """How much is compared."""

    every_layer: bool
    prompt_tokens: int
    routed_tokens: int | None  # the last ones, whose experts are read from the checkpoint; None: all
    logits: int | None  # evenly spread over the vocabulary; None: all
    least_tolerance: float


@dataclass(frozen=True)
class TracedLayer:
    index: int  # ENDS for the embedding, the final norm and the head
    trace: Trace
    reference: Reference
    scope: Scope

    @property
    def config(self) -> ModelConfig:
        return self.trace.model.config

    @property
    def module(self) -> str:
        return self.reference.names.layer(self.index)

    def copies(self, name: str) -> Tensor:
        """[ranks, tokens, ...]: what each rank showed."""
        return self.trace.records[self.index, name].to(self.reference.device)

    def own(self, name: str) -> Tensor:
        """[tokens, ...]: the first rank's."""
        return self.copies(name)[0].float()

    def ids(self, name: str) -> Tensor:
        """The first rank's, of a point that shows integers."""
        return self.copies(name)[0].long()

    def pair(self, name: str) -> Tensor:
        """[2, tokens, ...]: as the reference's exact and rough input."""
        return self.own(name).expand(2, -1, -1)

    def summed(self, name: str) -> Tensor:
        """[1, tokens, ...]: of the ranks' partial sums."""
        return self.copies(name).float().sum(0, keepdim=True)

    def served(self, name: str) -> Points:
        """All that one part showed."""
        shown = (point for layer, point in self.trace.records if layer == self.index and point.startswith(f"{name}."))
        served = {point.removeprefix(f"{name}."): self.own(point) for point in shown}
        if "partial" in served:
            served["partial"] = self.summed(f"{name}.partial")[0]
        return served

    def norm(self, name: str, spec: ResidualSpec, module: str) -> Finding:
        """With the all-reduce and the addition to the stream that come before it."""
        wanted = PLAIN_RESIDUALS[type(spec)](spec, self.reference, module, self.served(name))
        findings = (self.judge(name, self.copies(f"{name}.{point}"), value) for point, value in wanted.items())
        return max(findings, key=lambda finding: finding.deviation.share)

    def judge(
        self, operation: str, copies: Tensor, wanted: Tensor, tolerance: float | None = None, by_position: bool = True
    ) -> Finding:
        """The worst token shows a local fault, their mean a slight one, and the gain a wrong scale amid much noise.

        `copies` is [copies, tokens, width], of the sequence's last tokens. `wanted` is [tokens, width], or an exact
        and a rough one of those.
        """
        exact, rough = wanted if wanted.ndim == 3 else (wanted, wanted)
        layer = None if self.index == ENDS else self.index
        tolerance = tolerance or max(rounding_tolerance(self.reference.dtype) / 2, self.scope.least_tolerance)
        if not exact.isfinite().all():
            return Finding(operation, "the reference is not finite either", Deviation(math.nan, tolerance), layer)
        errors = torch.stack([row_errors(copy, exact) for copy in copies]).amax(0)
        noise = row_errors(rough, exact).nan_to_num(posinf=0.0)
        deviations = [Deviation(float(errors.mean()), tolerance + _HEADROOM * float(noise.mean()))]
        if self.scope.every_layer:  # a few tokens are too few for these two
            deviations.append(Deviation(float(errors.max()), tolerance + _HEADROOM * float(noise.max())))
            spread = _HEADROOM * float(noise.mean()) / math.sqrt(len(exact))
            deviations.append(Deviation(abs(_gain(copies[0], exact) - _gain(rough, exact)), _GAIN_TOLERANCE + spread))
        position = len(self.trace.kinds) - len(errors) + int(errors.argmax())
        if self.index in self.trace.on_proposals:
            place = "the drafts after the prompt"
        else:
            place = self._place(position) if by_position else "sampled positions"
        return Finding(operation, place, max(deviations, key=lambda deviation: deviation.share), layer)

    def none_wrong(self, operation: str, wrong: Tensor) -> Finding:
        """`wrong` is bool [tokens]."""
        where = self._place(int(wrong.int().argmax())) if wrong.any() else "all positions"
        return Finding(operation, where, exactly(not wrong.any()), self.index)

    def _place(self, position: int) -> str:
        return f"worst at position {position}, {self.trace.kinds[position]}"


def differing(copies: Tensor) -> Tensor:
    """bool [tokens]: whether the ranks disagree."""
    return (copies != copies[0]).any(2).any(0)


def _gain(got: Tensor, wanted: Tensor) -> float:
    """The mean over the rows of how much of `wanted` is in `got`. Rounding noise hardly moves it."""
    along = (got.float() * wanted).sum(-1) / wanted.square().sum(-1).clamp(min=1e-30)
    return float(along.nan_to_num(0.0, 0.0, 0.0).mean())
