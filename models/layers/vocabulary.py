"""The embedding and the head, each cut by vocabulary."""

import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.types import Activations
from mlaserve.models.builder import Builder
from mlaserve.models.formats.base import Matrix
from mlaserve.models.hooks import ENDS
from mlaserve.models.mesh import RankGroup


class Vocabulary:
    """Shows "ids" and their partial "embedding", and "head.input" and "head"."""

    def __init__(self, build: Builder) -> None:
        self.ops = build.ops
        self.tp = build.mesh.tp
        self.config = build.config
        self.show = build.hooks.show_at(ENDS)
        names = self.config.names
        size = self.config.vocab_size
        hidden = self.config.hidden_size
        self.section = -(-size // self.tp.size)  # equal on all ranks, for the gather; the last ones may hold fewer
        self.own = range(size)[self.tp.index * self.section :][: self.section]
        self.embedding = build.plain(Matrix(names.embedding, size, hidden, own_rows=self.own, gain=hidden**0.5))
        tied = self.config.tied_head and not build.stored_dtype(f"{names.head}.weight")
        self.head = self.embedding if tied else build.plain(Matrix(names.head, size, hidden, own_rows=self.own))

    def embed(self, ids: Tensor) -> Tensor:
        """A partial sum."""
        out = self.ops.embed(ids, self.embedding.weight.data[0], self.own.start, self.config.embedding_scale)
        self.show("ids", ids)
        self.show("embedding", out)
        return out

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], the same bits on every rank of the group."""
        logits = self.gathered(self.own_logits(hidden))
        self.show("head.input", hidden)
        self.show("head", logits)
        return logits

    def own_logits(self, hidden: Tensor) -> Tensor:
        """Those of this rank's part of the vocabulary."""
        logits = self.head(Activations(hidden), float32=self.config.float32_head)
        if self.config.logit_scale != 1:
            logits *= self.config.logit_scale
        return logits

    def gathered(self, logits: Tensor) -> Tensor:
        return gather_sections(self.tp, logits, self.config.vocab_size)


def gather_sections(group: RankGroup, logits: Tensor, size: int) -> Tensor:
    """[tokens, size], from each rank's section of that many logits."""
    if group.size == 1:
        return logits
    section = -(-size // group.size)
    if logits.shape[1] < section:
        logits = F.pad(logits, (0, section - logits.shape[1]))
    sections = group.all_gather(logits).view(group.size, len(logits), section)
    return sections.transpose(0, 1).flatten(1)[:, :size]
