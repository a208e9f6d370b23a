"""The reply of /v1/messages."""

import secrets

import msgspec

from mlaserve.server.api.encoding import Json, named_event
from mlaserve.server.api.errors import messages_error
from mlaserve.server.api.history import pack_reasoning
from mlaserve.server.api.messages.protocol import INVALID_JSON, MessagesRequest
from mlaserve.server.api.segments import Segment, SegmentedReply, SegmentKind
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.errors import RequestError

_PING = {"type": "ping"}


class _BlockSegment(Segment):
    def start(self) -> list[Json]:
        return [{"type": "content_block_start", "index": self.index, "content_block": self.whole()}]

    def stop(self, complete: bool) -> list[Json]:
        return [{"type": "content_block_stop", "index": self.index}]

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self.index, "delta": delta}


class _TextSegment(_BlockSegment):
    kind = "text"

    def extend(self, piece: str) -> list[Json]:
        return [self._delta(type="text_delta", text=piece)]

    def whole(self) -> Json:
        return {"type": "text", "text": self.text}


class _ThinkingSegment(_BlockSegment):
    """Hidden reasoning travels in the signature, so that the model still finds it in the next turn."""

    kind = "reasoning"

    def __init__(self, index: int, hidden: bool) -> None:
        super().__init__(index)
        self._hidden = hidden
        self._signature = ""

    def extend(self, piece: str) -> list[Json]:
        return [] if self._hidden else [self._delta(type="thinking_delta", thinking=piece)]

    def stop(self, complete: bool) -> list[Json]:
        self._signature = pack_reasoning(self.text if self._hidden else "")  # clients drop a block that has none
        return [self._delta(type="signature_delta", signature=self._signature), *super().stop(complete)]

    def whole(self) -> Json:
        return {"type": "thinking", "thinking": "" if self._hidden else self.text, "signature": self._signature}


class _ToolUseSegment(_BlockSegment):
    kind = "call"

    def __init__(self, index: int, name: str) -> None:
        super().__init__(index)
        self._id = f"toolu_{secrets.token_hex(12)}"  # a model's own ids may repeat from turn to turn
        self._name = name

    def extend(self, piece: str) -> list[Json]:
        return [self._delta(type="input_json_delta", partial_json=piece)]

    def whole(self) -> Json:
        return {"type": "tool_use", "id": self._id, "name": self._name, "input": self._input()}

    def _input(self) -> msgspec.Raw | Json:
        """Always an object. Raw, so that numbers keep every digit."""
        arguments = self.text or "{}"
        try:
            msgspec.json.decode(arguments, type=dict)
        except (msgspec.DecodeError, RecursionError):
            return {INVALID_JSON: arguments}
        return msgspec.Raw(arguments)


class MessagesReply(SegmentedReply):
    ping = named_event(_PING)

    def __init__(self, id: str, model: str, request: MessagesRequest, choice: Choice, max_model_len: int) -> None:
        super().__init__(id, model, choice, bool(request.stream))
        self._hides_thinking = bool(request.thinking and request.thinking.display == "omitted")
        room = max_model_len - len(choice.prompt.ids)
        self._limited_by_context = choice.sampling.max_tokens == room != request.max_tokens

    def _new_segment(self, kind: SegmentKind, index: int, tool: str) -> Segment:
        if kind == "reasoning":
            return _ThinkingSegment(index, self._hides_thinking)
        return _TextSegment(index) if kind == "text" else _ToolUseSegment(index, tool)

    def _opening_events(self) -> list[Json]:
        unfinished: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output_tokens=0),
        }
        return [{"type": "message_start", "message": self._head() | unfinished}, _PING]

    def _closing_events(self) -> list[Json]:
        usage = self._usage(len(self._choice.tokens))
        return [{"type": "message_delta", "delta": self._ending(), "usage": usage}, {"type": "message_stop"}]

    def _error_events(self, error: RequestError) -> list[Json]:
        return [messages_error(error)]

    def _whole(self) -> Json:
        content = [segment.whole() for segment in self._segments]
        return self._head() | {"content": content, **self._ending(), "usage": self._usage(len(self._choice.tokens))}

    def _head(self) -> Json:
        return {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}

    def _ending(self) -> Json:
        choice = self._choice
        if choice.schema_error:
            reason = "schema_enforcement_failed"
            return {"stop_reason": reason, "stop_sequence": None, "schema_error": choice.schema_error}
        if isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        if choice.finish == "length":
            reason = "model_context_window_exceeded" if self._limited_by_context else "max_tokens"
        else:
            reason = "tool_use" if self.finish_reason(choice) == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, output_tokens: int) -> Json:
        """The three counts of input add up to the prompt."""
        return {
            "input_tokens": len(self._choice.prompt.ids) - self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self._cached_tokens,
            "output_tokens": output_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }
