"""Windowed and compressed attention over a whole sequence, written plainly, and what its indexer should choose.

Activations are [2, tokens, ...], as in `reference.py`. The checkpoint's tensors say how a layer's entries are made.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.server.checks.reference import Reference, WindowedLayer, attend, fp8_rounded
from mlaserve.server.checks.selection import index_scores, selected_keys, visible_keys, wrong_lists


class Inputs(NamedTuple):
    x: Tensor
    source: Tensor | None  # the input of the layer that makes the entries


def plain_attention(
    reference: Reference, index: int, layer: WindowedLayer, inputs: Inputs, chosen: Tensor | None
) -> Tensor:
    """The mixer's output. `chosen` is bool [tokens, entries], where an indexer chooses among them."""
    module = reference.mixer_name(index)
    positions = torch.arange(inputs.x.shape[1], device=reference.device)
    query = reference.linear(f"{module}.wq_b", _query_latent(reference, module, inputs.x)).unflatten(
        2, (layer.heads, -1)
    )
    query = _rotated(reference.rms(query) if layer.query_norm else query, positions, layer)
    keys = reference.norm(f"{module}.kv_norm", reference.linear(f"{module}.wkv", inputs.x))
    keys = _rotated(keys, positions, layer)
    distances = positions[:, None] - positions
    seen = (distances >= 0) & (distances < layer.window)
    if inputs.source is not None:
        entries = _pooled(reference, f"{reference.mixer_name(layer.source)}.compressor", layer.ratio, inputs.source)
        keys = torch.cat([keys, _as_cached(reference, entries, layer)], 1)
        seen = torch.cat(
            [seen, visible_keys(len(positions), layer.ratio, reference.device) if chosen is None else chosen], 1
        )

    keys = keys[:, :, None].expand(-1, -1, layer.heads, -1)
    mixed = attend(query, keys, keys, keys.shape[3] ** -0.5, seen, reference.tensor(f"{module}.attn_sink"))
    groups = _rotated(mixed, -positions, layer).flatten(2).chunk(layer.groups, 2)
    rank = reference.weights.shape(f"{module}.wo_a")[0] // layer.groups
    low_rank = [
        reference.linear(f"{module}.wo_a", group, rows=range(number * rank, (number + 1) * rank))
        for number, group in enumerate(groups)
    ]
    return reference.linear(f"{module}.wo_b", torch.cat(low_rank, 2))


def plain_entry_scores(reference: Reference, index: int, layer: WindowedLayer, inputs: Inputs) -> Tensor:
    """[2, tokens, entries]."""
    assert inputs.source is not None
    module = reference.mixer_name(index)
    source = reference.mixer_name(layer.source)
    if reference.weights.has_matrix(f"{source}.indexer.wk"):
        entries = _pooled(reference, f"{source}.compressor", layer.ratio, inputs.source)
        keys = reference.norm(f"{source}.indexer.k_norm", reference.linear(f"{source}.indexer.wk", entries))
    else:
        keys = _pooled(reference, f"{source}.indexer.compressor", layer.ratio, inputs.source)
    keys = _as_cached(reference, keys, layer)

    query = reference.linear(f"{module}.indexer.wq_b", _query_latent(reference, module, inputs.x))
    width = query.shape[2]
    query = _rotated(query.unflatten(2, (-1, keys.shape[2])), torch.arange(query.shape[1], device=query.device), layer)
    if reference.prefers_fp8:
        query[1] = fp8_rounded(query[1])
    weights = reference.linear(f"{module}.indexer.weights_proj", inputs.x) * width**-0.5
    return index_scores(query, keys, weights, layer.ratio)


def listed(lists: Tensor, slots: Tensor, visible: Tensor) -> Tensor:
    """bool [tokens, slots]: which of `slots` each token's list holds. One that sees nothing has no list."""
    return selected_keys(slots, lists) & visible.any(1, keepdim=True)


def wrong_candidates(kept: Tensor, visible: Tensor, scores: Tensor, size: int, count: int) -> Tensor:
    """bool [tokens]: whether `kept` [tokens, blocks] is not the newest block of `size` entries and the best others."""

    def by_block(values: Tensor) -> Tensor:
        return F.pad(values, (0, -values.shape[1] % size), value=-torch.inf).unflatten(1, (-1, size)).amax(2)

    best = by_block(scores.masked_fill(~visible, -torch.inf))
    seen = best > -torch.inf
    newest = seen & ~F.pad(seen[:, 1:], (0, 1))
    others = seen & ~newest
    return (newest & ~kept).any(1) | wrong_lists(kept & ~newest, count - 1, best.masked_fill(~others, 0), others)


def _query_latent(reference: Reference, module: str, x: Tensor) -> Tensor:
    return reference.norm(f"{module}.q_norm", reference.linear(f"{module}.wq_a", x))


def _pooled(reference: Reference, module: str, ratio: int, x: Tensor) -> Tensor:
    """[2, entries, dim], normed."""
    count = x.shape[1] // ratio

    def by_block(name: str) -> Tensor:
        rows = reference.linear(f"{module}.{name}", x)
        return rows[:, : count * ratio].unflatten(1, (count, ratio))

    values = by_block("wkv")
    gates = by_block("wgate") if ratio > 1 else torch.zeros_like(values)
    if f"{module}.ape" in reference.weights:
        gates = gates + reference.tensor(f"{module}.ape")
    dim = len(reference.tensor(f"{module}.norm.weight"))
    if values.shape[3] > dim:  # a block's first halves belong to the next entry

        def overlapped(rows: Tensor, absent: float) -> Tensor:
            earlier = F.pad(rows[..., :dim], (0, 0, 0, 0, 1, 0), value=absent)[:, :count]
            return torch.cat([earlier, rows[..., dim:]], 2)

        values, gates = overlapped(values, 0.0), overlapped(gates, -torch.inf)
    return reference.norm(f"{module}.norm", (gates.softmax(2) * values).sum(2))


def _as_cached(reference: Reference, entries: Tensor, layer: WindowedLayer) -> Tensor:
    entries = _rotated(entries, torch.arange(entries.shape[1], device=entries.device) * layer.ratio, layer)
    if reference.prefers_fp8:
        entries[1] = fp8_rounded(entries[1])
    return entries


def _rotated(x: Tensor, positions: Tensor, layer: WindowedLayer) -> Tensor:
    """The last pairs of [2, positions, ..., dim], as complex numbers."""
    angles = positions[:, None] * layer.frequencies.to(x.device)
    turns = torch.polar(torch.ones_like(angles), angles)
    plain, even, odd = (
        x[..., : -2 * turns.shape[1]],
        x[..., -2 * turns.shape[1] :: 2],
        x[..., 1 - 2 * turns.shape[1] :: 2],
    )
    turned = torch.complex(even, odd) * (turns[:, None] if x.ndim == 4 else turns)
    return torch.cat([plain, torch.view_as_real(turned).flatten(-2)], -1)
