"""GEMV for experts: each (token, choice) pair by itself.

Grid:   (tiles of rows, pairs). Each pair reads its expert's weights, also where another has the same one.
Tile:   `block_n` whole rows (of gate and of up each), in pieces of `block_k` columns.
Layout: that of `gemv`, `gemv_fp8` or `gemv_nibbles`, by the format.
Bound:  reading the weights.
Why:    one token needs no split-K here, and no launch to quantize it. And under PDL, the down projection has its
        weights in registers before its input exists: it starts only once gate and up have waited for the routes.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import Limit, NumberFormat
from mlaserve.kernels.gpu import gemv, gemv_fp8, gemv_nibbles
from mlaserve.kernels.gpu.jobs import Pairs
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.gpu.swiglu import activate, clamp_up
from mlaserve.kernels.packing import SHUFFLE_COLUMNS
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, Weight


@triton.jit
def _load_rows(
    weights, scales, row, scaled_row, scale_row_stride, scale_stride,
    FORMAT: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Tuples of the pieces and of their scales."""
    if FORMAT.bits == 4:
        words = weights.to(tl.pointer_type(tl.int32)) + row * (COLUMNS // 8)
        pieces = gemv.load_pieces(words, COLUMNS // 8, BLOCK_K // 8)
        scales += scaled_row * scale_row_stride
        return pieces, gemv_nibbles.load_scales(scales, scale_stride, COLUMNS, BLOCK_K, GROUP)
    elif FORMAT.bits == 8:
        pieces = gemv_fp8.load_eights(weights + row * COLUMNS, COLUMNS, BLOCK_K)
        scales += scaled_row * scale_row_stride
        return pieces, gemv_fp8.load_scales(scales, scale_stride, COLUMNS, BLOCK_K, GROUP)
    else:
        return gemv.load_pieces(weights + row * COLUMNS, COLUMNS, BLOCK_K), 0


@triton.jit
def _row_dots(rows, token, FORMAT: tl.constexpr, PTX: tl.constexpr):
    if FORMAT.bits == 4:
        return gemv_nibbles.row_dots(rows[0], rows[1], token, FORMAT, PTX)
    elif FORMAT.bits == 8:
        return gemv_fp8.row_dots(rows[0], rows[1], token)
    else:
        return gemv.row_dots(rows[0], token)


@triton.jit(do_not_specialize=["first", "stack"], do_not_specialize_on_alignment=["valid"])
def _expert_gemv(
    x, x_scales, weights, scales, out, ids, valid, first, stack, scale_stack_stride, scale_row_stride, scale_stride,
    FORMAT: tl.constexpr, ACTIVATIONS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    ROW_GROUP: tl.constexpr, CHOICES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GATED: tl.constexpr,
    SWIGLU_LIMIT: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """GATED: gate and up, on the pair's token. Otherwise down, on the pair's own row of `x`."""
    if GATED:
        pdl_wait(PDL)
    pair = tl.program_id(1)
    matrix = tl.load(ids + pair).to(tl.int64) - first
    held = (matrix >= 0) & (matrix < stack)
    if valid is not None:
        held &= pair // CHOICES < tl.load(valid)
    if not held:
        pdl_wait(PDL)  # the next launch counts on this one's having waited
        return

    first_row = tl.program_id(0) * BLOCK_N
    own = first_row + tl.arange(0, BLOCK_N)
    row = own if ROWS % BLOCK_N == 0 else tl.minimum(own, ROWS - 1)  # spare rows repeat the last one
    scaled_row = (first_row + tl.zeros((1,), tl.int32) if ROW_GROUP % BLOCK_N == 0 else row) // ROW_GROUP
    weights += matrix * ((2 if GATED else 1) * ROWS * COLUMNS // (2 if FORMAT.bits == 4 else 1))
    if FORMAT.quantized:
        scales += matrix * scale_stack_stride
    strides = scale_row_stride, scale_stride
    gate = _load_rows(weights, scales, row, scaled_row, *strides, FORMAT, COLUMNS, GROUP, BLOCK_K)  # or the only rows
    if GATED:
        up_row = scaled_row + ROWS // ROW_GROUP
        up = _load_rows(weights, scales, row + ROWS, up_row, *strides, FORMAT, COLUMNS, GROUP, BLOCK_K)
    else:
        pdl_wait(PDL)

    source = pair // CHOICES if GATED else pair
    x += source * COLUMNS
    if FORMAT.bits == 8:
        if x_scales is not None:
            x_scales += source * ((COLUMNS + GROUP - 1) // GROUP)
        token = gemv_fp8.load_token(x, x_scales, COLUMNS, BLOCK_K, GROUP, weights.dtype.element_ty, ACTIVATIONS)
    elif FORMAT.bits == 4:
        token = gemv_nibbles.load_token(x + row * 0, COLUMNS, BLOCK_K)  # once for each row, in the weights' layout
    else:
        token = gemv.load_pieces(x + row * 0, COLUMNS, BLOCK_K)
    total = _row_dots(gate, token, FORMAT, PTX)
    if GATED:
        total = activate(total, SWIGLU_LIMIT) * clamp_up(_row_dots(up, token, FORMAT, PTX), SWIGLU_LIMIT)
    tl.store(out + pair * ROWS + own, total, own < ROWS)


def has_expert_gemv(weights: NumberFormat, activations: NumberFormat, token_bytes: int) -> bool:
    if weights.bits != 4:
        return True
    one_scale_a_run = weights.group >= SHUFFLE_COLUMNS and not (weights.group_zero_points or weights.global_scale)
    return one_scale_a_run and not activations.quantized and token_bytes == 2


def launch_expert_gemv(
    runtime: Runtime,
    x: Activations,
    weight: Weight,
    out: Tensor,
    tiles: Tiles,
    pairs: Pairs,
    swiglu_limit: Limit = None,
) -> None:
    """Fill `out` [pairs, rows]."""
    if pairs.table is not None:
        runtime.refuse(tiles, 'the variant "gemv" is for so few tokens that they are not sorted by expert')
    if not has_expert_gemv(weight.format, weight.activations, out.element_size()):
        runtime.refuse(tiles, f'the variant "gemv" does not take {weight.format.name} experts in this form')
    assert x.values.is_contiguous() and out.is_contiguous() and weight.data.is_contiguous()
    values, x_scales = x.quantized_for(weight) or (x.values, None)
    count, rows = out.shape
    group = weight.activation_group if weight.format.quantized else 8
    stack_stride, row_stride, stride = (0, 0, 0) if weight.scale is None else weight.scale.stride()
    runtime.launch(
        _expert_gemv, (cdiv(rows, tiles.block_n), count), tiles,
        values, x_scales, weight.data, weight.scale, out, pairs.ids, pairs.valid, pairs.first, weight.stack,
        stack_stride, row_stride, stride if weight.column_group else 0,
        FORMAT=weight.format, ACTIVATIONS=weight.activations, ROWS=rows, COLUMNS=weight.columns, GROUP=group,
        ROW_GROUP=weight.row_group, CHOICES=pairs.ids.shape[1], BLOCK_N=tiles.block_n,
        BLOCK_K=max(min(tiles.block_k, padded(weight.columns)), group), GATED=pairs.from_tokens,
        SWIGLU_LIMIT=swiglu_limit, PTX=runtime.ptx,
    )  # fmt: skip
