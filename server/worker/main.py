"""A worker's process: start a rank, then run plans as they come."""

import logging
import threading
import time
from collections import deque
from pathlib import Path

import msgspec
import torch
import zmq

from mlaserve.server.checks.selfcheck import recheck_graph
from mlaserve.server.ipc.sockets import master_ip, open_socket, ranks_address, readable
from mlaserve.server.ipc.wire import Copies, Masks, Phase, Plan, Reachable, Recheck, ToScheduler, ToWorker, Vote
from mlaserve.server.process.child import Launch, run_child
from mlaserve.server.runner.runner import Launched, Runner, Unsampled
from mlaserve.server.transfer.courier import Courier
from mlaserve.server.transfer.identity import identity
from mlaserve.server.worker.devices import choose_device, choose_ops
from mlaserve.server.worker.rendezvous import connect, own_address_towards
from mlaserve.server.worker.startup import start

logger = logging.getLogger("mlaserve.worker")


class Line:
    """To the scheduler."""

    def __init__(self, launch: Launch, rank: int) -> None:
        self.rank = rank
        self.socket = open_socket(zmq.Context(), zmq.DEALER)
        self.socket.connect(ranks_address(launch.config, launch.private_folder))
        self._decoder = msgspec.msgpack.Decoder(ToWorker)
        self._sending = threading.Lock()  # a courier's threads share a line of their own

    def send(self, message: ToScheduler) -> None:
        with self._sending:
            self.socket.send(msgspec.msgpack.encode(message))

    def receive(self) -> ToWorker:
        return self._decoder.decode(self.socket.recv())

    def announce(self, phase: str) -> None:
        self.send(Phase(self.rank, phase))

    def agree(self, value: int) -> int:
        self.send(Vote(self.rank, value))
        verdict = self.receive()
        assert isinstance(verdict, Vote)
        return verdict.value


class Profiler:
    def __init__(self, folder: str | None, rank: int) -> None:
        self.folder = Path(folder or ".")
        self.rank = rank
        self._profile: torch.profiler.profile | None = None

    def switch(self, on: bool) -> None:
        if on and not self._profile:
            self._profile = torch.profiler.profile()
            self._profile.start()
        elif not on and self._profile:
            profile = self._profile
            self._profile = None
            profile.stop()
            path = self.folder / f"trace-{time.strftime('%Y%m%d-%H%M%S')}-rank{self.rank}.json"
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                profile.export_chrome_trace(str(path))
                logger.info("wrote %s", path)
            except (OSError, RuntimeError) as error:
                logger.error("cannot write %s: %s", path, error)


def run_plans(runner: Runner, line: Line, profiler: Profiler, courier: Courier | None = None) -> None:
    """While a step runs, watch both for its end and for the next message. When idle, sleep."""
    reports = runner.model.mesh.tp.index == 0
    flying = deque[Launched]()
    unsampled: Unsampled | None = None
    while True:
        if flying and (flying[0].done is None or flying[0].done.query()):
            step = flying.popleft()
            if reports:
                line.send(runner.result(step))
        elif not flying or readable(line.socket):
            message = line.receive()
            if isinstance(message, Plan) and message.awaits_masks:
                unsampled = runner.launch_forward(message)
            elif isinstance(message, Plan):
                flying.append(runner.launch(message))
            elif isinstance(message, Copies):
                runner.launch_copies(message.replicas[runner.replica])
            elif isinstance(message, Masks):
                assert unsampled
                flying.append(runner.launch_finish(unsampled, message))
                unsampled = None
            elif isinstance(message, Recheck):
                recheck_graph(runner, message.turn)
            elif not isinstance(message, Vote):
                profiler.switch(message.on)
        elif courier and courier.busy:
            time.sleep(0)  # lets its threads have the interpreter


def start_courier(runner: Runner, line: Line) -> Courier:
    config = runner.config
    assert config.kv_transfer_config and runner.host
    ip = own_address_towards(master_ip(config)) if config.first_rank else config.kv_transfer_config.kv_ip
    courier = Courier(config.kv_transfer_config, ip, runner.host, runner.model.mesh.tp.index, line.send)
    runner.start_transfer = courier.start
    line.send(Reachable(line.rank, courier.contact, {} if line.rank else identity(runner)))
    return courier


def work(launch: Launch) -> None:
    config = launch.config
    rank = launch.rank
    assert rank is not None
    line = Line(launch, rank)
    line.announce("opening the device")
    device = choose_device(config, rank)
    ops = choose_ops(config, device)
    line.announce("connecting to the other ranks")
    mesh = connect(config, rank, device, line.agree)
    runner = start(config, Path(launch.model_folder), device, mesh, ops, line.agree, line.announce)
    courier = None
    if config.kv_transfer_config:
        line.announce("starting the transfer engine")
        courier = start_courier(runner, Line(launch, rank))
    line.send(runner.limits)
    run_plans(runner, line, Profiler(config.profile_dir, rank), courier)


if __name__ == "__main__":
    run_child(work)
