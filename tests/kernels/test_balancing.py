"""From experts to slots, against a table that is written out by hand."""

import pytest
import torch

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.balancing import SlotTable
from support.compare import ints

HELD = [2, 0, 4, 2, 1, 3, 2, 4]  # the expert in each slot
TABLE = [0, 1, 2, 5, 6, 8, *(1, 4, 0, 3, 6, 5, 2, 7)]


def new_table():
    return SlotTable(5, ints(TABLE), torch.zeros(5 + len(HELD), dtype=torch.int32))


@pytest.mark.parametrize(("tokens", "first_row"), [(1, 0), (200, 70_000)])
def test_each_choice_gets_a_slot_of_its_expert_and_only_real_ones_count(tokens, first_row, ops):
    ids = torch.rand(tokens, 5).topk(3).indices.int()
    ids[3::4] = -1
    table = new_table()
    for _ in range(2):
        slots = ops.assign_slots(ids, table, first_row)
    assert torch.equal(ints([*HELD, -1])[slots], ids)
    assert torch.equal(slots, Ops.assign_slots(ids, new_table(), first_row))
    by_expert = [2 * int((ids == expert).sum()) for expert in range(5)]
    assert table.load.tolist() == by_expert + [2 * int((slots == slot).sum()) for slot in range(len(HELD))]


@pytest.mark.parametrize("section", [1, 2, 6, 16, 48])
def test_copies_share_the_tokens_also_where_only_each_sections_first_is_real(section):
    ids = torch.full((60, section, 1), -1, dtype=torch.int32)
    ids[:, 0] = 2
    table = new_table()
    Ops.assign_slots(ids.flatten(0, 1), table, 0)
    assert all(16 <= table.load[5 + slot] <= 24 for slot in (0, 3, 6))
