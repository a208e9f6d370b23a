"""What every request passes first: it gets an id, and must show a key and an allowed origin. Its end is reported."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Awaitable

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.record import Record, log_request
from mlaserve.server.api.replies import encode, error_body
from mlaserve.server.api.tracing import Tracer
from mlaserve.server.text.errors import RequestError

OPEN_PATHS = frozenset(["/health", "/ping", "/version", "/metrics"])
MAX_REQUEST_ID_BYTES = 1024  # every event of a stream repeats it
_TRACED_PATHS = frozenset(["/v1/completions", "/v1/chat/completions"])
_ADVICE = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def error_response(error: RequestError) -> Response:
    return Response(encode(error_body(error)), error.status, _ADVICE.get(error.status), "application/json")


class Gate:
    def __init__(self, app: ASGIApp, config: HttpConfig, metrics: Metrics, tracer: Tracer | None = None) -> None:
        self._app = app
        self._metrics = metrics
        self._tracer = tracer
        self._logs = config.enable_log_requests
        self._digests = [hashlib.sha256(key.encode()).digest() for key in config.api_key]
        self._origins = {origin.encode() for origin in config.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"").strip()
        id = given if 0 < len(given) <= MAX_REQUEST_ID_BYTES else secrets.token_hex(16).encode()
        record = Record(id.decode(errors="backslashreplace"), scope["method"], scope["path"], time.monotonic())
        # A copy, so that uvicorn still knows a HEAD, and drops its body.
        scope = {**scope, "method": "GET" if record.method == "HEAD" else record.method, "record": record}
        scope["send_body"] = send  # a stream's events skip the layers below, each of which would cost every token

        def send_with_id(message: Message) -> Awaitable[None]:
            if not record.status:
                record.status = message["status"]
                self._metrics.responses[record.status] += 1
                message["headers"] = [*message["headers"], (b"x-request-id", id)]
            return send(message)

        guarded = record.path not in OPEN_PATHS
        try:
            if guarded and (refusal := self._refusal(headers)):
                record.fail(refusal)
                await error_response(refusal)(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        finally:
            del scope["send_body"]  # it holds the connection, which must not wait for a rare full collection
            if guarded:
                self._report(record, getattr(scope.get("route"), "path", "none"), headers)

    def _report(self, record: Record, route: str, headers: dict[bytes, bytes]) -> None:
        record.seconds = time.monotonic() - record.arrived
        self._metrics.count_route(route, record.method, record.status or 500, record.seconds)
        if self._logs:
            log_request(record)
        if self._tracer and route in _TRACED_PATHS:
            self._tracer.report(record, headers)

    def _refusal(self, headers: dict[bytes, bytes]) -> RequestError | None:
        if len(headers.get(b"x-request-id", b"").strip()) > MAX_REQUEST_ID_BYTES:
            return RequestError(f"X-Request-Id is longer than the limit of {MAX_REQUEST_ID_BYTES} bytes")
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
