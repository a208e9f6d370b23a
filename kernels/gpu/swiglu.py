"""SwiGLU, as activate(gate) * clamp_up(up). LIMIT is a `formats.Limit`. A NaN stays one."""

import triton
import triton.language as tl

from mlaserve.kernels.formats import Limit, Situ


@triton.constexpr_function
def is_situ(limit: Limit) -> bool:
    return isinstance(limit, Situ)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _soft_clamp(x, BOUND: tl.constexpr):
    """BOUND * tanh(x / BOUND). Near 0 it is the series, since the sigmoid's digits cancel there."""
    ratio = x * (1 / BOUND)
    square = ratio * ratio
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return tl.where(square < 0.01, series, 2 * BOUND * tl.sigmoid(2 * ratio) - BOUND)


@triton.jit
def clamp_gate(gate, LIMIT: tl.constexpr):
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
    return gate


@triton.jit
def activate(gate, LIMIT: tl.constexpr):
    if is_situ(LIMIT):  # noqa: SIM108
        result = _soft_clamp(gate, LIMIT.gate) * tl.sigmoid(gate)
    else:
        result = silu(clamp_gate(gate, LIMIT))
    return result


@triton.jit
def clamp_up(up, LIMIT: tl.constexpr):
    if is_situ(LIMIT):
        up = _soft_clamp(up, LIMIT.up)
    elif LIMIT is not None:
        up = tl.where(up > LIMIT, LIMIT, up)
        up = tl.where(up < -LIMIT, -LIMIT, up)
    return up
