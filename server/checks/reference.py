"""A plain float32 model that reads one matrix at a time, straight from the checkpoint.

It shares no arithmetic with the kernels, and knows nothing of ranks. Activations are [2, tokens, width]: an exact
copy, and a rough one that is rounded wherever the deployment rounds. How far the two drift apart says what error to
expect from these very weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.formats import Limit, Situ
from mlaserve.kernels.packing import fake_quantize
from mlaserve.kernels.types import Routing
from mlaserve.models.config import MlpNames
from mlaserve.models.model import Model
from mlaserve.server.checks.calls import ELEMENTS_AT_ONCE
from mlaserve.server.checks.stored import StoredWeights

LATENT_NORM_EPS = 1e-6
_CACHED = ("kv_a_proj_with_mqa", "k_proj", "v_proj")
_FP8_DROPPED = 1 << 20  # the bits of a float32 below e4m3's mantissa


class WindowedLayer(NamedTuple):
    """What config.json says of a layer with windowed attention."""

    heads: int
    groups: int
    window: int
    query_norm: bool
    frequencies: Tensor  # of the rotated pairs
    ratio: int  # 0: it has no entries
    source: int  # the layer that makes them
    top_k: int


class Definition(NamedTuple):
    """What config.json says beyond the weights."""

    routing: Callable[[int], Routing]  # of a layer with experts
    norm_eps: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    swiglu_limit: Limit  # of the routed experts
    # Of a layer's input, over a whole sequence. Query q attends to key k where the bool [q, k] after it is set.
    mixer: Callable[["Reference", int, Tensor, Tensor], Tensor]
    windowed: Callable[[int], WindowedLayer] | None = None  # in its place, for such a layer
    clamps_shared: bool = False  # and of the shared experts and dense layers


def fp8_rounded(x: Tensor) -> Tensor:
    """Float32, with the mantissa of e4m3."""
    return (x.view(torch.int32) + _FP8_DROPPED // 2 & -_FP8_DROPPED).view(torch.float32)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """[2, tokens, heads, dim] each. A head's sink is one more score in its softmax."""
    scores = (torch.einsum("cqhd,ckhd->chqk", query, key) * scale).masked_fill_(~seen, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks[:, None, None])
    return torch.einsum("chqk,ckhd->cqhd", (scores - total).exp(), value)


class Reference:
    def __init__(self, model: Model, weights: StoredWeights, definition: Definition, fp8_cache: bool) -> None:
        self.weights = weights
        self.definition = definition
        self.names = weights.names
        self.device = model.device
        self.dtype = model.dtype
        self.fp8_cache = fp8_cache
        self.prefers_fp8 = fp8_cache or model.dtype != torch.float32  # for index keys and compressed entries
        # For each format whose GEMMs quantize their activations on this device, a weight that says how.
        self._quantizing = {x.weight.format.name: x.weight for x in model.linears if x.weight.activations.quantized}

    def embed(self, ids: Tensor) -> Tensor:
        """After a fault, the served model samples an id below zero, which has no embedding."""
        rows = self.weights.matrix(self.names.embedding, self.device, ids.cpu()).masked_fill(ids[:, None] < 0, 0.0)
        return rows * self.definition.embedding_scale

    def tensor(self, name: str) -> Tensor:
        return self.weights.tensor(name, self.device).float()

    def mixer_name(self, layer: int) -> str:
        return f"{self.names.layer(layer)}.{self.names.mixer}"

    def rms(self, x: Tensor, eps: float | None = None) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + (eps or self.definition.norm_eps)).sqrt()

    def norm(self, module: str, x: Tensor, eps: float | None = None) -> Tensor:
        return self.rms(x, eps) * self.tensor(f"{module}.weight")

    def linear(self, module: str, x: Tensor, within: int | None = None, rows: range | None = None) -> Tensor:
        """With those `rows` of the matrix, or with all."""
        rough = x[1].to(self.dtype).float()
        quantizing = self._quantizing.get(self.weights.kind(module))
        if quantizing and not module.endswith("kv_b_proj"):  # which is served decoded
            rough = fake_quantize(rough, quantizing)
        x = torch.stack([x[0], rough])
        height, width = self.weights.shape(module)
        step = max(ELEMENTS_AT_ONCE // width, 1)
        rows = rows or range(height)
        spans = (slice(start, min(start + step, rows.stop)) for start in rows[::step])
        out = torch.cat([x @ self.weights.matrix(module, self.device, span, within).T for span in spans], -1)
        rough = out[1].to(self.dtype).float()
        if self.fp8_cache and module.endswith(_CACHED):
            rough = fp8_rounded(rough)
        return torch.stack([out[0], rough])

    def head(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """The logits of `ids`, or of every token."""
        module = self.names.head if self.weights.has_matrix(self.names.head) else self.names.embedding
        logits = self.linear(module, x) if ids is None else x @ self.weights.matrix(module, self.device, ids).T
        return logits * self.definition.logit_scale

    def mixer(self, layer: int, x: Tensor, seen: Tensor) -> Tensor:
        return self.definition.mixer(self, layer, x, seen)

    def mlp(self, module: str, x: Tensor) -> Tensor:
        """A dense layer's, or the shared experts'."""
        limit = self.definition.swiglu_limit if self.definition.clamps_shared else None
        return self._gated(module, self.names.in_mlp, x, limit)

    def _gated(self, module: str, names: MlpNames, x: Tensor, limit: Limit) -> Tensor:
        gate, up = (self.linear(f"{module}.{name}", x) for name in (names.gate, names.up))
        return self.linear(f"{module}.{names.down}", _swiglu(gate, up, limit))

    def scores(self, layer: str, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor | None]:
        """Each expert's score for each of [tokens, hidden], and the bias on the selection."""
        logits = x @ self.weights.matrix(f"{layer}.{self.names.router}", self.device).T
        name = f"{layer}.{self.names.router_bias}"
        bias = self.tensor(name) if name in self.weights else None
        if routing.scoring == "sqrtsoftplus":
            return torch.logaddexp(logits, torch.zeros_like(logits)).sqrt(), bias
        return logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid(), bias

    def shares(self, scores: Tensor, ids: Tensor, routing: Routing) -> Tensor:
        chosen = scores.gather(1, ids)
        return routing.scaling * chosen / (chosen.sum(1, keepdim=True) + 1e-20 if routing.renormalize else 1)

    def experts(self, layer: str, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """The given experts, and the shared ones."""
        latent = f"{layer}.{self.names.experts}".removesuffix("experts") + "routed_expert"
        if self.weights.has_matrix(f"{latent}_down_proj"):
            mixed = self._routed(layer, self.linear(f"{latent}_down_proj", x), ids, shares)
            out = self.linear(f"{latent}_up_proj", self.norm(f"{latent}_norm", mixed))
        else:
            out = self._routed(layer, x, ids, shares)
        shared = f"{layer}.{self.names.shared}"
        return out + self.mlp(shared, x) if self.weights.has_matrix(f"{shared}.{self.names.up}") else out

    def _routed(self, layer: str, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            out[:, tokens] += self._expert(layer, expert, x[:, tokens]) * shares[tokens, choices, None]
        return out

    def _expert(self, layer: str, expert: int, x: Tensor) -> Tensor:
        limit = self.definition.swiglu_limit
        if not self.names.stacked_experts:
            return self._gated(f"{layer}.{self.names.experts}.{expert}", self.names.in_expert, x, limit)
        gate_up, down = (f"{layer}.{name}" for name in self.names.stacked_experts)
        gate, up = self.linear(gate_up, x, expert).chunk(2, 2)
        return self.linear(down, _swiglu(gate, up, limit), expert)


def _swiglu(gate: Tensor, up: Tensor, limit: Limit) -> Tensor:
    if isinstance(limit, Situ):
        return torch.tanh(gate / limit.gate) * torch.sigmoid(gate) * torch.tanh(up / limit.up) * limit.gate * limit.up
    return F.silu(gate) * up if limit is None else F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
