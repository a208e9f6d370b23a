"""Reading tool calls: a name as soon as it is whole, and then the arguments as they are written."""

import re
from functools import cache

import regex
from msgspec import Struct

from mlaserve.server.text.reading.json_text import read_nested, read_until
from mlaserve.server.text.reading.scanner import Reading, Scanner, Sink, discard, literal, pattern
from mlaserve.server.text.reading.tags import TagReader
from mlaserve.server.text.tools import GAP, NAME, ToolFormat, ToolUse, arguments_text, load_json, new_call_id

_PLAUSIBLE_NAME = re.compile(r"[\w.:/-]+")
_FIRST_CHARACTER = pattern(rf"{GAP}(?P<first>\S)")
_ARGUMENT_KEYS = ("arguments", "parameters")
_ITEM_HEAD = pattern(rf'\{{{GAP}"name"{GAP}:{GAP}"{NAME}"{GAP},{GAP}"{literal(*_ARGUMENT_KEYS)}"{GAP}:')
_NEXT_ITEM = pattern(rf"{GAP},{GAP}\{{")
_LIST_END = pattern(rf"{GAP}\]")
_STRAY_END = pattern(f"{GAP}</tool_call>")  # some models close the tag that stands before their list


class CallPieces(Struct):
    """What has been read of a call and not yet handed out."""

    index: int
    id: str | None
    name: str | None
    arguments: list[str]


@cache
def call_start(format: ToolFormat) -> str:
    """The source of a pattern for all that precedes a call's arguments, or its item in a list."""
    begin = literal(format.begin, *format.other_begins)
    if format.is_list:
        bracket = r"\[?" if format.begin else r"\["
        return rf"{GAP}{begin}{GAP}{bracket}{GAP}(?P<next>\{{)"
    outer = f"(?:{literal(format.open)}{GAP})?" if format.open else ""
    return f"{GAP}{outer}{begin}{GAP}(?:{format.head_pattern})"


class CallReader:
    def __init__(self, scanner: Scanner, tools: ToolUse) -> None:
        self._scanner = scanner
        self._tools = tools
        self._format = format = tools.format
        self._tag_reader = TagReader(scanner, format, format.tags) if format.tags else None
        self._ids: set[str] = set()
        self._pieces: list[CallPieces] = []
        self._is_wanted = False  # the current call
        self.count = 0  # of the calls that are passed on

    def take_pieces(self) -> list[CallPieces]:
        pieces = self._pieces
        self._pieces = []
        return pieces

    def is_call(self, start: regex.Match, in_reasoning: bool) -> bool:
        """Whether a match of `call_start` is one, and not prose about the markup."""
        if self._format.is_list or self._tool_name(start["name"]) in self._tools.schemas:
            return True
        # An answer may call a tool that does not exist, so that the client can tell the model so.
        is_in_a_sentence = f" {start['name']} " in start[0]
        return not in_reasoning and not is_in_a_sentence and bool(_PLAUSIBLE_NAME.fullmatch(start["name"]))

    def read(self, start: regex.Match, not_a_call: Sink) -> Reading[bool]:
        """From a match of `call_start` to the call's end, with any closing markup. False if it was no call."""
        scanner = self._scanner
        groups = start.groupdict()
        markup = scanner.take(len(start[0]) - len(groups.get("next") or ""))
        if self._format.is_list:
            return (yield from self._read_list(markup, not_a_call))
        name = self._open(start["name"], groups.get("id"))
        format = self._format
        first = yield from scanner.peek(_FIRST_CHARACTER)
        is_object = bool(first and first["first"] == "{")
        if format.object_open and (yield from scanner.accept(pattern(GAP + literal(format.object_open)))):
            yield from self._read_json(format.object_close)
        elif self._tag_reader and not is_object:
            yield from self._tag_reader.read(self._tools.schemas.get(name, {}), self._write)
        else:
            yield from self._read_json(format.tail)
        if format.close:
            yield from scanner.skip(pattern(GAP + literal(format.close)))
        return True

    def _read_json(self, after: str) -> Reading[None]:
        scanner = self._scanner
        format = self._format
        tail = f"(?:{literal(after)}{GAP})?" if after.strip() else ""
        end = GAP + tail + literal(format.end)
        # A model that forgets the end goes on with one of the other two.
        ending = GAP + tail + literal(*filter(None, (format.end, format.begin, format.close)))
        if (yield from self._next_character()) == "{":
            yield from read_until(scanner, ending, self._write)
        else:
            held: list[str] = []
            is_whole = yield from read_until(scanner, ending, held.append)
            self._write_whole("".join(held), is_cut_off=not is_whole)
        yield from scanner.skip(pattern(end))

    def _read_list(self, markup: str, not_a_call: Sink) -> Reading[bool]:
        scanner = self._scanner
        while True:
            if head := (yield from scanner.accept(_ITEM_HEAD)):
                self._open(head["name"], None)
                yield from self._read_item_arguments()
            else:  # its keys come in another order, if it is a call at all
                held: list[str] = []
                yield from read_nested(scanner, held.append)
                if not self._take_item("".join(held)):
                    not_a_call(markup + "".join(held))
                    return False
            if not (comma := (yield from scanner.skip(_NEXT_ITEM))):
                break
            scanner.at -= 1  # the brace is the item's
            markup = comma[0][:-1]
        yield from scanner.skip(_LIST_END)
        yield from scanner.skip(_STRAY_END)
        return True

    def _read_item_arguments(self) -> Reading[None]:
        scanner = self._scanner
        if (yield from self._next_character()) == "{":
            yield from read_nested(scanner, self._write)
            yield from read_nested(scanner, discard, depth=1)
        else:
            held: list[str] = []
            yield from read_nested(scanner, held.append, depth=1)
            text = "".join(held)
            self._write_whole(text.removesuffix("}").strip(), is_cut_off=not text.endswith("}"))

    def _take_item(self, text: str) -> bool:
        item = load_json(text)
        if not isinstance(item, dict) or not isinstance(item.get("name"), str) or not item["name"]:
            return False
        self._open(item["name"], None)
        self._write(arguments_text(next((item[key] for key in _ARGUMENT_KEYS if key in item), None)))
        return True

    def _next_character(self) -> Reading[str]:
        """Reads the blanks before it."""
        found = yield from self._scanner.until(pattern(r"\S"), discard)
        return found[0] if found else ""

    def _open(self, name: str, id: str | None) -> str:
        """Start a call, and return its name."""
        name = self._tool_name(name)
        self._is_wanted = bool(self._tools.schemas) and (self._tools.several or not self.count)
        if self._is_wanted:
            if not id or id in self._ids or id in self._tools.past_ids:
                id = new_call_id()
            self._ids.add(id)
            self._pieces.append(CallPieces(self.count, id, name, []))
            self.count += 1
        return name

    def _tool_name(self, written: str) -> str:
        """Models that have seen tools in a namespace put it before a name."""
        written = self._format.tags.unspell(written) if self._format.tags else written
        bare = written.removeprefix("functions.")
        return bare if written not in self._tools.schemas and bare in self._tools.schemas else written

    def _write(self, arguments: str) -> None:
        if self._is_wanted and arguments:
            if not self._pieces:
                self._pieces.append(CallPieces(self.count - 1, None, None, []))
            self._pieces[-1].arguments.append(arguments)

    def _write_whole(self, text: str, is_cut_off: bool) -> None:
        """Clients take no text for no arguments, so a call that is cut off before any gets an open brace."""
        self._write((text or "{") if is_cut_off else arguments_text(text))
