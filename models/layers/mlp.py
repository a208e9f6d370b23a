"""The gated MLP of dense layers and shared experts."""

import torch
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.batch import Batch
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.config import MlpNames
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import FeedForward, Site
from mlaserve.models.mesh import RankGroup
from mlaserve.models.specs import DenseMlp


def gate_up_parts(module: str, names: MlpNames, hidden: int, width: int, units: range) -> list[Matrix]:
    return [Matrix(f"{module}.{name}", width, hidden, own_rows=units) for name in (names.gate, names.up)]


def down_part(module: str, names: MlpNames, hidden: int, width: int, units: range) -> Matrix:
    return Matrix(f"{module}.{names.down}", hidden, width, own_columns=units, gain=OUTPUT_GAIN)


class Mlp(FeedForward):
    def __init__(self, build: Builder, module: str, width: int, group: RankGroup, limit: Limit = None) -> None:
        config = build.config
        self.limit = limit
        units = build.width_share(width, group, f"{module}.{config.names.down}")
        shape = module, config.names.in_mlp, config.hidden_size, width, units
        self.gate_up = build.linear(*gate_up_parts(*shape))
        self.down = build.linear(down_part(*shape))

    @property
    def first_weight(self) -> Weight | None:
        return self.gate_up.weight

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        if not self.gate_up.weight.rows:  # more ranks than units
            return torch.zeros_like(x.values)
        return self.down(Activations(self.gate_up(x, gated=True, swiglu_limit=self.limit)))


def dense_mlp(build: Builder, spec: DenseMlp, site: Site) -> Mlp:
    return Mlp(build, f"{site.module}.{build.config.names.mlp}", spec.width, build.mesh.tp, spec.swiglu_limit)
