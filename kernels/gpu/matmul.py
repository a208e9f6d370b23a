"""The product with one matrix.

With few tokens there are too few tiles to fill the chip, so the columns are split until there are
`programs` per processor, and the parts are summed in a fixed order. The variant "library" is cuBLAS or hipBLASLt.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.jobs import Pairs
from mlaserve.kernels.gpu.product import column_tile, launch_product, row_runs, weight_facts
from mlaserve.kernels.gpu.runtime import Runtime, await_inputs, cdiv
from mlaserve.kernels.tuning import Tiles
from mlaserve.kernels.types import Activations, Weight

MOST_SPLITS = 16


@triton.jit
def sum_splits(parts, mask, splits, stride, SPLITS: tl.constexpr):
    """Unrolled, so that all the loads are in flight together."""
    total = tl.load(parts, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        part = parts + split * tl.cast(stride, tl.int64)  # a chain of additions takes AMD's compiler exponential time
        total += tl.load(part, mask & (split < splits), 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens", "splits"])
def _finish(
    parts, out, tokens, splits, width,
    GATED: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    stride = width * (2 if GATED else 1)
    parts += token * stride + columns
    total = sum_splits(parts, columns < width, splits, tokens * stride, SPLITS)
    if GATED:
        total = total * tl.sigmoid(total) * sum_splits(parts + width, columns < width, splits, tokens * stride, SPLITS)
    tl.store(out + token * width + columns, total, columns < width)


def _finished(runtime: Runtime, parts: Tensor, gated: bool, dtype: torch.dtype) -> Tensor:
    splits, tokens, rows = parts.shape
    out = parts.new_empty((tokens, rows // 2 if gated else rows), dtype=dtype)
    span = 512 if splits > 1 else 1024
    runtime.launch(
        _finish, (tokens, cdiv(out.shape[1], span)), Tiles(), parts, out, tokens, splits, out.shape[1],
        GATED=gated, SPLITS=MOST_SPLITS if splits > 1 else 1, SPAN=span,
    )  # fmt: skip
    return out


def count_splits(runtime: Runtime, weight: Weight, tiles: Tiles, token_tiles: int) -> int:
    if tiles.variant == "vector":
        return 1
    share = tiles.programs * runtime.target.processors / (token_tiles * row_runs(weight.rows, tiles))
    wanted = int(share) if tiles.variant == "hopper" else round(share)  # there one job too many doubles the time
    return max(min(wanted, weight.columns // (2 * column_tile(weight, tiles)), MOST_SPLITS), 1)


def _choose(runtime: Runtime, x: Tensor, weight: Weight, gated: bool, float32: bool) -> tuple[Tiles, int]:
    tokens = runtime.band(len(x))
    own_only = float32 or runtime.deterministic  # a library's sums depend on the batch, and its output on the input
    facts = weight_facts(runtime, x, weight) | {"tokens": tokens, "gated": int(gated), "library": int(not own_only)}
    tiles = runtime.tuning.pick("matmul", **facts)
    return tiles, count_splits(runtime, weight, tiles, cdiv(tokens, tiles.m))


def partial_products(runtime: Runtime, x: Tensor, weight: Weight) -> Tensor:
    """Float32 [splits, tokens, rows], for a consumer that sums them itself."""
    tiles, splits = _choose(runtime, x, weight, gated=False, float32=True)
    parts = x.new_empty((splits, len(x), weight.rows), dtype=torch.float32)
    launch_product(runtime, Activations(x), weight, parts, tiles, gated=False)
    return parts


def split_product(
    runtime: Runtime, x: Activations, weight: Weight, tiles: Tiles, splits: int, gated: bool, dtype: torch.dtype,
    pairs: Pairs | None = None,
) -> Tensor:  # fmt: skip
    """[tokens or pairs, rows], in `splits` parts and their sum."""
    count, valid = (pairs.ids.numel(), pairs.valid) if pairs else (len(x.values), None)
    if splits > 1:
        parts = x.values.new_empty((splits, count, weight.rows), dtype=torch.float32)
        launch_product(runtime, x, weight, parts, tiles, False, pairs, valid)
        return _finished(runtime, parts, gated, dtype)
    out = x.values.new_empty((1, count, weight.rows // 2 if gated else weight.rows), dtype=dtype)
    launch_product(runtime, x, weight, out, tiles, gated, pairs, valid)
    return out[0]


def matmul(runtime: Runtime, x: Activations, weight: Weight, gated: bool = False, float32: bool = False) -> Tensor:
    dtype = torch.float32 if float32 else x.values.dtype
    tiles, splits = _choose(runtime, x.values, weight, gated, float32)
    if tiles.variant == "library":
        out = torch.nn.functional.linear(x.values, weight.data[0])
        return _finished(runtime, out[None], gated, dtype) if gated else out
    return split_product(runtime, x, weight, tiles, splits, gated, dtype)
