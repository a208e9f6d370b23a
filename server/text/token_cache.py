"""The ids of earlier turns, so that a conversation's next request tokenizes only what is new.

A tokenizer cuts a text at its added tokens first, and encodes the stretches between them each by itself. Chat templates
put such tokens around every message. So a stretch has the same ids in any prompt, and is the unit that is kept.
"""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator

from mlaserve.server.text import windows
from mlaserve.server.text.tokenizer import Tokenizer

CACHED_BYTES = 2**28  # about 300 conversations of 100,000 tokens
_ENTRY_BYTES = 400  # beside its text and its ids
_LARGEST_SHARE = 16  # no entry takes more than this part of the cache

_Key = tuple[str | None, str]  # a `cache_salt` and a stretch: a hit is quick, so it must tell nothing of other salts


class TokenCache:
    """Drops the least recently used. Several threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer, capacity: int = CACHED_BYTES) -> None:
        self._tokenizer = tokenizer
        self._capacity = capacity
        self._entries: OrderedDict[_Key, array[int]] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0  # in bytes

    def windows(self, text: str, escape: str, cache_salt: str | None) -> Iterator[list[int]]:
        """The ids of `Tokenizer.split_windows`, a bounded number at a time."""
        batch: list[str | int] = []
        characters = 0
        for part in self._tokenizer.split(text, escape):
            is_long = isinstance(part, str) and len(part) > windows.WINDOW
            if is_long or characters > windows.WINDOW:
                yield self._batch_ids(batch, cache_salt)
                batch = []
                characters = 0
            if isinstance(part, str) and is_long:
                yield from self._long_windows((cache_salt, part))
            else:
                batch.append(part)
                characters += len(part) if isinstance(part, str) else 1
        yield self._batch_ids(batch, cache_salt)

    def _batch_ids(self, parts: list[str | int], cache_salt: str | None) -> list[int]:
        """The misses are encoded in one call: each call gives up the interpreter lock, and waits to get it back."""
        found = {part: self._get((cache_salt, part)) for part in parts if isinstance(part, str)}
        known = {text: ids for text, ids in found.items() if ids is not None}
        misses = [text for text in found if text not in known]
        for text, ids in zip(misses, self._tokenizer.encode_plain_batch(misses), strict=True):
            known[text] = array("i", ids)
            self._put((cache_salt, text), known[text])
        joined = array("i")
        for part in parts:
            joined.extend(known[part] if isinstance(part, str) else [part])
        return joined.tolist()

    def _long_windows(self, key: _Key) -> Iterator[list[int]]:
        if (ids := self._get(key)) is not None:
            yield from (ids[start : start + windows.WINDOW].tolist() for start in range(0, len(ids), windows.WINDOW))
            return
        ids = array("i")
        for window in self._tokenizer.plain_windows(key[1]):
            ids.extend(window)
            yield window
        self._put(key, ids)

    def _get(self, key: _Key) -> "array[int] | None":
        with self._lock:
            if (ids := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return ids

    def _put(self, key: _Key, ids: "array[int]") -> None:
        size = _entry_size(key, ids)
        with self._lock:
            if key in self._entries or size > self._capacity // _LARGEST_SHARE:
                return
            self._entries[key] = ids
            self.size += size
            while self.size > self._capacity:
                self.size -= _entry_size(*self._entries.popitem(last=False))


def _entry_size(key: _Key, ids: "array[int]") -> int:
    """Not by `sys.getsizeof`, whose answer for a text grows once a library has asked for its UTF-8."""
    characters = sum(len(text) * (1 if text.isascii() else 8) for text in key if text)
    return _ENTRY_BYTES + characters + ids.itemsize * len(ids)
