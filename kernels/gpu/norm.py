"""The embedding, a plain sum, and residual + RMSNorm + quantization in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.rounding import rounded_buffers, store_rounded
from mlaserve.kernels.gpu.runtime import Runtime, await_inputs, cdiv
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, Rounding, Weight


def _row_tiles(width: int) -> Tiles:
    return Tiles(warps=min(padded(width, 256) // 256, 16))


@triton.jit
def _embed(ids, table, out, first, held, scale, WIDTH: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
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
    WIDTH: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, ROUNDING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    start = row * WIDTH
    gain = tl.load(weight + columns, inside, 0.0)
    await_inputs(OVERLAP)
    values = tl.load(x + start + columns, inside, 0.0)
    if residual is not None:
        before = tl.load(residual + start + columns, inside, 0.0).to(tl.float32)
        values = (before + scale * values.to(tl.float32)).to(values.dtype)
        tl.store(total + start + columns, values, inside)
    values = normalize(values, gain, eps, WIDTH)
    tl.store(out + start + columns, values, inside)
    if data is not None:
        store_rounded(values, data, scales, row, 0, WIDTH, GROUP, ROUNDING)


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
    rounded = None
    group = 1
    if feeds is not None and feeds.rounding != "none":
        rounded = rounded_buffers(x, feeds)
        group = feeds.activation_group
        rounding = feeds.rounding
    runtime.launch(
        _add_rmsnorm, (rows,), _row_tiles(width), x, residual, weight, out, total, *(rounded or (None, None)),
        eps, scale, WIDTH=width, PADDED=padded(width, group), GROUP=group, ROUNDING=rounding,
        brief=rows == 1 and rounded is None,  # a quantized product is slower for an early start
    )  # fmt: skip
    return Activations(out, rounded, (rounding, group)), total


@triton.jit
def _add(x, other, WIDTH: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    tl.store(x + offsets, tl.load(x + offsets, inside).to(tl.float32) + tl.load(other + offsets, inside), inside)


def add(runtime: Runtime, x: Tensor, other: Tensor) -> Tensor:
    """Torch's own would not overlap its neighbours."""
    rows, width = x.shape
    span = 1024
    assert x.is_contiguous() and other.is_contiguous()
    runtime.launch(_add, (rows, cdiv(width, span)), Tiles(), x, other, brief=rows == 1, WIDTH=width, SPAN=span)
    return x
