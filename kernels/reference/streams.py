"""Hyper-connections: a residual of several streams."""

import torch
from torch import Tensor

from mlaserve.kernels.reference.dense import rmsnorm
from mlaserve.kernels.types import Activations, StreamMixing, Streams, Weight


def mix_streams(
    update: Tensor, streams: Streams | None, mixing: StreamMixing, gain: Tensor, feeds: Weight | None = None
) -> tuple[Activations, Streams]:
    """Join a part's output [tokens, hidden] to the streams. Returns the next part's normed input, and the new streams.

    Without `streams`, each starts as a copy of the output. An `update` as wide as all streams replaces them.
    """
    count = mixing.streams
    if update.shape[1] > len(gain):
        values = update
    else:
        values = update.repeat(1, count) if streams is None else joined(update, streams, count)
    wide = values.float()
    weights = _mixing_weights(wide, mixing)

    by_stream = wide.unflatten(1, (count, -1))
    source = (streams and streams.weights) if mixing.delayed else weights
    mixed = by_stream[:, 0] if source is None else (source[:, :count, None] * by_stream).sum(1)
    return Activations(rmsnorm(mixed.to(update.dtype), gain, mixing.norm_eps)), Streams(values, weights)


def joined(update: Tensor, streams: Streams, count: int) -> Tensor:
    """The streams' values after a part, whose output is `update`."""
    old = streams.values.float().unflatten(1, (count, -1))
    _, post, carry = streams.weights.tensor_split([count, 2 * count], 1)
    if carry.shape[1]:
        old = (carry.unflatten(1, (count, count))[..., None] * old[:, :, None]).sum(1)
    return (old + post[..., None] * update.float()[:, None]).flatten(1).to(update.dtype)


def _mixing_weights(values: Tensor, mixing: StreamMixing) -> Tensor:
    if mixing.projection is None:
        return values.new_empty(len(values), 0)
    count = mixing.streams
    matrix, scale, base = mixing.projection
    logits = values @ matrix.T * (values.square().mean(1, keepdim=True) + mixing.norm_eps).rsqrt()
    kind = (torch.arange(len(base), device=base.device) // count).clamp(max=2)
    pre, post, carry = (logits * scale[kind] + base).tensor_split([count, 2 * count], 1)
    if carry.shape[1]:
        carry = _sinkhorn(carry.unflatten(1, (count, count)), mixing.sinkhorn_iterations, mixing.eps).flatten(1)
    return torch.cat([pre.sigmoid() + mixing.eps, mixing.magnitude * post.sigmoid() + mixing.post_eps, carry], 1)


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """Matrices whose rows and columns each add up to about 1."""
    carry = logits.softmax(2) + eps
    carry = carry / (carry.sum(1, keepdim=True) + eps)
    for _ in range(iterations - 1):
        carry = carry / (carry.sum(2, keepdim=True) + eps)
        carry = carry / (carry.sum(1, keepdim=True) + eps)
    return carry
