"""Passing JSON on as it is written. Only its strings and brackets are followed, to find where it ends."""

import json

from mlaserve.server.text.reading.scanner import Reading, Scanner, Sink, pattern

_IN_STRING = pattern(r'\\.|["\x00-\x1f]')
_STRUCTURE = pattern(r'["\[\]{}]')


def read_until(scanner: Scanner, ending: str, sink: Sink) -> Reading[bool]:
    """Up to a match of the pattern `ending` outside any string. Returns whether one came; if not, all is read."""
    sought = pattern(f'{ending}|"')
    while (mark := (yield from scanner.until(sought, sink))) and mark[0] == '"':
        yield from _read_string(scanner, sink)
    if not mark:
        scanner.take_rest()
    return bool(mark)


def read_nested(scanner: Scanner, sink: Sink, depth: int = 0) -> Reading[None]:
    """One object, array or string; or the rest of `depth` of them that are open."""
    while mark := (yield from scanner.until(_STRUCTURE, sink)):
        if mark[0] == '"':
            yield from _read_string(scanner, sink)
        else:
            depth += 1 if mark[0] in "[{" else -1
            sink(scanner.take(1))
        if depth <= 0:
            return


def _read_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    sink(scanner.take(1))
    while mark := (yield from scanner.until(_IN_STRING, sink)):
        text = scanner.take(len(mark[0]))
        sink(json.dumps(text)[1:-1] if text < " " else text)  # models forget to escape a newline or a tab
        if text == '"':
            return
    sink(scanner.take_rest())
