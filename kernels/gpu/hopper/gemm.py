"""Every GEMM as one persistent program a processor: four warps fetch, and two warpgroups multiply out of step.

A stage holds `block_m` tokens and two blocks of `block_n` weight rows, gate and up or two neighbours,
by `block_k` columns.
Under bf16 and FP8 the tokens are the left operand, 64 to a warpgroup, so that a thread needs only two token scales.
Under 4-bit formats the weights are, 64 rows of each block to a warpgroup, since they are unpacked in registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from mlaserve.kernels.gpu.hopper.stages import FETCHING_THREADS, new_barriers, next_stage, release
from mlaserve.kernels.gpu.hopper.tiles import copy_async, copy_described, mma_layout, row_layout, shared_layout
from mlaserve.kernels.gpu.jobs import count_token_tiles, input_rows, locate
from mlaserve.kernels.gpu.nibbles import placed, scale_values, unscaled
from mlaserve.kernels.gpu.runtime import pdl_wait

_HEADROOM = gl.constexpr(2.0**40)  # MXFP4 scales up to this work; larger ones give infinity


@gluon.jit
def _locate(job, work, BLOCK_M: gl.constexpr):
    token_tiles, split_k, runs, table, ids, first, stack, count, steps = work
    matrix, low, high, split, run = locate(job, token_tiles, split_k, runs, table, ids, first, stack, count, BLOCK_M)
    begin = steps * split // split_k
    return matrix, low, high, split, run, begin, gl.where(low < high, steps * (split + 1) // split_k, begin)


@gluon.jit
def _fetch(
    buffers, work, x, x_scales, weights, scales, sources, choices, rows, x_stride, scale_stack, scale_row,
    KIND: gl.constexpr, GATED: gl.constexpr, FROM_TOKENS: gl.constexpr,
):  # fmt: skip
    inputs, blocks, factors, full, empty = buffers
    BLOCK_M: gl.constexpr = inputs.shape[1]
    BLOCK_K: gl.constexpr = inputs.shape[2]
    BLOCK_N: gl.constexpr = blocks.shape[1] // 2
    by_row: gl.constexpr = row_layout(4, inputs.dtype.primitive_bitwidth)
    stage = 0
    phase = 1
    steps = work[8]
    height = rows * (2 if GATED else 1)
    for job in range(gl.program_id(0), work[0] * work[1] * work[2], gl.num_programs(0)):
        matrix, low, high, _, run, begin, end = _locate(job, work, BLOCK_M)
        places = low + gl.arange(0, BLOCK_M, gl.SliceLayout(1, by_row))
        tokens = x + input_rows(places, places < high, sources, work[4], choices, FROM_TOKENS) * x_stride
        tokens = tokens[:, None] + gl.arange(0, BLOCK_K, gl.SliceLayout(0, by_row))[None, :]
        corner = run * (BLOCK_N if GATED else 2 * BLOCK_N)
        gap = rows if GATED else BLOCK_N
        top = matrix * height
        if KIND == "fp8":  # a thread takes one token's scale, and one of the two blocks'
            each = gl.arange(0, BLOCK_M, gl.BlockedLayout([1], [32], [4], [0]))
            own = x_scales + input_rows(low + each, low + each < high, sources, work[4], choices, FROM_TOKENS) * steps
            shared = scales + matrix * scale_stack + gl.minimum(corner + each % 2 * gap, height - 1) // 128 * scale_row
        elif KIND != "dense":
            by_group: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
            each = gl.arange(0, 2 * BLOCK_N, gl.SliceLayout(0, by_group))
            row = corner + each % BLOCK_N + each // BLOCK_N * gap
            groups = matrix * steps * (BLOCK_K // 32) + gl.arange(0, BLOCK_K // 32, gl.SliceLayout(1, by_group))
            shared = scales + groups.to(gl.int64)[:, None] * height + row[None, :]
        for step in range(begin, end):
            mbarrier.wait(empty.index(stage), phase)
            arrived = full.index(stage)
            block = blocks.index(stage)
            mbarrier.expect(arrived, 2 * weights.block_type.nbytes)
            column = step * blocks.shape[2]
            copy_described(weights, [top + corner, column], arrived, block.slice(0, BLOCK_N))
            copy_described(weights, [top + corner + gap, column], arrived, block.slice(BLOCK_N, BLOCK_N))
            copy_async(inputs.index(stage), tokens + step * BLOCK_K, (places < high)[:, None])
            if KIND == "fp8":
                copy_async(factors.index(2 * stage), own + step, low + each < high)
                copy_async(factors.index(2 * stage + 1), shared + step, each < 2)
            elif KIND != "dense":
                source = shared + step * (BLOCK_K // 32) * height
                copy_async(factors.index(stage), source, row[None, :] < height)
            async_copy.mbarrier_arrive(arrived, increment_count=False)
            stage, phase = next_stage(stage, phase, inputs.shape[0])
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _multiply_plain(buffers, stage, phase, begin, end, SIDE: gl.constexpr):
    inputs, blocks, _, full, empty = buffers
    BLOCK_N: gl.constexpr = blocks.shape[1] // 2
    STAGES: gl.constexpr = inputs.shape[0]
    pending = warpgroup_mma_init(gl.zeros((64, 2 * BLOCK_N), gl.float32, mma_layout(4, 1, 2 * BLOCK_N)))
    for step in range(begin, end):
        mbarrier.wait(full.index(stage), phase)
        tokens = inputs.index(stage).slice(64 * SIDE, 64)
        pending = warpgroup_mma(tokens, blocks.index(stage).permute((1, 0)), pending, is_async=True)
        warpgroup_mma_wait(1, (pending,))
        release(empty, gl.where(stage == 0, STAGES, stage) - 1, step > begin)
        stage, phase = next_stage(stage, phase, STAGES)
    total = warpgroup_mma_wait(0, (pending,))
    release(empty, gl.where(stage == 0, STAGES, stage) - 1)
    one, other = gl.split(total.reshape((64, 2, BLOCK_N)).permute(0, 2, 1))
    return one, other, stage, phase


@gluon.jit
def _multiply_fp8(buffers, stage, phase, begin, end, SIDE: gl.constexpr):
    inputs, blocks, factors, full, empty = buffers
    BLOCK_N: gl.constexpr = blocks.shape[1] // 2
    layout: gl.constexpr = mma_layout(4, 1, BLOCK_N, 32)
    by_token: gl.constexpr = gl.SliceLayout(1, layout)
    zeros = gl.zeros((64, BLOCK_N), gl.float32, layout)
    one = zeros
    other = zeros
    for _ in range(begin, end):
        mbarrier.wait(full.index(stage), phase)
        tokens = inputs.index(stage).slice(64 * SIDE, 64)
        block = blocks.index(stage)
        pending = warpgroup_mma(tokens, block.slice(0, BLOCK_N).permute((1, 0)), zeros, use_acc=False, is_async=True)
        own = factors.index(2 * stage).slice(64 * SIDE, 64).load(by_token)
        shared = factors.index(2 * stage + 1)
        first = own * shared.slice(0, 1).load(by_token)
        second = own * shared.slice(1, 1).load(by_token)
        one += warpgroup_mma_wait(0, (pending,)) * first[:, None]
        pending = warpgroup_mma(
            tokens, block.slice(BLOCK_N, BLOCK_N).permute((1, 0)), zeros, use_acc=False, is_async=True
        )
        part = warpgroup_mma_wait(0, (pending,))
        release(empty, stage)
        other += part * second[:, None]
        stage, phase = next_stage(stage, phase, inputs.shape[0])
    return one, other, stage, phase


@gluon.jit
def _unpacked(block, factors, START: gl.constexpr, KIND: gl.constexpr, dtype: gl.constexpr, layout: gl.constexpr):
    """MXFP4's bits in bfloat16 are 2^126 too small. The scales make up for most of that, and the sums for the rest."""
    words = block.slice(START, 64).load(gl.DotOperandLayout(0, layout, 1))
    shrunk: gl.constexpr = KIND == "mxfp4" and dtype == gl.bfloat16
    values = placed(words, KIND, dtype, True) if shrunk else unscaled(words, KIND, dtype, True)
    scale = factors.slice(START, 64, 1).permute((1, 0)).load(gl.SliceLayout(2, values.type.layout))
    scale = scale_values(scale, KIND, dtype)
    if shrunk:
        both = values, (scale * (2.0**126 / _HEADROOM))[:, :, None]
        values = gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", both, values.dtype, True, 2)
    else:
        values *= scale[:, :, None]
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    return gl.convert_layout(values.reshape((64, block.shape[1] * 8)), operand, assert_trivial=True)


@gluon.jit
def _multiply_nibbles(buffers, stage, phase, begin, end, SIDE: gl.constexpr, KIND: gl.constexpr):
    inputs, blocks, factors, full, empty = buffers
    BLOCK_M: gl.constexpr = inputs.shape[1]
    layout: gl.constexpr = mma_layout(4, 1, BLOCK_M)
    one = gl.zeros((64, BLOCK_M), gl.float32, layout)
    other = one
    for _ in range(begin, end):
        mbarrier.wait(full.index(stage), phase)
        tokens = inputs.index(stage).permute((1, 0))
        block = blocks.index(stage)
        scales = factors.index(stage)
        first = _unpacked(block, scales, 64 * SIDE, KIND, inputs.dtype, layout)
        pending = warpgroup_mma(first, tokens, one, is_async=True)
        second = _unpacked(block, scales, 128 + 64 * SIDE, KIND, inputs.dtype, layout)
        following = warpgroup_mma(second, tokens, other, is_async=True)
        one, other = warpgroup_mma_wait(0, (pending, following))
        release(empty, stage)
        stage, phase = next_stage(stage, phase, inputs.shape[0])
    if KIND == "mxfp4" and inputs.dtype == gl.bfloat16:
        one = one * _HEADROOM
        other = other * _HEADROOM
    return one.permute(1, 0), other.permute(1, 0), stage, phase


@gluon.jit
def _silu(x):
    """Without the range checks of exp and of division, which would be most of a tile's last instructions."""
    text: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return x * gl.inline_asm_elementwise(text, "=f,f", [x * -1.4426950408889634], gl.float32, True, 1)


@gluon.jit
def _store(out, values, tokens, corner, rows):
    """`out` is at the first token's row. Float32 fills whole sectors as it lies."""
    values = values.to(out.dtype.element_ty)
    if values.dtype != gl.float32:
        values = gl.convert_layout(values, row_layout(4))
    token = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    feature = corner + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(out + (token * rows + feature), values, (token < tokens) & (feature < rows))


@gluon.jit
def _multiply(buffers, work, out, rows, KIND: gl.constexpr, GATED: gl.constexpr, SIDE: gl.constexpr):
    inputs, blocks, _, full, empty = buffers
    BLOCK_N: gl.constexpr = blocks.shape[1] // 2
    tokens_left: gl.constexpr = KIND == "dense" or KIND == "fp8"
    stage = 0
    phase = 0
    for job in range(gl.program_id(0), work[0] * work[1] * work[2], gl.num_programs(0)):
        _matrix, low, high, split, run, begin, end = _locate(job, work, inputs.shape[1])
        low = low + 64 * SIDE * tokens_left
        corner = run * (BLOCK_N if GATED else 2 * BLOCK_N) + 64 * SIDE * (not tokens_left)
        if low < high:
            if KIND == "dense":
                one, other, stage, phase = _multiply_plain(buffers, stage, phase, begin, end, SIDE)
            elif KIND == "fp8":
                one, other, stage, phase = _multiply_fp8(buffers, stage, phase, begin, end, SIDE)
            else:
                one, other, stage, phase = _multiply_nibbles(buffers, stage, phase, begin, end, SIDE, KIND)
            target = out + (low + split * work[7]).to(gl.int64) * rows
            if GATED:
                _store(target, _silu(one) * other, high - low, corner, rows)
            else:
                _store(target, one, high - low, corner, rows)
                _store(target, other, high - low, corner + BLOCK_N, rows)
        else:
            for _step in range(begin, end):
                mbarrier.wait(full.index(stage), phase)
                release(empty, stage)
                stage, phase = next_stage(stage, phase, inputs.shape[0])


@gluon.jit(
    do_not_specialize=["stack", "count", "split_k", "first", "choices"], do_not_specialize_on_alignment=["valid"]
)
def multiply(
    x, x_scales, weights, scales, out, table, sources, ids, valid, first, choices, count, split_k,
    stack, rows, columns, x_stride, scale_stack, scale_row,
    KIND: gl.constexpr, GATED: gl.constexpr, FROM_TOKENS: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """As the portable kernel, but `weights` is a descriptor of all matrices' rows."""
    dtype: gl.constexpr = x.dtype.element_ty
    inputs = gl.allocate_shared_memory(
        dtype, (STAGES, BLOCK_M, BLOCK_K), shared_layout(BLOCK_K, dtype.primitive_bitwidth)
    )
    blocks = gl.allocate_shared_memory(
        weights.dtype, (STAGES, 2 * BLOCK_N, weights.block_type.shape[1]), weights.layout
    )
    if KIND == "dense" or KIND == "fp8":
        factors = gl.allocate_shared_memory(gl.float32, (2 * STAGES, BLOCK_M), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    else:
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        factors = gl.allocate_shared_memory(scales.dtype.element_ty, (STAGES, BLOCK_K // 32, 2 * BLOCK_N), plain)
    full, empty = new_barriers(STAGES, FETCHING_THREADS + 1), new_barriers(STAGES, 2)  # + 1: the weights' bytes
    fence_async_shared()
    pdl_wait(PDL)
    buffers = (inputs, blocks, factors, full, empty)
    width = BLOCK_N if GATED else 2 * BLOCK_N
    token_tiles = count_token_tiles(table, ids, valid, count, choices, BLOCK_M)
    work = token_tiles, split_k, (rows + width - 1) // width, table, ids, first, stack, count, columns // BLOCK_K
    gl.warp_specialize(
        [
            (_multiply, (buffers, work, out, rows, KIND, GATED, 0)),
            (_multiply, (buffers, work, out, rows, KIND, GATED, 1)),
            (_fetch, (
                buffers, work, x, x_scales, weights, scales, sources, choices, rows, x_stride, scale_stack, scale_row,
                KIND, GATED, FROM_TOKENS,
            )),
        ],
        [4, 4], [224, 56],
    )  # fmt: skip
