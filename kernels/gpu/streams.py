"""Hyper-connections, in two launches: update the streams and project them, then mix them.

Grid: first, tiles of tokens by spans of the hidden size; each span leaves its part of the projection and of the norm.
Second, tokens by spans again; each program adds those parts in one order, so all agree on the token's weights.
Tile: 16 tokens, so that they share a span of the float32 matrix, which is 16 times as large as a token's streams.
Bound: launch latency in decode. In prefill, memory: the streams are read twice and written once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import StreamMixing, Streams

_BLOCK_M = 16
_PROJECTED_SPAN = 128
_MIXED_SPAN = 2048


@triton.jit(do_not_specialize=["tokens"])
def _update_streams(
    update, old, post, matrix, new, parts, tokens,
    HIDDEN: tl.constexpr, STREAMS: tl.constexpr, LOGITS: tl.constexpr, PART: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A part is PART wide: the LOGITS, then the sum of squares."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    logit = tl.arange(0, PART)[None, :]
    inside = (token < tokens) & (columns < HIDDEN)[None, :]
    output = tl.load(update + token * HIDDEN + columns[None, :], inside, 0.0)
    logits = tl.zeros((BLOCK_M, PART), tl.float32)
    squares = tl.zeros((BLOCK_M, 1), tl.float32)
    for stream in tl.static_range(STREAMS):
        offsets = (token * STREAMS + stream) * HIDDEN + columns[None, :]
        values = output
        if old is not None:
            weight = tl.load(post + token * STREAMS + stream, token < tokens, 0.0)
            before = tl.load(old + offsets, inside, 0.0).to(tl.float32)
            values = (before + weight * output.to(tl.float32)).to(output.dtype)
        tl.store(new + offsets, values, inside)
        wide = values.to(tl.float32)
        tile = matrix + (logit * STREAMS + stream) * HIDDEN + columns[:, None]
        logits = dot(wide, tl.load(tile, (logit < LOGITS) & (columns < HIDDEN)[:, None], 0.0), logits)
        squares += tl.sum(wide * wide, 1, keep_dims=True)
    place = (token * tl.num_programs(1) + tl.program_id(1)) * PART + logit
    tl.store(parts + place, tl.where(logit == LOGITS, squares, logits), token < tokens)


@triton.jit
def _mix_streams(
    streams, parts, scale, base, mixed, post, magnitude, eps, norm_eps,
    HIDDEN: tl.constexpr, STREAMS: tl.constexpr, LOGITS: tl.constexpr, PART: tl.constexpr,
    SPANS: tl.constexpr, PADDED_SPANS: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    logit = tl.arange(0, PART)
    span = tl.arange(0, PADDED_SPANS)[:, None]
    sums = tl.sum(tl.load(parts + (token * SPANS + span) * PART + logit[None, :], span < SPANS, 0.0), 0)
    inverse_size = tl.rsqrt(tl.sum(tl.where(logit == LOGITS, sums, 0.0)) / (STREAMS * HIDDEN) + norm_eps)
    slope = tl.load(scale + logit // STREAMS, logit < LOGITS, 0.0)
    gates = tl.sigmoid(sums * inverse_size * slope + tl.load(base + logit, logit < LOGITS, 0.0))
    is_post = (logit >= STREAMS) & (logit < 2 * STREAMS)
    weights = tl.where(logit < LOGITS, magnitude * gates + eps, 0.0)
    tl.store(post + token * STREAMS + logit - STREAMS, weights, is_post & (tl.program_id(1) == 0))

    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N,), tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(streams + (token * STREAMS + stream) * HIDDEN + columns, columns < HIDDEN, 0.0)
        total += (tl.sum(tl.where(logit == stream, gates, 0.0)) + eps) * values.to(tl.float32)
    tl.store(mixed + token * HIDDEN + columns, total, columns < HIDDEN)


def mix_streams(
    runtime: Runtime, update: Tensor, streams: Streams | None, mixing: StreamMixing
) -> tuple[Tensor, Streams]:
    tokens, hidden = update.shape
    count = mixing.streams
    assert update.is_contiguous()
    new = Streams(update.new_empty(tokens, count * hidden), update.new_empty(tokens, count, dtype=torch.float32))
    mixed = torch.empty_like(update)
    spans = cdiv(hidden, _PROJECTED_SPAN)
    part = padded(2 * count + 1, 16)
    parts = new.post.new_empty(tokens, spans, part)
    logits = len(mixing.base)
    runtime.launch(
        _update_streams, (cdiv(tokens, _BLOCK_M), spans), Tiles(num_stages=1), update, *(streams or (None, None)),
        mixing.matrix, new.values, parts, tokens,
        HIDDEN=hidden, STREAMS=count, LOGITS=logits, PART=part, BLOCK_M=_BLOCK_M, BLOCK_K=_PROJECTED_SPAN,
    )  # fmt: skip
    runtime.launch(
        _mix_streams, (tokens, cdiv(hidden, _MIXED_SPAN)), Tiles(), new.values, parts, mixing.scale, mixing.base,
        mixed, new.post, mixing.magnitude, mixing.eps, mixing.norm_eps,
        HIDDEN=hidden, STREAMS=count, LOGITS=logits, PART=part, SPANS=spans, PADDED_SPANS=padded(spans),
        BLOCK_N=min(_MIXED_SPAN, padded(hidden)),
    )  # fmt: skip
    return mixed, new
