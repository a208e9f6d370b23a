"""The health probe of a node that serves no requests."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mlaserve.models.errors import ConfigError
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.connection import uvicorn_config
from mlaserve.server.api.listener import claim_port, listen, url_of

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def answering_probes(config: HttpConfig, healthy: Callable[[], bool]) -> Iterator[None]:
    """Answer /health and /ping on a thread.

    Enter it once the first node has accepted this one. That node holds its own port by then, so it is the one that
    wins where several nodes share a machine and a launch line.
    """

    async def health(_: Request) -> Response:
        return Response(status_code=200 if healthy() else 503)

    app = Starlette(routes=[Route("/health", health), Route("/ping", health, methods=["GET", "POST"])])
    settings = uvicorn_config(app, config)
    try:
        sockets = claim_port(config)
        listen(sockets, settings.backlog)
    except ConfigError as error:  # the line may name the first node's address, port or certificate
        logger.warning("This node answers no health probe: %s. Give it a --host or --port of its own", error)
        yield
        return

    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=(sockets,), daemon=True)
    thread.start()
    try:
        logger.info("Answering health probes at %s", url_of(sockets, config))
        yield
    finally:
        server.force_exit = True  # wait for no client
        server.should_exit = True
        thread.join()  # a uvloop timer that fires after the interpreter has ended is a segmentation fault
