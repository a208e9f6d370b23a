"""The embedding, a plain sum, and residual + RMSNorm + quantization in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.quantize import quantized_buffers, store_quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, Rounding, Weight


def _row_tiles(width: int) -> Tiles:
    return Tiles(num_warps=min(padded(width, 256) // 256, 16))


@triton.jit
def _embed(ids, table, out, first, held, scale, WIDTH: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    local = tl.load(ids + token).to(tl.int64) - first
    row = tl.load(table + local * WIDTH + columns, (columns < WIDTH) & (local >= 0) & (local < held), 0.0)
    tl.store(out + token * WIDTH + columns, row.to(tl.float32) * scale, columns < WIDTH)


def embed(runtime: Runtime, ids: Tensor, table: Tensor, first: int, scale: float) -> Tensor:
    held, width = table.shape
    out = table.new_empty(len(ids), width)
    runtime.launch(
        _embed, (len(ids),), _row_tiles(width), ids, table, out, first, held, scale, WIDTH=width, PADDED=padded(width)
    )
    return out


@triton.jit
def normalize(x, gain, eps, WIDTH: tl.constexpr):
    """RMSNorm of the last axis, which is zero from WIDTH on."""
    wide = x.to(tl.float32)
    mean = tl.sum(wide * wide, len(x.shape) - 1, keep_dims=True) / WIDTH
    return (wide * tl.rsqrt(mean + eps) * gain.to(tl.float32)).to(x.dtype)


@triton.jit
def _add_rmsnorm(
    x, residual, weight, out, total, data, scales, eps, scale,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    start = row * WIDTH
    gain = tl.load(weight + columns, inside, 0.0)
    pdl_wait(PDL)
    values = tl.load(x + start + columns, inside, 0.0)
    if residual is not None:
        before = tl.load(residual + start + columns, inside, 0.0).to(tl.float32)
        values = (before + scale * values.to(tl.float32)).to(values.dtype)
        tl.store(total + start + columns, values, inside)
    values = normalize(values, gain, eps, WIDTH)
    tl.store(out + start + columns, values, inside)
    if data is not None:
        store_quantized(values, data, scales, row, 0, WIDTH, GROUP, ACTIVATIONS)


def add_rmsnorm(
    runtime: Runtime,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scale: float = 1.0,
    feeds: Weight | None = None,
) -> tuple[Activations, Tensor]:
    rows, width = x.shape
    assert x.is_contiguous()
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    rounding: Rounding = "none"
    quantized = None
    group = 1
    if feeds is not None and feeds.rounding != "none":
        quantized = quantized_buffers(x, feeds)
        group = feeds.activation_group
        rounding = feeds.rounding
    runtime.launch(
        _add_rmsnorm, (rows,), _row_tiles(width), x, residual, weight, out, total, *(quantized or (None, None)),
        eps, scale, WIDTH=width, PADDED=padded(width, group), GROUP=group, ACTIVATIONS=rounding,
        launch_next_early=rows == 1 and quantized is None,  # a quantized GEMM is slower for an early start
    )  # fmt: skip
    return Activations(out, quantized, (rounding, group)), total


@triton.jit
def _add(x, other, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    tl.store(x + offsets, tl.load(x + offsets, inside).to(tl.float32) + tl.load(other + offsets, inside), inside)


def add(runtime: Runtime, x: Tensor, other: Tensor) -> Tensor:
    """Torch's own would not overlap its neighbours."""
    rows, width = x.shape
    span = 1024
    assert x.is_contiguous() and other.is_contiguous()
    runtime.launch(
        _add, (rows, cdiv(width, span)), Tiles(), x, other, launch_next_early=rows == 1, WIDTH=width, SPAN=span
    )
    return x
