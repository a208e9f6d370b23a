"""The memory that a transfer engine reads into. From there, a rank copies what has arrived to its blocks.

An engine that has reported a failure may go on writing, as when a frozen peer wakes. Straight into the blocks, that
would spoil cached state long after its check. Here it can only spoil a pull whose checksum is still to be compared.
"""

import ctypes
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from queue import SimpleQueue

import numpy as np

from mlaserve.server.transfer.engines import Region, Span, TransferEngine, TransferError

BUFFER_BYTES = 2**24
_BUFFERS = 16  # more than the ranks of a peer, each of which can keep one waiting
_MOST_SPANS = 256  # of one read: Mooncake's queues are bounded


class Landing:
    def __init__(self) -> None:
        self._memory = np.empty(_BUFFERS * BUFFER_BYTES, np.uint8)
        self.region = Region(self._memory.ctypes.data, self._memory.nbytes)
        self._free: SimpleQueue[int] = SimpleQueue()  # addresses
        for offset in range(0, self.region.nbytes, BUFFER_BYTES):
            self._free.put(self.region.address + offset)
        self._turns: dict[bytes, threading.Lock] = defaultdict(threading.Lock)  # by peer

    def read(self, engine: TransferEngine, contact: bytes, spans: list[Span], deadline: float) -> None:
        """Several threads may call it."""
        for batch in _batches(spans):
            landed = []
            with self._turns[contact]:
                address = buffer = self._free.get()
                for span in batch:
                    landed.append(span._replace(local=address))
                    address += span.nbytes
                try:
                    if time.monotonic() > deadline:
                        raise TransferError("the read timed out")
                    engine.read(contact, landed, deadline)
                except Exception:
                    self._free.put(buffer)
                    raise
            for span, arrived in zip(batch, landed, strict=True):
                ctypes.memmove(span.local, arrived.local, span.nbytes)
            self._free.put(buffer)


def _batches(spans: list[Span]) -> Iterator[list[Span]]:
    """Each fits a buffer."""
    batch: list[Span] = []
    room = BUFFER_BYTES
    for local, remote, nbytes in spans:
        done = 0
        while done < nbytes:
            size = min(nbytes - done, room)
            batch.append(Span(local + done, remote + done, size))
            done += size
            room -= size
            if not room or len(batch) == _MOST_SPANS:
                yield batch
                batch = []
                room = BUFFER_BYTES
    if batch:
        yield batch
