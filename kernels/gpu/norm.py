"""The embedding, a plain sum, and residual + RMSNorm + quantization in one launch.

Grid:   a program a token; for the sum, one for each 1,024 columns of it.
Tile:   the whole row, in registers.
Layout: contiguous [tokens, hidden].
Bound:  memory, or with few tokens the launch itself.
Why:    a row is read once, and each launch that is saved counts in a decode step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.quantize import quantized_for_next, store_quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, Weight


def row_tiles(width: int) -> Tiles:
    return Tiles(num_warps=min(padded(width, 256) // 256, 16))


@triton.jit
def _embed(ids, table, out, first, held, scale, WIDTH: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr):
    """`table` has the `held` ids from `first` on. Other ranks' ids give zeros."""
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
        _embed, (len(ids),), row_tiles(width), ids, table, out, first, held, scale, WIDTH=width, PADDED=padded(width)
    )
    return out


@triton.jit
def normalize(x, gain, eps, WIDTH: tl.constexpr):
    """RMSNorm of the last axis, which is zero from WIDTH on."""
    wide = x.to(tl.float32)
    mean_square = tl.sum(wide * wide, len(x.shape) - 1, keep_dims=True) / WIDTH
    return (wide * tl.rsqrt(mean_square + eps) * gain.to(tl.float32)).to(x.dtype)


@triton.jit
def _add_rmsnorm(
    x, residual, weight, out, new_residual, data, scales, eps, scale,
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
        tl.store(new_residual + start + columns, values, inside)
    values = normalize(values, gain, eps, WIDTH)
    tl.store(out + start + columns, values, inside)
    if ACTIVATIONS.quantized:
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
    new_residual = x if residual is None else torch.empty_like(x)
    normed, buffers, activations, group = quantized_for_next(out, feeds)
    runtime.launch(
        _add_rmsnorm, (rows,), row_tiles(width), x, residual, weight, out, new_residual, *buffers, eps, scale,
        WIDTH=width, PADDED=padded(width, group), GROUP=group, ACTIVATIONS=activations,
        launch_next_early=rows == 1 and not activations.quantized,  # a quantized GEMM is slower for an early start
    )  # fmt: skip
    return normed, new_residual


@triton.jit
def _add(x, other, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    total = tl.load(x + offsets, inside).to(tl.float32) + tl.load(other + offsets, inside)
    tl.store(x + offsets, total, inside)


def add(runtime: Runtime, x: Tensor, other: Tensor) -> Tensor:
    """Torch's own would not take part in PDL."""
    rows, width = x.shape
    span = 1024
    assert x.is_contiguous() and other.is_contiguous()
    runtime.launch(
        _add, (rows, cdiv(width, span)), Tiles(), x, other, WIDTH=width, SPAN=span, launch_next_early=rows == 1
    )
    return x
