"""The engine from Python, without HTTP."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from types import TracebackType
from typing import Any, Self

import msgspec

from mlaserve.server.cli.flags import add_engine_flags
from mlaserve.server.cli.parser import Parser, spell
from mlaserve.server.cli.settings import engine_config, text_config
from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc import messages
from mlaserve.server.process.logs import start_logging
from mlaserve.server.text.choice import Choice, ranked
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, SamplingParams, Scheduling, convert
from mlaserve.server.text.submissions import check_reply_size, promised_logprobs, submissions
from mlaserve.server.text.translator import Translator

Prompt = str | Sequence[int] | dict[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None  # per token: the best ones, and the token itself
    cumulative_logprob: float | None
    finish_reason: str
    stop_reason: str | int | None
    schema_error: str | None = None  # how the text breaks its schema; `finish_reason` is then "error"


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int


class LLM:
    """`flags` are those of `mlaserve serve`, with underscores. The engine runs in child processes until `close`.

    Bad flags and bad requests raise `ValueError`; a failure in the engine raises `RuntimeError`.
    """

    def __init__(self, model: str | PathLike[str], **flags: Any) -> None:
        start_logging()
        parser = Parser("LLM")
        add_engine_flags(parser)
        args = parser.read(spell({"model": fspath(model)} | flags))
        config = engine_config(args)
        text = text_config(args)
        if config.first_rank:
            raise ValueError("LLM runs on the machine with rank 0; start the others with `mlaserve serve`")
        self._engine = Engine(config)
        self._close = weakref.finalize(self, self._engine.close)
        self._ids = itertools.count()
        self._lock = threading.Lock()
        try:
            self._translator = Translator(text, self._engine.folder, self._engine.model)
            self._translator.follow(config)
            if text.tokenizer and not text.skip_tokenizer_init:
                self._engine.send(messages.LoadTokenizer(str(self._translator.folder)))
            ready = self._engine.wait_ready()
        except BaseException:
            self.close()
            raise
        assert ready
        self._translator.fit(ready)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids` and perhaps a `cache_salt`.
        """
        given: Any = prompts
        if isinstance(given, str | dict) or (len(given) and not hasattr(given[0], "__len__")):
            given = [given]
        if priority is not None and len(priority) != len(given):
            raise RequestError(f"{len(priority)} priorities for {len(given)} prompts")
        requests: list[list[Choice]] = []
        for index, (prompt, params) in enumerate(zip(given, _each(sampling_params, len(given)), strict=True)):
            choices = self._translator.complete([_plain_prompt(prompt)], params, logprobs=params.logprobs)
            scheduling = {
                "priority": None if priority is None else priority[index],
                "cache_salt": prompt.get("cache_salt") if isinstance(prompt, dict) else None,
            }
            self._translator.schedule(choices, convert(scheduling, Scheduling))
            _append(requests, choices, params)
        return self._run(requests)

    def chat(
        self,
        messages: Sequence[dict[str, Any]] | Sequence[Sequence[dict[str, Any]]],
        sampling_params: Params = None,
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One result for each conversation. The text is as the model wrote it, with reasoning and tool calls."""
        conversations = [messages] if messages and isinstance(messages[0], dict) else messages
        fields = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        requests: list[list[Choice]] = []
        for one, params in zip(conversations, _each(sampling_params, len(conversations)), strict=True):
            conversation = convert(fields | {"messages": one}, Conversation)
            _append(requests, self._translator.chat(conversation, params, logprobs=params.logprobs, raw=True), params)
        return self._run(requests)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _run(self, requests: list[list[Choice]]) -> list[RequestOutput]:
        with self._lock:
            pending = {next(self._ids): choice for choices in requests for choice in choices}
            try:
                for submit in submissions(pending):
                    self._engine.send(submit)
                while pending:
                    update = self._engine.receive()
                    for output in update.outputs if update else ():
                        self._take(pending, output)
            finally:
                if pending:  # after an error or Ctrl-C, the engine stays usable
                    self._engine.send(messages.Abort(list(pending)))
        return [self._result(choices) for choices in requests]

    def _take(self, pending: dict[int, Choice], output: messages.Output) -> None:
        if choice := pending.get(output.id):
            if output.finish == "error":
                raise RuntimeError(output.error)
            choice.take(output)
            if choice.finish:
                del pending[output.id]
                if not output.finish:
                    self._engine.send(messages.Abort([output.id]))

    def _result(self, choices: list[Choice]) -> RequestOutput:
        first = choices[0]
        prompt = first.prompt
        scores = self._logprobs(prompt.ids[1:], prompt.logprobs or [], first.sampling.prompt_logprobs)
        return RequestOutput(
            prompt=prompt.text,
            prompt_token_ids=prompt.ids,
            prompt_logprobs=None if scores is None else [None, *scores],
            outputs=[self._output(index, choice) for index, choice in enumerate(choices)],
            num_cached_tokens=first.start.cached_tokens if first.start else 0,
        )

    def _output(self, index: int, choice: Choice) -> CompletionOutput:
        assert choice.finish
        logprobs = self._logprobs(choice.tokens, choice.logprobs, choice.sampling.logprobs)
        return CompletionOutput(
            index=index,
            text="".join(choice.texts),
            token_ids=choice.tokens,
            logprobs=logprobs,
            cumulative_logprob=None if logprobs is None else sum(logprob.value for logprob in choice.logprobs),
            finish_reason="error" if choice.schema_error else choice.finish,
            stop_reason=choice.stop_reason,
            schema_error=choice.schema_error,
        )

    def _logprobs(
        self, tokens: list[int], logprobs: list[messages.TokenLogprob], count: int | None
    ) -> list[dict[int, Logprob]] | None:
        if count is None:
            return None
        label = self._translator.tokenizer.label
        return [
            {id: Logprob(value, rank, label(id)) for id, value, rank in ranked(token, logprob, count)}
            for token, logprob in zip(tokens, logprobs, strict=True)
        ]


def _append(requests: list[list[Choice]], choices: list[Choice], params: SamplingParams) -> None:
    check_reply_size(promised_logprobs(choices, generated=1 if params.max_tokens is None else None))
    previous = requests[-1][0].sampling.constraint if requests else None
    if previous and previous == choices[0].sampling.constraint:  # many prompts then hold one copy of a grammar
        for choice in choices:
            choice.sampling = msgspec.structs.replace(choice.sampling, constraint=previous)
    requests.append(choices)


def _plain_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, dict):
        keys = prompt.keys() - {"cache_salt"}
        if keys not in ({"prompt"}, {"prompt_token_ids"}):
            raise RequestError("a prompt given as a dict holds either 'prompt' or 'prompt_token_ids'")
        prompt = prompt[keys.pop()]
    if isinstance(prompt, str):
        return prompt
    return convert(prompt.tolist() if hasattr(prompt, "tolist") else list(prompt), list[int])


def _each(params: Params, count: int) -> list[SamplingParams]:
    """Validated copies: constructing the class checks nothing."""
    if params is None or isinstance(params, SamplingParams):
        return [convert(msgspec.to_builtins(params or SamplingParams()), SamplingParams)] * count
    if len(params) != count:
        raise RequestError(f"{len(params)} sets of sampling parameters for {count} prompts")
    return [convert(msgspec.to_builtins(one), SamplingParams) for one in params]
