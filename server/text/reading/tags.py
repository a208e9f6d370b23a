"""From arguments written as tags to a JSON object.

Nothing in a value is escaped, so a value may hold the tags themselves: it is a source file, say. A closing tag ends it
only before another key or the call's end, and only if it closes no tag that the value itself has opened.
"""

from typing import Any

from mlaserve.server.text.params import Schema
from mlaserve.server.text.reading.scanner import Reading, Scanner, Sink, literal, pattern
from mlaserve.server.text.reading.value_types import allowed_values
from mlaserve.server.text.reading.values import ValueWriter
from mlaserve.server.text.tools import GAP, INVALID, NOT_STRINGS, ArgumentTags, ToolFormat, dump_json

_LONGEST_KEY = 1024
_MOST_EARLIER = 16  # arguments of a call that may choose the branch of a union for later ones
_MOST_DOUBTS = 64  # in a reply. Each costs a pass over the rest of it


class TagReader:
    def __init__(self, scanner: Scanner, format: ToolFormat, tags: ArgumentTags) -> None:
        self._scanner = scanner
        self._tags = tags
        self._doubts = 0
        key = rf"{literal(tags.key_open)}(?P<key>[^\n]{{0,{_LONGEST_KEY}}}?){literal(tags.key_close)}"
        typed_opens = tags.value_opens(["string", *NOT_STRINGS]) if tags.string_open else []
        value_close = literal(tags.value_close)
        end = literal(format.end)
        next_call = f"{literal(format.close)}?{GAP}{literal(format.open)}?{GAP}{literal(format.begin)}"
        if format.frame:
            next_call = f"(?:{next_call}|{literal(format.close)}{GAP}{literal(format.frame.end)})"
        self._says_string = {text.strip(): text == tags.string_open for text in typed_opens}
        self._key = pattern(GAP + key)
        self._value_open = pattern(f"{GAP}(?P<tag>{literal(tags.value_open, *typed_opens)})")
        self._call_end = pattern(GAP + end)
        # A frame's tags have no line breaks between them, so they look the same in a JSON string, but for their quotes.
        opens = [tags.key_open.rstrip('"')] if format.frame else typed_opens or [tags.value_open]
        self._value_tag = pattern(f"(?P<open>{literal(*opens)})|{value_close}")
        # A reply that ends on the way to a match of these two counts as one.
        self._possible_end = pattern(f"{value_close}{GAP}(?:{key}|{end})")
        self._usual_end = pattern(f"{value_close}{GAP}(?:{key}|{end}{GAP}{next_call})")

    def read(self, schema: Schema, sink: Sink) -> Reading[None]:
        """Up to and with the call's end. The object is closed only if that comes."""
        scanner = self._scanner
        earlier: dict[str, Any] = {}
        separator = ""
        sink("{")
        while found := (yield from scanner.skip(self._key)):
            key = self._tags.unspell(found["key"].strip())
            sink(f"{separator}{dump_json(key)}: ")
            separator = ", "
            opened = yield from scanner.skip(self._value_open)  # GLM sometimes leaves it out
            is_string = self._says_string.get(opened["tag"]) if opened else None
            writer = ValueWriter(allowed_values(schema, key, earlier), is_string, sink)
            if not (yield from self._read_value(writer.add)):
                return
            if (value := writer.close()) is not INVALID and len(earlier) < _MOST_EARLIER:
                earlier[key] = value
        if (yield from scanner.skip(self._call_end)):
            sink("}")

    def _read_value(self, sink: Sink) -> Reading[bool]:
        """Whether its end came."""
        scanner = self._scanner
        depth = 0  # of the tags that the value has opened
        while tag := (yield from scanner.until(self._value_tag, sink)):
            if not tag["open"] and (yield from scanner.peek(self._possible_end)):
                if depth or not (yield from scanner.peek(self._usual_end)):
                    yield from scanner.await_end()
                    sink(scanner.take(self._likeliest_end(depth) - scanner.at))
                scanner.take(len(tag[0]))
                return True
            depth = depth + 1 if tag["open"] else max(depth - 1, 0)
            sink(scanner.take(len(tag[0])))
        scanner.take_rest()
        return False

    def _likeliest_end(self, depth: int) -> int:
        """Of all closing tags from here on that could end the value, the first of those that leave the least open."""
        text = self._scanner.text
        self._doubts += 1
        if self._doubts > _MOST_DOUBTS:
            return self._scanner.at
        ends = []
        for tag in self._value_tag.finditer(text, self._scanner.at):
            if not tag["open"] and self._possible_end.match(text, tag.start(), partial=True):
                is_unusual = not self._usual_end.match(text, tag.start(), partial=True)
                if not depth and not is_unusual:
                    return tag.start()
                ends.append((depth, is_unusual, tag.start()))
            depth = depth + 1 if tag["open"] else max(depth - 1, 0)
        _, _, position = min(ends)
        return position
