"""The bodies and stream events that answer the two generation routes."""

import time
from abc import ABC, abstractmethod
from codecs import getincrementaldecoder
from typing import Any

import msgspec

from mlaserve.server.api.protocol import ChatRequest, CompletionRequest, Generation
from mlaserve.server.messages import Logprob
from mlaserve.server.text.choice import Choice, ranked
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no -inf
_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "BadRequestError")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.status}}


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % encode(body)


class Reply(ABC):
    """An entry of `choices` covers a range of a choice's tokens: one in a stream, otherwise all."""

    prefix: str
    objects: tuple[str, str]  # of a body, and of an event

    def __init__(self, id: str, model: str, request: Generation, choices: list[Choice], tokenizer: Tokenizer) -> None:
        self.id, self.choices, self.streams = id, choices, bool(request.stream)
        self._request, self._tokenizer = request, tokenizer
        self._head = {
            "id": self.prefix + id,
            "object": self.objects[self.streams],
            "created": int(time.time()),
            "model": model,
        }
        options = request.stream_options
        self._ends_with_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.include_usage and options.continuous_usage_stats)
        self._shows_ids = bool(request.return_token_ids or not tokenizer.pieces)
        self._label = "token_id:{}".format if request.return_tokens_as_token_ids else tokenizer.label
        self._prompt_tokens = sum(len(choice.prompt.ids) for choice in choices[:: request.n or 1])
        self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0

    def events(self, index: int, first: int) -> bytes:
        """One event for each of a choice's tokens from `first` on."""
        events = b""
        for at in range(first, len(self.choices[index].tokens)):
            body = {**self._head, "choices": [self._entry(index, at, at + 1)]}
            if at == 0:
                body |= self._about_prompt()
            if self._running_usage:
                body["usage"] = self._usage()
            events += event(body)
        return events

    def last_events(self, error: RequestError | None) -> bytes:
        if error:
            return event(error_body(error)) + b"data: [DONE]\n\n"
        usage = event(self._head | {"choices": [], "usage": self._usage()}) if self._ends_with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def body(self) -> bytes:
        entries = [self._entry(index, 0, len(choice.tokens)) for index, choice in enumerate(self.choices)]
        return encode(self._head | {"choices": entries, "usage": self._usage()} | self._about_prompt())

    def weight(self) -> int:
        """Roughly, the microseconds that `body` takes."""
        return sum(
            len(choice.tokens) * (5 if choice.parser else 1)
            + len(choice.logprobs) * (2 + (choice.sampling.logprobs or 0))
            + len(choice.prompt.ids) * (0 if (top := choice.sampling.prompt_logprobs) is None else 2 + top)
            for choice in self.choices
        )

    def _entry(self, index: int, start: int, end: int) -> Json:
        choice = self.choices[index]
        self._completion_tokens += end - start
        if start == 0 and choice.start and index % (self._request.n or 1) == 0:
            self._cached_tokens += choice.start.cached_tokens
        entry: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if choice.finish and end == len(choice.tokens):
            entry |= {"finish_reason": choice.finish, "stop_reason": choice.stop_reason}
        self._fill(entry, choice, start, end)
        return entry

    @abstractmethod
    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None: ...

    def _about_prompt(self) -> Json:
        return {}

    def _prompt_fields(self, choice: Choice) -> Json:
        fields: Json = {"prompt_token_ids": choice.prompt.ids} if self._request.return_token_ids else {}
        if (count := self._request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [None] + [
                {
                    id: {"logprob": max(value, FLOOR), "rank": rank, "decoded_token": self._label(id)}
                    for id, value, rank in ranked(token, logprob, count)
                }
                for token, logprob in zip(choice.prompt.ids[1:], choice.prompt_logprobs, strict=True)
            ]
        return fields

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }


class CompletionReply(Reply):
    prefix, objects = "cmpl-", ("text_completion", "text_completion")
    _request: CompletionRequest

    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None:
        request = self._request
        if request.max_tokens == 0:  # the engine needs to generate a token, which is not the caller's
            self._completion_tokens -= end
            entry |= {"finish_reason": "length", "stop_reason": None}
            end = 0
        echoed = self._echo(choice) if request.echo and (start == 0 or request.logprobs is not None) else ""
        entry["text"] = ("" if start else echoed) + "".join(choice.texts[start:end])
        if self._shows_ids:
            entry["token_ids"] = choice.tokens[start:end]
        if start == 0:
            entry |= self._prompt_fields(choice)
        if choice.sampling.logprobs is None:
            return
        tokens, offsets = choice.tokens[start:end], [len(echoed) + offset for offset in choice.offsets[start:end]]
        logprobs: list[Logprob | None] = [*choice.logprobs[start:end]]
        if request.echo and start == 0:
            tokens, offsets = choice.prompt.ids + tokens, self._prompt_offsets(choice, len(echoed)) + offsets
            logprobs = [None, *choice.prompt_logprobs, *logprobs]
        entry["logprobs"] = {
            "tokens": list(map(self._label, tokens)),
            "token_logprobs": [logprob and max(logprob.value, FLOOR) for logprob in logprobs],
            "top_logprobs": [
                logprob and self._top(token, logprob, choice.sampling.logprobs)
                for token, logprob in zip(tokens, logprobs, strict=True)
            ],
            "text_offset": offsets,
        }

    def _top(self, token: int, logprob: Logprob, count: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for id, value, _ in ranked(token, logprob, count):
            top.setdefault(self._label(id), max(value, FLOOR))  # of two tokens with one text, the better stays
        return top

    def _echo(self, choice: Choice) -> str:
        if choice.prompt.text is None:
            choice.prompt.text = self._tokenizer.decode(choice.prompt.ids)
        return choice.prompt.text

    def _prompt_offsets(self, choice: Choice, length: int) -> list[int]:
        decoder = getincrementaldecoder("utf-8")("replace")
        offsets, at = [0] * choice.prompt.added, 0
        for id in choice.prompt.ids[choice.prompt.added :]:
            offsets.append(min(at, length))
            at += len(decoder.decode(self._tokenizer.piece(id)))
        return offsets


class ChatReply(Reply):
    prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    _request: ChatRequest

    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None:
        message = (
            self._parse(entry, choice, start, end) if choice.parser else {"content": "".join(choice.texts[start:end])}
        )
        if start == 0:  # an event of its own for the role would count as the first token in benchmarks
            message["role"] = "assistant"
        entry["delta" if self.streams else "message"] = message
        if self._shows_ids:
            entry["token_ids"] = choice.tokens[start:end]
        if choice.sampling.logprobs is not None:
            content = [
                self._scored(token, logprob.value)
                | {
                    "top_logprobs": list(
                        map(self._scored, logprob.top_ids[: choice.sampling.logprobs], logprob.top_values)
                    )
                }
                for token, logprob in zip(choice.tokens[start:end], choice.logprobs[start:end], strict=True)
            ]
            entry["logprobs"] = {"content": content}

    def _parse(self, entry: Json, choice: Choice, start: int, end: int) -> Json:
        parser = choice.parser
        assert parser
        thought, called = parser.reasoning_tokens, parser.call_count
        last = end - 1 if entry["finish_reason"] else -1
        deltas = [parser.feed(choice.texts[at], at == last) for at in range(start, end)]
        self._reasoning_tokens += parser.reasoning_tokens - thought
        message: Json = {}
        if (reasoning := "".join(delta.reasoning for delta in deltas)) and self._request.include_reasoning is not False:
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls := [call for delta in deltas for call in delta.calls]:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": index} if self.streams else {})
                for index, call in enumerate(calls, called)
            ]
        if (content := "".join(delta.content for delta in deltas)) or not self.streams:
            message["content"] = content or (None if calls else "")
        if parser.call_count and entry["finish_reason"] == "stop":
            entry["finish_reason"] = "tool_calls"
        return message

    def _scored(self, id: int, value: float) -> Json:
        return {"token": self._label(id), "logprob": max(value, FLOOR), "bytes": list(self._tokenizer.piece(id))}

    def _about_prompt(self) -> Json:
        return self._prompt_fields(self.choices[0])
