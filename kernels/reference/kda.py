"""Kimi Delta Attention (KDA): a short convolution, a gated delta rule on one matrix a head, and a gated norm.

With D the head size, a layer declares these (see `models/state.py`):

| Tensor              | Declared as                                  | Holds                                           |
|---------------------|----------------------------------------------|-------------------------------------------------|
| The conv's `ring`   | Window of taps - 1: [3 * heads * D]          | Its latest inputs                               |
| `KdaState.matrices` | Recurrent: [heads, D, D], float32            | S, by value and then key                        |
| `KdaState.drafted`  | Window of 1: [heads, 3, D], float32          | Each draft's decay, key and update              |
| `KdaState.pending`  | The same Window: [1], float32                | How many drafts up to this one S does not hold  |

Only a decode row's first token is certain, so only it enters S. The drafts are logged by position. The next step's
first position tells how many of them were kept, and that step applies them before anything else.

A step's decode rows and its chunks each get their own `Sequences`. Tokens outside every sequence are neither read nor
written, until `gated_norm` makes them zero. Position 0 reads nothing from its slot.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.types import TokenPlaces

L2_EPS = 1e-6
_TOKENS_AT_ONCE = 512


class Sequences(NamedTuple):
    """Runs of one request's tokens. One plan serves all layers of a step."""

    spans: Tensor  # int32 [count, 4], by first token: that, the end, its position, the state slot. Some may be empty
    width: int  # of decode rows: 1 + drafts, which none exceeds. 0 for chunks, of any length


class KdaGate(NamedTuple):
    """The log of a key channel's decay is -rate * softplus(f + bias), or lower_bound * sigmoid(rate * (f + bias))."""

    rate: Tensor  # float32 [heads]: exp(A_log)
    bias: Tensor  # float32 [heads * D]
    lower_bound: float | None = None


class KdaInputs(NamedTuple):
    """Each may be some columns of a wider tensor."""

    qkv: Tensor  # [tokens, 3 * heads * D], after the convolution
    forget: Tensor  # [tokens, heads * D]: f
    beta: Tensor  # [tokens, heads], before the sigmoid


class KdaState(NamedTuple):
    """Each has the state slots as its first axis. The last two are None without drafts."""

    matrices: Tensor
    drafted: Tensor | None = None
    pending: Tensor | None = None


def plan_sequences(places: TokenPlaces, decoding: Tensor, decode_len: int, count: int, chunks: bool) -> Sequences:
    """Of a step's `chunks`, or else of the decoding[0] rows before them. There are at most `count`."""
    positions, slots, rows, state_slots = places
    tokens = len(rows)
    spans = rows.new_tensor([tokens, tokens, 0, 0]).repeat(count, 1)
    in_chunk = torch.arange(tokens, device=rows.device) >= decoding * decode_len
    owners = torch.where((slots >= 0) & (in_chunk == chunks), rows, -1)
    first = 0
    found = 0
    for row, length in zip(*(part.tolist() for part in owners.unique_consecutive(return_counts=True)), strict=True):
        if row >= 0:
            spans[found] = rows.new_tensor([first, first + length, int(positions[first]), int(state_slots[row])])
            found += 1
        first += length
    return Sequences(spans, 0 if chunks else decode_len)


def short_conv(x: Tensor, weight: Tensor, ring: Tensor, sequences: Sequences, out: Tensor) -> None:
    """Causal and depthwise, then SiLU. `weight` is [taps, channels], with the current token's last."""
    convolve(x, weight, ring, sequences, out, at_once=_TOKENS_AT_ONCE)


def convolve(x: Tensor, weight: Tensor, ring: Tensor, sequences: Sequences, out: Tensor, at_once: int) -> None:
    taps = len(weight)
    size = ring.shape[1]
    for tokens, position, slot in runs(sequences, at_once):
        earlier = torch.arange(position - taps + 1, position, device=x.device)
        history = torch.where(earlier[:, None] >= 0, ring[slot, earlier % size], 0)
        inputs = torch.cat([history, x[tokens]]).float()
        out[tokens] = F.silu((inputs.unfold(0, taps, 1) * weight.float().T).sum(-1))
        end = position + tokens.stop - tokens.start
        kept = x[tokens][-size:]
        ring[slot, torch.arange(end - len(kept), end, device=x.device) % size] = kept


def kda_prefill(inputs: KdaInputs, gate: KdaGate, state: KdaState, sequences: Sequences, out: Tensor) -> None:
    """`out` is [tokens, heads * D]. Every token enters the state."""
    recur(inputs, gate, state, sequences, out, at_once=_TOKENS_AT_ONCE)


def kda_decode(inputs: KdaInputs, gate: KdaGate, state: KdaState, sequences: Sequences, out: Tensor) -> None:
    """The same for decode rows, whose tokens after the first are drafts."""
    recur(inputs, gate, state, sequences, out, at_once=1)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, slots: Tensor) -> Tensor:
    """An RMSNorm of each head, times sigmoid(gate). Zero for the tokens whose slot is -1."""
    heads = x.float().unflatten(1, (-1, len(weight)))
    normed = F.rms_norm(heads, weight.shape, weight.float(), eps).flatten(1)
    return torch.where(slots[:, None] >= 0, normed * gate.float().sigmoid(), 0).to(x.dtype)


def runs(sequences: Sequences, longest: int = 2**31) -> Iterator[tuple[slice, int, int]]:
    """The tokens, the first position and the state slot of each sequence, or of its parts if it is longer."""
    for first, end, position, slot in sequences.spans.tolist():
        for start in range(first, end, longest):
            yield slice(start, min(start + longest, end)), position + start - first, slot


def recur(inputs: KdaInputs, gate: KdaGate, state: KdaState, sequences: Sequences, out: Tensor, at_once: int) -> None:
    """What does not depend on S is made for `at_once` tokens at a time."""
    for tokens, position, slot in runs(sequences):
        length = tokens.stop - tokens.start
        certain = 1 if sequences.width else length
        matrix = resume(state, position, slot)
        results = []
        prepared = _prepared(KdaInputs(*(part[tokens] for part in inputs)), gate, at_once)
        for index, (query, key, value, decay, strength) in enumerate(prepared):
            decayed = matrix * decay
            update = strength * (value - (decayed * key).sum(-1, keepdim=True))
            matrix = decayed + update * key
            results.append((matrix * query).sum(-1))
            if index == certain - 1:
                state.matrices[slot] = matrix
            if state.drafted is not None and state.pending is not None and (sequences.width or index == length - 1):
                place = (position + index) % state.drafted.shape[1]
                state.pending[slot, place] = max(index + 1 - certain, 0)
                if index >= certain:
                    state.drafted[slot, place] = torch.cat([decay, key, update.mT], 1)
        out[tokens] = torch.stack(results).flatten(1) * matrix.shape[-1] ** -0.5


def _prepared(inputs: KdaInputs, gate: KdaGate, at_once: int) -> Iterator[tuple[Tensor, ...]]:
    """Each token's query, key, value, decay and beta, shaped to meet S [heads, values, keys]."""
    heads = len(gate.rate)
    for qkv, forget, beta in zip(*(part.split(at_once) for part in inputs), strict=True):
        query, key, value = qkv.float().unflatten(1, (3, heads, 1, -1)).unbind(1)
        shifted = (forget.float() + gate.bias).view(query.shape)
        rate = gate.rate[:, None, None]
        bound = gate.lower_bound
        log_decay = -rate * F.softplus(shifted) if bound is None else bound * (rate * shifted).sigmoid()
        strength = beta.float().sigmoid()[..., None, None]
        yield from zip(_unit(query), _unit(key), value.mT, log_decay.exp(), strength, strict=True)


def resume(state: KdaState, position: int, slot: int) -> Tensor:
    """S after all tokens before `position`."""
    matrix = state.matrices[slot]
    if position == 0:
        return torch.zeros_like(matrix)
    if state.drafted is not None and state.pending is not None:
        size = state.drafted.shape[1]
        count = min(int(state.pending[slot, (position - 1) % size]), position, size // 2)
        for kept in range(position - count, position):
            decay, key, update = state.drafted[slot, kept % size].split(1, 1)
            matrix = matrix * decay + update.mT * key
    return matrix


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
