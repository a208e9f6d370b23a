"""Sampling by the Gumbel-max rule, with noise that depends only on the seed, the position and the token."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.types import Requests

_WORD = 2**32 - 1


class Share(NamedTuple):
    """The part of the vocabulary whose logits a rank has. It is not empty."""

    first: int
    section: int  # the most tokens that any rank has
    all_gather: Callable[[Tensor], Tensor]  # over the ranks


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits, held in int64."""
    x = (x ^ x >> 16) * 0x21F0AAAD & _WORD
    x = (x ^ x >> 15) * 0x735A2D97 & _WORD
    return x ^ x >> 15


def gumbel_noise(seed_low: Tensor, seed_high: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    """float32, of the shape that the four int64 tensors broadcast to."""
    first = _mix(_mix(seed_low & _WORD ^ 0x3C6EF372) + position & _WORD)
    second = _mix(_mix(seed_high & _WORD ^ 0x510E527F) ^ _mix(first + seed_low & _WORD))
    uniform = (_mix(_mix(tokens ^ first) + second & _WORD).double() + 0.5) / 2**32
    return -(-torch.log1p(-uniform)).log().float()


def sample(logits: Tensor, table: Requests, rows: Tensor, positions: Tensor, share: Share | None = None) -> Tensor:
    """int32 [samples]: for the request in each of `rows`, the token after each of `positions`. Row -1 gives 0.

    In order: logit bias, penalties, bans, temperature, min-p, top-k, top-p. Ties at a cut are kept.

    From a `share`, ranks exchange only their winners, and all get the token that the whole vocabulary would give.
    That rules out min-p, top-k and top-p: such a request gets FAULT.
    """
    if share:
        return _sample_share(logits, table, rows, positions, share)
    tokens = [
        _sample_one(logits[index].float(), table, row, position) if row >= 0 else 0
        for index, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True))
    ]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _sample_share(logits: Tensor, table: Requests, rows: Tensor, positions: Tensor, share: Share) -> Tensor:
    winners = torch.zeros(len(rows), 2, dtype=torch.float64, device=logits.device)  # (score, token)
    for index, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
        if row < 0:
            continue
        floats = table.floats[row]
        cut = table.integers[row, t.TOP_K] > 0 or floats[t.TOP_P] < 1 or floats[t.MIN_P] > 0
        if (cut and floats[t.TEMPERATURE] > 0) or not logits[index].isfinite().all():
            winners[index, 1] = t.FAULT
        else:
            score, token = _scores(logits[index].float(), table, row, position, share.first).max(0)
            winners[index, 0] = score
            winners[index, 1] = share.first + token
    scores, tokens = share.all_gather(winners[None]).unbind(2)
    best = tokens.gather(0, scores.argmax(0, keepdim=True))[0]
    return torch.where((tokens == t.FAULT).any(0), t.FAULT, best).int()


def _sample_one(x: Tensor, table: Requests, row: int, position: int) -> int:
    return int(_scores(x, table, row, position, 0).argmax()) if x.isfinite().all() else t.FAULT


def _scores(x: Tensor, table: Requests, row: int, position: int, first: int) -> Tensor:
    """Of the tokens from `first` on. The highest wins."""
    integers = table.integers[row].tolist()
    floats = table.floats[row].tolist()
    tokens = torch.arange(first, first + len(x), device=x.device)
    if integers[t.HAS_STATS]:
        token_stats = table.token_stats[row, first : first + len(x)]
        slot = token_stats >> t.BIAS_SHIFT & t.BIAS_MASK
        count = token_stats >> t.COUNT_SHIFT
        for draft in table.pending[row, 1 : 1 + max(position - int(table.length[row]), 0)]:
            count = count + (tokens == draft)
        x = x + torch.where(slot > 0, table.biases[row, (slot - 1).clamp(min=0)], 0.0)
        repeated = torch.where(x > 0, x / floats[t.REPETITION], x * floats[t.REPETITION])
        x = torch.where((count > 0) | (token_stats & t.IN_PROMPT > 0), repeated, x)
        x = (x - floats[t.FREQUENCY] * count - floats[t.PRESENCE] * (count > 0)).clamp(-1e30, 1e30)
        if position + 1 < integers[t.MIN_LENGTH]:  # finite, so that a mask which allows nothing else still wins
            x = torch.where(token_stats & t.IS_STOP > 0, -2e30, x)
    if integers[t.MASKED]:
        x = torch.where(table.allowed[row, tokens // 32] >> tokens % 32 & 1 > 0, x, -torch.inf)
    if floats[t.TEMPERATURE] == 0:
        return x
    x = x / floats[t.TEMPERATURE]
    if floats[t.MIN_P] > 0:
        x = torch.where(x - x.max() >= torch.tensor(floats[t.MIN_P]).log(), x, -torch.inf)
    if 0 < integers[t.TOP_K] < len(x):
        x = torch.where(x >= x.topk(integers[t.TOP_K]).values[-1], x, -torch.inf)
    if floats[t.TOP_P] < 1:
        ordered = x.sort(descending=True).values
        kept = int((ordered.double().softmax(0).cumsum(0) < floats[t.TOP_P]).sum())
        x = torch.where(x >= ordered[min(kept, len(x) - 1)], x, -torch.inf)
    seed_low, seed_high, at = torch.tensor([integers[t.SEED_LOW], integers[t.SEED_HIGH], position])
    return x + gumbel_noise(seed_low, seed_high, at, tokens)
