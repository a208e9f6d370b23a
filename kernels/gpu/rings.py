"""Finding a token's earlier ones in the step or in its ring, and writing rings. `reference/rings.py` has the rules.

Grid:   for the write, (tokens, rings). A token that a later one of its chunk would overwrite does nothing.
Tile:   a whole row.
Bound:  the latency of a few dependent loads: the row, its state slot, the values.
Why:    all of a step's reads of a ring have to come first. So this is a launch of its own, or part of a later one.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import TokenPlaces

PLACES = ["positions", "slots", "rows", "state_slots"]  # the arguments that are views at any offset


def place_arguments(places: TokenPlaces) -> tuple[Tensor | int, ...]:
    """`PLACES`, then the stride of the last."""
    return *places, places.state_slots.stride(0)


@triton.jit
def in_step(positions, rows, token, position, row, back):
    """Whether the token that lies `back` positions before this one is in the step too, as many places before it."""
    exists = token >= back
    same_row = tl.load(rows + token - back, exists, -1) == row
    return exists & same_row & (tl.load(positions + token - back, exists, 0) == position - back)


@triton.jit
def _keep(
    current, stride, ring, positions, slots, rows, state_slots, state_stride,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    later = token + LENGTH
    exists = later < tl.num_programs(0)
    overwritten = (tl.load(slots + later, exists, -1) >= 0) & (tl.load(rows + later, exists, -1) == row)
    overwritten &= tl.load(positions + later, exists, 0) == position + LENGTH
    if (tl.load(slots + token) >= 0) & ~overwritten:
        columns = tl.arange(0, PADDED)
        place = tl.load(state_slots + row * state_stride).to(tl.int64) * LENGTH + position % LENGTH
        values = tl.load(current + token * stride + columns, columns < WIDTH)
        tl.store(ring + place * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def keep_in_ring(
    number, places, first, first_stride, first_ring, second, second_stride, second_ring,
    FIRST: tl.constexpr, SECOND: tl.constexpr,
):  # fmt: skip
    """Axis 0 of the grid is the tokens. FIRST and SECOND are a ring's length, its width, and that padded."""
    if number == 0:
        _keep(first, first_stride, first_ring, *places, FIRST[0], FIRST[1], FIRST[2])
    elif second is not None:
        _keep(second, second_stride, second_ring, *places, SECOND[0], SECOND[1], SECOND[2])


def ring_arguments(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[list[Tensor | int | None], dict[str, Any]]:
    """Those of `keep_in_ring`, from `first` on, for up to two pairs."""
    assert len(pairs) <= 2 and all(ring.is_contiguous() for _, ring in pairs)
    arguments: list[Tensor | int | None] = [None] * 6
    sizes: dict[str, Any] = {"FIRST": None, "SECOND": None}
    for number, (name, (current, ring)) in enumerate(zip(list(sizes), pairs, strict=False)):
        arguments[3 * number : 3 * number + 3] = current, current.stride(0), ring
        sizes[name] = ring.shape[1], ring.shape[2], padded(ring.shape[2])
    return arguments, sizes


@triton.jit(do_not_specialize_on_alignment=PLACES)
def _keep_rows(
    positions, slots, rows, state_slots, state_stride,
    first, first_stride, first_ring, second, second_stride, second_ring,
    FIRST: tl.constexpr, SECOND: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    places = positions, slots, rows, state_slots, state_stride
    keep_in_ring(
        tl.program_id(1), places, first, first_stride, first_ring, second, second_stride, second_ring, FIRST, SECOND
    )


def keep_rows(runtime: Runtime, places: TokenPlaces, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    arguments, sizes = ring_arguments(pairs)
    runtime.launch(_keep_rows, (len(places.rows), len(pairs)), Tiles(), *place_arguments(places), *arguments, **sizes)
