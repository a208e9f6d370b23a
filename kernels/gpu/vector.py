"""The product of one token with a plain matrix. Tiles: `n` whole rows (of gate and of up each), in pieces of `k`.

A program has its weights in registers before its input exists. So the memory is busy while the small kernels ahead of
it run, and no columns are split. Each further token reads the weights again.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, await_inputs, cdiv
from mlaserve.kernels.tuning import Tiles, padded


@triton.jit
def _pieces(rows, COLUMNS: tl.constexpr, K: tl.constexpr):
    """Apart, or the compiler would widen all of them to float32 at once, and half as many would fit the registers."""
    pieces = ()
    columns = tl.arange(0, K)[None, :]
    for start in tl.static_range(0, COLUMNS, K):
        if start + K <= COLUMNS:
            piece = tl.load(rows[:, None] + start + columns)
        else:
            piece = tl.load(rows[:, None] + start + columns, start + columns < COLUMNS, 0.0)
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def _inner(weights, values):
    total = tl.zeros((weights[0].shape[0], weights[0].shape[1] // 8), tl.float32)
    for piece in tl.static_range(len(weights)):
        products = weights[piece].to(tl.float32) * values[piece].to(tl.float32)
        total += tl.sum(tl.reshape(products, (total.shape[0], total.shape[1], 8)), 2)  # a thread holds all eight
    return tl.sum(total, 1)


@triton.jit
def _vector(
    x, weights, out, rows, x_token, x_head, w_head,
    COLUMNS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
    head = tl.program_id(1).to(tl.int64)
    token = tl.program_id(2).to(tl.int64)
    weights += head * w_head + tl.minimum(row, rows - 1) * COLUMNS
    gate = _pieces(weights, COLUMNS, K)
    if GATED:
        up = _pieces(weights + tl.cast(rows, tl.int64) * COLUMNS, COLUMNS, K)
    await_inputs(OVERLAP)
    values = _pieces(x + token * x_token + head * x_head + row * 0, COLUMNS, K)  # in the weights' layout
    total = _inner(gate, values)
    if GATED:
        total = total * tl.sigmoid(total) * _inner(up, values)
    tl.store(out + (token * tl.num_programs(1) + head) * rows + row, total, row < rows)


def launch_vector(
    runtime: Runtime, x: Tensor, weights: Tensor, out: Tensor, tiles: Tiles, gated: bool = False, brief: bool = False
) -> None:
    """Fill `out` [tokens, heads, rows] from `x` [tokens, heads, columns] and `weights` [heads, rows, columns]."""
    tokens, heads, rows = out.shape
    columns = x.shape[2]
    if not columns:  # more ranks than columns
        out.zero_()
        return
    assert out.is_contiguous() and weights[0].is_contiguous()
    runtime.launch(
        _vector, (cdiv(rows, tiles.n), heads, tokens), tiles, x, weights, out, rows, *x.stride()[:2], weights.stride(0),
        brief=brief, COLUMNS=columns, N=tiles.n, K=min(tiles.k, padded(columns, 8)), GATED=gated,
    )  # fmt: skip
