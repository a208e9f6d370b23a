"""The short convolution, with SiLU.

Grid: tiles of a sequence's tokens, by spans of the channels. A decode row is one tile.
Only a sequence's first tile reads the ring, so that program also refills it, from the sequence's end.
Bound: memory in prefill, where the taps' shifted reads hit the cache. Launch latency in decode.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.kda.sequences import count_tiles, find_tile, load_span
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.reference.kda import Sequences
from mlaserve.kernels.tuning import Tiles, padded

_TILES = Tiles(block_m=16, block_n=256, num_stages=1)  # tokens of a chunk; channels


@triton.jit(do_not_specialize=["count"])
def _short_conv(
    x, weight, ring, spans, out, x_stride, out_stride, count,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, KEPT: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """KEPT is a power of two, and no less than the number of a sequence's tokens that go into the ring."""
    pdl_wait(PDL)
    sequence = tl.program_id(0)
    corner = 0
    if RAGGED:
        sequence, corner = find_tile(spans, count, sequence, BLOCK_M)
    first, length, position, slot = load_span(spans, sequence)
    if (corner < 0) | (corner >= length):
        return
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = channel < CHANNELS
    index = corner + tl.arange(0, BLOCK_M)[:, None]
    present = (index < length) & inside
    x += first * x_stride
    ring += slot * (RING * CHANNELS)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tap in tl.static_range(TAPS):
        source = index - (TAPS - 1 - tap)
        values = tl.load(x + source.to(tl.int64) * x_stride + channel, present & (source >= 0), 0.0)
        if tap < TAPS - 1:
            is_old = (source < 0) & (position + source >= 0)
            old = tl.load(ring + (position + source) % RING * CHANNELS + channel, present & is_old, 0.0)
            values = tl.where(is_old, old, values)
        factor = tl.load(weight + tap * CHANNELS + channel, inside, 0.0).to(tl.float32)
        total = tl.fma(values.to(tl.float32), factor.broadcast_to(BLOCK_M, BLOCK_N), total)  # alike in all variants
    tl.store(out + (first + index) * out_stride + channel, total * tl.sigmoid(total), present)

    if corner == 0:
        tl.debug_barrier()  # other warps may still be reading the entries that are overwritten
        back = tl.arange(0, KEPT)[:, None]
        latest = length - 1 - back
        kept = (back < RING) & (latest >= 0) & inside
        newest = tl.load(x + latest.to(tl.int64) * x_stride + channel, kept)
        tl.store(ring + (position + latest) % RING * CHANNELS + channel, newest, kept)


def short_conv(runtime: Runtime, x: Tensor, weight: Tensor, ring: Tensor, sequences: Sequences, out: Tensor) -> None:
    taps, channels = weight.shape
    size = ring.shape[1]
    width = sequences.width
    count = len(sequences.spans)
    assert weight.is_contiguous() and ring.is_contiguous() and x.stride(1) == out.stride(1) == 1
    assert taps - 1 <= _TILES.block_m and size >= taps - 1 + max(width - 1, 0)
    tiles = count if width or not count else count_tiles(len(x), sequences, _TILES.block_m)
    runtime.launch(
        _short_conv, (tiles, cdiv(channels, _TILES.block_n)), _TILES, x, weight, ring, sequences.spans, out,
        x.stride(0), out.stride(0), count,
        CHANNELS=channels, TAPS=taps, RING=size, KEPT=padded(width or size), RAGGED=not width,
        BLOCK_M=padded(width or _TILES.block_m), BLOCK_N=_TILES.block_n, launch_next_early=len(x) == width == 1,
    )  # fmt: skip
