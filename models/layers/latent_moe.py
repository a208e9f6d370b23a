"""Experts that work in a space narrower than the hidden size, between two projections that all of them share."""

from functools import partial

from torch import Tensor

from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.batch import Batch
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.moe import Moe
from mlaserve.models.specs import LatentExperts


class LatentMoe(Moe):
    """The router and the shared experts read the layer's input.

    A norm stands before the projection back, so the ranks must sum their experts' results first. Each rank then
    projects its share of that sum's columns, which makes a partial sum again.
    """

    def __init__(self, build: Builder, spec: LatentExperts, site: Site) -> None:
        super().__init__(build, spec, site)
        assert spec.latent
        hidden = build.config.hidden_size
        down, norm, up = spec.modules(f"{site.module}.{build.config.names.experts}")
        columns = build.width_share(spec.latent, self.mesh.tp, up)
        self._columns = slice(columns.start, columns.stop)
        self._eps = build.config.norm_eps
        self.to_latent = build.linear(Matrix(down, spec.latent, hidden))
        self.gain = build.vector(f"{norm}.weight", spec.latent)
        self.from_latent = build.linear(Matrix(up, hidden, spec.latent, own_columns=columns, gain=OUTPUT_GAIN))

    @property
    def first_weight(self) -> Weight:
        return self.to_latent.weight

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        inputs = Activations(self.to_latent(x))
        shared = self.shared and self.ops.on_side_stream(partial(self.shared, x, batch), x.values)
        mixed = self.mix(x, inputs, batch, None)
        normed, _ = self.mesh.tp.all_reduce_norm(self.ops, mixed, None, self.gain, self._eps, 1.0, None)
        of_shared = shared() if shared else None
        out = self.from_latent(Activations(normed.values[:, self._columns]))
        return out if of_shared is None else self.ops.add(out, of_shared)
