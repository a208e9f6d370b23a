"""One reply in the making: its tokens become text, up to a stop."""

from codecs import utf_8_decode
from collections.abc import Callable
from concurrent.futures import Future

from msgspec import Struct

from mlaserve.server.ipc.messages import Output, Sampling, Start, TokenLogprob
from mlaserve.server.text.markers import Markers
from mlaserve.server.text.parser import Delta, ReplyParser, join_calls
from mlaserve.server.text.stops import StopFinder
from mlaserve.server.text.tools import Call

# Given a finished reply's content and calls, it finds how they break the request's schemas, or None.
Validator = Callable[[str, list[Call]], Future[str | None]]


class Prompt(Struct):
    ids: list[int]
    text: str | None = None  # as the caller wrote it, if it did and all of it is used
    added: int = 0  # this many ids at the start stand for nothing in that text
    # For all ids but the first. The prompt's first choice brings them, for all of its choices.
    logprobs: list[TokenLogprob] | None = None


class Decoding(Struct, frozen=True):
    """What the choices of one request share."""

    pieces: list[bytes]  # by id, for the model's whole vocabulary
    stops: Markers | None = None
    keeps_stop: bool = False
    own_stop_ids: frozenset[int] = frozenset()  # the caller's, as opposed to the model's
    validator: Validator | None = None


class Choice:
    def __init__(self, prompt: Prompt, sampling: Sampling, decoding: Decoding, parser: ReplyParser | None) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.parser = parser
        self.priority = 0
        self.cache_salt: str | None = None
        self.replica: int | None = None
        self.start: Start | None = None
        self.tokens: list[int] = []
        self.texts: list[str] = []  # per token: the text that it made certain
        self.offsets = [0]  # per token: where its own text starts; then the end of the last
        self.logprobs: list[TokenLogprob] = []
        self.finish: str | None = None
        self.stop_reason: str | int | None = None  # the caller's stop string or stop id that ended it
        self.verdict: Future[str | None] | None = None  # the validator's; set with `finish`
        self._decoding = decoding
        self._early_scores: list[TokenLogprob] = []  # of the prompt
        self._partial = b""  # the start of a character
        self._stop_finder: StopFinder | None = None
        if decoding.stops:  # `parser` is the reply's, which feeds it the `texts` at its own pace
            self._stop_finder = StopFinder(decoding.stops, decoding.keeps_stop, parser.restarted() if parser else None)

    @property
    def schema_error(self) -> str | None:
        """Waits for the verdict."""
        return self.verdict.result() if self.verdict else None

    def take(self, output: Output) -> None:
        """Tokens after a stop string are dropped: the engine knows nothing of it, and must then be told to abort."""
        if output.prompt_logprobs:
            self._early_scores += output.prompt_logprobs
        if output.start:
            self.start = output.start
            if output.start.prompt_logprobs is not None:
                self.prompt.logprobs = self._early_scores + output.start.prompt_logprobs
        for count, token in enumerate(output.tokens, 1):
            self.tokens.append(token)
            self.texts.append(self._text(token, output.finish if count == len(output.tokens) else None))
            if output.logprobs:
                self.logprobs.append(output.logprobs[count - 1])
            if self.finish:
                self._validate()
                return

    def _validate(self) -> None:
        """A reply that a limit has cut short says so already."""
        if self._decoding.validator and self.finish == "stop":
            text = "".join(self.texts)
            reply = self.parser.restarted().feed(text, last=True) if self.parser else Delta(content=text)
            self.verdict = self._decoding.validator(reply.content, join_calls(reply.calls))

    def _text(self, token: int, finish: str | None) -> str:
        decoding = self._decoding
        data = self._partial + decoding.pieces[token]
        self.finish = finish
        if finish == "stop":
            self.stop_reason = token if token in decoding.own_stop_ids else None
            data = data if decoding.keeps_stop else self._partial
        text, used = utf_8_decode(data, "replace", bool(finish))
        self._partial = data[used:]
        self.offsets.append(self.offsets[-1] + len(text))
        if self._stop_finder is None:
            return text
        text = self._stop_finder.feed(text, last=bool(finish), may_stop=len(self.tokens) > self.sampling.min_tokens)
        if self._stop_finder.found:
            self.finish = "stop"
            self.stop_reason = self._stop_finder.found
        return text


def ranked(token: int, logprob: TokenLogprob, count: int) -> list[tuple[int, float, int]]:
    """Id, logprob and rank of the `count` best tokens, and then of `token` if it is not among them."""
    top = list(zip(logprob.top_ids[:count], logprob.top_values, range(1, count + 1), strict=False))
    return top if token in logprob.top_ids[:count] else [*top, (token, logprob.value, logprob.rank)]
