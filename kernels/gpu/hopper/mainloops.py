"""A consumer warpgroup's loop along the columns in `hopper.gemm`, for each kind of format.

Each takes the steps from `begin` up to `end` out of the ring. It returns the sums of both weight blocks as
[tokens, weight rows], and the stage and phase that follow.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from mlaserve.kernels.gpu.hopper.stages import next_stage, previous_stage, release
from mlaserve.kernels.gpu.hopper.tiles import mma_layout
from mlaserve.kernels.gpu.nibbles import as_half_bits, scale_values, unscaled

_HEADROOM = gl.constexpr(2.0**40)  # MXFP4 scales up to this work; larger ones give infinity


@gluon.jit
def multiply_dense(ring, stage, phase, begin, end, WARPGROUP: gl.constexpr):
    """One instruction stays in flight, so a stage is released one step late."""
    STAGES: gl.constexpr = ring.tokens.shape[0]
    BLOCK_N: gl.constexpr = ring.weights.shape[1] // 2
    pending = warpgroup_mma_init(gl.zeros((64, 2 * BLOCK_N), gl.float32, mma_layout(4, 1, 2 * BLOCK_N)))
    for step in range(begin, end):
        mbarrier.wait(ring.full.index(stage), phase)
        tokens = ring.tokens.index(stage).slice(64 * WARPGROUP, 64)
        pending = warpgroup_mma(tokens, ring.weights.index(stage).permute((1, 0)), pending, is_async=True)
        warpgroup_mma_wait(1, (pending,))
        release(ring.empty, previous_stage(stage, STAGES), step > begin)
        stage, phase = next_stage(stage, phase, STAGES)
    total = warpgroup_mma_wait(0, (pending,))
    release(ring.empty, previous_stage(stage, STAGES))
    first, second = gl.split(total.reshape((64, 2, BLOCK_N)).permute(0, 2, 1))
    return first, second, stage, phase


@gluon.jit
def multiply_fp8(ring, stage, phase, begin, end, WARPGROUP: gl.constexpr):
    """Each step has scales of its own, so its result starts from zero and is added outside the tensor cores."""
    STAGES: gl.constexpr = ring.tokens.shape[0]
    BLOCK_N: gl.constexpr = ring.weights.shape[1] // 2
    layout: gl.constexpr = mma_layout(4, 1, BLOCK_N, 32)
    by_token: gl.constexpr = gl.SliceLayout(1, layout)
    zeros = gl.zeros((64, BLOCK_N), gl.float32, layout)
    first = zeros
    second = zeros
    for _ in range(begin, end):
        mbarrier.wait(ring.full.index(stage), phase)
        tokens = ring.tokens.index(stage).slice(64 * WARPGROUP, 64)
        blocks = ring.weights.index(stage)
        first_block = blocks.slice(0, BLOCK_N).permute((1, 0))
        pending = warpgroup_mma(tokens, first_block, zeros, use_acc=False, is_async=True)
        token_scales = ring.scales.index(2 * stage).slice(64 * WARPGROUP, 64).load(by_token)
        block_scales = ring.scales.index(2 * stage + 1)
        first_scales = token_scales * block_scales.slice(0, 1).load(by_token)
        second_scales = token_scales * block_scales.slice(1, 1).load(by_token)
        first += warpgroup_mma_wait(0, (pending,)) * first_scales[:, None]

        second_block = blocks.slice(BLOCK_N, BLOCK_N).permute((1, 0))
        pending = warpgroup_mma(tokens, second_block, zeros, use_acc=False, is_async=True)
        part = warpgroup_mma_wait(0, (pending,))
        release(ring.empty, stage)
        second += part * second_scales[:, None]
        stage, phase = next_stage(stage, phase, STAGES)
    return first, second, stage, phase


@gluon.jit
def _unpack_rows(blocks, scales, START: gl.constexpr, FORMAT: gl.constexpr, DTYPE: gl.constexpr, layout: gl.constexpr):
    """64 rows from START on, as a left operand.

    E2M1's bits in bfloat16 are 2^126 too small. The scales make up for most of that, and the sums for `_HEADROOM`.
    """
    words = blocks.slice(START, 64).load(gl.DotOperandLayout(0, layout, 1))
    shrunk: gl.constexpr = FORMAT.element == "e2m1" and gl.bfloat16 == DTYPE
    values = as_half_bits(words, FORMAT, DTYPE, True) if shrunk else unscaled(words, FORMAT, DTYPE, True)
    scale = scales.slice(START, 64, 1).permute((1, 0)).load(gl.SliceLayout(2, values.type.layout))
    scale = scale_values(scale, FORMAT, DTYPE)
    if shrunk:
        factors = values, (scale * (2.0**126 / _HEADROOM))[:, :, None]
        values = gl.inline_asm_elementwise(
            "mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", factors, values.dtype, is_pure=True, pack=2
        )
    else:
        values *= scale[:, :, None]
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    return gl.convert_layout(values.reshape((64, blocks.shape[1] * 8)), operand, assert_trivial=True)


@gluon.jit
def multiply_nibbles(ring, stage, phase, begin, end, WARPGROUP: gl.constexpr, FORMAT: gl.constexpr):
    """The second block is unpacked while the first one is multiplied."""
    STAGES: gl.constexpr = ring.tokens.shape[0]
    BLOCK_M: gl.constexpr = ring.tokens.shape[1]
    BLOCK_N: gl.constexpr = ring.weights.shape[1] // 2
    dtype: gl.constexpr = ring.tokens.dtype
    layout: gl.constexpr = mma_layout(4, 1, BLOCK_M)
    first = gl.zeros((64, BLOCK_M), gl.float32, layout)
    second = first
    for _ in range(begin, end):
        mbarrier.wait(ring.full.index(stage), phase)
        tokens = ring.tokens.index(stage).permute((1, 0))
        blocks = ring.weights.index(stage)
        scales = ring.scales.index(stage)
        first_rows = _unpack_rows(blocks, scales, 64 * WARPGROUP, FORMAT, dtype, layout)
        first_pending = warpgroup_mma(first_rows, tokens, first, is_async=True)
        second_rows = _unpack_rows(blocks, scales, BLOCK_N + 64 * WARPGROUP, FORMAT, dtype, layout)
        second_pending = warpgroup_mma(second_rows, tokens, second, is_async=True)
        first, second = warpgroup_mma_wait(0, (first_pending, second_pending))
        release(ring.empty, stage)
        stage, phase = next_stage(stage, phase, STAGES)
    if FORMAT.element == "e2m1" and dtype == gl.bfloat16:
        first = first * _HEADROOM
        second = second * _HEADROOM
    return first.permute(1, 0), second.permute(1, 0), stage, phase


@gluon.jit
def skip_steps(ring, stage, phase, begin, end):
    """A warpgroup without tokens in a job still has to release its stages."""
    for _ in range(begin, end):
        mbarrier.wait(ring.full.index(stage), phase)
        release(ring.empty, stage)
        stage, phase = next_stage(stage, phase, ring.tokens.shape[0])
    return stage, phase
