"""The GEMM on Hopper, warp-specialized: four producer warps fetch, and two consumer warpgroups multiply out of step.

Grid:   one persistent program a processor, which loops over the jobs of `gpu.jobs`.
Tile:   `block_m` tokens by two blocks of `block_n` weight rows (gate and up, or two neighbours), in steps of `block_k`.
Layout: a ring of `num_stages` such steps in shared memory. Weights come by TMA. Tokens come by cp.async, since an
        expert's are scattered. 4-bit scales are held with the rows contiguous, so that a tile's are a few long runs.
Bound:  the tensor cores with many tokens. With few, reading the weights, and under 4-bit formats unpacking them.
Why:    while one warpgroup scales, unpacks or stores, the other has the tensor cores, and the copies run on through
        the end of a job.

Under bf16 and FP8 the tokens are the left operand, 64 to a warpgroup, so that a thread needs only two token scales.
Under 4-bit formats the weights are, 64 rows of each block to a warpgroup, since they are unpacked in registers.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mlaserve.kernels.gpu.hopper.mainloops import multiply_dense, multiply_fp8, multiply_nibbles, skip_steps
from mlaserve.kernels.gpu.hopper.stages import CONSUMERS, PRODUCER_THREADS, new_barriers, next_stage
from mlaserve.kernels.gpu.hopper.tiles import copy_async, copy_described, describe_rows, row_layout, shared_layout
from mlaserve.kernels.gpu.jobs import GemmSchedule, count_jobs, count_token_tiles, first_k_step, input_rows, locate
from mlaserve.kernels.gpu.runtime import pdl_wait
from mlaserve.kernels.gpu.swiglu import activate, clamp_gate, clamp_up, is_situ
from mlaserve.kernels.tuning import Tiles
from mlaserve.kernels.types import Weight


class _GemmRing(NamedTuple):
    """Shared memory, by stage."""

    tokens: gl.shared_memory_descriptor  # [stages, BLOCK_M, BLOCK_K]
    weights: gl.shared_memory_descriptor  # [stages, 2 * BLOCK_N, stored columns]
    # FP8: [2 * stages, BLOCK_M], a row of the tokens' and a row that starts with the two blocks'.
    # 4-bit: [stages, groups, 2 * BLOCK_N].
    scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _k_range(job, schedule):
    """The job's steps along the columns. A job without places has none."""
    begin = first_k_step(job.k_part, schedule)
    return begin, gl.where(job.low < job.high, first_k_step(job.k_part + 1, schedule), begin)


@gluon.jit
def _produce(
    ring, schedule, x, x_scales, weights, scales, sources, choices, rows,
    x_stride, scale_stack_stride, scale_row_stride,
    FORMAT: gl.constexpr, GATED: gl.constexpr, FROM_TOKENS: gl.constexpr,
):  # fmt: skip
    STAGES: gl.constexpr = ring.tokens.shape[0]
    BLOCK_M: gl.constexpr = ring.tokens.shape[1]
    BLOCK_K: gl.constexpr = ring.tokens.shape[2]
    BLOCK_N: gl.constexpr = ring.weights.shape[1] // 2
    by_row: gl.constexpr = row_layout(4, ring.tokens.dtype.primitive_bitwidth)
    stage = 0
    phase = 1  # every stage starts out empty
    height = rows * (2 if GATED else 1)
    for number in range(gl.program_id(0), count_jobs(schedule), gl.num_programs(0)):
        job = locate(number, schedule, BLOCK_M)
        begin, end = _k_range(job, schedule)
        places = job.low + gl.arange(0, BLOCK_M, gl.SliceLayout(1, by_row))
        token_rows = x + input_rows(places, places < job.high, sources, schedule.ids, choices, FROM_TOKENS) * x_stride
        tokens = token_rows[:, None] + gl.arange(0, BLOCK_K, gl.SliceLayout(0, by_row))[None, :]
        first_row = job.run * (BLOCK_N if GATED else 2 * BLOCK_N)
        block_gap = rows if GATED else BLOCK_N
        matrix_row = job.matrix * height  # counted through all matrices

        if FORMAT.bits == 8:  # a thread takes one token's scale, and the first two take one block's each
            lane = gl.arange(0, BLOCK_M, gl.BlockedLayout([1], [32], [4], [0]))
            source = input_rows(job.low + lane, job.low + lane < job.high, sources, schedule.ids, choices, FROM_TOKENS)
            token_scales = x_scales + source * schedule.k_steps
            weight_scales = scales + job.matrix * scale_stack_stride
            weight_scales += gl.minimum(first_row + lane % 2 * block_gap, height - 1) // FORMAT.group * scale_row_stride
        elif FORMAT.bits == 4:
            step_groups: gl.constexpr = BLOCK_K // FORMAT.group
            by_group: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
            lane = gl.arange(0, 2 * BLOCK_N, gl.SliceLayout(0, by_group))
            row = first_row + lane % BLOCK_N + lane // BLOCK_N * block_gap
            first_group = job.matrix * schedule.k_steps * step_groups
            groups = first_group + gl.arange(0, step_groups, gl.SliceLayout(1, by_group))
            weight_scales = scales + groups.to(gl.int64)[:, None] * height + row[None, :]

        for step in range(begin, end):
            mbarrier.wait(ring.empty.index(stage), phase)
            arrived = ring.full.index(stage)
            blocks = ring.weights.index(stage)
            mbarrier.expect(arrived, 2 * weights.block_type.nbytes)
            column = step * ring.weights.shape[2]
            block_row = matrix_row + first_row
            copy_described(weights, [block_row, column], arrived, blocks.slice(0, BLOCK_N))
            copy_described(weights, [block_row + block_gap, column], arrived, blocks.slice(BLOCK_N, BLOCK_N))
            copy_async(ring.tokens.index(stage), tokens + step * BLOCK_K, (places < job.high)[:, None])
            if FORMAT.bits == 8:
                copy_async(ring.scales.index(2 * stage), token_scales + step, job.low + lane < job.high)
                copy_async(ring.scales.index(2 * stage + 1), weight_scales + step, lane < 2)
            elif FORMAT.bits == 4:
                step_scales = weight_scales + step * step_groups * height
                copy_async(ring.scales.index(stage), step_scales, row[None, :] < height)
            async_copy.mbarrier_arrive(arrived, increment_count=False)
            stage, phase = next_stage(stage, phase, STAGES)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _silu(x):
    """Without the range checks of exp and of division, which would be most of a tile's last instructions."""
    sigmoid: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    minus_log2_e: gl.constexpr = -1.4426950408889634
    return x * gl.inline_asm_elementwise(sigmoid, "=f,f", [x * minus_log2_e], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _store(out, values, tokens, first_row, rows):
    """`values` are [tokens, weight rows], and `out` is at the first token's. Float32 fills whole sectors as it lies."""
    values = values.to(out.dtype.element_ty)
    if values.dtype != gl.float32:
        values = gl.convert_layout(values, row_layout(4))
    token = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    feature = first_row + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(out + (token * rows + feature), values, (token < tokens) & (feature < rows))


@gluon.jit
def _consume(
    ring, schedule, out, rows,
    FORMAT: gl.constexpr, GATED: gl.constexpr, SWIGLU_LIMIT: gl.constexpr, WARPGROUP: gl.constexpr,
):  # fmt: skip
    BLOCK_M: gl.constexpr = ring.tokens.shape[1]
    BLOCK_N: gl.constexpr = ring.weights.shape[1] // 2
    # A warpgroup has 64 rows of the left operand.
    token_offset: gl.constexpr = 0 if FORMAT.bits == 4 else 64 * WARPGROUP
    row_offset: gl.constexpr = 64 * WARPGROUP if FORMAT.bits == 4 else 0
    stage = 0
    phase = 0
    for number in range(gl.program_id(0), count_jobs(schedule), gl.num_programs(0)):
        job = locate(number, schedule, BLOCK_M)
        begin, end = _k_range(job, schedule)
        low = job.low + token_offset
        first_row = job.run * (BLOCK_N if GATED else 2 * BLOCK_N) + row_offset
        if low < job.high:
            if not FORMAT.quantized:
                first, second, stage, phase = multiply_dense(ring, stage, phase, begin, end, WARPGROUP)
            elif FORMAT.bits == 8:
                first, second, stage, phase = multiply_fp8(ring, stage, phase, begin, end, WARPGROUP)
            else:
                first, second, stage, phase = multiply_nibbles(ring, stage, phase, begin, end, WARPGROUP, FORMAT)
            target = out + (low + job.k_part * schedule.places).to(gl.int64) * rows
            if GATED:
                if is_situ(SWIGLU_LIMIT):
                    gate = activate(first, SWIGLU_LIMIT)
                else:
                    gate = _silu(clamp_gate(first, SWIGLU_LIMIT))
                hidden = gate * clamp_up(second, SWIGLU_LIMIT)
                _store(target, hidden, job.high - low, first_row, rows)
            else:
                _store(target, first, job.high - low, first_row, rows)
                _store(target, second, job.high - low, first_row + BLOCK_N, rows)
        else:
            stage, phase = skip_steps(ring, stage, phase, begin, end)


@gluon.jit(
    do_not_specialize=["stack", "count", "split_k", "first", "choices"], do_not_specialize_on_alignment=["valid"]
)
def specialized_gemm(
    x, x_scales, weights, scales, out,
    table, sources, ids, valid, first, choices,
    count, split_k, stack, rows, columns, x_stride, scale_stack_stride, scale_row_stride,
    FORMAT: gl.constexpr, GATED: gl.constexpr, SWIGLU_LIMIT: gl.constexpr, FROM_TOKENS: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As the portable kernel, but `weights` comes from `describe_weights`."""
    dtype: gl.constexpr = x.dtype.element_ty
    token_layout: gl.constexpr = shared_layout(BLOCK_K, dtype.primitive_bitwidth)
    stored_columns: gl.constexpr = weights.block_type.shape[1]
    token_stages = gl.allocate_shared_memory(dtype, (STAGES, BLOCK_M, BLOCK_K), token_layout)
    weight_stages = gl.allocate_shared_memory(weights.dtype, (STAGES, 2 * BLOCK_N, stored_columns), weights.layout)
    if FORMAT.bits == 4:
        scale_stages = gl.allocate_shared_memory(
            scales.dtype.element_ty,
            (STAGES, BLOCK_K // FORMAT.group, 2 * BLOCK_N),
            gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
        )
    else:
        scale_stages = gl.allocate_shared_memory(
            gl.float32, (2 * STAGES, BLOCK_M), gl.SwizzledSharedLayout(1, 1, 1, [0])
        )
    full = new_barriers(STAGES, PRODUCER_THREADS + 1)  # one more arrival announces the weights' bytes
    empty = new_barriers(STAGES, CONSUMERS)
    fence_async_shared()
    ring = _GemmRing(token_stages, weight_stages, scale_stages, full, empty)

    pdl_wait(PDL)
    job_rows = BLOCK_N if GATED else 2 * BLOCK_N
    token_tiles = count_token_tiles(table, ids, valid, count, choices, BLOCK_M)
    runs = (rows + job_rows - 1) // job_rows
    schedule = GemmSchedule(token_tiles, split_k, runs, table, ids, first, stack, count, columns // BLOCK_K)
    gl.warp_specialize(
        [
            (_consume, (ring, schedule, out, rows, FORMAT, GATED, SWIGLU_LIMIT, 0)),
            (_consume, (ring, schedule, out, rows, FORMAT, GATED, SWIGLU_LIMIT, 1)),
            (_produce, (
                ring, schedule, x, x_scales, weights, scales, sources, choices, rows,
                x_stride, scale_stack_stride, scale_row_stride, FORMAT, GATED, FROM_TOKENS,
            )),
        ],
        [4, 4],  # the warps of the second consumer and of the producer
        [224, 56],  # and their registers
    )  # fmt: skip


def describe_weights(weight: Weight, tiles: Tiles, block_k: int) -> TensorDescriptor:
    """For TMA. The assertions are what the kernel needs of the tiles and of the scales' layout."""
    _, scale_row_stride, scale_stride = (0, 0, 0) if weight.scale is None else weight.scale.stride()
    assert tiles.num_warps == 4
    if weight.shuffled:
        assert tiles.block_n == 128 and scale_row_stride == 1
        return describe_rows(weight.data.view(torch.int32), tiles.block_n, block_k // 8)
    assert tiles.block_m == 128 and scale_stride <= 1
    return describe_rows(weight.data, tiles.block_n, block_k)
