"""Multi-token prediction over residual streams: those at position i meet token i + 1, and predict token i + 2."""

from typing import Any

from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.config import StreamMtp
from mlaserve.models.decoder import Layer, tap_name
from mlaserve.models.drafters.base import Proposal
from mlaserve.models.drafters.mtp import BaseMtpDrafter
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.hyper import HyperNorm
from mlaserve.models.layers.vocabulary import Vocabulary


class StreamMtpDrafter(BaseMtpDrafter):
    def __init__(self, build: Builder, spec: StreamMtp, vocabulary: Vocabulary) -> None:
        config = build.config
        hidden = config.hidden_size
        index = len(config.layers)
        module = config.names.layer(index)
        super().__init__(build, index, vocabulary)
        self._tap = tap_name(index)

        columns = build.width_share(hidden, self._tp, f"{module}.h_proj")
        self._columns = slice(columns.start, columns.stop)
        self.token_proj = build.linear(Matrix(f"{module}.e_proj", hidden, hidden, own_columns=columns))
        self.state_proj = build.linear(Matrix(f"{module}.h_proj", hidden, hidden, own_columns=columns))
        self.layers = [Layer(build, spec.layer, index)]
        site = Site(f"{module}.norm", build.hooks.show_at(index, "draft_norm."))
        self.norm = HyperNorm(build, spec.final_norm, site)
        for copy in ("emb.tok_emb", "head"):  # the main model's serve in their place
            build.allow(f"{module}.{copy}.weight")

    def __call__(self, states: Tensor, batch: Batch, caches: list[Any], proposal: Proposal | None) -> None:
        assert batch.carried
        normed, streams = self._forward(batch.carried.tensors[self._tap], batch, caches)
        if proposal is None:
            return
        normed = proposal.at_last_kept(normed)
        streams = proposal.at_last_kept(streams)
        for draft in range(1, proposal.drafts + 1):
            proposal.choose(draft, self._vocabulary.logits(normed))
            if draft < proposal.drafts:
                normed, streams = self._forward(streams, proposal.batch_of(draft), caches)

    def _forward(self, streams: Tensor, batch: Batch, caches: list[Any]) -> tuple[Tensor, Tensor]:
        """The head's input, and the streams for the next draft."""
        embedded, states = self._normed_inputs(streams, batch)
        from_token = self.token_proj(Activations(embedded[:, self._columns]))
        from_streams = self.state_proj(Activations(states[:, self._columns]))
        joined = from_streams.unflatten(0, (len(streams), -1)) + from_token[:, None]

        (layer,) = self.layers
        partial, stream = layer(self._tp.all_reduce(joined.flatten(1)), None, batch, caches[layer.index])
        normed, stream = self.norm(partial, stream)
        return normed.values, stream.values
