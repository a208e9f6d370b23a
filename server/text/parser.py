"""Splitting a chat reply into reasoning, content and tool calls. How the text is cut into pieces never matters."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import regex
from msgspec import Struct

from mlaserve.server.ipc.messages import Reasoning
from mlaserve.server.text.reading.calls import CallReader, call_start
from mlaserve.server.text.reading.scanner import Reading, Scanner, Sink, discard, literal, pattern
from mlaserve.server.text.tools import GAP, Call, Frame, ToolUse

_NOTHING = "(?!)"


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


class Stretch(NamedTuple):
    """Of a reply's text as the model wrote it."""

    text: str
    is_content: bool


def join_calls(pieces: Iterable[CallDelta]) -> list[Call]:
    """Whole calls, from all of their pieces."""
    calls = []
    for _, group in groupby(pieces, lambda piece: piece.index):
        first, *rest = group
        assert first.id is not None and first.name is not None
        calls.append(Call(first.name, "".join(piece.arguments for piece in (first, *rest)), first.id))
    return calls


class ReplyParser:
    """Markup is content until a call's name is whole. From then on it is a call, whatever becomes of it."""

    def __init__(self, reasoning: Reasoning | None, tools: ToolUse | None) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._scanner = Scanner()
        # Kept apart: a generator of this object's own would be a cycle, and keep the schemas until a full collection.
        self._reader = _ReplyReader(self._scanner, reasoning, tools)
        self._steps = self._reader.read()
        self.reasoning_tokens = 0  # calls of `feed` that touched the reasoning, tags included

    @property
    def call_count(self) -> int:
        return self._reader.calls.count if self._reader.calls else 0

    def restarted(self) -> "ReplyParser":
        """A parser for the same reply, which has been given nothing yet."""
        return ReplyParser(self._reasoning, self._tools)

    def feed(self, text: str, last: bool = False) -> Delta:
        self._scanner.add(text, last)
        return self._advance()

    def classify(self, text: str, last: bool) -> Iterator[Stretch]:
        """In place of `feed`: the text that has now become certain, unchanged and in order."""
        scanner = self._scanner
        scanner.add(text, last)
        at = scanner.at
        self._advance()
        for start, end in self._reader.content_spans:
            if start > at:
                yield Stretch(scanner.text[at:start], False)
            yield Stretch(scanner.text[start:end], True)
            at = end
        if scanner.at > at:
            yield Stretch(scanner.text[at : scanner.at], False)

    def _advance(self) -> Delta:
        reader = self._reader
        reader.clear()
        next(self._steps, None)
        self.reasoning_tokens += reader.has_reasoned
        pieces = reader.calls.take_pieces() if reader.calls else ()
        calls = [CallDelta(piece.index, piece.id, piece.name, "".join(piece.arguments)) for piece in pieces]
        return Delta("".join(reader.reasoning), "".join(reader.content), calls)


class _ReplyReader:
    def __init__(self, scanner: Scanner, reasoning: Reasoning | None, tools: ToolUse | None) -> None:
        self._scanner = scanner
        self._tags = reasoning
        self._call_start = call_start(tools.format) if tools else _NOTHING
        self._frame = tools.format.frame if tools else None
        self._is_reasoning = False
        self.calls = CallReader(scanner, tools) if tools else None
        self.clear()

    def clear(self) -> None:
        """These describe what has been read since."""
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.content_spans: list[tuple[int, int]] = []  # in the scanner's text
        self.has_reasoned = self._is_reasoning

    def read(self) -> Reading[None]:
        owed_tag = (yield from self._read_reasoning(self._tags)) if self._tags else None
        yield from self._read_answer(owed_tag)

    def _read_reasoning(self, tags: Reasoning) -> Reading[str | None]:
        """Returns the end tag if a call or the answer came in its place, since it may yet follow."""
        scanner = self._scanner
        if not tags.open and not (yield from scanner.accept(pattern(GAP + literal(tags.start)))):
            return None
        either_tag = f"(?P<tag>{literal(tags.start, tags.end)})"
        endings = [either_tag, self._call_start] if tags.interrupt else [either_tag]
        if self._frame:
            endings.append(f"(?P<frame>{literal(self._frame.answer_open)})")
        sought = pattern("|".join(endings))
        self._is_reasoning = self.has_reasoned = True
        while found := (yield from self._until(sought, self._think)):
            if not found["tag"]:
                self._is_reasoning = False
                return tags.end
            if scanner.take(len(found[0])) == tags.end and not (yield from self._reopens(tags, either_tag)):
                return None
        self._think(self._take_rest())
        return None

    def _reopens(self, tags: Reasoning, either_tag: str) -> Reading[bool]:
        """Reads the blank lines after the end tag, and any tags that the model repeats there."""
        self._is_reasoning = False
        while True:
            yield from self._scanner.until(pattern(r"[^\n]"), discard)
            repeated = yield from self._scanner.accept(pattern(either_tag))
            if not repeated:
                return False
            if repeated["tag"] == tags.start:
                self._is_reasoning = self.has_reasoned = True
                return True

    def _read_answer(self, owed_tag: str | None) -> Reading[None]:
        scanner = self._scanner
        frame = self._frame
        markup = self._call_start
        if frame:
            markup += f"|(?P<frame>{literal(frame.answer_close, frame.end)})"
            yield from self._skip_answer_open(frame)
        sought = pattern(f"{GAP}(?P<tag>{literal(owed_tag)})|{markup}" if owed_tag else markup)
        while found := (yield from self._until(sought, self._say)):
            if found.groupdict().get("tag"):
                scanner.take(len(found[0]))
                sought = pattern(markup)
                yield from scanner.until(pattern(r"[^\n]"), discard)
            elif frame and found["frame"]:
                yield from self._read_closing_tag(frame, found[0])
            else:
                assert self.calls
                if (yield from self.calls.read(found, self._say_late)):
                    yield from self._skip_final_blanks()
        self._say(self._take_rest())

    def _read_closing_tag(self, frame: Frame, tag: str) -> Reading[None]:
        """It is markup before another tag or the reply's end. Before more text, the answer is quoting it."""
        scanner = self._scanner
        is_markup = yield from scanner.peek(pattern(literal(tag) + GAP + literal(frame.opener, frame.closer)))
        scanner.take(len(tag))
        if not is_markup:
            self._say(tag)
            return
        yield from scanner.until(pattern(r"\S"), discard)
        yield from self._skip_answer_open(frame)

    def _skip_answer_open(self, frame: Frame) -> Reading[None]:
        """Also if the reply ends inside it, once its first token has come."""
        found = yield from self._scanner.peek(pattern(GAP + literal(frame.answer_open)))
        if found and frame.opener in found[0]:
            self._scanner.take(len(found[0]))

    def _take_rest(self) -> str:
        """What was on its way to being markup when the reply ended. A frame's tag that is cut off is no text."""
        rest = self._scanner.take_rest()
        frame = self._frame
        if frame and rest.startswith((frame.opener, frame.closer)):
            tags = (frame.think_close, frame.answer_open, frame.answer_close, frame.end)
            return "" if any(tag.startswith(rest) for tag in tags) else rest
        return rest

    def _skip_final_blanks(self) -> Reading[None]:
        following = yield from self._scanner.peek(pattern(rf"{GAP}\S"))
        if following and following.partial:
            self._scanner.take_rest()

    def _until(self, sought: regex.Pattern, sink: Sink) -> Reading[regex.Match | None]:
        """The next tag or start of a call."""
        while found := (yield from self._scanner.until(sought, sink)):
            groups = found.groupdict()
            if (
                groups.get("tag")
                or groups.get("frame")
                or (self.calls and self.calls.is_call(found, self._is_reasoning))
            ):
                break
            sink(self._scanner.take(found.end("name") - found.start()))
        return found

    def _think(self, text: str) -> None:
        self.reasoning.append(text)

    def _say(self, text: str) -> None:
        """Content that has just been read."""
        self.content.append(text)
        self.content_spans.append((self._scanner.at - len(text), self._scanner.at))

    def _say_late(self, text: str) -> None:
        """Content that was taken for a call at first."""
        self.content.append(text)
