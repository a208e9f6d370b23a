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
from mlaserve.server.engine.child import EngineDied
from mlaserve.server.engine.nodes import PULSE_SECONDS, SILENCE_SECONDS, shared_settings
from mlaserve.server.engine.preflight import fetch_weights, read_model
from mlaserve.server.engine.processes import Processes
from mlaserve.server.engine.sockets import master_address, open_socket
from mlaserve.server.messages import Stop
from mlaserve.server.wire import Join, Pulse, ToNode

logger = logging.getLogger(__name__)


def run_headless(config: EngineConfig) -> None:
    """Returns when the first node stops in good order. Raises `ConfigError` or `EngineDied` otherwise."""
    folder, model = read_model(config)
    context, processes = zmq.Context(), Processes(config)
    socket, stop = open_socket(context, zmq.DEALER), Stop()
    try:
        socket.connect(master_address(config))
        socket.send(msgspec.msgpack.encode(Join(list(config.ranks), shared_settings(config, model))))
        logger.info("ranks %s are waiting for the first node at %s", list(config.ranks), master_address(config))
        stop = _follow(socket, processes, lambda: fetch_weights(config, folder, model))
    except ConfigError as error:  # the first node should name the cause too
        stop = Stop(str(error), bad_input=True)
    finally:
        socket.send(msgspec.msgpack.encode(stop))
        processes.close()
        context.destroy(linger=500)
    if stop.reason:
        raise (ConfigError if stop.bad_input else EngineDied)(stop.reason)


def _follow(socket: zmq.Socket, processes: Processes, fetch: Callable[[], Path]) -> Stop:
    download: Future[Path] | None = None
    heard, pulsed, started = float("inf"), 0.0, False
    while True:
        while socket.poll(200):
            message = msgspec.msgpack.decode(socket.recv(), type=ToNode)
            if isinstance(message, Stop):
                return message
            heard, download = time.monotonic(), download or _download(fetch)
        if processes.failure:
            return processes.failure
        if time.monotonic() > heard + SILENCE_SECONDS:
            return Stop(f"the first node has been silent for {SILENCE_SECONDS} s")
        if download and time.monotonic() > pulsed + PULSE_SECONDS:
            socket.send(msgspec.msgpack.encode(Pulse()))
            pulsed = time.monotonic()
        if download and download.done() and not started:
            processes.start(download.result(), scheduler=False)
            started = True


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
