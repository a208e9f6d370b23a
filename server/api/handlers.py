"""The routes that take a body: read it, work on it away from the event loop if it is large, and answer."""

import asyncio
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from mlaserve.server.api import protocol
from mlaserve.server.api.answer import Answer
from mlaserve.server.api.chat_reply import ChatReply
from mlaserve.server.api.completion_reply import CompletionReply
from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.protocol import MAX_BODY_BYTES, MAX_CHOICES, MAX_PROMPT_TOKENS, read_generation
from mlaserve.server.api.replies import Json, Reply, encode, json_array
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.grammars import GrammarTrial
from mlaserve.server.text.params import Conversation, Scheduling, convert
from mlaserve.server.text.translator import Translator

T = TypeVar("T")

_INLINE_BYTES = 2048  # less work than the hop to a thread and back is worth
_INLINE_ID_BYTES = 2**16
_LARGE_BYTES = 2**19  # decoding a body takes up to thirty times its size in memory, so few of these run at once
_MAX_UNREAD_BYTES = 2**30  # of all the bodies that are arriving or waiting for a thread
_BODY_SECONDS = 300
_GRAMMAR_CLUES = re.compile(rb'"(?:response_format"|structured_outputs"|guided_|tool_choice")')
_ID_LIST = re.compile(rb'"prompt": ?\[\[?\d[\d, ]*')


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
        self._translator = translator
        self._dispatcher = dispatcher
        self._names = names
        self._threads = ThreadPoolExecutor(8, "text")
        self._large_threads = ThreadPoolExecutor(2, "large-text")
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

    async def _generate(self, request: Request, prepare: Callable[[Json, str, list[GrammarTrial]], Reply]) -> Response:
        self._dispatcher.check_room(1)
        record = request.scope["record"]
        checks: list[GrammarTrial] = []

        def work(fields: Json) -> Reply:
            scheduling = convert(fields, Scheduling)
            reply = prepare(fields, record.id, checks)
            if sum(len(choice.prompt.ids) for choice in reply.choices) > MAX_PROMPT_TOKENS:
                raise RequestError(f"the prompts of all choices together exceed {MAX_PROMPT_TOKENS} tokens", "n")
            reply.check_size()
            self._translator.schedule(reply.choices, scheduling)
            return reply

        reply = await self._process(request, work, checks)
        return Answer(self._dispatcher, self._dispatcher.submit(reply, record.arrived))

    async def _process(self, request: Request, work: Callable[[Json], T], checks: Iterable[GrammarTrial] = ()) -> T:
        """`work` may start `checks`. They are awaited here, where a slow one holds no thread that others need."""
        _check_size(int(request.headers.get("content-length", 0)))
        parts = []
        size = 0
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
                result = work(protocol.read_body(body))
            else:
                threads = self._threads if size <= _LARGE_BYTES else self._large_threads
                result = await asyncio.wrap_future(threads.submit(lambda: work(protocol.read_body(body))))
            for check in checks:
                if not check.problem.done():
                    await asyncio.shield(asyncio.wrap_future(check.problem))
                check.wait()
            return result
        except (ClientDisconnect, TimeoutError) as error:
            raise RequestError("the body did not arrive", status=408) from error
        finally:
            self._unread -= size

    def _complete(self, fields: Json, id: str, checks: list[GrammarTrial]) -> Reply:
        request = read_generation(fields, protocol.CompletionRequest)
        name = self.model_name(request.model)
        prompts = request.prompts()
        request.settle()
        if len(prompts) * (request.n or 1) > MAX_CHOICES:
            raise RequestError(f"prompts times n exceeds the limit of {MAX_CHOICES}", "prompt")
        logprobs = None if request.logprobs is None or request.logprobs is False else int(request.logprobs)
        logprobs = self._translator.alternatives(logprobs, "logprobs")
        request.prompt_logprobs = self._translator.alternatives(request.prompt_logprobs, "prompt_logprobs")
        request.prompt = ""  # the reply keeps the request, and needs only the prompts' tokens
        options = request
        if request.echo and logprobs is not None:
            options = replace(options, prompt_logprobs=max(logprobs, request.prompt_logprobs or 0))
        if request.echo and request.max_tokens == 0:
            options = replace(options, max_tokens=1)
        choices = self._translator.complete(
            prompts,
            options,
            logprobs=logprobs,
            default_max_tokens=16,
            add_special_tokens=request.add_special_tokens,
            checks=checks,
        )
        return CompletionReply(id, name, request, choices, self._translator.tokenizer)

    def _chat(self, fields: Json, id: str, checks: list[GrammarTrial]) -> Reply:
        request = read_generation(fields, protocol.ChatRequest)
        name = self.model_name(request.model)
        request.settle()
        if request.echo:
            raise RequestError("echo is not supported in chat: use prompt_logprobs or /v1/completions", "echo")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = (
            self._translator.alternatives(request.top_logprobs or 0, "top_logprobs") if request.logprobs else None
        )
        request.prompt_logprobs = self._translator.alternatives(request.prompt_logprobs, "prompt_logprobs")
        choices = self._translator.chat(convert(fields, Conversation), request, logprobs=logprobs, checks=checks)
        return ChatReply(id, name, request, choices, self._translator.tokenizer)

    def _tokenize(self, fields: Json) -> bytes:
        request = convert(fields, protocol.TokenizeRequest)
        translator = self._translator
        self.model_name(request.model)
        if request.prompt is not None:
            windows, _ = translator.text_windows(request.prompt, request.add_special_tokens)
        elif fields.get("messages") is not None:
            windows = translator.chat_windows(convert(fields, Conversation))
        else:
            raise RequestError("give a prompt or messages", "prompt")
        count = 0
        ids = bytearray()  # as JSON, which takes a tenth of the memory of a list
        labels = bytearray()
        for window in filter(None, windows):
            comma = b"," if count else b""
            count += len(window)
            ids += comma + encode(window)[1:-1]
            if request.return_token_strs:
                labels += comma + encode(list(map(translator.tokenizer.label, window)))[1:-1]
        return encode(
            {
                "tokens": json_array(ids),
                "count": count,
                "max_model_len": translator.max_model_len,
                "token_strs": json_array(labels) if request.return_token_strs else None,
            }
        )

    def _detokenize(self, fields: Json) -> bytes:
        request = convert(fields, protocol.DetokenizeRequest)
        self.model_name(request.model)
        if not self._translator.tokenizer.pieces:
            raise RequestError("this server runs without a tokenizer (--skip-tokenizer-init)")
        self._translator.check_ids(request.tokens, "tokens")
        return encode({"prompt": self._translator.tokenizer.decode(request.tokens)})
