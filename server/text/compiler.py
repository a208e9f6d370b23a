"""Compiling grammars with llguidance: once each, in the background, and with errors in the caller's terms."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

# A compiled grammar takes about a hundred times the memory of its source.
CACHED_GRAMMARS = 128
CACHED_CHARACTERS = 4 * 2**20
_SMALL_CHARACTERS = 8192

_TOO_AMBIGUOUS = "it allows too many alternatives at one point; simplify it"
_TOO_COMPLEX = "its patterns are too complex; shorten or simplify them"
_TOO_LARGE = "it has too many parts, once its references and combinations are expanded"
_PLAIN_WORDS = {
    r"NoExtension": "no text can satisfy it",
    r"Current row has|Too many items|ParserTooComplex": _TOO_AMBIGUOUS,
    r"(?i)lexer error|lexer configuration|lexer_fuel|LexerTooComplex": _TOO_COMPLEX,
    r"grammar size|schema too large|symbols\.len": _TOO_LARGE,
    r"doesn't satisfy the grammar|parser stopped": "a token that it does not allow was sampled",  # it quotes the reply
    r"generate regex for \w+ range": "a minimum or maximum is too large",
    r"lookarounds not supported": "a regex may hold no look-around, word boundary or inner anchor",
    r"(?i)panic|^(parser|internal) ?error": "it is too complex; simplify it",
}
_REWORDED = {
    r"^at \d+\(\d+\): ": "",
    r"^(\d+)\((\d+)\): ": r"line \1, column \2: ",
    r"failed to compile JSON schema: ": "",
    r"( \(in regex\))?(: )?regex parse error:\n(?s:.*)\nerror: ": r"\2bad regex: ",
    r"; following special tokens.*": "",
}


class Compiler(Generic[T]):
    """Keeps the latest results. Small grammars have threads of their own, so that no large or slow one delays them."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(16, "grammar")
        self._large = ThreadPoolExecutor(4, "large-grammar")
        self._slow = ThreadPoolExecutor(2, "slow-grammar")
        self._cache: OrderedDict[Hashable, tuple[Future[T], int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def submit(
        self, key: Hashable, characters: int, build: Callable[[], T], after_timeout: Callable[[], T] | None = None
    ) -> Future[T]:
        """If `build` raises `TimeoutError`, `after_timeout` takes its place. The future is shared: never cancel it."""
        future: Future[T] = Future()

        def attempt(work: Callable[[], T]) -> None:
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in llguidance is no `Exception`
                if isinstance(error, TimeoutError) and after_timeout and work is build:
                    self._slow.submit(attempt, after_timeout)
                else:
                    self._forget(key)  # the cause may pass, as a lack of memory does
                    future.set_exception(error)

        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key][0]
            (self._small if characters <= _SMALL_CHARACTERS else self._large).submit(attempt, build)
            self._cache[key] = (future, characters)
            self._characters += characters
            while len(self._cache) > CACHED_GRAMMARS or (self._characters > CACHED_CHARACTERS and len(self._cache) > 1):
                _, (_, freed) = self._cache.popitem(last=False)
                self._characters -= freed
            return future

    def _forget(self, key: Hashable) -> None:
        with self._lock:
            _, characters = self._cache.pop(key, (None, 0))
            self._characters -= characters


def new_matcher(vocabulary: "LLTokenizer", grammar: str) -> "LLMatcher":
    """With its first mask, which is the dearest, computed. Releases the interpreter lock, and never raises."""
    from llguidance import LLMatcher, LLParserLimits

    # llguidance's own limits end at about a thousand tools. These also bound how long one mask can hold up a step.
    limits = LLParserLimits(
        max_items_in_row=2**14,
        step_max_items=2**18,
        initial_lexer_fuel=10**7,
        step_lexer_fuel=10**6,
        verbose_errors=False,
    )
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def explain(error: str) -> str:
    """One line, for a caller who has never heard of llguidance's parser and lexer."""
    error = re.split(r"\n +\d+ \| |\n<non-verbose/>", error, maxsplit=1)[0]  # the rest is a listing
    for pattern, words in _PLAIN_WORDS.items():
        if re.search(pattern, error):
            return words
    for pattern, replacement in _REWORDED.items():
        error = re.sub(pattern, replacement, error, count=1)
    return error.partition("\n")[0][:500]
