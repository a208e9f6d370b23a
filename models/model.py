"""The decoder that every supported family is an instance of."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from mlaserve.kernels.types import PagedPlan
from mlaserve.models.batch import Batch, Carried, PagedShape
from mlaserve.models.builder import Builder
from mlaserve.models.cache import StatePools
from mlaserve.models.decoder import Layer, tap
from mlaserve.models.drafters import DRAFTERS
from mlaserve.models.hooks import ENDS
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.vocabulary import Vocabulary
from mlaserve.models.parts import RESIDUALS


def _by_paged_shape(layers: list[Layer]) -> dict[PagedShape, Layer]:
    """For each shape of paged attention, a layer that has it."""
    return {layer.mixer.paged_shape: layer for layer in layers if layer.mixer.paged_shape}


class Model:
    """One rank's part. The final residual shows its points under "final_norm."."""

    def __init__(self, build: Builder, drafting: bool) -> None:
        config = build.config
        self.config = config
        self.mesh = build.mesh
        self.device = build.device
        self.dtype = build.dtype
        self.hooks = build.hooks
        self.ops = build.ops  # whose calls pass the hooks
        self.backend = build.backend  # the same operations without them

        self.vocabulary = Vocabulary(build)
        self._taps = config.drafter.taps(config) if drafting and config.drafter else ()
        self.layers = [Layer(build, spec, index, index in self._taps) for index, spec in enumerate(config.layers)]
        site = Site(config.names.final_norm, self.hooks.show_at(ENDS, "final_norm."))
        self.norm = RESIDUALS[type(config.final_norm)](build, config.final_norm, site)
        self.drafter = None
        if drafting and config.drafter:
            self.drafter = DRAFTERS[type(config.drafter)](build.for_drafter(), config.drafter, self.vocabulary)
        self.draft_layers = self.drafter.layers if self.drafter else []
        self.recurrent = any(layer.mixer.recurrent for layer in self.layers)
        self.active_layers = self.layers  # those that a forward pass runs
        on_steps = self.draft_layers if config.drafter and config.drafter.runs_on_steps else []
        self.paged_shapes = _by_paged_shape(self.layers + on_steps)  # that attend from a step's tokens
        self._draft_shapes = _by_paged_shape(self.draft_layers)  # from a proposal's rows

        self.weight_bytes = build.nbytes
        self.linears = build.linears  # with the next, every weight that this rank holds
        self.vectors = build.vectors
        self.headers = build.headers  # of the checkpoint; None with random weights

    def __call__(self, batch: Batch, caches: list[Any]) -> Tensor:
        """The final, normalised states [tokens, hidden]. What the drafter taps is left in `batch.carried`."""
        partial = self.vocabulary.embed(batch.ids)
        stream = None
        batch = batch._replace(carried=batch.carried or Carried({}))
        for layer in self.active_layers:
            partial, stream = layer(partial, stream, batch, caches[layer.index])
        normed, stream = self.norm(partial, stream)
        if len(self.layers) in self._taps:
            tap(batch, len(self.layers), stream)
        return normed.values

    def bind_caches(self, pools: StatePools) -> list[Any]:
        """Each layer's `cache` argument, the drafter's last."""
        return [layer.bind(pools.tensors(layer.index)) for layer in self.layers + self.draft_layers]

    def plan_attention(
        self, page_table: Tensor, blocks: Tensor, block_tokens: int, caches: list[Any], drafting: bool = False
    ) -> dict[PagedShape, PagedPlan]:
        """Once a step, for all layers of each shape. Once a pass for the drafter's alone, if `drafting`."""
        return {
            shape: layer.mixer.plan(page_table, blocks, block_tokens, layer.mixer_cache(caches[layer.index]))
            for shape, layer in (self._draft_shapes if drafting else self.paged_shapes).items()
        }

    def distinct_layers(self) -> list[Layer]:
        """The last layer of each kind."""
        return sorted({layer.kind: layer for layer in self.layers}.values(), key=lambda layer: layer.index)

    @contextmanager
    def only_distinct_layers(self) -> Iterator[None]:
        """Inside, a forward pass launches the same kernels as ever, in a fraction of the time."""
        first_of_kind = {layer.kind: layer for layer in reversed(self.layers)}  # which needs no later one's results
        self.active_layers = sorted(first_of_kind.values(), key=lambda layer: layer.index)
        try:
            yield
        finally:
            self.active_layers = self.layers
