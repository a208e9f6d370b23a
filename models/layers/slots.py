"""What a mixture of experts gains under `--enable-eplb`: a table between its router and its experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from mlaserve.kernels.reference.balancing import SlotTable
from mlaserve.models.builder import Builder
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import Matrix
from mlaserve.models.placement import Placement


class ExpertSlots:
    """To all that follows `assign`, a slot's number is an expert's id."""

    def __init__(self, build: Builder, experts: int) -> None:
        self._ops = build.ops
        self._mesh = build.mesh
        self.placement = Placement(experts, build.mesh.layout)
        table = torch.from_numpy(self.placement.table()).to(build.device, copy=True)
        self.on_device = SlotTable(experts, table, table.new_zeros(experts + self.placement.slots))

    def expert_in(self, slot: int) -> int:
        return int(self.placement.held[slot])

    def assign(self, ids: Tensor) -> Tensor:
        """Under all-to-all a rank routes its own section of the tokens, and otherwise all of them."""
        first_row = self._mesh.world.index * len(ids) if self._mesh.layout.all_to_all else 0
        return self._ops.assign_slots(ids, self.on_device, first_row)

    def require_one_format(self, build: Builder, matrices: Callable[[int], tuple[list[Matrix], Matrix]]) -> None:
        """Any expert may come to lie in any slot. Without a checkpoint, a rank's first expert sets its format."""
        placement = self.placement
        firsts = [self.expert_in(own.start) for own in placement.shares if own]

        def formats(expert: int) -> dict[str, str]:
            gate_up, down = matrices(expert)
            return {part.module: build.format_of(part.module) for part in (*gate_up, down)}

        usual = list(formats(0).values())
        for expert in range(placement.experts) if build.headers else firsts:
            for (module, found), wanted in zip(formats(expert).items(), usual, strict=True):
                if found != wanted:
                    raise ConfigError(
                        f"--enable-eplb needs a layer's experts in one format, but {module} is {found}, not {wanted}"
                    )
