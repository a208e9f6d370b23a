"""The two ends of a step: from the table of requests to tokens, and back.

Grid:   a program a request.
Tile:   its pending tokens: the last sampled one, and the drafts.
Layout: `Requests` and `TokenInputs`.
Bound:  the latency of a few dependent loads.
Why:    lengths and tokens stay on the device, so the next step is launched before the host has seen this one's.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.runtime import Runtime, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Requests, TokenInputs


@triton.jit(do_not_specialize=["draft"], do_not_specialize_on_alignment=["rows", "ids", "positions", "slots", "owners"])
def _gather(
    pages, length, pending, integers, rows, ids, positions, slots, owners, blocks, draft, table_row,
    PENDING: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    index = tl.program_id(0)
    offset = tl.arange(0, PADDED)
    row = tl.load(rows + index)
    real = row >= 0
    inside = offset < WIDTH
    limit = tl.load(integers + row * t.INTEGERS + t.LIMIT, real, 0)
    start = tl.where(real, tl.load(length + row, real, 0) + tl.maximum(draft - 1, 0), 0)
    position = tl.maximum(tl.minimum(start + offset, limit - 1), 0)
    writes = inside & (start + offset < limit)
    slot = tl.load(pages + row * table_row + position // PAGE, writes, 0) * PAGE + position % PAGE
    token = index * WIDTH + offset
    tl.store(ids + token, tl.load(pending + row * PENDING + draft + offset, real & inside, 0), inside)
    tl.store(positions + token, position, inside)
    tl.store(slots + token, tl.where(writes, slot, -1), inside)
    tl.store(owners + token, row, inside)
    field = tl.arange(0, t.BLOCK_FIELDS)
    block = tl.where(field == t.ROW, tl.maximum(row, 0), tl.where(field == t.FIRST, index * WIDTH, 0))
    block = tl.where((field == t.TOKENS) & real, WIDTH, tl.where(field == t.POSITION, start, block))
    tl.store(blocks + index * t.BLOCK_FIELDS + field, tl.where(field == t.END, tl.minimum(start + WIDTH, limit), block))


def gather(runtime: Runtime, table: Requests, rows: Tensor, page_size: int, draft: int, inputs: TokenInputs) -> Tensor:
    pending = table.pending.shape[1]
    width = 1 if draft else pending
    blocks = rows.new_empty(len(rows), t.BLOCK_FIELDS)
    runtime.launch(
        _gather, (len(rows),), Tiles(num_warps=1), table.pages, table.length, table.pending, table.integers, rows,
        *inputs, blocks, draft, table.pages.stride(0),
        PENDING=pending, WIDTH=width, PADDED=padded(width), PAGE=page_size,
    )  # fmt: skip
    return blocks


@triton.jit(do_not_specialize_on_alignment=["rows", "decoding"])
def _commit(
    length, pending, integers, token_stats, rows, sampled, out, decoding, vocabulary,
    WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    index = tl.program_id(0)
    row = tl.load(rows + index).to(tl.int64)
    decoding = tl.load(decoding)
    real = row >= 0
    first = index + tl.minimum(index, decoding) * (WIDTH - 1)
    integers = integers + row * t.INTEGERS
    out = out + index * (t.KEPT_TOKENS + WIDTH)
    marked = tl.load(integers + t.HAS_STATS, real, 0) != 0
    verifies = (index < decoding) & (tl.load(integers + t.MASKED, real, 0) == 0)
    going = real
    kept = 0
    last = 0
    for offset in tl.static_range(WIDTH):
        if offset > 0:
            going &= verifies & (last != t.FAULT) & (tl.load(pending + row * WIDTH + offset, real, 0) == last)
        token = tl.load(sampled + first + offset, going, 0)
        tl.store(out + t.KEPT_TOKENS + offset, token)
        counted = going & marked & (token != t.FAULT)
        mark = tl.load(token_stats + row * vocabulary + token, counted, 0)
        tl.store(
            token_stats + row * vocabulary + token,
            mark + (1 << t.COUNT_SHIFT),
            counted & (mark >> t.COUNT_SHIFT < t.COUNT_MOST),
        )
        tl.debug_barrier()  # the next token may be the same one
        kept = kept + going.to(tl.int32)
        last = tl.where(going, token, last)
    tl.store(out + t.KEPT_COUNT, kept)
    tl.store(out + t.KEPT_LAST, tl.where(real, first + kept - 1, 0))
    tl.store(
        length + row, tl.minimum(tl.load(length + row, real, 0) + kept, tl.load(integers + t.LIMIT, real, 0)), real
    )
    tl.store(pending + row * WIDTH, last, real)


def commit(runtime: Runtime, table: Requests, rows: Tensor, decoding: Tensor, sampled: Tensor) -> Tensor:
    width = table.pending.shape[1]
    out = runtime.new_indices(rows, len(rows), t.KEPT_TOKENS + width)
    runtime.launch(
        _commit, (len(rows),), Tiles(num_warps=1), table.length, table.pending, table.integers, table.token_stats, rows,
        sampled, out, decoding, table.token_stats.shape[1], WIDTH=width,
    )  # fmt: skip
    return out
