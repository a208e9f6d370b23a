"""The portable GEMM's steps along the columns: where a block of weight rows lies, and its product with the tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from mlaserve.kernels.formats import NumberFormat
from mlaserve.kernels.gpu.nibbles import load_groups, scaled_sums, unpack
from mlaserve.kernels.gpu.quantize import quantize_fp8
from mlaserve.kernels.gpu.runtime import dot


@dataclass(frozen=True)
class GemmLoop:
    """What the loop is compiled for."""

    format: NumberFormat
    activations: NumberFormat
    row_group: int  # rows that share a scale
    block_n: int
    block_k: int
    even: bool  # whole steps of columns
    ragged: bool  # a partial block of rows
    tokens_left: bool  # they are the left operand
    groups: int  # those of a step under "scale_sums", and otherwise 0
    ptx: bool
    narrow: bool  # 4-bit weights are unpacked in 16 bits, not in float32

    @property
    def packing(self) -> int:
        """Columns in an element. The scaled instruction reads 4-bit weights as bytes, and `unpack` as words."""
        if self.format.bits != 4:
            return 1
        return 2 if self.activations.bits == 4 else 8


class WeightStack(NamedTuple):
    """A `Weight` in the kernel. What the format lacks is None."""

    data: tl.tensor
    scales: tl.tensor
    zero_points: tl.tensor  # with the scales' strides
    global_scales: tl.tensor
    height: tl.tensor  # of a matrix
    columns: tl.tensor
    row_stride: tl.tensor
    scale_stack_stride: tl.tensor
    scale_row_stride: tl.tensor
    scale_stride: tl.tensor  # between the groups of a row; None: they are neighbours, and may be read in words


class _Block(NamedTuple):
    """Pointers to the first columns of a block of rows. What the format lacks is 0."""

    data: tl.tensor
    scales: tl.tensor
    zero_points: tl.tensor
    global_scales: tl.tensor


@triton.jit
def locate_block(stack, matrix, base, first_row, rows, LOOP: tl.constexpr):
    """The `_Block` from `first_row` on, among the `rows` that start at row `base` of a matrix."""
    own_rows = tl.arange(0, LOOP.block_n)[:, None]
    if LOOP.ragged:  # spare rows repeat the last one
        own_rows = tl.minimum(own_rows, rows - 1 - first_row)
    first_row += base
    stack_row = matrix * stack.height + first_row  # counted through all matrices
    offsets = own_rows * stack.row_stride + tl.arange(0, LOOP.block_k // LOOP.packing)[None, :]

    first_group = matrix * stack.scale_stack_stride + first_row // LOOP.row_group * stack.scale_row_stride
    if LOOP.row_group == 1:
        groups = own_rows * stack.scale_row_stride
    elif LOOP.row_group % LOOP.block_n == 0:  # the whole block shares a scale
        groups = 0
    else:
        groups = (first_row % LOOP.row_group + own_rows) // LOOP.row_group * stack.scale_row_stride
    return _Block(
        stack.data + stack_row * stack.row_stride + offsets,
        stack.scales + first_group + groups if LOOP.format.quantized else 0,
        stack.zero_points + first_group + groups if LOOP.format.group_zero_points else 0,
        stack.global_scales + stack_row + own_rows if LOOP.format.global_scale else 0,
    )


@triton.jit
def load_tokens(x_tile, x_scales, source, present, step, stack, LOOP: tl.constexpr):
    """One step of the tokens in the rows `source`, and its scales. `x_tile` points at their first step.

    Tokens are [BLOCK_M, block_k], under "scale_sums" `groups` times as many.
    Scales are [BLOCK_M] under FP8, and [BLOCK_M, block_k / 32] under MXFP4.
    """
    FORMAT: tl.constexpr = LOOP.activations
    stored: tl.constexpr = x_tile.shape[1]  # elements in a step
    x_columns = tl.arange(0, stored)[None, :]
    mask = present[:, None]
    if LOOP.groups > 1:
        own_group = tl.arange(0, mask.shape[0])[:, None] // (mask.shape[0] // LOOP.groups)
        mask = mask & (x_columns // (stored // LOOP.groups) == own_group)
    if not LOOP.even:
        mask = mask & (x_columns < (stack.columns - step * LOOP.block_k) // (LOOP.block_k // stored))
    x = tl.load(x_tile + step * stored, mask, 0.0)

    scales = 0
    if FORMAT.bits == 4:
        step_groups: tl.constexpr = LOOP.block_k // FORMAT.group
        row_groups = stack.columns // FORMAT.group
        groups = step * step_groups + tl.arange(0, step_groups)[None, :]
        scales = tl.load(x_scales + source[:, None] * row_groups + groups, present[:, None] & (groups < row_groups), 0)
    elif x_scales is not None:
        scales = tl.load(x_scales + source * tl.cdiv(stack.columns, LOOP.block_k) + step, present, 0.0)
    elif FORMAT.bits == 8:
        x, scales = quantize_fp8(x, stack.data.dtype.element_ty, FORMAT)
    return x, scales


@triton.jit
def _load_groups(rows, step, stack, LOOP: tl.constexpr):
    return load_groups(rows, step, stack.columns, stack.scale_stride, LOOP.format.group, LOOP.block_k)


@triton.jit
def accumulate(total, block, tokens, step, stack, LOOP: tl.constexpr):
    """`total` [block_n, BLOCK_M], or its transpose, plus one step of the `_Block` times that of `load_tokens`."""
    FORMAT: tl.constexpr = LOOP.format
    x, x_scales = tokens
    pointers = block.data + step * block.data.shape[1]
    if LOOP.even:
        weights = tl.load(pointers)
    else:
        left = (stack.columns - step * LOOP.block_k) // LOOP.packing
        weights = tl.load(pointers, tl.arange(0, pointers.shape[1])[None, :] < left, 0.0)

    if not FORMAT.quantized:
        return dot(weights, x.to(weights.dtype).T, total)
    elif FORMAT.bits == 8:
        scales = tl.load(block.scales + step * stack.scale_stride)
        if LOOP.tokens_left:
            scales = scales.T if len(scales.shape) == 2 else scales
            return total + tl.dot(x, weights.T) * (scales * x_scales[:, None])
        else:
            return total + tl.dot(weights, x.T) * (scales * x_scales[None, :])
    elif x.dtype == tl.uint8:  # both operands are 4-bit, for the chip's scaled instruction
        groups = step * (LOOP.block_k // FORMAT.group) + tl.arange(0, LOOP.block_k // FORMAT.group)[None, :]
        scales = tl.load(block.scales + groups, groups < stack.columns // FORMAT.group, 0)
        return tl.dot_scaled(weights, scales, "e2m1", x.T, x_scales, "e2m1", total)
    else:
        scales = _load_groups(block.scales, step, stack, LOOP)
        zeros = _load_groups(block.zero_points, step, stack, LOOP) if FORMAT.group_zero_points else None
        if LOOP.groups:
            return total + scaled_sums(weights, scales, zeros, x, FORMAT, LOOP.ptx)
        else:
            return dot(unpack(weights, scales, zeros, FORMAT, x.dtype, LOOP.ptx, LOOP.narrow), x.T, total)


@triton.jit
def finish(total, block, LOOP: tl.constexpr):
    """The block's result [block_n, BLOCK_M], from the sums of `accumulate`."""
    if LOOP.groups > 1:
        total = tl.sum(tl.reshape(total, (LOOP.block_n, LOOP.groups, total.shape[1] // LOOP.groups)), 1)
    if LOOP.tokens_left:
        total = total.T
    if LOOP.format.global_scale:
        total *= tl.load(block.global_scales)
    return total
