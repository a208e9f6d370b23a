"""A rank's pages and state slots: the tensors behind the layers' declarations."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mlaserve.models.state import Buffer, Owned, Paged, Shared, StateLayout

Pool = Literal["pages", "state_slots"]
_COPIED_BYTES = 2**28  # at a time, unless one layer's take more
StateTensors = tuple[Tensor, ...]  # one for each buffer of a declaration


class Allocation(NamedTuple):
    pool: Pool
    buffer: Buffer
    tensor: Tensor  # [pages or state slots, ...]

    @property
    def raw(self) -> Tensor:
        """As bytes, which can be indexed whatever the dtype."""
        return self.tensor.view(torch.uint8)


class StatePools:
    """Each paged buffer of each layer is an allocation of its own, which keeps AMD's buffer loads usable up to 2 GiB.

    State slots are copied all the time, so their buffers of one shape lie in one tensor, and a few launches copy all.
    """

    def __init__(
        self, layout: StateLayout, pages: int, state_slots: int, device: torch.device, fp8_dtype: torch.dtype
    ) -> None:
        def form(state: Owned, buffer: Buffer) -> tuple[tuple[int, ...], torch.dtype]:
            return layout.unit_shape(state, buffer), fp8_dtype if buffer.dtype == "fp8" else getattr(
                torch, buffer.dtype
            )

        in_slots = (state for state in layout.owned() if not isinstance(state, Paged))
        counts = Counter(form(state, buffer) for state in in_slots for buffer in state.buffers)
        room = -(-state_slots // 8) * 8  # so that every buffer starts as aligned as the first
        self._stacks = {
            (shape, dtype): torch.empty((count, room, *shape), dtype=dtype, device=device)
            for (shape, dtype), count in counts.items()
        }
        unclaimed = {key: iter(stack[:, :state_slots]) for key, stack in self._stacks.items()}

        def allocate(state: Owned, buffer: Buffer) -> Allocation:
            shape, dtype = form(state, buffer)
            if isinstance(state, Paged):
                return Allocation("pages", buffer, torch.empty((pages, *shape), dtype=dtype, device=device))
            return Allocation("state_slots", buffer, next(unclaimed[shape, dtype]))

        self._layers: list[list[list[Allocation]]] = []  # by layer, declaration and buffer
        for states in layout.layers:
            self._layers.append([])
            for state in states:
                if isinstance(state, Shared):
                    self._layers[-1].append(self._layers[state.layer][state.index])
                else:
                    self._layers[-1].append([allocate(state, buffer) for buffer in state.buffers])

    def tensors(self, layer: int) -> list[StateTensors]:
        """For each of the layer's declarations."""
        return [tuple(allocation.tensor for allocation in state) for state in self._layers[layer]]

    def allocations(self, pool: Pool, layers: list[int] | None = None) -> Iterator[Allocation]:
        """Each once, of `layers` or of all."""
        chosen = self._layers if layers is None else [self._layers[layer] for layer in layers]
        distinct = {id(state): state for states in chosen for state in states}
        return (allocation for state in distinct.values() for allocation in state if allocation.pool == pool)

    def copy(self, pool: Pool, sources: Tensor, targets: Tensor) -> None:
        """All sources are read before any target is written."""
        for stack in self._as_words(pool):
            for part in stack.split(max(_COPIED_BYTES // (len(sources) * stack[0, 0].nbytes), 1)):
                part[:, targets] = part[:, sources]

    def clear(self, pool: Pool, targets: Tensor) -> None:
        places = targets.long()
        for stack in self._as_words(pool):
            stack.index_fill_(1, places, 0)

    def _as_words(self, pool: Pool) -> Iterator[Tensor]:
        """The pool as [buffers, pages or state slots, integers]."""
        stacks = (
            self._stacks.values() if pool == "state_slots" else (each.tensor[None] for each in self.allocations(pool))
        )
        for stack in stacks:
            raw = stack.flatten(2).view(torch.uint8)
            yield raw if raw.shape[2] % 4 else raw.view(torch.int32)
