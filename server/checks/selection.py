"""What a sparse layer's indexer scored and chose, from the points that it shows, and what it should have scored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.models.layers.rotary import rotary_table
from mlaserve.models.specs import IndexerSpec
from mlaserve.server.checks.reference import LATENT_NORM_EPS, Reference, fp8_rounded

_TIE_MARGIN = 0.1  # of a token's largest score. Rounding the keys to FP8 moves a score by about 0.01


def selected_keys(slots: Tensor, selection: Tensor) -> Tensor:
    """bool [queries, keys], from each token's own slot and its list of slots."""
    return (selection[:, : len(slots), None] == slots).any(1)


def visible_keys(tokens: int, ratio: int, device: torch.device) -> Tensor:
    """bool [queries, keys]. A key stands for `ratio` tokens, and is seen from the last of them on."""
    return torch.arange(tokens // ratio, device=device) < torch.arange(1, tokens + 1, device=device)[:, None] // ratio


def index_scores(query: Tensor, key: Tensor, weights: Tensor, ratio: int = 1) -> Tensor:
    """[..., queries, keys], and 0 where a key is not visible. A NaN in a query shows even if it sees no key."""
    by_head = torch.einsum("...qhd,...kd->...qhk", query, key).relu()
    scores = torch.einsum("...qhk,...qh->...qk", by_head, weights)
    unseen = 0 * (query.sum(-1) * weights).sum(-1, keepdim=True)
    return torch.where(visible_keys(weights.shape[-2], ratio, query.device), scores, unseen)


def plain_scores(spec: IndexerSpec, reference: Reference, mixer: str, x: Tensor) -> Tensor:
    """[2, queries, keys] of the mixer's input [2, tokens, hidden]."""
    module = f"{mixer}.indexer"
    latent = reference.norm(f"{mixer}.q_a_layernorm", reference.linear(f"{mixer}.q_a_proj", x), LATENT_NORM_EPS)
    query = reference.linear(f"{module}.wq_b", latent).unflatten(2, (spec.heads, spec.dim))
    gain, bias = (reference.tensor(f"{module}.k_norm.{name}") for name in ("weight", "bias"))
    key = F.layer_norm(reference.linear(f"{module}.wk", x), (spec.dim,), gain, bias, spec.norm_eps)

    tokens = x.shape[1]
    rotary = rotary_table(spec.rope, tokens, x.device)
    rotated = slice(spec.rope.dim) if spec.rope_first else slice(-spec.rope.dim, None)
    for copy in (*query, *key[:, :, None]):
        Ops.rotate(copy[..., rotated], torch.arange(tokens, device=x.device), rotary)
    if reference.prefers_fp8:
        query[1] = fp8_rounded(query[1])
    return index_scores(query, key, reference.linear(f"{module}.weights_proj", x) * spec.weight_scale)


def wrong_lists(selected: Tensor, top_k: int, scores: Tensor | None, visible: Tensor | None = None) -> Tensor:
    """bool [queries]: whether a row of `selected` is not `top_k` visible keys, or clearly not the best by `scores`."""
    visible = torch.ones_like(selected).tril() if visible is None else visible
    wrong = (selected & ~visible).any(1) | (selected.sum(1) != visible.sum(1).clamp(max=top_k))
    if scores is None:
        return wrong
    weakest = torch.where(selected, scores, torch.inf).amin(1, keepdim=True)
    margin = _TIE_MARGIN * scores.abs().amax(1, keepdim=True)
    return wrong | (visible & ~selected & (scores > weakest + margin)).any(1)
