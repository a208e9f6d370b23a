"""Turns a request's `Constraint` into a mask of allowed tokens for each step."""

import threading
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from mlaserve.server.ipc.messages import Reasoning, Sampling
from mlaserve.server.text.compiler import Compiler, explain, new_matcher
from mlaserve.server.text.errors import GRAMMAR_FAILURE
from mlaserve.server.text.tokenizer import has_tokenizer, load_tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarTokenizer:
    """A tokenizer as llguidance wants it. Grammars match a control token only where they name its id."""

    bos_token_id = None

    def __init__(self, folder: Path, size: int) -> None:
        import llguidance

        self.tokenizer = load_tokenizer(folder)
        self.size = size
        self.mask_bytes = 4 * -(-size // 32)
        # One more id stands for "may end here", whichever ids end a given request.
        self.tokens = [*(self.tokenizer.pieces + [b""] * size)[:size], b"<end>"]
        self.eos_token_id = size
        self.special_token_ids = [size, *(id for id in self.tokenizer.controls.values() if id < size)]
        self.trie = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenizer.encode_plain(text.decode())


class Guide:
    """Follows one reply through its reasoning, if it has any, and then through its grammar, if it has one."""

    def __init__(
        self,
        vocabulary: GrammarTokenizer,
        matchers: "list[LLMatcher]",
        reasoning: Reasoning | None,
        stop_ids: tuple[int, ...],
    ) -> None:
        self._vocabulary = vocabulary
        self._matchers = matchers  # a token must suit them all
        self._reasoning = reasoning
        self._owns_matchers = False
        self._stop_ids = stop_ids
        self._thinking = bool(reasoning and reasoning.open)  # with a `_reasoning` but not thinking: undecided
        self._spent = 0
        self._seen = b""  # the last bytes, in which a tag may have begun
        self._forced: list[int] = []  # the rest of a tag
        if reasoning:
            encode = vocabulary.tokenizer.encode
            self._start = encode(reasoning.start)
            self._end = encode(reasoning.end)
            interrupt = encode(reasoning.interrupt)
            barred = {*stop_ids, *interrupt} if len(interrupt) == 1 else set(stop_ids)
            self._unfinished = self._pack((1 << vocabulary.size) - 1 - sum(1 << id for id in barred))
            self._check_budget()

    @property
    def active(self) -> bool:
        return bool(self._matchers or self._reasoning)

    def mask(self) -> bytes | None:
        """Bit i, counted from the lowest bit of the first byte, allows token i. None allows all.

        Like `advance`, it raises `ValueError` where the grammar fails.
        """
        if self._forced:
            return self._pack(1 << self._forced[0])
        if not self._matchers:
            return None
        if self._thinking:  # the answer is still owed
            return self._unfinished
        size = self._vocabulary.size
        bits = -1
        for matcher in self._own_matchers():
            bits &= int.from_bytes(matcher.compute_bitmask(), "little")
            _check(matcher)
        if not bits:
            raise ValueError(f"{GRAMMAR_FAILURE}: no token suits all of its parts")
        if bits >> size:
            bits &= (1 << size) - 1
            for id in self._stop_ids:
                bits |= 1 << id
        return self._pack(bits | 1 << self._start[0] if self._reasoning else bits)

    def advance(self, token: int) -> None:
        if self._forced and self._forced.pop(0) != token:
            raise ValueError("a token other than the forced one was sampled")
        if self._reasoning and self._follow_reasoning(self._reasoning, token):
            return
        for matcher in self._own_matchers():
            if not (token in self._stop_ids and matcher.is_accepting()):
                matcher.consume_token(token)
                _check(matcher)

    def _own_matchers(self) -> "list[LLMatcher]":
        """The compiled ones are shared. A copy costs time and memory, so a request that only waits has none."""
        if not self._owns_matchers:
            self._matchers = [matcher.deep_copy() for matcher in self._matchers]
            self._owns_matchers = True
        return self._matchers

    def _follow_reasoning(self, reasoning: Reasoning, token: int) -> bool:
        """Whether the token belongs to the reasoning. Tags are found in bytes, as the reply's parser finds them."""
        seen = self._seen = self._seen + self._vocabulary.tokens[token]
        if self._thinking:
            self._spent += 1
            self._seen = seen[-len(reasoning.end + reasoning.interrupt) * 4 :]
            if reasoning.end.encode() in seen or (reasoning.interrupt and reasoning.interrupt.encode() in seen):
                self._thinking = False
                self._reasoning = None
                self._forced = []
        elif seen.lstrip().startswith(reasoning.start.encode()):
            self._thinking = True
            self._seen = b""
        elif self._matchers and len(seen) == len(self._vocabulary.tokens[token]) and token == self._start[0]:
            self._forced = self._start[1:]
        elif not self._forced and (self._matchers or not reasoning.start.encode().startswith(seen.lstrip())):
            self._reasoning = None
            return False
        self._check_budget()
        return True

    def _check_budget(self) -> None:
        if self._thinking and self._reasoning and self._spent == self._reasoning.budget:
            self._forced = self._end.copy()

    def _pack(self, bits: int) -> bytes:
        return bits.to_bytes(self._vocabulary.mask_bytes, "little")


class Guides:
    def __init__(self, model_folder: Path, vocab_size: int) -> None:
        self._model_folder = model_folder
        self._vocab_size = vocab_size
        self._vocabularies: dict[Path, GrammarTokenizer] = {}
        self._loading = threading.Lock()
        self._compiler: Compiler[list[LLMatcher]] = Compiler()
        if has_tokenizer(model_folder):
            self.load(model_folder)

    def load(self, folder: Path) -> "Future[list[LLMatcher]]":
        """Loading holds the interpreter lock, which is harmless only while the workers are still loading too."""
        return self._compile(folder, ())

    def start(self, sampling: Sampling) -> "Future[Guide]":
        constraint = sampling.constraint
        assert constraint
        folder = Path(constraint.tokenizer or self._model_folder)
        guide: Future[Guide] = Future()

        def finish(compiled: "Future[list[LLMatcher]]") -> None:
            try:
                if error := compiled.exception():  # raising the cached one would add to its traceback each time
                    raise ValueError(str(error))
                vocabulary = self._vocabularies[folder]
                guide.set_result(Guide(vocabulary, compiled.result(), constraint.reasoning, sampling.stop_token_ids))
            except Exception as error:
                guide.set_exception(error)

        grammars = (constraint.grammar, *constraint.more_grammars) if constraint.grammar else ()
        self._compile(folder, grammars).add_done_callback(finish)
        return guide

    def _compile(self, folder: Path, grammars: tuple[str, ...]) -> "Future[list[LLMatcher]]":
        def build() -> "list[LLMatcher]":
            with self._loading:
                if folder not in self._vocabularies:
                    self._vocabularies[folder] = GrammarTokenizer(folder, self._vocab_size)
            matchers = [new_matcher(self._vocabularies[folder].trie, grammar) for grammar in grammars]
            for matcher in matchers:
                _check(matcher)
            return matchers

        return self._compiler.submit((folder, grammars), sum(map(len, grammars)), build)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise ValueError(f"{GRAMMAR_FAILURE}: {explain(matcher.get_error())}")
