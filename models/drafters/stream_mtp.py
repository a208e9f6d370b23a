"""Multi-token prediction over residual streams: those at position i meet token i + 1, and predict token i + 2."""

from typing import Any

from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.config import StreamMtp
from mlaserve.models.decoder import Layer, tap_name
from mlaserve.models.drafters.base import Drafter, Proposal
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.hyper import HyperNorm
from mlaserve.models.layers.vocabulary import Vocabulary


class StreamMtpDrafter(Drafter):
    """Shows "ids" and "states", its inputs, and its last residual's points under "draft_norm."."""

    def __init__(self, build: Builder, spec: StreamMtp, vocabulary: Vocabulary) -> None:
        config = build.config
        hidden = config.hidden_size
        index = len(config.layers)
        module = config.names.layer(index)
        self._ops = build.ops
        self._tp = build.mesh.tp
        self._eps = config.norm_eps
        self._vocabulary = vocabulary
        self._tap = tap_name(index)
        self._show = build.hooks.show_at(index)

        self.token_norm = build.vector(f"{module}.enorm.weight", hidden)
        self.state_norm = build.vector(f"{module}.hnorm.weight", hidden)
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
        self._show("ids", batch.ids)
        self._show("states", streams)
        tokens = len(streams)
        embedded = self._tp.all_reduce(self._vocabulary.embed(batch.ids))
        from_token = self.token_proj(self._normed(embedded, self.token_norm))
        from_streams = self.state_proj(self._normed(streams.view(-1, embedded.shape[1]), self.state_norm))
        joined = from_streams.unflatten(0, (tokens, -1)) + from_token[:, None]

        (layer,) = self.layers
        partial, stream = layer(self._tp.all_reduce(joined.flatten(1)), None, batch, caches[layer.index])
        normed, stream = self.norm(partial, stream)
        return normed.values, stream.values

    def _normed(self, x: Tensor, gain: Tensor) -> Activations:
        """This rank's columns."""
        return Activations(self._ops.add_rmsnorm(x, None, gain, self._eps, 1.0, None)[0].values[:, self._columns])
