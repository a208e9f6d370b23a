"""GEMV: one token times an unquantized matrix, or times one for each head.

Grid:   (tiles of rows, heads, tokens). Each further token reads the weights again.
Tile:   `block_n` whole rows (of gate and of up each), in pieces of `block_k` columns.
Layout: contiguous rows. A thread holds eight neighbouring columns of the weights, and the same eight of the token.
Bound:  reading the weights.
Why:    under PDL a program has its weights in registers before its input exists. So the memory is busy while the
        small kernels ahead of it run, and there is no split-K.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.gpu.swiglu import activate, clamp_up
from mlaserve.kernels.tuning import Tiles, padded


@triton.jit
def load_pieces(rows, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    """A tuple of [rows, BLOCK_K]. In one piece, the compiler would widen all to float32 at once, and half would fit."""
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
def row_dots(weights, values):
    """[rows], from two tuples of pieces. Each thread sums its own eight columns, and threads meet only at the end."""
    rows: tl.constexpr = weights[0].shape[0]
    eights: tl.constexpr = weights[0].shape[1] // 8
    total = tl.zeros((rows, eights), tl.float32)
    for piece in tl.static_range(len(weights)):
        terms = weights[piece].to(tl.float32) * values[piece].to(tl.float32)
        total += tl.sum(tl.reshape(terms, (rows, eights, 8)), 2)
    return tl.sum(total, 1)


@triton.jit
def _gemv(
    x, weights, out, rows, x_token_stride, x_head_stride, weight_head_stride,
    COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GATED: tl.constexpr,
    SWIGLU_LIMIT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    head = tl.program_id(1).to(tl.int64)
    token = tl.program_id(2).to(tl.int64)
    weights += head * weight_head_stride + tl.minimum(row, rows - 1) * COLUMNS
    gate = load_pieces(weights, COLUMNS, BLOCK_K)  # or the only rows
    if GATED:
        up = load_pieces(weights + tl.cast(rows, tl.int64) * COLUMNS, COLUMNS, BLOCK_K)

    pdl_wait(PDL)
    x_rows = x + token * x_token_stride + head * x_head_stride + row * 0  # once for each row, in the weights' layout
    values = load_pieces(x_rows, COLUMNS, BLOCK_K)
    total = row_dots(gate, values)
    if GATED:
        total = activate(total, SWIGLU_LIMIT) * clamp_up(row_dots(up, values), SWIGLU_LIMIT)
    tl.store(out + (token * tl.num_programs(1) + head) * rows + row, total, row < rows)


def launch_gemv(
    runtime: Runtime,
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    tiles: Tiles,
    gated: bool = False,
    swiglu_limit: Limit = None,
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
        _gemv, (cdiv(rows, tiles.block_n), heads, tokens), tiles,
        x, weights, out, rows, x.stride(0), x.stride(1), weights.stride(0),
        COLUMNS=columns, BLOCK_N=tiles.block_n, BLOCK_K=min(tiles.block_k, padded(columns, 8)), GATED=gated,
        SWIGLU_LIMIT=swiglu_limit, launch_next_early=launch_next_early,
    )  # fmt: skip
