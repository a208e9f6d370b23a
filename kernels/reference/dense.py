"""Embedding, normalisation and GEMMs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.formats import Limit, Situ
from mlaserve.kernels.packing import decode, fake_quantize
from mlaserve.kernels.types import Activations, Weight

_FEW_TOKENS = 64  # up to here, MKL is faster with the weights on the left: about twice at 4 to 8 tokens
# Without AVX-512, torch has only a plain loop for 16-bit GEMMs. Past this many tokens, it pays to widen the weights.
_NARROW_TOKENS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX2" else math.inf


def embed(ids: Tensor, table: Tensor, first: int, scale: float) -> Tensor:
    """`table` holds the ids from `first` on; any other id gives zeros."""
    local = ids.long() - first
    held = (local >= 0) & (local < len(table))
    out = table.new_zeros(len(ids), table.shape[1])
    out[held] = (table[local[held]].float() * scale).to(table.dtype)
    return out


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def add(x: Tensor, other: Tensor) -> Tensor:
    """The sum of two [tokens, hidden], written over `x`."""
    return x.add_(other)


def add_residual(x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
    return x if residual is None else (residual.float() + scale * x.float()).to(x.dtype)


def add_rmsnorm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float = 1.0, feeds: Weight | None = None
) -> tuple[Activations, Tensor]:
    """(norm(s), s) for s = residual + scale * x, or s = x. `feeds` is the weight that the norm goes into next."""
    total = add_residual(x, residual, scale)
    return Activations(rmsnorm(total, weight, eps)), total


def gemm(x: Tensor, weight: Weight, index: int, gated: bool = False, swiglu_limit: Limit = None) -> Tensor:
    """With matrix `index` of the stack. In float32 unless both operands share a dtype."""
    if weight.data.dtype != x.dtype:
        out = F.linear(fake_quantize(x, weight), decode(weight, index))
    elif x.is_cpu and x.dtype == torch.float32 and len(x) <= _FEW_TOKENS:
        out = (weight.data[index] @ x.T).T.contiguous()
    elif x.is_cpu and len(x) > _NARROW_TOKENS:
        out = F.linear(x.float(), weight.data[index].float()).to(x.dtype)
    else:
        out = F.linear(x, weight.data[index])
    return swiglu(out.float(), swiglu_limit) if gated else out


def swiglu(gate_up: Tensor, limit: Limit = None) -> Tensor:
    """Of the last axis' two halves."""
    gate, up = gate_up.chunk(2, -1)
    if isinstance(limit, Situ):
        return limit.gate * (gate / limit.gate).tanh() * gate.sigmoid() * limit.up * (up / limit.up).tanh()
    if limit is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return F.silu(gate) * up


def matmul(
    x: Activations, weight: Weight, gated: bool = False, float32: bool = False, swiglu_limit: Limit = None
) -> Tensor:
    """[tokens, rows]. `gated`: silu of the first half of the rows, times the second half, each perhaps clamped."""
    values = x.values.float() if float32 else x.values
    return gemm(values, weight, 0, gated, swiglu_limit).to(values.dtype)
