"""Attention residuals, against softmax attention written out."""

import pytest
import torch
import torch.nn.functional as F

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.types import BlockMixing
from support.compare import BF16, assert_rows_close, on_gpu


@pytest.mark.parametrize(
    ("filled", "closes", "adds", "width", "dtype"),
    [
        (0, True, False, 96, torch.float32),
        (2, True, True, 600, BF16),
        (3, False, False, 96, torch.float32),
        (1, False, True, 96, torch.float32),
        on_gpu(2, True, True, 7168, BF16),
    ],
)
def test_mixing_blocks(ops, filled, closes, adds, width, dtype):
    """Blocks differ in size a hundredfold, which must not sway their scores. The unfilled ones hold NaN."""
    x, residual = torch.randn(2, 3, width).to(dtype)
    before = torch.empty(3, 3, width, dtype=dtype)
    before[:, :filled] = torch.randn(3, filled, width) * torch.tensor([0.1, 10, 1])[:filled, None]
    mixing = BlockMixing(2 * torch.randn(width) / width**0.5, torch.rand(width) + 0.5, 1e-5, filled, closes)
    total = x + residual if adds else x
    vectors = torch.cat([before[:, :filled], total[:, None]], 1).float()
    shares = (F.rms_norm(vectors, [width], eps=1e-5) @ mixing.query).softmax(1)
    expected = F.rms_norm((shares[:, None] @ vectors)[:, 0], [width], mixing.gain, 1e-5)
    after = before.clone()
    if closes:
        after[:, filled] = total

    for mix in (Ops.mix_blocks, ops.mix_blocks):
        blocks = before.clone()
        normed, stream = mix(x, residual if adds else None, blocks, mixing)
        assert_rows_close(normed.values, expected)
        assert torch.equal(stream, total) and torch.equal(blocks.nan_to_num(7.0), after.nan_to_num(7.0))
