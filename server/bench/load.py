"""Sends one workload's streamed completions and times their chunks."""

import asyncio
from collections.abc import Callable, Sequence
from time import perf_counter, process_time
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from mlaserve.server.bench.results import Level, TimedReply, Workload, summarize
from mlaserve.server.client.remote import Remote, RemoteError, error_message

# The warm-up opens every connection and reaches the full batch, but only a few of its prompts have the full length.
_WARM_LONG_PROMPTS = 8
_WARM_INPUT = 32
_WARM_OUTPUT = 16


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _CountedChunk(Struct, gc=False):
    choices: list[msgspec.Raw] | None = None  # left unparsed: only their presence matters
    usage: _Usage | None = None
    error: Any = None


class Completion(Struct):
    body: bytes
    input_len: int
    output_len: int


_decode_chunk = msgspec.json.Decoder(_CountedChunk).decode


def completion(model: str, workload: Workload, prompt: list[int], output_len: int) -> Completion:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": output_len,
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return Completion(msgspec.json.encode(body), len(prompt), output_len)


async def send(remote: Remote, request: Completion) -> TimedReply:
    reply = TimedReply(perf_counter())
    usage: _Usage | None = None

    def on_event(data: bytes) -> None:
        nonlocal usage
        chunk = _decode_chunk(data)
        if chunk.choices:
            reply.chunks.append(perf_counter())
        if chunk.error:
            raise RemoteError(f"error in the stream: {error_message(chunk.error)}")
        usage = chunk.usage or usage

    try:
        await remote.stream("/v1/completions", request.body, on_event)
        if usage is None or not reply.chunks:
            raise RemoteError(f"the stream held no {'usage' if reply.chunks else 'token'}")
        if usage.prompt_tokens != request.input_len:
            raise RemoteError(f"the server counted {usage.prompt_tokens} prompt tokens, not {request.input_len}")
        if usage.completion_tokens != request.output_len:
            raise RemoteError(f"the reply had {usage.completion_tokens} tokens, not {request.output_len}")
        reply.input_tokens = usage.prompt_tokens
        reply.output_tokens = usage.completion_tokens
        reply.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
        del reply.chunks[reply.output_tokens :]  # some servers send the finish reason in a chunk of its own
    except RemoteError as error:
        reply.error = str(error)
    reply.ended = perf_counter()
    return reply


async def _send_all(
    remote: Remote, requests: list[Completion], clients: int, on_reply: Callable[[], None]
) -> list[TimedReply]:
    waiting = iter(requests)
    replies = []

    async def client() -> None:
        for request in waiting:
            replies.append(await send(remote, request))
            on_reply()

    await asyncio.gather(*(client() for _ in range(clients)))
    return replies


async def measure(
    remote: Remote, model: str, workload: Workload, seed: Sequence[int], on_reply: Callable[[], None] = lambda: None
) -> Level:
    """Warm up, then time `workload`. Calls on one server need different seeds, or its prefix cache would answer."""
    random = np.random.default_rng(seed)

    def request(input_len: int, output_len: int) -> Completion:
        return completion(model, workload, random.integers(workload.vocab_size, size=input_len).tolist(), output_len)

    timed = [request(workload.input_len, workload.output_len) for _ in range(workload.requests)]
    short_input = min(workload.input_len, _WARM_INPUT)
    short_output = min(workload.output_len, _WARM_OUTPUT)
    warm_up = [
        request(workload.input_len if client < _WARM_LONG_PROMPTS else short_input, short_output)
        for client in range(workload.concurrency)
    ]
    for reply in await _send_all(remote, warm_up, workload.concurrency, lambda: None):
        if reply.error:
            raise RemoteError(f"the warm-up failed: {reply.error}")
    cpu_before = process_time()
    replies = await _send_all(remote, timed, workload.concurrency, on_reply)
    return summarize(workload, replies, process_time() - cpu_before)
