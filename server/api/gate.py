"""What every request passes first: it gets an id, and must show a key and an allowed origin. Its end is reported."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.errors import error_response
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.protocol import MESSAGES_PATH, RESPONSES_PATH
from mlaserve.server.api.record import Record, log_request
from mlaserve.server.api.tracing import Tracer
from mlaserve.server.text.errors import RequestError

OPEN_PATHS = frozenset(["/health", "/ping", "/version", "/metrics"])
MAX_REQUEST_ID_BYTES = 1024  # every event of a stream repeats it
_TRACED_PATHS = frozenset(["/v1/completions", "/v1/chat/completions", MESSAGES_PATH, RESPONSES_PATH])


class Gate:
    def __init__(self, app: ASGIApp, config: HttpConfig, metrics: Metrics, tracer: Tracer | None = None) -> None:
        self._app = app
        self._metrics = metrics
        self._tracer = tracer
        self._logs_requests = config.enable_log_requests
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in config.api_key]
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
                if record.path.startswith(MESSAGES_PATH):
                    message["headers"].append((b"request-id", id))
            return send(message)

        guarded = record.path not in OPEN_PATHS
        try:
            if guarded and (refusal := self._refusal(headers)):
                record.fail(refusal)
                await error_response(refusal, record.path)(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        finally:
            del scope["send_body"]  # it holds the connection, which must not wait for a rare full collection
            if guarded:
                self._report(record, getattr(scope.get("route"), "path", "none"), headers)

    def _report(self, record: Record, route: str, headers: dict[bytes, bytes]) -> None:
        record.seconds = time.monotonic() - record.arrived
        self._metrics.count_route(route, record.method, record.status or 500, record.seconds)
        if self._logs_requests:
            log_request(record)
        if self._tracer and route in _TRACED_PATHS:
            self._tracer.report(record, headers)

    def _refusal(self, headers: dict[bytes, bytes]) -> RequestError | None:
        if len(headers.get(b"x-request-id", b"").strip()) > MAX_REQUEST_ID_BYTES:
            return RequestError(f"X-Request-Id is longer than the limit of {MAX_REQUEST_ID_BYTES} bytes")
        if not self._allows_origin(headers):
            return RequestError("this origin is not among the server's --allowed-origins", status=403)
        if self._key_digests and not self._shows_key(headers):
            return RequestError("send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`", status=401)
        return None

    def _allows_origin(self, headers: dict[bytes, bytes]) -> bool:
        """A browser sends a plain form to any address without asking, so leaving out CORS headers is not enough."""
        origin = headers.get(b"origin")
        if not origin or origin in self._origins or b"*" in self._origins:
            return True
        _, _, host = origin.partition(b"://")
        return host == headers.get(b"host")

    def _shows_key(self, headers: dict[bytes, bytes]) -> bool:
        """In either header: some clients fill the other with a placeholder."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        # Digests have one length, and all are compared, so that time tells nothing of a key.
        digests = [hashlib.sha256(key.strip()).digest() for key in keys if key]
        return sum(hmac.compare_digest(digest, known) for digest in digests for known in self._key_digests) > 0
