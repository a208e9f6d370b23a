"""The output items of /v1/responses, and the events of each."""

import secrets
from abc import abstractmethod

from mlaserve.server.api.encoding import Json
from mlaserve.server.api.history import pack_reasoning
from mlaserve.server.api.responses.tools import ClientTool, CustomInput
from mlaserve.server.api.segments import Segment


class _ItemSegment(Segment):
    """Its own events lie between `output_item.added` and `output_item.done`."""

    type: str
    id_prefix: str

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self._status = "in_progress"

    def start(self) -> list[Json]:
        return [self._item_event("added"), *self._first_events()]

    def stop(self, complete: bool) -> list[Json]:
        self._status = "completed" if complete else "incomplete"
        return [*self._last_events(), self._item_event("done")]

    def whole(self) -> Json:
        return {"id": self._id, "type": self.type, "status": self._status} | self._fields()

    @abstractmethod
    def _fields(self) -> Json: ...

    def _first_events(self) -> list[Json]:
        return []

    @abstractmethod
    def _last_events(self) -> list[Json]: ...

    def _item_event(self, edge: str) -> Json:
        return {"type": f"response.output_item.{edge}", "output_index": self.index, "item": self.whole()}

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self.index, **fields}


class _PartSegment(_ItemSegment):
    """An item with one content part, whose type also names its events."""

    part_type: str

    def extend(self, piece: str) -> list[Json]:
        return [self._event(f"{self.part_type}.delta", content_index=0, delta=piece, **self._event_extras())]

    def _first_events(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part())]

    def _last_events(self) -> list[Json]:
        return [
            self._event(f"{self.part_type}.done", content_index=0, text=self.text, **self._event_extras()),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]

    def _content(self) -> list[Json]:
        return [self._part()] if self.pieces else []

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _event_extras(self) -> Json:
        return {}


class MessageSegment(_PartSegment):
    kind = "text"
    type = "message"
    id_prefix = "msg"
    part_type = "output_text"

    def _fields(self) -> Json:
        return {"role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": []}

    def _event_extras(self) -> Json:
        return {"logprobs": []}


class ReasoningSegment(_PartSegment):
    kind = "reasoning"
    type = "reasoning"
    id_prefix = "rs"
    part_type = "reasoning_text"

    def __init__(self, index: int, packed: bool) -> None:
        super().__init__(index)
        self._packed = packed  # some clients send back nothing but `encrypted_content`

    def _fields(self) -> Json:
        fields: Json = {"summary": [], "content": self._content()}
        if self._packed and self.pieces:
            fields["encrypted_content"] = pack_reasoning(self.text)
        return fields


class _CallSegment(_ItemSegment):
    kind = "call"

    def __init__(self, index: int, tool: ClientTool) -> None:
        super().__init__(index)
        # A model's own ids may repeat from turn to turn.
        self._call = {"call_id": f"call_{secrets.token_hex(12)}", "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace


class FunctionCallSegment(_CallSegment):
    type = "function_call"
    id_prefix = "fc"

    def extend(self, piece: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=piece)]

    def _fields(self) -> Json:
        return self._call | {"arguments": self.text}

    def _last_events(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._call["name"], arguments=self.text)]


class CustomCallSegment(_CallSegment):
    type = "custom_tool_call"
    id_prefix = "ctc"

    def __init__(self, index: int, tool: ClientTool) -> None:
        super().__init__(index, tool)
        self._reader = CustomInput()
        self._input: list[str] = []

    def extend(self, piece: str) -> list[Json]:
        return self._add_input(self._reader.feed(piece))

    def _fields(self) -> Json:
        return self._call | {"input": "".join(self._input)}

    def _last_events(self) -> list[Json]:
        rest = self._add_input(self._reader.finish(self.text))
        return [*rest, self._event("custom_tool_call_input.done", input="".join(self._input))]

    def _add_input(self, text: str) -> list[Json]:
        self._input.append(text)
        return [self._event("custom_tool_call_input.delta", delta=text)] if text else []
