"""Expert balancing: from the router's choices to slots, and the count of both.

Grid:   a program for each SPAN (token, choice) pairs.
Tile:   a pair a thread.
Layout: see `SlotTable`.
Bound:  latency: three loads, each of which waits for the one before.
Why:    integer atomics give the same counts in any order, and nothing in the step waits for them.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.reference.balancing import GOLDEN, SlotTable
from mlaserve.kernels.tuning import Tiles

_SPAN = 256


@triton.jit(do_not_specialize=["pairs", "first_row", "experts"])
def _assign_slots(
    ids, table, load, out, pairs, first_row, experts,
    CHOICES: tl.constexpr, MULTIPLIER: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    pair = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    expert = tl.load(ids + pair, pair < pairs, -1)
    real = expert >= 0
    expert = tl.maximum(expert, 0)
    start = tl.load(table + expert)
    copies = tl.load(table + expert + 1) - start
    fraction = ((first_row + pair // CHOICES) * MULTIPLIER & 0xFFFF).to(tl.int32)
    slot = tl.load(table + (experts + 1 + start + (fraction * copies >> 16)))
    tl.store(out + pair, tl.where(real, slot, -1), pair < pairs)
    tl.atomic_add(load + expert, 1, real, sem="relaxed")
    tl.atomic_add(load + (experts + slot), 1, real, sem="relaxed")


def assign_slots(runtime: Runtime, ids: Tensor, slots: SlotTable, first_row: int) -> Tensor:
    assert ids.is_contiguous()
    out = runtime.new_indices(ids, *ids.shape)
    runtime.launch(
        _assign_slots, (cdiv(ids.numel(), _SPAN),), Tiles(num_warps=4),
        ids, slots.table, slots.load, out, ids.numel(), first_row, slots.experts,
        CHOICES=ids.shape[1], MULTIPLIER=GOLDEN, SPAN=_SPAN,
    )  # fmt: skip
    return out
