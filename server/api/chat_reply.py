"""The reply of /v1/chat/completions."""

from mlaserve.server.api.encoding import Json, json_array, json_items
from mlaserve.server.api.protocol import ChatRequest
from mlaserve.server.api.replies import MIN_LOGPROB, ChoicesReply
from mlaserve.server.ipc.messages import TokenLogprob
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.parser import CallDelta, join_calls
from mlaserve.server.text.tools import Call


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    body_object = "chat.completion"
    event_object = "chat.completion.chunk"
    repeats_prompt = False
    _request: ChatRequest

    def _fill(self, entry: Json, choice: Choice, start: int, end: int) -> None:
        message = self._parse(choice, start, end) if choice.parser else {"content": "".join(choice.texts[start:end])}
        if start == 0:  # an event of its own for the role would count as the first token in benchmarks
            message["role"] = "assistant"
        entry["delta" if self.streams else "message"] = message
        if self._shows_ids:
            entry["token_ids"] = choice.tokens[start:end]
        if choice.sampling.logprobs is not None:
            pairs = zip(choice.tokens[start:end], choice.logprobs[start:end], strict=True)
            content = json_array(json_items(self._with_alternatives(token, logprob) for token, logprob in pairs))
            entry["logprobs"] = {"content": content}

    def _parse(self, choice: Choice, start: int, end: int) -> Json:
        parser = choice.parser
        assert parser
        counted = parser.reasoning_tokens
        last = len(choice.tokens) - 1 if choice.finish else None
        deltas = [parser.feed(choice.texts[at], at == last) for at in range(start, end)]
        self._reasoning_tokens += parser.reasoning_tokens - counted

        reasoning = "".join(delta.reasoning for delta in deltas)
        content = "".join(delta.content for delta in deltas)
        calls = [call for delta in deltas for call in delta.calls]
        message: Json = {}
        if reasoning and self._request.include_reasoning is not False:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning  # its older name
        if calls:
            message["tool_calls"] = list(map(_call_piece, calls) if self.streams else map(_call, join_calls(calls)))
        if content:
            message["content"] = content
        elif not self.streams:
            message["content"] = None if calls else ""
        return message

    def _with_alternatives(self, token: int, logprob: TokenLogprob) -> Json:
        top = list(map(self._scored, logprob.top_ids[: self._alternatives], logprob.top_values))
        return self._scored(token, logprob.value) | {"top_logprobs": top}

    def _scored(self, id: int, value: float) -> Json:
        return {"token": self._label(id), "logprob": max(value, MIN_LOGPROB), "bytes": list(self._tokenizer.piece(id))}

    def _about_prompt(self) -> Json:
        return self._prompt_fields(self.choices[0].prompt)


def _call(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_piece(piece: CallDelta) -> Json:
    if piece.id is None or piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index} | _call(Call(piece.name, piece.arguments, piece.id))
