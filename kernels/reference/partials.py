"""Attention under context parallelism: each rank's results over its own keys, on their way to the heads' owners.

A message is [ranks, tokens, a rank's heads, row]. A row holds a result, and in its last four bytes the float32
log-sum-exp. So one collective carries both.
"""

from functools import reduce

import torch
from torch import Tensor

_ALIGNMENT = 16  # of a row, in bytes


def empty_message(out: Tensor, ranks: int) -> Tensor:
    tokens, heads, value = out.shape
    size = out.element_size()
    row_bytes = -(-(value * size + torch.float32.itemsize) // _ALIGNMENT) * _ALIGNMENT
    return out.new_empty(ranks, tokens, heads // ranks, row_bytes // size)


def message_parts(message: Tensor, value: int) -> tuple[Tensor, Tensor]:
    """Views of the results and of their log-sum-exps. What lies between them is undefined."""
    return message[..., :value], message.view(torch.float32)[..., -1]


def pack_partials(out: Tensor, lse: Tensor, attended: Tensor, ranks: int) -> Tensor:
    """The message for `out` [tokens, all ranks' heads, value] and its `lse`.

    `attended` is int32 [tokens], and 0 where this rank has no key for a token. That gets 0 and -inf, whatever it holds.
    """
    message = empty_message(out, ranks)
    results, sums = message_parts(message, out.shape[2])
    has_keys = (attended != 0)[:, None]
    results.copy_(torch.where(has_keys[..., None], out, 0).unflatten(1, (ranks, -1)).transpose(0, 1))
    sums.copy_(torch.where(has_keys, lse, -torch.inf).unflatten(1, (ranks, -1)).transpose(0, 1))
    return message


def merge_partials(message: Tensor, out: Tensor) -> None:
    """Fill `out` [tokens, heads, value] with the ranks' results, weighed by their log-sum-exps. Without keys, 0."""
    results, sums = message_parts(message, out.shape[2])
    top = sums.amax(0).clamp(min=torch.finfo(sums.dtype).min)
    weights = (sums - top).exp()
    total = reduce(torch.add, results.float() * weights[..., None])  # in rank order, whatever the shape
    out.copy_(total / reduce(torch.add, weights).clamp(min=1)[..., None])  # the top one alone gives 1
