"""Where partial sums meet the residual stream."""

from torch import Tensor

from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.builder import Builder


class Norm:
    def __init__(self, build: Builder, module: str) -> None:
        self.ops = build.ops
        self.tp = build.mesh.tp
        self.config = build.config
        self.weight = build.vector(f"{module}.weight", build.config.hidden_size)

    def __call__(
        self, partial: Tensor, residual: Tensor | None, feeds: Weight | None = None
    ) -> tuple[Activations, Tensor]:
        """Sum `partial` over the group and add it to the stream. Returns the stream's norm, and the stream."""
        return self.of_sum(self.tp.all_reduce(partial), residual, feeds)

    def of_sum(
        self, x: Tensor, residual: Tensor | None = None, feeds: Weight | None = None
    ) -> tuple[Activations, Tensor]:
        return self.ops.add_rmsnorm(x, residual, self.weight, self.config.norm_eps, self.config.residual_scale, feeds)
