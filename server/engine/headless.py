"""A node other than the first: it runs workers only, for as long as the scheduler answers."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import msgspec
import zmq

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig
from mlaserve.server.engine.dtypes import check_kv_dtype
from mlaserve.server.engine.preflight import fetch_weights, read_model
from mlaserve.server.engine.processes import Processes
from mlaserve.server.ipc.messages import Stop
from mlaserve.server.ipc.sockets import master_address, open_socket
from mlaserve.server.ipc.wire import FIRST_PHASE, Join, Leave, Phase, Pulse, ToNode
from mlaserve.server.process.child import EngineDied
from mlaserve.server.process.nodes import PULSE_SECONDS, SILENCE_SECONDS, shared_settings

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5  # past the end of a drain, for the first node to answer its last requests and say so


class HeadlessNode:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._ready = False
        self._leave_by: float | None = None

    @property
    def healthy(self) -> bool:
        """Whether the whole engine has started, and this node means to stay in it."""
        return self._ready and self._leave_by is None

    def drain(self, seconds: float) -> None:
        """Have the first node finish its open requests, which need these ranks. With 0, leave at once."""
        self._leave_by = time.monotonic() + (seconds + _GRACE_SECONDS if seconds else 0)

    def run(self, on_join: Callable[[], None] = lambda: None) -> None:
        """Returns when the engine stops in good order. Raises `ConfigError` or `EngineDied` otherwise."""
        config = self.config
        folder, model = read_model(config)
        check_kv_dtype(config, model)
        context = zmq.Context()
        processes = Processes(config)
        socket = open_socket(context, zmq.DEALER)
        stop = Stop()
        try:
            socket.connect(master_address(config))
            socket.send(msgspec.msgpack.encode(Join(list(config.ranks), shared_settings(config, model))))
            logger.info("ranks %s are waiting for the first node at %s", list(config.ranks), master_address(config))
            while not socket.poll(200):
                pass
            answer = msgspec.msgpack.decode(socket.recv(), type=ToNode)
            if isinstance(answer, Stop):
                stop = answer
            else:
                on_join()
                stop = self._follow(socket, processes, _download(lambda: fetch_weights(config, folder, model)))
        except ConfigError as error:  # the first node should name the cause too
            stop = Stop(str(error), bad_input=True)
        finally:
            self._ready = False
            socket.send(msgspec.msgpack.encode(stop))
            processes.close()
            context.destroy(linger=500)
        if stop.reason:
            raise (ConfigError if stop.bad_input else EngineDied)(stop.reason)

    def _follow(self, socket: zmq.Socket, processes: Processes, download: Future[Path]) -> Stop:
        heard = time.monotonic()
        pulsed = 0.0
        started = False
        announced = False
        while True:
            while socket.poll(200):
                message = msgspec.msgpack.decode(socket.recv(), type=ToNode)
                if isinstance(message, Stop):
                    return message
                heard = time.monotonic()
                self._ready = message.ready
            now = time.monotonic()
            if processes.failure:
                return processes.failure
            if now > heard + SILENCE_SECONDS:
                return Stop(f"the first node has been silent for {SILENCE_SECONDS} s")
            if self._leave_by is not None:
                if not self._ready or now > self._leave_by:
                    return Stop()
                if not announced:
                    logger.info("Waiting for the first node to finish its open requests; signal again to cut them off")
                    socket.send(msgspec.msgpack.encode(Leave(list(self.config.ranks))))
                    announced = True
            if now > pulsed + PULSE_SECONDS:
                socket.send(msgspec.msgpack.encode(Pulse()))
                pulsed = now
            if download.done() and not started:
                processes.start(download.result(), scheduler=False)
                for rank in self.config.ranks:  # their deadlines run from here, not from before the download
                    socket.send(msgspec.msgpack.encode(Phase(rank, FIRST_PHASE)))
                started = True


def run_headless(config: EngineConfig) -> None:
    HeadlessNode(config).run()


def _download(fetch: Callable[[], Path]) -> Future[Path]:
    """On a thread, so that the pulse goes on."""
    future: Future[Path] = Future()

    def run() -> None:
        try:
            future.set_result(fetch())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
