"""Reading a request's body within its limits, and working on it away from the event loop if it is large."""

import asyncio
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from mlaserve.server.api.encoding import Json
from mlaserve.server.api.protocol import MAX_BODY_BYTES, MAX_NESTING
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.grammars import GrammarTrial

T = TypeVar("T")

_INLINE_BYTES = 2048  # less work than the hop to a thread and back is worth
_INLINE_ID_BYTES = 2**16
_LARGE_BYTES = 2**19  # decoding a body takes up to thirty times its size in memory, so few of these run at once
_MAX_UNREAD_BYTES = 2**30  # of all the bodies that are arriving or waiting for a thread
_BODY_SECONDS = 300
_GRAMMAR_CLUES = re.compile(rb'"guided_|format"|"structured_outputs"|"tool_choice"|"strict"')
_ID_LIST = re.compile(rb'"prompt": ?\[\[?\d[\d, ]*')
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class BodyReader:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(8, "text")
        self._large_threads = ThreadPoolExecutor(2, "large-text")
        self._unread_bytes = 0

    async def process(self, request: Request, work: Callable[[Json], T], checks: Iterable[GrammarTrial] = ()) -> T:
        """`work` may start `checks`. They are awaited here, where a slow one holds no thread that others need."""
        _check_size(int(request.headers.get("content-length", 0)))
        parts = []
        size = 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    parts.append(part)
                    size += len(part)
                    self._unread_bytes += len(part)
                    _check_size(size)
                    if self._unread_bytes > _MAX_UNREAD_BYTES:
                        raise RequestError("too many large requests are waiting to be read", status=429)
            body = b"".join(parts)
            parts.clear()
            result = await self._run(work, body)
            for check in checks:
                if not check.problem.done():
                    await asyncio.shield(asyncio.wrap_future(check.problem))
                check.wait()
            return result
        except (ClientDisconnect, TimeoutError) as error:
            raise RequestError("the body did not arrive", status=408) from error
        finally:
            self._unread_bytes -= size

    async def _run(self, work: Callable[[Json], T], body: bytes) -> T:
        if _is_light(body):
            return work(_decode(body))
        threads = self._threads if len(body) <= _LARGE_BYTES else self._large_threads
        return await asyncio.wrap_future(threads.submit(lambda: work(_decode(body))))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes", status=413)


def _is_light(body: bytes) -> bool:
    """Whether it holds no grammar and little text. A prompt of token ids costs far less than text of its size."""
    if len(body) > _INLINE_ID_BYTES:
        return False
    rest = _ID_LIST.sub(b"", body, 1)
    return len(rest) <= _INLINE_BYTES and not _GRAMMAR_CLUES.search(rest)


def _decode(body: bytes) -> Json:
    too_deep = f"the body is nested more than {MAX_NESTING} levels deep"
    try:
        fields = msgspec.json.decode(body.decode("utf-8-sig"), type=dict)
    except RecursionError as error:
        raise RequestError(too_deep) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError("the body must be a JSON object in UTF-8", detail=str(error)) from error
    if _nested_deeper(body, MAX_NESTING):
        raise RequestError(too_deep)
    return fields


def _nested_deeper(body: bytes, limit: int) -> bool:
    """For valid JSON. Walking a decoded body in Python would take a hundred times as long."""
    if body.count(b"[") + body.count(b"{") <= limit:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_BRACES_TO_BRACKETS, _ALL_BUT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])  # those outside strings
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return bool(brackets)
