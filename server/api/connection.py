"""One client's connection, and uvicorn's settings.

uvicorn's protocol class is not public, so pyproject.toml bounds its version.
"""

import asyncio
import time

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.protocol import MAX_HEAD_BYTES

STALL_SECONDS = 5.0  # a drain does not wait for a client that has neither read nor written for this long


class Connection(HttpToolsProtocol):
    """Limits a request's head, which uvicorn would keep at any size, and tells whether a drain should wait for it."""

    _head_bytes: int | None = None  # None: not inside a request's head
    _unsent_bytes = 0  # at the latest `sample`

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._moved = time.monotonic()  # when the client last took or sent something, or had no need to
        super().connection_made(transport)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        self._moved = time.monotonic()
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")

    def sample(self, now: float) -> None:
        """Progress is sampled, so that writing a token costs nothing more."""
        unsent = self.transport.get_write_buffer_size()
        awaits_client = unsent > 0 or (self._in_request and self.cycle.more_body)
        if unsent != self._unsent_bytes or not awaits_client:
            self._moved = now
        self._unsent_bytes = unsent

    @property
    def busy(self) -> bool:
        """Whether a request is open or its reply unsent, for a client that keeps up. As of the latest `sample`."""
        return (self._in_request or self._unsent_bytes > 0) and not self.stalled

    @property
    def stalled(self) -> bool:
        return time.monotonic() > self._moved + STALL_SECONDS

    @property
    def _in_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete


def uvicorn_config(app: ASGIApp, config: HttpConfig) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=Connection,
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
