"""The HTTP server's life: serve, drain on a signal, and end with the engine."""

import asyncio
import gc
import logging
import socket
import time
from types import FrameType

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mlaserve.server.api.app import build_app
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.listener import listen
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.protocol import MAX_HEAD_BYTES
from mlaserve.server.engine.client import Engine
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.translator import Translator

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10
_LAST_SECONDS = 1.0  # for clients and probes to hear of an end


class _Connection(HttpToolsProtocol):
    """uvicorn itself would keep an address and headers of any size, before the API key is looked at."""

    _head_bytes: int | None = None  # None: not inside a request's head

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")


class HttpServer(uvicorn.Server):
    def __init__(self, config: HttpConfig, engine: Engine, translator: Translator) -> None:
        self._http = config
        metrics = Metrics(config.served_model_name[0], engine.config.data_parallel_size)
        self.dispatcher = Dispatcher(engine, metrics, config.max_num_queued_reqs)
        self._deadline = float("inf")  # of the drain
        super().__init__(
            uvicorn.Config(
                build_app(config, translator, self.dispatcher),
                http=_Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=4096,
                timeout_keep_alive=620,  # longer than clients and load balancers keep theirs, so that they close first
                ssl_keyfile=config.ssl_keyfile,
                ssl_certfile=config.ssl_certfile,
                ssl_ca_certs=config.ssl_ca_certs,
                ssl_cert_reqs=config.ssl_cert_reqs,
            )
        )

    def run_until_done(self, sockets: list[socket.socket]) -> int:
        """The exit status."""
        listen(sockets, self.config.backlog)
        gc.freeze()  # the vocabulary's objects would otherwise be walked in every full collection
        gc.set_threshold(10_000)  # or a burst of requests has its prompts walked again and again
        uvloop.run(self._run(sockets))
        return 1 if self.dispatcher.failure else 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts the drain, and a second one cuts it short."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._http.shutdown_timeout)
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        url = f"http{'s' if self._http.ssl_certfile else ''}://{f'[{host}]' if ':' in host else host}:{port}"
        logger.info("Serving %s at %s", self._http.served_model_name[0], url)

    async def _run(self, sockets: list[socket.socket]) -> None:
        self.dispatcher.start(lambda: asyncio.get_running_loop().call_later(_LAST_SECONDS, self._give_up))
        tasks = [asyncio.create_task(self._report()), asyncio.create_task(self._limit_drain())]
        try:
            await self.serve(sockets)
        finally:
            for task in tasks:
                task.cancel()
            self.dispatcher.stop()

    def _give_up(self) -> None:
        self._deadline, self.should_exit = 0, True

    async def _report(self) -> None:
        while not self._http.disable_log_stats:
            await asyncio.sleep(_STATUS_SECONDS)
            if line := self.dispatcher.metrics.status(time.monotonic()):
                logger.info(line)

    async def _limit_drain(self) -> None:
        while not self.should_exit:
            await asyncio.sleep(0.1)
        if self.server_state.tasks and not self.dispatcher.failure:
            logger.info("Finishing %d open requests; signal again to cut them off", len(self.server_state.tasks))
        while time.monotonic() < self._deadline:
            await asyncio.sleep(0.1)
        self.dispatcher.end_all(RequestError("the server is shutting down", status=503))
        await asyncio.sleep(_LAST_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
