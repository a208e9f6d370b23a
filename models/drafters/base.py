"""The seam between a step and its drafter: states and kept tokens in, drafts out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.decoder import Layer


def plain_norm(build: Builder) -> Callable[[Tensor, Tensor], Tensor]:
    """From rows and a gain to their RMSNorm, with no residual and no quantization."""
    ops = build.ops
    eps = build.config.norm_eps
    return lambda x, gain: ops.add_rmsnorm(x, None, gain, eps, 1.0, None)[0].values


class Proposal(Protocol):
    """What a step offers its drafter, for the sequences that it has sampled. Drafts are numbered from 1."""

    drafts: int

    def at_last_kept(self, per_token: Tensor) -> Tensor:
        """[sequences, ...]: the row of the token after which each sequence's last kept token was sampled."""

    def choose(self, draft: int, logits: Tensor) -> Tensor:
        """Draw that draft of each sequence from [sequences, vocabulary], with the noise that will verify it."""

    def last_kept(self) -> Batch:
        """One row a sequence: that token again, whose keys are cached already. Its `ids` mean nothing."""

    def batch_of(self, draft: int) -> Batch:
        """One token a sequence: that draft, at the position of the token before it."""

    def block(self, filler: int, paged: bool, causal: bool) -> Batch:
        """For each sequence, a token before each of its drafts: its last sample, then fillers.

        If `paged`, they attend through the pages, and so write their keys there.
        """


class Drafter(ABC):
    """Unless its spec `runs_on_steps`, each layer shows the "context" that it remembers."""

    layers: list[Layer]  # as `DrafterSpec.layers`. The cache of each is `caches[layer.index]`

    @abstractmethod
    def __call__(self, states: Tensor, batch: Batch, caches: list[Any], proposal: Proposal | None) -> None:
        """Take in the step's tokens, and choose each draft of the `proposal`, which is None if nothing was sampled.

        `states` are the model's final ones [tokens, hidden]. `batch.ids` holds the token that follows each.
        `batch.carried` holds the streams that the spec `taps`.
        """
