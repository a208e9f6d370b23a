"""One kernel for every GEMM: any weight format, for one matrix or for a layer's experts.

Weights are the left operand. Hopper's matrix instruction wants 64 rows there but only 8 columns on the
right, which suits few tokens, and it takes only its left operand from registers, where unpacked weights are.

Tiles: `block_m` tokens by `block_n` weight rows (of gate and of up each) by `block_k` columns.
Under FP8, `block_k` is the scale group.
A job is `tiles_per_job` neighbouring tiles of rows, in one pipelined loop, which matters where the columns are few.
The variant "fused_quantize" quantizes FP8 activations inside the loop, which saves a launch when the loop is short.
The variant "hopper" is `hopper.gemm`, and "gemv" is `gemv`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.gemv import launch_gemv
from mlaserve.kernels.gpu.jobs import Pairs, count_token_tiles, input_rows, job_arguments, locate, most_token_tiles
from mlaserve.kernels.gpu.nibbles import load_scales, unpack
from mlaserve.kernels.gpu.quantize import quantize_fp8, quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, pdl_wait, program_number
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, Weight


@triton.jit
def _accumulate(
    total, weights, scales, x, x_scale, step, columns, scale_step,
    KIND: tl.constexpr, BLOCK_K: tl.constexpr, EVEN: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Add one tile of weights times `x` [BLOCK_M, BLOCK_K]. Pointers are at the tile rows' first column."""
    packed: tl.constexpr = BLOCK_K // weights.shape[1]
    left = columns - step * BLOCK_K
    weights += step * weights.shape[1]
    w = tl.load(weights) if EVEN else tl.load(weights, tl.arange(0, BLOCK_K // packed)[None, :] < left // packed, 0.0)
    if KIND == "dense":
        return dot(w, x.to(w.dtype).T, total)
    elif KIND == "fp8":
        return total + tl.dot(w, x.T) * (tl.load(scales + step * scale_step) * x_scale[None, :])
    elif x.dtype == tl.uint8:
        groups = step * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)[None, :]
        return tl.dot_scaled(
            w, tl.load(scales + groups, groups < columns // 32, 0), "e2m1", x.T, x_scale, "e2m1", total
        )
    else:
        return dot(unpack(w, load_scales(scales, step, columns, scale_step, BLOCK_K), KIND, x.dtype, PTX), x.T, total)


@triton.jit(
    do_not_specialize=["stack", "count", "split_k", "first", "choices"], do_not_specialize_on_alignment=["valid"]
)
def _gemm(
    x, x_scales, weights, scales, out, table, sources, ids, valid, first, choices, count, split_k,
    stack, rows, columns, x_stride, scale_stack, scale_row, scale_step,
    KIND: tl.constexpr, ACTIVATIONS: tl.constexpr, ROW_GROUP: tl.constexpr, GATED: tl.constexpr,
    FROM_TOKENS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, RUN: tl.constexpr, EVEN: tl.constexpr, STAGES: tl.constexpr, DIES: tl.constexpr,
    RAGGED: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`count` is the number of tokens, or of pairs. Split-K part s writes out[s], which is `rows` wide."""
    row_tiles = tl.cdiv(rows, BLOCK_N)
    steps = tl.cdiv(columns, BLOCK_K)
    runs = tl.cdiv(row_tiles, RUN)
    x_packed: tl.constexpr = 2 if ACTIVATIONS == "mxfp4" else 1
    packed: tl.constexpr = 1 if KIND == "dense" or KIND == "fp8" else (2 if ACTIVATIONS == "mxfp4" else 8)
    if packed == 8:
        weights = weights.to(tl.pointer_type(tl.int32))
    stride = columns // packed
    if packed > 1:  # 4-bit rows hold whole groups of 16 bytes
        stride = tl.multiple_of(stride, 32 // packed)
    pdl_wait(PDL)
    token_tiles = count_token_tiles(table, ids, valid, count, choices, BLOCK_M)
    for job in range(program_number(DIES), token_tiles * split_k * runs, tl.num_programs(0)):
        matrix, low, high, split, run = locate(
            job, token_tiles, split_k, runs, table, ids, first, stack, count, BLOCK_M
        )
        begin = steps * split // split_k
        end = steps * (split + 1) // split_k
        if low < high:
            places = low + tl.arange(0, BLOCK_M)
            wide_matrix = tl.cast(matrix, tl.int64)
            present = places < high
            source = input_rows(places, present, sources, ids, choices, FROM_TOKENS)
            x_columns = tl.arange(0, BLOCK_K // x_packed)[None, :]
            x_tile = x + source[:, None] * x_stride + x_columns
            out_rows = out + (places + split * count).to(tl.int64)[:, None] * rows
            tl.assume(end > begin)

            for index in tl.range(
                1 if RUN == 1 else tl.minimum(RUN, row_tiles - run * RUN), flatten=RUN > 1, num_stages=STAGES
            ):
                corner = (run * RUN + index) * BLOCK_N
                local = tl.arange(0, BLOCK_N)[:, None]
                if RAGGED:  # spare rows repeat the last one
                    local = tl.minimum(local, rows - 1 - corner)
                base = wide_matrix * (rows * (2 if GATED else 1)) + corner
                offsets = local * stride + tl.arange(0, BLOCK_K // packed)[None, :]
                gate_tile = weights + base * stride + offsets
                up_tile = weights + (base + rows) * stride + offsets
                gate_scales = scales
                up_scales = scales
                if scales is not None:
                    gate_scales = scales + wide_matrix * scale_stack
                    if ROW_GROUP == 1:
                        gate_scales = gate_scales + corner * scale_row + local * scale_row
                    else:
                        gate_scales += (corner if ROW_GROUP % BLOCK_N == 0 else corner + local) // ROW_GROUP * scale_row
                    up_scales = gate_scales + rows // ROW_GROUP * scale_row

                total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
                up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
                for step in tl.range(begin, end, num_stages=STAGES):
                    mask = present[:, None]
                    if not EVEN:
                        mask = mask & (x_columns < (columns - step * BLOCK_K) // x_packed)
                    inputs = tl.load(x_tile + step * (BLOCK_K // x_packed), mask, 0.0)
                    x_scale = 0
                    if ACTIVATIONS == "mxfp4":
                        groups = step * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)[None, :]
                        inside = present[:, None] & (groups < columns // 32)
                        x_scale = tl.load(x_scales + source[:, None] * (columns // 32) + groups, inside, 0)
                    elif x_scales is not None:
                        x_scale = tl.load(x_scales + source * steps + step, present, 0.0)
                    elif KIND == "fp8":
                        inputs, x_scale = quantize_fp8(inputs, weights.dtype.element_ty, ACTIVATIONS)
                    rest = inputs, x_scale, step, columns, scale_step
                    total = _accumulate(total, gate_tile, gate_scales, *rest, KIND, BLOCK_K, EVEN, PTX)
                    if GATED:
                        up = _accumulate(up, up_tile, up_scales, *rest, KIND, BLOCK_K, EVEN, PTX)
                if GATED:
                    total = total * tl.sigmoid(total) * up
                features = corner + tl.arange(0, BLOCK_N)[None, :]
                tl.store(out_rows + features, total.to(out.dtype.element_ty).T, present[:, None] & (features < rows))


def fits_hopper(runtime: Runtime, weight: Weight, dtype: torch.dtype) -> bool:
    blocked = weight.kind != "fp8" or weight.row_group == weight.column_group == 128
    aligned = weight.columns % 128 == weight.rows % 32 == 0
    return runtime.hopper and aligned and blocked and dtype.itemsize == 2 >= weight.data.element_size()


def _suits_hopper(runtime: Runtime, x: Tensor, weight: Weight) -> bool:
    return fits_hopper(runtime, weight, x.dtype) and x.stride(0) % 16 == x.storage_offset() % 8 == 0


def weight_key(runtime: Runtime, x: Tensor, weight: Weight) -> dict[str, int | str]:
    """What the choice of tiles may depend on, apart from the batch."""
    kind = "mxfp4_native" if weight.rounding == "mxfp4" else weight.kind
    size = max(x.element_size(), weight.data.element_size())
    hopper = int(_suits_hopper(runtime, x, weight))
    return {"format": kind, "bytes": size, "rows": weight.rows, "columns": weight.columns, "hopper": hopper}


def column_tile(weight: Weight, tiles: Tiles) -> int:
    if weight.kind == "fp8":
        return weight.activation_group
    if tiles.variant == "hopper":  # which has no ragged columns
        return math.gcd(tiles.block_k, weight.columns)
    return min(tiles.block_k, padded(weight.columns, 128))


def row_runs(rows: int, tiles: Tiles, gated: bool = False) -> int:
    """The jobs that one split of one token tile makes."""
    return cdiv(rows, tiles.block_n * (2 - gated if tiles.variant == "hopper" else tiles.tiles_per_job))


def launch_gemm(
    runtime: Runtime,
    x: Activations,
    weight: Weight,
    out: Tensor,
    tiles: Tiles,
    gated: bool,
    pairs: Pairs | None = None,
    valid_inputs: Tensor | None = None,
) -> None:
    """Fill `out` [split_k, tokens or pairs, rows]. Only the first valid_inputs[0] rows of `x` are quantized."""
    assert weight.shuffled == (weight.kind in ("int4", "mxfp4") and weight.rounding == "none")
    if tiles.variant == "gemv":
        assert weight.kind == "dense" and pairs is None and len(out) == 1
        return launch_gemv(runtime, x.values[:, None], weight.data, out[0, :, None], tiles, gated)
    if not (weight.kind == "fp8" and tiles.variant == "fused_quantize"):
        x = quantized(runtime, x, weight, valid_inputs)
    values, x_scales = x.quantized_for(weight) or (x.values, None)
    split_k, count, rows = out.shape
    k = column_tile(weight, tiles)
    scale_stack, scale_row, scale_step = (0, 0, 0) if weight.scale is None else weight.scale.stride()
    jobs = most_token_tiles(pairs, count, tiles.block_m) * split_k * row_runs(rows, tiles, gated)
    sizes = count, split_k, weight.stack, rows, weight.columns, values.stride(0), scale_stack, scale_row
    rest = weight.scale, out, *job_arguments(pairs), *sizes
    shape: dict[str, Any] = {"KIND": weight.kind, "GATED": gated, "FROM_TOKENS": not pairs or pairs.from_tokens}
    shape |= {"BLOCK_M": tiles.block_m, "BLOCK_N": tiles.block_n, "BLOCK_K": k, "STAGES": tiles.num_stages}
    if tiles.variant == "hopper":
        from mlaserve.kernels.gpu.hopper.gemm import multiply
        from mlaserve.kernels.gpu.hopper.tiles import describe_rows

        assert _suits_hopper(runtime, x.values, weight) and tiles.num_warps == 4
        assert (tiles.block_n, scale_row) == (128, 1) if weight.shuffled else tiles.block_m == 128 and scale_step <= 1
        data, width = (weight.data.view(torch.int32), k // 8) if weight.shuffled else (weight.data, k)
        grid = (min(jobs, runtime.target.processors),)
        runtime.launch(
            multiply, grid, tiles, values, x_scales, describe_rows(data, tiles.block_n, width), *rest, **shape
        )
        return
    runtime.launch(
        _gemm, (min(jobs, tiles.max_programs * runtime.target.processors),), tiles, values, x_scales, weight.data,
        *rest,
        None if weight.shuffled and scale_step == 1 else scale_step * bool(weight.column_group),
        ACTIVATIONS=weight.rounding, ROW_GROUP=weight.row_group,
        RUN=tiles.tiles_per_job, EVEN=weight.columns % k == 0, DIES=runtime.target.dies,
        RAGGED=rows % tiles.block_n != 0,
        PTX=runtime.ptx, **shape,
    )  # fmt: skip
