"""DSpark: all drafts from one pass of a few layers, over the last sampled token and noise tokens after it.

The layers attend to a context that is projected from the model's inner states, and to the rows of their block. A
low-rank Markov head then ties each draft to the one before. All drafts are verified, so no confidence head is read.
"""

from typing import Any

from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.config import Dspark, PagedDspark
from mlaserve.models.decoder import Layer
from mlaserve.models.drafters.base import Drafter, Proposal
from mlaserve.models.drafters.taps import TapProjection
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.vocabulary import Vocabulary
from mlaserve.models.parts import RESIDUALS


class DsparkDrafter(Drafter):
    """Its last layer also shows the last residual's points under "draft_norm.", the "previous" token and "logits"."""

    def __init__(self, build: Builder, spec: Dspark, vocabulary: Vocabulary) -> None:
        config = build.config
        names = spec.names(config)
        self._ops = build.ops
        self._eps = config.norm_eps
        self._spec = spec
        self._vocabulary = vocabulary

        self.taps = TapProjection(build, names.context_proj, spec.tapped, build.hooks.show_at(len(config.layers)))
        self.context_norm = build.vector(f"{names.context_norm}.weight", config.hidden_size)
        self.layers = [Layer(build, layer, index) for index, layer in enumerate(spec.stages, len(config.layers))]
        self._shows = [build.hooks.show_at(layer.index) for layer in self.layers]
        site = Site(names.final_norm, build.hooks.show_at(self.layers[-1].index, "draft_norm."))
        self.norm = RESIDUALS[type(spec.final_norm)](build, spec.final_norm, site)

        embedding, head = (f"{names.markov_head}.{name}" for name in spec.markov_names)
        shape = config.vocab_size, spec.markov_rank
        self.markov_embedding = build.plain(Matrix(embedding, *shape, gain=spec.markov_rank**0.5))
        self.markov_head = build.plain(Matrix(head, *shape, own_rows=vocabulary.own))
        for name in names.unread:
            build.allow(name)

    def __call__(self, states: Tensor, batch: Batch, caches: list[Any], proposal: Proposal | None) -> None:
        feeds = self.layers[0].mixer.first_weight
        context, _ = self._ops.add_rmsnorm(self.taps(batch), None, self.context_norm, self._eps, 1.0, feeds)
        for layer, show in zip(self.layers, self._shows, strict=True):
            show("context", context.values)
            layer.mixer.remember(context, batch, caches[layer.index])
        if proposal is None:
            return

        spec = self._spec
        block = proposal.block(spec.noise_token_id, isinstance(spec, PagedDspark), spec.causal)
        partial = self._vocabulary.embed(block.ids)
        stream = None
        for layer in self.layers:
            partial, stream = layer(partial, stream, block, caches[layer.index])
        logits = self._vocabulary.own_logits(self.norm(partial, stream)[0].values).unflatten(0, (-1, proposal.drafts))

        previous = block.ids[:: proposal.drafts].clone()
        self._shows[-1]("previous", previous)
        for draft in range(1, proposal.drafts + 1):
            embedded = self._ops.embed(previous, self.markov_embedding.weight.data[0], 0, 1.0)
            biased = self._vocabulary.gathered(logits[:, draft - 1] + self.markov_head(Activations(embedded)))
            self._shows[-1]("logits", biased)
            previous = proposal.choose(draft, biased)
