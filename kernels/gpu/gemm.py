"""The portable GEMM: any weight format, for one matrix or for a layer's experts.

Grid:   a program for each job (see `jobs`), up to `max_programs` a processor; further jobs are looped over.
Tile:   `block_m` tokens by `block_n` weight rows (of gate and of up each), in steps of `block_k` columns.
        Under FP8, a step is one scale group.
Layout: weights [stack, rows, columns] and tokens [count, columns], both with the columns contiguous.
Bound:  reading the weights, up to about a hundred tokens a matrix; then the matrix instructions.
Why:    weights are the left operand. Hopper's matrix instruction wants 64 rows there but only 8 columns on the right,
        which suits few tokens. And it takes only its left operand from registers, where unpacked weights are.
        FP8 tiles of 64 tokens and more take the tokens as the left operand, so that a lane loads few tokens' scales.

A job's `tiles_per_job` tiles of rows share one pipelined loop, which matters where the columns are few.
The variant "fused_quantize" quantizes FP8 activations inside the loop, which saves a launch when the loop is short.
The variant "scale_sums" scales INT4's sums, not its weights. It gives a token a column for each group of a step, which
costs nothing where few tokens would leave most of a matrix instruction empty. There `block_m` may be less than 16.
The variants "hopper" and "gemv" are the modules `hopper.gemm`, and `gemv` or `gemv_fp8`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.gpu.gemv import launch_gemv
from mlaserve.kernels.gpu.gemv_fp8 import launch_gemv_fp8
from mlaserve.kernels.gpu.jobs import (
    GemmSchedule,
    Pairs,
    count_jobs,
    count_token_tiles,
    first_k_step,
    input_rows,
    job_arguments,
    locate,
    most_token_tiles,
)
from mlaserve.kernels.gpu.nibbles import load_groups, scaled_sums, unpack
from mlaserve.kernels.gpu.quantize import quantize_fp8, quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, pdl_wait, program_number
from mlaserve.kernels.gpu.swiglu import activate, clamp_up
from mlaserve.kernels.tuning import KeyFields, Tiles, format_field, padded
from mlaserve.kernels.types import Activations, Weight


class _WeightRows(NamedTuple):
    """Pointers to the first columns of a tile's rows. What the format lacks is None."""

    data: tl.tensor
    scales: tl.tensor
    zero_points: tl.tensor


class _KStep(NamedTuple):
    """What gate and up share in one step along the columns."""

    x: tl.tensor  # [BLOCK_M, BLOCK_K]; under "scale_sums" [GROUPS * BLOCK_M, BLOCK_K]
    x_scale: tl.tensor  # FP8: [BLOCK_M]; MXFP4: [BLOCK_M, BLOCK_K / 32]
    number: tl.tensor
    columns: tl.tensor  # of the whole matrix
    scale_stride: tl.tensor  # between the groups of a row; None: they are neighbours, and may be read in words


@triton.jit
def _accumulate(
    total, rows, step,
    FORMAT: tl.constexpr, BLOCK_K: tl.constexpr, EVEN: tl.constexpr, PTX: tl.constexpr, TOKENS_LEFT: tl.constexpr,
    GROUPS: tl.constexpr,
):  # fmt: skip
    """`total` [BLOCK_N, BLOCK_M], or its transpose, plus one `_KStep` of the `_WeightRows` times the tokens."""
    stored: tl.constexpr = rows.data.shape[1]  # elements in a step
    left = step.columns - step.number * BLOCK_K
    pointers = rows.data + step.number * stored
    if EVEN:
        weights = tl.load(pointers)
    else:
        weights = tl.load(pointers, tl.arange(0, stored)[None, :] < left // (BLOCK_K // stored), 0.0)

    if not FORMAT.quantized:
        return dot(weights, step.x.to(weights.dtype).T, total)
    elif FORMAT.bits == 8:
        scales = tl.load(rows.scales + step.number * step.scale_stride)
        if TOKENS_LEFT:
            scales = scales.T if len(scales.shape) == 2 else scales
            return total + tl.dot(step.x, weights.T) * (scales * step.x_scale[:, None])
        else:
            return total + tl.dot(weights, step.x.T) * (scales * step.x_scale[None, :])
    elif step.x.dtype == tl.uint8:  # both operands are 4-bit, for the chip's scaled instruction
        groups = step.number * (BLOCK_K // FORMAT.group) + tl.arange(0, BLOCK_K // FORMAT.group)[None, :]
        scales = tl.load(rows.scales + groups, groups < step.columns // FORMAT.group, 0)
        return tl.dot_scaled(weights, scales, "e2m1", step.x.T, step.x_scale, "e2m1", total)
    else:
        scales = load_groups(rows.scales, step.number, step.columns, step.scale_stride, FORMAT.group, BLOCK_K)
        zero_points = None
        if FORMAT.group_zero_points:
            zero_points = load_groups(
                rows.zero_points, step.number, step.columns, step.scale_stride, FORMAT.group, BLOCK_K
            )
        if GROUPS:
            return total + scaled_sums(weights, scales, zero_points, step.x, FORMAT, PTX)
        else:
            return dot(unpack(weights, scales, zero_points, FORMAT, step.x.dtype, PTX), step.x.T, total)


@triton.jit
def _load_tokens(
    x_tile, x_columns, x_scales, source, present, step, k_steps, columns,
    ACTIVATIONS: tl.constexpr, WEIGHT_DTYPE: tl.constexpr, BLOCK_K: tl.constexpr, EVEN: tl.constexpr,
    GROUPS: tl.constexpr,
):  # fmt: skip
    """One step of the tokens in the rows `source`, and its scales."""
    stored: tl.constexpr = x_tile.shape[1]  # elements in a step
    mask = present[:, None]
    if GROUPS > 1:
        own_group = tl.arange(0, mask.shape[0])[:, None] // (mask.shape[0] // GROUPS)
        mask = mask & (x_columns // (stored // GROUPS) == own_group)
    if not EVEN:
        mask = mask & (x_columns < (columns - step * BLOCK_K) // (BLOCK_K // stored))
    x = tl.load(x_tile + step * stored, mask, 0.0)

    x_scale = 0
    if ACTIVATIONS.bits == 4:
        groups = step * (BLOCK_K // ACTIVATIONS.group) + tl.arange(0, BLOCK_K // ACTIVATIONS.group)[None, :]
        inside = present[:, None] & (groups < columns // ACTIVATIONS.group)
        x_scale = tl.load(x_scales + source[:, None] * (columns // ACTIVATIONS.group) + groups, inside, 0)
    elif x_scales is not None:
        x_scale = tl.load(x_scales + source * k_steps + step, present, 0.0)
    elif ACTIVATIONS.bits == 8:
        x, x_scale = quantize_fp8(x, WEIGHT_DTYPE, ACTIVATIONS)
    return x, x_scale


@triton.jit
def _group_rows(
    groups, matrix, first_row, tile_rows, rows, stack_stride, row_stride, BLOCK_N: tl.constexpr, ROW_GROUP: tl.constexpr
):
    """Pointers into scales or zero points: for a tile's rows of gate, and for those of up."""
    gate = groups + matrix * stack_stride
    if ROW_GROUP == 1:
        gate = gate + first_row * row_stride + tile_rows * row_stride
    elif ROW_GROUP % BLOCK_N == 0:  # the whole tile shares a scale
        gate += first_row // ROW_GROUP * row_stride
    else:
        gate += (first_row + tile_rows) // ROW_GROUP * row_stride
    return gate, gate + rows // ROW_GROUP * row_stride


@triton.jit(
    do_not_specialize=["stack", "count", "split_k", "first", "choices"], do_not_specialize_on_alignment=["valid"]
)
def _gemm(
    x, x_scales, weights, scales, out,
    table, sources, ids, valid, first, choices,
    count, split_k, stack, rows, columns, x_stride, scale_stack_stride, scale_row_stride,
    scale_stride, zero_points, global_scales,
    FORMAT: tl.constexpr, ACTIVATIONS: tl.constexpr, ROW_GROUP: tl.constexpr,
    GATED: tl.constexpr, SWIGLU_LIMIT: tl.constexpr, FROM_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TILES_PER_JOB: tl.constexpr,
    EVEN: tl.constexpr, RAGGED: tl.constexpr, GROUPS: tl.constexpr, STAGES: tl.constexpr,
    DIES: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Fills `out` [split_k, count, rows]. `count` is the number of tokens, or of pairs.

    GATED: a matrix has `rows` of gate, then as many of up. EVEN: whole steps of columns. RAGGED: a partial row tile.
    GROUPS: those of a step under "scale_sums", and otherwise 0.
    """
    row_tiles = tl.cdiv(rows, BLOCK_N)
    k_steps = tl.cdiv(columns, BLOCK_K)
    runs = tl.cdiv(row_tiles, TILES_PER_JOB)
    # Columns in an element. 4-bit weights are read as bytes by the scaled instruction, and as words to be unpacked.
    x_packing: tl.constexpr = 2 if ACTIVATIONS.bits == 4 else 1
    packing: tl.constexpr = 1 if FORMAT.bits != 4 else (2 if ACTIVATIONS.bits == 4 else 8)
    if packing == 8:
        weights = weights.to(tl.pointer_type(tl.int32))
    row_stride = columns // packing
    tokens_left: tl.constexpr = FORMAT.bits == 8 and BLOCK_M >= 64
    if packing > 1:  # 4-bit rows hold multiples of 32 columns
        row_stride = tl.multiple_of(row_stride, 32 // packing)

    pdl_wait(PDL)
    token_tiles = count_token_tiles(table, ids, valid, count, choices, BLOCK_M)
    schedule = GemmSchedule(token_tiles, split_k, runs, table, ids, first, stack, count, k_steps)
    for number in range(program_number(DIES), count_jobs(schedule), tl.num_programs(0)):
        job = locate(number, schedule, BLOCK_M)
        begin = first_k_step(job.k_part, schedule)
        end = first_k_step(job.k_part + 1, schedule)
        if job.low < job.high:
            places = job.low + tl.arange(0, BLOCK_M)
            matrix = tl.cast(job.matrix, tl.int64)
            present = places < job.high
            x_places = job.low + tl.arange(0, GROUPS * BLOCK_M) % BLOCK_M if GROUPS > 1 else places
            x_present = x_places < job.high
            source = input_rows(x_places, x_present, sources, ids, choices, FROM_TOKENS)
            x_columns = tl.arange(0, BLOCK_K // x_packing)[None, :]
            x_tile = x + source[:, None] * x_stride + x_columns
            out_rows = out + (places + job.k_part * count).to(tl.int64)[:, None] * rows
            tl.assume(end > begin)

            own_tiles = 1 if TILES_PER_JOB == 1 else tl.minimum(TILES_PER_JOB, row_tiles - job.run * TILES_PER_JOB)
            for tile in tl.range(own_tiles, flatten=TILES_PER_JOB > 1, num_stages=STAGES):
                first_row = (job.run * TILES_PER_JOB + tile) * BLOCK_N
                tile_rows = tl.arange(0, BLOCK_N)[:, None]
                if RAGGED:  # spare rows repeat the last one
                    tile_rows = tl.minimum(tile_rows, rows - 1 - first_row)
                stack_row = matrix * (rows * (2 if GATED else 1)) + first_row  # counted through all matrices
                offsets = tile_rows * row_stride + tl.arange(0, BLOCK_K // packing)[None, :]
                gate_data = weights + stack_row * row_stride + offsets
                up_data = weights + (stack_row + rows) * row_stride + offsets
                position = matrix, first_row, tile_rows, rows, scale_stack_stride, scale_row_stride
                gate_scales, up_scales = None, None
                if FORMAT.quantized:
                    gate_scales, up_scales = _group_rows(scales, *position, BLOCK_N, ROW_GROUP)
                gate_zeros, up_zeros = None, None
                if FORMAT.group_zero_points:
                    gate_zeros, up_zeros = _group_rows(zero_points, *position, BLOCK_N, ROW_GROUP)
                gate_rows = _WeightRows(gate_data, gate_scales, gate_zeros)
                up_rows = _WeightRows(up_data, up_scales, up_zeros)

                # Of the gate, where there is one.
                total = tl.zeros((BLOCK_M, BLOCK_N) if tokens_left else (BLOCK_N, x_places.shape[0]), tl.float32)
                up = tl.zeros_like(total)
                for k_step in tl.range(begin, end, num_stages=STAGES):
                    tokens, token_scales = _load_tokens(
                        x_tile, x_columns, x_scales, source, x_present, k_step, k_steps, columns,
                        ACTIVATIONS, weights.dtype.element_ty, BLOCK_K, EVEN, GROUPS,
                    )  # fmt: skip
                    step = _KStep(tokens, token_scales, k_step, columns, scale_stride)
                    total = _accumulate(total, gate_rows, step, FORMAT, BLOCK_K, EVEN, PTX, tokens_left, GROUPS)
                    if GATED:
                        up = _accumulate(up, up_rows, step, FORMAT, BLOCK_K, EVEN, PTX, tokens_left, GROUPS)
                if GROUPS > 1:
                    total = tl.sum(tl.reshape(total, (BLOCK_N, GROUPS, BLOCK_M)), 1)
                    up = tl.sum(tl.reshape(up, (BLOCK_N, GROUPS, BLOCK_M)), 1)
                if tokens_left:
                    total = total.T
                    up = up.T

                if FORMAT.global_scale:
                    total *= tl.load(global_scales + stack_row + tile_rows)
                    if GATED:
                        up *= tl.load(global_scales + stack_row + rows + tile_rows)
                if GATED:
                    total = activate(total, SWIGLU_LIMIT) * clamp_up(up, SWIGLU_LIMIT)
                features = first_row + tl.arange(0, BLOCK_N)[None, :]
                tl.store(out_rows + features, total.to(out.dtype.element_ty).T, present[:, None] & (features < rows))


def fits_hopper(runtime: Runtime, weight: Weight, dtype: torch.dtype) -> bool:
    """Whether `hopper.gemm` takes this weight, with activations of `dtype`."""
    format = weight.format
    if format.bits == 8:
        known_scales = weight.row_group == weight.column_group == 128
    elif format.bits == 4:
        known_scales = format.group == 32 and not (format.group_zero_points or format.global_scale)
    else:
        known_scales = True
    aligned = weight.columns % 128 == 0 and weight.rows % 32 == 0
    narrow = dtype.itemsize == 2 and weight.data.element_size() <= 2
    return runtime.hopper and known_scales and aligned and narrow


def _suits_hopper(runtime: Runtime, x: Tensor, weight: Weight) -> bool:
    return fits_hopper(runtime, weight, x.dtype) and x.stride(0) % 16 == 0 and x.storage_offset() % 8 == 0


def weight_key(runtime: Runtime, x: Tensor, weight: Weight) -> KeyFields:
    """What the choice of tiles may depend on, apart from the batch."""
    return {
        "format": format_field(weight.format, weight.activations),
        "bytes": max(x.element_size(), weight.data.element_size()),
        "rows": weight.rows,
        "columns": weight.columns,
        "hopper": int(_suits_hopper(runtime, x, weight)),
    }


def block_k_for(weight: Weight, tiles: Tiles) -> int:
    if weight.format.bits == 8:
        return weight.activation_group
    if tiles.variant == "hopper":  # which has no ragged columns
        return math.gcd(tiles.block_k, weight.columns)
    return min(tiles.block_k, padded(weight.columns, 128))


def row_runs(rows: int, tiles: Tiles, gated: bool = False) -> int:
    """The jobs that one split-K part of one token tile makes."""
    if tiles.variant == "hopper":  # a job has two blocks of rows: gate and up, or two neighbours
        return cdiv(rows, tiles.block_n * (1 if gated else 2))
    return cdiv(rows, tiles.block_n * tiles.tiles_per_job)


def launch_gemm(
    runtime: Runtime,
    x: Activations,
    weight: Weight,
    out: Tensor,
    tiles: Tiles,
    gated: bool,
    pairs: Pairs | None = None,
    valid_inputs: Tensor | None = None,
    swiglu_limit: Limit = None,
) -> None:
    """Fill `out` [split-K parts, tokens or pairs, rows]. Only the first valid_inputs[0] rows of `x` are quantized."""
    assert weight.shuffled == (weight.format.bits == 4 and not weight.activations.quantized)
    if tiles.variant == "gemv":
        assert pairs is None and len(out) == 1
        if weight.format.quantized:
            return launch_gemv_fp8(runtime, x, weight, out[0, :, None], tiles, gated, swiglu_limit)
        return launch_gemv(runtime, x.values[:, None], weight.data, out[0, :, None], tiles, gated, swiglu_limit)
    if not (weight.format.bits == 8 and tiles.variant == "fused_quantize"):
        x = quantized(runtime, x, weight, valid_inputs)
    values, x_scales = x.quantized_for(weight) or (x.values, None)

    split_k, count, rows = out.shape
    block_k = block_k_for(weight, tiles)
    jobs = most_token_tiles(pairs, count, tiles.block_m) * split_k * row_runs(rows, tiles, gated)
    scale_stack_stride, scale_row_stride, scale_stride = (0, 0, 0) if weight.scale is None else weight.scale.stride()
    # What both kernels take after their weights.
    arguments = (
        weight.scale, out, *job_arguments(pairs),
        count, split_k, weight.stack, rows, weight.columns, values.stride(0), scale_stack_stride, scale_row_stride,
    )  # fmt: skip
    constants: dict[str, Any] = {
        "FORMAT": weight.format,
        "GATED": gated,
        "SWIGLU_LIMIT": swiglu_limit,
        "FROM_TOKENS": not pairs or pairs.from_tokens,
        "BLOCK_M": tiles.block_m,
        "BLOCK_N": tiles.block_n,
        "BLOCK_K": block_k,
        "STAGES": tiles.num_stages,
    }

    if tiles.variant == "hopper":
        from mlaserve.kernels.gpu.hopper.gemm import describe_weights, specialized_gemm

        assert _suits_hopper(runtime, x.values, weight)
        grid = (min(jobs, runtime.target.processors),)
        descriptor = describe_weights(weight, tiles, block_k)
        return runtime.launch(specialized_gemm, grid, tiles, values, x_scales, descriptor, *arguments, **constants)

    if weight.zero_points is not None:
        assert weight.zero_points.stride() == (scale_stack_stride, scale_row_stride, scale_stride)
    groups = 0
    if tiles.variant == "scale_sums":
        if weight.format.element != "uint" or values.element_size() != 2:
            raise ValueError('a tuning rule picks the variant "scale_sums", which is for INT4 in 16-bit models only')
        groups = cdiv(block_k, weight.format.group)
    in_words = weight.shuffled and scale_stride == 1
    if not weight.column_group:  # one scale serves every step
        scale_stride = 0
    grid = (min(jobs, tiles.max_programs * runtime.target.processors),)
    runtime.launch(
        _gemm, grid, tiles, values, x_scales, weight.data, *arguments,
        None if in_words else scale_stride, weight.zero_points, weight.global_scales,
        ACTIVATIONS=weight.activations, ROW_GROUP=weight.row_group, TILES_PER_JOB=tiles.tiles_per_job,
        EVEN=weight.columns % block_k == 0, RAGGED=rows % tiles.block_n != 0, GROUPS=groups,
        DIES=runtime.target.dies, PTX=runtime.ptx, **constants,
    )  # fmt: skip
