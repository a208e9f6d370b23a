"""The n-gram memory's three launches: hash, read the table, and gate what its GEMM made into the streams.

Grid:   a program a token; for the read, for each head of it; for the gate, for each stream of it.
Tile:   all hashes; one row of the table; one stream.
Bound:  the latency of a random read among tens of GiB. Only two layers have a memory.
Why:    the table stays in the checkpoint's bytes and is decoded by shifts, so no chip needs a converted copy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.norm import row_tiles
from mlaserve.kernels.gpu.rings import PLACES, in_step, place_arguments
from mlaserve.kernels.gpu.runtime import Runtime, pdl_wait
from mlaserve.kernels.reference.ngrams import SMALLEST_MATCH
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import NgramHashing, RowTable, Streams, TokenPlaces


@triton.jit(do_not_specialize_on_alignment=[*PLACES, "ids"])
def _hash_ngrams(
    positions, slots, rows, state_slots, state_stride, ids, ring, classes, multipliers, primes, offsets,
    out_rows, out_classes, vocabulary, padding_id,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, LENGTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    ring += tl.load(state_slots + row * state_stride, row >= 0, 0).to(tl.int64) * LENGTH
    head = tl.arange(0, PADDED_HEADS)
    reach = 1 + head // (HEADS // (LONGEST - 1))  # how far back a head's n-gram goes
    hashes = tl.zeros((PADDED_HEADS,), tl.int64)
    for back in tl.static_range(LONGEST):
        known = (position >= back) & (row >= 0)
        token_id = tl.load(ids + token - back, token >= back, 0)
        own = tl.load(classes + tl.minimum(tl.maximum(token_id, 0), vocabulary - 1))
        if back == 0:
            tl.store(out_classes + token, own.to(tl.float32))
        kept = tl.maximum(tl.load(ring + (position - back) % LENGTH, known, 0.0), 0.0).to(tl.int32)
        own = tl.where(in_step(positions, rows, token, position, row, back), own, kept)
        own = tl.where(known, own, tl.load(classes + padding_id))
        hashes ^= tl.where(back <= reach, own.to(tl.int64) * tl.load(multipliers + back), 0)
    remainders = hashes.to(tl.uint64) % tl.load(primes + head, head < HEADS, 1).to(tl.uint64)
    tl.store(
        out_rows + token * HEADS + head, tl.load(offsets + head, head < HEADS) + remainders.to(tl.int64), head < HEADS
    )


def hash_ngrams(
    runtime: Runtime, ids: Tensor, ring: Tensor, places: TokenPlaces, hashing: NgramHashing
) -> tuple[Tensor, Tensor]:
    heads = len(hashing.primes)
    rows = ids.new_empty(len(ids), heads)
    classes = ring.new_empty(len(ids), 1)
    runtime.launch(
        _hash_ngrams, (len(ids),), Tiles(num_warps=1), *place_arguments(places), ids, ring,
        hashing.classes, hashing.multipliers, hashing.primes, hashing.offsets, rows, classes,
        len(hashing.classes), hashing.padding_id,
        LONGEST=len(hashing.multipliers), HEADS=heads, PADDED_HEADS=padded(heads), LENGTH=ring.shape[1],
    )  # fmt: skip
    return rows, classes


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["rows"])
def _read_rows(
    rows, data, scales, out, first, stride,
    DIM: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token * stride + tl.program_id(1)).to(tl.int64) - first
    columns = tl.arange(0, PADDED)
    inside = columns < DIM
    values = tl.load(data + row * DIM + columns, inside, 0)
    if scales is not None:
        codes = values.to(tl.uint16)
        halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)  # 1/256 of it
        exponents = tl.load(scales + row * (DIM // GROUP) + columns // GROUP, inside, 0).to(tl.int32)
        values = halves.to(tl.float32) * 256 * (exponents << 23).to(tl.float32, bitcast=True)
        values = tl.where(codes & 0x7F == 0x7F, float("nan"), values)
    tl.store(out + (token * tl.num_programs(1) + tl.program_id(1)) * DIM + columns, values, inside)


def read_rows(runtime: Runtime, rows: Tensor, table: RowTable, dtype: torch.dtype) -> Tensor:
    tokens, heads = rows.shape
    dim = table.data.shape[1]
    out = rows.new_empty((tokens, heads * dim), dtype=dtype)
    runtime.launch(
        _read_rows, (tokens, heads), Tiles(num_warps=1), rows, table.data, table.scales, out, table.first,
        rows.stride(0), DIM=dim, PADDED=padded(dim), GROUP=0 if table.scales is None else dim // table.scales.shape[1],
    )  # fmt: skip
    return out


@triton.jit
def _add_memory(
    update, old, old_weights, memory, weight, out, eps,
    HIDDEN: tl.constexpr, PADDED: tl.constexpr, STREAMS: tl.constexpr, WEIGHTS: tl.constexpr,
    SMALLEST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    stream = tl.program_id(1)
    columns = tl.arange(0, PADDED)
    inside = columns < HIDDEN
    old += token * (STREAMS * HIDDEN) + columns
    old_weights += token * WEIGHTS + stream
    values = tl.load(old_weights + STREAMS) * tl.load(update + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
    if 2 * STREAMS < WEIGHTS:
        for source in tl.static_range(STREAMS):
            carried = tl.load(old + source * HIDDEN, inside, 0.0).to(tl.float32)
            values += tl.load(old_weights + (2 + source) * STREAMS) * carried
    else:
        values += tl.load(old + stream * HIDDEN, inside, 0.0).to(tl.float32)
    values = values.to(out.dtype.element_ty).to(tl.float32)

    memory += token * ((STREAMS + 1) * HIDDEN) + columns
    key = tl.load(memory + stream * HIDDEN, inside, 0.0).to(tl.float32)
    sizes = tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * tl.rsqrt(tl.sum(key * key) / HIDDEN + eps)
    match = tl.sum(values * tl.load(weight + stream * HIDDEN + columns, inside, 0.0) * key) * sizes * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(match), SMALLEST))
    gate = tl.sigmoid(tl.where(match < 0, -root, root))
    values += gate * tl.load(memory + STREAMS * HIDDEN, inside, 0.0).to(tl.float32)
    tl.store(out + (token * STREAMS + stream) * HIDDEN + columns, values, inside)


def add_memory(
    runtime: Runtime, update: Tensor, streams: Streams, memory: Tensor, weight: Tensor, eps: float
) -> Tensor:
    count, hidden = weight.shape
    assert update.is_contiguous() and memory.is_contiguous()
    out = torch.empty_like(streams.values)
    runtime.launch(
        _add_memory, (len(update), count), row_tiles(hidden), update, *streams, memory, weight, out, eps,
        HIDDEN=hidden, PADDED=padded(hidden), STREAMS=count, WEIGHTS=streams.weights.shape[1], SMALLEST=SMALLEST_MATCH,
    )  # fmt: skip
    return out
