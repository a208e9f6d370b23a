"""One decoder layer: a residual scheme, a mixer and a feed-forward part, each chosen by the layer's spec."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.config import LayerSpec
from mlaserve.models.layers.base import Site
from mlaserve.models.parts import FEED_FORWARDS, MIXERS, RESIDUALS


class Layer:
    """Shows "mlp", its partial output. Its residuals show their points under "attention_norm." and "mlp_norm."."""

    def __init__(self, build: Builder, spec: LayerSpec, index: int) -> None:
        names = build.config.names
        module = names.layer(index)
        first_linear = len(build.linears)
        self.index = index
        self._show = build.hooks.show_at(index)

        residual = RESIDUALS[type(spec.residual)]
        site = Site(f"{module}.{names.mixer_norm}", build.hooks.show_at(index, "attention_norm."))
        self.mixer_norm = residual(build, spec.residual, site)
        self.mixer = MIXERS[type(spec.mixer)](build, spec.mixer, Site(f"{module}.{names.mixer}", self._show))
        site = Site(f"{module}.{names.feed_forward_norm}", build.hooks.show_at(index, "mlp_norm."))
        self.feed_forward_norm = residual(build, spec.residual, site)
        self.feed_forward = FEED_FORWARDS[type(spec.feed_forward)](build, spec.feed_forward, Site(module, self._show))

        weights = [linear.weight for linear in build.linears[first_linear:]]
        forms = tuple(
            (w.format, w.activations, w.data.dtype, w.data.shape, w.row_group, w.column_group) for w in weights
        )
        self.kind: Hashable = spec, forms  # layers of one kind launch the same kernels

    def __call__(self, partial: Tensor, stream: Any, batch: Batch, cache: Any) -> tuple[Tensor, Any]:
        """From one partial output and the residual stream to the next."""
        x, stream = self.mixer_norm(partial, stream, self.mixer.first_weight)
        partial = self.mixer(x, batch, cache)
        x, stream = self.feed_forward_norm(partial, stream, self.feed_forward.first_weight)
        partial = self.feed_forward(x, batch)
        self._show("mlp", partial)
        return partial, stream
