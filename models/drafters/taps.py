"""From the model's inner states to one vector a token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.decoder import tap_name
from mlaserve.models.drafters.base import plain_norm
from mlaserve.models.formats.base import Matrix
from mlaserve.models.hooks import Show


class TapProjection:
    """Joins the tapped states, each through its norm if `norms` names some, and projects. Shows "context.tap.N"."""

    def __init__(
        self, build: Builder, module: str, tapped: Sequence[int], show: Show, norms: Sequence[str] = ()
    ) -> None:
        self._normed = plain_norm(build)
        self._tp = build.mesh.tp
        self._hidden = build.config.hidden_size
        self._tapped = tapped
        self._show = show
        width = len(tapped) * self._hidden
        columns = build.width_share(width, self._tp, module)
        self._columns = slice(columns.start, columns.stop)
        self.projection = build.linear(Matrix(module, self._hidden, width, own_columns=columns))
        self.gains = [build.vector(f"{norm}.weight", self._hidden) for norm in norms]

    def __call__(self, batch: Batch) -> Tensor:
        """[tokens, hidden], the same on all ranks."""
        assert batch.carried
        states = [self._one_stream(batch.carried.tensors[tap_name(index)]) for index in self._tapped]
        for index, state in enumerate(states):
            self._show(f"context.tap.{index}", state)
        if self.gains:
            states = [self._normed(state, gain) for state, gain in zip(states, self.gains, strict=True)]
        return self._tp.all_reduce(self.projection(Activations(torch.cat(states, 1)[:, self._columns])))

    def _one_stream(self, streams: Tensor) -> Tensor:
        return streams if streams.shape[1] == self._hidden else streams.unflatten(1, (-1, self._hidden)).mean(1)
