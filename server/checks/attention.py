"""Calls of attention, and of the operations that feed the KV cache, against the reference."""

import math
from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.cache import write_cache
from mlaserve.kernels.types import KeyMask, KVCache, PagedPlan, Rotary
from mlaserve.server.checks.calls import ELEMENTS_AT_ONCE, Outcome, Run, SlotGuard, beyond, finite_rows, row_batches
from mlaserve.server.checks.deviation import Deviation, exactly, measure, rounding_tolerance, worst

_NEEDLE_KEYS = 256  # from here on, one key among the others is too small a part of the result to be missed


def rotate(run: Run, x: Tensor, positions: Tensor, rotary: Rotary) -> Outcome:
    before = x.clone()
    run(x, positions, rotary)
    deviations = []
    for rows in row_batches(finite_rows(before), x[0].numel()):
        wanted = before[rows].float()
        Ops.rotate(wanted, positions[rows], rotary)
        deviations.append(measure(x[rows], wanted, rounding_tolerance(x.dtype)))
    return None, worst(*deviations)


def store_latent(run: Run, *arguments: Any) -> Outcome:
    return _store(Ops.store_latent, run, *arguments)


def store_grouped(run: Run, *arguments: Any) -> Outcome:
    return _store(Ops.store_grouped, run, *arguments)


def _store(reference: Run, run: Run, projected: Tensor, *arguments: Any) -> Outcome:
    *settings, positions, rotary, slots, cache = arguments
    guard = SlotGuard(cache.data, slots)
    before = projected.clone()
    run(projected, *arguments)

    deviations: list[Deviation | None] = []
    tolerance = rounding_tolerance(projected.dtype)
    kept = slice(None) if cache.latent else slice(-2 * cache.data.shape[2])  # of grouped attention, only the queries
    for rows in row_batches(finite_rows(before) & guard.written_once, before[0].numel()):
        wanted = before[rows].float()
        entries = wanted.new_zeros(1, len(rows), *cache.data.shape[2:])
        exact = KVCache(entries, None, cache.value_dim, cache.latent, torch.float32)
        reference(wanted, *settings, positions[rows], rotary, torch.arange(len(rows), device=rows.device), exact)
        deviations.append(measure(projected[rows, kept], wanted[:, kept], tolerance))
        stored = _less_quantization(cache, slots[rows], entries[0])
        parts = (x.tensor_split([cache.value_dim], 2) for x in (stored, entries[0]))
        deviations += (measure(got, part, tolerance) for got, part in zip(*parts, strict=True))
    if not deviations:
        return None, None
    return None, worst(*deviations, exactly(guard.intact()))


def _less_quantization(cache: KVCache, slots: Tensor, wanted: Tensor) -> Tensor:
    """The entries at `slots`, each element moved towards `wanted` by as much as an FP8 cache has to lose of it."""
    stored = Ops.read_cache(cache, slots, torch.float32)
    if cache.scales is None:
        return stored.to(cache.dtype)
    nearest = cache._replace(
        data=cache.data.new_empty(1, *wanted.shape), scales=cache.scales.new_empty(1, *wanted.shape[:2], 2)
    )
    places = torch.arange(len(wanted), device=wanted.device)
    write_cache(nearest, places, *wanted.tensor_split([cache.value_dim], 2))
    return beyond(Ops.read_cache(nearest, places, torch.float32), stored, wanted).to(cache.dtype)


def absorb_query(run: Run, query: Tensor, key_up: Tensor, positions: Tensor, rotary: Rotary) -> Outcome:
    out = run(query, key_up, positions, rotary)
    deviations: list[Deviation | None] = []
    for rows in row_batches(finite_rows(query), out[0].numel()):
        wanted = Ops.absorb_query(query[rows].float(), key_up.float(), positions[rows], rotary)
        parts = (x.tensor_split([key_up.shape[2]], 2) for x in (out[rows], wanted))
        deviations += (measure(got, part, rounding_tolerance(out.dtype)) for got, part in zip(*parts, strict=True))
    return out, worst(*deviations)


def expand_values(run: Run, mixed: Tensor, value_up: Tensor, out: Tensor) -> Outcome:
    run(mixed, value_up, out.fill_(math.nan))
    deviations = []
    for rows in row_batches(finite_rows(mixed), mixed[0].numel()):
        wanted = out.new_empty((len(rows), *out.shape[1:]), dtype=torch.float32)
        Ops.expand_values(mixed[rows].float(), value_up.float(), wanted)
        deviations.append(measure(out[rows], wanted, rounding_tolerance(out.dtype)))
    return None, worst(*deviations)


def _judge(out: Tensor, lse: Tensor, wanted: Tensor, wanted_lse: Tensor) -> Deviation | None:
    """A long row's result is small because it is an average, and must not hide behind the short rows' results.

    An error in the logarithm is a relative error in the sum, so it counts as it is, unless the scores are large.
    """
    tolerance = rounding_tolerance(out.dtype)
    gaps = torch.where(lse == wanted_lse, 0.0, (lse - wanted_lse).abs() / (1 + wanted_lse.abs() / 64))  # as -inf does
    in_lse = Deviation(float(gaps.nan_to_num(math.inf, math.inf).max()), tolerance / 2)
    return worst(measure(out, wanted, tolerance, cancels=False), in_lse)


def paged_attention(
    run: Run, query: Tensor, cache: KVCache, plan: PagedPlan, scale: float, out: Tensor, lse: Tensor
) -> Outcome:
    blocks = plan.blocks[plan.blocks[:, t.TOKENS] > 0].long()
    blocks = blocks[blocks[:, t.END].argsort(descending=True, stable=True)]
    ends = blocks[:, t.END].tolist()
    offsets = torch.arange(plan.block_tokens, device=query.device)
    present = offsets < blocks[:, t.TOKENS, None]  # [blocks, block tokens], like the next two
    tokens = torch.where(present, blocks[:, t.FIRST, None] + offsets, blocks[:, t.FIRST, None])
    visible = torch.minimum(blocks[:, t.POSITION, None] + offsets + 1, blocks[:, t.END, None])
    pages = plan.page_table

    if ends and ends[0] >= _NEEDLE_KEYS:
        _plant_needles(query[int(tokens[0, 0])], cache, pages[int(blocks[0, t.ROW])], int(visible[0, 0]), scale)
    out[tokens] = math.nan  # the memory may hold the right answer from an earlier call
    run(query, cache, plan, scale, out, lse)

    present &= finite_rows(query)[tokens]
    rows_per_block = plan.block_tokens * query.shape[1]
    per_key = max(cache.data[0, 0].numel(), rows_per_block)
    deviations = []
    done = 0
    while done < len(ends):  # blocks of about equal length go together
        per_block = max(ends[done] * per_key, rows_per_block * query.shape[2])
        batch = slice(done, done + max(ELEMENTS_AT_ONCE // per_block, 1))
        own_pages = pages[blocks[batch, t.ROW], : -(-ends[done] // cache.data.shape[1])]
        wanted, wanted_lse = _attend(query[tokens[batch]], cache, own_pages, visible[batch], ends[done], scale)
        real = present[batch].nonzero(as_tuple=True)
        if len(rows := tokens[batch][real]):
            deviations.append(_judge(out[rows], lse[rows], wanted[real], wanted_lse[real]))
        done = batch.stop
    return None, worst(*deviations)


def _read_keys(cache: KVCache, pages: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 keys and values [..., positions, KV heads, dim] of the sequences that own `pages` [..., pages]."""
    page_size = cache.data.shape[1]
    slots = pages.gather(-1, positions // page_size).long() * page_size + positions % page_size
    entries = Ops.read_cache(cache, slots.flatten(), torch.float32).unflatten(0, slots.shape)
    return entries if cache.latent else entries[..., cache.value_dim :], entries[..., : cache.value_dim]


def _plant_needles(query: Tensor, cache: KVCache, pages: Tensor, length: int, scale: float) -> None:
    """Turn every other head of `query` [heads, dim] towards one key, from the last to the first.

    That key then draws about as much attention as all the others, so losing its page shows at any length.
    """
    heads = torch.arange(0, len(query), 2, device=query.device)
    positions = torch.linspace(length - 1, 0, len(heads), device=query.device).long()
    keys = _read_keys(cache, pages, positions)[0]
    needles = keys[torch.arange(len(heads), device=query.device), heads * keys.shape[1] // len(query)]
    gain = (math.log(length) + 2) / scale / needles.square().sum(1, keepdim=True).clamp(min=1)
    query[heads] += (gain * needles).to(query.dtype)


def _attend(
    query: Tensor, cache: KVCache, pages: Tensor, visible: Tensor, length: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Float32 results and log-sum-exps of many blocks at once, a bounded number of keys at a time.

    `query` is [blocks, tokens, heads, dim], and its token [b, i] sees the first visible[b, i] keys of `pages[b]`.
    """
    blocks, tokens, heads, _ = query.shape
    grouped = (query.float() * scale).unflatten(2, (cache.data.shape[2], -1))
    last = visible.amax(1, keepdim=True) - 1
    step = max(ELEMENTS_AT_ONCE // (blocks * max(cache.data[0, 0].numel(), tokens * heads)), 1)
    parts = []
    sums = []
    for start in range(0, length, step):
        positions = torch.arange(start, min(start + step, length), device=query.device)
        keys, values = _read_keys(cache, pages, torch.minimum(positions, last))  # past the last key lies NaN
        scores = torch.einsum("btkgd,bnkd->btkgn", grouped, keys)
        scores.masked_fill_((positions >= visible[..., None])[:, :, None, None], -1e30)
        sums.append(scores.logsumexp(-1))
        parts.append(torch.einsum("btkgn,bnkd->btkgd", scores.softmax(-1), values))
    lse = torch.stack(sums)
    out = (torch.stack(parts) * lse.softmax(0)[..., None]).sum(0)
    return out.flatten(2, 3), lse.logsumexp(0).flatten(2, 3)


def prefill_attention(
    run: Run,
    query: Tensor,
    key: Tensor,
    shared_key: Tensor,
    value: Tensor,
    segments: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
    context: bool,
    mask: KeyMask | None = None,
) -> Outcome:
    spans = segments.cpu()
    rows = torch.cat([torch.arange(first, first + size) for first, size, *_ in spans.tolist()]).to(query.device)
    rows = rows[finite_rows(query)[rows]]
    if not context:
        out[rows] = math.nan
    before = out.clone()
    lse_before = lse.clone()
    run(query, key, shared_key, value, segments, scale, out, lse, context, mask)

    deviations = []
    step = max(ELEMENTS_AT_ONCE // (max(len(key), len(query)) * query.shape[2]), 1)
    for start in range(0, query.shape[1] if len(rows) else 0, step):
        heads = slice(start, start + step)
        wanted = before[:, heads].float()
        wanted_lse = lse_before[:, heads]
        inputs = query[:, heads], key[:, heads], shared_key, value[:, heads]
        Ops.prefill_attention(*inputs, spans, scale, wanted, wanted_lse, context, mask)
        deviations.append(_judge(out[rows, heads], lse[rows, heads], wanted[rows], wanted_lse[rows]))
    return None, worst(*deviations)
