"""What the bodies and stream events of the two generation routes share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from mlaserve.server.api.protocol import Generation
from mlaserve.server.ipc.messages import MAX_LOGPROBS, TokenLogprob
from mlaserve.server.text.choice import Choice, Prompt, ranked
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.submissions import check_reply_size, logprob_count, promised_logprobs
from mlaserve.server.text.tokenizer import Tokenizer

T = TypeVar("T")

_LIGHT_MICROSECONDS = 2000  # of work that the event loop may do by itself
_SENT = TokenLogprob(0.0, 0, [], [])  # in place of those that a stream no longer needs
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


def json_items(values: Iterable[Any]) -> bytes:
    """An array's inside. Made item by item, a large one never holds the interpreter lock for long."""
    return b",".join(map(encode, values))


def json_array(*items: bytes | bytearray) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % b",".join(filter(None, items)))


class Reply(ABC):
    """An entry of `choices` covers a range of a choice's tokens: one in a stream, otherwise all."""

    prefix: str
    objects: tuple[str, str]  # of a body, and of an event
    repeats_prompt: bool  # whether each choice shows the prompt's logprobs

    def __init__(self, id: str, model: str, request: Generation, choices: list[Choice], tokenizer: Tokenizer) -> None:
        self.id = id
        self.model = model
        self.choices = choices
        self.n = request.n or 1
        self.streams = bool(request.stream)
        self.only_scores = request.max_tokens == 0  # the engine needs to generate a token, which is not the caller's
        self._request = request
        self._tokenizer = tokenizer
        self._head = {
            "id": self.prefix + id,
            "object": self.objects[self.streams],
            "created": int(time.time()),
            "model": model,
        }
        self._body_start = encode(self._head)[:-1] + b',"choices":['
        self._event_start = b"data: " + self._body_start
        options = request.stream_options
        self._ends_with_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.include_usage and options.continuous_usage_stats)
        self._shows_ids = bool(request.return_token_ids or not tokenizer.pieces)
        self._label = "token_id:{}".format if request.return_tokens_as_token_ids else tokenizer.label
        self._prompt_tokens = sum(len(choice.prompt.ids) for choice in choices[:: self.n])
        self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0
        self._prompt_parts: dict[int, dict[str, Any]] = {}  # by prompt, until all its choices have shown them
        self._opened = [0] * (len(choices) // self.n)  # those choices, by prompt

        self._alternatives = choices[0].sampling.logprobs
        self._is_wide = (self._alternatives or 0) > MAX_LOGPROBS
        self._is_scored = choices[0].sampling.prompt_logprobs is not None
        self._shown_tokens = self._prompt_tokens * self.n if request.echo or request.return_token_ids else 0
        self._logprobs = 0  # that it holds
        # While this is set, a stream's events are too large for the event loop, or wait for another choice's scores.
        self.defers = self.streams and (self._is_wide or self._is_scored or self._shown_tokens > _LIGHT_MICROSECONDS)
        self._sent = [0] * len(choices) if self.defers else []  # tokens, by choice

    def check_size(self) -> None:
        """Refuse a reply that is known to be too large."""
        copies = self.n if self.repeats_prompt else 1
        self._logprobs = promised_logprobs(self.choices, generated=0, prompt_copies=copies)
        bounded = self._keeps_logprobs and self._request.max_tokens is not None
        check_reply_size(promised_logprobs(self.choices, None if bounded else 1, copies))

    def count_logprobs(self, tokens: int) -> None:
        """Refuse a reply that these new tokens make too large."""
        if self._keeps_logprobs:
            self._logprobs += logprob_count(tokens, self._alternatives)
            check_reply_size(self._logprobs)

    @property
    def _keeps_logprobs(self) -> bool:
        return not self.streams or self._is_wide

    def finish_reason(self, choice: Choice) -> str | None:
        if choice.finish and self.only_scores:
            return "length"
        return "tool_calls" if choice.finish == "stop" and choice.parser and choice.parser.call_count else choice.finish

    def events(self, index: int, first: int, end: int | None = None) -> bytes:
        """One event for each of a choice's tokens from `first` on."""
        choice = self.choices[index]
        events = b""
        for at in range(first, end or len(choice.tokens)):
            entry = self._entry(index, at, at + 1)
            if at and not self._running_usage:  # nearly every event
                events += b"%b%b]}\n\n" % (self._event_start, encode(entry))
            else:
                body = self._head | {"choices": [entry]} | ({} if at else self._about_prompt())
                events += event(body | {"usage": self._usage()} if self._running_usage else body)
            if choice.logprobs:
                choice.logprobs[at] = _SENT
        return events

    def deferred_ranges(self) -> list[tuple[int, range]]:
        """The choices that have tokens to send, with those tokens."""
        if not self.defers:
            return []
        return [
            (index, range(sent, len(choice.tokens)))
            for index, (choice, sent) in enumerate(zip(self.choices, self._sent, strict=True))
            if sent < len(choice.tokens) and not (self._is_scored and choice.prompt.logprobs is None)
        ]

    def deferred_events(self, ranges: list[tuple[int, range]]) -> Iterator[bytes]:
        """May run in a thread: the event loop only appends to the choices meanwhile."""
        for index, tokens in ranges:
            for at in tokens:
                yield self.events(index, at, at + 1)
            self._sent[index] = tokens.stop

    def expects_large_events(self) -> bool:
        return self._is_wide or not all(self._sent)

    def last_events(self, error: RequestError | None) -> bytes:
        if error:
            return event(error_body(error)) + b"data: [DONE]\n\n"
        usage = event(self._head | {"choices": [], "usage": self._usage()}) if self._ends_with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def body(self) -> Iterator[bytes]:
        """Its JSON, a choice at a time."""
        yield self._body_start
        for index, choice in enumerate(self.choices):
            if index:
                yield b","
            yield encode(self._entry(index, 0, len(choice.tokens)))
        yield b"]," + encode({"usage": self._usage()} | self._about_prompt())[1:]

    def is_light(self) -> bool:
        """Whether the event loop may make the body by itself."""
        tokens = sum(len(choice.tokens) * (5 if choice.parser else 1) for choice in self.choices)
        return tokens + 2 * self._logprobs + self._shown_tokens // 4 < _LIGHT_MICROSECONDS

    def _entry(self, index: int, start: int, end: int) -> Json:
        choice = self.choices[index]
        self._completion_tokens += end - start
        if start == 0 and choice.start and index % self.n == 0:
            self._cached_tokens += choice.start.cached_tokens
        entry: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if choice.finish and end == len(choice.tokens):
            entry |= {"finish_reason": choice.finish, "stop_reason": choice.stop_reason}
        self._fill(entry, choice, start, end)
        if start == 0 and self._prompt_parts:
            self._note_opened(index)
        return entry

    @abstractmethod
    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None: ...

    def _about_prompt(self) -> Json:
        return {}

    def _shared(self, prompt: Prompt, make: Callable[[Prompt], T]) -> T:
        """What all choices of a prompt show alike is made once."""
        parts = self._prompt_parts.setdefault(id(prompt), {})
        if make.__name__ not in parts:
            parts[make.__name__] = make(prompt)
        return parts[make.__name__]

    def _note_opened(self, index: int) -> None:
        self._opened[index // self.n] += 1
        if self._opened[index // self.n] == self.n:
            self._prompt_parts.pop(id(self.choices[index].prompt), None)

    def _prompt_fields(self, prompt: Prompt) -> Json:
        fields: Json = {"prompt_token_ids": prompt.ids} if self._request.return_token_ids else {}
        if self._request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._shared(prompt, self._prompt_logprobs)
        return fields

    def _prompt_logprobs(self, prompt: Prompt) -> msgspec.Raw:
        count = self._request.prompt_logprobs or 0
        entries = (
            {
                id: {"logprob": max(value, FLOOR), "rank": rank, "decoded_token": self._label(id)}
                for id, value, rank in ranked(token, logprob, count)
            }
            for token, logprob in zip(prompt.ids[1:], prompt.logprobs or [], strict=True)
        )
        return json_array(b"null", json_items(entries))

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
