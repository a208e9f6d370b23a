"""Rings: a request's last tokens in its state slot, by position. A ring is [state slots, length, width].

A chunk may be longer than a ring. So a step reads its own tokens where they were computed, reads only earlier ones
from the ring, and writes the ring last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlaserve.kernels.types import TokenPlaces


def recall(current: Tensor, ring: Tensor, places: TokenPlaces, tokens: Tensor, back: Tensor) -> Tensor:
    """[tokens, back, width]: the rows that lie so many positions before each of `tokens`. Zero before position 0.

    `current` has a row for each token of the step.
    """
    rows = places.rows[tokens, None]
    positions = places.positions[tokens, None] - back
    neighbours = tokens[:, None] - back
    nearest = neighbours.clamp(min=0)
    in_step = (neighbours >= 0) & (places.rows[nearest] == rows) & (places.positions[nearest] == positions)
    kept = ring[places.state_slots[rows], positions % ring.shape[1]]
    return torch.where(in_step[..., None], current[nearest], kept).masked_fill_(positions[..., None] < 0, 0)


def kept_tokens(places: TokenPlaces, length: int) -> Tensor:
    """Those of the step's tokens that a ring of `length` ends up holding."""
    writes = places.slots >= 0
    same_row = places.rows[length:] == places.rows[:-length]
    overwritten = writes[length:] & same_row & (places.positions[length:] == places.positions[:-length] + length)
    writes[: len(overwritten)] &= ~overwritten
    return writes.nonzero()[:, 0]


def keep_rows(places: TokenPlaces, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """For one or two pairs of the step's rows [tokens, width] and a ring: write the former into the latter."""
    for current, ring in pairs:
        tokens = kept_tokens(places, ring.shape[1])
        ring[places.state_slots[places.rows[tokens]], places.positions[tokens] % ring.shape[1]] = current[tokens]
