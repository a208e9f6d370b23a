"""A hyper-connection and its norm, in two launches: update the streams and project them, then mix and normalise.

Grid:   first, tiles of tokens by spans of the hidden size; each span leaves its part of the projection and of the norm.
        Second, two programs a token: one makes the next input, and the other the weights of the next update.
Tile:   16 or 32 tokens share a span of the float32 matrix, which is many times as large as a token's streams.
Bound:  launch latency in decode. In prefill, memory: the streams are read twice and written once.
Why:    Sinkhorn's iterations are a long chain on a few numbers, so they run beside the norm, not before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.norm import normalize, row_tiles
from mlaserve.kernels.gpu.quantize import quantized_for_next, store_quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, StreamMixing, Streams, Weight

_SPAN = 64
_FEW_TOKENS = 128


@triton.jit
def _project(values, matrix, total):
    """Two bfloat16 halves keep 16 bits of the matrix, on instructions many times as fast as float32's."""
    if values.dtype == tl.bfloat16:
        high = matrix.to(tl.bfloat16)
        low = (matrix - high.to(tl.float32)).to(tl.bfloat16)
        return dot(values, high, dot(values, low, total))
    else:
        return dot(values.to(tl.float32), matrix, total)


@triton.jit(do_not_specialize=["tokens"])
def _update_streams(
    update, old, old_weights, matrix, new, parts, tokens,
    HIDDEN: tl.constexpr, STREAMS: tl.constexpr, WHOLE: tl.constexpr, OLD_WEIGHTS: tl.constexpr, LOGITS: tl.constexpr,
    PART: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """WHOLE: `update` is the streams themselves. A part is PART wide: the LOGITS, then the sum of squares."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    logit = tl.arange(0, PART)[None, :]
    present = token < tokens
    inside = present & (columns < HIDDEN)[None, :]
    offsets = token * (STREAMS * HIDDEN) + columns[None, :]
    tiles = ()
    if matrix is not None:
        for stream in tl.static_range(STREAMS):
            tile = matrix + (logit * STREAMS + stream) * HIDDEN + columns[:, None]
            tiles += (tl.load(tile, (logit < LOGITS) & (columns < HIDDEN)[:, None], 0.0),)  # type: ignore[assignment]

    pdl_wait(PDL)
    before = ()
    if not WHOLE:
        output = tl.load(update + token * HIDDEN + columns[None, :], inside, 0.0)
        if old is not None:
            weights = old_weights + token * OLD_WEIGHTS
            for stream in tl.static_range(STREAMS):
                before += (tl.load(old + offsets + stream * HIDDEN, inside, 0.0),)  # type: ignore[assignment]
    logits = tl.zeros((BLOCK_M, PART), tl.float32)
    squares = tl.zeros((BLOCK_M, 1), tl.float32)
    for stream in tl.static_range(STREAMS):
        if WHOLE:
            values = tl.load(update + offsets + stream * HIDDEN, inside, 0.0)
        else:
            values = output
            if old is not None:
                values = _joined(output, before, weights, present, stream, OLD_WEIGHTS)
            tl.store(new + offsets + stream * HIDDEN, values, inside)
        if matrix is not None:
            logits = _project(values, tiles[stream], logits)
            wide = values.to(tl.float32)
            squares += tl.sum(wide * wide, 1, keep_dims=True)
    if matrix is not None:
        place = (token * tl.num_programs(1) + tl.program_id(1)) * PART + logit
        tl.store(parts + place, tl.where(logit == LOGITS, squares, logits), present)


@triton.jit
def _joined(output, before, weights, present, STREAM: tl.constexpr, WEIGHTS: tl.constexpr):
    """One stream after a part's `output`, from the tuple of all streams `before` it. A token has WEIGHTS `weights`."""
    count: tl.constexpr = len(before)
    total = tl.load(weights + count + STREAM, present, 0.0) * output.to(tl.float32)
    if 2 * count < WEIGHTS:
        for source in tl.static_range(count):
            total += tl.load(weights + (2 + source) * count + STREAM, present, 0.0) * before[source].to(tl.float32)
    else:
        total += before[STREAM].to(tl.float32)
    return total.to(output.dtype)


@triton.jit
def _logits(
    parts, scale, base, norm_eps, STREAMS: tl.constexpr, WIDTH: tl.constexpr, LOGITS: tl.constexpr,
    PART: tl.constexpr, SPANS: tl.constexpr, PADDED_SPANS: tl.constexpr,
):  # fmt: skip
    """[PART] of one token, from its parts, which every program adds in one order."""
    logit = tl.arange(0, PART)
    span = tl.arange(0, PADDED_SPANS)[:, None]
    sums = tl.sum(tl.load(parts + span * PART + logit[None, :], span < SPANS, 0.0), 0)
    inverse_size = tl.rsqrt(tl.sum(tl.where(logit == LOGITS, sums, 0.0)) / WIDTH + norm_eps)
    slope = tl.load(scale + tl.minimum(logit // STREAMS, 2), logit < LOGITS, 0.0)
    return sums * inverse_size * slope + tl.load(base + logit, logit < LOGITS, 0.0)


@triton.jit
def _store_carry(weights, logits, eps, iterations, STREAMS: tl.constexpr):
    place = 2 * STREAMS + tl.arange(0, STREAMS)[:, None] * STREAMS + tl.arange(0, STREAMS)[None, :]
    own = tl.sum(tl.where(place[:, :, None] == tl.arange(0, logits.shape[0]), logits[None, None, :], 0.0), 2)
    carry = tl.exp(own - tl.max(own, 1, keep_dims=True))
    carry = carry / tl.sum(carry, 1, keep_dims=True) + eps
    carry /= tl.sum(carry, 0, keep_dims=True) + eps
    for _ in range(iterations - 1):
        carry /= tl.sum(carry, 1, keep_dims=True) + eps
        carry /= tl.sum(carry, 0, keep_dims=True) + eps
    tl.store(weights + place, carry)


@triton.jit
def _mix_streams(
    streams, old_weights, parts, scale, base, gain, weights, out, data, scales,
    magnitude, eps, post_eps, norm_eps, iterations,
    HIDDEN: tl.constexpr, PADDED: tl.constexpr, STREAMS: tl.constexpr, DELAYED: tl.constexpr, OLD_WEIGHTS: tl.constexpr,
    LOGITS: tl.constexpr, PART: tl.constexpr, SPANS: tl.constexpr, PADDED_SPANS: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATIONS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    logit = tl.arange(0, PART)
    if LOGITS > 0:
        own_parts = parts + token * (SPANS * PART)
        logits = _logits(own_parts, scale, base, norm_eps, STREAMS, STREAMS * HIDDEN, LOGITS, PART, SPANS, PADDED_SPANS)
        gates = tl.where(logit < STREAMS, tl.sigmoid(logits) + eps, magnitude * tl.sigmoid(logits) + post_eps)
        if tl.program_id(1) == 1:
            tl.store(weights + token * LOGITS + logit, gates, (logit < LOGITS) & (logit < 2 * STREAMS))
            if 2 * STREAMS < LOGITS:
                _store_carry(weights + token * LOGITS, logits, eps, iterations, STREAMS)
            return

    columns = tl.arange(0, PADDED)
    inside = columns < HIDDEN
    total = tl.zeros((PADDED,), tl.float32)
    for stream in tl.static_range(1 if DELAYED and old_weights is None else STREAMS):
        values = tl.load(streams + (token * STREAMS + stream) * HIDDEN + columns, inside, 0.0).to(tl.float32)
        if not DELAYED:
            values *= tl.sum(tl.where(logit == stream, gates, 0.0))
        elif old_weights is not None:
            values *= tl.load(old_weights + token * OLD_WEIGHTS + stream)
        total += values
    normed = normalize(total.to(out.dtype.element_ty), tl.load(gain + columns, inside, 0.0), norm_eps, HIDDEN)
    tl.store(out + token * HIDDEN + columns, normed, inside)
    if ACTIVATIONS.quantized:
        store_quantized(normed, data, scales, token, 0, HIDDEN, GROUP, ACTIVATIONS)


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
    sizes = {"HIDDEN": hidden, "STREAMS": count, "LOGITS": logits, "PART": part}
    sizes["OLD_WEIGHTS"] = 0 if old_weights is None else old_weights.shape[1]
    block_m = 16 if runtime.bucket(tokens) <= _FEW_TOKENS else 32
    runtime.launch(
        _update_streams, (cdiv(tokens, block_m), spans), Tiles(num_stages=1),
        update, old, old_weights, matrix, values, parts, tokens,
        WHOLE=whole, BLOCK_M=block_m, BLOCK_K=_SPAN, launch_next_early=False, **sizes,
    )  # fmt: skip

    normed, buffers, activations, group = quantized_for_next(update.new_empty(tokens, hidden), feeds)
    runtime.launch(
        _mix_streams, (tokens, 2 if logits else 1), row_tiles(hidden),
        values, old_weights, parts, scale, base, gain, weights if logits else None, normed.values, *buffers,
        mixing.magnitude, mixing.eps, mixing.post_eps, mixing.norm_eps, mixing.sinkhorn_iterations,
        PADDED=padded(hidden, group), DELAYED=mixing.delayed, SPANS=spans, PADDED_SPANS=padded(spans),
        GROUP=group, ACTIVATIONS=activations, launch_next_early=tokens == 1 and not activations.quantized, **sizes,
    )  # fmt: skip
    return normed, Streams(values, weights)
