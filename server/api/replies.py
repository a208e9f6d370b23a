"""What the server needs of any reply, and what the replies of the two completion routes share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from mlaserve.server.api.encoding import Json, encode, event, json_array, json_items
from mlaserve.server.api.errors import vllm_error
from mlaserve.server.api.protocol import Generation
from mlaserve.server.ipc.messages import MAX_LOGPROBS, Handoff, TokenLogprob
from mlaserve.server.text.choice import Choice, Prompt, ranked
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.submissions import check_reply_size, logprob_count, promised_logprobs
from mlaserve.server.text.tokenizer import Tokenizer

T = TypeVar("T")

MIN_LOGPROB = -9999.0  # JSON has no -inf
_SENT = TokenLogprob(0.0, 0, [], [])  # in place of those that a stream no longer needs
_DONE = b"data: [DONE]\n\n"

# Rough costs of making a body, in microseconds, and how much of that the event loop may do by itself.
_TOKEN_COST = 1
_PARSED_TOKEN_COST = 5
_LOGPROB_COST = 2
_ECHOED_TOKEN_COST = 0.25
_LIGHT_COST = 2000


class Unsent(NamedTuple):
    """Tokens of a stream whose events are still to be made."""

    choice: int
    tokens: range


class Reply(ABC):
    """Turns a request's choices into a body, or into a stream's events as their tokens arrive."""

    ping = b""  # an event that keeps a silent stream alive, if the API has one

    def __init__(self, id: str, model: str, choices: list[Choice], n: int, streams: bool) -> None:
        self.id = id
        self.model = model
        self.choices = choices  # `n` for each prompt
        self.n = n
        self.streams = streams
        self.only_scores = False  # the engine has to generate a token, but the caller asked for none
        self.defers = False  # while set, a stream's events come from `deferred_events`, not from `events`
        self.handoffs: list[Handoff] = []  # for each choice, if this is one leg of a split
        self.more_fields: Json = {}  # of a body that is not streamed

    @abstractmethod
    def events(self, index: int, first: int) -> bytes:
        """For a choice's tokens from `first` on."""

    @abstractmethod
    def last_events(self, error: RequestError | None) -> bytes: ...

    @abstractmethod
    def body(self) -> Iterator[bytes]:
        """Its JSON, in pieces. May run in a thread."""

    def is_light(self) -> bool:
        """Whether the event loop may make the body by itself."""
        return self._body_cost() < _LIGHT_COST

    def finish_reason(self, choice: Choice) -> str | None:
        """As chat reports it, and as logs and traces do for every API."""
        if choice.verdict and not choice.verdict.done():  # the request has ended without waiting for it
            return None
        if choice.finish and self.only_scores:
            return "length"
        if choice.schema_error:
            return "error"
        if choice.finish == "stop" and choice.parser and choice.parser.call_count:
            return "tool_calls"
        return choice.finish

    # Only logprobs and echoed prompts can make a reply too large, or its events too dear for the event loop.

    def count_logprobs(self, tokens: int) -> None:
        """Refuse a reply that these new tokens make too large."""
        return None

    def unsent(self) -> list[Unsent]:
        return []

    def deferred_events(self, unsent: list[Unsent]) -> Iterator[bytes]:
        """May run in a thread: the event loop only appends to the choices meanwhile."""
        return iter(())

    def expects_large_events(self) -> bool:
        return False

    def _body_cost(self) -> float:
        return sum(len(one.tokens) * (_PARSED_TOKEN_COST if one.parser else _TOKEN_COST) for one in self.choices)


class ChoicesReply(Reply):
    """An entry of `choices` covers a range of a choice's tokens: one in a stream, otherwise all."""

    id_prefix: str
    body_object: str
    event_object: str
    repeats_prompt: bool  # whether each choice shows the prompt's logprobs

    def __init__(self, id: str, model: str, request: Generation, choices: list[Choice], tokenizer: Tokenizer) -> None:
        super().__init__(id, model, choices, request.n or 1, bool(request.stream))
        self.only_scores = request.max_tokens == 0
        self._request = request
        self._tokenizer = tokenizer
        self._head = {
            "id": self.id_prefix + id,
            "object": self.event_object if self.streams else self.body_object,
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
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._prompt_parts: dict[int, dict[str, Any]] = {}  # by prompt, until all its choices have shown them
        self._opened_choices = [0] * (len(choices) // self.n)  # by prompt

        self._alternatives = choices[0].sampling.logprobs
        self._many_alternatives = (self._alternatives or 0) > MAX_LOGPROBS
        self._scores_prompt = choices[0].sampling.prompt_logprobs is not None
        self._echoed_tokens = self._prompt_tokens * self.n if request.echo or request.return_token_ids else 0
        self._held_logprobs = 0
        # Such events are too large for the event loop, or wait for another choice to bring the prompt's logprobs.
        long_echo = self._echoed_tokens * _TOKEN_COST > _LIGHT_COST
        self.defers = self.streams and (self._many_alternatives or self._scores_prompt or long_echo)
        self._sent_tokens = [0] * len(choices) if self.defers else []  # by choice
        self._check_size()

    def count_logprobs(self, tokens: int) -> None:
        if self._keeps_logprobs:
            self._held_logprobs += logprob_count(tokens, self._alternatives)
            check_reply_size(self._held_logprobs)

    def events(self, index: int, first: int, end: int | None = None) -> bytes:
        """One event a token."""
        choice = self.choices[index]
        events = b""
        for at in range(first, end or len(choice.tokens)):
            entry = self._entry(index, at, at + 1)
            if at and not self._running_usage:  # nearly every event
                events += b"%b%b]}\n\n" % (self._event_start, encode(entry))
            else:
                body = self._head | {"choices": [entry]}
                if at == 0:
                    body |= self._about_prompt()
                if self._running_usage:
                    body["usage"] = self._usage()
                events += event(body)
            if choice.logprobs:
                choice.logprobs[at] = _SENT
        return events

    def unsent(self) -> list[Unsent]:
        if not self.defers:
            return []
        return [
            Unsent(index, range(sent, len(choice.tokens)))
            for index, (choice, sent) in enumerate(zip(self.choices, self._sent_tokens, strict=True))
            if sent < len(choice.tokens) and not (self._scores_prompt and choice.prompt.logprobs is None)
        ]

    def deferred_events(self, unsent: list[Unsent]) -> Iterator[bytes]:
        for index, tokens in unsent:
            for at in tokens:
                yield self.events(index, at, at + 1)
            self._sent_tokens[index] = tokens.stop

    def expects_large_events(self) -> bool:
        return self._many_alternatives or not all(self._sent_tokens)

    def last_events(self, error: RequestError | None) -> bytes:
        if error:
            return event(vllm_error(error)) + _DONE
        if self._ends_with_usage:
            return event(self._head | {"choices": [], "usage": self._usage()}) + _DONE
        return _DONE

    def body(self) -> Iterator[bytes]:
        yield self._body_start
        for index, choice in enumerate(self.choices):
            if index:
                yield b","
            yield encode(self._entry(index, 0, len(choice.tokens)))
        yield b"]," + encode({"usage": self._usage()} | self._about_prompt() | self.more_fields).removeprefix(b"{")

    def _check_size(self) -> None:
        """Refuse a reply that is known to be too large."""
        copies = self.n if self.repeats_prompt else 1
        self._held_logprobs = promised_logprobs(self.choices, generated=0, prompt_copies=copies)
        bounded = self._keeps_logprobs and self._request.max_tokens is not None
        check_reply_size(promised_logprobs(self.choices, generated=None if bounded else 1, prompt_copies=copies))

    @property
    def _keeps_logprobs(self) -> bool:
        return not self.streams or self._many_alternatives

    def _body_cost(self) -> float:
        return super()._body_cost() + self._held_logprobs * _LOGPROB_COST + self._echoed_tokens * _ECHOED_TOKEN_COST

    def _entry(self, index: int, start: int, end: int) -> Json:
        choice = self.choices[index]
        self._completion_tokens += end - start
        if start == 0 and choice.start and index % self.n == 0:
            self._cached_tokens += choice.start.cached_tokens
        entry: Json = {"index": index, "logprobs": None, "finish_reason": None}
        self._fill(entry, choice, start, end)
        if choice.finish and end == len(choice.tokens):
            if choice.schema_error and not self.only_scores:  # only `deferred_events`, in its thread, may wait here
                entry["schema_error"] = choice.schema_error
            entry["finish_reason"] = self.finish_reason(choice)  # after `_fill`, whose parser counts the calls
            entry["stop_reason"] = None if self.only_scores else choice.stop_reason
        if start == 0 and self._prompt_parts:
            self._note_opened(index)
        return entry

    @abstractmethod
    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None:
        """Add what the route shows of these tokens."""

    def _about_prompt(self) -> Json:
        return {}

    def _shared(self, prompt: Prompt, make: Callable[[Prompt], T]) -> T:
        """What all choices of a prompt show alike is made once."""
        parts = self._prompt_parts.setdefault(id(prompt), {})
        if make.__name__ not in parts:
            parts[make.__name__] = make(prompt)
        return parts[make.__name__]

    def _note_opened(self, index: int) -> None:
        prompt_index = index // self.n
        self._opened_choices[prompt_index] += 1
        if self._opened_choices[prompt_index] == self.n:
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
                id: {"logprob": max(value, MIN_LOGPROB), "rank": rank, "decoded_token": self._label(id)}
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
