"""A hyper-connection and its norm, in two steps: update the streams and project them, then mix and normalise.

Grid:   first, tiles of tokens by spans of the hidden size; each span leaves its part of the projection and of the norm.
        Second, two programs a token: one makes the next input, and the other the weights of the next update.
        In prefill the weights are a launch of their own, whose programs are small.
Tile:   16 tokens, or four such tiles in turn, share a span of the matrix, which is far larger than their streams.
        Up to four tokens take it one by one, without matrix instructions.
Bound:  launch latency in decode. In prefill, memory: the streams are read twice and written once.
Why:    Sinkhorn's iterations are a long chain on a few numbers, so in decode they run beside the norm.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.gemv_fp8 import feeds_a_gemv
from mlaserve.kernels.gpu.norm import normalize, row_tiles
from mlaserve.kernels.gpu.quantize import quantized_for_next, store_quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, StreamMixing, Streams, Weight

_BLOCK_M = 16
_SPAN = 64
_FEW_TOKENS = 128
_GEMV_TOKENS = 4


@triton.jit
def _project(values, matrix):
    """Two bfloat16 halves keep 16 bits of the matrix, on instructions many times as fast as float32's."""
    if values.shape[0] == 1:
        return tl.sum(values.T.to(tl.float32) * matrix, 0, keep_dims=True)
    elif values.dtype == tl.bfloat16:
        high = matrix.to(tl.bfloat16)
        low = (matrix - high.to(tl.float32)).to(tl.bfloat16)
        return dot(values, high, dot(values, low))
    else:
        return dot(values.to(tl.float32), matrix)


@triton.jit(do_not_specialize=["tokens"])
def _update_streams(
    update, old, old_weights, matrix, new, parts, tokens,
    HIDDEN: tl.constexpr, STREAMS: tl.constexpr, PADDED_STREAMS: tl.constexpr, WHOLE: tl.constexpr,
    OLD_WEIGHTS: tl.constexpr, LOGITS: tl.constexpr, PART: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    TILES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """WHOLE: `update` is the streams themselves. A part is PART wide: the LOGITS, then the sum of squares."""
    first = tl.program_id(1) * BLOCK_K
    depth: tl.constexpr = PADDED_STREAMS * BLOCK_K  # the span in all streams, side by side
    logit = tl.arange(0, PART)[None, :]
    if matrix is not None:
        k_stream = tl.arange(0, depth)[:, None] // BLOCK_K
        k_column = first + tl.arange(0, depth)[:, None] % BLOCK_K
        exists = (logit < LOGITS) & (k_stream < STREAMS) & (k_column < HIDDEN)
        tile = tl.load(matrix + (logit * STREAMS + k_stream) * HIDDEN + k_column, exists, 0.0)

    pdl_wait(PDL)
    stream = tl.arange(0, PADDED_STREAMS)[None, :, None]
    columns = first + tl.arange(0, BLOCK_K)[None, None, :]
    for index in range(TILES):
        own = (tl.program_id(0).to(tl.int64) * TILES + index) * BLOCK_M + tl.arange(0, BLOCK_M)
        token = own[:, None, None]
        present = (token < tokens) & (stream < STREAMS)
        in_one = (token < tokens) & (columns < HIDDEN)
        in_all = present & (columns < HIDDEN)
        offsets = (token * STREAMS + stream) * HIDDEN + columns
        if WHOLE:
            values = tl.load(update + offsets, in_all, 0.0)
        else:
            output = tl.load(update + token * HIDDEN + columns, in_one, 0.0)
            total = tl.where(present, output.to(tl.float32), 0.0)
            if old is not None:
                weights = old_weights + token * OLD_WEIGHTS + stream
                total *= tl.load(weights + STREAMS, present, 0.0)
                if 2 * STREAMS < OLD_WEIGHTS:
                    for source in tl.static_range(STREAMS):
                        before = tl.load(old + (token * STREAMS + source) * HIDDEN + columns, in_one, 0.0)
                        total += tl.load(weights + (2 + source) * STREAMS, present, 0.0) * before.to(tl.float32)
                else:
                    total += tl.load(old + offsets, in_all, 0.0).to(tl.float32)
            values = total.to(output.dtype)
            tl.store(new + offsets, values, in_all)

        if matrix is not None:
            flat = tl.reshape(values, (BLOCK_M, depth))
            wide = flat.to(tl.float32)
            part = tl.where(logit == LOGITS, tl.sum(wide * wide, 1, keep_dims=True), _project(flat, tile))
            place = (own[:, None] * tl.num_programs(1) + tl.program_id(1)) * PART + logit
            tl.store(parts + place, part, own[:, None] < tokens)


@triton.jit
def _load_affine(scale, base, STREAMS: tl.constexpr, LOGITS: tl.constexpr, PART: tl.constexpr):
    logit = tl.arange(0, PART)
    slope = tl.load(scale + tl.minimum(logit // STREAMS, 2), logit < LOGITS, 0.0)
    return slope, tl.load(base + logit, logit < LOGITS, 0.0)


@triton.jit
def _logits(
    parts, affine, norm_eps, WIDTH: tl.constexpr, LOGITS: tl.constexpr, SPANS: tl.constexpr, PADDED_SPANS: tl.constexpr
):
    """[PART] of the program's token, from its parts, which every program adds in one order."""
    slope, base = affine
    parts += tl.program_id(0).to(tl.int64) * (SPANS * slope.shape[0])
    logit = tl.arange(0, slope.shape[0])
    span = tl.arange(0, PADDED_SPANS)[:, None]
    sums = tl.sum(tl.load(parts + span * slope.shape[0] + logit[None, :], span < SPANS, 0.0), 0)
    inverse_size = tl.rsqrt(tl.sum(tl.where(logit == LOGITS, sums, 0.0)) / WIDTH + norm_eps)
    return sums * inverse_size * slope + base


@triton.jit
def _inverse(positive):
    """A division would put range checks into each link of the chain."""
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def _store_carry(weights, logits, eps, iterations, STREAMS: tl.constexpr):
    place = 2 * STREAMS + tl.arange(0, STREAMS)[:, None] * STREAMS + tl.arange(0, STREAMS)[None, :]
    own = tl.sum(tl.where(place[:, :, None] == tl.arange(0, logits.shape[0]), logits[None, None, :], 0.0), 2)
    carry = tl.exp(own - tl.max(own, 1, keep_dims=True))
    carry = carry / tl.sum(carry, 1, keep_dims=True) + eps
    carry /= tl.sum(carry, 0, keep_dims=True) + eps
    for _ in range(iterations - 1):
        carry *= _inverse(tl.sum(carry, 1, keep_dims=True) + eps)
        carry *= _inverse(tl.sum(carry, 0, keep_dims=True) + eps)
    tl.store(weights + place, carry)


@triton.jit
def _weigh_streams(
    parts, scale, base, weights, magnitude, eps, post_eps, norm_eps, iterations,
    HIDDEN: tl.constexpr, STREAMS: tl.constexpr, LOGITS: tl.constexpr, PART: tl.constexpr, SPANS: tl.constexpr,
    PADDED_SPANS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    affine = _load_affine(scale, base, STREAMS, LOGITS, PART)
    pdl_wait(PDL)
    own = _logits(parts, affine, norm_eps, STREAMS * HIDDEN, LOGITS, SPANS, PADDED_SPANS)
    weights += tl.program_id(0).to(tl.int64) * LOGITS
    logit = tl.arange(0, PART)
    gates = tl.where(logit < STREAMS, tl.sigmoid(own) + eps, magnitude * tl.sigmoid(own) + post_eps)
    tl.store(weights + logit, gates, (logit < LOGITS) & (logit < 2 * STREAMS))
    if 2 * STREAMS < LOGITS:
        _store_carry(weights, own, eps, iterations, STREAMS)


@triton.jit
def _mix_streams(
    streams, shares, gain, out, data, scales,
    parts, scale, base, weights, magnitude, eps, post_eps, norm_eps, iterations,
    HIDDEN: tl.constexpr, PADDED: tl.constexpr, STREAMS: tl.constexpr, DELAYED: tl.constexpr, SHARES: tl.constexpr,
    LOGITS: tl.constexpr, PART: tl.constexpr, SPANS: tl.constexpr, PADDED_SPANS: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr, FEW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token's row of `shares`, SHARES long, starts with each stream's share in the input.

    Without them, a program works them out; or, if DELAYED, it takes the first stream.
    With FEW tokens the gain is loaded before the wait. With many, its registers would cost a second program.
    """
    if FEW and LOGITS > 0 and tl.program_id(1) == 1:
        _weigh_streams(
            parts, scale, base, weights, magnitude, eps, post_eps, norm_eps, iterations,
            HIDDEN, STREAMS, LOGITS, PART, SPANS, PADDED_SPANS, PDL,
        )  # fmt: skip
        return

    own_shares: tl.constexpr = shares is None and not DELAYED
    if own_shares:
        affine = _load_affine(scale, base, STREAMS, LOGITS, PART)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    inside = columns < HIDDEN
    if FEW:
        gains = tl.load(gain + columns, inside, 0.0)
    pdl_wait(PDL)
    values = ()
    for stream in tl.static_range(1 if DELAYED and shares is None else STREAMS):
        row = tl.load(streams + (token * STREAMS + stream) * HIDDEN + columns, inside, 0.0)
        values += (row,)  # type: ignore[assignment]
    if own_shares:
        pre = tl.sigmoid(_logits(parts, affine, norm_eps, STREAMS * HIDDEN, LOGITS, SPANS, PADDED_SPANS)) + eps
    total = tl.zeros((PADDED,), tl.float32)
    for stream in tl.static_range(len(values)):
        term: tl.tensor = values[stream].to(tl.float32)
        if own_shares:
            term *= tl.sum(tl.where(tl.arange(0, PART) == stream, pre, 0.0))
        elif shares is not None:
            term *= tl.load(shares + token * SHARES + stream)
        total += term
    if not FEW:
        gains = tl.load(gain + columns, inside, 0.0)
    normed = normalize(total.to(out.dtype.element_ty), gains, norm_eps, HIDDEN)
    tl.store(out + token * HIDDEN + columns, normed, inside)
    if ACTIVATIONS.quantized:
        store_quantized(normed, data, scales, token, 0, HIDDEN, GROUP, ACTIVATIONS)


def _row_length(weights: Tensor | None) -> int:
    return 0 if weights is None else weights.shape[1]


def mix_streams(
    runtime: Runtime,
    update: Tensor,
    streams: Streams | None,
    mixing: StreamMixing,
    gain: Tensor,
    feeds: Weight | None = None,
) -> tuple[Activations, Streams]:
    tokens = len(update)
    hidden = len(gain)
    count = mixing.streams
    whole = update.shape[1] > hidden
    matrix, scale, base = mixing.projection or (None, None, None)
    logits = 0 if base is None else len(base)
    old, old_weights = streams or (None, None)
    assert update.is_contiguous()

    values = update if whole else update.new_empty(tokens, count * hidden)
    weights = update.new_empty(tokens, logits, dtype=torch.float32)
    spans = cdiv(hidden, _SPAN)
    part = padded(logits + 1, 16)
    parts = weights.new_empty(tokens, spans, part) if logits else None
    sizes: dict[str, Any] = {"HIDDEN": hidden, "STREAMS": count, "LOGITS": logits, "PART": part}
    bucket = runtime.bucket(tokens)
    few = bucket <= _FEW_TOKENS
    block_m = 1 if bucket <= _GEMV_TOKENS else _BLOCK_M
    tiles = 1 if few else 4
    runtime.launch(
        _update_streams, (cdiv(tokens, tiles * block_m), spans), Tiles(num_stages=1),
        update, old, old_weights, matrix, values, parts, tokens,
        PADDED_STREAMS=padded(count), WHOLE=whole, OLD_WEIGHTS=_row_length(old_weights), BLOCK_M=block_m, TILES=tiles,
        BLOCK_K=_SPAN, launch_next_early=block_m == 1, **sizes,
    )  # fmt: skip

    sizes |= {"SPANS": spans, "PADDED_SPANS": padded(spans)}
    weighing = (
        parts, scale, base, weights if logits else None,
        mixing.magnitude, mixing.eps, mixing.post_eps, mixing.norm_eps, mixing.sinkhorn_iterations,
    )  # fmt: skip
    weighed = None  # the new weights, if they are there before the mixing starts
    if logits and not few:
        runtime.launch(_weigh_streams, (tokens,), Tiles(num_warps=2), *weighing, **sizes)
        weighed = weights
    shares = old_weights if mixing.delayed else weighed

    normed, buffers, activations, group = quantized_for_next(update.new_empty(tokens, hidden), feeds)
    warps = min(row_tiles(hidden).num_warps, 4 if bucket == 1 else 16 if few else 8)
    runtime.launch(
        _mix_streams, (tokens, 2 if logits and few else 1), Tiles(num_warps=warps),
        values, shares, gain, normed.values, *buffers, *weighing,
        PADDED=padded(hidden, group), DELAYED=mixing.delayed, SHARES=_row_length(shares),
        GROUP=group, ACTIVATIONS=activations, FEW=few, launch_next_early=feeds_a_gemv(tokens, activations), **sizes,
    )  # fmt: skip
    return normed, Streams(values, weights)
