"""Finding the requests' runs among a step's tokens, and how programs find theirs."""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.rings import PLACES, place_arguments
from mlaserve.kernels.gpu.runtime import Runtime, pdl_wait
from mlaserve.kernels.reference.kda import Sequences
from mlaserve.kernels.tuning import Tiles
from mlaserve.kernels.types import TokenPlaces

_BLOCK = 1024


@triton.jit
def _owners(rows, slots, token, low, high):
    """Each token's row; -1 if it writes no state, or lies outside the bounds."""
    inside = (token >= low) & (token < high)
    return tl.where(tl.load(slots + token, inside, -1) >= 0, tl.load(rows + token, inside, -1), -1)


@triton.jit(do_not_specialize=["tokens", "count", "width"], do_not_specialize_on_alignment=[*PLACES, "decoding"])
def _plan_sequences(
    positions, slots, rows, state_slots, state_stride, decoding, spans, tokens, count, width,
    DECODE_LEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program, since a run's number is the count of those before it."""
    pdl_wait(PDL)
    edge = tl.minimum(tl.load(decoding) * DECODE_LEN, tokens)
    low = tl.where(width > 0, 0, edge)
    high = tl.where(width > 0, edge, tokens)
    found = 0
    for start in range(low, high, BLOCK):
        token = start + tl.arange(0, BLOCK)
        row = _owners(rows, slots, token, low, high)
        begins = (row >= 0) & (row != _owners(rows, slots, token - 1, low, high))
        ends = (row >= 0) & (row != _owners(rows, slots, token + 1, low, high))
        number = found + tl.cumsum(begins.to(tl.int32), 0) - 1
        found += tl.sum(begins.to(tl.int32))
        begins &= number < count
        span = spans + number * 4
        tl.store(span, token, begins)
        tl.store(span + 1, token + 1, ends & (number < count))
        tl.store(span + 2, tl.load(positions + token, begins), begins)
        tl.store(span + 3, tl.load(state_slots + row * state_stride, begins), begins)
    for start in range(found * 4, count * 4, BLOCK):
        field = start + tl.arange(0, BLOCK)
        tl.store(spans + field, tl.where(field % 4 < 2, tokens, 0), field < count * 4)


def plan_sequences(
    runtime: Runtime, places: TokenPlaces, decoding: Tensor, decode_len: int, count: int, chunks: bool
) -> Sequences:
    spans = places.rows.new_empty(count, 4)
    width = 0 if chunks else decode_len
    runtime.launch(
        _plan_sequences, (min(count, 1),), Tiles(num_stages=1), *place_arguments(places), decoding, spans,
        len(places.rows), count, width, DECODE_LEN=decode_len, BLOCK=_BLOCK,
    )  # fmt: skip
    return Sequences(spans, width)


@triton.jit
def load_span(spans, sequence):
    """Its first token, its length, its first position and its state slot."""
    span = spans + sequence * 4
    first = tl.load(span)
    return first.to(tl.int64), tl.load(span + 1) - first, tl.load(span + 2), tl.load(span + 3).to(tl.int64)


def count_tiles(tokens: int, sequences: Sequences, tile: int) -> int:
    """Enough for any lengths. Sequence s owns the tiles from (its first token // tile + s) on."""
    return tokens // tile + len(sequences.spans)


@triton.jit
def find_tile(spans, count, tile, BLOCK_M: tl.constexpr):
    """The tile's sequence, and its first token in that. A spare tile's is negative, or past the sequence's end."""
    low = 0
    high = count
    while low + 1 < high:
        middle = (low + high) // 2
        reached = tl.load(spans + middle * 4) // BLOCK_M + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, (tile - tl.load(spans + low * 4) // BLOCK_M - low) * BLOCK_M
