"""The residual scheme with several streams."""

from torch import Tensor

from mlaserve.kernels.types import Activations, StreamMixing, StreamProjection, Streams, Weight
from mlaserve.models.builder import Builder
from mlaserve.models.layers.base import Residual, Site
from mlaserve.models.specs import HyperConnections


class HyperNorm(Residual):
    """Shows its inputs "partial" or "given", "residual" and "weights", and "normed", "stream" and "next_weights".

    In place of a partial output, it can be given the streams' new values, whole.
    """

    def __init__(self, build: Builder, spec: HyperConnections, site: Site) -> None:
        hidden = build.config.hidden_size
        width = spec.streams * hidden
        self.ops = build.ops
        self.tp = build.mesh.tp
        self.show = site.show
        self.weight = build.vector(f"{site.module}.weight", hidden)

        projection = None
        if sizes := spec.weight_counts:
            projection = StreamProjection(
                matrix=build.tensor(spec.tensor(site.module, "fn"), sum(sizes), width, deviation=width**-0.5),
                scale=build.tensor(spec.tensor(site.module, "scale"), len(sizes)),
                base=build.tensor(spec.tensor(site.module, "base"), sum(sizes)),
            )
        self.mixing = StreamMixing(
            streams=spec.streams,
            projection=projection,
            magnitude=spec.magnitude or 0.0,
            eps=spec.eps,
            post_eps=0.0 if spec.sinkhorn_iterations else spec.eps,
            norm_eps=build.config.norm_eps,
            sinkhorn_iterations=spec.sinkhorn_iterations,
            delayed=spec.delayed,
        )

    def __call__(
        self, partial: Tensor, stream: Streams | None, feeds: Weight | None = None
    ) -> tuple[Activations, Streams]:
        given = partial.shape[1] > len(self.weight)
        self.show("given" if given else "partial", partial)  # before the all-reduce overwrites it
        if stream is not None:
            self.show("residual", stream.values)
            self.show("weights", stream.weights)
        update = partial if given else self.tp.all_reduce(partial)
        normed, stream = self.ops.mix_streams(update, stream, self.mixing, self.weight, feeds)
        self.show("normed", normed.values)
        self.show("stream", stream.values)
        if self.mixing.projection:
            self.show("next_weights", stream.weights)
        return normed, stream
