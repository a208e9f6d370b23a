"""The delta rule over ragged sequences, a tile of tokens at a time, in two launches.

With d(s, t) the decay from after token s through token t, and S the state before the tile:

    P(a)[t, s] = sum over channels of a[t] * k[s] * d(s, t)
    U = (I + beta * strictly lower P(k))^-1 * beta * (V - (K * d(start, t)) S)
    O = (Q * d(start, t)) S + lower P(q) U                S' = d(start, end) S + (K * d(t, end))^T U

`_prepare_tiles` makes all that does not depend on S. Grid: tiles by heads. Bound: arithmetic.
`_scan_tiles` carries S along a sequence. Grid: sequences, heads and spans of the values. Bound: the latency of a tile's
chain of three GEMMs, or memory where there are many sequences.

Nothing can overflow, whatever the gates, since no decay is ever divided by another. The lower triangle is cut into
square blocks of 1, 2, 4 ... tokens. All rows of a block come after one pivot and all its columns before, so
d(s, t) = d(s, pivot) * d(pivot, t), and both factors are at most 1. The blocks of one size make one masked GEMM. The
inverse is built over the same blocks, from the smallest up.

The GEMMs take float16 where the model has bfloat16. If a tile's keys are nearly one, U's rows nearly cancel, and
bfloat16 would leave errors of 3%. All operands but V, U and S are bounded, and those are scaled down if they are large.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.kda.decode import kda_decode, ring_size, settle_drafts
from mlaserve.kernels.gpu.kda.gates import check_operands, inverse_length, log2_decay
from mlaserve.kernels.gpu.kda.sequences import count_tiles, find_tile, load_span
from mlaserve.kernels.gpu.runtime import Runtime, dot, pdl_wait
from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState, Sequences
from mlaserve.kernels.tuning import Tiles


class PrefillTiles(NamedTuple):
    prepare: Tiles  # `block_m` tokens a tile, in both launches; `block_k` key channels at a time
    scan: Tiles  # `block_n` values


def default_tiles(runtime: Runtime, heads: int, dtype: torch.dtype) -> PrefillTiles:
    """The scan's operands take 64 KiB a stage, which only NVIDIA's chips have room to load ahead."""
    return PrefillTiles(
        *(runtime.tuning.pick(name, bytes=dtype.itemsize, heads=heads) for name in ("kda_prepare", "kda_scan"))
    )


@triton.jit
def _decay_between(logs, after, through):
    """d(after, through), with a row for each column of those two.

    A GEMM adds the logs of just those tokens, so no large sums cancel. Its selector is built transposed, because a
    thread then has one pair of bounds.
    """
    token = tl.arange(0, logs.shape[0])[:, None]
    selector = tl.where((token > after) & (token <= through), 1.0, 0.0).to(logs.dtype)
    return tl.exp2(dot(tl.trans(selector), logs))


@triton.jit
def _in_blocks(level, BLOCK_M: tl.constexpr):
    """The pairs of the lower triangle that lie in the blocks of 2 ** level tokens."""
    row = tl.arange(0, BLOCK_M)[:, None] >> level
    column = tl.arange(0, BLOCK_M)[None, :] >> level
    return column == tl.where(row % 2 == 1, row - 1, -1)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["beta"])
def _prepare_tiles(
    qkv, forget, beta, rate, bias, spans, decayed, squares, decays, peaks,
    qkv_stride, forget_stride, beta_stride, count,
    HEADS: tl.constexpr, DIM: tl.constexpr, LOWER_BOUND: tl.constexpr, LEVELS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tile = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    sequence, corner = find_tile(spans, count, tile, BLOCK_M)
    first, length, _, _ = load_span(spans, sequence)
    if (corner < 0) | (corner >= length):
        return
    narrow: tl.constexpr = decayed.dtype.element_ty
    start = first + corner
    row = tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_M)[None, :]
    present = row < length - corner
    qkv += start * qkv_stride + head * DIM
    forget += start * forget_stride + head * DIM
    decayed += (start * HEADS + head) * (3 * DIM)
    squares += (start * HEADS + head) * (2 * BLOCK_M)

    whole = row * qkv_stride + tl.arange(0, DIM)[None, :]
    tl.store(
        peaks + tl.program_id(0), tl.max(tl.abs(tl.load(qkv + 2 * HEADS * DIM + whole, present, 0.0).to(tl.float32)))
    )
    whole_query = tl.load(qkv + whole, present, 0.0).to(tl.float32)
    whole_key = tl.load(qkv + HEADS * DIM + whole, present, 0.0).to(tl.float32)
    query_scale = inverse_length(whole_query)
    key_scale = inverse_length(whole_key)
    own_score = tl.sum(whole_query * whole_key, 1, keep_dims=True) * query_scale * key_scale
    scores = tl.where(row == column, own_score, 0.0)  # lower P(q)
    overlaps = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)  # strictly lower P(k)

    for part in range(0, DIM, BLOCK_K):
        channel = part + tl.arange(0, BLOCK_K)[None, :]
        query = (tl.load(qkv + row * qkv_stride + channel, present, 0.0) * query_scale).to(narrow)
        key = (tl.load(qkv + HEADS * DIM + row * qkv_stride + channel, present, 0.0) * key_scale).to(narrow)
        raw = tl.load(forget + row * forget_stride + channel, present, 0.0)
        exact = log2_decay(raw, tl.load(bias + head * DIM + channel), tl.load(rate + head), LOWER_BOUND)
        exact = tl.where(present, tl.where(exact < -256.0, -256.0, exact), 0.0)  # 2 ** -256 is 0 already
        tl.store(decays + tl.program_id(0).to(tl.int64) * DIM + channel, tl.exp2(tl.sum(exact, 0, keep_dims=True)))
        logs = exact.to(narrow)

        place = decayed + row * (HEADS * 3 * DIM) + channel
        from_start = _decay_between(logs, -1, column)
        tl.store(place, query * from_start, present)
        tl.store(place + DIM, key * from_start, present)
        tl.store(place + 2 * DIM, key * _decay_between(logs, column, BLOCK_M), present)
        for level in range(LEVELS):
            pivot = ((column >> level | 1) << level) - 1
            factor = _decay_between(logs, tl.minimum(column, pivot), tl.maximum(column, pivot)).to(narrow)
            near_key = key * factor
            wanted = _in_blocks(level, BLOCK_M)
            overlaps += tl.where(wanted, dot(near_key, tl.trans(near_key)), 0.0)
            scores += tl.where(wanted, dot(query * factor, tl.trans(near_key)), 0.0)

    place = squares + row * (HEADS * 2 * BLOCK_M) + column
    tl.store(place, scores, present)
    beta += start * beta_stride + head
    overlaps *= tl.sigmoid(tl.load(beta + row * beta_stride, present, 0.0).to(tl.float32))
    inverse = tl.where(row == column, 1.0, tl.where(_in_blocks(0, BLOCK_M), -overlaps, 0.0))
    for level in range(1, LEVELS):  # the inverse of [[A, 0], [C, B]] has -B^-1 C A^-1 in place of C
        known = inverse.to(narrow)
        joining = tl.where(_in_blocks(level, BLOCK_M), -overlaps, 0.0).to(narrow)
        inverse = dot(dot(known, joining).to(narrow), known, inverse)
    strength = tl.sigmoid(tl.load(beta + column * beta_stride, column < length - corner, 0.0).to(tl.float32))
    tl.store(place + BLOCK_M, inverse * strength, present)


@triton.jit
def _range_unit(matrix, peaks, tiles, HEADS: tl.constexpr):
    """A power of two in which S and a sequence's V are below 256. It is 1 for any usual values."""
    peak = tl.max(tl.abs(matrix))
    for start in range(0, tiles, 128):
        tile = start + tl.arange(0, 128)
        peak = tl.maximum(peak, tl.max(tl.load(peaks + tile * HEADS, tile < tiles, 0.0)))
    exponent = tl.maximum(peak / 128, 1.0).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True)


@triton.jit
def _scan_tiles(
    qkv, decayed, squares, decays, peaks, matrices, pending, spans, out, qkv_stride, out_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, RING: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    parts: tl.constexpr = DIM // BLOCK_V
    sequence = tl.program_id(0) // (HEADS * parts)
    head = tl.program_id(0) // parts % HEADS
    first, length, position, slot = load_span(spans, sequence)
    if length == 0:
        return
    narrow: tl.constexpr = decayed.dtype.element_ty
    row = tl.arange(0, BLOCK_M)[:, None]
    keys = tl.arange(0, DIM)
    values = tl.program_id(0) % parts * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    wide = row * (HEADS * 3 * DIM) + keys[None, :]
    square = row * (HEADS * 2 * BLOCK_M) + tl.arange(0, BLOCK_M)[None, :]
    matrices += (slot * HEADS + head) * (DIM * DIM)
    matrix = tl.load(matrices + values * DIM + keys[:, None], position > 0, 0.0)  # by key and then value
    first_tile = (first // BLOCK_M + sequence) * HEADS + head
    unit = _range_unit(matrix, peaks + first_tile, tl.cdiv(length, BLOCK_M), HEADS)
    shrink = 1.0 / unit
    matrix *= shrink

    for corner in tl.range(0, length, BLOCK_M, num_stages=STAGES):  # naming the stages loads the decays ahead too
        start = first + corner
        present = row < length - corner
        own_decayed = decayed + (start * HEADS + head) * (3 * DIM)
        own_squares = squares + (start * HEADS + head) * (2 * BLOCK_M)
        value = tl.load(qkv + start * qkv_stride + (2 * HEADS + head) * DIM + (row * qkv_stride + values), present, 0.0)
        decay = tl.load(decays + (first_tile + corner // BLOCK_M * HEADS) * DIM + keys)

        before = matrix.to(narrow)
        error = value.to(tl.float32) * shrink - dot(tl.load(own_decayed + DIM + wide, present, 0.0), before)
        update = dot(tl.load(own_squares + BLOCK_M + square, present, 0.0), error.to(narrow)).to(narrow)
        to_end = tl.load(own_decayed + 2 * DIM + wide, present, 0.0)
        matrix = dot(tl.trans(to_end), update, matrix * decay[:, None])
        result = dot(tl.load(own_decayed + wide, present, 0.0), before)
        result = dot(tl.load(own_squares + square, present, 0.0), update, result) * (unit * DIM**-0.5)
        tl.store(out + start * out_stride + head * DIM + (row * out_stride + values), result, present)

    tl.store(matrices + values * DIM + keys[:, None], matrix * unit)
    if pending is not None:
        tl.store(pending + slot * RING + (position + length - 1) % RING, 0.0, tl.program_id(0) % (HEADS * parts) == 0)


def kda_prefill(
    runtime: Runtime,
    inputs: KdaInputs,
    gate: KdaGate,
    state: KdaState,
    sequences: Sequences,
    out: Tensor,
    tiles: PrefillTiles | None = None,
) -> None:
    heads, dim = check_operands(inputs, gate, state)
    qkv = inputs.qkv
    tokens = len(qkv)
    count = len(sequences.spans)
    if not tokens or not count:
        return
    if state.drafted is not None:
        settle_drafts(runtime, state, sequences)
    if runtime.deterministic:  # a tile's rounding depends on where its chunk began
        return kda_decode(runtime, inputs, gate, state, sequences, out)
    prepare, scan = tiles or default_tiles(runtime, heads, qkv.dtype)
    size = prepare.block_m
    tile_count = count_tiles(tokens, sequences, size)
    narrow = torch.float32 if qkv.dtype == torch.float32 else torch.float16
    decayed = qkv.new_empty(tokens, heads, 3, dim, dtype=narrow)  # Q and K from the tile's start, and K to its end
    squares = decayed.new_empty(tokens, heads, 2, size)  # a row of lower P(q), and of the inverse times beta
    decays = qkv.new_empty(tile_count, heads, dim, dtype=torch.float32)  # over each whole tile
    peaks = decays.new_empty(tile_count, heads)  # of V
    runtime.launch(
        _prepare_tiles, (tile_count * heads,), prepare, *inputs, gate.rate, gate.bias, sequences.spans,
        decayed, squares, decays, peaks, *(tensor.stride(0) for tensor in inputs), count,
        HEADS=heads, DIM=dim, LOWER_BOUND=gate.lower_bound, LEVELS=size.bit_length() - 1, BLOCK_M=size,
        BLOCK_K=min(prepare.block_k, dim),
    )  # fmt: skip
    span = min(scan.block_n, dim)
    runtime.launch(
        _scan_tiles, (count * heads * (dim // span),), scan, qkv, decayed, squares, decays, peaks, state.matrices,
        state.pending, sequences.spans, out, qkv.stride(0), out.stride(0),
        HEADS=heads, DIM=dim, RING=ring_size(state), BLOCK_M=size, BLOCK_V=span, STAGES=scan.num_stages,
    )  # fmt: skip
