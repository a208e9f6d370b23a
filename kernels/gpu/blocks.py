"""An attention residual, its RMSNorm and any quantization, in one launch.

Grid:   a program a token.
Tile:   a whole row of one block at a time, which joins the mean by an online softmax.
Layout: `blocks` is [tokens, room, hidden]. Their count is no constant, so all layers run one variant.
Bound:  memory, as each block is read once. With few tokens, the latency of a sum across warps for each block.
Why:    the next block is loaded before this one's sum, so that the two waits overlap.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.norm import normalize, row_tiles
from mlaserve.kernels.gpu.quantize import quantized_for_next, store_quantized
from mlaserve.kernels.gpu.runtime import Runtime, pdl_wait
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import Activations, BlockMixing, Weight


@triton.jit
def _add_pairs(first, second, other_first, other_second):
    return first + other_first, second + other_second


@triton.jit
def _score(values, query, eps, WIDTH: tl.constexpr):
    along, squares = tl.reduce((values * query, values * values), 0, _add_pairs)
    return along * tl.rsqrt(squares / WIDTH + eps)


@triton.jit(do_not_specialize=["count", "closes"])
def _mix_blocks(
    x, residual, blocks, query, weight, out, new_residual, data, scales, count, closes, eps,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROOM: tl.constexpr, GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    offsets = row * WIDTH + columns
    blocks += row * (ROOM * WIDTH) + columns
    direction = tl.load(query + columns, inside, 0.0)
    gain = tl.load(weight + columns, inside, 0.0)

    pdl_wait(PDL)
    total = tl.load(x + offsets, inside, 0.0)
    ahead = tl.load(blocks, inside & (count > 0), 0.0)
    if residual is not None:
        total = (tl.load(residual + offsets, inside, 0.0).to(tl.float32) + total.to(tl.float32)).to(total.dtype)
        tl.store(new_residual + offsets, total, inside)
    tl.store(blocks + count * WIDTH, total, inside & (closes != 0))

    mean = total.to(tl.float32)
    best = _score(mean, direction, eps, WIDTH)
    mass = tl.full((), 1.0, tl.float32)
    for index in range(count):
        values = ahead.to(tl.float32)
        ahead = tl.load(blocks + (index + 1) * WIDTH, inside & (index + 1 < count), 0.0)
        score = _score(values, direction, eps, WIDTH)
        new_best = tl.maximum(best, score)
        fading = tl.exp(best - new_best)
        share = tl.exp(score - new_best)
        mean = mean * fading + values * share
        mass = mass * fading + share
        best = new_best
    normed = normalize((mean * (1 / mass)).to(total.dtype), gain, eps, WIDTH)
    tl.store(out + offsets, normed, inside)
    if ACTIVATIONS.quantized:
        store_quantized(normed, data, scales, row, 0, WIDTH, GROUP, ACTIVATIONS)


def mix_blocks(
    runtime: Runtime,
    x: Tensor,
    residual: Tensor | None,
    blocks: Tensor,
    mixing: BlockMixing,
    feeds: Weight | None = None,
) -> tuple[Activations, Tensor]:
    rows, room, width = blocks.shape
    assert x.is_contiguous() and blocks.is_contiguous() and mixing.filled + mixing.closes <= room
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    normed, buffers, activations, group = quantized_for_next(out, feeds)
    runtime.launch(
        _mix_blocks, (rows,), row_tiles(width), x, residual, blocks, mixing.query, mixing.gain, out, total, *buffers,
        mixing.filled, int(mixing.closes), mixing.eps,
        WIDTH=width, PADDED=padded(width, group), ROOM=room, GROUP=group, ACTIVATIONS=activations,
        launch_next_early=rows == 1 and not activations.quantized,
    )  # fmt: skip
    return normed, total
