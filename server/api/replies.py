"""The bodies and stream events that answer the two generation routes."""

import time
from abc import ABC, abstractmethod
from codecs import getincrementaldecoder
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from mlaserve.server.api.protocol import ChatRequest, CompletionRequest, Generation
from mlaserve.server.messages import MAX_LOGPROBS, Logprob
from mlaserve.server.text.choice import Choice, Prompt, ranked
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.submissions import check_reply_size, logprob_count, promised_logprobs
from mlaserve.server.text.tokenizer import Tokenizer

T = TypeVar("T")

_LIGHT_MICROSECONDS = 2000  # of work that the event loop may do by itself
_SENT = Logprob(0.0, 0, [], [])  # in place of those that a stream no longer needs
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


class _Columns(NamedTuple):
    """A completion's `logprobs`, each as `json_items`."""

    tokens: bytes = b""
    token_logprobs: bytes = b""
    top_logprobs: bytes = b""
    text_offset: bytes = b""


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


class CompletionReply(Reply):
    prefix = "cmpl-"
    objects = ("text_completion", "text_completion")
    repeats_prompt = True
    _request: CompletionRequest

    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None:
        request = self._request
        if self.only_scores:
            self._completion_tokens -= end
            entry |= {"finish_reason": "length", "stop_reason": None}
            end = 0
        echoed = self._echo(choice.prompt) if request.echo and (start == 0 or request.logprobs is not None) else ""
        entry["text"] = ("" if start else echoed) + "".join(choice.texts[start:end])
        if self._shows_ids:
            entry["token_ids"] = choice.tokens[start:end]
        if start == 0:
            entry |= self._prompt_fields(choice.prompt)
        if choice.sampling.logprobs is None:
            return
        offsets = [len(echoed) + offset for offset in choice.offsets[start:end]]
        own = self._columns(choice.tokens[start:end], choice.logprobs[start:end], offsets)
        prompt = self._shared(choice.prompt, self._prompt_columns) if request.echo and start == 0 else _Columns()
        entry["logprobs"] = dict(zip(_Columns._fields, map(json_array, prompt, own), strict=True))

    def _columns(self, tokens: list[int], logprobs: Sequence[Logprob | None], offsets: list[int]) -> _Columns:
        pairs = zip(tokens, logprobs, strict=True)
        return _Columns(
            json_items(map(self._label, tokens)),
            json_items(logprob and max(logprob.value, FLOOR) for logprob in logprobs),
            json_items(logprob and self._top(token, logprob) for token, logprob in pairs),
            json_items(offsets),
        )

    def _prompt_columns(self, prompt: Prompt) -> _Columns:
        return self._columns(prompt.ids, [None, *(prompt.logprobs or [])], self._prompt_offsets(prompt))

    def _top(self, token: int, logprob: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for id, value, _ in ranked(token, logprob, self._alternatives or 0):
            top.setdefault(self._label(id), max(value, FLOOR))  # of two tokens with one text, the better stays
        return top

    def _echo(self, prompt: Prompt) -> str:
        if prompt.text is None:
            prompt.text = self._tokenizer.decode(prompt.ids)
        return prompt.text

    def _prompt_offsets(self, prompt: Prompt) -> list[int]:
        decoder = getincrementaldecoder("utf-8")("replace")
        length = len(self._echo(prompt))
        offsets = [0] * prompt.added
        at = 0
        for id in prompt.ids[prompt.added :]:
            offsets.append(min(at, length))
            at += len(decoder.decode(self._tokenizer.piece(id)))
        return offsets


class ChatReply(Reply):
    prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")
    repeats_prompt = False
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
            pairs = zip(choice.tokens[start:end], choice.logprobs[start:end], strict=True)
            content = json_array(json_items(self._with_alternatives(token, logprob) for token, logprob in pairs))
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

    def _with_alternatives(self, token: int, logprob: Logprob) -> Json:
        top = list(map(self._scored, logprob.top_ids[: self._alternatives], logprob.top_values))
        return self._scored(token, logprob.value) | {"top_logprobs": top}

    def _scored(self, id: int, value: float) -> Json:
        return {"token": self._label(id), "logprob": max(value, FLOOR), "bytes": list(self._tokenizer.piece(id))}

    def _about_prompt(self) -> Json:
        return self._prompt_fields(self.choices[0].prompt)
