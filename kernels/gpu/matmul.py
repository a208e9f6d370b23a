"""The GEMM with one matrix, and split-K.

With few tokens there are too few tiles to fill the chip. Split-K then cuts the columns until there are
`split_programs` programs a processor. The variant "library" is cuBLAS or hipBLASLt.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.gpu.gemm import block_k_for, launch_gemm, row_runs, weight_key
from mlaserve.kernels.gpu.jobs import Pairs
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.gpu.swiglu import activate, clamp_up
from mlaserve.kernels.tuning import Tiles
from mlaserve.kernels.types import Activations, Weight

MAX_SPLIT_K = 16


@triton.jit
def sum_split_k(parts, mask, split_k, stride, MAX_PARTS: tl.constexpr):
    """Unrolled, so that all the loads are in flight together."""
    total = tl.load(parts, mask, 0.0).to(tl.float32)
    for index in tl.static_range(1, MAX_PARTS):
        part = parts + index * tl.cast(stride, tl.int64)  # a chain of additions takes AMD's compiler exponential time
        total += tl.load(part, mask & (index < split_k), 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens", "split_k"])
def _reduce_split_k(
    parts, out, tokens, split_k, width,
    GATED: tl.constexpr, SWIGLU_LIMIT: tl.constexpr, MAX_PARTS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The sum of the parts, and SwiGLU.

    Grid:   (tokens, spans of the result's columns).
    Tile:   SPAN columns of one token, in all parts.
    Layout: `parts` is [split_k, tokens, width], or twice as wide with gate and up.
    Bound:  the latency of one round of loads, from the L2 cache.
    Why:    a fixed order gives the same bits in every run, which atomics would not.
    """
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    stride = width * (2 if GATED else 1)
    parts += token * stride + columns
    total = sum_split_k(parts, columns < width, split_k, tokens * stride, MAX_PARTS)
    if GATED:
        gate = activate(total, SWIGLU_LIMIT)
        up = sum_split_k(parts + width, columns < width, split_k, tokens * stride, MAX_PARTS)
        total = gate * clamp_up(up, SWIGLU_LIMIT)
    tl.store(out + token * width + columns, total, columns < width)


def _reduced(runtime: Runtime, parts: Tensor, gated: bool, dtype: torch.dtype, swiglu_limit: Limit = None) -> Tensor:
    split_k, tokens, rows = parts.shape
    width = rows // 2 if gated else rows
    out = parts.new_empty((tokens, width), dtype=dtype)
    span = 512 if split_k > 1 else 1024
    runtime.launch(
        _reduce_split_k, (tokens, cdiv(width, span)), Tiles(), parts, out, tokens, split_k, width,
        GATED=gated, SWIGLU_LIMIT=swiglu_limit, MAX_PARTS=MAX_SPLIT_K if split_k > 1 else 1, SPAN=span,
    )  # fmt: skip
    return out


def choose_split_k(runtime: Runtime, weight: Weight, tiles: Tiles, token_tiles: int) -> int:
    if tiles.variant == "gemv":
        return 1
    unsplit_jobs = token_tiles * row_runs(weight.rows, tiles)
    share = tiles.split_programs * runtime.target.processors / unsplit_jobs
    wanted = int(share) if tiles.variant == "hopper" else round(share)  # there one job too many doubles the time
    most = weight.columns // (2 * block_k_for(weight, tiles))  # a part has two steps at least
    return max(min(wanted, most, MAX_SPLIT_K), 1)


def _choose(runtime: Runtime, x: Tensor, weight: Weight, gated: bool, float32: bool) -> tuple[Tiles, int]:
    """The tiles, and the number of split-K parts."""
    tokens = runtime.bucket(len(x))
    own_only = float32 or runtime.deterministic  # a library's sums depend on the batch, and its output on the input
    tiles = runtime.tuning.pick(
        "matmul", **weight_key(runtime, x, weight), tokens=tokens, gated=int(gated), library=int(not own_only)
    )
    return tiles, choose_split_k(runtime, weight, tiles, cdiv(tokens, tiles.block_m))


def split_k_partials(runtime: Runtime, x: Tensor, weight: Weight) -> Tensor:
    """Float32 [split-K parts, tokens, rows], for a consumer that sums them itself."""
    tiles, split_k = _choose(runtime, x, weight, gated=False, float32=True)
    parts = x.new_empty((split_k, len(x), weight.rows), dtype=torch.float32)
    launch_gemm(runtime, Activations(x), weight, parts, tiles, gated=False)
    return parts


def split_k_gemm(
    runtime: Runtime,
    x: Activations,
    weight: Weight,
    tiles: Tiles,
    split_k: int,
    gated: bool,
    dtype: torch.dtype,
    pairs: Pairs | None = None,
    swiglu_limit: Limit = None,
) -> Tensor:
    """[tokens or pairs, rows], as the sum of `split_k` parts."""
    count = pairs.ids.numel() if pairs else len(x.values)
    valid = pairs.valid if pairs else None
    if split_k > 1:  # SwiGLU has to wait for the sums
        parts = x.values.new_empty((split_k, count, weight.rows), dtype=torch.float32)
        launch_gemm(runtime, x, weight, parts, tiles, False, pairs, valid)
        return _reduced(runtime, parts, gated, dtype, swiglu_limit)
    out = x.values.new_empty((1, count, weight.rows // 2 if gated else weight.rows), dtype=dtype)
    launch_gemm(runtime, x, weight, out, tiles, gated, pairs, valid, swiglu_limit=swiglu_limit)
    return out[0]


def matmul(
    runtime: Runtime,
    x: Activations,
    weight: Weight,
    gated: bool = False,
    float32: bool = False,
    swiglu_limit: Limit = None,
) -> Tensor:
    dtype = torch.float32 if float32 else x.values.dtype
    tiles, split_k = _choose(runtime, x.values, weight, gated, float32)
    if tiles.variant == "library":
        out = torch.nn.functional.linear(x.values, weight.data[0])
        return _reduced(runtime, out[None], gated, dtype, swiglu_limit) if gated else out
    return split_k_gemm(runtime, x, weight, tiles, split_k, gated, dtype, None, swiglu_limit)
