"""Sampling without a sort.

A first kernel, wide over the vocabulary, adjusts the logits and finds each span's Gumbel winner. A
second picks the overall winner, which is the answer unless a filter excludes it. In that case it
looks again among the tokens that the filters keep, under the same noise, so the result is exact.

Without a filter, the second kernel needs only the spans' winners. So ranks that each have a share of the vocabulary
can gather those, and not the logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, ordered_bits, pdl_wait
from mlaserve.kernels.reference.sampling import Share
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Requests

_SPAN = 2048
_SWEEP = 8192  # logits that the second kernel reads at a time

# What the first kernel notes of each span.
_BEST_NOISY = tl.constexpr(0)
_BEST_LOGIT = tl.constexpr(1)
_WINNER = tl.constexpr(2)  # the bits of an int32
_TOP_FIELDS = tl.constexpr(3)


@triton.jit
def _mix(x):
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _noise(integers, position, tokens):
    low = tl.load(integers + t.SEED_LOW).to(tl.uint32)
    high = tl.load(integers + t.SEED_HIGH).to(tl.uint32)
    first = _mix(_mix(low ^ 0x3C6EF372) + position.to(tl.uint32))
    second = _mix(_mix(high ^ 0x510E527F) ^ _mix(first + low))
    uniform = tl.minimum(
        (_mix(_mix(tokens.to(tl.uint32) ^ first) + second).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24
    )
    # Small draws are the ones that win, and there 1 - uniform has lost their digits.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))


@triton.jit
def _best(values, tokens):
    """The largest value, and the first token that has it."""
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, tokens, 2**31 - 1))


@triton.jit
def _is_filtered(integers, floats):
    cut = (tl.load(integers + t.TOP_K) > 0) | (tl.load(floats + t.TOP_P) < 1) | (tl.load(floats + t.MIN_P) > 0)
    return cut & (tl.load(floats + t.TEMPERATURE) > 0)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["rows", "positions"])
def _adjust(
    logits, rows, positions, length, pending, integers, floats, token_stats, biases, allowed, adjusted, tops, winners,
    vocabulary, first, held, stride, bias_slots, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Biases, penalties, the grammar's mask, the temperature and the noise.

    Grid:   (samples, spans of the vocabulary).
    Tile:   SPAN logits.
    Layout: `logits` are those of `held` tokens, from `first` on if that is given. Only a filter needs `adjusted`.
            `tops` is [samples, spans, _TOP_FIELDS], and `winners` is the same memory as int32.
    Bound:  reading the logits.
    Why:    a row alone would keep one processor busy, and its spans fill the chip.
    """
    pdl_wait(PDL)
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index).to(tl.int64)
    position = tl.load(positions + index)
    if row < 0:
        return
    integers = integers + row * t.INTEGERS
    floats = floats + row * t.FLOATS
    tokens = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = tokens < held
    x = tl.load(logits + index * stride + tokens, inside, 0.0).to(tl.float32)
    if first is not None:
        tokens += first
    broken = tl.min((tl.abs(x) < float("inf")).to(tl.int32)) == 0
    if tl.load(integers + t.HAS_STATS) != 0:
        mark = tl.load(token_stats + row * vocabulary + tokens, inside, 0)
        slot = mark >> t.BIAS_SHIFT & t.BIAS_MASK
        count = mark >> t.COUNT_SHIFT
        for draft in range(1, WIDTH):
            earlier = tl.load(pending + row * WIDTH + draft, draft <= position - tl.load(length + row), -1)
            count += (tokens == earlier).to(tl.int32)
        x += tl.load(biases + row * bias_slots + slot - 1, slot > 0, 0.0)
        repetition = tl.load(floats + t.REPETITION)
        x = tl.where((count > 0) | (mark & t.IN_PROMPT > 0), tl.where(x > 0, x / repetition, x * repetition), x)
        x -= tl.load(floats + t.FREQUENCY) * count + tl.where(count > 0, tl.load(floats + t.PRESENCE), 0.0)
        banned = (mark & t.IS_STOP > 0) & (position + 1 < tl.load(integers + t.MIN_LENGTH))
        x = tl.where(banned, -2e30, tl.clamp(x, -1e30, 1e30))
    if tl.load(integers + t.MASKED) != 0:
        words = tl.load(allowed + row * tl.cdiv(vocabulary, 32) + tokens // 32, inside, 0)
        x = tl.where(words >> tokens % 32 & 1 > 0, x, -float("inf"))
    x = tl.where(inside, x, -float("inf"))
    span = index * tl.num_programs(1) + tl.program_id(1)
    temperature = tl.load(floats + t.TEMPERATURE)
    if temperature > 0:
        x /= temperature
        if adjusted is None:
            broken |= _is_filtered(integers, floats)
        elif _is_filtered(integers, floats):
            tl.store(adjusted + index * vocabulary + tokens, x, inside)
            tl.store(tops + _TOP_FIELDS * span + _BEST_LOGIT, tl.max(x))
        x += _noise(integers, position, tokens)
    top, winner = _best(x, tokens)
    tl.store(tops + _TOP_FIELDS * span + _BEST_NOISY, top)
    tl.store(winners + _TOP_FIELDS * span + _WINNER, tl.where(broken, t.FAULT, winner))


@triton.jit
def _masses(x, vocabulary, top, floor, level, SWEEP: tl.constexpr):
    """The mass of the logits from `floor` up, and of those above `level`."""
    kept = tl.zeros((SWEEP,), tl.float32)
    above = tl.zeros((SWEEP,), tl.float32)
    for start in tl.range(0, vocabulary, SWEEP, num_stages=2):
        tokens = start + tl.arange(0, SWEEP)
        values = tl.load(x + tokens, tokens < vocabulary, -float("inf"))
        mass = tl.exp(values - top)
        kept += tl.where(values >= floor, mass, 0.0)
        above += tl.where(values > level, mass, 0.0)
    return tl.sum(kept), tl.sum(above)


@triton.jit
def _winner_from(x, vocabulary, least, integers, position, SWEEP: tl.constexpr):
    """The Gumbel winner among the logits whose ordered bits are at least `least`."""
    best = tl.full((SWEEP,), -float("inf"), tl.float32)
    winner = tl.zeros((SWEEP,), tl.int32)
    for start in tl.range(0, vocabulary, SWEEP, num_stages=2):
        tokens = start + tl.arange(0, SWEEP)
        values = tl.load(x + tokens, tokens < vocabulary, -float("inf"))
        noisy = tl.where(
            ordered_bits(values + 0.0) >= least, values + _noise(integers, position, tokens), -float("inf")
        )
        winner = tl.where(noisy > best, tokens, winner)
        best = tl.maximum(best, noisy)
    _, token = _best(best, winner)
    return token


@triton.jit
def _kth_largest(x, vocabulary, k, SWEEP: tl.constexpr):
    """A floor that keeps the k largest logits and their ties, by bisection on the ordered bits."""
    low = tl.full((), -0x7F800001, tl.int64)  # -inf
    high = tl.full((), 0x7F800000, tl.int64)  # inf
    while low + 1 < high:
        middle = (low + high) >> 1
        found = tl.zeros((SWEEP,), tl.int32)
        for start in tl.range(0, vocabulary, SWEEP, num_stages=2):
            tokens = start + tl.arange(0, SWEEP)
            values = tl.load(x + tokens, tokens < vocabulary, -float("inf"))
            found += (ordered_bits(values + 0.0) >= middle.to(tl.int32)).to(tl.int32)
        count = tl.sum(found)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return ordered_bits(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _filtered_winner(x, token, top, vocabulary, integers, floats, position, SWEEP: tl.constexpr):
    """`token`, if the filters keep it. `top` is the largest of the logits `x`."""
    min_p = tl.load(floats + t.MIN_P)
    top_p = tl.load(floats + t.TOP_P)
    top_k = tl.load(integers + t.TOP_K)
    floor = tl.where(min_p > 0, top + tl.log(tl.maximum(min_p, 1e-37)), -float("inf"))
    if top_k > 0:
        floor = tl.maximum(floor, _kth_largest(x, vocabulary, top_k, SWEEP))
    if tl.load(x + token) < floor:
        token = _winner_from(x, vocabulary, ordered_bits(floor + 0.0), integers, position, SWEEP)
    # A token is in the nucleus if the mass above it is short of top_p. If not, the nucleus lies above it.
    doubtful = top_p < 1
    while doubtful:
        level = tl.load(x + token)
        kept, above = _masses(x, vocabulary, top, floor, level, SWEEP)
        doubtful = (above >= top_p * kept) & (level < top)
        if doubtful:
            token = _winner_from(x, vocabulary, ordered_bits(level + 0.0) + 1, integers, position, SWEEP)
    return token


@triton.jit(do_not_specialize_on_alignment=["rows", "positions"])
def _choose(
    rows, positions, integers, floats, adjusted, tops, winners, out, vocabulary, spans,
    RANKS: tl.constexpr, SPANS: tl.constexpr, SWEEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The best of the spans' winners, under top-k, top-p and min-p.

    Grid:   a program a sample.
    Tile:   all spans' winners; under a filter, SWEEP logits at a time.
    Layout: as `_adjust` leaves it, for one rank after the other.
    Bound:  under a filter, the sweeps over a row in the L2 cache: up to 32 for top-k, and a few for top-p.
    Why:    most winners pass the filters, and a check is much cheaper than a sort.
    """
    pdl_wait(PDL)
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index)
    position = tl.load(positions + index)
    token = 0
    if row >= 0:
        integers = integers + row * t.INTEGERS
        floats = floats + row * t.FLOATS
        lanes = tl.arange(0, SPANS)
        span = (lanes // spans * tl.num_programs(0) + index) * spans + lanes % spans
        inside = lanes < RANKS * spans
        candidates = tl.load(winners + _TOP_FIELDS * span + _WINNER, inside, 2**31 - 1)
        token = _best(tl.load(tops + _TOP_FIELDS * span + _BEST_NOISY, inside, -float("inf")), candidates)[1]
        if (tl.min(candidates) == t.FAULT) | (token >= vocabulary):
            token = t.FAULT
        elif adjusted is not None and _is_filtered(integers, floats):
            top = tl.max(tl.load(tops + _TOP_FIELDS * span + _BEST_LOGIT, inside, -float("inf")))
            x = adjusted + index * vocabulary
            token = _filtered_winner(x, token, top, vocabulary, integers, floats, position, SWEEP)
    tl.store(out + index, token)


def sample(
    runtime: Runtime, logits: Tensor, table: Requests, rows: Tensor, positions: Tensor, share: Share | None = None
) -> Tensor:
    count, held = logits.shape
    vocabulary = table.token_stats.shape[1] if share else held
    spans = cdiv(share.section if share else held, _SPAN)
    adjusted = None if share else logits.new_empty((count, vocabulary), dtype=torch.float32)
    tops = logits.new_empty((1, count, spans, _TOP_FIELDS.value), dtype=torch.float32)
    out = runtime.new_indices(rows, count)
    runtime.launch(
        _adjust, (count, spans), Tiles(), logits, rows, positions, table.length, table.pending, table.integers,
        table.floats, table.token_stats, table.biases, table.allowed, adjusted, tops, tops.view(torch.int32),
        vocabulary, share.first if share else None, held, logits.stride(0), table.biases.shape[1],
        WIDTH=table.pending.shape[1], SPAN=_SPAN,
    )  # fmt: skip
    if share:
        tops = share.all_gather(tops)
    runtime.launch(
        _choose, (count,), Tiles(num_warps=4 if share else 16),
        rows, positions, table.integers, table.floats, adjusted, tops, tops.view(torch.int32), out, vocabulary, spans,
        RANKS=len(tops), SPANS=padded(len(tops) * spans), SWEEP=min(_SWEEP, padded(vocabulary)),
    )  # fmt: skip
    return out
