"""What the decoder asks of each kind of part. Every part is built as `Part(build, spec, site)`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, KVCache, PagedPlan, Weight
from mlaserve.models.batch import Batch, PagedShape
from mlaserve.models.cache import StateTensors
from mlaserve.models.hooks import Show


class Site(NamedTuple):
    """Where a part stands in the model."""

    module: str  # its name in the checkpoint; for a feed-forward part, the layer's
    show: Show
    width: int | None = None  # of a mixer's input, where that is not the hidden size


class Residual(ABC):
    @abstractmethod
    def __call__(self, partial: Tensor, stream: Any, feeds: Weight | None = None) -> tuple[Activations, Any]:
        """Sum the last part's `partial` output over the ranks, and join it to the `stream`, which is None at first.

        Returns the next part's input, which may come quantized for the weight that it `feeds`, and the new stream.
        """


class Mixer(ABC):
    paged_shape: PagedShape | None = None  # if it attends through pages
    recurrent = False  # it goes through each request's tokens in turn, and finds them in `Batch.sequences`

    @property
    @abstractmethod
    def first_weight(self) -> Weight | None:
        """The one that its input goes into."""

    @abstractmethod
    def bind(self, states: list[StateTensors]) -> Any:
        """Its `cache` argument, from the tensors of its spec's declarations."""

    def plan(self, page_table: Tensor, blocks: Tensor, block_tokens: int, cache: Any) -> PagedPlan:
        """Once a step, for all layers of its `paged_shape`. They find the result in `Batch.paged`."""
        return PagedPlan(page_table, blocks, block_tokens)

    def remember(self, x: Activations, batch: Batch, cache: Any) -> None:
        """Only write the tokens' state. A drafter that runs on rows of its own gets its context this way."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, x: Activations, batch: Batch, cache: Any) -> Tensor:
        """A partial sum [tokens, hidden] over the tensor-parallel group. Padding tokens must write no state."""


def kv_cache(tensors: StateTensors, value_dim: int, latent: bool, dtype: torch.dtype) -> KVCache:
    """From the entries, and their scales if they are in FP8."""
    entries, *scales = tensors
    return KVCache(entries, scales[0] if scales else None, value_dim, latent, dtype)


class FeedForward(ABC):
    @property
    @abstractmethod
    def first_weight(self) -> Weight | None:
        """The one that its input goes into."""

    @abstractmethod
    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        """A partial sum [tokens, hidden] over the tensor-parallel group."""
