"""Dynamic quantization of activations, to FP8 or MXFP4.

Grid:   a program for each span of each row, up to 16 a processor; further spans are looped over.
Tile:   up to 2,048 columns of one row, in whole scale groups.
Layout: contiguous rows of elements, and one row of scales for each.
Bound:  memory, or with few tokens the launch itself.
Why:    a GEMM reads each token many times, so it is quantized once. A norm does that itself, with `store_quantized`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import packing
from mlaserve.kernels.formats import UNQUANTIZED, NumberFormat
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles
from mlaserve.kernels.types import Activations, Weight

_SPAN = 2048


@triton.jit
def quantize_fp8(x, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """[groups, width] to (values, scales [groups]). Ties are common, so each step rounds as the reference's does."""
    x = x.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), packing.SMALLEST_AMAX) * (1 / 448)
    if FORMAT.scale == "power_of_two":  # any bit of the mantissa carries into the exponent
        scale = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
    if tl.float8e4b8 == DTYPE:  # e4m3fnuz reaches half as far
        scale *= 2
    if FORMAT.scale == "power_of_two":
        inverse = ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        inverse = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
    return (x * inverse[:, None]).to(DTYPE), scale


@triton.jit
def quantize_mxfp4(x):
    """[groups, 32] to (nibble pairs [groups, 16], biased exponents [groups])."""
    x = x.to(tl.float32)
    amax_bits = tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True)
    # Adding a quarter to the mantissa carries into the exponent exactly when it is at least 1.75.
    exponent = tl.maximum((amax_bits + 0x200000 >> 23) - 2, 1)
    size = tl.abs(x) * (254 - exponent << 23).to(tl.float32, bitcast=True)[:, None]
    # Count the midpoints below; >= and > alternate so that a tie goes to the even code.
    code = (size > 0.25).to(tl.uint8) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code = code + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    code = code + tl.where(x < 0, 8, 0).to(tl.uint8)
    low, high = tl.split(tl.reshape(code, (x.shape[0], 16, 2)))
    has_nan = tl.max((x != x).to(tl.int32), 1) > 0
    exponent = tl.where(has_nan, 255, exponent)  # E2M1 has no NaN; its scale has
    return low | high << 4, exponent.to(tl.uint8)


@triton.jit
def store_quantized(x, data, scales, row, first, columns, GROUP: tl.constexpr, FORMAT: tl.constexpr):
    """Quantize `x`, the part of one row from column `first` on, which is zero past `columns`."""
    count: tl.constexpr = x.shape[0] // GROUP
    groups = first // GROUP + tl.arange(0, count)
    row_groups = tl.cdiv(columns, GROUP)
    if FORMAT.bits == 4:
        values, scale = quantize_mxfp4(tl.reshape(x, (count, GROUP)))
        row_bytes = columns // 2
    else:
        values, scale = quantize_fp8(tl.reshape(x, (count, GROUP)), data.dtype.element_ty, FORMAT)
        row_bytes = columns
    offsets = groups[:, None] * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(data + row * row_bytes + offsets, values, offsets < row_bytes)
    tl.store(scales + row * row_groups + groups, scale, groups < row_groups)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["valid"])
def _quantize_rows(
    x, data, scales, valid, rows, columns, stride,
    GROUP: tl.constexpr, FORMAT: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    if valid is not None:
        rows = tl.minimum(rows, tl.load(valid))
    spans = tl.cdiv(columns, SPAN)
    for job in range(tl.program_id(0), rows * spans, tl.num_programs(0)):
        row = tl.cast(job // spans, tl.int64)
        first = job % spans * SPAN
        offsets = first + tl.arange(0, SPAN)
        values = tl.load(x + row * stride + offsets, offsets < columns, 0.0)
        store_quantized(values, data, scales, row, first, columns, GROUP, FORMAT)


def quantized_buffers(x: Tensor, weight: Weight) -> tuple[Tensor, Tensor]:
    """Room for the elements and the scales of `x`, as `weight` wants them."""
    rows, columns = x.shape
    groups = rows, cdiv(columns, weight.activation_group)
    if weight.activations.bits == 4:
        return x.new_empty((rows, columns // 2), dtype=torch.uint8), x.new_empty(groups, dtype=torch.uint8)
    return x.new_empty((rows, columns), dtype=weight.data.dtype), x.new_empty(groups, dtype=torch.float32)


class QuantizedOutput(NamedTuple):
    """For a kernel that quantizes its result on the way, with `store_quantized`."""

    result: Activations
    buffers: tuple[Tensor | None, Tensor | None]
    format: NumberFormat
    group: int


def quantized_for_next(out: Tensor, feeds: Weight | None) -> QuantizedOutput:
    """`feeds` is the weight that `out` goes into next."""
    if feeds is None or not feeds.activations.quantized:
        return QuantizedOutput(Activations(out), (None, None), UNQUANTIZED, 1)
    buffers = quantized_buffers(out, feeds)
    form = feeds.activations, feeds.activation_group
    return QuantizedOutput(Activations(out, buffers, form), buffers, *form)


def quantized(runtime: Runtime, inputs: Activations, weight: Weight, valid: Tensor | None = None) -> Activations:
    """With the first valid[0] rows quantized as `weight` asks."""
    if not weight.activations.quantized or inputs.quantized_for(weight):
        return inputs
    x = inputs.values
    data, scales = quantized_buffers(x, weight)
    rows, columns = x.shape
    span = max(min(_SPAN, triton.next_power_of_2(columns)), weight.activation_group)
    programs = min(rows * cdiv(columns, span), 16 * runtime.target.processors)
    runtime.launch(
        _quantize_rows, (programs,), Tiles(num_warps=max(span // 512, 1)),
        x, data, scales, valid, rows, columns, x.stride(0),
        GROUP=weight.activation_group, FORMAT=weight.activations, SPAN=span,
    )  # fmt: skip
    return Activations(x, (data, scales), (weight.activations, weight.activation_group))
