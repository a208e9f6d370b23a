"""The routes that take a body: read it, work on it away from the event loop if it is large, and answer."""

import asyncio
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlaserve.server.api import protocol
from mlaserve.server.api.dispatcher import Dispatcher, Job
from mlaserve.server.api.gate import error_response
from mlaserve.server.api.protocol import MAX_BODY_BYTES, MAX_CHOICES, MAX_PROMPT_TOKENS, read_generation
from mlaserve.server.api.replies import ChatReply, CompletionReply, Json, Reply, encode
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, convert
from mlaserve.server.text.translator import Translator

T = TypeVar("T")

_INLINE_BYTES = 2048  # less work than the hop to a thread and back is worth
_INLINE_ID_BYTES = 2**16
_INLINE_WEIGHT = 2000
_LARGE_BYTES = 2**19  # tokenizing takes a hundred times a text's size in memory, so few of these run at once
_MAX_UNREAD_BYTES = 2**30  # of all the bodies that are arriving or waiting for a thread
_BODY_SECONDS = 300
_GRAMMAR_CLUES = re.compile(rb'"(?:response_format"|structured_outputs"|guided_|tool_choice")')
_ID_LIST = re.compile(rb'"prompt": ?\[\[?\d[\d, ]*')
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Any) -> Response:
    return Response(body if isinstance(body, bytes) else encode(body), media_type="application/json")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes", status=413)


def _is_light(body: bytes) -> bool:
    """Whether it holds no grammar and little text. A prompt of token ids costs far less than text of its size."""
    if len(body) > _INLINE_ID_BYTES:
        return False
    rest = _ID_LIST.sub(b"", body, 1)
    return len(rest) <= _INLINE_BYTES and not _GRAMMAR_CLUES.search(rest)


class Handlers:
    def __init__(self, translator: Translator, dispatcher: Dispatcher, names: list[str]) -> None:
        self._translator, self._dispatcher, self._names = translator, dispatcher, names
        self._threads, self._large_threads = ThreadPoolExecutor(8, "text"), ThreadPoolExecutor(2, "large-text")
        self._unread = 0

    async def completions(self, request: Request) -> Response:
        """Continue prompts of text or token ids."""
        return await self._generate(request, self._complete)

    async def chat_completions(self, request: Request) -> Response:
        """Answer a conversation."""
        return await self._generate(request, self._chat)

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return json_response(await self._process(request, self._tokenize))

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        return json_response(await self._process(request, self._detokenize))

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self._names:
            raise RequestError(f"The model `{asked[:200]}` does not exist; this is {self._names[0]}", "model", 404)
        return asked or self._names[0]

    async def _generate(self, request: Request, prepare: Callable[[Json, str], Reply]) -> Response:
        self._dispatcher.check_room(1)
        reply = await self._process(request, lambda fields: prepare(fields, request.scope["request_id"]))
        if sum(len(choice.prompt.ids) for choice in reply.choices) > MAX_PROMPT_TOKENS:
            raise RequestError(f"the prompts of all choices together exceed {MAX_PROMPT_TOKENS} tokens", "n")
        return _Answer(self._dispatcher, self._dispatcher.submit(reply, request.scope["arrived"]))

    async def _process(self, request: Request, work: Callable[[Json], T]) -> T:
        _check_size(int(request.headers.get("content-length", 0)))
        parts, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    parts.append(part)
                    size += len(part)
                    self._unread += len(part)
                    _check_size(size)
                    if self._unread > _MAX_UNREAD_BYTES:
                        raise RequestError("too many large requests are waiting to be read", status=429)
            body = b"".join(parts)
            parts.clear()
            if _is_light(body):
                return work(protocol.read_body(body))
            threads = self._threads if size <= _LARGE_BYTES else self._large_threads
            return await asyncio.get_running_loop().run_in_executor(threads, lambda: work(protocol.read_body(body)))
        except (ClientDisconnect, TimeoutError) as error:
            raise RequestError("the body did not arrive", status=408) from error
        finally:
            self._unread -= size

    def _complete(self, fields: Json, id: str) -> Reply:
        request = read_generation(fields, protocol.CompletionRequest)
        name, prompts = self.model_name(request.model), request.prompts()
        request.settle()
        if len(prompts) * (request.n or 1) > MAX_CHOICES:
            raise RequestError(f"prompts times n exceeds the limit of {MAX_CHOICES}", "prompt")
        logprobs = None if request.logprobs is None or request.logprobs is False else int(request.logprobs)
        options = request
        if request.echo and logprobs is not None:
            options = replace(options, prompt_logprobs=max(logprobs, request.prompt_logprobs or 0))
        if request.echo and request.max_tokens == 0:
            options = replace(options, max_tokens=1)
        choices = self._translator.complete(
            prompts, options, logprobs=logprobs, default_max_tokens=16, add_special_tokens=request.add_special_tokens
        )
        return CompletionReply(id, name, request, choices, self._translator.tokenizer)

    def _chat(self, fields: Json, id: str) -> Reply:
        request = read_generation(fields, protocol.ChatRequest)
        name = self.model_name(request.model)
        request.settle()
        if request.echo:
            raise RequestError("echo is not supported in chat: use prompt_logprobs or /v1/completions", "echo")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        choices = self._translator.chat(convert(fields, Conversation), request, logprobs=logprobs)
        return ChatReply(id, name, request, choices, self._translator.tokenizer)

    def _tokenize(self, fields: Json) -> bytes:
        request, translator = convert(fields, protocol.TokenizeRequest), self._translator
        self.model_name(request.model)
        if request.prompt is not None:
            ids = translator.encode(request.prompt, request.add_special_tokens).ids
        elif fields.get("messages") is not None:
            ids = translator.encode_chat(convert(fields, Conversation))
        else:
            raise RequestError("give a prompt or messages", "prompt")
        labels = list(map(translator.tokenizer.label, ids)) if request.return_token_strs else None
        return encode(
            {"tokens": ids, "count": len(ids), "max_model_len": translator.max_model_len, "token_strs": labels}
        )

    def _detokenize(self, fields: Json) -> bytes:
        request = convert(fields, protocol.DetokenizeRequest)
        self.model_name(request.model)
        if not self._translator.tokenizer.pieces:
            raise RequestError("this server runs without a tokenizer (--skip-tokenizer-init)")
        self._translator.check_ids(request.tokens, "tokens")
        return encode({"prompt": self._translator.tokenizer.decode(request.tokens)})


class _Answer(Response):
    """Waits for a job or streams it. However this ends, nothing of the job stays in the engine."""

    def __init__(self, dispatcher: Dispatcher, job: Job) -> None:
        super().__init__()
        self._dispatcher, self._job = dispatcher, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        watcher = asyncio.create_task(self._watch(receive))
        try:
            # A stream opens with its first token, so that a failure until then still gets its status.
            while job.open and not job.events:
                await job.changed()
            if job.error and not job.events:
                await error_response(job.error)(scope, receive, send)
            elif job.reply.streams:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                # As a task of its own, a wake-up need not resume every layer of the framework above this one.
                await asyncio.create_task(self._stream(scope["send_body"]))
            else:
                light = job.reply.weight() < _INLINE_WEIGHT
                body = job.reply.body() if light else await asyncio.to_thread(job.reply.body)
                await json_response(body)(scope, receive, send)
        finally:
            watcher.cancel()
            self._dispatcher.end(job)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.end(self._job)

    async def _stream(self, send: Send) -> None:
        job = self._job
        while job.open:
            if job.events:
                events, job.events = job.events, bytearray()
                job.writing_since = time.monotonic()
                await send({"type": "http.response.body", "body": bytes(events), "more_body": True})
                job.writing_since = None
            else:
                await job.changed()
        await send({"type": "http.response.body", "body": bytes(job.events) + job.reply.last_events(job.error)})
