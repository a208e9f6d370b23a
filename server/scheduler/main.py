"""The scheduler's process: one loop over commands, results and plans."""

import logging
import time
from pathlib import Path

import msgspec
import zmq

from mlaserve.models.errors import ConfigError
from mlaserve.server.ipc.messages import Abort, Command, LoadTokenizer, Profile, Ready, Stop, Submit
from mlaserve.server.ipc.sockets import front_address, open_socket, readable
from mlaserve.server.ipc.wire import Leave, Limits, Report
from mlaserve.server.process.checkpoints import served_model
from mlaserve.server.process.child import EngineDied, Heartbeat, Launch, run_child, tell_parent
from mlaserve.server.process.nodes import PULSE_SECONDS, shared_settings
from mlaserve.server.scheduler.events import Publisher
from mlaserve.server.scheduler.guides import Guides
from mlaserve.server.scheduler.idle import IdleChecks
from mlaserve.server.scheduler.ranks import Ranks
from mlaserve.server.scheduler.scheduler import Scheduler, calm_collector
from mlaserve.server.scheduler.split.line import PeerLine

logger = logging.getLogger("mlaserve.scheduler")

_IDLE_MS = 500
_COMPILING_MS = 5


class Service:
    def __init__(self, context: zmq.Context, launch: Launch) -> None:
        self.config = launch.config
        self.folder = Path(launch.model_folder)
        self.model = served_model(self.config, self.folder)
        self.commands = open_socket(context, zmq.PULL)
        self.events = open_socket(context, zmq.PUSH)
        self.commands.bind(front_address(launch.private_folder, "commands"))
        self.events.connect(front_address(launch.private_folder, "events"))
        self.ranks = Ranks(
            context, launch, shared_settings(self.config, self.model) if self.config.spans_nodes else None
        )
        self.publishers: list[Publisher] = []
        if (kv_events := self.config.kv_events_config) and kv_events.enabled:
            self.publishers = [Publisher(context, kv_events, index) for index in range(self.config.data_parallel_size)]
        self.poller = zmq.Poller()
        for socket in (self.commands, self.ranks.socket, *(each.replays for each in self.publishers if each.replays)):
            self.poller.register(socket, zmq.POLLIN)
        self.peers = PeerLine(context, self.poller, self.config) if self.config.kv_transfer_config else None
        self.decoder = msgspec.msgpack.Decoder(Command)
        self.guides = Guides(self.folder, self.model.vocab_size)  # loads its vocabulary while the ranks start
        self._beaten = 0.0

    def run(self) -> Stop:
        backlog: list[Command] = []
        while (limits := self.ranks.limits) is None:
            backlog += self._wait(_IDLE_MS)
            if stop := next((command for command in backlog if isinstance(command, Stop)), None):
                return stop
            for message in self.ranks.results():
                if isinstance(message, Leave):
                    raise EngineDied(f"the node of ranks {message.ranks} was told to stop")
            self.ranks.watch_nodes()
            self.ranks.phases.check()
        scheduler = Scheduler(self.config, limits, self.guides.start)
        split = None
        if peers := self.peers:
            split = scheduler.join_split([self.ranks.reachable[rank] for rank in range(self.config.world_size)])
            peers.open(split)
        for replica, publisher in zip(scheduler.replicas, self.publishers, strict=False):
            replica.cache.report_to(publisher.log)
            publisher.log.cleared()  # a router may remember what an earlier server at this address held
        _log_limits(limits, scheduler.replicas[0].cache.max_running)
        ready = Ready(limits.max_model_len, limits.pages * self.config.page_size, limits.fallbacks)
        ready.kv_port = peers.port if peers else 0
        self.events.send(msgspec.msgpack.encode(ready))
        calm_collector()
        progressed = time.monotonic()
        timeout = self.config.distributed_timeout_seconds
        idle_checks = IdleChecks(progressed) if self.config.self_check and limits.buckets else None
        figures = b""
        while True:
            changed = bool(backlog)
            for command in backlog:
                if isinstance(command, Stop):
                    return command
                self._obey(scheduler, command)
            for message in self.ranks.results():
                if isinstance(message, Leave):
                    self.events.send(msgspec.msgpack.encode(message))
                elif isinstance(message, Report):
                    assert split
                    split.take(message)
                elif scheduler.update(message):
                    changed = True
                    progressed = time.monotonic()
            if not scheduler.in_flight:
                progressed = time.monotonic()
            elif time.monotonic() > progressed + timeout:
                raise EngineDied(
                    f"a step has not finished within {timeout:g} s (--distributed-timeout-seconds): "
                    "a rank or a collective is hung"
                )
            if peers:
                peers.receive()
            while order := scheduler.masks() or scheduler.plan() or scheduler.copies():
                self.ranks.send(order)
                changed = True
            if peers:
                peers.send()
            for publisher in self.publishers:
                publisher.publish()
            update = scheduler.take_update()
            if split:  # its figures also change with time, and by what the peers say
                earlier = figures
                figures = msgspec.msgpack.encode(update.stats)
                changed |= figures != earlier
            if changed or update.packed:
                self.events.send(msgspec.msgpack.encode(update))
            idle = not changed and not scheduler.in_flight and not any(stats.running for stats in update.stats)
            if idle_checks and (recheck := idle_checks.due(time.monotonic(), idle)):
                self.ranks.send(recheck)
            self.ranks.watch_nodes()
            # An output may have freed something without leaving a step in flight to wake us.
            stalled = update.packed and not scheduler.in_flight
            backlog = self._wait(_COMPILING_MS if scheduler.compiling or stalled else _IDLE_MS)

    def _wait(self, milliseconds: int) -> list[Command]:
        if (now := time.monotonic()) > self._beaten + PULSE_SECONDS:
            self._beaten = now
            tell_parent(Heartbeat(None if self.ranks.limits else self.ranks.phases.describe()))
        commands: list[Command] = []
        if self.commands in dict(self.poller.poll(milliseconds)):
            while readable(self.commands):
                command = self.decoder.decode(self.commands.recv())
                if isinstance(command, LoadTokenizer):  # at once, since the others wait until the ranks are ready
                    self.guides.load(Path(command.folder))
                else:
                    commands.append(command)
        for publisher in self.publishers:
            publisher.answer_replay()
        return commands

    def _obey(self, scheduler: Scheduler, command: Command) -> None:
        if isinstance(command, Submit):
            scheduler.submit(command)
        elif isinstance(command, Abort):
            scheduler.abort(command.ids)
        elif isinstance(command, Profile):
            self.ranks.send(command)
        else:
            scheduler.reset_prefix_cache()


def _log_limits(limits: Limits, max_running: int) -> None:
    """The settings that the flags may leave to the model and the device."""
    settled = {
        "max_model_len": limits.max_model_len,
        "max_num_seqs": max_running,
        "max_num_batched_tokens": limits.max_tokens,
        "num_gpu_blocks": limits.pages,
    }
    if max_running < limits.max_seqs:
        logger.warning("%d state slots let only %d requests run at once", limits.state_slots, max_running)
    listing = " ".join(f"{name}={value}" for name, value in settled.items())
    logger.info("Limits: %s", listing, extra={"fields": {"limits": settled}})


def serve(launch: Launch) -> None:
    context = zmq.Context()
    service = Service(context, launch)
    stop = Stop("the scheduler failed")
    try:
        stop = service.run()
    except (ConfigError, EngineDied) as error:
        stop = Stop(str(error), isinstance(error, ConfigError))
        raise
    finally:
        if launch.config.spans_nodes:
            service.ranks.stop_nodes(stop)
            context.destroy(linger=500)


if __name__ == "__main__":
    run_child(serve)
