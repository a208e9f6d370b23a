"""A reply as a row of segments: reasoning, text and calls, of which one at a time is open.

The Messages API calls them content blocks, and the Responses API output items. A stream's events and an unstreamed
body are made by the same steps, so the two cannot differ.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

from mlaserve.server.api.encoding import Json, encode, named_event
from mlaserve.server.api.replies import Reply
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.parser import CallDelta, Delta

SegmentKind = Literal["reasoning", "text", "call"]


class Segment(ABC):
    """`start`, `extend` and `stop` return the events that tell of them."""

    kind: SegmentKind

    def __init__(self, index: int) -> None:
        self.index = index  # in its reply
        self.pieces: list[str] = []  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def start(self) -> list[Json]: ...

    @abstractmethod
    def extend(self, piece: str) -> list[Json]:
        """Once the piece is among `pieces`."""

    @abstractmethod
    def stop(self, complete: bool) -> list[Json]:
        """It is not complete if a limit cut it off, or if the reply that it ends fails its schema."""

    @abstractmethod
    def whole(self) -> Json: ...


class SegmentedReply(Reply):
    def __init__(self, id: str, model: str, choice: Choice, streams: bool) -> None:
        super().__init__(id, model, [choice], n=1, streams=streams)
        self._choice = choice
        self._segments: list[Segment] = []

    def events(self, index: int, first: int) -> bytes:
        opening = [] if first else self._opening_events()
        return self._encode([*opening, *self._read(first)])

    def last_events(self, error: RequestError | None) -> bytes:
        return self._encode(self._error_events(error) if error else self._closing_events())

    def body(self) -> Iterator[bytes]:
        for _ in self._read(0):
            pass
        yield encode(self._whole() | self.more_fields)

    @abstractmethod
    def _new_segment(self, kind: SegmentKind, index: int, tool: str) -> Segment: ...

    @abstractmethod
    def _opening_events(self) -> list[Json]: ...

    @abstractmethod
    def _closing_events(self) -> list[Json]: ...

    @abstractmethod
    def _error_events(self, error: RequestError) -> list[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...

    @property
    def _cached_tokens(self) -> int:
        return self._choice.start.cached_tokens if self._choice.start else 0

    @property
    def _reasoning_tokens(self) -> int:
        return self._choice.parser.reasoning_tokens if self._choice.parser else 0

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def _read(self, first: int) -> Iterator[Json]:
        """Move the tokens from `first` on into segments."""
        choice = self._choice
        last = len(choice.tokens) - 1 if choice.finish else None
        for at in range(first, len(choice.tokens)):
            text = choice.texts[at]
            yield from self._place(choice.parser.feed(text, at == last) if choice.parser else Delta(content=text))
        if choice.finish and self._segments:
            yield from self._segments[-1].stop(complete=choice.finish == "stop" and not choice.schema_error)

    def _place(self, delta: Delta) -> Iterator[Json]:
        calls = delta.calls
        while calls and calls[0].name is None:  # the open call ends before anything else in this delta starts
            yield from self._place_call(calls[0])
            calls = calls[1:]
        if delta.reasoning:
            yield from self._place_text("reasoning", delta.reasoning)
        if delta.content:
            yield from self._place_text("text", delta.content)
        for piece in calls:
            yield from self._place_call(piece)

    def _place_text(self, kind: SegmentKind, text: str) -> Iterator[Json]:
        if not self._segments or self._segments[-1].kind != kind:
            yield from self._open(kind)
        yield from self._extend(text)

    def _place_call(self, piece: CallDelta) -> Iterator[Json]:
        if piece.name is not None:
            yield from self._open("call", piece.name)
        assert self._segments[-1].kind == "call"
        if piece.arguments:
            yield from self._extend(piece.arguments)

    def _open(self, kind: SegmentKind, tool: str = "") -> Iterator[Json]:
        if self._segments:
            yield from self._segments[-1].stop(complete=True)
        self._segments.append(self._new_segment(kind, len(self._segments), tool))
        yield from self._segments[-1].start()

    def _extend(self, piece: str) -> list[Json]:
        segment = self._segments[-1]
        segment.pieces.append(piece)
        return segment.extend(piece)
