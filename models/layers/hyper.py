"""The residual scheme with several streams."""

from torch import Tensor

from mlaserve.kernels.types import Activations, StreamMixing, Streams, Weight
from mlaserve.models.builder import Builder
from mlaserve.models.layers.base import Residual, Site
from mlaserve.models.specs import HyperConnections


class HyperNorm(Residual):
    """Shows its inputs "partial", "residual" and "post", and its results "normed", "stream" and "next_post"."""

    def __init__(self, build: Builder, spec: HyperConnections, site: Site) -> None:
        hidden = build.config.hidden_size
        kinds = 1 if spec.magnitude is None else 2  # of weights: for the input, and for the output
        width = spec.streams * hidden
        self.ops = build.ops
        self.tp = build.mesh.tp
        self.eps = build.config.norm_eps
        self.show = site.show
        self.weight = build.vector(f"{site.module}.weight", hidden)
        self.mixing = StreamMixing(
            matrix=build.tensor(spec.tensor(site.module, "fn"), kinds * spec.streams, width, deviation=width**-0.5),
            scale=build.tensor(spec.tensor(site.module, "scale"), kinds),
            base=build.tensor(spec.tensor(site.module, "base"), kinds * spec.streams),
            magnitude=spec.magnitude or 0.0,
            eps=spec.eps,
            norm_eps=self.eps,
        )

    def __call__(
        self, partial: Tensor, stream: Streams | None, feeds: Weight | None = None
    ) -> tuple[Activations, Streams]:
        self.show("partial", partial)  # before the all-reduce overwrites it
        if stream is not None:
            self.show("residual", stream.values)
            self.show("post", stream.post)
        mixed, stream = self.ops.mix_streams(self.tp.all_reduce(partial), stream, self.mixing)
        normed, _ = self.ops.add_rmsnorm(mixed, None, self.weight, self.eps, 1.0, feeds)
        self.show("normed", normed.values)
        self.show("stream", stream.values)
        self.show("next_post", stream.post)
        return normed, stream
