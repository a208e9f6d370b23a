"""The gated MLP of dense layers and shared experts."""

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.batch import Batch
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.formats.base import Matrix
from mlaserve.models.mesh import RankGroup


def gate_up_parts(module: str, hidden: int, width: int, units: range) -> list[Matrix]:
    return [Matrix(f"{module}.{name}", width, hidden, own_rows=units) for name in ("gate_proj", "up_proj")]


def down_part(module: str, hidden: int, width: int, units: range) -> Matrix:
    return Matrix(f"{module}.down_proj", hidden, width, own_columns=units, gain=OUTPUT_GAIN)


class Mlp:
    def __init__(self, build: Builder, module: str, width: int, group: RankGroup) -> None:
        hidden = build.config.hidden_size
        units = build.width_share(width, group, f"{module}.down_proj")
        self.gate_up = build.linear(*gate_up_parts(module, hidden, width, units))
        self.down = build.linear(down_part(module, hidden, width, units))

    @property
    def first_weight(self) -> Weight | None:
        return self.gate_up.weight

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        if not self.gate_up.weight.rows:  # more ranks than units
            return torch.zeros_like(x.values)
        return self.down(Activations(self.gate_up(x, gated=True)))
