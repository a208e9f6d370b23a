"""Text to ids and back, from `tokenizer.json` exactly as written or from Kimi's `tiktoken.model`."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise, takewhile
from pathlib import Path
from typing import Any

import msgspec

from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json, refuse_lfs_pointer
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.windows import WINDOW, encode_windows

# Byte-level vocabularies spell the 68 unprintable bytes with the characters from U+0100 on.
_UNPRINTABLE = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
_MARKUP = re.compile(r"<.+>|\[.+\]|｜.+｜", re.DOTALL)
_NO_NORMALIZER = {"type": "Sequence", "normalizers": []}  # as DeepSeek writes it

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_SPLIT = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_LONGEST_RUN = 25_000  # of blanks, or of anything else: tiktoken's regex engine overflows on far longer ones
_KIMI_BREAK = re.compile(r"(?<=\S)[ \t]|(?<=[\r\n])\S")  # `_KIMI_SPLIT` starts a word here, whatever lies around it


class Tokenizer:
    """What both file formats share. This class by itself stands for `--skip-tokenizer-init`: it knows no text."""

    def __init__(
        self,
        config: dict[str, Any] | None = None,
        pieces: list[bytes] | None = None,
        added: dict[str, int] | None = None,
        special: frozenset[int] = frozenset(),
    ) -> None:
        self.config = config or {}
        self.pieces = pieces or []  # each id's bytes; the model's vocabulary may be longer
        self.added = added or {}
        self.special = special  # left out of replies
        # Role and tool markers steer the model, but publishers do not always flag them as special.
        self.controls = {text: id for text, id in self.added.items() if id in special or _MARKUP.fullmatch(text)}
        self.named = {key: text for key, value in self.config.items() if (text := _named_token(key, value))}
        self.bos_id = self.added.get(self.named.get("bos_token", ""))
        self.end_ids = {self.added[text] for text in [self.named.get("eos_token")] if text in self.added}
        self.prefix: list[int] = []  # what `add_special_tokens` puts before and after a text
        self.suffix: list[int] = []
        self._passes = [any_of(self.added)]  # each finds added tokens in what those before it have left
        self.splits_exactly = True  # whether `split_windows` gives the ids of `windows` for every text

    def encode_plain(self, text: str) -> list[int]:
        """With no added token recognised. Releases the interpreter lock, as `encode` does."""
        raise RequestError("this server runs without a tokenizer (--skip-tokenizer-init): send token ids")

    def encode_plain_batch(self, texts: list[str]) -> list[list[int]]:
        return [self.encode_plain(text) for text in texts]

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(self.split_windows(text)))

    def windows(self, text: str) -> Iterator[list[int]]:
        """The ids of `encode`, a bounded number at a time."""
        return self.split_windows(text)

    def plain_windows(self, text: str) -> Iterator[list[int]]:
        """The same for `encode_plain`."""
        yield self.encode_plain(text)

    def split_windows(self, text: str, escape: str = "") -> Iterator[list[int]]:
        for part in self.split(text, escape):
            yield from self.plain_windows(part) if isinstance(part, str) else [[part]]

    def split(self, text: str, escape: str = "") -> Iterator[str | int]:
        """The added tokens' ids, and the text between them without `escape`: a marker that it broke up stays text.

        Where `escape` stands twice in a row, the text is cut.
        """
        parts: Iterator[str | int] = iter([text])
        for markers in self._passes:
            parts = self._split_at(markers, parts)
        for part in parts:
            if isinstance(part, str) and escape:
                yield from (piece.replace(escape, "") for piece in part.split(2 * escape) if piece)
            else:
                yield part

    def _split_at(self, markers: re.Pattern[str], parts: Iterator[str | int]) -> Iterator[str | int]:
        for part in parts:
            if isinstance(part, int):
                yield part
                continue
            start = 0
            for marker in markers.finditer(part):
                if marker.start() > start:
                    yield part[start : marker.start()]
                yield self.added[marker[0]]
                start = marker.end()
            if start < len(part):
                yield part[start:]

    def wrap(self, windows: Iterator[list[int]]) -> tuple[Iterator[list[int]], int]:
        """Add the tokenizer's own special tokens, but never a second BOS. Also returns how many went in front."""
        head: list[int] = []
        while len(head) < len(self.prefix) and (window := next(windows, None)) is not None:
            head += window
        prefix = [] if head[: len(self.prefix)] == self.prefix else self.prefix
        return chain([prefix + head], windows, [self.suffix] if self.suffix else []), len(prefix)

    def piece(self, id: int) -> bytes:
        return self.pieces[id] if id < len(self.pieces) else b""

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    def label(self, id: int) -> str:
        """A token's name in logprobs. Parts of a character stay distinct, as escapes."""
        return self.piece(id).decode(errors="backslashreplace") or f"token_id:{id}"


class JsonTokenizer(Tokenizer):
    """The class named in `tokenizer_config.json` plays no part: it is wrong for DeepSeek."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        import tokenizers

        text = read_text(path)
        try:
            backend = self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise ConfigError(f"{path} is not a tokenizer: {error}") from error
        if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            raise ConfigError(f"{path}: only byte-level tokenizers are supported, not {backend.decoder}")
        backend.no_padding()
        backend.no_truncation()
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        for id, token in sorted(_listed_tokens(path, config).items()):  # older exports list some only there
            if backend.token_to_id(token.content) is None:
                backend.add_tokens([tokenizers.AddedToken(token.content, special=token.special, normalized=False)])
                if backend.token_to_id(token.content) != id:
                    raise ConfigError(f"{path} and tokenizer_config.json disagree about id {id}, {token.content!r}")

        vocabulary = backend.get_vocab(with_added_tokens=True)
        added = backend.get_added_tokens_decoder()
        pieces = [b""] * (max(vocabulary.values()) + 1)
        for spelled, id in vocabulary.items():
            try:
                pieces[id] = spelled.translate(_UNPRINTABLE).encode("latin-1")
            except UnicodeEncodeError:
                pieces[id] = spelled.encode()
        special = frozenset(id for id, token in added.items() if token.special)
        super().__init__(config, pieces, {token.content: id for id, token in added.items()}, special)
        for marker, id in self.controls.items():
            pieces[id] = marker.encode()

        # The library finds the tokens that are matched as written, then those that are matched in normalized text.
        literal = [token.content for token in added.values() if not token.normalized]
        normalized = [token.content for token in added.values() if token.normalized]
        self._passes = [any_of(texts) for texts in (literal, normalized) if texts]
        normalizes = backend.normalizer is not None and json.loads(backend.normalizer.__getstate__()) != _NO_NORMALIZER
        reads_context = any(token.lstrip or token.rstrip or token.single_word for token in added.values())
        self.splits_exactly = not (reads_context or (normalized and normalizes))

        probe = backend.encode("a")
        body = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.prefix = probe.ids[: body[0]]
        self.suffix = probe.ids[body[-1] + 1 :]
        if config.get("add_bos_token") and self.bos_id is not None:  # DeepSeek asks for its BOS only here
            self.prefix = self.prefix or [self.bos_id]

    def encode_plain(self, text: str) -> list[int]:
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_plain_batch(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._plain.encode_batch_fast(texts, add_special_tokens=False)] if texts else []

    def encode(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def windows(self, text: str) -> Iterator[list[int]]:
        return iter([self.encode(text)]) if len(text) <= WINDOW else _long_windows(self._backend, text)

    def plain_windows(self, text: str) -> Iterator[list[int]]:
        return iter([self.encode_plain(text)]) if len(text) <= WINDOW else _long_windows(self._plain, text)


def _long_windows(backend: Any, text: str) -> Iterator[list[int]]:
    return encode_windows(text, lambda part: backend.encode_batch([part], add_special_tokens=False)[0])


class KimiTokenizer(Tokenizer):
    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        import tiktoken

        lines = [line.split() for line in read_text(path).splitlines() if line.strip()]
        try:
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError as error:
            raise ConfigError(f"{path} is not a list of base64 tokens and ranks: {error}") from error
        listed = _listed_tokens(path, config)
        if sorted(ranks.values()) != list(range(len(ranks))) or min(listed, default=-1) != len(ranks):
            raise ConfigError(f"{path} has {len(ranks)} tokens; tokenizer_config.json must name the ids that follow")
        self._encoding = tiktoken.Encoding("kimi", pat_str=_KIMI_SPLIT, mergeable_ranks=ranks, special_tokens={})
        names = [listed[id].content if id in listed else "" for id in range(len(ranks), max(listed) + 1)]
        super().__init__(
            config,
            sorted(ranks, key=ranks.__getitem__) + [name.encode() for name in names],
            {token.content: id for id, token in listed.items()},
            frozenset(id for id, token in listed.items() if token.special),
        )
        # Kimi's configurations name only one of these.
        self.end_ids |= {self.added[text] for text in ("<|im_end|>", "<|end_of_msg|>", "[EOS]") if text in self.added}

    def encode_plain(self, text: str) -> list[int]:
        return list(chain.from_iterable(self.plain_windows(text)))

    def plain_windows(self, text: str) -> Iterator[list[int]]:
        for start, end in pairwise(chain([0], _kimi_cuts(text), [len(text)])):
            yield self._encoding.encode_ordinary(text[start:end])


def _kimi_cuts(text: str) -> Iterator[int]:
    """Inside overlong runs, as the publisher cuts them, and once a window at a place that changes no token."""
    if len(text) <= _KIMI_LONGEST_RUN:
        return
    latest = 0
    for run in re.finditer(r"\s+|\S+", text):
        start, end = run.span()
        if start - latest >= WINDOW and _KIMI_BREAK.match(text, start):
            latest = start
            yield start
        if end - start > _KIMI_LONGEST_RUN:
            yield from range(start + _KIMI_LONGEST_RUN, end, _KIMI_LONGEST_RUN)


_FILES = {"tokenizer.json": JsonTokenizer, "tiktoken.model": KimiTokenizer}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def load_tokenizer(folder: Path) -> Tokenizer:
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists():
            config |= read_json(folder / name)
    for name, kind in _FILES.items():
        if (folder / name).exists():
            return kind(folder / name, config)
    raise ConfigError(
        f"{folder} has neither {' nor '.join(_FILES)}. Name another folder with --tokenizer, "
        "or pass --skip-tokenizer-init to serve prompts of token ids"
    )


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    if "\0" in text:  # Jinja would take such a template for literal text
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8 (it holds NUL bytes)")
    return text


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts` that starts at a position, as group 1."""
    distinct = sorted(set(texts))
    return re.compile(f"({_trie_pattern(distinct) if distinct else '(?!)'})")


def _trie_pattern(texts: list[str]) -> str:
    """For sorted texts. As a flat list, DeepSeek's 800 markers would each be tried at every "<" of a prompt."""
    first_and_last = zip(texts[0], texts[-1], strict=False)  # what these two share, all share
    shared = "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], first_and_last))
    tails = [text[len(shared) :] for text in texts if text != shared]
    branches = [_trie_pattern(list(group)) for _, group in groupby(tails, lambda tail: tail[0])]
    if not branches:
        return re.escape(shared)
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){'?' if texts[0] == shared else ''}"


class _Listed(msgspec.Struct):
    content: str
    special: bool = False


def _listed_tokens(path: Path, config: dict[str, Any]) -> dict[int, _Listed]:
    try:
        return msgspec.convert(config.get("added_tokens_decoder") or {}, dict[int, _Listed], str_keys=True)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path.with_name('tokenizer_config.json')}: added_tokens_decoder: {error}") from error


def _named_token(key: str, value: Any) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if key.endswith("_token") and isinstance(text, str) else None
