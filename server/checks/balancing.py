"""The choice of slots under `--enable-eplb`, against the reference. `calls.py` has the contract."""

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.balancing import SlotTable
from mlaserve.server.checks.calls import Outcome, Run
from mlaserve.server.checks.deviation import exactly


def assign_slots(run: Run, ids: Tensor, slots: SlotTable, first_row: int) -> Outcome:
    """Ranks that chose different copies would add an expert twice, or not at all, so nothing may differ."""
    beside = slots._replace(load=slots.load.clone())
    out = run(ids, slots, first_row)
    wanted = Ops.assign_slots(ids, beside, first_row)
    return out, exactly(torch.equal(out, wanted) and torch.equal(slots.load, beside.load))
