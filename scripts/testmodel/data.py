"""The test model's tokenizer and its endless training text."""

import functools
import random
import re
from collections.abc import Callable, Iterator

import numpy as np
import torch
from make_checkpoint import BOS, EOS
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from mlaserve.server.testmodel import problems

IGNORED = -100
NOUNS = (*problems.NAMES, *problems.TOWNS, *problems.GOODS, *problems.MONTHS)
_BYTES = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
_NOUN_IDS = range(len(_BYTES), len(_BYTES) + len(NOUNS))


def make_tokenizer() -> Tokenizer:
    """One token for each word of the problems, and bytes for any other text."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    (sample,) = problems.make_problems(1)
    text = "".join(f" {word}" for word in (*NOUNS, *problems.PRICES)) + "\n" + sample.prompt + sample.reply
    tokens = dict.fromkeys([*_BYTES, *(word for word, _ in splitter.pre_tokenize_str(text))])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = splitter
    tokenizer.add_special_tokens([BOS, EOS])
    return tokenizer


def last_nouns(tokens: Tensor) -> Tensor:
    """For each position of [batch, length], the nearest earlier noun, as an index into NOUNS."""
    is_noun = (tokens >= _NOUN_IDS.start) & (tokens < _NOUN_IDS.stop)
    latest = torch.where(is_noun, torch.arange(tokens.shape[1]), 0).cummax(1).values
    nouns = torch.where(is_noun, tokens - _NOUN_IDS.start, IGNORED).gather(1, latest)
    return torch.cat([torch.full_like(nouns[:, :1], IGNORED), nouns[:, :-1]], 1)


def _encode_sentences(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """One sentence at a time: there are few enough of them for `encode` to remember."""
    return [token for sentence in re.split(r"(?<=[.?])", text) for token in encode(sentence)]


class Batches(IterableDataset[Tensor]):
    """Yields [3, rows, length]: tokens, the same with IGNORED where they cannot be predicted, and `last_nouns`.

    A row is a story, then questions and drills. A drill restates one fact: a look-up in 6 tokens, where a question
    takes 32 for three. Short stories make short rows, of which a batch holds more.
    """

    def __init__(self, seed: str, people: range, batch_tokens: int) -> None:
        self.seed = seed
        self.people = people
        self.batch_tokens = batch_tokens

    def __iter__(self) -> Iterator[Tensor]:
        worker = get_worker_info()
        source = random.Random(f"training {self.seed} {worker.id if worker else 0}")
        tokenizer = make_tokenizer()
        encode = functools.cache(lambda sentence: tokenizer.encode(sentence).ids)
        while True:
            people = source.choice(self.people)
            length = 48 + 20 * people
            rows = [self._row(source, encode, people, length) for _ in range(max(1, self.batch_tokens // length))]
            tokens, labels = torch.from_numpy(np.array(rows)).unbind(1)
            yield torch.stack([tokens, labels, last_nouns(tokens)])

    @staticmethod
    def _row(
        source: random.Random, encode: Callable[[str], list[int]], people: int, length: int
    ) -> tuple[list[int], list[int]]:
        story, visits = problems.make_story(source, people)
        tokens = [*encode(BOS)] if source.random() < 0.75 else []  # not every client sends BOS
        tokens += _encode_sentences(encode, story)
        labels = [IGNORED] * len(tokens)
        asked = visits[:2]
        drills = [(v.place, 1) for v in visits] + [(v.cost, 2) for v in visits]
        drills += [(visit.trade, 3) for visit in visits]
        # (text, how many of its tokens are given). A question comes first, as it does in use.
        first, second = ((v.question + problems.CUE + v.reply + EOS, 8) for v in asked)
        rest = [second, *drills]
        source.shuffle(rest)
        for text, given in (first, *rest):
            ids = _encode_sentences(encode, text)
            tokens += ids
            labels += [IGNORED] * given + ids[given:]
            if len(tokens) >= length:
                break
        return tokens[:length], labels[:length]
