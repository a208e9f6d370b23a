"""Routing and the experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.reference.dense import add, gemm
from mlaserve.kernels.types import Activations, ExpertWeights, HashedChoice, Routing, Weight


def expert_scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.scoring == "sqrtsoftplus":
        return F.softplus(logits).sqrt()
    return logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()


def hashed_experts(hashed: HashedChoice) -> Tensor:
    """[tokens, top_k]. The id of padding or of a fault may be anything."""
    return hashed.table[hashed.ids.clamp(0, len(hashed.table) - 1)].long()


def route(
    x: Tensor, router: Weight, bias: Tensor | None, routing: Routing, valid: Tensor, hashed: HashedChoice | None = None
) -> tuple[Tensor, Tensor]:
    """Expert ids (int32) and their weights (float32), each [tokens, top_k + always].

    `x` is len(valid) equal sections, of which section i has valid[i] real rows. The others get id -1.
    """
    scores = expert_scores(gemm(x.float(), router, 0), routing)
    merit = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = merit.unflatten(1, (routing.groups, -1))
        counted = min(2 if routing.scoring == "sigmoid" else 1, grouped.shape[-1])
        losers = _best_first(grouped.topk(counted).values.sum(-1))[:, routing.top_groups :]
        merit = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)
    ids = hashed_experts(hashed) if hashed else _best_first(merit)[:, : routing.top_k]
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    always = torch.arange(router.rows, router.rows + routing.always, device=x.device).expand(len(x), -1)
    ids = torch.cat([ids, always], 1)
    weights = torch.cat([weights * routing.scaling, torch.ones_like(always)], 1)
    real = (torch.arange(len(x) // len(valid), device=x.device) < valid[:, None]).view(-1, 1)
    return torch.where(real, ids, -1).int(), torch.where(real, weights, 0.0)


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)  # a tie goes to the lower index


def experts(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    held: ExpertWeights,
    valid: Tensor | None = None,
    addend: Callable[[], Tensor] | None = None,
) -> Tensor:
    """[tokens, hidden]: the weighted sum over those of a token's experts that are held here.

    Other ids add exactly zero. Rows from valid[0] on are not read, and their results are undefined.
    The sentinel: if an expert answers with nothing but zeros, and underflow cannot be why, the token becomes NaN.
    What `addend` returns is added to the rounded sum. It is called last, so it may wait for a side stream.
    """
    rows = len(ids) if valid is None else int(valid[0])
    local = ids[:rows].long() - held.first
    out = torch.zeros_like(x.values, dtype=torch.float32)
    for expert in local[(local >= 0) & (local < held.down.stack)].unique().tolist():
        token, choice = (local == expert).nonzero(as_tuple=True)
        inputs = x.values[token]
        hidden = gemm(inputs, held.gate_up, expert, gated=True, swiglu_limit=held.swiglu_limit).to(inputs.dtype)
        result = gemm(hidden, held.down, expert).to(inputs.dtype).float()
        if not result[:, 0].all():
            result[~result.any(-1) & (inputs.abs().amax(-1).float() > held.live[expert])] = torch.nan
        out.index_add_(0, token, result * weights[token, choice, None])
    rounded = out.to(x.values.dtype)
    return add(rounded, addend()) if addend else rounded
