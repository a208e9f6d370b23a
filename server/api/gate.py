"""What every request passes first: it gets an id, and must show a key and an allowed origin."""

import hashlib
import hmac
import logging
import re
import secrets
import time
from collections.abc import Awaitable

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.replies import encode, error_body
from mlaserve.server.text.errors import RequestError

logger = logging.getLogger(__name__)

OPEN_PATHS = frozenset(["/health", "/ping", "/version", "/metrics"])
_REQUEST_ID = re.compile(rb"[\w.:/=+-]{1,128}")
_ADVICE = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def error_response(error: RequestError) -> Response:
    return Response(encode(error_body(error)), error.status, _ADVICE.get(error.status), "application/json")


class Gate:
    def __init__(self, app: ASGIApp, config: HttpConfig, metrics: Metrics) -> None:
        self._app, self._metrics, self._logs = app, metrics, config.enable_log_requests
        self._digests = [hashlib.sha256(key.encode()).digest() for key in config.api_key]
        self._origins = {origin.encode() for origin in config.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        id = scope["request_id"] = given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        arrived = scope["arrived"] = time.monotonic()
        scope["send_body"] = send  # a stream's events skip the layers below, each of which would cost every token
        status = 0

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if not status:
                status = message["status"]
                self._metrics.responses[status] += 1
                message["headers"] = [*message["headers"], (b"x-request-id", id.encode())]
            return send(message)

        guarded = scope["path"] not in OPEN_PATHS
        refusal = self._refusal(headers) if guarded else None
        try:
            await (error_response(refusal) if refusal else self._app)(scope, receive, send_with_id)
        finally:
            del scope["send_body"]  # it holds the scope, and such a cycle would wait for a rare full collection
        if self._logs and guarded:
            seconds = time.monotonic() - arrived
            logger.info("Request %s: %s %r, %d after %.3f s", id, scope["method"], scope["path"], status, seconds)

    def _refusal(self, headers: dict[bytes, bytes]) -> RequestError | None:
        # A browser sends a plain form to any address without asking first, so leaving out CORS headers is not enough.
        origin = headers.get(b"origin")
        if origin and not {origin, b"*"} & self._origins and origin.partition(b"://")[2] != headers.get(b"host"):
            return RequestError("this origin is not among the server's --allowed-origins", status=403)
        if not self._digests:
            return None
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()  # of equal length, so that time tells nothing of the key's
        if sum(hmac.compare_digest(digest, known) for known in self._digests) and scheme.lower() == b"bearer":
            return None
        return RequestError("send a valid API key, as `Authorization: Bearer KEY`", status=401)
