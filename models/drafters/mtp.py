"""Multi-token prediction: from the state at position i and token i + 1, a state that predicts token i + 2."""

from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch, Carried
from mlaserve.models.builder import Builder
from mlaserve.models.config import Mtp
from mlaserve.models.decoder import Layer
from mlaserve.models.drafters.base import Drafter, Proposal, plain_norm
from mlaserve.models.formats.base import FLOATS, Matrix, Stored
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.vocabulary import Vocabulary
from mlaserve.models.parts import RESIDUALS


class BaseMtpDrafter(Drafter):
    """Shows "ids" and "states", its inputs, and its last residual's points under "draft_norm."."""

    def __init__(self, build: Builder, index: int, vocabulary: Vocabulary) -> None:
        config = build.config
        module = config.names.layer(index)
        self._normed = plain_norm(build)
        self._tp = build.mesh.tp
        self._vocabulary = vocabulary
        self._show = build.hooks.show_at(index)

        self.token_norm = build.vector(f"{module}.enorm.weight", config.hidden_size)
        self.state_norm = build.vector(f"{module}.hnorm.weight", config.hidden_size)

    def _normed_inputs(self, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The next tokens' embeddings [tokens, hidden], and the states [tokens * streams, hidden]."""
        self._show("ids", batch.ids)
        self._show("states", states)
        embedded = self._tp.all_reduce(self._vocabulary.embed(batch.ids))
        rows = states.view(-1, embedded.shape[1])
        return self._normed(embedded, self.token_norm), self._normed(rows, self.state_norm)


class MtpDrafter(BaseMtpDrafter):
    def __init__(self, build: Builder, spec: Mtp, vocabulary: Vocabulary) -> None:
        config = build.config
        hidden = config.hidden_size
        index = len(config.layers)
        module = config.names.layer(index)
        super().__init__(build, index, vocabulary)
        self._shares_selection = spec.shares_selection

        columns = build.width_share(2 * hidden, self._tp, f"{module}.eh_proj")
        self._columns = slice(columns.start, columns.stop)
        self.eh_proj = build.plain(Matrix(f"{module}.eh_proj", hidden, 2 * hidden, own_columns=columns))
        self.layers = [Layer(build, spec.layer, index)]
        site = Site(f"{module}.{spec.norm}", build.hooks.show_at(index, "draft_norm."))
        self.norm = RESIDUALS[type(spec.layer.residual)](build, spec.layer.residual, site)
        for copy in ("embed_tokens", "shared_head.head"):  # the main model's serve in their place
            stored = Stored(f"{module}.{copy}.weight", (config.vocab_size, hidden), FLOATS, torch.Tensor.bfloat16)
            if spec.copies if build.headers is None else build.stored_dtype(stored.name):
                build.expect(stored)

    def __call__(self, states: Tensor, batch: Batch, caches: list[Any], proposal: Proposal | None) -> None:
        first = Carried({})
        states = self._forward(states, batch._replace(carried=first), caches)
        if proposal is None:
            return
        states = proposal.at_last_kept(states)
        later = Carried({})
        if self._shares_selection and proposal.drafts > 1:
            later = Carried({name: proposal.at_last_kept(rows) for name, rows in first.tensors.items()}, given=True)
        for draft in range(1, proposal.drafts + 1):
            proposal.choose(draft, self._vocabulary.logits(states))
            if draft < proposal.drafts:
                states = self._forward(states, proposal.batch_of(draft)._replace(carried=later), caches)

    def _forward(self, states: Tensor, batch: Batch, caches: list[Any]) -> Tensor:
        joined = torch.cat(self._normed_inputs(states, batch), 1)
        (layer,) = self.layers
        partial, stream = layer(self.eh_proj(Activations(joined[:, self._columns])), None, batch, caches[layer.index])
        return self.norm(partial, stream)[0].values
