"""The scheduler's line to the workers and to the other nodes."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq

from mlaserve.models.errors import ConfigError
from mlaserve.server.ipc.messages import Stop
from mlaserve.server.ipc.sockets import master_address, open_socket, ranks_address, readable
from mlaserve.server.ipc.wire import (
    Join,
    Leave,
    Limits,
    Phase,
    Pulse,
    Reachable,
    Report,
    Result,
    ToScheduler,
    ToWorker,
    Vote,
)
from mlaserve.server.process.child import EngineDied, Launch
from mlaserve.server.process.nodes import PULSE_SECONDS, SILENCE_SECONDS
from mlaserve.server.scheduler.phases import Phases

logger = logging.getLogger(__name__)
_REMINDER_SECONDS = 30


@dataclass
class _Node:
    ranks: list[int]
    heard: float


class Ranks:
    def __init__(self, context: zmq.Context, launch: Launch, settings: dict[str, Any] | None) -> None:
        self.config = config = launch.config
        self.socket = open_socket(context, zmq.ROUTER)
        self.socket.bind(ranks_address(config, launch.private_folder))
        if config.spans_nodes:
            try:
                self.socket.bind(address := master_address(config))
            except zmq.ZMQError as error:
                raise ConfigError(f"cannot listen for the other nodes: {error}") from error
            if address.startswith("tcp://127."):  # the default, and what many machines resolve their own name to
                logger.warning("--master-addr %s is a loopback address: no other machine can join", config.master_addr)
        self.limits: Limits | None = None  # once every rank is ready
        self.reachable: dict[int, Reachable] = {}  # by rank, in a split
        self.phases = Phases(config)
        self._settings = settings
        self._decoder = msgspec.msgpack.Decoder(ToScheduler)
        self._workers: dict[bytes, int] = {}  # each one's rank
        self._couriers: set[bytes] = set()
        self._nodes: dict[bytes, _Node] = {}
        self._claimed = set(config.ranks)
        self._votes: dict[int, int] = {}
        self._ready: list[Limits] = []
        self._pulsed = self._reminded = time.monotonic()

    def send(self, message: ToWorker) -> None:
        self._send(self._workers, message)

    def stop_nodes(self, stop: Stop) -> None:
        self._send(self._nodes, stop)

    def results(self) -> Iterator[Result | Report | Leave]:
        """Deal with whatever has arrived, and pass on the results, reports and requests for a drain."""
        while readable(self.socket):
            sender, *frames = self.socket.recv_multipart()
            try:
                message = self._decoder.decode(frames[-1])
            except msgspec.DecodeError as error:
                logger.warning("dropped a message that is none of ours: %s", error)
                continue
            if isinstance(message, Result | Report) and (sender in self._workers or sender in self._couriers):
                yield message
            elif isinstance(message, Reachable) and self.limits is None and message.rank in self._claimed:
                self._couriers.add(sender)
                self.reachable[message.rank] = message
                self._note_readiness()
            elif isinstance(message, Vote) and self.limits is None and message.rank in self._claimed:
                self._vote(sender, message)
            elif isinstance(message, Phase) and message.rank in self._claimed:
                self.phases.report(message.rank, message.name)
            elif isinstance(message, Limits) and sender in self._workers:
                self._settle(self._workers[sender], message)
            elif isinstance(message, Join):
                self._join(sender, message)
            elif isinstance(message, Pulse) and sender in self._nodes:
                self._nodes[sender].heard = time.monotonic()
            elif isinstance(message, Leave) and sender in self._nodes:
                yield message
            elif isinstance(message, Stop) and sender in self._nodes:
                reason = f"the node of ranks {self._nodes[sender].ranks} stopped: {message.reason or 'it was told to'}"
                raise (ConfigError if message.bad_input else EngineDied)(reason)
            else:
                logger.warning("dropped a %s from a peer that has not joined", type(message).__name__)

    def watch_nodes(self) -> None:
        now = time.monotonic()
        if now < self._pulsed + PULSE_SECONDS:
            return
        self._pulsed = now
        self._send(self._nodes, Pulse(ready=self.limits is not None))
        for node in self._nodes.values():
            if now > node.heard + SILENCE_SECONDS:
                raise EngineDied(f"the node of ranks {node.ranks} has been silent for {SILENCE_SECONDS} s")
        if len(self._claimed) < self.config.world_size and now > self._reminded + _REMINDER_SECONDS:
            self._reminded = now
            missing = sorted(set(range(self.config.world_size)) - self._claimed)
            logger.info("waiting at %s for ranks %s", master_address(self.config), missing)

    def _send(self, peers: Iterable[bytes], message: object) -> None:
        data = msgspec.msgpack.encode(message)
        for peer in peers:
            self.socket.send_multipart([peer, data])

    def _vote(self, sender: bytes, vote: Vote) -> None:
        self._workers[sender] = vote.rank
        self.phases.wait(vote.rank)
        self._votes[vote.rank] = vote.value
        if len(self._votes) == self.config.world_size:
            self.send(Vote(0, min(self._votes.values())))
            self._votes.clear()
            self.phases.resume()

    def _settle(self, rank: int, limits: Limits) -> None:
        self.phases.wait(rank)
        self._ready.append(limits)
        if limits != self._ready[0]:
            raise ConfigError(f"the ranks settled on different limits: {self._ready[0]} and {limits}")
        self._note_readiness()

    def _note_readiness(self) -> None:
        ranks = self.config.world_size
        if len(self._ready) == ranks and (len(self.reachable) == ranks or not self.config.kv_transfer_config):
            self.limits = self._ready[0]
            self._send(self._nodes, Pulse(ready=True))  # at once: they must know before the first request comes

    def _join(self, sender: bytes, join: Join) -> None:
        ours = self._settings or {}
        theirs = join.settings
        faults = [
            f"{key} is {theirs.get(key)!r} there and {ours.get(key)!r} on the first node"
            for key in sorted(ours | theirs)
            if ours.get(key) != theirs.get(key)
        ]
        if taken := sorted(self._claimed.intersection(join.ranks)):
            faults.append(f"ranks {taken} already run elsewhere")
        if not faults:
            self._claimed.update(join.ranks)
            self._nodes[sender] = _Node(join.ranks, time.monotonic())
            self._send([sender], Pulse())
            return
        reason = f"the node of ranks {join.ranks} was refused: {'; '.join(faults)}"
        self._send([sender], Stop(reason, bad_input=True))
        if len(self._claimed) < self.config.world_size:
            raise ConfigError(reason)
        logger.warning("%s", reason)  # a stray node must not bring down an engine that is complete
