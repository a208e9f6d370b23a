"""The usual residual scheme, where partial sums meet one stream."""

from torch import Tensor

from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.builder import Builder
from mlaserve.models.layers.base import Residual, Site
from mlaserve.models.specs import PreNorm


class AddNorm(Residual):
    """Shows its inputs "partial" and "residual", and its results "normed" and "stream"."""

    def __init__(self, build: Builder, spec: PreNorm, site: Site) -> None:
        self.ops = build.ops
        self.tp = build.mesh.tp
        self.eps = build.config.norm_eps
        self.scale = spec.scale
        self.show = site.show
        self.weight = build.vector(f"{site.module}.weight", build.config.hidden_size)

    def __call__(
        self, partial: Tensor, stream: Tensor | None, feeds: Weight | None = None
    ) -> tuple[Activations, Tensor]:
        self.show("partial", partial)  # before the all-reduce overwrites it
        if stream is not None:
            self.show("residual", stream)
        normed, stream = self.tp.all_reduce_norm(self.ops, partial, stream, self.weight, self.eps, self.scale, feeds)
        self.show("normed", normed.values)
        self.show("stream", stream)
        return normed, stream
