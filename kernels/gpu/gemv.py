"""GEMV: one token times a plain matrix. Tiles: `block_n` whole rows (of gate and of up each), in pieces of `block_k`.

A program has its weights in registers before its input exists. So the memory is busy while the small kernels ahead of
it run, and no columns are split. Each further token reads the weights again.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded


@triton.jit
def _pieces(rows, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    """Apart, or the compiler would widen all of them to float32 at once, and half as many would fit the registers."""
    pieces = ()
    columns = tl.arange(0, BLOCK_K)[None, :]
    for start in tl.static_range(0, COLUMNS, BLOCK_K):
        if start + BLOCK_K <= COLUMNS:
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
def _gemv(
    x, weights, out, rows, x_token, x_head, w_head,
    COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    head = tl.program_id(1).to(tl.int64)
    token = tl.program_id(2).to(tl.int64)
    weights += head * w_head + tl.minimum(row, rows - 1) * COLUMNS
    gate = _pieces(weights, COLUMNS, BLOCK_K)
    if GATED:
        up = _pieces(weights + tl.cast(rows, tl.int64) * COLUMNS, COLUMNS, BLOCK_K)
    pdl_wait(PDL)
    values = _pieces(x + token * x_token + head * x_head + row * 0, COLUMNS, BLOCK_K)  # in the weights' layout
    total = _inner(gate, values)
    if GATED:
        total = total * tl.sigmoid(total) * _inner(up, values)
    tl.store(out + (token * tl.num_programs(1) + head) * rows + row, total, row < rows)


def launch_gemv(
    runtime: Runtime,
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    tiles: Tiles,
    gated: bool = False,
    launch_next_early: bool = False,
) -> None:
    """Fill `out` [tokens, heads, rows] from `x` [tokens, heads, columns] and `weights` [heads, rows, columns]."""
    tokens, heads, rows = out.shape
    columns = x.shape[2]
    if not columns:  # more ranks than columns
        out.zero_()
        return
    assert out.is_contiguous() and weights[0].is_contiguous()
    runtime.launch(
        _gemv, (cdiv(rows, tiles.block_n), heads, tokens), tiles, x, weights, out, rows, *x.stride()[:2],
        weights.stride(0),
        launch_next_early=launch_next_early, COLUMNS=columns, BLOCK_N=tiles.block_n,
        BLOCK_K=min(tiles.block_k, padded(columns, 8)), GATED=gated,
    )  # fmt: skip
