"""A rank's stripes of the blocks in host memory, and the copies between those and the device.

Only packing and unpacking run on the steps' stream, at the speed of the device's own memory. Between them and the host
lie banks of staging memory, and each direction has a stream of its own:

    store:  pools --pack--> bank --(outward stream)--> host       beside the step that follows
    load:   host --(inward stream)--> bank --unpack--> pools      beside the step that still runs

So copies take effect in the plan's order, and a step waits for the link only once a direction's banks are all busy.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlaserve.models.cache import StatePools
from mlaserve.models.errors import ConfigError
from mlaserve.models.mesh import RankGroup
from mlaserve.server.ipc.wire import Copy, Pool
from mlaserve.server.memory.blocks import BlockFormat
from mlaserve.server.runner.packing import Packer
from mlaserve.server.runner.transfer import upload

BATCH_BYTES = 2**27  # of whole blocks, packed at once
STAGING_BYTES = 2**29  # of a GPU, for each direction
_RUN_BYTES = 2**24  # of one call; a step's own small copies can go between two

Event = Any  # of the device's module


@dataclass
class _Bank:
    memory: Tensor
    free: Event  # completes when its last use has


class _Lane:
    """One direction."""

    def __init__(self, device: torch.device, bank_bytes: int) -> None:
        module = torch.get_device_module(device)
        count = max(STAGING_BYTES // bank_bytes, 1) if device.type == "cuda" else 1
        self.stream = module.Stream()
        self._banks = deque(
            _Bank(torch.empty(bank_bytes, dtype=torch.uint8, device=device), module.Event()) for _ in range(count)
        )

    def next_bank(self) -> _Bank:
        self._banks.rotate()
        return self._banks[0]


class HostMemory:
    """Make it before the KV cache is sized, since the banks take device memory, and call `allocate` after."""

    def __init__(self, formats: dict[Pool, BlockFormat], group: RankGroup, device: torch.device) -> None:
        self.formats = formats
        self.stripes: dict[Pool, Tensor] = {}  # [blocks, stripe bytes]
        self._device = device
        self._module = torch.get_device_module(device)
        self._device_index = self._module.current_device()
        self._packers = {pool: Packer(pool, format, group, device) for pool, format in formats.items()}
        self._bank_bytes = max(BATCH_BYTES // group.size, *(format.stripe_bytes for format in formats.values()))
        self._outward = _Lane(device, self._bank_bytes)
        self._inward = _Lane(device, self._bank_bytes)
        self._stored: dict[Pool, dict[int, Event]] = {pool: {} for pool in formats}  # each block's latest store

    @property
    def staged_pages(self) -> int:
        """How many a GPU's banks hold in each direction; 0 if pages take no memory."""
        stripe_bytes = self.formats["pages"].stripe_bytes
        return stripe_bytes and self._bank_bytes // stripe_bytes * max(STAGING_BYTES // self._bank_bytes, 1)

    def allocate(self, blocks: dict[Pool, int]) -> None:
        for pool, count in blocks.items():
            self.stripes[pool] = stripes = torch.empty(count, self.formats[pool].stripe_bytes, dtype=torch.uint8)
            if stripes.numel() and self._device.type == "cuda":
                _pin(stripes, self)

    def store(self, copies: list[Copy], pools: StatePools) -> None:
        """They are of one pool, and have different targets, like those of `load`."""
        pool = copies[0].pool
        for blocks, places in self._batches(pool, [(copy.target, copy.source) for copy in copies]):
            bank = self._outward.next_bank()
            staged = self._staged(bank, pool, len(blocks))
            bank.free.wait()
            self._packers[pool].pack(pools, places, staged)
            packed = self._mark()  # which also follows every earlier load from these blocks
            with self._module.stream(self._outward.stream):
                packed.wait()
                for on_host, on_device in self._runs(pool, blocks, staged):
                    on_host.copy_(on_device, non_blocking=True)
                bank.free = self._mark()
            self._stored[pool].update(dict.fromkeys(blocks, bank.free))

    def load(self, copies: list[Copy], pools: StatePools) -> None:
        pool = copies[0].pool
        for blocks, places in self._batches(pool, [(copy.source, copy.target) for copy in copies]):
            bank = self._inward.next_bank()
            staged = self._staged(bank, pool, len(blocks))
            with self._module.stream(self._inward.stream):
                for event in self.stores_of({pool: blocks}) | {bank.free}:
                    event.wait()
                for on_host, on_device in self._runs(pool, blocks, staged):
                    on_device.copy_(on_host, non_blocking=True)
                arrived = self._mark()
            arrived.wait()
            self._packers[pool].unpack(pools, places, staged)
            bank.free = self._mark()

    def enter_thread(self) -> None:
        """For another thread that will ask the events, which would otherwise open a context on the first GPU."""
        self._module.set_device(self._device_index)

    def stores_of(self, blocks: dict[Pool, list[int]]) -> set[Event]:
        """Once these have completed, no copy that was launched still writes to the blocks."""
        return {self._stored[pool][block] for pool in blocks for block in blocks[pool] if block in self._stored[pool]}

    def loads_so_far(self) -> Event:
        """Once it has completed, no copy that was launched still reads any block."""
        with self._module.stream(self._inward.stream):
            return self._mark()

    def _mark(self) -> Event:
        """Completes after all that the current stream has been given."""
        event = self._module.Event()
        event.record()
        return event

    def _batches(self, pool: Pool, pairs: list[tuple[int, int]]) -> Iterator[tuple[list[int], Tensor]]:
        """Ascending blocks, and their places on the device, for a bank at a time."""
        if stripe_bytes := self.formats[pool].stripe_bytes:
            pairs.sort()
            size = self._bank_bytes // stripe_bytes
            for first in range(0, len(pairs), size):
                blocks, places = zip(*pairs[first : first + size], strict=True)
                yield list(blocks), upload([places], self._device)[0].long()

    def _staged(self, bank: _Bank, pool: Pool, count: int) -> Tensor:
        return bank.memory[: count * self.formats[pool].stripe_bytes].view(count, -1)

    def _runs(self, pool: Pool, blocks: list[int], staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Neighbouring blocks move in one call."""
        longest = max(_RUN_BYTES // staged.shape[1], 1)
        first = 0
        for end in range(1, len(blocks) + 1):
            if end == len(blocks) or blocks[end] != blocks[end - 1] + 1 or end - first == longest:
                yield self.stripes[pool][blocks[first] : blocks[end - 1] + 1], staged[first:end]
                first = end


def _pin(tensor: Tensor, owner: object) -> None:
    """In place, because torch's allocator of pinned memory rounds each size up to a power of two."""
    runtime = torch.cuda.cudart()
    tensor.zero_()  # touches the pages with several threads, where the driver would use one
    if error := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise ConfigError(
            f"cannot pin {tensor.nbytes:,} bytes of host memory for the KV cache (the driver's error {error}). "
            "Lower --kv-offloading-size, or lift the limit on locked memory, as with Docker's --ulimit memlock=-1"
        )
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(tensor.data_ptr())).atexit = False
