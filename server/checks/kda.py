"""Kimi Delta Attention: its calls against the reference, and the whole mixer written plainly."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState, Sequences, resume, runs
from mlaserve.kernels.types import TokenPlaces
from mlaserve.models.hybrid_specs import DeltaAttention
from mlaserve.server.checks.calls import ELEMENTS_AT_ONCE, Outcome, Run, SlotGuard, finite_rows, row_batches
from mlaserve.server.checks.deviation import Deviation, exactly, measure, rounding_tolerance, worst
from mlaserve.server.checks.reference import Reference

_MOST_SEQUENCES = 8  # of a call, from its first to its last. The reference takes them token by token
_HALF_PRECISION_CHAIN = 3 * rounding_tolerance(torch.float16)  # a tile passes through that many float16 GEMMs


def plan_sequences(
    run: Run, places: TokenPlaces, decoding: Tensor, decode_len: int, count: int, chunks: bool
) -> Outcome:
    arguments = places, decoding, decode_len, count, chunks
    plan = run(*arguments)
    return plan, exactly(torch.equal(plan.spans, Ops.plan_sequences(*arguments).spans))


class _Sample:
    """Some of a call's sequences, with slots numbered anew for copies of their states. It guards the `pool`."""

    def __init__(self, sequences: Sequences, pool: Tensor, inputs: Tensor) -> None:
        spans = sequences.spans[sequences.spans[:, 1] > sequences.spans[:, 0]]
        self.guard = SlotGuard(pool[None], spans[:, 3].long())
        unsound = F.pad((~finite_rows(inputs)).cumsum(0), (1, 0))  # before each token
        spans = spans[self.guard.written_once & (unsound[spans[:, 0]] == unsound[spans[:, 1]])]
        picked = torch.linspace(0, len(spans) - 1, min(len(spans), _MOST_SEQUENCES), dtype=torch.float64)
        spans = spans[picked.round().long().to(spans.device)]
        self.slots = spans[:, 3].long()
        spans[:, 3] = torch.arange(len(spans), device=spans.device)
        self.sequences = sequences._replace(spans=spans)

    def blank(self, out: Tensor) -> Tensor:
        """Returns room for the reference's results. The memory of `out` may hold right ones from an earlier call."""
        for tokens, _, _ in runs(self.sequences):
            out[tokens] = math.nan
        return torch.empty_like(out)

    def judge(self, got: Tensor, wanted: Tensor, tolerance: float) -> list[Deviation | None]:
        parts = runs(self.sequences, max(ELEMENTS_AT_ONCE // (4 * got.shape[1]), 1))
        return [measure(got[tokens], wanted[tokens].float(), tolerance) for tokens, _, _ in parts]


def short_conv(run: Run, x: Tensor, weight: Tensor, ring: Tensor, sequences: Sequences, out: Tensor) -> Outcome:
    sample = _Sample(sequences, ring, x)
    wanted_ring = ring[sample.slots]
    wanted = sample.blank(out)
    run(x, weight, ring, sequences, out)
    if not len(sample.slots):
        return None, None
    Ops.short_conv(x, weight, wanted_ring, sample.sequences, wanted)
    kept = torch.equal(ring[sample.slots].view(torch.uint8), wanted_ring.view(torch.uint8)) and sample.guard.intact()
    return None, worst(*sample.judge(out, wanted, rounding_tolerance(out.dtype)), exactly(kept))


def _recur(
    reference: Callable[..., None],
    run: Run,
    inputs: KdaInputs,
    gate: KdaGate,
    state: KdaState,
    sequences: Sequences,
    out: Tensor,
) -> Outcome:
    """The state is judged as the next step would find it: if no draft is kept, and if all are."""
    sample = _Sample(sequences, state.matrices, inputs.qkv)
    wanted_state = KdaState(*(tensor[sample.slots] for tensor in state if tensor is not None))
    wanted = sample.blank(out)
    run(inputs, gate, state, sequences, out)
    if not len(sample.slots):
        return None, None
    reference(inputs, gate, wanted_state, sample.sequences, wanted)

    tolerance = rounding_tolerance(out.dtype)
    state_tolerance = rounding_tolerance(torch.float32)
    if not sequences.width and out.dtype != torch.float32:
        tolerance = state_tolerance = max(tolerance, _HALF_PRECISION_CHAIN)
    deviations = sample.judge(out, wanted, tolerance)
    for (tokens, position, copy), slot in zip(runs(sample.sequences), sample.slots.tolist(), strict=True):
        end = position + tokens.stop - tokens.start
        for resumed in {position + 1 if sequences.width else end, end}:
            got, right = resume(state, resumed, slot), resume(wanted_state, resumed, copy)
            deviations.append(measure(got.flatten(1), right.flatten(1), state_tolerance))
    return None, worst(*deviations, exactly(sample.guard.intact()))


kda_prefill = partial(_recur, Ops.kda_prefill)
kda_decode = partial(_recur, Ops.kda_decode)


def gated_norm(run: Run, x: Tensor, gate: Tensor, weight: Tensor, eps: float, slots: Tensor) -> Outcome:
    out = run(x, gate, weight, eps, slots)
    deviations = []
    for rows in row_batches((slots >= 0) & finite_rows(x) & finite_rows(gate), 4 * x.shape[1]):
        wanted = Ops.gated_norm(x[rows].float(), gate[rows], weight, eps, slots[rows])
        deviations.append(measure(out[rows], wanted, rounding_tolerance(out.dtype)))
    return out, worst(*deviations, exactly(not out[slots < 0].any())) if deviations else None


def plain_delta_attention(spec: DeltaAttention, reference: Reference, module: str, x: Tensor, seen: Tensor) -> Tensor:
    """The input of o_proj, for a whole sequence."""

    def project(*names: str) -> Tensor:
        out = x
        for name in names:
            out = reference.linear(f"{module}.{name}_proj", out)
        return out

    def convolved(name: str) -> Tensor:
        taps = reference.tensor(f"{module}.{name}_conv1d.weight")[:, 0]
        padded = F.pad(project(name), (0, 0, spec.taps - 1, 0))
        total = torch.stack([padded[:, tap : tap + x.shape[1]] * taps[:, tap] for tap in range(spec.taps)]).sum(0)
        return F.silu(total).unflatten(2, (spec.heads, spec.dim))

    query, key, value = map(convolved, "qkv")
    query, key = (part / (part.square().sum(3, keepdim=True) + 1e-6).sqrt() for part in (query, key))
    strength = project("b").sigmoid()[..., None]
    rate = reference.tensor(f"{module}.A_log").flatten()[: spec.heads, None].exp()
    forget = (project("f_a", "f_b") + reference.tensor(f"{module}.dt_bias")).view_as(key)
    log_decay = -rate * F.softplus(forget) if spec.lower_bound is None else spec.lower_bound * (rate * forget).sigmoid()

    state = x.new_zeros(2, spec.heads, spec.dim, spec.dim)  # by key, then value
    out = torch.empty_like(value)
    for t in range(x.shape[1]):
        state = state * log_decay[:, t, :, :, None].exp()
        update = strength[:, t] * (value[:, t] - torch.einsum("chkv,chk->chv", state, key[:, t]))
        state = state + torch.einsum("chk,chv->chkv", key[:, t], update)
        out[:, t] = torch.einsum("chkv,chk->chv", state, query[:, t]) / spec.dim**0.5
    gate = project("g") if spec.full_rank_gate else project("g_a", "g_b")
    return reference.norm(f"{module}.o_norm", out).flatten(2) * gate.sigmoid()
