"""The end of hyper-connections that have no weights for it."""

import math

import torch

from mlaserve.kernels.types import StreamProjection
from mlaserve.models.builder import Builder
from mlaserve.models.hybrid_specs import StreamMean
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.hyper import HyperNorm


class MeanNorm(HyperNorm):
    """The usual kernel, with a projection that gives every stream the same weight whatever they hold."""

    def __init__(self, build: Builder, spec: StreamMean, site: Site) -> None:
        super().__init__(build, spec, site)
        matrix = torch.zeros(spec.streams, spec.streams * build.config.hidden_size, device=build.device)
        logits = matrix.new_full((spec.streams,), -math.log(spec.streams - 1))  # whose sigmoid is 1 / streams
        self.mixing = self.mixing._replace(projection=StreamProjection(matrix, matrix.new_zeros(1), logits), eps=0.0)
