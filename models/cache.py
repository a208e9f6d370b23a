"""A rank's pages and state slots: the tensors behind the layers' declarations."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mlaserve.models.state import Buffer, Owned, Paged, Shared, StateLayout

Pool = Literal["pages", "state_slots"]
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
    """Each buffer of each layer is an allocation of its own, which keeps AMD's buffer loads usable up to 2 GiB."""

    def __init__(
        self, layout: StateLayout, pages: int, state_slots: int, device: torch.device, fp8_dtype: torch.dtype
    ) -> None:
        def allocate(state: Owned, buffer: Buffer) -> Allocation:
            paged = isinstance(state, Paged)
            shape = pages if paged else state_slots, *layout.unit_shape(state, buffer)
            dtype = fp8_dtype if buffer.dtype == "fp8" else getattr(torch, buffer.dtype)
            return Allocation(
                "pages" if paged else "state_slots", buffer, torch.empty(shape, dtype=dtype, device=device)
            )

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
        for allocation in self.allocations(pool):
            allocation.raw[targets] = allocation.raw[sources]

    def clear(self, pool: Pool, targets: Tensor) -> None:
        for allocation in self.allocations(pool):
            allocation.raw.index_fill_(0, targets.long(), 0)
