"""Attention residuals: a part's input is a softmax-weighted mean of the earlier blocks' sums and the open block's."""

import torch
from torch import Tensor

from mlaserve.kernels.reference.dense import add_residual, rmsnorm
from mlaserve.kernels.types import Activations, BlockMixing, Weight


def mix_blocks(
    x: Tensor, residual: Tensor | None, blocks: Tensor, mixing: BlockMixing, feeds: Weight | None = None
) -> tuple[Activations, Tensor]:
    """The next part's normed input, and the open block's sum: `residual` + `x`, or `x`.

    `blocks` is [tokens, room, hidden]. Its first `mixing.filled` are closed, and the sum may become the next.
    """
    total = add_residual(x, residual, 1.0)
    values = torch.cat([blocks[:, : mixing.filled], total[:, None]], 1).float()
    scores = (values * mixing.query).sum(2) * (values.square().mean(2) + mixing.eps).rsqrt()
    mean = (scores.softmax(1)[..., None] * values).sum(1).to(x.dtype)
    if mixing.closes:
        blocks[:, mixing.filled] = total
    return Activations(rmsnorm(mean, mixing.gain, mixing.eps)), total
