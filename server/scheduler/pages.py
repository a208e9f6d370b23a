"""One replica's KV pages, and the prefix cache over them."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable

from mlaserve.server.scheduler.events import EventLog, Medium


class PagePool:
    """A page is blank, held by requests, or idle: cached, held by nobody, and taken back oldest first."""

    def __init__(self, count: int, medium: Medium = "GPU") -> None:
        self.count = count
        self.page_of: dict[bytes, int] = {}
        self.on_evict: Callable[[bytes, int], None] | None = None  # told of an idle page before it is taken back
        self.log: EventLog | None = None  # if routers listen
        self._blank = list(range(count - 1, -1, -1))
        self._holders = [0] * count
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._medium = medium
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def filled(self) -> float:
        """The share that is not blank."""
        return 1 - len(self._blank) / max(self.count, 1)

    def next_evicted(self, count: int) -> list[tuple[bytes, int]]:
        return [(self._key_of[page], page) for page in itertools.islice(self._idle, count)]

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run at the start of `keys`."""
        pages = []
        for key in keys:
            if (page := self.page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def cost_of_holding(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

    def gain_of_releasing(self, pages: list[int]) -> int:
        return sum(self._holders[page] == 1 for page in pages)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            if self.on_evict:
                self.on_evict(self._key_of[page], page)
            self._uncache(page)
        self._holders[page] = 1
        return page

    def take_many(self, count: int) -> list[int]:
        first = max(len(self._blank) - count, 0)
        pages = self._blank[first:][::-1]
        del self._blank[first:]
        for page in pages:
            self._holders[page] = 1
        return pages + [self.take() for _ in range(count - len(pages))]

    def publish(self, page: int, key: bytes) -> bool:
        """Only for a page that any later step finds written. False if another page has that key."""
        if key in self.page_of:
            return False
        self.page_of[key] = page
        self._key_of[page] = key
        return True

    def withdraw(self, pages: list[int]) -> None:
        """Take held pages out of the prefix cache."""
        for page in pages:
            if page in self._key_of:
                self._uncache(page)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a tail is worthless without its head, so it goes first
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def forget(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self.page_of.clear()
        self._key_of.clear()

    def _uncache(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self.page_of[key]
        if self.log:
            self.log.removed(key, self._medium)
