"""How the programs of ragged attention find their queries."""

import triton
import triton.language as tl

from mlaserve.kernels.gpu.runtime import cdiv


def count_programs(tokens: int, segments: int, heads: int, tile: int) -> tuple[int, int]:
    """The grid, and the tiles of one head. Segment s owns those from (its first query // tile + s) on."""
    tiles = tokens // tile + segments
    return cdiv(heads, 8) * 8 * tiles, tiles


@triton.jit
def find_queries(number, segments, count, tiles, BLOCK_M: tl.constexpr, GROUP: tl.constexpr = 8):
    """The head, the segment, its four fields and the tile's first query in it. Head or query may be past the last.

    GROUP heads go at a time, so that their keys stay cached. With eight, each keeps to one die. Long tiles go first.
    """
    head = number // (GROUP * tiles) * GROUP + number % GROUP
    tile = tiles - 1 - number // GROUP % tiles
    low = 0
    high = count
    while low + 1 < high:
        middle = (low + high) // 2
        reached = tl.load(segments + middle * 4) // BLOCK_M + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    entry = segments + low * 4
    first = tl.load(entry)
    tokens = tl.load(entry + 1)
    corner = (tile - first // BLOCK_M - low) * BLOCK_M
    return (
        head,
        low,
        first,
        tokens,
        tl.load(entry + 2).to(tl.int64),
        tl.load(entry + 3),
        tl.where(corner < 0, tokens, corner),
    )
