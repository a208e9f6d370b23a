"""Expert parallelism by all-to-all: dispatch each token to the ranks that hold its experts, and combine the answers.

A token keeps its index in the section for each destination. So no count travels, no launch waits
for the host, and a message's size is fixed by the step's bucket, as a graph requires.

This file does it in plain torch, for CPUs. On a GPU, `kernels/gpu/peers/dispatch.py` takes over once it has given the
same results at the start.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.layout import share
from mlaserve.models.mesh import RankGroup, ordered_sum

_SAME_SIZE = {2: torch.int16, 4: torch.int32}

RunExperts = Callable[[Activations, Tensor, Tensor], Tensor]  # this rank's, on (tokens, ids, weights)


def _stamp(rows: Tensor) -> None:
    """Make sure that no row starts with all-zero bits, which is what memory that nobody filled looks like."""
    rows[..., 0].masked_fill_(rows[..., 0] == 0, -0.0)


def _expose_blanks(rows: Tensor) -> None:
    """The sentinel: a row that arrives without a stamp turns its token into NaN."""
    rows[..., 0].masked_fill_(rows.view(_SAME_SIZE[rows.element_size()])[..., 0] == 0, torch.nan)


class Exchange:
    """Owns the dispatch buffers, for up to `capacity` tokens a rank. All layers share one."""

    def __init__(
        self,
        world: RankGroup,
        experts: int,
        choices: int,
        hidden: int,
        capacity: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.world = world
        self.experts = experts
        self.choices = choices
        self.width = hidden
        self.capacity = capacity
        self._kernels: Callable[..., Tensor] | None = None
        shares = [share(experts, world.size, rank) for rank in range(world.size)]
        self.bounds = torch.tensor([(held.start, held.stop) for held in shares], device=device).view(-1, 2, 1, 1)
        # [outgoing, incoming]. A routing row is the ids + 1, so that zeros mean no expert, then the weights' bits.
        self.tokens = [torch.empty(world.size * capacity, hidden, dtype=dtype, device=device) for _ in range(2)]
        self.routes = [self.bounds.new_empty((world.size * capacity, 2 * choices), dtype=torch.int32) for _ in range(2)]

    def use_kernels(self, kernels: Callable[..., Tensor]) -> None:
        """They take the arguments of `run`, and need none of these buffers."""
        self._kernels = kernels
        self.tokens = []
        self.routes = []

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, feeds: Weight | None, experts: RunExperts) -> Tensor:
        """The complete result for this rank's tokens. They may travel quantized for the weight `feeds`."""
        if len(x) > self.capacity:
            raise ValueError(f"{len(x)} tokens a rank exceed the dispatch buffers' {self.capacity}")
        if kernels := self.world.peer_kernel("exchange", x) or self._kernels:
            return kernels(x, ids, weights, feeds, experts)
        return self._in_torch(x, ids, weights, experts)

    def _in_torch(self, x: Tensor, ids: Tensor, weights: Tensor, experts: RunExperts) -> Tensor:
        ranks = self.world.size
        count, choices = ids.shape
        (outgoing, incoming), (routes_out, routes_in) = (
            [b[: ranks * count] for b in pair] for pair in (self.tokens, self.routes)
        )
        chosen = (self.bounds[:, 0] <= ids) & (ids < self.bounds[:, 1])  # [ranks, tokens, choices]
        goes = chosen.any(-1, keepdim=True)
        nothing = x.new_zeros(())

        torch.where(goes, x, nothing, out=outgoing.view(ranks, count, -1))
        _stamp(outgoing)
        routes = routes_out.view(ranks, count, 2, choices)
        routes[:, :, 0] = torch.where(chosen, ids + 1, 0)
        routes[:, :, 1] = weights.view(torch.int32)
        self.world.all_to_all(outgoing, incoming)
        self.world.all_to_all(routes_out, routes_in)
        _expose_blanks(incoming)

        their_ids = routes_in[:, :choices] - 1
        their_weights = routes_in[:, choices:].contiguous().view(torch.float32)
        answers = experts(Activations(incoming), their_ids, their_weights)
        _stamp(answers)
        answers[:, 0].masked_fill_((their_ids < 0).all(-1), 0.0)  # shows up at a sender that did ask
        self.world.all_to_all(answers, incoming)
        _expose_blanks(incoming)
        # The sender's own routing says which answers count.
        answers = torch.where(goes, incoming.view(ranks, count, -1), nothing, out=outgoing.view(ranks, count, -1))
        return ordered_sum(answers) if self.world.ordered else answers.sum(0)
