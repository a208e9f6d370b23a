"""Splitting a chat reply into reasoning, content and tool calls. How the text is cut into pieces never matters."""

from collections.abc import Callable, Iterable
from itertools import groupby

from msgspec import Struct

from mlaserve.server.ipc.messages import Reasoning
from mlaserve.server.text.markers import Markers
from mlaserve.server.text.tools import Call, ToolUse


class CallDelta(Struct):
    """A piece of a call. One call's pieces are all given before the next call's first."""

    index: int  # of the call, in its reply
    id: str | None  # set in a call's first piece alone, as `name` is
    name: str | None
    arguments: str  # the next piece of their JSON text


class Delta(Struct):
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = []


def join_calls(pieces: Iterable[CallDelta]) -> list[Call]:
    """Whole calls, from all of their pieces."""
    calls = []
    for _, group in groupby(pieces, lambda piece: piece.index):
        first, *rest = group
        assert first.id is not None and first.name is not None
        calls.append(Call(first.name, "".join(piece.arguments for piece in (first, *rest)), first.id))
    return calls


class ReplyParser:
    """Each state moves what is certain from `_text` to the delta, and returns the next state or None to wait.

    A call is held back until its end, because only then is it known not to be malformed.
    """

    def __init__(self, reasoning: Reasoning | None, tools: ToolUse | None) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._format = format = tools.format if tools else None
        self._text = ""
        self._last = False
        self._searched = 0  # this much of a call is known not to hold its end
        self._openers = Markers(format.triggers if format else [])
        self._state: State = ReplyParser._content
        if reasoning:
            self._closers = Markers([reasoning.end, reasoning.interrupt])
            self._state = ReplyParser._thought if reasoning.open else ReplyParser._undecided
        self.call_count = 0
        self.reasoning_tokens = 0  # calls of `feed` that touched the reasoning, tags included

    def feed(self, text: str, last: bool = False) -> Delta:
        self._text += text
        self._last = last
        delta = Delta()
        state: State | None = self._state
        thinking = False
        while state:
            thinking = thinking or state == ReplyParser._thought
            self._state = state
            state = state(self, delta)
        self.reasoning_tokens += thinking
        return delta

    def read_whole(self, text: str) -> Delta:
        """A finished reply, read apart from whatever `feed` has been given."""
        return ReplyParser(self._reasoning, self._tools).feed(text, last=True)

    def _take(self, count: int, skip: int = 0) -> str:
        taken = self._text[:count]
        self._text = self._text[count + skip :]
        return taken

    def _undecided(self, delta: Delta) -> "State | None":
        assert self._reasoning
        text = self._text.lstrip()
        tag = self._reasoning.start
        if text.startswith(tag):
            self._text = text[len(tag) :]
            return ReplyParser._thought
        return None if tag.startswith(text) and not self._last else ReplyParser._content

    def _thought(self, delta: Delta) -> "State | None":
        assert self._reasoning
        at, marker = self._closers.find(self._text)
        if not marker:
            delta.reasoning += self._take(len(self._text) if self._last else at)
            return None
        delta.reasoning += self._take(at, len(marker) if marker == self._reasoning.end else 0)
        return ReplyParser._after_thought

    def _after_thought(self, delta: Delta) -> "State | None":
        self._text = self._text.lstrip("\n")
        return ReplyParser._content if self._text else None

    def _content(self, delta: Delta) -> "State | None":
        if self._format and not self._format.begin:
            return ReplyParser._call
        at, marker = self._openers.find(self._text)
        if self._last and not marker:
            at = len(self._text)
        elif self._format:  # blanks before a call belong to its markup
            at = len(self._text[:at].rstrip())
        delta.content += self._take(at)
        return ReplyParser._call if marker else None

    def _call(self, delta: Delta) -> "State | None":
        format = self._format
        assert format and self._tools
        at = self._text.find(format.end, self._searched) if format.end else len(self._text) if self._last else -1
        if at < 0:
            self._searched = max(len(self._text) - len(format.end), 0)
            delta.content += self._take(len(self._text) if self._last else 0)
            return None
        self._searched = 0
        markup = self._take(at + len(format.end))
        body = markup[:at].lstrip().removeprefix(format.open.strip()).lstrip()
        calls = format.parse(body[len(format.begin) :], self._tools.schemas) if body.startswith(format.begin) else []
        if not calls:
            delta.content += markup
        for call in calls:
            if self._tools.several or not self.call_count:
                delta.calls.append(CallDelta(self.call_count, call.id, call.name, call.arguments))
                self.call_count += 1
        return None if not format.end else ReplyParser._after_call if calls else ReplyParser._content

    def _after_call(self, delta: Delta) -> "State | None":
        assert self._format
        text = self._text.lstrip()
        close = self._format.close.strip()
        if close and text.startswith(close):
            self._text = text[len(close) :]
            return ReplyParser._after_call
        if not text or (close.startswith(text) and not self._last):
            return None
        return ReplyParser._content


# Unbound: a parser that held a method of its own would be a cycle, and keep its schemas until a full collection.
State = Callable[[ReplyParser, Delta], "State | None"]
