"""The cache manager of a model with windows or recurrent states, which each running request keeps in a state slot.

Pages alone cannot resume such a model, so a prefix hit reaches only as far as a snapshot: a copy of a slot, made right
after the step that completed a page. `models/state.py` says what it holds. Two kinds are taken:

- Landmarks, where other requests are likely to branch off: at the end of a prompt's last full page, and where a prompt
  leaves the cached pages without having found a snapshot there. The second is how a system prompt comes to be shared.
- Passing ones, after every other chunk and at each page boundary of a reply. Each makes the request's previous one the
  first to be evicted, and the last one serves the next turn of the conversation.

An evicted snapshot goes to host memory, if there is some, unless a later one has replaced it in that way.
"""

from dataclasses import dataclass

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import CLEAR, Copy, Limits
from mlaserve.server.scheduler.cache import CacheManager, Pinned, PrefixMatch
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.slots import SlotPool


@dataclass
class _Snapshots:
    """Of one running request."""

    landmarks: tuple[int, ...]  # positions
    latest: int  # the position of the last one that it took or started from; 0: none
    latest_is_passing: bool = False
    slot: int | None = None  # of one being taken, which counts once the request is known to have reached `position`
    position: int = 0


def most_running(config: EngineConfig, max_seqs: int, state_slots: int) -> int:
    """A request holds its own slot and at most one for a snapshot. With room for both, taking one never fails."""
    return min(max_seqs, max(state_slots // 2, 1) if config.caches_prefixes else state_slots)


class StatefulCacheManager(CacheManager):
    def __init__(self, config: EngineConfig, limits: Limits) -> None:
        super().__init__(config, limits)
        self.slots = SlotPool(limits.state_slots)
        self.caching = self.takes_snapshots = config.caches_prefixes and limits.state_slots > 1
        self.max_running = most_running(config, limits.max_seqs, limits.state_slots)
        self._snapshots: dict[Request, _Snapshots] = {}
        if limits.host_snapshots:
            self.slots.on_evict = self.host_snapshots.store

    def reserve(self, request: Request, match: PrefixMatch) -> None:
        super().reserve(request, match)
        start = len(match.pages) * self.page_size
        key = self._key_at(request, start) if start else b""
        if not self.slots.has_snapshot(key) and (blocks := self.host_snapshots.find([key])):
            self.host_snapshots.hold(blocks)
            request.state_slot = self.slots.take()
            self.host_snapshots.load(blocks, [request.state_slot])
            self.host_snapshots.release(blocks)
        else:
            source = self.slots.use_snapshot(key) if start else CLEAR
            request.state_slot = self.slots.take()
            self.copies.append(Copy("state_slots", source, request.state_slot))
        landmarks = match.known_pages * self.page_size, len(self._keys(request)) * self.page_size
        self._snapshots[request] = _Snapshots(landmarks, latest=start)

    def chunk_end(self, request: Request, latest: int) -> int:
        """At the next landmark. Short of that, on a page boundary, unless the prompt ends or the chunk reaches none."""
        if not self.takes_snapshots:
            return latest
        for landmark in self._snapshots[request].landmarks:
            if request.planned < landmark <= latest:
                return landmark
        boundary = latest - latest % self.page_size
        return boundary if request.planned < boundary and latest < len(request.tokens) else latest

    def snapshot(self, request: Request, position: int) -> None:
        """If rejected drafts leave it short, its next step asks again, and that copy replaces this one."""
        snapshots = self._snapshots[request]
        if snapshots.slot is None:
            snapshots.slot = self.slots.take()
        snapshots.position = position
        self.copies.append(Copy("state_slots", request.state_slot, snapshots.slot))

    def commit(self, request: Request, written: int) -> None:
        super().commit(request, written)
        snapshots = self._snapshots[request]
        if snapshots.slot is None or written < snapshots.position:
            return
        if snapshots.latest_is_passing:
            self.slots.demote(self._key_at(request, snapshots.latest))
        is_new = self.slots.publish(snapshots.slot, self._key_at(request, snapshots.position))
        snapshots.slot = None
        snapshots.latest = snapshots.position
        snapshots.latest_is_passing = is_new and snapshots.position not in snapshots.landmarks

    def withdraw(self, request: Request) -> None:
        super().withdraw(request)
        self.slots.withdraw(self._keys(request))

    def release(self, request: Request) -> None:
        """As with its pages, the snapshots that its next turn may want count as used just now."""
        super().release(request)
        snapshots = self._snapshots.pop(request)
        self.slots.release(request.state_slot)
        if snapshots.slot is not None:
            self.slots.release(snapshots.slot)
        for position in (snapshots.landmarks[-1], snapshots.latest):
            if position and self.slots.has_snapshot(key := self._key_at(request, position)):
                self.slots.use_snapshot(key)

    def reset(self) -> None:
        super().reset()
        self.slots.forget()

    def pin(self, request: Request) -> Pinned:
        blocks = super().pin(request).blocks
        keys = self._keys(request)
        pages = self._resumable(keys, len(blocks["pages"]))
        if pages and self.slots.has_snapshot(key := keys[pages - 1]):
            self.host_snapshots.store(key, self.slots.use_snapshot(key))
        blocks["state_slots"] = self.host_snapshots.find(keys[pages - 1 : pages] if pages else [])
        self.host_snapshots.hold(blocks["state_slots"])
        return Pinned(blocks, pages if blocks["state_slots"] else 0)

    def _key_at(self, request: Request, position: int) -> bytes:
        return request.page_keys()[position // self.page_size - 1]

    def _resumable(self, keys: list[bytes], cached: int) -> int:
        on_host = self.host_snapshots.page_of
        while cached and not (self.slots.has_snapshot(keys[cached - 1]) or keys[cached - 1] in on_host):
            cached -= 1
        return cached


def cache_manager(config: EngineConfig, limits: Limits) -> CacheManager:
    return StatefulCacheManager(config, limits) if limits.state_slots else CacheManager(config, limits)
