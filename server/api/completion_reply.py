"""The reply of /v1/completions."""

from codecs import getincrementaldecoder
from collections.abc import Sequence
from typing import NamedTuple

from mlaserve.server.api.encoding import Json, json_array, json_items
from mlaserve.server.api.protocol import CompletionRequest
from mlaserve.server.api.replies import MIN_LOGPROB, ChoicesReply
from mlaserve.server.ipc.messages import TokenLogprob
from mlaserve.server.text.choice import Choice, Prompt, ranked


class _Columns(NamedTuple):
    """A completion's `logprobs`, each as `json_items`."""

    tokens: bytes = b""
    token_logprobs: bytes = b""
    top_logprobs: bytes = b""
    text_offset: bytes = b""


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    body_object = "text_completion"
    event_object = "text_completion"
    repeats_prompt = True
    _request: CompletionRequest

    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None:
        request = self._request
        if self.only_scores:
            self._completion_tokens -= end
            end = 0
        text = "".join(choice.texts[start:end])
        entry["text"] = self._echo(choice.prompt) + text if request.echo and start == 0 else text
        if self._shows_ids:
            entry["token_ids"] = choice.tokens[start:end]
        if start == 0:
            entry |= self._prompt_fields(choice.prompt)
        if choice.sampling.logprobs is None:
            return
        text_start = len(self._echo(choice.prompt)) if request.echo else 0
        offsets = [text_start + offset for offset in choice.offsets[start:end]]
        own = self._columns(choice.tokens[start:end], choice.logprobs[start:end], offsets)
        prompt = self._shared(choice.prompt, self._prompt_columns) if request.echo and start == 0 else _Columns()
        entry["logprobs"] = dict(zip(_Columns._fields, map(json_array, prompt, own), strict=True))

    def _columns(self, tokens: list[int], logprobs: Sequence[TokenLogprob | None], offsets: list[int]) -> _Columns:
        pairs = zip(tokens, logprobs, strict=True)
        return _Columns(
            json_items(map(self._label, tokens)),
            json_items(logprob and max(logprob.value, MIN_LOGPROB) for logprob in logprobs),
            json_items(logprob and self._top(token, logprob) for token, logprob in pairs),
            json_items(offsets),
        )

    def _prompt_columns(self, prompt: Prompt) -> _Columns:
        return self._columns(prompt.ids, [None, *(prompt.logprobs or [])], self._prompt_offsets(prompt))

    def _top(self, token: int, logprob: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for id, value, _ in ranked(token, logprob, self._alternatives or 0):
            top.setdefault(self._label(id), max(value, MIN_LOGPROB))  # of two with one text, the better stays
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
