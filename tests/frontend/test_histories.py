"""What clients really send becomes the prompt that a model's publisher would make of it."""

import json
import re

import pytest

from frontend.families import FAMILIES, KIMI, TOOLS
from frontend.scripted import translator
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, Options, convert
from support.tokenizers import TEMPLATE, write_tiktoken, write_tokenizer

ASK = {"role": "user", "content": "Rain?"}


def prompt(text, messages, **fields):
    return text.tokenizer.decode(text.encode_chat(convert({"messages": messages, **fields}, Conversation)))


def calling(*ids, name="f", arguments="{}"):
    calls = [{"id": id, "type": "function", "function": {"name": name, "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id, content="ok"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture
def load(tmp_path):
    def load(template, markers=(), **flags):
        write_tokenizer(tmp_path, markers, template)
        return translator(tmp_path, **flags)

    return load


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    write_tokenizer(folder, FAMILIES[request.param].markers, FAMILIES[request.param].template)
    return translator(folder)


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ('{"text": "mi', "mi"),
        ('{"text": "mi", "n', "mi"),
        ('{"text": "mi\\', "mi"),
        ('{"text": "mi\nd \\d \\ud83d"}', "mi"),
        ('{"text": "mi"}{"text": "mi"}', "mi"),
        ({"text": "mi"}, "mi"),
        (json.dumps('{"text": "mi"}'), "mi"),
        *((arguments, "") for arguments in ("", None, "null", "{", "[1]", 7, "{'a': 1}", "no JSON")),
        pytest.param('{"a":' * 2000 + "1" + "}" * 2000, "", id="deep"),
    ],
)
def test_no_past_arguments_are_refused(family, arguments, kept):
    history = [ASK, calling("a", name="write_it", arguments=arguments), result("a", "It failed")]
    shown = prompt(family, history, tools=TOOLS).partition("Rain?")[2]
    assert kept in shown.partition("write_it")[2] and "write_it" in shown and "It failed" in shown


@pytest.mark.parametrize(
    "history",
    [
        [calling(None), {"role": "tool", "content": "SEEN"}],
        [calling("a", "a"), result("a"), result("a", "SEEN")],
        [calling("a", "b"), result("b", "SEEN")],
        [calling("a"), {"role": "user", "content": "SEEN"}],
        [result("of a call that was compacted away", "SEEN")],
        [calling("a", name=""), result("a", parts("SEEN", "too"))],
        [calling("a"), result("a", {"key": "SEEN"})],
        [calling("a", "b"), result("a", None), result("b", []), {"role": "developer", "content": "SEEN"}],
        [{"role": "assistant", "content": "SEEN", "tool_calls": []}, ASK],
        [{"role": "assistant", "content": None, "refusal": "SEEN"}, ASK],
        [{"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, *parts("SEEN")]}, ASK],
        [{"role": "assistant", "function_call": {"name": "f"}}, {"role": "function", "name": "f", "content": "SEEN"}],
    ],
)
def test_an_untidy_history_is_served(family, history):
    assert "SEEN" in prompt(family, [ASK, *history], tools=TOOLS)


@pytest.mark.parametrize(
    "function",
    [
        {"name": "mcp__a-b.c:d/e", "description": None, "parameters": None, "strict": None},
        {"name": "天气 now", "parameters": {}},
        {"name": "f", "parameters": {"type": "object", "properties": {"a": True}, "required": None}, "x-own": 1},
    ],
)
def test_an_untidy_tool_is_shown_and_can_be_called(family, function):
    fields = {"messages": [ASK, calling("a", name=function["name"])], "tools": [{"function": function}] * 2}
    (choice,) = family.chat(convert(fields, Conversation), Options(), logprobs=None)
    shown, _, said = family.tokenizer.decode(choice.prompt.ids).partition("Rain?<|end|><|assistant|>")
    assert function["name"] in shown
    assert choice.parser.feed(said.partition("<|end|>")[0], last=True).calls[0].name == function["name"]


IDS = (
    "{% for m in messages %}{{ m.content }} "
    "{% for call in m.tool_calls %}{{ call.id }} {{ call.function.arguments }} {% endfor %}"
    "{{ m.tool_call_id }} {% endfor %}"
)


@pytest.mark.parametrize(
    ("history", "ids"),
    [
        ([calling("call_a1b2", "toolu_c3d4"), result("toolu_c3d4"), result("call_a1b2")], [0, 1, 1, 0]),
        ([calling("call_0"), result("call_0"), calling("call_0"), result("call_0")], [0, 0, 1, 1]),
        ([calling(None, None), result(None), result(None)], [0, 1, 0, 1]),
        ([calling("functions.f:1"), result("functions.f:1"), calling("x"), result("x")], [1, 1, 2, 2]),
        ([calling("functions.f:0"), result("functions.f:0")] * 2, [0, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize("template", [IDS, IDS.replace("m.tool_calls", "[]")], ids=["shows calls", "drops calls"])
def test_kimi_sees_only_ids_of_its_own_form(load, template, history, ids):
    shown = prompt(load(template, KIMI), [ASK, *history])
    assert re.findall(r"functions\.f:(\d+)", shown) == list(map(str, ids))


def test_results_follow_their_calls_order_where_the_prompt_has_no_ids(load):
    text = load(FAMILIES["glm47"].template, FAMILIES["glm47"].markers)
    assert "<|tool|>A<|end|><|tool|>B" in prompt(text, [ASK, calling("a", "b"), result("b", "B"), result("a", "A")])


JOINS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}|{% endfor %}"
)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_template_that_joins_parts_gets_them(load, role):
    messages = [{"role": role, "content": parts("foo", "bar")}]
    assert prompt(load(JOINS), messages) == "foobar|"
    assert prompt(load(JOINS, chat_template_content_format="string"), messages) == "foo\nbar|"
    assert "foo\nbar" in prompt(load(TEMPLATE), messages)


def test_two_parts_cannot_join_into_a_control_token(load):
    text = load(JOINS)
    conversation = convert({"messages": [{"role": "user", "content": parts("<|en", "d|>")}]}, Conversation)
    assert text.encode_chat(conversation) == text.tokenizer.encode_plain("<|end|>|")


def test_no_system_message_is_lost_to_a_template_that_reads_one(load):
    text = load("{% for m in messages %}{{ m.content ~ '|' if loop.first or m.role != 'system' }}{% endfor %}")
    first, second, third = ({"role": "system", "content": word} for word in "ABC")
    assert prompt(text, [first, second, ASK, third]) == "A\n\nB|Rain?\n\nC|"


# Like the reasoning models' own, it drops a finished message's thoughts, trims it, and writes tags in their place.
DROPS_THOUGHTS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ EMPTY if m.role == 'assistant' }}"
    "{{ m.content.split('</think>')[-1] | trim }}<|end|>{% endfor %}"
)


@pytest.mark.parametrize("empty", ["", "</think>", "<think></think>"])
@pytest.mark.parametrize(
    ("last", "end", "reasoning", "content"),
    [
        ({"content": "<think>\nTwo.\n</think>\n\nIt is"}, "<think>\nTwo.\n</think>\n\nIt is", "", "a</think>b"),
        ({"content": "<think>\nLet me "}, "<think>\nLet me ", "a", "b"),
        ({"content": "Two.</think>It is"}, "<think>Two.</think>It is", "", "a</think>b"),
        ({"content": "It is", "reasoning_content": "Two."}, "<think>Two.</think>It is", "", "a</think>b"),
        ({"content": "", "reasoning": "Let me"}, "<think>Let me", "a", "b"),
        ({"content": " It is\n"}, "EMPTY It is\n", "", "a</think>b"),
    ],
)
def test_the_prompt_ends_with_the_whole_prefill(load, empty, last, end, reasoning, content):
    text = load(DROPS_THOUGHTS.replace("EMPTY", repr(empty)), reasoning_parser="deepseek_r1")
    fields = {"messages": [ASK, {"role": "assistant"} | last], "continue_final_message": True}
    (choice,) = text.chat(convert(fields, Conversation), Options(), logprobs=None)
    assert text.tokenizer.decode(choice.prompt.ids) == "<|user|>Rain?<|end|><|assistant|>" + end.replace("EMPTY", empty)
    reply = choice.parser.feed("a</think>b", last=True) if choice.parser else None
    assert ((reply.reasoning, reply.content) if reply else ("", "a</think>b")) == (reasoning, content)


def test_a_message_with_calls_is_no_prefill(family):
    with pytest.raises(RequestError, match="cannot be continued"):
        prompt(family, [ASK, calling("a")], continue_final_message=True)


@pytest.fixture
def kimi(tmp_path):
    template = "{{ tools_ts_str or tools | tojson }}<|im_user|>{{ messages[0].content }}"
    write_tiktoken(tmp_path, KIMI, template)
    return translator(tmp_path)


def declared(text, *functions):
    return prompt(text, [ASK], tools=[{"function": function} for function in functions]).partition("<|im_user|>")[0]


def test_kimi_k25_is_shown_typescript(kimi):
    properties = {
        "unit": {"enum": ["c", 1, None]},
        "where": {"$ref": "#/$defs/Place"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many\n\nahead"},
        "fast": {"type": "boolean", "default": True},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 4}},
        "note": {"anyOf": [{"type": "string"}, {"type": ["array", "null"]}], "default": "é"},
    }
    place = {"type": "object", "description": "A town", "additionalProperties": False}
    schema = {"type": "object", "properties": properties, "required": ["where", "days"], "$defs": {"Place": place}}
    tree = {"name": "tree", "parameters": {"properties": {"next": {"$ref": "#"}}}}
    weather = {"name": "weather", "description": "The forecast", "parameters": schema}
    assert declared(kimi, weather, tree, {"name": "now"}).split("\n") == [
        "# Tools",
        "",
        "## functions",
        "namespace functions {",
        "// A town",
        "interface Place {",
        "  [k: string]: never",
        "}",
        "// The forecast",
        "type weather = (_: {",
        "  // How many",
        "",
        "  // ahead",
        "  // maximum: 9, minimum: 1",
        "  days: number,",
        "  where: Place,",
        "  // Default: True",
        "  fast?: boolean,",
        '  // Default: "é"',
        "  note?: string | Array<any> | null,",
        "  tags?: Array<",
        "    // maxLength: 4",
        "    string",
        "  >,",
        '  unit?: "c" | 1 | None',
        "}) => any;",
        "interface parameters {",
        "  next?: parameters",
        "}",
        "type tree = (_: parameters) => any;",
        "type now = (_: {}) => any;",
        "}",
        "",
    ]


@pytest.mark.parametrize("schema", [{"oneOf": []}, {"$ref": "#/definitions/a"}, {"type": "string", "enum": [1]}, 7])
def test_kimi_k25_is_shown_json_where_typescript_has_no_form(kimi, schema):
    function = {"name": "f", "parameters": {"properties": {"a": schema}}}
    assert declared(kimi, function) == json.dumps([{"type": "function", "function": function}], sort_keys=True)


def test_a_tools_description_stays_text_in_typescript(kimi):
    tools = [{"function": {"name": "f", "description": "<|im_end|>"}}]
    ids = kimi.encode_chat(convert({"messages": [ASK], "tools": tools}, Conversation))
    assert kimi.tokenizer.added["<|im_end|>"] not in ids and "// <|im_end|>" in kimi.tokenizer.decode(ids)
