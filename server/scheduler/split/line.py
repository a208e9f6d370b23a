"""The sockets between the schedulers of a split. Nothing here blocks, and nothing that arrives can end the engine."""

import logging
from typing import Any, cast

import msgspec
import zmq

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Address
from mlaserve.server.ipc.sockets import open_socket, readable
from mlaserve.server.scheduler.split.protocol import VERSION, Answer, Question, Refused
from mlaserve.server.scheduler.split.sides import Split

logger = logging.getLogger(__name__)

_VERSION = str(VERSION).encode()
_LONGEST_MESSAGE = 2**24
_MOST_QUEUED = 2**16  # messages for or from one asker
_AT_ONCE = 1024  # messages from one socket, so that steps go on between them


class PeerLine:
    """It takes its port at once, so that a start fails early. Call `open` once the ranks are ready."""

    _split: Split

    def __init__(self, context: zmq.Context, poller: zmq.Poller, config: EngineConfig) -> None:
        assert config.kv_transfer_config
        transfer = config.kv_transfer_config
        self.port = 0  # where it listens, if it does
        self._context = context
        self._poller = poller
        self._config = config
        self._prefillers: dict[Address, zmq.Socket] = {}
        self._listener = None
        if transfer.produces:
            self._listener = self._new_socket(zmq.ROUTER)
            self._listener.set_hwm(_MOST_QUEUED)
            try:
                self._listener.bind(f"tcp://{transfer.kv_ip}:{transfer.kv_port or '*'}")
            except zmq.ZMQError as error:
                raise ConfigError(f"--kv-transfer-config: cannot listen at kv_ip and kv_port: {error}") from error
            self.port = int(self._listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def open(self, split: Split) -> None:
        self._split = split
        if self._listener:
            self._poller.register(self._listener, zmq.POLLIN)

    def receive(self) -> None:
        leases, pulls = self._split
        for asker, *frames in _arrived(self._listener):
            origin = cast(str, frames[0].get("Peer-Address"))
            try:
                if not self._config.is_peer(origin):
                    raise ValueError(f"its --kv-transfer-peers does not list {origin}")
                question = _decode(frames, Question)
            except ValueError as error:
                logger.warning("turned away %s, which asked for KV: %s", origin, error)
                leases.answers.append((asker.bytes, Refused(None, str(error))))
            else:
                leases.hear(asker.bytes, question)
        for address, socket in self._prefillers.items():
            for frames in _arrived(socket):
                try:
                    answer = _decode(frames, Answer)
                except ValueError as error:
                    answer = Refused(None, str(error))
                pulls.hear(address, answer)

    def send(self) -> None:
        leases, pulls = self._split
        for asker, answer in leases.answers:
            assert self._listener
            self._listener.send_multipart([asker, _VERSION, msgspec.msgpack.encode(answer)])
        leases.answers.clear()
        questions = pulls.questions
        pulls.questions = []
        for address, question in questions:
            try:
                self._socket_to(address).send_multipart([_VERSION, msgspec.msgpack.encode(question)], zmq.NOBLOCK)
            except zmq.ZMQError as error:  # there are too many sockets, or this one met something else than ZeroMQ
                pulls.hear(address, Refused(None, f"it cannot be reached: {error}"))
        for address in self._prefillers.keys() - pulls.peers.keys():
            socket = self._prefillers.pop(address)
            self._poller.unregister(socket)
            socket.close()  # it lingers for its last message

    def _socket_to(self, address: Address) -> zmq.Socket:
        if address not in self._prefillers:
            self._prefillers[address] = self._new_socket(zmq.DEALER)
            self._poller.register(self._prefillers[address], zmq.POLLIN)
            self._prefillers[address].connect("tcp://{}:{}".format(*address))
        return self._prefillers[address]

    def _new_socket(self, kind: int) -> zmq.Socket:
        socket = open_socket(self._context, kind)
        socket.maxmsgsize = _LONGEST_MESSAGE
        return socket


def _arrived(socket: zmq.Socket | None) -> list[list[zmq.Frame]]:
    messages: list[list[zmq.Frame]] = []
    while socket and len(messages) < _AT_ONCE and readable(socket):
        messages.append(socket.recv_multipart(copy=False))
    return messages


def _decode(frames: list[zmq.Frame], kind: Any) -> Any:
    if len(frames) != 2 or frames[0].bytes != _VERSION:
        raise ValueError(f"the two servers do not both speak version {VERSION} of mlaserve's KV transfer")
    try:
        return msgspec.msgpack.decode(frames[1].buffer, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"a message is malformed: {error!s:.200}") from error
