"""The prefix cache's second tier: pages and snapshots that the device has given up, as blocks in host memory.

Copies take effect in the order of the plans. So a block counts as stored, and a page as loaded, as soon as its copy is
listed. A block stays after a hit, which makes the next eviction of that page free.
"""

from collections.abc import Iterable

from mlaserve.server.ipc.wire import Copy, Pool
from mlaserve.server.scheduler.pages import PagePool


class HostPool(PagePool):
    """The blocks of one pool of the device. One that is held is not given to another key."""

    def __init__(self, pool: Pool, count: int, copies: list[Copy]) -> None:
        super().__init__(count, medium="CPU")
        self.stores = 0  # since the start
        self.loads = 0
        self._pool = pool
        self._copies = copies

    def store(self, key: bytes, source: int) -> bool:
        """Keep what the device has at `source`, as the most recently used. True if that takes a copy."""
        if (block := self.page_of.get(key)) is not None:
            self.hold([block])
            self.release([block])
            return False
        if not self.available:
            return False
        block = self.take()
        self.publish(block, key)
        self.release([block])
        self._copies.append(Copy(self._pool, source, block, "to_host"))
        self.stores += 1
        return True

    def load(self, blocks: list[int], targets: list[int]) -> None:
        self._copies += (Copy(self._pool, *pair, "from_host") for pair in zip(blocks, targets, strict=True))
        self.loads += len(blocks)

    def drop(self, keys: Iterable[bytes]) -> None:
        blocks = [self.page_of[key] for key in keys if key in self.page_of]
        self.hold(blocks)
        self.withdraw(blocks)
        self.release(blocks)
