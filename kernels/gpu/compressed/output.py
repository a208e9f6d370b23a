"""The grouped output projection: each group of heads has a matrix of its own.

It is the experts' GEMM, with a group for an expert. One launch before it sorts the rows by group, quantizes them and
writes the tile table. One after it adds the split-K parts, restores the order and quantizes for the next GEMM.
A GEMV needs neither.
Grid:   (tokens, groups) before, and (tokens, spans of columns) after.
Bound:  launch latency in decode, and memory in prefill.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.gemm import launch_gemm, weight_key
from mlaserve.kernels.gpu.gemv import launch_gemv
from mlaserve.kernels.gpu.gemv_fp8 import launch_gemv_fp8
from mlaserve.kernels.gpu.jobs import TILE_FIELDS, TILE_HIGH, TILE_LOW, TILE_MATRIX, Pairs
from mlaserve.kernels.gpu.matmul import MAX_SPLIT_K, choose_split_k, sum_split_k
from mlaserve.kernels.gpu.quantize import quantized_for_next, store_quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, Weight

_SPAN = 512


@triton.jit(do_not_specialize=["block_m"])
def _sort_by_group(
    x, out, data, scales, table, block_m,
    COLUMNS: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0)
    group = tl.program_id(1)
    tokens = tl.num_programs(0)
    place = group * tokens + token
    columns = tl.arange(0, PADDED)
    values = tl.load(x + (token.to(tl.int64) * tl.num_programs(1) + group) * COLUMNS + columns, columns < COLUMNS, 0.0)
    if ACTIVATIONS.quantized:
        store_quantized(values, data, scales, place.to(tl.int64), 0, COLUMNS, GROUP, ACTIVATIONS)
    else:
        tl.store(out + place.to(tl.int64) * COLUMNS + columns, values, columns < COLUMNS)

    if token % block_m == 0:
        group_tiles = tl.cdiv(tokens, block_m)
        entry = table + (1 + group * group_tiles + token // block_m) * TILE_FIELDS
        tl.store(entry + TILE_MATRIX, group)
        tl.store(entry + TILE_LOW, place)
        tl.store(entry + TILE_HIGH, (group + 1) * tokens)
        tl.store(table, tl.num_programs(1) * group_tiles, place == 0)


@triton.jit(do_not_specialize=["split_k"])
def _join_groups(
    parts, out, data, scales, split_k,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, MAX_PARTS: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`parts` is [split_k, groups, tokens, ROWS]."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    tokens = tl.num_programs(0).to(tl.int64)
    first = tl.program_id(1) * SPAN
    columns = first + tl.arange(0, SPAN)
    parts += (columns // ROWS * tokens + token) * ROWS + columns % ROWS
    values = sum_split_k(parts, columns < WIDTH, split_k, tokens * WIDTH, MAX_PARTS).to(out.dtype.element_ty)
    tl.store(out + token * WIDTH + columns, values, columns < WIDTH)
    if ACTIVATIONS.quantized:
        store_quantized(values, data, scales, token, first, WIDTH, GROUP, ACTIVATIONS)


def grouped_matmul(runtime: Runtime, x: Tensor, weight: Weight, feeds: Weight | None = None) -> Activations:
    tokens, groups, columns = x.shape
    width = groups * weight.rows
    assert x.is_contiguous()
    bucket = runtime.bucket(tokens)
    key = weight_key(runtime, x.view(-1, columns), weight)
    tiles = runtime.tuning.pick("matmul", **key, tokens=bucket, gated=0, library=0)
    out = x.new_empty(tokens, width)
    if tiles.variant == "gemv":
        by_group = out.view(tokens, groups, -1)
        if weight.format.quantized:
            launch_gemv_fp8(runtime, Activations(x.view(-1, columns)), weight, by_group, tiles)
        else:
            launch_gemv(runtime, x, weight.data, by_group, tiles)
        return Activations(out)

    rows = x.view(-1, columns)  # if they are quantized, only that form is read
    inputs, buffers, activations, group = quantized_for_next(
        rows if weight.activations.quantized else torch.empty_like(rows), weight
    )
    table = x.new_empty((1 + groups * cdiv(tokens, tiles.block_m), TILE_FIELDS.value), dtype=torch.int32)
    runtime.launch(
        _sort_by_group, (tokens, groups), Tiles(), x, inputs.values, *buffers, table, tiles.block_m,
        COLUMNS=columns, PADDED=padded(columns, group), GROUP=group, ACTIVATIONS=activations,
    )  # fmt: skip

    split_k = choose_split_k(runtime, weight, tiles, groups * cdiv(bucket, tiles.block_m))
    parts = x.new_empty((split_k, groups * tokens, weight.rows), dtype=torch.float32 if split_k > 1 else x.dtype)
    launch_gemm(runtime, inputs, weight, parts, tiles, False, Pairs(table, 0, None, table, from_tokens=False))

    result, buffers, activations, group = quantized_for_next(out, feeds)
    runtime.launch(
        _join_groups, (tokens, cdiv(width, _SPAN)), Tiles(), parts, out, *buffers, split_k,
        ROWS=weight.rows, WIDTH=width, SPAN=_SPAN, MAX_PARTS=MAX_SPLIT_K if split_k > 1 else 1,
        GROUP=group, ACTIVATIONS=activations,
    )  # fmt: skip
    return result
