"""The HTTP server's life: serve, drain on a signal, and end with the engine."""

import asyncio
import gc
import logging
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
import uvloop
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlaserve.server.api.app import build_app
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.connection import STALL_SECONDS, Connection, uvicorn_config
from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.errors import error_response
from mlaserve.server.api.listener import listen, url_of
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.signals import drain_seconds, on_stop_signals
from mlaserve.server.engine.client import Engine
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.translator import Translator

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10
_TICK_SECONDS = 0.2
_LAST_SECONDS = 1.0  # for clients and probes to hear of an end
_SHUTTING_DOWN = "the server is shutting down"


class HttpServer(uvicorn.Server):
    """Drains by itself, with the port open, so that /metrics and probes answer. Only then does uvicorn shut down."""

    def __init__(self, config: HttpConfig, engine: Engine, translator: Translator) -> None:
        self._http = config
        metrics = Metrics(config.served_model_name[0], engine.config.data_parallel_size)
        self.dispatcher = Dispatcher(engine, metrics, config.max_num_queued_reqs)
        self._app = build_app(config, translator, self.dispatcher)
        self._draining = False
        self._deadline = float("inf")  # of the drain
        self._signals: list[int] = []
        self._leave_reason: str | None = None
        super().__init__(uvicorn_config(self._admit, config))
        self.config.interface = "asgi3"  # uvicorn takes a bound method for an ASGI 2 application

    def run_until_done(self, sockets: list[socket.socket]) -> int:
        """The exit status."""
        if threading.current_thread() is threading.main_thread():
            on_stop_signals(self.handle_exit)
        listen(sockets, self.config.backlog)
        gc.freeze()  # the vocabulary's objects would otherwise be walked in every full collection
        gc.set_threshold(10_000)  # or a burst of requests has its prompts walked again and again
        uvloop.run(self._run(sockets))
        if self._abandoned:
            logger.error("The server has ended because %s", self._leave_reason)
        return 1 if self.dispatcher.failure or self._abandoned else 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals.append(sig)
        self._drain_within(drain_seconds(self._signals, self._http.shutdown_timeout))

    def handle_leave(self, reason: str) -> None:
        """Another node is ending, and keeps its ranks until this one has drained. May be called from any thread."""
        logger.info("Draining, because %s", reason)
        self._leave_reason = reason
        self._drain_within(self._http.shutdown_timeout)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup(sockets)
        logger.info("Serving %s at %s", self._http.served_model_name[0], url_of(sockets, self._http))

    @property
    def _abandoned(self) -> bool:
        """Only another node was told to stop, so whatever supervises this one should start it again."""
        return self._leave_reason is not None and not self._signals

    def _drain_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._draining = True

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._draining or scope["path"] in ("/metrics", "/version"):
            return await self._app(scope, receive, send)
        if scope["path"] in ("/health", "/ping"):
            refusal = Response(status_code=503)
        else:
            refusal = error_response(RequestError(_SHUTTING_DOWN, status=503), scope["path"])
        refusal.headers["connection"] = "close"  # so that a retry goes through the load balancer again
        await refusal(scope, receive, send)

    async def _run(self, sockets: list[socket.socket]) -> None:
        self.dispatcher.start(lambda: asyncio.get_running_loop().call_later(_LAST_SECONDS, self._drain_within, 0))
        tasks = [asyncio.create_task(self._report()), asyncio.create_task(self._drain())]
        try:
            await self.serve(sockets)
        finally:
            for task in tasks:
                task.cancel()
            self.dispatcher.stop()

    async def _report(self) -> None:
        while not self._http.disable_log_stats:
            await asyncio.sleep(_STATUS_SECONDS)
            if line := self.dispatcher.metrics.status(time.monotonic()):
                logger.info(line)

    async def _drain(self) -> None:
        await self._until(lambda: self._draining)
        if self._count_busy() and not self.dispatcher.failure:
            logger.info("Finishing %d open requests; signal again to cut them off", self._count_busy())
        await self._until(lambda: not self._count_busy() or time.monotonic() > self._deadline)
        await self._until(lambda: not self._holds_leases() or time.monotonic() > self._deadline)
        if cut_off := self._count_busy():
            self.dispatcher.end_all(RequestError(_SHUTTING_DOWN, status=503))
            await self._until(lambda: not self._count_busy(), _LAST_SECONDS)
        await self._until(lambda: not self._abandoned, _LAST_SECONDS)  # this node's own signal may be on its way

        self.should_exit = True  # uvicorn now closes the port and each connection, and waits for them all
        for connection in self._connections():
            if cut_off or connection.stalled:
                connection.transport.abort()
        await asyncio.sleep(STALL_SECONDS)  # closing a TLS connection waits for the client's answer
        for connection in self._connections():
            connection.transport.abort()

    async def _until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while True:
            now = time.monotonic()
            for connection in self._connections():
                connection.sample(now)
            if condition() or now > deadline:
                return
            await asyncio.sleep(_TICK_SECONDS)

    def _holds_leases(self) -> bool:
        """A prefill server's requests are over only once their decode servers have the state."""
        return bool(self.dispatcher.metrics.leases) and not self.dispatcher.failure

    def _count_busy(self) -> int:
        return sum(connection.busy for connection in self._connections())

    def _connections(self) -> list[Connection]:
        return [connection for connection in self.server_state.connections if isinstance(connection, Connection)]
