"""Texts that are tokenized a window at a time, against the libraries tokenizing them whole."""

import json
import random
import re
from itertools import chain

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from frontend.scripted import scripted, translator
from mlaserve.server.text import tokenizer as tokenizer_module
from mlaserve.server.text import windows
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, Options, convert
from mlaserve.server.text.tokenizer import load_tokenizer
from support.tokenizers import write_tiktoken, write_tokenizer

PARTS = [
    "a",
    "ab",
    "The",
    " the",
    " ",
    "\n",
    "\r\n",
    "\t",
    " \n",
    "1",
    "120",
    "!",
    "'s",
    "你好",
    "🙂",
    "e\u0301",
    "<|x|>",
]
# The published split patterns.
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
GLM = [r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"]


def random_text(seed, runs=60, repeats=(1, 1, 1, 1, 2, 3, 7, 401, 1000)):
    chance = random.Random(seed)
    return "".join(chance.choice(PARTS) * chance.choice(repeats) for _ in range(runs))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 512)
    monkeypatch.setattr(windows, "OVERLAP", 128)
    monkeypatch.setattr(tokenizer_module, "WINDOW", 512)


@pytest.mark.parametrize(("patterns", "nfc"), [([], False), (DEEPSEEK, False), (GLM, False), (GLM, True)])
def test_windows_give_the_ids_of_the_whole_text(tmp_path, small_windows, patterns, nfc):
    whole = Tokenizer(models.BPE())
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    whole.pre_tokenizer = pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=not patterns)])
    whole.normalizer = normalizers.NFC() if nfc else None
    whole.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre.ByteLevel.alphabet(), max_token_length=12, show_progress=False
    )
    whole.train_from_iterator([random_text(0, 8000, (1, 1, 2, 3, 9))], trainer)
    whole.add_special_tokens(["<|x|>"])
    whole.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(tmp_path)
    far_reaching = [
        "!" + "a" * 900 + "e\u0301" * 9,
        "!" + "\n" * 900 + " \n" * 9,
        "\n" + " " * 2001 + "\n",
        "120" * 700 + "1",
    ]
    for seed, text in enumerate([*map(random_text, range(25)), *(text + " the" * 300 for text in far_reaching)]):
        parts = list(ours.windows(text))
        assert len(parts) > 1 and list(chain(*parts)) == whole.encode(text).ids, f"seed {seed}"


def test_kimis_windows_give_the_ids_of_the_whole_text(tmp_path, small_windows):
    write_tiktoken(tmp_path)
    ours = load_tokenizer(tmp_path)
    text = random_text(0, 30_000, (1, 1, 2, 3))
    parts = list(ours.windows(text))
    assert len(parts) > 100 and list(chain(*parts)) == ours._encoding.encode_ordinary(text)
    words = pytest.importorskip("regex").compile(tokenizer_module._KIMI_SPLIT, 256)  # 256: with set operations
    assert [word for part in parts for word in words.findall(ours.decode(part))] == words.findall(text)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return folder, write_tokenizer(folder)


@pytest.mark.parametrize("keep", [1, 50, 700, -1])
@pytest.mark.parametrize("text", [random_text(1), "0" * 5001, "on the <|end|>" * 500], ids=["mixed", "word", "markers"])
def test_truncation_keeps_the_end_of_the_whole_prompt(tiny, small_windows, text, keep):
    folder, whole = tiny
    ours = translator(folder, {"max_position_embeddings": 1024})
    options, count = Options(truncate_prompt_tokens=keep, max_tokens=4), 1020 if keep == -1 else keep
    assert ours.complete([text], options, logprobs=None)[0].prompt.ids == whole.encode(text).ids[-count:]
    conversation = convert({"messages": [{"role": "user", "content": text}]}, Conversation)
    expected = [*ours.tokenizer.encode_plain(text), *ours.tokenizer.encode("<|end|><|assistant|>")]
    assert ours.chat(conversation, options, logprobs=None)[0].prompt.ids == expected[-count:]


@pytest.mark.parametrize("keep", [None, 10**9])
def test_a_prompt_that_cannot_fit_is_read_only_as_far_as_the_context(tiny, small_windows, monkeypatch, keep):
    read, window = [], windows._Reader.window
    monkeypatch.setattr(windows._Reader, "window", lambda *given: read.append(given[2]) or window(*given))
    ours = translator(tiny[0], {"max_position_embeddings": 4096})
    text, options = "x y" * 15_000, Options(truncate_prompt_tokens=keep)
    conversation = convert({"messages": [{"role": "user", "content": text}]}, Conversation)
    for ask in (
        lambda: ours.complete([text], options, logprobs=None),
        lambda: ours.chat(conversation, options, logprobs=None),
    ):
        read.clear()
        with pytest.raises(RequestError, match="maximum context length is 4096 tokens, but the prompt has at least"):
            ask()
        assert max(read) == 512 and sum(read) < 2 * 4096


def test_the_tokenize_route_returns_all_windows(tiny, small_windows):
    text = random_text(2)
    with scripted(tiny[0]) as server:
        body = server.post("/tokenize", {"prompt": text, "return_token_strs": True}).json()
        assert body["tokens"] == tiny[1].encode(text).ids and body["count"] == len(body["tokens"])
        assert body["token_strs"] == list(map(server.tokenizer.label, body["tokens"]))
        assert server.post("/tokenize", {"prompt": "", "add_special_tokens": False}).json()["tokens"] == []
        data = json.dumps({"prompt": "é"}, ensure_ascii=False)
        assert server.post("/tokenize", content=data.encode("utf-8-sig")).json()["tokens"] == tiny[1].encode("é").ids
        for encoding in ("utf-16", "utf-16-le", "cp1252"):
            assert re.search("must be .* UTF-8", server.post("/tokenize", content=data.encode(encoding)).text)
