"""The gated norm of the heads' outputs. Grid: tiles of (token, head) pairs. Bound: memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles

_TILES = Tiles(block_m=16, num_stages=1)


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["slots"])
def _gated_norm(
    x, gate, weight, slots, out, gate_stride, pairs, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, DIM)[None, :]
    gain = tl.load(weight + channel).to(tl.float32)
    pdl_wait(PDL)
    pair = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    token = pair // HEADS
    real = tl.load(slots + token, pair < pairs, -1) >= 0
    offsets = pair.to(tl.int64) * DIM + channel
    values = tl.load(x + offsets, real, 0.0).to(tl.float32)
    logits = tl.load(gate + token.to(tl.int64) * gate_stride + pair % HEADS * DIM + channel, real, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps) * gain
    tl.store(out + offsets, tl.where(real, normed * tl.sigmoid(logits), 0.0), pair < pairs)


def gated_norm(runtime: Runtime, x: Tensor, gate: Tensor, weight: Tensor, eps: float, slots: Tensor) -> Tensor:
    assert x.is_contiguous() and gate.stride(1) == 1
    dim = len(weight)
    pairs = x.numel() // dim
    out = torch.empty_like(x)
    runtime.launch(
        _gated_norm, (cdiv(pairs, _TILES.block_m),), _TILES, x, gate, weight, slots, out, gate.stride(0), pairs, eps,
        HEADS=x.shape[1] // dim, DIM=dim, BLOCK_M=_TILES.block_m, launch_next_early=len(x) == 1,
    )  # fmt: skip
    return out
