"""One replica's state slots, and the snapshots among them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class SlotPool:
    """A slot is blank, held by one request, or a snapshot: cached under the key of the page at whose end it was taken.

    Nobody holds a snapshot, since a hit copies it. The least recently used one is taken back first.
    """

    def __init__(self, count: int) -> None:
        self.on_evict: Callable[[bytes, int], object] | None = None  # told of a snapshot that is still of use
        self._blank = list(range(count - 1, -1, -1))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._demoted: set[int] = set()

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._snapshots)

    def has_snapshot(self, key: bytes) -> bool:
        return key in self._snapshots

    def use_snapshot(self, key: bytes) -> int:
        self._snapshots.move_to_end(key)
        self._demoted.discard(self._snapshots[key])
        return self._snapshots[key]

    def take(self) -> int:
        if self._blank:
            return self._blank.pop()
        key, slot = self._snapshots.popitem(last=False)
        if self.on_evict and slot not in self._demoted:
            self.on_evict(key, slot)
        return slot

    def release(self, slot: int) -> None:
        self._blank.append(slot)

    def publish(self, slot: int, key: bytes) -> bool:
        """Turn a held slot into a snapshot. If `key` has one already, release the slot and return False."""
        if key in self._snapshots:
            self.use_snapshot(key)
            self.release(slot)
            return False
        self._snapshots[key] = slot
        self._demoted.discard(slot)
        return True

    def demote(self, key: bytes) -> None:
        """Make it the first to be taken back, and not worth keeping elsewhere."""
        if key in self._snapshots:
            self._demoted.add(self._snapshots[key])
            self._snapshots.move_to_end(key, last=False)

    def withdraw(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key in self._snapshots:
                self.release(self._snapshots.pop(key))

    def forget(self) -> None:
        self._blank += self._snapshots.values()
        self._snapshots.clear()
