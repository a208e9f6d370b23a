"""GEMV: one token times an FP8 matrix, or times one for each head.

Grid:   (tiles of rows, heads, tokens). Each further token reads the weights again.
Tile:   `block_n` whole rows (of gate and of up each), in pieces of `block_k` columns.
Layout: a piece is [eights, rows, 8]. With `block_k` at 8 times the threads, each holds the same eight columns of all
        rows and of the token. They lie in one scale group, so the scales go on the sums of eight.
Bound:  reading the weights.
Why:    as in `gemv`. And a token that comes unquantized is quantized here, so one launch takes the place of three.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import Limit, NumberFormat
from mlaserve.kernels.gpu.quantize import quantize_fp8
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.gpu.swiglu import activate, clamp_up
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, Weight


@triton.jit
def load_eights(rows, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    """A tuple of pieces, which are zero from COLUMNS on."""
    pieces = ()
    columns = tl.arange(0, BLOCK_K // 8)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]
    for start in tl.static_range(0, COLUMNS, BLOCK_K):
        if start + BLOCK_K <= COLUMNS:
            piece = tl.load(rows[None, :, None] + start + columns)
        else:
            piece = tl.load(rows[None, :, None] + start + columns, start + columns < COLUMNS, 0.0)
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def load_scales(rows, stride, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr):
    """A tuple of [eights, rows]."""
    pieces = ()
    columns = tl.arange(0, BLOCK_K // 8)[:, None] * 8
    for start in tl.static_range(0, COLUMNS, BLOCK_K):
        piece = tl.load(rows[None, :] + (start + columns) // GROUP * stride, start + columns < COLUMNS, 0.0)
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def load_token(
    x, x_scales, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
):  # fmt: skip
    """Pieces of one row in float32, with the values that it has once quantized."""
    one = tl.zeros((1,), tl.int32)
    stored = load_eights(x + one, COLUMNS, BLOCK_K)
    if x_scales is not None:
        scales = load_scales(x_scales + one, 1, COLUMNS, BLOCK_K, GROUP)
    pieces = ()
    for index in tl.static_range(len(stored)):
        if x_scales is not None:
            piece = stored[index].to(tl.float32) * scales[index][:, :, None]
        else:
            values, scale = quantize_fp8(tl.reshape(stored[index], (BLOCK_K // GROUP, GROUP)), DTYPE, ACTIVATIONS)
            piece = tl.reshape(values.to(tl.float32) * scale[:, None], (BLOCK_K // 8, 1, 8))
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def row_dots(weights, scales, token):
    total = tl.zeros((weights[0].shape[0], weights[0].shape[1]), tl.float32)
    for index in tl.static_range(len(weights)):
        total += tl.sum(weights[index].to(tl.float32) * token[index], 2) * scales[index]
    return tl.sum(total, 0)


@triton.jit
def _gemv_fp8(
    x, x_scales, weights, scales, out, rows, x_stride, scale_head_stride, scale_row_stride, scale_stride,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr, ROW_GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GATED: tl.constexpr, SWIGLU_LIMIT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    first_row = tl.program_id(0) * BLOCK_N
    row = tl.minimum(first_row + tl.arange(0, BLOCK_N), rows - 1)  # spare rows repeat the last one
    head = tl.program_id(1).to(tl.int64)
    weights += (head * rows * (2 if GATED else 1) + row) * COLUMNS
    scaled_row = first_row + tl.zeros((1,), tl.int32) if ROW_GROUP % BLOCK_N == 0 else row  # the tile may share one
    scales += head * scale_head_stride + scaled_row // ROW_GROUP * scale_row_stride
    gate = load_eights(weights, COLUMNS, BLOCK_K)  # or the only rows
    gate_scales = load_scales(scales, scale_stride, COLUMNS, BLOCK_K, GROUP)
    if GATED:
        up = load_eights(weights + tl.cast(rows, tl.int64) * COLUMNS, COLUMNS, BLOCK_K)
        up_scales = load_scales(scales + rows // ROW_GROUP * scale_row_stride, scale_stride, COLUMNS, BLOCK_K, GROUP)

    pdl_wait(PDL)
    place = tl.program_id(2) * tl.num_programs(1) + head
    if x_scales is not None:
        x_scales += place * ((COLUMNS + GROUP - 1) // GROUP)
    token = load_token(x + place * x_stride, x_scales, COLUMNS, BLOCK_K, GROUP, gate[0].dtype, ACTIVATIONS)
    total = row_dots(gate, gate_scales, token)
    if GATED:
        total = activate(total, SWIGLU_LIMIT) * clamp_up(row_dots(up, up_scales, token), SWIGLU_LIMIT)
    own = first_row + tl.arange(0, BLOCK_N)
    tl.store(out + place * rows + own, total, own < rows)


def feeds_a_gemv(tokens: int, activations: NumberFormat) -> bool:
    """Whether by default a GEMV reads such a result. It gains from an early start, which slows a quantized GEMM."""
    return tokens == 1 and activations.bits != 4


def launch_gemv_fp8(
    runtime: Runtime,
    x: Activations,
    weight: Weight,
    out: Tensor,
    tiles: Tiles,
    gated: bool = False,
    swiglu_limit: Limit = None,
) -> None:
    """Fill `out` [tokens, heads, rows] from `x` [tokens * heads, columns]. Each head has a matrix of the stack."""
    tokens, heads, rows = out.shape
    if not weight.columns:  # more ranks than columns
        out.zero_()
        return
    assert weight.format.bits == 8 and weight.scale is not None and out.is_contiguous() and weight.data.is_contiguous()
    values, x_scales = x.quantized_for(weight) or (x.values, None)
    group = weight.activation_group
    head_stride, row_stride, stride = weight.scale.stride()
    runtime.launch(
        _gemv_fp8, (cdiv(rows, tiles.block_n), heads, tokens), tiles,
        values, x_scales, weight.data, weight.scale, out, rows, values.stride(0),
        head_stride, row_stride, stride if weight.column_group else 0,
        COLUMNS=weight.columns, GROUP=group, ROW_GROUP=weight.row_group, ACTIVATIONS=weight.activations,
        BLOCK_N=tiles.block_n, BLOCK_K=max(min(tiles.block_k, padded(weight.columns)), group),
        GATED=gated, SWIGLU_LIMIT=swiglu_limit,
    )  # fmt: skip
