"""The portable GEMM: any weight format, for one matrix or for a layer's experts.

Grid:   a program for each job (see `jobs`), up to `max_programs` a processor; further jobs are looped over.
Tile:   `block_m` tokens by `block_n` weight rows (of gate and of up each), in steps of `block_k` columns.
        Under FP8, a step is one scale group. `gemm_steps` has the steps.
Layout: weights [stack, rows, columns] and tokens [count, columns], both with the columns contiguous.
Bound:  reading the weights, up to about a hundred tokens a matrix; then the matrix instructions.
Why:    weights are the left operand. Hopper's matrix instruction wants 64 rows there but only 8 columns on the right,
        which suits few tokens. And it takes only its left operand from registers, where unpacked weights are.
        FP8 takes the tokens as the left operand on AMD, and from 64 tokens up, so that a lane loads few tokens' scales.

A job's `tiles_per_job` tiles of rows share one pipelined loop, which matters where the columns are few.
The variant "hold_tokens" also loads their tokens only once, and pipelines whole tiles in place of steps.
The variant "fused_quantize" quantizes FP8 activations inside the loop, which saves a launch when the loop is short.
The variant "scale_sums" scales INT4's sums, not its weights. It gives a token a column for each group of a step, which
costs nothing where few tokens would leave most of a matrix instruction empty. There `block_m` may be less than 16.
The variants "hopper" and "gemv" are the modules `hopper.gemm`, and `gemv`, `gemv_fp8` or `expert_gemv`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.gpu.expert_gemv import launch_expert_gemv
from mlaserve.kernels.gpu.gemm_steps import GemmLoop, WeightStack, accumulate, finish, load_tokens, locate_block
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
from mlaserve.kernels.gpu.quantize import quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait, program_number
from mlaserve.kernels.gpu.swiglu import activate, clamp_up
from mlaserve.kernels.tuning import KeyFields, Tiles, format_field, padded
from mlaserve.kernels.types import Activations, Weight

MOST_HELD_STEPS = 4
_WIDEST_FP8_BLOCK = 128  # rows. A step's product takes as many registers as its sums, so a wider tile goes in halves


@triton.jit
def _store(out_rows, present, values, first_row, rows):
    features = first_row + tl.arange(0, values.shape[0])[None, :]
    tl.store(out_rows + features, values.to(out_rows.dtype.element_ty).T, present[:, None] & (features < rows))


@triton.jit(
    do_not_specialize=["stack", "count", "split_k", "first", "choices"], do_not_specialize_on_alignment=["valid"]
)
def _gemm(
    x, x_scales, weights, scales, out,
    table, sources, ids, valid, first, choices,
    count, split_k, stack, rows, columns, x_stride, scale_stack_stride, scale_row_stride,
    scale_stride, zero_points, global_scales,
    FORMAT: tl.constexpr, LOOP: tl.constexpr, GATED: tl.constexpr, SWIGLU_LIMIT: tl.constexpr,
    FROM_TOKENS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILES_PER_JOB: tl.constexpr,
    HELD_STEPS: tl.constexpr, STAGES: tl.constexpr, DIES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Fills `out` [split_k, count, rows]. `count` is the number of tokens, or of pairs.

    GATED: a matrix has `rows` of gate, then as many of up. HELD_STEPS: all of them under "hold_tokens", otherwise 0.
    """
    halves: tl.constexpr = LOOP.block_n < BLOCK_N
    two_blocks: tl.constexpr = GATED or halves
    row_tiles = tl.cdiv(rows, BLOCK_N)
    row_stride = columns // LOOP.packing
    if FORMAT.bits == 4:  # its rows hold multiples of 32 columns
        row_stride = tl.multiple_of(row_stride, 32 // LOOP.packing)
    if LOOP.packing == 8:
        weights = weights.to(tl.pointer_type(tl.int32))
    matrices = WeightStack(
        weights, scales, zero_points, global_scales, rows * (2 if GATED else 1), columns,
        row_stride, scale_stack_stride, scale_row_stride, scale_stride,
    )  # fmt: skip

    pdl_wait(PDL)
    token_tiles = count_token_tiles(table, ids, valid, count, choices, BLOCK_M)
    runs = tl.cdiv(row_tiles, TILES_PER_JOB)
    schedule = GemmSchedule(token_tiles, split_k, runs, table, ids, first, stack, count, tl.cdiv(columns, LOOP.block_k))
    for number in range(program_number(DIES), count_jobs(schedule), tl.num_programs(0)):
        job = locate(number, schedule, BLOCK_M)
        begin = first_k_step(job.k_part, schedule)
        end = first_k_step(job.k_part + 1, schedule)
        if job.low < job.high:
            places = job.low + tl.arange(0, BLOCK_M)
            matrix = tl.cast(job.matrix, tl.int64)
            x_places = job.low + tl.arange(0, LOOP.groups * BLOCK_M) % BLOCK_M if LOOP.groups > 1 else places
            x_present = x_places < job.high
            source = input_rows(x_places, x_present, sources, ids, choices, FROM_TOKENS)
            x_columns = tl.arange(0, LOOP.block_k // (2 if LOOP.activations.bits == 4 else 1))
            x_tile = x + source[:, None] * x_stride + x_columns[None, :]
            out_rows = out + (places + job.k_part * count).to(tl.int64)[:, None] * rows
            tl.assume(end > begin)
            held = ()
            for step in tl.static_range(HELD_STEPS):
                loaded = load_tokens(x_tile, x_scales, source, x_present, step, matrices, LOOP)
                held += (loaded,)  # type: ignore[assignment]

            own_tiles = 1 if TILES_PER_JOB == 1 else tl.minimum(TILES_PER_JOB, row_tiles - job.run * TILES_PER_JOB)
            for tile in tl.range(own_tiles, flatten=TILES_PER_JOB > 1 and not HELD_STEPS, num_stages=STAGES):
                first_row = (job.run * TILES_PER_JOB + tile) * BLOCK_N
                block = locate_block(matrices, matrix, 0, first_row, rows, LOOP)
                if halves:  # one that lies past the end repeats the last block
                    second_row = tl.minimum(first_row + LOOP.block_n, (rows - 1) // LOOP.block_n * LOOP.block_n)
                    second_block = locate_block(matrices, matrix, 0, second_row, rows, LOOP)
                else:  # up, if there is one
                    second_block = locate_block(matrices, matrix, rows, first_row, rows, LOOP)

                shape: tl.constexpr = (BLOCK_M, LOOP.block_n) if LOOP.tokens_left else (LOOP.block_n, x_tile.shape[0])
                total = tl.zeros(shape, tl.float32)
                second = total
                if HELD_STEPS:
                    for step in tl.static_range(HELD_STEPS):
                        total = accumulate(total, block, held[step], step, matrices, LOOP)
                        if two_blocks:
                            second = accumulate(second, second_block, held[step], step, matrices, LOOP)
                else:
                    for step in tl.range(begin, end, num_stages=STAGES):
                        tokens = load_tokens(x_tile, x_scales, source, x_present, step, matrices, LOOP)
                        total = accumulate(total, block, tokens, step, matrices, LOOP)
                        if two_blocks:
                            second = accumulate(second, second_block, tokens, step, matrices, LOOP)

                total = finish(total, block, LOOP)
                if GATED:
                    total = activate(total, SWIGLU_LIMIT) * clamp_up(finish(second, second_block, LOOP), SWIGLU_LIMIT)
                _store(out_rows, places < job.high, total, first_row, rows)
                if halves:
                    second = finish(second, second_block, LOOP)
                    _store(out_rows, places < job.high, second, first_row + LOOP.block_n, rows)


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
    key: KeyFields = {
        "format": format_field(weight.format, weight.activations),
        "bytes": max(x.element_size(), weight.data.element_size()),
        "rows": weight.rows,
        "columns": weight.columns,
        "hopper": int(_suits_hopper(runtime, x, weight)),
    }
    if weight.format.bits == 8:  # the scales' size and type take registers that some tiles do not have
        key["row_group"] = weight.row_group if weight.row_group == weight.column_group else 1
        key["power_of_two"] = int(weight.activations.scale == "power_of_two")
    return key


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


def _plan_loop(runtime: Runtime, weight: Weight, tiles: Tiles, rows: int, gated: bool) -> GemmLoop:
    fp8 = weight.format.bits == 8
    block_k = block_k_for(weight, tiles)
    in_halves = fp8 and not gated and tiles.block_n > _WIDEST_FP8_BLOCK
    block_n = tiles.block_n // 2 if in_halves else tiles.block_n
    return GemmLoop(
        weight.format,
        weight.activations,
        weight.row_group,
        block_n,
        block_k,
        even=weight.columns % block_k == 0,
        ragged=rows % block_n != 0,
        tokens_left=fp8 and (tiles.block_m >= 64 or runtime.target.amd),
        groups=cdiv(block_k, weight.format.group) if tiles.variant == "scale_sums" else 0,
        ptx=runtime.ptx,
        narrow=runtime.ptx or (weight.format.element == "uint" and not runtime.target.amd),
    )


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
        assert len(out) == 1
        if pairs:
            return launch_expert_gemv(runtime, x, weight, out[0], tiles, pairs, swiglu_limit)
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
        "STAGES": tiles.num_stages,
    }

    if tiles.variant == "hopper":
        from mlaserve.kernels.gpu.hopper.gemm import describe_weights, specialized_gemm

        assert _suits_hopper(runtime, x.values, weight)
        grid = (min(jobs, runtime.target.processors),)
        descriptor = describe_weights(weight, tiles, block_k)
        constants["BLOCK_K"] = block_k
        return runtime.launch(specialized_gemm, grid, tiles, values, x_scales, descriptor, *arguments, **constants)

    if weight.zero_points is not None:
        assert weight.zero_points.stride() == (scale_stack_stride, scale_row_stride, scale_stride)
    if tiles.variant == "scale_sums" and (weight.format.element != "uint" or values.element_size() != 2):
        runtime.refuse(tiles, 'the variant "scale_sums" is for INT4 in 16-bit models only')
    held_steps = cdiv(weight.columns, block_k) if tiles.variant == "hold_tokens" else 0
    if held_steps and (held_steps > MOST_HELD_STEPS or split_k > 1):
        runtime.refuse(tiles, f'the variant "hold_tokens" is for up to {MOST_HELD_STEPS} steps, without split-K')
    in_words = weight.shuffled and scale_stride == 1
    if not weight.column_group:  # one scale serves every step
        scale_stride = 0
    grid = (min(jobs, tiles.max_programs * runtime.target.processors),)
    runtime.launch(
        _gemm, grid, tiles, values, x_scales, weight.data, *arguments,
        None if in_words else scale_stride, weight.zero_points, weight.global_scales,
        LOOP=_plan_loop(runtime, weight, tiles, rows, gated), TILES_PER_JOB=tiles.tiles_per_job, HELD_STEPS=held_steps,
        DIES=runtime.target.dies, **constants,
    )  # fmt: skip
