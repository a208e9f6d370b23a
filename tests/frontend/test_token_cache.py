"""Turns whose earlier text comes from the cache, against the libraries tokenizing each prompt whole."""

import random
import re
from itertools import chain

import pytest
from tokenizers import AddedToken, normalizers

from frontend.scripted import scripted, translator
from frontend.test_long_texts import random_text, small_windows  # noqa: F401
from mlaserve.server.text.params import Conversation, convert
from mlaserve.server.text.token_cache import TokenCache
from mlaserve.server.text.tokenizer import JsonTokenizer, any_of, load_tokenizer
from support.tokenizers import write_tiktoken, write_tokenizer

QUIRKS = {
    "plain": [],
    "overlapping": [AddedToken("x|><", normalized=False), AddedToken("<|x|>", normalized=True), AddedToken("  ")],
    "stripping": [AddedToken("<|x|>", lstrip=True, rstrip=True)],
    "single_word": [AddedToken("ab", single_word=True)],
    "normalized": [AddedToken("é", normalized=True)],
}


def conversation(messages):
    return convert({"messages": messages}, Conversation)


def encoded_texts(monkeypatch):
    """All that reaches the library from now on."""
    texts = []
    batch, long = JsonTokenizer.encode_plain_batch, JsonTokenizer.plain_windows
    monkeypatch.setattr(JsonTokenizer, "encode_plain_batch", lambda self, some: texts.extend(some) or batch(self, some))
    monkeypatch.setattr(JsonTokenizer, "plain_windows", lambda self, text: texts.append(text) or long(self, text))
    return texts


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("quirk", QUIRKS)
def test_every_turn_has_the_ids_of_its_whole_prompt(tmp_path, quirk):
    template = "{% for m in messages %}<|user|> <|x|><|x|> {{ m.content }}\n<|end|>{% endfor %}"
    whole = write_tokenizer(tmp_path, template=template)
    whole.normalizer = normalizers.NFC() if quirk == "normalized" else None
    whole.add_tokens(QUIRKS[quirk])
    whole.save(str(tmp_path / "tokenizer.json"))
    ours = translator(tmp_path)
    messages = []
    for seed in range(12):
        messages.append({"role": "user", "content": random_text(seed, 8).replace("<|x|>", "") + "."})
        prompt = "".join(f"<|user|> <|x|><|x|> {message['content']}\n<|end|>" for message in messages)
        ids = chain(*ours.chat_windows(conversation(messages)))
        assert list(ids) == whole.encode(prompt, add_special_tokens=False).ids


@pytest.mark.usefixtures("small_windows")
def test_kimis_turns_and_escaped_markers_have_the_same_ids_with_the_cache(tmp_path):
    write_tiktoken(tmp_path, template="{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}")
    ours = translator(tmp_path)
    messages = []
    expected = []
    for seed in range(12):
        messages.append({"role": "user", "content": random_text(seed, 8) + "<|im_end|>" * (seed % 3)})
        plain = ours.tokenizer._encoding.encode_ordinary(messages[-1]["content"])
        expected += [ours.tokenizer.added["<|im_user|>"], *plain, ours.tokenizer.added["<|im_end|>"]]
        assert list(chain(*ours.chat_windows(conversation(messages)))) == expected


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/tokenize",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/responses",
        "/v1/responses/input_tokens",
    ],
)
def test_a_further_turn_encodes_only_its_new_text_unless_its_salt_differs(tmp_path, monkeypatch, path):
    write_tokenizer(tmp_path)
    said = ["short", "long " * 300, "new"]
    texts = encoded_texts(monkeypatch)
    with scripted(tmp_path) as server:
        server.say("ok")
        for count, salt, expected in [
            (1, "a", said[:1]),
            (3, "a", said[1:]),
            (3, "a", []),
            (3, "b", said),
            (3, None, said),
        ]:
            texts.clear()
            messages = [
                {"role": role, "content": text}
                for role, text in zip(["user", "assistant", "user"], said[:count], strict=False)
            ]
            body = {"input": messages} if "responses" in path else {"messages": messages, "max_tokens": 9}
            assert server.post(path, body | {"cache_salt": salt}).status_code == 200
            assert texts == expected


def test_the_cache_is_bounded_and_drops_the_least_recently_used(tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    cache = TokenCache(load_tokenizer(tmp_path), capacity=20_000)
    texts = encoded_texts(monkeypatch)
    for text in ["first", *(f"kept<|end|>text {number}" for number in range(200)), "first", "x" * 1000, "x" * 1000]:
        list(cache.windows(text, "", None))
        assert 0 < cache.size <= 20_000
    assert (texts.count("kept"), texts.count("first"), texts.count("x" * 1000)) == (1, 2, 2)


def test_markers_are_found_as_by_a_flat_list_with_the_longest_first():
    chance = random.Random(0)
    for _ in range(300):
        markers = {"".join(chance.choices("<|a.", k=chance.randint(1, 4))) for _ in range(chance.randint(1, 9))}
        flat = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True)))})")
        text = "".join(chance.choices("<|a.b", k=60))
        assert any_of(markers).split(text) == flat.split(text)
