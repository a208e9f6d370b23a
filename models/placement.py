"""Where experts lie under `--enable-eplb`. Imports no torch.

A layer has a slot for each expert and for each redundant copy, and the ranks share them out in order. The scheduler
and every rank each keep a `Placement`, and apply the same moves to it.
"""

import numpy as np

from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import Layout, Move, share


class Placement:
    """One layer's. At first each rank has the experts that it would have anyway, and copies of those that follow."""

    def __init__(self, experts: int, layout: Layout) -> None:
        ranks = layout.world
        most_redundant = layout.most_redundant(experts)
        if layout.redundant_experts > most_redundant:
            raise ConfigError(
                f"--eplb-config: with {layout.redundant_experts} as num_redundant_experts, a rank would hold an expert "
                f"twice. {ranks} ranks have room for {most_redundant} copies of a layer's {experts} experts"
            )
        self.experts = experts
        self.ranks = ranks
        self.slots = experts + layout.redundant_experts
        self.shares = [share(self.slots, ranks, rank) for rank in range(ranks)]
        self.owner = np.repeat(np.arange(ranks), [len(own) for own in self.shares])  # the rank of each slot
        runs = [share(experts, ranks, rank).start + np.arange(len(own)) for rank, own in enumerate(self.shares)]
        self.held = np.concatenate(runs) % experts  # the expert in each slot

    @property
    def copies(self) -> np.ndarray:
        """Of each expert: at least 1."""
        return np.bincount(self.held, minlength=self.experts)

    def apply(self, move: Move) -> None:
        if not move.swap and self.copies[self.held[move.target]] == 1:
            raise ValueError(f"{move} would overwrite the last copy of expert {self.held[move.target]}")
        sources, targets = np.array(move.transfers).T
        self.held[targets] = self.held[sources]

    def table(self) -> np.ndarray:
        """As `SlotTable.table`."""
        return np.concatenate([[0], self.copies.cumsum(), self.held.argsort(kind="stable")]).astype(np.int32)

    def by_rank(self, by_slot: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner, by_slot, self.ranks)
