"""The residual scheme in which each part attends to the sums of the earlier blocks of layers."""

from typing import NamedTuple

from torch import Tensor

from mlaserve.kernels.types import Activations, BlockMixing, Weight
from mlaserve.models.builder import Builder
from mlaserve.models.hybrid_specs import AttentionResiduals
from mlaserve.models.layers.base import Residual, Site


class Blocks(NamedTuple):
    values: Tensor  # [tokens, hidden]: the newest sum, which is what a drafter taps
    is_open: bool  # outputs are still added to it. Otherwise it is the last of `closed`
    closed: Tensor  # [tokens, room, hidden]
    filled: int


class BlockNorm(Residual):
    """Shows its inputs "partial", "residual" and "blocks", and "normed", "stream" and any newly "closed" block."""

    _query: Tensor  # once the builder has finished

    def __init__(self, build: Builder, spec: AttentionResiduals, site: Site) -> None:
        hidden = build.config.hidden_size
        self.ops = build.ops
        self.tp = build.mesh.tp
        self.eps = build.config.norm_eps
        self.show = site.show
        self.room = spec.blocks
        self.closes = spec.closes_at(site.module)
        self.weight = build.vector(f"{site.module}.weight", hidden)
        gain = build.vector(spec.tensor(site.module, "norm"), hidden)
        projection = build.tensor(spec.tensor(site.module, "proj"), 1, hidden, deviation=hidden**-0.5)

        def finish() -> None:
            self._query = gain * projection[0]

        build.finishers.append(finish)

    def __call__(
        self, partial: Tensor, stream: Blocks | None, feeds: Weight | None = None
    ) -> tuple[Activations, Blocks]:
        self.show("partial", partial)  # before the all-reduce overwrites it
        if stream is None:
            stream = Blocks(partial, False, partial.new_empty(len(partial), self.room, partial.shape[1]), 0)
        residual = stream.values if stream.is_open else None
        if residual is not None:
            self.show("residual", residual)
        if stream.filled:
            self.show("blocks", stream.closed[:, : stream.filled])

        mixing = BlockMixing(self._query, self.weight, self.eps, stream.filled, self.closes)
        normed, total = self.ops.mix_blocks(self.tp.all_reduce(partial), residual, stream.closed, mixing, feeds)
        self.show("normed", normed.values)
        self.show("stream", total)
        if self.closes:
            self.show("closed", stream.closed[:, stream.filled])
        return normed, Blocks(total, not self.closes, stream.closed, stream.filled + self.closes)
