"""The cache manager: which pages each request of a replica holds, and which prefixes are cached.

A request goes through `match`, `reserve`, any number of `grow` and `commit`, and `release`. The device runs steps in
order, so whatever is released can be handed out at once, even while a step that uses it is still in flight.

With host memory, an evicted page is copied there, and a hit may take each of its pages from either tier.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import Copy, Limits, Pool, Transfer
from mlaserve.server.scheduler.events import EventLog, Medium
from mlaserve.server.scheduler.host import HostPool
from mlaserve.server.scheduler.pages import PagePool
from mlaserve.server.scheduler.request import Request

ON_HOST = -1  # in place of a page
_STORED_TOGETHER = 16  # pages. Replies evict them one by one, and each copy costs a launch for every layer


class PrefixMatch(NamedTuple):
    pages: list[int]  # of the hit: the request can start right after them. Some may be ON_HOST
    known_pages: int  # how many leading pages are cached; the hit may be shorter
    growing: bool  # a running request is about to make the hit longer

    @property
    def resident(self) -> list[int]:
        return [page for page in self.pages if page != ON_HOST]


class Pinned(NamedTuple):
    """As much of a prompt's state as is cached, held in host memory."""

    blocks: dict[Pool, list[int]]  # its leading pages, and at most one snapshot
    pages: int  # after this many of those, a request can start


class CacheManager:
    """Serves a model whose state is all in pages. `stateful.py` adds state slots and snapshots."""

    takes_snapshots = False

    def __init__(self, config: EngineConfig, limits: Limits) -> None:
        self.page_size = config.page_size
        self.caching = config.caches_prefixes
        self.pages = PagePool(limits.pages)
        self.max_running = limits.max_seqs
        self.copies: list[Copy] = []  # for the next plan that is sent, like the next
        self.transfers: list[Transfer] = []
        self.on_withdraw: Callable[[list[bytes]], None] | None = None  # told the keys
        self.host_pages = HostPool("pages", limits.host_pages, self.copies)
        self.host_snapshots = HostPool("state_slots", limits.host_snapshots, self.copies)
        self.host: dict[Pool, HostPool] = {"pages": self.host_pages, "state_slots": self.host_snapshots}
        if limits.host_pages and config.enable_prefix_caching:
            self.pages.on_evict = self._offload
        self._step_loads = limits.step_loads
        self._listed_loads = 0  # among `copies`
        self._draft_positions = limits.draft_positions
        self._unwritten: dict[bytes, Request] = {}  # keys of pages that a running request is about to write

    @property
    def usage(self) -> float:
        return 1 - self.pages.available / self.pages.count

    def report_to(self, log: EventLog) -> None:
        self.pages.log = self.host_pages.log = log

    def sent(self) -> None:
        self.copies.clear()
        self.transfers.clear()
        self._listed_loads = 0

    def affinity(self, request: Request) -> int:
        """How many of its leading pages are cached here, or are about to be."""
        keys = self._keys(request)
        cached = len(self._find(keys))
        return cached + sum(1 for _ in itertools.takewhile(self._unwritten.__contains__, keys[cached:]))

    def match(self, request: Request) -> PrefixMatch:
        keys = [] if request.scores_prompt else self._keys(request)
        pages = self._find(keys)
        hit = self._resumable(keys, len(pages))
        return PrefixMatch(pages[:hit], len(pages), growing=hit < len(keys) and keys[hit] in self._unwritten)

    def pages_needed(self, request: Request) -> int:
        """For all its known tokens."""
        positions = min(len(request.tokens) + self._draft_positions, request.final_length - 1)
        return -(-positions // self.page_size)

    def shortfall(self, request: Request, match: PrefixMatch) -> int:
        """The pages that `reserve` would lack. Negative if some would be left."""
        resident = match.resident
        new = self.pages_needed(request) - len(resident)
        return new + self.pages.cost_of_holding(resident) - self.pages.available

    def relief(self, victim: Request, match: PrefixMatch) -> int:
        """How far releasing `victim` would lower the shortfall."""
        return self.pages.gain_of_releasing(list(set(victim.pages) - set(match.pages)))

    def prefetch(self, request: Request, match: PrefixMatch) -> bool:
        """If more of the hit is in host memory than can come beside the next step, bring that much and return True.

        There must be no shortfall. The pages are then cached like any others, and are the last to be evicted.
        """
        room = max(self._step_loads - self._listed_loads, 0)
        if not self._step_loads or match.pages.count(ON_HOST) <= room:
            return False
        pages = self._hold_hit(request, match, room)
        self.pages.release([page for page in pages if page != ON_HOST])
        request.prefetched_pages += room
        return True

    def reserve(self, request: Request, match: PrefixMatch) -> None:
        """Give it the hit, and room for the rest of its known tokens."""
        hit = len(match.pages)
        request.pages = self._hold_hit(request, match, hit) + self.pages.take_many(self.pages_needed(request) - hit)
        request.published = hit
        self._unwritten.update(dict.fromkeys(self._keys(request)[hit:], request))

    def grow(self, request: Request) -> bool:
        """Give it one more page, if there is one."""
        if not self.pages.available:
            return False
        request.pages.append(self.pages.take())
        return True

    def chunk_end(self, request: Request, latest: int) -> int:
        """Where its next chunk should end: past `request.planned`, and no later than `latest`."""
        return latest

    def snapshot(self, request: Request, position: int) -> None:
        """The step in flight may bring it to this page boundary. Only where `takes_snapshots`."""
        raise NotImplementedError

    def commit(self, request: Request, written: int) -> None:
        """The device has computed this many of its tokens, and found them sound. Offer them to later requests."""
        first = request.published
        request.published = written // self.page_size
        if self.caching:
            keys = request.page_keys()
            for index in range(first, request.published):
                self._publish(request, index, request.pages[index])
                self._unwritten.pop(keys[index], None)

    def withdraw(self, request: Request) -> None:
        """Take all that it has read or written out of the prefix cache."""
        self.pages.withdraw(request.pages)
        for pool in self.host.values():
            pool.drop(self._keys(request))
        if self.on_withdraw:
            self.on_withdraw(self._keys(request))

    def release(self, request: Request) -> None:
        for key in self._keys(request)[request.published :]:
            if self._unwritten.get(key) is request:
                del self._unwritten[key]
        self.pages.release(request.pages)
        request.pages = []

    def reset(self) -> None:
        """Empty the prefix cache. Running requests keep what they hold."""
        for pool in (self.pages, self.host_pages, self.host_snapshots):
            pool.forget()
        if self.pages.log:
            self.pages.log.cleared()

    def pin(self, request: Request) -> Pinned:
        """Until `unpin`, no eviction or reset takes these blocks."""
        host = self.host_pages
        keys = self._keys(request)[: request.prompt_pages]
        pages = self._find(keys)
        present = [host.page_of[key] for key in keys[: len(pages)] if key in host.page_of]
        host.hold(present)  # or the others could take their place
        blocks: list[int] = []
        for key, page in zip(keys, pages, strict=False):
            self._store(key, page)
            if key not in host.page_of:
                break
            blocks.append(host.page_of[key])
            host.hold(blocks[-1:])
        host.release(present)
        return Pinned({"pages": blocks, "state_slots": []}, len(blocks))

    def unpin(self, blocks: dict[Pool, list[int]]) -> None:
        for pool, held in blocks.items():
            self.host[pool].release(held)

    def adopt(self, request: Request, pages: int, blocks: dict[Pool, list[int]]) -> None:
        """Another server has filled these held blocks with the state that ends after `pages` of its prompt."""
        keys = request.page_keys()
        for index, block in enumerate(blocks["pages"], pages - len(blocks["pages"])):
            if self.host_pages.publish(block, keys[index]):
                self._announce(request, index, "CPU")
        for block in blocks["state_slots"]:
            self.host_snapshots.publish(block, keys[pages - 1])

    def _find(self, keys: list[bytes]) -> list[int]:
        """The longest run at the start of `keys` that either tier has."""
        pages = self.pages.find(keys)
        if self.host_pages.count:
            for key in itertools.islice(keys, len(pages), None):
                page = self.pages.page_of.get(key, ON_HOST)
                if page == ON_HOST and key not in self.host_pages.page_of:
                    break
                pages.append(page)
        return pages

    def _hold_hit(self, request: Request, match: PrefixMatch, most_loads: int) -> list[int]:
        """The match's pages, held. The first `most_loads` of those in host memory are brought to the device."""
        pages = match.pages.copy()
        absent = [index for index, page in enumerate(pages) if page == ON_HOST]
        blocks = [self.host_pages.page_of[request.page_keys()[index]] for index in absent]
        self.pages.hold(match.resident)
        self.host_pages.hold(blocks)  # or the pages that make room for them could take their place
        targets = self.pages.take_many(min(len(absent), most_loads))
        for index, page in zip(absent, targets, strict=False):
            pages[index] = page
            self._publish(request, index, page)
        self.host_pages.load(blocks[: len(targets)], targets)
        self.host_pages.release(blocks)
        self._listed_loads += len(targets)
        return pages

    def _publish(self, request: Request, index: int, page: int) -> None:
        if self.pages.publish(page, request.page_keys()[index]):
            self._announce(request, index, "GPU")

    def _announce(self, request: Request, index: int, medium: Medium) -> None:
        """Routers go by the tokens alone, so a salted page would mislead them, and show a private prompt."""
        if self.pages.log and not request.salted:
            keys = request.page_keys()
            tokens = request.tokens[index * self.page_size : (index + 1) * self.page_size]
            self.pages.log.stored(keys[index], keys[index - 1] if index else None, tokens, medium)

    def _offload(self, key: bytes, page: int) -> None:
        """A page is being evicted. If that takes a copy, those that are next in line go with it."""
        if self._store(key, page):
            for following in self.pages.next_evicted(min(_STORED_TOGETHER - 1, self.host_pages.available // 8)):
                self._store(*following)

    def _store(self, key: bytes, page: int) -> bool:
        copied = self.host_pages.store(key, page)
        if copied and self.pages.log:
            self.pages.log.offloaded(key)
        return copied

    def _keys(self, request: Request) -> list[bytes]:
        return request.page_keys() if self.caching else []

    def _resumable(self, keys: list[bytes], cached: int) -> int:
        """Of `cached` leading pages, the most after which a request can start."""
        return cached
