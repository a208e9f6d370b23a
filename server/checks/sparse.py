"""Calls of sparse attention's operations against the reference, each on the inputs that it was given.

Rounding may flip a borderline selection. So scores get a tolerance, and the top-k of those very scores none.
"""

import math

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.attention import unpack_bits
from mlaserve.kernels.reference.sparse import (
    attend_lists,
    planned_tokens,
    quantize_vectors,
    read_index_keys,
    score_sequence,
    sequences,
)
from mlaserve.kernels.types import IndexCache, IndexQueries, IndexSettings, KVCache, PagedPlan, Rotary
from mlaserve.server.checks.calls import Outcome, Run, SlotGuard, beyond, finite_rows, row_batches
from mlaserve.server.checks.deviation import Deviation, exactly, measure, rounding_tolerance, worst

_FP8_SUM_TOLERANCE = 4e-3  # matrix instructions add FP8 products with fewer bits than float32 has
_UNWRITTEN = -2  # in a list


def store_index(
    run: Run,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    settings: IndexSettings,
    positions: Tensor,
    rotary: Rotary,
    slots: Tensor,
    cache: IndexCache,
) -> Outcome:
    guard = SlotGuard(cache.data, slots)
    before = key.clone()
    queries = run(query, key, weights, settings, positions, rotary, slots, cache)

    stored = cache.data.dtype
    tolerance = rounding_tolerance(key.dtype)
    real = finite_rows(before) & finite_rows(query) & finite_rows(weights) & guard.written_once
    deviations: list[Deviation | None] = []
    for rows in row_batches(real, 4 * query[0].numel()):
        wanted_key = before[rows].float()
        places = torch.arange(len(rows), device=rows.device)
        exact = IndexCache(wanted_key.new_empty(1, *wanted_key.shape))
        wanted = Ops.store_index(
            query[rows].float(), wanted_key, weights[rows], settings, positions[rows], rotary, places, exact
        )
        deviations.append(measure(key[rows], wanted_key, tolerance))
        cached = read_index_keys(cache, slots[rows].long())
        deviations.append(measure(beyond(_nearest(wanted_key, stored), cached, wanted_key), wanted_key, tolerance))
        deviations.append(judge_queries(queries, rows, wanted, tolerance))
    return queries, worst(*deviations, exactly(guard.intact())) if deviations else None


def judge_queries(queries: IndexQueries, rows: Tensor, wanted: IndexQueries, tolerance: float) -> Deviation | None:
    """Some `rows` of `queries`, against the same in float32."""
    stored = queries.values.dtype
    got = queries.values.view(torch.uint8)[rows].view(stored).float() * queries.weights[rows, :, None]
    weighted = wanted.values * wanted.weights[..., None]
    nearest = _nearest(wanted.values, stored) * wanted.weights[..., None]
    signs = exactly(torch.equal(queries.weights[rows].sign(), wanted.weights.sign()))  # for the ReLU
    return worst(measure(beyond(nearest, got, weighted), weighted, tolerance), signs)


def _nearest(x: Tensor, dtype: torch.dtype) -> Tensor:
    values, scales = quantize_vectors(x, dtype)
    return values.float() * scales


def score_index(run: Run, queries: IndexQueries, cache: IndexCache, plan: PagedPlan, top_k: int) -> Outcome:
    """Up to `top_k` keys nothing is scored, so the next call of the same shapes is compared instead."""
    scores = run(queries, cache, plan, top_k)
    tolerance = rounding_tolerance(torch.float32) if cache.scales is None else _FP8_SUM_TOLERANCE
    finite = finite_rows(queries.weights)
    deviations = []
    for sequence in (sequence for sequence in sequences(plan) if sequence.end > top_k):
        visible = sequence.visible[:, None]
        defined = (torch.arange(sequence.end, device=scores.device) < visible) & (visible > top_k)
        defined &= finite[sequence.tokens, None]
        got = torch.where(defined, scores[sequence.score_rows, : sequence.end], 0.0)
        wanted = torch.where(defined, score_sequence(queries, cache, sequence), 0.0)
        deviations.append(measure(got, wanted, tolerance))
    return scores, worst(*deviations)


def select_top(
    run: Run, scores: Tensor, plan: PagedPlan, page_size: int, out: Tensor, mask: Tensor | None = None
) -> Outcome:
    tokens = planned_tokens(plan)
    out[tokens] = _UNWRITTEN  # the memory may hold the right answer from an earlier call
    wanted = out.clone()
    wanted_mask = None if mask is None else torch.zeros_like(mask)
    run(scores, plan, page_size, out, mask)
    Ops.select_top(scores, plan, page_size, wanted, wanted_mask)

    right = torch.equal(out, wanted)
    for sequence in sequences(plan) if mask is not None else ():
        assert mask is not None and wanted_mask is not None
        differing = unpack_bits(mask[sequence.tokens] ^ wanted_mask[sequence.tokens])[:, : sequence.end]
        right &= not (differing & (torch.arange(sequence.end, device=out.device) < sequence.visible[:, None])).any()
    return None, exactly(right) if len(tokens) else None


def sparse_attention(
    run: Run,
    query: Tensor,
    cache: KVCache,
    plan: PagedPlan,
    lists: Tensor,
    sinks: Tensor | None,
    scale: float,
    out: Tensor,
) -> Outcome:
    tokens = planned_tokens(plan)
    out[tokens] = math.nan
    run(query, cache, plan, lists, sinks, scale, out)
    real = torch.zeros(len(query), dtype=torch.bool, device=query.device).index_fill_(0, tokens.long(), True)
    deviations = []
    for rows in row_batches(real & finite_rows(query), query[0].numel()):
        wanted = attend_lists(query[rows], cache, lists[rows], sinks, scale)
        deviations.append(measure(out[rows], wanted, rounding_tolerance(out.dtype), cancels=False))
    return None, worst(*deviations)


def gate(run: Run, x: Tensor, logits: Tensor) -> Outcome:
    before = x.clone()
    run(x, logits)
    deviations = []
    for rows in row_batches(finite_rows(before) & finite_rows(logits), x.shape[1]):
        wanted = before[rows].float()
        Ops.gate(wanted, logits[rows])
        deviations.append(measure(x[rows], wanted, rounding_tolerance(x.dtype)))
    return None, worst(*deviations)
