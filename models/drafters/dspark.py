"""DSpark: all drafts from one pass of a few layers, over the last sampled token and noise tokens after it.

The layers attend to a context that is projected from the model's inner states, and to all rows of their block. A
low-rank Markov head then ties each draft to the one before. All drafts are verified, so no confidence head is read.
"""

from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.config import Dspark
from mlaserve.models.decoder import Layer, tap_name
from mlaserve.models.drafters.base import Drafter, Proposal
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.vocabulary import Vocabulary
from mlaserve.models.parts import RESIDUALS


class DsparkDrafter(Drafter):
    def __init__(self, build: Builder, spec: Dspark, vocabulary: Vocabulary) -> None:
        config = build.config
        hidden = config.hidden_size
        modules = spec.modules(config)
        self._ops = build.ops
        self._tp = build.mesh.tp
        self._eps = config.norm_eps
        self._spec = spec
        self._vocabulary = vocabulary

        width = len(spec.tapped) * hidden
        columns = build.width_share(width, self._tp, f"{modules[0]}.main_proj")
        self._columns = slice(columns.start, columns.stop)
        self.context_proj = build.linear(Matrix(f"{modules[0]}.main_proj", hidden, width, own_columns=columns))
        self.context_norm = build.vector(f"{modules[0]}.main_norm.weight", hidden)
        self.layers = [Layer(build, layer, index) for index, layer in enumerate(spec.stages, len(config.layers))]
        site = Site(f"{modules[-1]}.norm", build.hooks.show_at(self.layers[-1].index, "draft_norm."))
        self.norm = RESIDUALS[type(spec.final_norm)](build, spec.final_norm, site)

        embedding, head = (f"{modules[-1]}.markov_head.{name}" for name in spec.markov_names)
        shape = config.vocab_size, spec.markov_rank
        self.markov_embedding = build.plain(Matrix(embedding, *shape, gain=spec.markov_rank**0.5))
        self.markov_head = build.plain(Matrix(head, *shape, own_rows=vocabulary.own))
        for module in modules:
            for unread in ("confidence_head.proj.weight", "emb.tok_emb.weight", "head.weight"):
                build.allow(f"{module}.{unread}")

    def __call__(self, states: Tensor, batch: Batch, caches: list[Any], proposal: Proposal | None) -> None:
        context = self._context(batch)
        for layer in self.layers:
            layer.mixer.remember(context, batch, caches[layer.index])
        if proposal is None:
            return

        block = proposal.block(self._spec.noise_token_id)
        partial = self._vocabulary.embed(block.ids)
        stream = None
        for layer in self.layers:
            partial, stream = layer(partial, stream, block, caches[layer.index])
        logits = self._vocabulary.own_logits(self.norm(partial, stream)[0].values).unflatten(0, (-1, proposal.drafts))

        previous = block.ids[:: proposal.drafts].clone()
        for draft in range(1, proposal.drafts + 1):
            embedded = self._ops.embed(previous, self.markov_embedding.weight.data[0], 0, 1.0)
            biased = logits[:, draft - 1] + self.markov_head(Activations(embedded))
            previous = proposal.choose(draft, self._vocabulary.gathered(biased))

    def _context(self, batch: Batch) -> Activations:
        """For each token of the step, what the layers make their keys from."""
        assert batch.carried
        hidden = len(self.context_norm)
        tapped = (batch.carried.tensors[tap_name(index)] for index in self._spec.tapped)
        means = torch.cat([streams.unflatten(1, (-1, hidden)).mean(1) for streams in tapped], 1)
        projected = self._tp.all_reduce(self.context_proj(Activations(means[:, self._columns])))
        feeds = self.layers[0].mixer.first_weight
        return self._ops.add_rmsnorm(projected, None, self.context_norm, self._eps, 1.0, feeds)[0]
