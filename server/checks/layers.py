"""The served model against the reference, one operation at a time. Both sides get the served input."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from mlaserve.server.checks.deviation import (
    ROUTER_TOLERANCE,
    Deviation,
    Finding,
    exactly,
    rounding_tolerance,
    row_errors,
    wrong_selections,
)
from mlaserve.server.checks.reference import Reference, Weights
from mlaserve.server.checks.trace import Trace
from mlaserve.server.worker.runner import Runner

logger = logging.getLogger(__name__)

_HEADROOM = 3  # times the error of the reference's own rough copy


@torch.inference_mode()
def compare_layers(runner: Runner, folder: Path) -> list[Finding]:
    """Call on every rank, before graphs are captured: the reference borrows the KV cache's memory.

    Returns this rank's share of the findings.
    """
    model, trace = runner.model, Trace(runner)
    runner.allocate(1)
    rounded = set()
    if runtime := getattr(model.ops, "runtime", None):  # on a CPU, activations stay unquantized
        rounded = {"fp8", "mxfp4"} if runtime.target.native_mxfp4 else {"fp8"}
    weights = Weights(runner.config, folder, model.config, model.device)
    comparison = _Comparison(trace, Reference(runner.config, folder, weights, model.dtype, rounded))
    findings, logged = list[Finding](), time.monotonic()
    for layer in filter(trace.keeps, range(-1, len(model.layers) + bool(model.draft))):
        findings += comparison.ends() if layer < 0 else comparison.layer(layer)
        if time.monotonic() > logged + 10:
            logger.info("compared layer %d of %d", layer, len(model.layers))
            logged = time.monotonic()
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
    with torch.inference_mode(False):
        runner.allocate(runner.limits.pages)
    return findings


class _Comparison:
    def __init__(self, trace: Trace, reference: Reference) -> None:
        self.trace, self.reference, self.depth = trace, reference, len(trace.model.layers)
        self.at = -1  # the layer in hand

    def ends(self) -> Iterator[Finding]:
        self.at, reference = -1, self.reference
        yield self._judge("embedding", self._sum("embedding"), reference.embed(self._copies("ids")[0].long()))
        yield self._norm("final_norm", "model.norm")
        yield self._judge("head", self._copies("head"), reference.head(self._pair("head.input")), by_position=False)

    def layer(self, index: int) -> Iterator[Finding]:
        self.at, reference, name = index, self.reference, f"model.layers.{index}"
        if index == self.depth:
            token = reference.norm(f"{name}.enorm", reference.embed(self._copies("ids")[0].long()))
            joined = torch.cat([token, reference.norm(f"{name}.hnorm", self._own("states"))], 1).expand(2, -1, -1)
            wanted = reference.linear(f"{name}.eh_proj", joined)
            yield self._judge("draft_input", self._sum("attention_norm.partial"), wanted)
        yield self._norm("attention_norm", f"{name}.input_layernorm")
        wanted = reference.attention(name, self._pair("attention_norm"))
        yield self._judge("attention", self._sum("mlp_norm.partial"), wanted)
        yield self._norm("mlp_norm", f"{name}.post_attention_layernorm")
        x = self._pair("mlp_norm")
        if reference.weights.has_matrix(f"{name}.mlp.up_proj"):
            yield self._judge("mlp", self._sum("mlp"), reference.mlp(f"{name}.mlp", x))
        else:
            top_k, (scores, bias) = reference.routing.top_k, reference.scores(name, x[0])
            copies = self._copies("router.ids")[..., :top_k].long()
            wrong = wrong_selections(scores, bias, copies[0], reference.routing) | (copies != copies[0]).any(2).any(0)
            where = self._place(int(wrong.int().argmax())) if wrong.any() else "all positions"
            yield Finding("selection", where, exactly(not wrong.any()), index)
            ids = copies[0].clamp(0, scores.shape[1] - 1)
            shares = reference.shares(scores, ids)
            yield self._judge("router", self._copies("router")[..., :top_k], shares, ROUTER_TOLERANCE)
            yield self._judge("experts", self._sum("mlp"), reference.experts(name, x, ids, shares))
        if index == self.depth:
            yield self._norm("draft_norm", f"{name}.{reference.names.draft_norm}")

    def _copies(self, name: str) -> Tensor:
        return self.trace.records[self.at, name].to(self.reference.weights.device)

    def _own(self, name: str) -> Tensor:
        return self._copies(name)[0].float()

    def _pair(self, name: str) -> Tensor:
        return self._own(name).expand(2, -1, -1)

    def _sum(self, name: str) -> Tensor:
        return self._copies(name).float().sum(0, keepdim=True)

    def _norm(self, name: str, module: str) -> Finding:
        """With the all-reduce and the addition to the stream that come before it."""
        stream = self._sum(f"{name}.partial")[0]
        if (self.at, f"{name}.residual") in self.trace.records:
            stream = self.reference.add(self._own(f"{name}.residual"), stream)
        added = self._judge(name, self._copies(f"{name}.stream"), stream)
        normed = self._judge(name, self._copies(name), self.reference.norm(module, self._own(f"{name}.stream")))
        return max(added, normed, key=lambda finding: finding.deviation.share)

    def _judge(
        self, operation: str, copies: Tensor, wanted: Tensor, tolerance: float | None = None, by_position: bool = True
    ) -> Finding:
        """The worst token, or all of them together: the first shows a local fault, the second a slight one.

        `copies` is [copies, tokens, width]. `wanted` is [tokens, width], or an exact and a rough one of those.
        """
        exact, rough = wanted if wanted.ndim == 3 else (wanted, wanted)
        tolerance = tolerance or rounding_tolerance(self.reference.dtype) / 2
        errors = torch.stack([row_errors(copy, exact) for copy in copies]).amax(0)
        noise = row_errors(rough, exact).nan_to_num(posinf=0.0)
        local = Deviation(float(errors.max()), tolerance + _HEADROOM * float(noise.max()))
        overall = Deviation(float(errors.mean()), tolerance + _HEADROOM * float(noise.mean()))
        place = self._place(int(errors.argmax())) if by_position else "sampled positions"
        layer = self.at if self.at >= 0 else None
        return Finding(operation, place, max(local, overall, key=lambda deviation: deviation.share), layer)

    def _place(self, position: int) -> str:
        return f"worst at position {position}, {self.trace.kinds[position]}"
