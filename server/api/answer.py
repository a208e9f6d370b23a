"""The response to a generation request: wait for its job or stream it."""

import asyncio
import time
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.errors import error_response
from mlaserve.server.api.job import Job

PING_SECONDS = 15.0
_WRITE_BYTES = 2**18
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """However this ends, nothing of the job stays in the engine."""

    def __init__(self, dispatcher: Dispatcher, job: Job) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._job = job
        self._client_gone = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        watchers = [asyncio.create_task(self._watch_disconnect(receive))]
        try:
            # A stream opens with its first token, so that a failure until then still gets its status.
            while job.unfinished and not job.events and not job.reply.unsent():
                await job.changed()
            if job.error and not job.events:
                await error_response(job.error, scope["path"])(scope, receive, send)
            elif job.reply.streams:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                if job.reply.ping:
                    watchers.append(asyncio.create_task(self._keep_alive()))
                # As a task of its own, a wake-up need not resume every layer of the framework above this one.
                await asyncio.create_task(self._stream(scope["send_body"]))
            else:
                await self._send_body(scope, receive, send)
        finally:
            for task in watchers:
                task.cancel()
            self._dispatcher.end(job)
            job.describe(scope["record"])

    async def _watch_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_gone = True
        self._dispatcher.end(self._job)

    async def _keep_alive(self) -> None:
        """A stream is silent while its reasoning is hidden or its request preempted, and clients time out on that."""
        job = self._job
        while True:
            await asyncio.sleep(PING_SECONDS)
            job.events += job.reply.ping
            job.wake()

    async def _send_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A large body is written while it is made, a choice at a time, so that it is never whole in memory."""
        reply = self._job.reply
        pieces = reply.body()
        head = b"".join(pieces) if reply.is_light() else await asyncio.to_thread(_take, pieces)
        if len(head) < _WRITE_BYTES:
            return await Response(head, media_type="application/json")(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        await self._write(head, send)
        await self._write_all(pieces, send)
        await send({"type": "http.response.body"})

    async def _stream(self, send: Send) -> None:
        job = self._job
        if job.reply.defers:
            await self._stream_deferred(send)
        while job.unfinished:
            if job.events:
                events = job.events
                job.events = bytearray()
                job.writing_since = time.monotonic()
                await send({"type": "http.response.body", "body": bytes(events), "more_body": True})
                job.writing_since = None
            else:
                await job.changed()
        await send({"type": "http.response.body", "body": bytes(job.events) + job.reply.last_events(job.error)})

    async def _stream_deferred(self, send: Send) -> None:
        """Make the events that are too large for the event loop in a thread, until no such event is left to come."""
        job = self._job
        while job.reply.defers and not job.error:
            if unsent := job.reply.unsent():
                await self._write_all(job.reply.deferred_events(unsent), send)
            elif job.unfinished and job.reply.expects_large_events():
                await job.changed()
            else:
                job.reply.defers = False
            if self._client_gone:
                return

    async def _write_all(self, pieces: Iterator[bytes], send: Send) -> None:
        while not self._client_gone and (data := await asyncio.to_thread(_take, pieces)):
            await self._write(data, send)

    async def _write(self, data: bytes, send: Send) -> None:
        for start in range(0, len(data), _WRITE_BYTES):
            self._job.writing_since = time.monotonic()
            await send({"type": "http.response.body", "body": data[start : start + _WRITE_BYTES], "more_body": True})
        self._job.writing_since = None


def _take(pieces: Iterator[bytes]) -> bytes:
    """At least a write's worth, unless the pieces end first."""
    taken = []
    size = 0
    while size < _WRITE_BYTES and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size += len(piece)
    return b"".join(taken)
