"""Tells routers what the prefix cache holds, in vLLM's format of KV events.

Each replica has a PUB socket. A message has three frames: the topic, a counter, and one step's events. Nothing here
blocks, so a slow subscriber loses messages. It can ask the ROUTER socket for all from a counter on.
"""

import logging
import time
from array import array
from collections import deque
from typing import Literal, NamedTuple

import msgspec
import zmq
from msgspec import Struct

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import KvEventsConfig
from mlaserve.server.ipc.sockets import open_socket, readable

logger = logging.getLogger(__name__)

_COUNTER_BYTES = 8
_END_OF_REPLAY = (-1).to_bytes(_COUNTER_BYTES, signed=True)

Medium = Literal["GPU", "CPU"]


class BlockStored(Struct, tag=True):
    block_hashes: list[int]  # of consecutive pages
    parent_block_hash: int | None  # None: they begin a prompt
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = "GPU"
    lora_name: None = None


class BlockRemoved(Struct, tag=True):
    block_hashes: list[int]
    medium: str = "GPU"


class AllBlocksCleared(Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


def _block_hash(key: bytes) -> int:
    return int.from_bytes(key[:8])


class EventLog:
    """One replica's events since they were last published. Neighbours of one kind are joined."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._on_gpu: dict[bytes, tuple[bytes | None, array[int]]] = {}  # each announced page's parent and tokens

    def stored(self, key: bytes, parent_key: bytes | None, tokens: "array[int]", medium: Medium = "GPU") -> None:
        if medium == "GPU":
            self._on_gpu[key] = parent_key, tokens
        parent = _block_hash(parent_key) if parent_key else None
        last = self.events[-1] if self.events else None
        if isinstance(last, BlockStored) and last.block_hashes[-1] == parent and last.medium == medium:
            last.block_hashes.append(_block_hash(key))
            last.token_ids += tokens
        else:
            self.events.append(BlockStored([_block_hash(key)], parent, tokens.tolist(), len(tokens), medium=medium))

    def offloaded(self, key: bytes) -> None:
        """A page of the GPU is now in host memory too."""
        if key in self._on_gpu:
            self.stored(key, *self._on_gpu[key], "CPU")

    def removed(self, key: bytes, medium: Medium) -> None:
        if medium == "GPU":
            self._on_gpu.pop(key, None)
        last = self.events[-1] if self.events else None
        if isinstance(last, BlockRemoved) and last.medium == medium:
            last.block_hashes.append(_block_hash(key))
        else:
            self.events.append(BlockRemoved([_block_hash(key)], medium))

    def cleared(self) -> None:
        self._on_gpu.clear()
        self.events.append(AllBlocksCleared())


class _Message(NamedTuple):
    topic: bytes
    counter: bytes
    batch: bytes


class Publisher:
    """Of one replica."""

    def __init__(self, context: zmq.Context, config: KvEventsConfig, replica: int) -> None:
        self.log = EventLog()
        self._replica = replica
        self._topic = config.topic.encode()
        self._counter = 0
        self._recent: deque[_Message] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._socket = _open(context, zmq.PUB, _of_replica(config.endpoint, replica), config.listens, config.hwm)
        self.replays = None
        if config.replay_endpoint:
            endpoint = _of_replica(config.replay_endpoint, replica)
            self.replays = _open(context, zmq.ROUTER, endpoint, listens=True, most_queued=config.buffer_steps + 1)

    def publish(self) -> None:
        if self.log.events:
            batch = msgspec.msgpack.encode([time.time(), self.log.events, self._replica])
            self.log.events = []
            message = _Message(self._topic, self._counter.to_bytes(_COUNTER_BYTES), batch)
            self._counter += 1
            self._recent.append(message)
            self._socket.send_multipart(message)

    def answer_replay(self) -> None:
        """At most one, so that steps go on between them."""
        if not self.replays or not readable(self.replays):
            return
        client, *request = self.replays.recv_multipart()
        if list(map(len, request)) != [0, _COUNTER_BYTES]:
            logger.warning("a request to replay KV events must be an empty frame and a counter of 8 bytes")
            return
        for message in self._recent:
            if message.counter >= request[1]:  # big-endian bytes sort as their numbers do
                self.replays.send_multipart([client, b"", *message], copy=False)
        self.replays.send_multipart([client, b"", *_Message(b"", _END_OF_REPLAY, b"")])


def _of_replica(endpoint: str, replica: int) -> str:
    """Replicas take consecutive ports."""
    if not replica:
        return endpoint
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + replica}" if endpoint.startswith("tcp://") else f"{endpoint}_dp{replica}"


def _open(context: zmq.Context, kind: int, endpoint: str, listens: bool, most_queued: int) -> zmq.Socket:
    opened = open_socket(context, kind)
    opened.set_hwm(most_queued)
    opened.maxmsgsize = 1024  # of what comes in: a subscription, or a counter
    opened.ipv6 = "[" in endpoint
    try:
        (opened.bind if listens else opened.connect)(endpoint)
    except zmq.ZMQError as error:
        raise ConfigError(f"--kv-events-config: cannot use {endpoint}: {error}") from error
    return opened
