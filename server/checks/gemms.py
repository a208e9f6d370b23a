"""Calls that multiply by weights, against the reference: single matrices, the router and the experts.

The reference quantizes an activation from the very value that the kernel quantizes, so both land on the same level.
That is why FP8 and MXFP4 need no tolerance of their own.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.packing import decode, fake_quantize, row_span
from mlaserve.kernels.reference.dense import swiglu
from mlaserve.kernels.reference.moe import expert_scores, hashed_experts
from mlaserve.kernels.types import Activations, ExpertWeights, HashedChoice, Routing, Weight
from mlaserve.server.checks.calls import ELEMENTS_AT_ONCE, Outcome, Run, finite_rows, row_batches
from mlaserve.server.checks.deviation import (
    ROUTER_TOLERANCE,
    Deviation,
    exactly,
    measure,
    rounding_tolerance,
    worst,
    wrong_selections,
)

_FP8_ACCUMULATION = 2e-3  # Hopper's FP8 instructions keep about 14 bits of their sums
_WEIGHTS_AT_ONCE = 2 * ELEMENTS_AT_ONCE


def _tolerance(weight: Weight, dtype: torch.dtype) -> float:
    return rounding_tolerance(dtype) + _FP8_ACCUMULATION * (weight.activations.element == "e4m3")


def _gemm(x: Tensor, weight: Weight, index: int = 0) -> Tensor:
    """In float32, with a single matrix, of which only some rows are decoded at a time."""
    x = fake_quantize(x, weight)
    step = max(_WEIGHTS_AT_ONCE // (128 * weight.columns), 1) * 128  # whole blocks of scales
    parts = [x @ decode(row_span(weight, start, start + step), index).T for start in range(0, weight.rows, step)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def matmul(
    run: Run,
    x: Activations,
    weight: Weight,
    gated: bool = False,
    float32: bool = False,
    swiglu_limit: Limit = None,
) -> Outcome:
    out = run(x, weight, gated, float32, swiglu_limit)
    if not weight.data.numel():  # more ranks than there are rows or columns
        return out, exactly(not out.any())
    deviations = []
    for rows in row_batches(finite_rows(x.values), max(weight.rows, weight.columns)):
        wanted = _gemm(x.values[rows], weight)
        wanted = swiglu(wanted, swiglu_limit) if gated else wanted
        deviations.append(measure(out[rows], wanted, _tolerance(weight, x.values.dtype)))
    return out, worst(*deviations)


def grouped_matmul(run: Run, x: Tensor, weight: Weight, feeds: Weight | None) -> Outcome:
    """What it quantizes on the way is checked with the GEMM that reads it."""
    out = run(x, weight, feeds)
    deviations = []
    for rows in row_batches(finite_rows(x), x[0].numel()):
        wanted = torch.stack([_gemm(x[rows, group], weight, group) for group in range(weight.stack)], 1)
        deviations.append(measure(out.values[rows].view(wanted.shape), wanted, _tolerance(weight, x.dtype)))
    return out, worst(*deviations)


def route(
    run: Run,
    x: Tensor,
    router: Weight,
    bias: Tensor | None,
    routing: Routing,
    valid: Tensor,
    hashed: HashedChoice | None = None,
) -> Outcome:
    ids, weights = out = run(x, router, bias, routing, valid, hashed)
    real = (torch.arange(len(x) // len(valid), device=x.device) < valid[:, None]).flatten()
    if ((ids != -1).any(1) & ~real).any():
        return out, exactly(False)
    deviations: list[Deviation | None] = []
    for rows in row_batches(real & finite_rows(x), router.columns):
        scores = expert_scores(_gemm(x[rows], router), routing)
        if not (scores if bias is None else scores + bias).isfinite().all():
            return out, Deviation(math.nan, ROUTER_TOLERANCE)
        chosen, always = ids[rows].tensor_split([routing.top_k], 1)
        shared = router.rows + torch.arange(routing.always, device=x.device)
        if hashed:
            wrong = (chosen != hashed_experts(hashed)[rows]).any(1)
        else:
            wrong = wrong_selections(scores, bias, chosen, routing)
        if (wrong | (always != shared).any(1)).any():
            return out, exactly(False)
        wanted = scores.gather(1, chosen.long())
        if routing.renormalize:
            wanted /= wanted.sum(1, keepdim=True) + 1e-20
        wanted = torch.cat([wanted * routing.scaling, torch.ones_like(always)], 1)
        deviations.append(measure(weights[rows], wanted, ROUTER_TOLERANCE))
    return out, worst(*deviations)


def experts(
    run: Run,
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    held: ExpertWeights,
    valid: Tensor | None = None,
    addend: Callable[[], Tensor] | None = None,
) -> Outcome:
    """An addend would hide slight faults. So the experts are judged with zeros for it, and then their sum with it."""
    if addend is None:
        return _experts_alone(run, x, ids, weights, held, valid)
    more = addend()
    alone, deviation = _experts_alone(
        lambda *given: run(*given, lambda: torch.zeros_like(more)), x, ids, weights, held, valid
    )
    out = run(x, ids, weights, held, valid, lambda: more)
    batches = row_batches(_real_rows(x.values, valid) & finite_rows(alone) & finite_rows(more), more.shape[1])
    added = all(torch.equal(out[rows], alone[rows] + more[rows]) for rows in batches)
    return out, deviation if added else exactly(False)


def _real_rows(x: Tensor, valid: Tensor | None) -> Tensor:
    return finite_rows(x) & (torch.arange(len(x), device=x.device) < (len(x) if valid is None else valid[0]))


def _experts_alone(
    run: Run, x: Activations, ids: Tensor, weights: Tensor, held: ExpertWeights, valid: Tensor | None
) -> Outcome:
    """Each of the two GEMMs is judged on the kernel's own input to it, where that input is quantized.

    From hidden values of its own, the reference would now and then round one to the next level, and in MXFP4 that
    moves a result as far as a real fault does.
    """
    values = x.values
    real = _real_rows(values, valid)
    routed = real & (ids >= 0).any(1)
    _visit_every_expert(ids, routed, held)
    local = ids.long() - held.first
    here = real[:, None] & (local >= 0) & (local < held.down.stack) & bool(held.down.data.numel())  # [tokens, choices]

    witness = _HiddenValues(here)
    out = run(x, ids, weights, held._replace(observe=witness if held.down.activations.quantized else None), valid)
    if not routed.any():
        return out, None
    observed = witness.of_pairs()
    deviations: list[Deviation | None] = [exactly(not (out.any(1) & real & ~here.any(1)).any())]
    done = 0  # pairs
    for rows in row_batches(here.any(1), values.shape[1] // 2):
        tokens, choices = here[rows].nonzero(as_tuple=True)
        pairs = _Pairs(tokens, local[rows][tokens, choices], weights[rows][tokens, choices])
        kernel_hidden = None if observed is None else observed[done : done + len(tokens)]
        hidden, wanted = pairs.reference(values[rows], held, kernel_hidden)
        if kernel_hidden is not None:
            deviations.append(measure(kernel_hidden, hidden, _tolerance(held.gate_up, values.dtype)))
        deviations.append(measure(out[rows], wanted, _tolerance(held.down, values.dtype)))
        done += len(tokens)
    return out, worst(*deviations)


def _visit_every_expert(ids: Tensor, routed: Tensor, held: ExpertWeights) -> None:
    """Send up to half of the `routed` tokens through the experts held here in turn, the last ones first."""
    choices = ids.shape[1]
    rows = routed.nonzero()[:, 0].flip(0)
    rows = rows[: min(-(-len(rows) // 2), -(-held.down.stack // choices))]
    turns = torch.arange(len(rows) * choices, dtype=ids.dtype, device=ids.device).view(-1, choices)
    ids[rows] = (held.first + held.down.stack - 1 - turns).clamp(min=-1)


class _HiddenValues:
    """An `ExpertWeights.observe` that keeps the values of the pairs that are `here`."""

    def __init__(self, here: Tensor) -> None:
        self._pending = here.flatten()
        self._kept: list[Tensor] = []

    def __call__(self, hidden: Tensor, places: Tensor | None) -> None:
        here, self._pending = self._pending.tensor_split([len(hidden)])
        self._kept.append(hidden[here] if places is None else hidden[places[here].clamp(0, len(hidden) - 1)])

    def of_pairs(self) -> Tensor | None:
        """[pairs, width], by token and then by choice. None if the operation showed none."""
        return torch.cat(self._kept) if self._kept else None


class _Pairs:
    """A token and an expert that it chose, with the weight of that choice. Each is a vector [pairs]."""

    def __init__(self, tokens: Tensor, experts: Tensor, shares: Tensor) -> None:
        self.tokens = tokens
        self.experts = experts
        self.shares = shares

    def reference(self, x: Tensor, held: ExpertWeights, kernel_hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Float32 hidden values [pairs, width] and results [tokens, hidden]."""
        inputs = fake_quantize(x, held.gate_up)
        hidden = inputs.new_empty(len(self.tokens), held.down.columns)
        results = torch.zeros_like(inputs)
        for experts, pairs, present in self._batches(held.gate_up):
            own = swiglu(inputs[self.tokens[pairs]] @ decode(held.gate_up, experts).mT, held.swiglu_limit)
            hidden[pairs] = own  # padding repeats an expert's last pair
            given = own.to(x.dtype) if kernel_hidden is None else kernel_hidden[pairs]
            result = fake_quantize(given, held.down) @ decode(held.down, experts).mT
            result *= torch.where(present, self.shares[pairs], 0.0)[..., None]
            results.index_add_(0, self.tokens[pairs].flatten(), result.flatten(0, 1))
        return hidden, results

    def _batches(self, weight: Weight) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Experts [batch], their pairs [batch, most], and which of those are not padding.

        A loop over hundreds of experts would spend its time launching, so experts of about equal load go together.
        """
        order = self.experts.argsort(stable=True)
        most_pairs = max(ELEMENTS_AT_ONCE // max(weight.rows, weight.columns), 1)
        runs = []  # (pairs, expert, the first one's place in `order`)
        start = 0
        for expert, count in enumerate(self.experts.bincount().tolist()):
            runs += [(min(most_pairs, count - at), expert, start + at) for at in range(0, count, most_pairs)]
            start += count
        runs.sort(reverse=True)
        table = torch.tensor(runs, device=order.device)
        done = 0
        while done < len(runs):
            longest = runs[done][0]
            size = max(min(most_pairs // longest, _WEIGHTS_AT_ONCE // (weight.rows * weight.columns)), 1)
            counts, experts, starts = table[done : done + size].unbind(1)
            offsets = torch.arange(longest, device=order.device)
            pairs = order[starts[:, None] + torch.minimum(offsets, counts[:, None] - 1)]
            yield experts, pairs, offsets < counts[:, None]
            done += size
