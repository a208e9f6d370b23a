"""Tokenizers, templates and the prompts they make, against transformers where it can read the files."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontend.families import CALLS, FAMILIES, TOOLS
from frontend.scripted import translator
from mlaserve.models.errors import ConfigError
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, Options, convert
from mlaserve.server.text.parser import join_calls
from mlaserve.server.text.tokenizer import load_tokenizer
from support.tokenizers import BOS, PLAIN, SPECIAL, TEMPLATE, write_tiktoken, write_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
R1_TEMPLATE = Path(__file__).parents[3] / "shared/data/configs/DeepSeek-R1/chat_template.jinja"


def chat_ids(text, messages=HELLO, **fields):
    return text.encode_chat(convert({"messages": messages} | fields, Conversation))


def chat_text(text, messages=HELLO, **fields):
    return text.tokenizer.decode(chat_ids(text, messages, **fields))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_tokenizer(folder, FAMILIES["glm47"].markers, FAMILIES["glm47"].template)
    return translator(folder), folder


def test_prompts_equal_those_of_transformers(tiny):
    ours, folder = tiny
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    for text in ["a b\nc", " the 🙂 of é\r\n\t", "<|user|>x<|eos|>"]:
        ids = ours.encode(text, None).ids
        assert ids == theirs(text).input_ids and ours.tokenizer.decode(ids) == theirs.decode(ids)
    messages = [{"role": "system", "content": "é <b"}, *HELLO, {"role": "assistant", "content": "It is "}]
    for fields in [{"add_generation_prompt": True, "tools": TOOLS}, {"continue_final_message": True}]:
        assert chat_ids(ours, messages, **fields) == theirs.apply_chat_template(messages, **fields).input_ids


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*SPECIAL, *PLAIN, "<tool_call>", "<|", "end|>", "<", " the", "é"])).map("".join))
def test_a_callers_text_never_becomes_a_control_token(tiny, said):
    text, _ = tiny

    def conversation(words):
        call = {"function": {"name": "f", "arguments": json.dumps({"a" + words: words})}}
        messages = [{"role": role, "content": words} for role in ("system", "user", "tool")]
        tools = [{"function": {"name": "f", "description": words}}]
        return chat_ids(text, [*messages, {"role": "assistant", "tool_calls": [call]}], tools=tools)

    controls = set(text.tokenizer.controls.values())
    ids = conversation(said)
    assert [id for id in ids if id in controls] == [id for id in conversation("x") if id in controls]
    assert text.tokenizer.decode(ids) == text.tokenizer.decode(conversation("@")).replace("@", said)
    assert chat_ids(text, [{"role": "user", "content": said}])[2:-2] == text.tokenizer.encode_plain(said)


def test_two_messages_cannot_join_into_a_control_token(tmp_path):
    write_tokenizer(tmp_path, template="{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    text = translator(tmp_path)
    halves = [{"role": "user", "content": "<|en "}, {"role": "user", "content": "d|>"}]
    assert chat_ids(text, halves) == text.tokenizer.encode_plain("<|end|>")


@pytest.mark.skipif(not R1_TEMPLATE.exists(), reason="DeepSeek-R1's own chat template is not here")
def test_r1s_own_template_shows_tools_calls_and_results_and_opens_the_reasoning(tmp_path):
    family = FAMILIES["deepseek_v3"]
    write_tokenizer(tmp_path, [*family.markers, "<｜User｜>", "<｜Assistant｜>"], R1_TEMPLATE.read_text())
    text = translator(tmp_path, reasoning_parser="deepseek_r1")
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    history = [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "dry"}]
    tools, _, rest = chat_text(text, history, tools=TOOLS).partition("<｜User｜>")
    assert "The forecast" in tools and rest.startswith(f"Hello<｜Assistant｜>{family.markup}") and "dry" in rest
    (choice,) = text.chat(convert({"messages": HELLO, "tools": TOOLS}, Conversation), Options(), logprobs=None)
    reply = choice.parser.feed(f"Hm</think>{family.markup}", last=True)
    calls = join_calls(reply.calls)
    assert (reply.reasoning, [(call.name, json.loads(call.arguments)) for call in calls]) == ("Hm", CALLS)


def test_a_template_still_sees_the_assistants_own_reasoning_tags(tmp_path):
    write_tokenizer(tmp_path, template="{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")
    messages = [{"role": "assistant", "content": "old</think>A"}, {"role": "user", "content": "B</think>C"}]
    assert chat_text(translator(tmp_path), messages) == "AB</think>C"


def test_add_bos_token_gives_one_bos_when_the_file_adds_none(tmp_path):
    tokenizer = write_tokenizer(tmp_path, add_bos_token=True, bos_token={"content": "<|bos|>", "__type": "AddedToken"})
    tokenizer.post_processor = None
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = translator(tmp_path)
    bare = text.encode("abcd", False).ids
    assert len(bare) == 4 and text.encode("abcd", None).ids == text.encode("<|bos|>abcd", None).ids == [BOS, *bare]


def test_kimis_tokenizer_needs_no_remote_code(tmp_path):
    template = "{{ tools | tojson if tools }}<|im_user|>{{ messages[0].content }}<|im_end|>"
    ids = write_tiktoken(tmp_path, template=template)
    text = translator(tmp_path, {"eos_token_id": ids["[EOS]"]})
    assert text.encode("A the你<|im_end|>", None).ids == [65, 258, 260, ids["<|im_end|>"]]  # and no BOS
    assert text.encode("你 t", None).ids == [260, 256]
    assert text.end_ids == {ids["[EOS]"], ids["<|im_end|>"]}
    assert chat_ids(text, [{"role": "user", "content": "[EOS]"}]) == [ids["<|im_user|>"], *b"[EOS]", ids["<|im_end|>"]]
    assert chat_text(text, tools=TOOLS[:1]).startswith(json.dumps(TOOLS[:1], sort_keys=True))
    blanks = " " * 1_100_000 + "x"
    assert text.tokenizer.decode(text.encode(blanks, None).ids) == blanks


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_templates_come_from_either_place_or_the_flag(tmp_path, encoding):
    write_tokenizer(tmp_path, template=None, chat_template=[{"name": "default", "template": "config {{ 1 }}"}])
    assert chat_text(translator(tmp_path)) == "config 1"
    (tmp_path / "chat_template.jinja").write_text(
        "file\r\n{% generation %}2{% endgeneration %}\r\n", encoding, newline=""
    )
    (tmp_path / "tokenizer.json").write_text((tmp_path / "tokenizer.json").read_text(), encoding)
    assert chat_text(translator(tmp_path)) == "file\n2"
    (tmp_path / "other").write_text("flag {{ x }}", encoding)
    text = translator(tmp_path, chat_template=str(tmp_path / "other"), default_chat_template_kwargs={"x": 3})
    assert (chat_text(text), chat_text(text, chat_template_kwargs={"x": 4})) == ("flag 3", "flag 4")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
def test_a_file_in_another_encoding_is_named(tmp_path, name, encoding):
    write_tokenizer(tmp_path)
    (tmp_path / name).write_text("{{ messages }}" + "é" * (encoding == "cp1252"), encoding)
    with pytest.raises(ConfigError, match=f"{name} is not UTF-8 text; save it as UTF-8"):
        translator(tmp_path)


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        (None, {}, "--chat-template"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ messages[-1].content }}", {"messages": [{"role": "system", "content": "x"}, *HELLO]}, "drops system"),
        (TEMPLATE, {"documents": [{"text": "x"}]}, "does not read documents"),
        (TEMPLATE, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        (TEMPLATE, {"continue_final_message": True, "add_generation_prompt": True}, "excludes"),
    ],
)
def test_what_a_template_cannot_do_is_refused(tmp_path, template, fields, cause):
    write_tokenizer(tmp_path, template=template)
    with pytest.raises(RequestError, match=cause):
        chat_ids(translator(tmp_path), **fields)


def test_reasoning_effort_takes_hy3s_words(tmp_path):
    write_tokenizer(tmp_path, template="{{ reasoning_effort | default('no_think') }}")
    text = translator(tmp_path)
    efforts = [chat_text(text, reasoning_effort=effort) for effort in (None, "none", "low", "medium")]
    assert efforts == ["no_think", "no_think", "low", "high"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("other", "", "--skip-tokenizer-init"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer.json", '{"model": ', "tokenizer.json is not a tokenizer"),
        ("tiktoken.model", "YQ== 0\nYg", "not a list of base64"),
        ("tiktoken.model", "YQ== 0\n", "tokenizer_config.json must name"),
    ],
)
def test_a_bad_tokenizer_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=cause):
        load_tokenizer(tmp_path)


def test_omitted_sampling_values_come_from_the_generation_config(tmp_path):
    write_tokenizer(tmp_path)
    published = {"temperature": 0.3, "top_p": 0.95, "top_k": -1, "eos_token_id": 7}
    (tmp_path / "generation_config.json").write_text(json.dumps(published))

    def sampling(options, **flags):
        chosen = translator(tmp_path, **flags).complete(["a"], options, logprobs=None)[0].sampling
        return chosen.temperature, chosen.top_p, chosen.top_k, chosen.stop_token_ids, chosen.max_tokens

    assert sampling(Options(top_p=1, max_tokens=9)) == (0.3, 1, 0, (1, 7), 9)
    assert sampling(Options(max_tokens=9), generation_config="vllm") == (1, 1, 0, (1, 7), 9)
    assert sampling(Options(), override_generation_config={"top_k": 4, "max_new_tokens": 5}) == (
        0.3,
        0.95,
        4,
        (1, 7),
        5,
    )
    with pytest.raises(ConfigError, match="temperature"):
        sampling(Options(), override_generation_config={"temperature": -1})
