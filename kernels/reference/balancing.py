"""Expert balancing: from the router's choices to the slots that hold those experts, and the count of both."""

from typing import NamedTuple

import torch
from torch import Tensor

# A token's row, times the golden ratio, modulo 1, in 16 bits. Unlike the row modulo the number of copies, that also
# spreads the first rows of equal sections, which are the only real ones while there are few requests.
GOLDEN = 40503


class SlotTable(NamedTuple):
    """One layer's. Graphs read and write these tensors, so they only ever change in place."""

    experts: int
    table: Tensor  # int32: the slots in the order of their experts; before them, the experts + 1 bounds of those runs
    load: Tensor  # int32 [experts + slots]: the tokens that each has got


def assign_slots(ids: Tensor, slots: SlotTable, first_row: int) -> Tensor:
    """For each of `ids` [tokens, choices], a slot that holds that expert. Adds them to the load.

    Padding stays -1, and is not counted. The copy depends only on the token's row, so all ranks choose alike.
    """
    bounds, listed = slots.table.long().tensor_split([slots.experts + 1])
    real = ids >= 0
    experts = ids.long().clamp(min=0)
    fraction = (first_row + torch.arange(len(ids), device=ids.device)[:, None]) * GOLDEN % 2**16
    chosen = listed[bounds[experts] + (fraction * bounds.diff()[experts] >> 16)]
    slots.load.add_(torch.cat([experts[real], slots.experts + chosen[real]]).bincount(minlength=len(slots.load)))
    return torch.where(real, chosen, -1).int()
