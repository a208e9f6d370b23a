"""Sparse attention: an indexer's keys and scores, the best of those, and attention over a list of cache slots."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.packing import FP8_MAX, SMALLEST_KV_AMAX
from mlaserve.kernels.reference.cache import read_cache, rotate
from mlaserve.kernels.types import IndexCache, IndexQueries, IndexSettings, KVCache, PagedPlan, Rotary

_ELEMENTS_AT_ONCE = 2**24


class Sequence(NamedTuple):
    """The tokens of a plan that belong to one sequence. All but `pages` and `end` have a value for each."""

    tokens: Tensor  # among the step's
    score_rows: Tensor
    visible: Tensor  # how many keys it sees
    pages: Tensor
    end: int  # the most keys that one sees


def sequences(plan: PagedPlan) -> Iterator[Sequence]:
    """Without padding. One with many tokens comes in parts, so that each has a bounded number of scores."""
    blocks = plan.blocks.cpu().long()
    block, offset = (torch.arange(plan.block_tokens, device="cpu") < blocks[:, t.TOKENS, None]).nonzero(as_tuple=True)
    own = blocks[block]
    visible = torch.minimum(own[:, t.POSITION] + offset + 1, own[:, t.END])
    fields = torch.stack([own[:, t.FIRST] + offset, block * plan.block_tokens + offset, visible])
    for row in own[:, t.ROW].unique().tolist():
        whole = fields[:, own[:, t.ROW] == row]
        whole = whole[:, whole[2].argsort()]
        for part in whole.split(max(_ELEMENTS_AT_ONCE // int(whole[2, -1]), 1), 1):
            tokens, score_rows, seen = part.to(plan.blocks.device)
            yield Sequence(tokens, score_rows, seen, plan.page_table[row], int(part[2, -1]))


def planned_tokens(plan: PagedPlan) -> Tensor:
    offsets = torch.arange(plan.block_tokens, device=plan.blocks.device)
    return (plan.blocks[:, t.FIRST, None] + offsets)[offsets < plan.blocks[:, t.TOKENS, None]]


def cache_slots(pages: Tensor, positions: Tensor, page_size: int) -> Tensor:
    return pages[positions // page_size].long() * page_size + positions % page_size


def read_index_keys(cache: IndexCache, slots: Tensor) -> Tensor:
    """Float32 [slots, dim]."""
    keys = cache.data.flatten(0, 1).view(torch.uint8)[slots].view(cache.data.dtype).float()
    return keys if cache.scales is None else keys * cache.scales.flatten(0, 1)[slots]


def quantize_vectors(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values, and a scale for each vector along the last axis, which is 1 unless `dtype` is an FP8."""
    if dtype not in FP8_MAX:
        return x.to(dtype), torch.ones_like(x[..., :1])
    scales = x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_KV_AMAX) / FP8_MAX[dtype]
    return (x / scales).to(dtype), scales


def store_index(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    settings: IndexSettings,
    positions: Tensor,
    rotary: Rotary,
    slots: Tensor,
    cache: IndexCache,
) -> IndexQueries:
    """Normalise and rotate `key` [tokens, dim] in place, and cache it. Rotate `query` [tokens, heads, dim]."""
    rope = rotary.table.shape[1]
    rotated = slice(rope) if settings.rope_first else slice(-rope, None)
    wide_key = F.layer_norm(key.float(), key.shape[1:], settings.gain, settings.bias, settings.eps)
    wide_query = query.to(torch.float32, copy=True)
    rotate(wide_key[:, None, rotated], positions, rotary)
    rotate(wide_query[..., rotated], positions, rotary)
    key.copy_(wide_key)

    real = slots >= 0
    where = slots[real].long()
    entries, scales = quantize_vectors(wide_key[real], cache.data.dtype)
    cache.data.flatten(0, 1).view(torch.uint8)[where] = entries.view(torch.uint8)
    if cache.scales is not None:
        cache.scales.flatten(0, 1)[where] = scales
    values, scales = quantize_vectors(wide_query, cache.data.dtype)
    return IndexQueries(values, weights.float() * settings.weight_scale * scales[..., 0])


def score_index(queries: IndexQueries, cache: IndexCache, plan: PagedPlan, top_k: int) -> Tensor:
    """Float32 [blocks * block tokens, at least the longest context]: the sum over heads of weight * relu(query . key).

    Only a token's visible positions are defined, and only if they are more than `top_k`.
    """
    long = [sequence for sequence in sequences(plan) if sequence.end > top_k]
    longest = max((sequence.end for sequence in long), default=0)
    scores = queries.weights.new_empty(len(plan.blocks) * plan.block_tokens, longest)
    for sequence in long:
        scores[sequence.score_rows, : sequence.end] = score_sequence(queries, cache, sequence)
    return scores


def score_sequence(queries: IndexQueries, cache: IndexCache, sequence: Sequence) -> Tensor:
    """[its tokens, its end]."""
    values = queries.values.view(torch.uint8)[sequence.tokens].view(queries.values.dtype).float()
    weights = queries.weights[sequence.tokens, None]
    step = max(4 * _ELEMENTS_AT_ONCE // max(weights.numel(), 4 * values.shape[2]), 1)
    parts = []
    for positions in torch.arange(sequence.end, device=values.device).split(step):
        keys = read_index_keys(cache, cache_slots(sequence.pages, positions, cache.data.shape[1]))
        parts.append((weights @ (values @ keys.T).relu_())[:, 0])
    return torch.cat(parts, 1)


def select_top(scores: Tensor, plan: PagedPlan, page_size: int, out: Tensor, mask: Tensor | None = None) -> None:
    """For the plan's tokens, fill int32 `out` [tokens, top_k] with the cache slots of the best visible positions.

    Of equal scores the earlier position wins. A list is in the order of its positions, and a short one ends in -1s.
    `mask` gets the same choice as the bits of a `KeyMask`.
    """
    top_k = out.shape[1]
    for sequence in sequences(plan):
        visible = sequence.visible[:, None]
        best = torch.arange(top_k, device=out.device).expand(len(visible), -1)
        if sequence.end > top_k:
            hidden = torch.arange(sequence.end, device=out.device) >= visible
            own = torch.where(visible > top_k, scores[sequence.score_rows, : sequence.end], 0.0)
            order = own.masked_fill_(hidden, -torch.inf).sort(descending=True, stable=True).indices
            best = order[:, :top_k].sort().values
        slots = cache_slots(sequence.pages, best.clamp(max=sequence.end - 1), page_size)
        out[sequence.tokens] = torch.where(best < visible, slots, -1).int()
        if mask is not None:
            words = best.new_zeros(len(best), mask.shape[1])
            mask[sequence.tokens] = words.scatter_add_(1, best // 32, 1 << best % 32).int()


def sparse_attention(
    query: Tensor, cache: KVCache, plan: PagedPlan, lists: Tensor, sinks: Tensor | None, scale: float, out: Tensor
) -> None:
    """Absorbed MLA for the plan's tokens of `query` [tokens, heads, key dim], each over its row of `lists`.

    A list holds no more slots than its token sees keys, and then -1s. A head's `sinks` value is a score with no value.
    """
    tokens = planned_tokens(plan)
    out[tokens] = attend_lists(query[tokens], cache, lists[tokens], sinks, scale).to(out.dtype)


def attend_lists(query: Tensor, cache: KVCache, lists: Tensor, sinks: Tensor | None, scale: float) -> Tensor:
    """Float32 [tokens, heads, latent], for every row."""
    out = query.new_empty(*query.shape[:2], cache.value_dim, dtype=torch.float32)
    step = max(2 * _ELEMENTS_AT_ONCE // (lists.shape[1] * max(query.shape[1:])), 1)
    for start in range(0, len(query), step):
        tokens = slice(start, start + step)
        slots = lists[tokens]
        absent = slots < 0
        present_slots = torch.where(absent, slots[:, :1], slots)  # another slot may hold NaN
        entries = read_cache(cache, present_slots.flatten(), torch.float32).view(*slots.shape, -1)
        scores = (query[tokens].float() @ entries.mT * scale).masked_fill_(absent[:, None], -torch.inf)
        total = scores.logsumexp(2, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks[:, None])
        out[tokens] = (scores - total).exp() @ entries[..., : cache.value_dim]
    return out


def gate(x: Tensor, logits: Tensor) -> None:
    """Scale each element of `x` [tokens, width] by the sigmoid of its logit, in place."""
    x.copy_(x.float() * logits.float().sigmoid())
