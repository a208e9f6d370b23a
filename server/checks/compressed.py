"""Calls of windowed attention's operations against the reference, each on the inputs that it was given."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference import compressed
from mlaserve.kernels.reference.rings import kept_tokens
from mlaserve.kernels.reference.sparse import read_index_keys
from mlaserve.kernels.types import Entries, IndexCache, PagedPlan, Pooling, Rotary, TokenPlaces, Weight, WindowSettings
from mlaserve.server.checks.calls import Outcome, Run, SlotGuard, beyond, finite_rows, row_batches
from mlaserve.server.checks.deviation import Deviation, exactly, measure, rounding_tolerance, worst
from mlaserve.server.checks.sparse import judge_queries


def normalize_latents(
    run: Run,
    projected: Tensor,
    gains: tuple[Tensor, Tensor],
    eps: float,
    positions: Tensor,
    rotary: Rotary,
    feeds: Weight | None,
) -> Outcome:
    """What it quantizes on the way is checked with the GEMM that reads it."""
    latent, entries = out = run(projected, gains, eps, positions, rotary, feeds)
    tolerance = rounding_tolerance(projected.dtype)
    deviations = []
    for rows in row_batches(finite_rows(projected), projected.shape[1]):
        wanted_latent, wanted_entries = Ops.normalize_latents(
            projected[rows].float(), gains, eps, positions[rows], rotary
        )
        deviations.append(measure(latent.values[rows], wanted_latent.values, tolerance))
        deviations.append(measure(entries[rows], wanted_entries, tolerance))
    return out, worst(*deviations)


def pool_entries(
    run: Run,
    rows: Tensor,
    ring: Tensor | None,
    places: TokenPlaces,
    pooling: Pooling,
    rotary: Rotary,
    cache: IndexCache,
    page_size: int,
    unrotated: Tensor | None,
) -> Outcome:
    """If no token closes an entry, the next call of the same shapes is compared instead."""
    closing = torch.zeros_like(places.slots, dtype=torch.bool)
    closing[compressed.closing_tokens(places, pooling.ratio)] = True
    slots = torch.where(closing, compressed.entry_slots(places.slots, cache, page_size), -1)
    guard = SlotGuard(cache.data, slots)
    run(rows, ring, places, pooling, rotary, cache, page_size, unrotated)

    stored = cache.data.dtype
    tolerance = rounding_tolerance(stored if cache.scales is None else torch.float32)
    deviations: list[Deviation | None] = []
    for tokens in row_batches(guard.written_once & finite_rows(rows), 4 * pooling.span * rows.shape[1]):
        wanted = compressed.pooled(rows, ring, places, pooling, tokens)
        if unrotated is not None:
            deviations.append(measure(unrotated[tokens], wanted, rounding_tolerance(unrotated.dtype)))
        wanted = compressed.rotated_tail(wanted, places.positions[tokens] + 1 - pooling.ratio, rotary)
        values, scales = compressed.quantize_entries(wanted, stored)
        got = beyond(values.float() * scales, read_index_keys(cache, slots[tokens]), wanted)
        deviations.append(measure(got, wanted, tolerance))
    return None, worst(*deviations, exactly(guard.intact())) if deviations else None


def index_queries(
    run: Run, query: Tensor, weights: Tensor, weight_scale: float, positions: Tensor, rotary: Rotary, cache: IndexCache
) -> Outcome:
    queries = run(query, weights, weight_scale, positions, rotary, cache)
    exact = IndexCache(query.new_empty(0, dtype=torch.float32))
    deviations = []
    for rows in row_batches(finite_rows(query) & finite_rows(weights), 4 * query[0].numel()):
        wanted = Ops.index_queries(query[rows], weights[rows], weight_scale, positions[rows], rotary, exact)
        deviations.append(judge_queries(queries, rows, wanted, rounding_tolerance(query.dtype)))
    return queries, worst(*deviations)


def plan_entries(run: Run, plan: PagedPlan, ratio: int, candidates: tuple[int, int] | None) -> Outcome:
    out = run(plan, ratio, candidates)
    wanted = Ops.plan_entries(plan, ratio, candidates)
    assert wanted.by_token is not None
    return out, exactly(torch.equal(out.blocks, wanted.blocks) and torch.equal(out.by_token, wanted.by_token))


def block_maxima(run: Run, scores: Tensor, blocks: Tensor, size: int) -> Outcome:
    """A row that is too short to have been scored may hold anything, so those that hold a NaN do not count."""
    out = run(scores, blocks, size)
    counts = -(-blocks[:, t.END, None] // size)
    right = []
    for rows in row_batches(blocks[:, t.TOKENS] > 0, scores.shape[1]):
        wanted = Ops.block_maxima(scores[rows], blocks[rows], size)
        defined = (torch.arange(wanted.shape[1], device=out.device) < counts[rows]) & ~wanted.isnan()
        if defined.sum(1).max() > 1:  # the newest block alone says little
            right.append(bool(((out[rows] == wanted) | ~defined).all()))
    return out, exactly(all(right)) if right else None


def window_attention(
    run: Run,
    query: Tensor,
    current: Tensor,
    ring: Tensor,
    places: TokenPlaces,
    entries: Entries | None,
    settings: WindowSettings,
    rotary: Rotary,
    kept: Sequence[tuple[Tensor, Tensor]],
) -> Outcome:
    """The reference has to read the ring as it was, so the overwritten rows go back in for a while."""
    _, where = _ring_places(places, ring.shape[1])
    ring_rows = ring.flatten(0, 1)
    before = ring_rows[where]
    out, written = keep_rows(
        lambda *_: run(query, current, ring, places, entries, settings, rotary, kept), places, kept
    )
    after = ring_rows[where]
    ring_rows[where] = before

    real = finite_rows(query) & finite_rows(current)
    if settings.block:
        real = real.view(-1, settings.block).all(1).repeat_interleave(settings.block)
    deviations = []
    for batch in compressed.attention_batches(query, places, entries, settings):
        if len(tokens := batch[real[batch]]):
            wanted = compressed.attend_window(query, current, ring, places, entries, settings, rotary, tokens)
            deviations.append(measure(out[tokens], wanted, rounding_tolerance(out.dtype), cancels=False))
    ring_rows[where] = after
    return out, worst(*deviations, written) if deviations else None


def _ring_places(places: TokenPlaces, length: int) -> tuple[Tensor, Tensor]:
    """The tokens that a ring keeps, and their rows among all its state slots."""
    tokens = kept_tokens(places, length)
    return tokens, places.state_slots[places.rows[tokens]].long() * length + places.positions[tokens] % length


def keep_rows(run: Run, places: TokenPlaces, pairs: Sequence[tuple[Tensor, Tensor]]) -> Outcome:
    writes = []
    for _, ring in pairs:
        tokens, where = _ring_places(places, ring.shape[1])
        writes.append((tokens, where, SlotGuard(ring, where)))
    out = run(places, pairs)

    right = []
    for (current, ring), (tokens, where, guard) in zip(pairs, writes, strict=True):
        counted = guard.written_once & finite_rows(current)[tokens]
        if counted.any():
            right.append(torch.equal(ring.flatten(0, 1)[where[counted]], current[tokens[counted]]) and guard.intact())
    return out, exactly(all(right)) if right else None
