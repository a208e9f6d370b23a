"""One decoder layer: a residual scheme, a mixer and a feed-forward part, each chosen by the layer's spec."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.config import LayerSpec
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.memory import Memory
from mlaserve.models.parts import FEED_FORWARDS, MIXERS, RESIDUALS


def tap_name(index: int) -> str:
    """In `Batch.carried`: the residual streams on their way into that layer, if a drafter reads them."""
    return f"streams.{index}"


def tap(batch: Batch, index: int, stream: Any) -> None:
    assert batch.carried
    batch.carried.tensors[tap_name(index)] = stream if isinstance(stream, Tensor) else stream.values


class Layer:
    """Shows "mlp", its partial output. Other points come under "memory.", "attention_norm." and "mlp_norm."."""

    def __init__(
        self, build: Builder, spec: LayerSpec, index: int, tapped: bool = False, mixer_width: int | None = None
    ) -> None:
        names = build.config.names
        module = names.layer(index)
        first_linear = len(build.linears)
        self.index = index
        self._show = build.hooks.show_at(index)
        self._tapped = tapped

        site = Site(f"{module}.{names.memory}", build.hooks.show_at(index, "memory."))
        self.memory = Memory(build, spec.memory, site) if spec.memory else None
        residual = RESIDUALS[type(spec.residual)]
        site = Site(f"{module}.{names.mixer_norm}", build.hooks.show_at(index, "attention_norm."))
        self.mixer_norm = residual(build, spec.residual, site)
        site = Site(f"{module}.{names.mixer}", self._show, mixer_width)
        self.mixer = MIXERS[type(spec.mixer)](build, spec.mixer, site)
        site = Site(f"{module}.{names.feed_forward_norm}", build.hooks.show_at(index, "mlp_norm."))
        self.feed_forward_norm = residual(build, spec.residual, site)
        self.feed_forward = FEED_FORWARDS[type(spec.feed_forward)](build, spec.feed_forward, Site(module, self._show))

        weights = [linear.weight for linear in build.linears[first_linear:]]
        forms = tuple(
            (w.format, w.activations, w.data.dtype, w.data.shape, w.row_group, w.column_group) for w in weights
        )
        self.kind: Hashable = spec, forms, tapped and index  # layers of one kind launch the same kernels

    def bind(self, states: list[StateTensors]) -> Any:
        """Its `cache` argument: the mixer's, paired with the memory's if it has one."""
        return (self.mixer.bind(states[:-1]), states[-1][0]) if self.memory else self.mixer.bind(states)

    def mixer_cache(self, cache: Any) -> Any:
        return cache[0] if self.memory else cache

    def __call__(self, partial: Tensor, stream: Any, batch: Batch, cache: Any) -> tuple[Tensor, Any]:
        """From one partial output and the residual stream to the next."""
        if self.memory:
            partial = self.memory(partial, stream, batch, cache[1])
        x, stream = self.mixer_norm(partial, stream, self.mixer.first_weight)
        if self._tapped:
            tap(batch, self.index, stream)
        return self.from_mixer(x, stream, batch, cache)

    def from_mixer(self, x: Activations, stream: Any, batch: Batch, cache: Any) -> tuple[Tensor, Any]:
        """The rest of the layer, given the mixer's input."""
        partial = self.mixer(x, batch, self.mixer_cache(cache))
        x, stream = self.feed_forward_norm(partial, stream, self.feed_forward.first_weight)
        partial = self.feed_forward(x, batch)
        self._show("mlp", partial)
        return partial, stream
