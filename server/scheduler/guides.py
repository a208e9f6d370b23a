"""Turns a request's `Constraint` into a mask of allowed tokens for each step."""

import threading
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from mlaserve.server.ipc.messages import Reasoning, Sampling
from mlaserve.server.scheduler.numbers import NumberLimit, NumberTokens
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
        self.all_bits = (1 << size) - 1
        self.number_tokens = NumberTokens(self.tokens[:size])
        self.trie = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenizer.encode_plain(text.decode())


class Guide:
    """Follows one reply through its reasoning, if it has any, and then through its grammar, if it has one.

    Masks are Python integers here, whose bit i allows token i.
    """

    def __init__(
        self,
        vocabulary: GrammarTokenizer,
        matchers: "list[LLMatcher]",
        reasoning: Reasoning | None,
        stop_ids: tuple[int, ...],
        has_json: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._matchers = matchers  # a token must suit them all
        self._owns_matchers = False
        self._stop_ids = stop_ids
        self._stop_bits = sum(1 << id for id in set(stop_ids))
        self._numbers = NumberLimit(vocabulary.number_tokens) if has_json else None
        self._reasoning = reasoning  # None once it is over, or known not to come
        self._thinking = bool(reasoning and reasoning.open)
        self._spent = 0  # of the budget
        self._seen = b""  # the last bytes, in which a tag may have begun
        self._forced: list[int] = []  # the rest of a tag
        if reasoning:
            self._start_ids = vocabulary.tokenizer.encode(reasoning.start)
            self._end_ids = vocabulary.tokenizer.encode(reasoning.end)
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
        if self._thinking:
            owes_answer = not all(matcher.is_accepting() for matcher in self._own_matchers())
            return self._pack(self._vocabulary.all_bits & ~self._stop_bits) if owes_answer else None
        bits = self._grammar_bits()
        if self._reasoning:  # it may still begin
            bits |= 1 << self._start_ids[0]
        return self._pack(bits)

    def advance(self, token: int) -> None:
        if self._forced and self._forced.pop(0) != token:
            raise ValueError("a token other than the forced one was sampled")
        if self._reasoning is None:
            self._consume(token)
        elif self._thinking:
            self._think(self._reasoning, token)
        else:
            self._await_start(self._reasoning, token)
        self._check_budget()

    def _grammar_bits(self) -> int:
        bits = -1
        for matcher in self._own_matchers():
            bits &= int.from_bytes(matcher.compute_bitmask(), "little")
            _check(matcher)
        if not bits:
            raise ValueError(f"{GRAMMAR_FAILURE}: no token suits all of its parts")
        if bits >> self._vocabulary.eos_token_id:
            bits = bits & self._vocabulary.all_bits | self._stop_bits
        return self._numbers.narrow(bits) if self._numbers else bits

    def _consume(self, token: int) -> None:
        for matcher in self._own_matchers():
            if not (token in self._stop_ids and matcher.is_accepting()):
                matcher.consume_token(token)
                _check(matcher)
        if self._numbers:
            self._numbers.advance(self._vocabulary.tokens[token])

    def _own_matchers(self) -> "list[LLMatcher]":
        """The compiled ones are shared. A copy costs time and memory, so a request that only waits has none."""
        if not self._owns_matchers:
            self._matchers = [matcher.deep_copy() for matcher in self._matchers]
            self._owns_matchers = True
        return self._matchers

    def _await_start(self, reasoning: Reasoning, token: int) -> None:
        """Tags are found in bytes, as the reply's parser finds them. Blanks may come before the start tag."""
        is_first = not self._seen.strip()
        self._seen += self._vocabulary.tokens[token]
        seen = self._seen.lstrip()
        tag = reasoning.start.encode()
        if seen.startswith(tag):
            self._thinking = True
            self._seen = b""
        elif is_first and token == self._start_ids[0] and not self._suits_grammar(token):
            self._forced = self._start_ids[1:]
        elif not self._forced:
            self._consume(token)
            if not tag.startswith(seen):
                self._reasoning = None

    def _suits_grammar(self, token: int) -> bool:
        return all(matcher.validate_tokens([token]) for matcher in self._own_matchers())

    def _think(self, reasoning: Reasoning, token: int) -> None:
        self._spent += 1
        seen = self._seen + self._vocabulary.tokens[token]
        self._seen = seen[-len((reasoning.end + reasoning.interrupt).encode()) :]
        _, end, answer = seen.partition(reasoning.end.encode())
        if not end:
            at = seen.find(reasoning.interrupt.encode()) if reasoning.interrupt else -1
            if at < 0:
                return
            answer = seen[at:]  # this marker opens the calls, so the grammar has to read it
        self._thinking = False
        self._reasoning = None
        self._forced = []
        if self._matchers:  # a tag that is spelled in plain tokens may end inside one
            for id in self._vocabulary.tokenizer.encode(answer.lstrip().decode(errors="ignore")):
                self._consume(id)

    def _check_budget(self) -> None:
        if self._thinking and self._reasoning and self._spent == self._reasoning.budget:
            self._forced = self._rest_of_end_tag(self._reasoning.end.encode())

    def _rest_of_end_tag(self, tag: bytes) -> list[int]:
        """A tag of several tokens may have begun. Only a control token is a sure sign of that."""
        tokenizer = self._vocabulary.tokenizer
        if len(self._end_ids) > 1 and self._end_ids[0] in tokenizer.controls.values():
            for length in range(len(tag) - 1, len(tokenizer.piece(self._end_ids[0])) - 1, -1):
                if self._seen.endswith(tag[:length]):
                    return tokenizer.encode(tag[length:].decode())
        return self._end_ids.copy()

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
        grammars = (constraint.grammar, *constraint.more_grammars) if constraint.grammar else ()
        guide: Future[Guide] = Future()

        def finish(compiled: "Future[list[LLMatcher]]") -> None:
            try:
                if error := compiled.exception():  # several requests share it, and raising it adds to its traceback
                    raise ValueError(str(error))
                vocabulary = self._vocabularies[folder]
                has_json = any("%json" in grammar for grammar in grammars)
                stop_ids = sampling.stop_token_ids
                guide.set_result(Guide(vocabulary, compiled.result(), constraint.reasoning, stop_ids, has_json))
            except Exception as error:
                guide.set_exception(error)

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
