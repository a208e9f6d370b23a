"""What decode and prefill both do to a token's inputs."""

import triton
import triton.language as tl

from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState


def check_operands(inputs: KdaInputs, gate: KdaGate, state: KdaState) -> tuple[int, int]:
    """Returns the number of heads, and their size."""
    _, heads, dim, _ = state.matrices.shape
    assert dim >= 16 and dim & (dim - 1) == 0, "a head's size must be a power of two, from 16 up"
    assert [tensor.shape[1] for tensor in inputs] == [3 * heads * dim, heads * dim, heads]
    assert all(tensor.stride(1) == 1 or tensor.shape[1] == 1 for tensor in inputs)
    assert all(tensor is None or tensor.is_contiguous() for tensor in (*state, gate.rate, gate.bias))
    return heads, dim


@triton.jit
def log2_decay(forget, bias, rate, LOWER_BOUND: tl.constexpr):
    """In base 2, which is the chips' own."""
    shifted = forget.to(tl.float32) + bias
    if LOWER_BOUND is None:
        softplus = tl.where(shifted > 20.0, shifted, tl.log(1.0 + tl.exp(shifted)))
        return softplus * (rate * -1.4426950408889634)
    else:
        return tl.sigmoid(rate * shifted) * (LOWER_BOUND * 1.4426950408889634)


@triton.jit
def inverse_length(x):
    """Of each row."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)
