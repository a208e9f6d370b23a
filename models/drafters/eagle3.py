"""EAGLE-3: one layer, from a few of the model's inner states at position i and token i + 1, to token i + 2.

Its attention reads the normed token and the normed state side by side. For later drafts, the layer's own output stands
in for the model's states. With one layer, keys depend on no attention. So a step's tokens only leave their keys, and
the layer runs on one row a sequence.
"""

from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.config import DRAFT_PREFIX, Eagle3
from mlaserve.models.decoder import Layer
from mlaserve.models.drafters.base import Drafter, Proposal, plain_norm
from mlaserve.models.drafters.taps import TapProjection
from mlaserve.models.drafters.vocabulary import DraftVocabulary
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.norm import AddNorm
from mlaserve.models.layers.vocabulary import Vocabulary
from mlaserve.models.specs import PreNorm


class Eagle3Drafter(Drafter):
    """Shows "context.ids" too, and for its rows "logits" and the last residual's points under "draft_norm."."""

    def __init__(self, build: Builder, spec: Eagle3, vocabulary: Vocabulary) -> None:
        config = build.config
        hidden = config.hidden_size
        index = len(config.layers)
        module = config.names.layer(index)
        self._normed = plain_norm(build)
        self._spec = spec
        self._show = build.hooks.show_at(index)

        self.vocabulary = DraftVocabulary(build, spec.vocab_size, vocabulary)
        self.taps = TapProjection(build, f"{DRAFT_PREFIX}fc", spec.tapped, self._show, spec.tap_norms())
        self.layers = [Layer(build, spec.layer, index, mixer_width=2 * hidden)]
        self.token_norm = build.vectors[f"{module}.{config.names.mixer_norm}.weight"]
        self.state_norm = build.vector(f"{module}.hidden_norm.weight", hidden)
        self.norm = AddNorm(build, PreNorm(), Site(f"{DRAFT_PREFIX}norm", build.hooks.show_at(index, "draft_norm.")))

    def __call__(self, states: Tensor, batch: Batch, caches: list[Any], proposal: Proposal | None) -> None:
        (layer,) = self.layers
        cache = caches[layer.index]
        x, stream = self._inputs(batch.ids, self.taps(batch))
        self._show("context.ids", batch.ids)
        self._show("context", x)
        layer.mixer.remember(Activations(x), batch, cache)
        if proposal is None:
            return

        x = proposal.at_last_kept(x)
        stream = proposal.at_last_kept(stream)
        rows = proposal.last_kept()
        for draft in range(1, proposal.drafts + 1):
            self._show("attention_norm.normed", x)
            normed, stream = self.norm(*layer.from_mixer(Activations(x), stream, rows, cache))
            logits = self.vocabulary.logits(normed.values)
            self._show("logits", logits)
            proposal.choose(draft, logits)
            if draft < proposal.drafts:
                rows = proposal.batch_of(draft)
                x, stream = self._inputs(rows.ids, normed.values if self._spec.normed_feedback else stream)

    def _inputs(self, ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input [tokens, 2 * hidden], and the residual stream."""
        normed = self._normed(states, self.state_norm)
        x = torch.cat([self._normed(self.vocabulary.embed(ids), self.token_norm), normed], 1)
        return x, normed if self._spec.normed_residual else states
