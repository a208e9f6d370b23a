"""Hyper-connections: a residual of several streams."""

import torch
from torch import Tensor

from mlaserve.kernels.types import StreamMixing, Streams


def mix_streams(update: Tensor, streams: Streams | None, mixing: StreamMixing) -> tuple[Tensor, Streams]:
    """Add a part's output [tokens, hidden] to the streams, which at first are copies of it.

    Returns the next part's input, before its norm, and the new streams. Their `post` is 0 if `mixing` gives none.
    """
    count = mixing.streams
    if streams is None:
        values = update.repeat(1, count)
    else:
        added = streams.post[:, :, None] * update.float()[:, None]
        values = (streams.values.float() + added.flatten(1)).to(update.dtype)
    wide = values.float()
    logits = wide @ mixing.matrix.T * (wide.square().mean(1, keepdim=True) + mixing.norm_eps).rsqrt()
    gates = (logits * mixing.scale.repeat_interleave(count) + mixing.base).sigmoid()
    pre = gates[:, :count] + mixing.eps
    post = mixing.magnitude * gates[:, count:] + mixing.eps if len(mixing.scale) > 1 else torch.zeros_like(pre)
    mixed = (pre[:, :, None] * wide.unflatten(1, (count, -1))).sum(1)
    return mixed.to(update.dtype), Streams(values, post)
