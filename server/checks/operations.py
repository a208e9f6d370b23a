"""One call of an operation, compared with the float32 reference on a few of its rows.

Each function here takes the operation and then its arguments, and returns its result and the deviation. Rows whose
inputs are not finite are padding and are not compared; if there are no others, the deviation is None.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.packing import decode, round_activations
from mlaserve.kernels.reference.dense import rmsnorm
from mlaserve.kernels.types import Activations, ExpertWeights, KVCache, PagedPlan, Requests, Rotary, Routing, Weight
from mlaserve.server.checks.deviation import (
    ROUTER_TOLERANCE,
    Deviation,
    exactly,
    measure,
    rounding_tolerance,
    worst,
    wrong_selections,
)

Run = Callable[..., Any]
Outcome = tuple[Any, Deviation | None]

# The reference rounds activations as the format says, but a value near a boundary may go to the other neighbour.
# That is rare where both sides round the same input, and common for the experts' hidden values.
_FLIPS = {"none": 0.0, "fp8": 0.05, "fp8_power_of_two": 0.05, "mxfp4": 0.15}
_FP8_STEP = 2**-4  # the most that rounding to e4m3 moves a value
_DECODED_AT_ONCE = 2**25  # weights; bounds the memory that a large matrix takes in float32
_HEADS_AT_ONCE = 8


def _sizes(x: Tensor) -> Tensor:
    """Of each row, without a copy of `x`."""
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)))


def _watched(real: Tensor, result: Tensor | None = None) -> list[int]:
    """Of the rows that are `real`: the first, one inside, the last, and the last with a blank or broken result."""
    rows = real.cpu().nonzero()[:, 0]
    picks = [rows[:1], rows[len(rows) * 5 // 8 :][:1], rows[-1:]]
    if result is not None:
        sizes = _sizes(result).cpu()[rows]
        picks.append(rows[~sizes.isfinite() | (sizes == 0)][-1:])
    return torch.cat(picks).unique().tolist()


def _finite(x: Tensor) -> Tensor:
    return _sizes(x).isfinite()


def _product(x: Tensor, weight: Weight, index: int, gated: bool = False) -> Tensor:
    x, parts = round_activations(x, weight), []
    step = max(_DECODED_AT_ONCE // (128 * weight.columns), 1) * 128  # whole blocks of scales
    for start in range(0, weight.rows, step):
        scale = weight.scale
        if scale is not None:
            scale = scale[:, start // weight.row_group : (start + step) // weight.row_group]
        parts.append(x @ decode(replace(weight, data=weight.data[:, start : start + step], scale=scale), index).T)
    out = torch.cat(parts, 1)
    return torch.nn.functional.silu(out.chunk(2, 1)[0]) * out.chunk(2, 1)[1] if gated else out


def embed(run: Run, ids: Tensor, table: Tensor, first: int, scale: float) -> Outcome:
    out = run(ids, table, first, scale)
    held = (ids >= first) & (ids < first + len(table))
    rows = _watched(held, out) + _watched(~held)
    return out, measure(out[rows], Ops.embed(ids[rows], table, first, scale), rounding_tolerance(out.dtype))


def add(run: Run, x: Tensor, other: Tensor) -> Outcome:
    rows = _watched(_finite(x) & _finite(other))
    wanted = x[rows].float() + other[rows].float()
    out = run(x, other)
    return out, measure(out[rows], wanted, rounding_tolerance(out.dtype))


def add_rmsnorm(
    run: Run,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scale: float = 1.0,
    feeds: Weight | None = None,
) -> Outcome:
    """What it quantizes on the way is checked with the product that reads it."""
    normed, total = out = run(x, residual, weight, eps, scale, feeds)
    rows = _watched(_finite(x) if residual is None else _finite(x) & _finite(residual), normed.values)
    wanted = x[rows].float() if residual is None else residual[rows].float() + scale * x[rows].float()
    tolerance = rounding_tolerance(x.dtype)
    return out, worst(
        measure(total[rows], wanted, tolerance),
        measure(normed.values[rows], rmsnorm(wanted.to(x.dtype).float(), weight, eps), tolerance),
    )


def matmul(run: Run, x: Activations, weight: Weight, gated: bool = False, float32: bool = False) -> Outcome:
    out = run(x, weight, gated, float32)
    if not weight.data.numel():  # more ranks than there are rows or columns
        return out, exactly(not out.any())
    rows = _watched(_finite(x.values), out)
    tolerance = rounding_tolerance(x.values.dtype) + _FLIPS[weight.activations]
    return out, measure(out[rows], _product(x.values[rows], weight, 0, gated), tolerance)


def route(run: Run, x: Tensor, router: Weight, bias: Tensor | None, routing: Routing, valid: Tensor) -> Outcome:
    ids, weights = out = run(x, router, bias, routing, valid)
    real = (torch.arange(len(x) // len(valid), device=x.device) < valid[:, None]).flatten()
    rows = _watched(real & _finite(x), weights)
    logits = _product(x[rows], router, 0).cpu()
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    chosen, always = ids[rows].cpu().tensor_split([routing.top_k], 1)
    if not rows or not scores.isfinite().all():
        return out, None
    if (
        wrong_selections(scores, None if bias is None else bias.cpu(), chosen, routing).any()
        or (always != router.rows + torch.arange(routing.always)).any()
        or ((ids != -1).any(1) & ~real).any()
    ):
        return out, exactly(False)
    wanted = scores.gather(1, chosen.long())
    wanted /= wanted.sum(1, keepdim=True) + 1e-20 if routing.renormalize else 1
    return out, measure(
        weights[rows], torch.cat([wanted * routing.scaling, torch.ones_like(always)], 1), ROUTER_TOLERANCE
    )


def experts(
    run: Run, x: Activations, ids: Tensor, weights: Tensor, held: ExpertWeights, valid: Tensor | None = None
) -> Outcome:
    """The last real row of `ids` is overwritten with the last experts that are held here."""
    values, end, choices = x.values, held.first + held.down.stack, ids.shape[1]
    real = _finite(values) & (torch.arange(len(ids), device=ids.device) < (len(ids) if valid is None else valid[0]))
    if last := _watched(real & (ids >= 0).any(1))[-1:]:
        ids[last[0]] = torch.arange(end - choices, end, device=ids.device).clamp(min=-1)
    out = run(x, ids, weights, held, valid)
    here = ((ids >= held.first) & (ids < end)).any(1) & bool(held.down.data.numel())
    elsewhere = exactly(not (real & ~here & (_sizes(out) != 0)).any())
    rows = _watched(real & here, out)
    inputs, local, shares = values[rows], ids[rows].cpu() - held.first, weights[rows]
    wanted = torch.zeros_like(inputs, dtype=torch.float32)
    for expert in local[(local >= 0) & (local < held.down.stack)].unique().tolist():
        hidden = _product(inputs, held.gate_up, expert, gated=True).to(values.dtype)
        share = torch.where((local == expert).to(shares.device), shares, 0.0).sum(1, keepdim=True)
        wanted += _product(hidden, held.down, expert) * share
    tolerance = 1.5 * rounding_tolerance(out.dtype) + 2 * _FLIPS[held.down.activations]
    return out, worst(measure(out[rows], wanted, tolerance), elsewhere if last else None)


def rotate(run: Run, x: Tensor, positions: Tensor, rotary: Rotary) -> Outcome:
    rows = _watched(_finite(x))
    wanted = x[rows].float()
    run(x, positions, rotary)
    Ops.rotate(wanted, positions[rows], rotary)
    return None, measure(x[rows], wanted, rounding_tolerance(x.dtype))


def _store(reference: Run, run: Run, projected: Tensor, *arguments: Any) -> Outcome:
    """Where a slot of -1 would land if it were clamped or wrapped, nothing may change."""
    *settings, positions, rotary, slots, cache = arguments
    everywhere = cache.data.flatten(0, 1).view(torch.uint8)
    places, inverse, counts = slots.cpu().unique(return_inverse=True, return_counts=True)
    rows = _watched(_finite(projected).cpu() & ((counts == 1) & (places >= 0))[inverse])
    edges = [slot for slot in (0, len(everywhere) - 1) if slot not in places]
    wanted, before = projected[rows].float(), everywhere[edges]
    run(projected, *arguments)
    if not rows:
        return None, None
    entries = wanted.new_zeros(1, len(rows), *cache.data.shape[2:])
    own = KVCache(entries, None, cache.value_dim, cache.latent, torch.float32)
    reference(wanted, *settings, positions[rows], rotary, torch.arange(len(rows), device=slots.device), own)
    tolerance = rounding_tolerance(projected.dtype)
    stored = Ops.read_cache(cache, slots[rows], torch.float32)
    kept = slice(None) if cache.latent else slice(-2 * cache.data.shape[2])  # of grouped attention, only the queries
    return None, worst(
        measure(projected[rows, kept], wanted[:, kept], tolerance),
        measure(stored, entries[0], tolerance + (0 if cache.scales is None else 1.5 * _FP8_STEP)),
        exactly(torch.equal(everywhere[edges], before)),
    )


def store_latent(run: Run, *arguments: Any) -> Outcome:
    return _store(Ops.store_latent, run, *arguments)


def store_grouped(run: Run, *arguments: Any) -> Outcome:
    return _store(Ops.store_grouped, run, *arguments)


def absorb_query(run: Run, query: Tensor, key_up: Tensor, positions: Tensor, rotary: Rotary) -> Outcome:
    out = run(query, key_up, positions, rotary)
    rows = _watched(_finite(query), out)
    wanted = Ops.absorb_query(query[rows].float(), key_up.float(), positions[rows], rotary)
    parts = (x.tensor_split([key_up.shape[2]], 2) for x in (out[rows], wanted))
    return out, worst(*(measure(a, b, rounding_tolerance(out.dtype)) for a, b in zip(*parts, strict=True)))


def expand_values(run: Run, mixed: Tensor, value_up: Tensor, out: Tensor) -> Outcome:
    run(mixed, value_up, out.fill_(math.nan))
    rows = _watched(_finite(mixed), out)
    wanted = out[rows].float()
    Ops.expand_values(mixed[rows].float(), value_up.float(), wanted)
    return None, measure(out[rows], wanted, rounding_tolerance(out.dtype))


def _attention(out: Tensor, lse: Tensor, wanted: Tensor, wanted_lse: Tensor) -> Deviation | None:
    """An error in the logarithm is a relative error in the sum, so it is measured beside a 1."""
    sums = (torch.stack([x, torch.ones_like(x)], -1) for x in (lse, wanted_lse))
    tolerance = rounding_tolerance(out.dtype)
    return worst(measure(out, wanted, tolerance), measure(next(sums), next(sums), tolerance))


def paged_attention(
    run: Run, query: Tensor, cache: KVCache, plan: PagedPlan, scale: float, out: Tensor, lse: Tensor
) -> Outcome:
    blocks = plan.blocks[:, : t.START].cpu()
    real = blocks[:, t.TOKENS] > 0
    watched = blocks[sorted({*_watched(real), *_watched(real & (blocks[:, t.END] == blocks[:, t.END].max()))[:1]})]
    parts = [slice(first, first + tokens) for _, first, tokens, *_ in watched.tolist()]
    for part in parts:  # the memory may hold the right answer from an earlier call
        out[part] = math.nan
    run(query, cache, plan, scale, out, lse)
    watched[:, t.FIRST], deviations = 0, []
    for part, block in zip(parts, watched.split(1), strict=True):
        wanted = torch.empty_like(out[part], dtype=torch.float32), torch.empty_like(lse[part])
        Ops.paged_attention(query[part], cache, PagedPlan(plan.page_table, block, plan.block_tokens), scale, *wanted)
        deviations.append(_attention(out[part], lse[part], *wanted))
    return None, worst(*deviations)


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
) -> Outcome:
    """A long context has room in float32 for some of the heads only: evenly spread ones, with the first and last."""
    spans = segments.tolist()
    owners = {
        first + row: (row, *keys) for first, size, *keys in (spans[0], spans[-1]) for row in (0, size // 2, size - 1)
    }
    rows = sorted(owners)
    wanted, wanted_lse = out[rows].float(), lse[rows]
    if not context:
        wanted, wanted_lse, out[rows] = wanted.zero_(), wanted_lse.fill_(-math.inf), math.nan
    run(query, key, shared_key, value, segments, scale, out, lse, context)
    count = query.shape[1] if len(key) <= 1024 else min(query.shape[1], _HEADS_AT_ONCE)
    heads = torch.linspace(0, query.shape[1] - 1, count).round().long().to(query.device)
    wanted, wanted_lse = wanted[:, heads], wanted_lse[:, heads]
    for index, row in enumerate(rows):
        position, first_key, keys = owners[row]
        span, own = slice(first_key, first_key + (keys if context else position + 1)), slice(index, index + 1)
        tensors = query[row, heads][None], key[span, heads], shared_key[span], value[span, heads]
        Ops.prefill_attention(
            *tensors, torch.tensor([[0, 1, 0, len(tensors[1])]]), scale, wanted[own], wanted_lse[own], True
        )
    return None, _attention(out[rows][:, heads], lse[rows][:, heads], wanted, wanted_lse)


def gather(run: Run, table: Requests, rows: Tensor, page_size: int, draft: int, inputs: t.TokenInputs) -> Outcome:
    wanted = t.TokenInputs(*(tensor.clone() for tensor in inputs))
    blocks = run(table, rows, page_size, draft, inputs)
    pairs = zip((blocks, *inputs), (Ops.gather(table, rows, page_size, draft, wanted), *wanted), strict=True)
    return blocks, exactly(all(torch.equal(*pair) for pair in pairs))


def sample(run: Run, logits: Tensor, table: Requests, rows: Tensor, positions: Tensor) -> Outcome:
    """A token counts if the reference draws it too, or would with the least of help: a near-tie may go either way."""
    tokens = run(logits, table, rows, positions)
    real, agreed = (rows >= 0) & _finite(logits), []
    for index in _watched(real):
        token, own = int(tokens[index]), logits[index, None].to(torch.float32, copy=True)
        rest = table, rows[index, None], positions[index, None]
        if (wanted := int(Ops.sample(own, *rest))) != token and 0 <= token < own.shape[1]:
            own[0, token] += 1e-4 * (1 + own[0, token].abs())
            wanted = int(Ops.sample(own, *rest))
        agreed.append(wanted == token)
    return tokens, exactly(all(agreed)) if agreed else None


def _excerpt(table: Requests, rows: Tensor) -> Requests:
    return Requests(*(tensor[rows] for tensor in table))


def commit(run: Run, table: Requests, rows: Tensor, decoding: Tensor, sampled: Tensor) -> Outcome:
    watched, width = _watched(rows >= 0), table.pending.shape[1]
    wanted = _excerpt(table, rows[watched])
    out, agreed = run(table, rows, decoding, sampled), []
    for place, index in enumerate(watched):
        first = index + min(index, int(decoding)) * (width - 1)
        kept = Ops.commit(wanted, torch.tensor([place]), index < decoding, sampled[first:])
        count, last, *tokens = kept[0].tolist()
        agreed.append(out[index, : 2 + count].tolist() == [count, first + last, *tokens[:count]])
    got = _excerpt(table, rows[watched])
    pairs = (got.length, wanted.length), (got.pending[:, 0], wanted.pending[:, 0]), (got.marks, wanted.marks)
    return out, exactly(all(agreed) and all(torch.equal(*pair) for pair in pairs)) if watched else None


# `plan_paged` is checked through the attention that follows its plan; `read_cache` is the reference's own.
COMPARISONS: dict[str, Callable[..., Outcome]] = {
    function.__name__: function
    for function in (
        *(embed, add, add_rmsnorm, matmul, route, experts, gather, sample, commit, rotate, store_latent, store_grouped),
        *(absorb_query, paged_attention, expand_values, prefill_attention),
    )
}
