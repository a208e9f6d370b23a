"""The reply of /v1/responses."""

import itertools
import time

import msgspec

from mlaserve.server.api.encoding import Json, encode
from mlaserve.server.api.errors import responses_error
from mlaserve.server.api.responses.items import CustomCallSegment, FunctionCallSegment, MessageSegment, ReasoningSegment
from mlaserve.server.api.responses.protocol import ResponsesRequest
from mlaserve.server.api.responses.tools import ClientTool
from mlaserve.server.api.segments import Segment, SegmentedReply, SegmentKind
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.errors import RequestError

# The fields of a request that its response repeats, with their defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "prompt_cache_key": None,
    "reasoning": {"effort": None, "summary": None},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
# What holds whatever the request said.
_FIXED = {"background": False, "previous_response_id": None, "store": False, "truncation": "disabled"}


class ResponsesReply(SegmentedReply):
    def __init__(
        self, id: str, model: str, fields: Json, request: ResponsesRequest, choice: Choice, tools: dict[str, ClientTool]
    ) -> None:
        super().__init__(id, model, choice, bool(request.stream))
        self._tools = tools
        self._packs_reasoning = "reasoning.encrypted_content" in (request.include or ())
        self._sequence_numbers = itertools.count()
        self._head = _response_head(id, model, fields)
        self._head |= {"temperature": choice.sampling.temperature, "top_p": choice.sampling.top_p}

    def _new_segment(self, kind: SegmentKind, index: int, tool: str) -> Segment:
        if kind == "reasoning":
            return ReasoningSegment(index, self._packs_reasoning)
        if kind == "text":
            return MessageSegment(index)
        known = self._tools.get(tool, ClientTool(tool))  # the client tells the model if it has made one up
        return CustomCallSegment(index, known) if known.custom else FunctionCallSegment(index, known)

    def _opening_events(self) -> list[Json]:
        return [{"type": f"response.{name}", "response": self._head} for name in ("created", "in_progress")]

    def _closing_events(self) -> list[Json]:
        response = self._whole()
        if error := response["error"]:
            return _failure_events(response, error)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _error_events(self, error: RequestError) -> list[Json]:
        return _failure_events(self._so_far(), responses_error(error)["error"])

    def _whole(self) -> Json:
        choice = self._choice
        if choice.schema_error:
            return self._so_far() | {
                "status": "failed",
                "error": {"code": "server_error", "message": choice.schema_error},
            }
        if choice.finish == "length":
            return self._so_far() | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._so_far() | {"status": "completed", "completed_at": int(time.time())}

    def _encode(self, events: list[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._sequence_numbers)
        return super()._encode(events)

    def _so_far(self) -> Json:
        input_tokens = len(self._choice.prompt.ids)
        output_tokens = len(self._choice.tokens)
        usage = {
            "input_tokens": input_tokens,  # the cached ones included
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        }
        return self._head | {"output": [segment.whole() for segment in self._segments], "usage": usage}


def _response_head(id: str, model: str, fields: Json) -> Json:
    """A response that has just begun. What it repeats may be large, and is encoded once, away from the event loop."""
    head = {
        "id": f"resp_{id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    for name, default in _ECHOED.items():
        head[name] = default if fields.get(name) is None else msgspec.Raw(encode(fields[name]))
    return head | _FIXED


def _failure_events(response: Json, error: Json) -> list[Json]:
    """The SDKs raise on the first, if it has an `error`. Codex reads only the second."""
    summary = {"code": error["code"] or "invalid_prompt", "message": error["message"]}
    return [
        {"type": "error", **summary, "param": error.get("param"), "error": error},
        {"type": "response.failed", "response": response | {"status": "failed", "error": summary}},
    ]
