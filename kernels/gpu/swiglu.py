"""The parts of SwiGLU: silu(clamp_gate(gate)) * clamp_up(up). A LIMIT of None clamps nothing, and a NaN stays one."""

import triton
import triton.language as tl


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def clamp_gate(gate, LIMIT: tl.constexpr):
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
    return gate


@triton.jit
def clamp_up(up, LIMIT: tl.constexpr):
    if LIMIT is not None:
        up = tl.where(up > LIMIT, LIMIT, up)
        up = tl.where(up < -LIMIT, -LIMIT, up)
    return up
