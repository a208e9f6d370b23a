"""A draft checkpoint's embedding and head. Where it holds none, the model's serve."""

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.builder import Builder
from mlaserve.models.config import DRAFT_PREFIX
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import Matrix, Piece, Stored
from mlaserve.models.layers.vocabulary import Vocabulary, gather_sections

OFFSETS = f"{DRAFT_PREFIX}d2t"  # for each token of a smaller draft vocabulary, the model's id less its own
_UNDRAFTABLE = -30000.0  # the logit of all other tokens. The sampler takes an infinite one for a fault


class DraftVocabulary:
    """Without a checkpoint to look at, as under `plan`, it has both of its own."""

    def __init__(self, build: Builder, size: int, model: Vocabulary) -> None:
        config = build.config
        hidden = config.hidden_size
        self._ops = build.ops
        self._tp = build.mesh.tp
        self._size = size
        self._model_size = config.vocab_size
        self._first = model.own.start

        def holds(module: str) -> bool:
            return build.headers is None or any(name.startswith(f"{module}.") for name in build.headers)

        self.embedding = model.embedding
        if holds(config.names.embedding):
            matrix = Matrix(config.names.embedding, config.vocab_size, hidden, own_rows=model.own, gain=hidden**0.5)
            self.embedding = build.plain(matrix)
        self.head = model.head
        if size < config.vocab_size or holds(config.names.head):
            section = -(-size // self._tp.size)
            own = range(size)[self._tp.index * section :][:section]
            self.head = build.plain(Matrix(config.names.head, size, hidden, own_rows=own))
        self.model_ids = self._read_ids(build) if size < config.vocab_size else None
        if self.model_ids is None:
            build.allow(OFFSETS)
        build.allow(f"{DRAFT_PREFIX}t2d")  # the other way, for training

    def embed(self, ids: Tensor) -> Tensor:
        """The same on all ranks."""
        return self._tp.all_reduce(self._ops.embed(ids, self.embedding.weight.data[0], self._first, 1.0))

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the model's vocabulary, since a draft must be drawn with the noise that will verify it."""
        logits = gather_sections(self._tp, self.head(Activations(hidden)), self._size)
        if self.model_ids is None:
            return logits
        return logits.new_full((len(logits), self._model_size), _UNDRAFTABLE).index_copy_(1, self.model_ids, logits)

    def _read_ids(self, build: Builder) -> Tensor:
        ids = torch.empty(self._size, dtype=torch.int64, device=build.device)

        def draw(noise: Tensor) -> Tensor:
            return torch.arange(self._size, device=noise.device) * (self._model_size // self._size - 1)

        def put(offsets: Tensor) -> None:
            stored = offsets + torch.arange(self._size, device=offsets.device)
            if stored.min() < 0 or stored.max() >= self._model_size or len(stored.unique()) < self._size:
                raise ConfigError(f"the draft checkpoint's d2t does not lead to {self._size} of the model's tokens")
            ids.copy_(stored)

        build.hold(ids, lambda: [Piece(Stored(OFFSETS, (self._size,), ("I64", "I32"), draw), (slice(None),), put)])
        return ids
