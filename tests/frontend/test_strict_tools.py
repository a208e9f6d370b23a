"""`strict: true` under `tool_choice: auto`, in every markup: prose and other tools stay free, and its calls do not."""

import json

import pytest

from frontend.families import CALLS, FAMILIES, TOOLS, WEATHER
from frontend.test_guides import Rig, is_weather, parsed
from mlaserve.server.text.tools import Call
from support.tokenizers import write_tokenizer

LOOSE = {"name": "weath", "parameters": WEATHER["parameters"]}  # the strict tool's name starts with this one
STRICT = [{"function": WEATHER | {"strict": True}}, TOOLS[1], {"function": LOOSE}]
TEXT = {"type": "string"}
EDIT = {
    "type": "object",
    "properties": {
        "text": TEXT,
        "mode": {"$ref": "#/$defs/mode"},
        "id": {"anyOf": [TEXT | {"pattern": r"^\d+$"}, {"type": "null"}]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "uniqueItems": True},
    },
    "required": ["text"],
    "$defs": {"mode": {"enum": ["add", "cut"]}, "line": {"type": "integer", "minimum": 1}},
}


@pytest.fixture(scope="module", params=FAMILIES)
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    family = FAMILIES[request.param]
    write_tokenizer(folder, family.markers, family.template)
    rig = Rig(folder, reasoning_parser="deepseek_r1")
    rig.markup = family.markup
    rig.format = rig.text._tool_use(rig.conversation(tools=TOOLS), False).format
    return rig


def written(rig, name, arguments):
    return rig.format.write([Call(name, json.dumps(arguments))])


def strict(parameters):
    return [{"function": {"name": "f", "parameters": parameters, "strict": True}}]


def test_without_a_strict_tool_nothing_is_constrained(rig):
    (choice,) = rig.choices(tools=TOOLS)
    assert choice.sampling.constraint is None


@pytest.mark.parametrize("text", ["", "Hello", '{"a": <b> [1] <tool <|user|> 你好\n\n' + " " * 200 + "1" * 99 + "<"])
def test_the_reply_may_be_plain_text(rig, text):
    assert parsed(rig.say(text, tools=STRICT)) == ("", text, [])


@pytest.mark.parametrize("lead", ["", "Let me look.\n\n", "\n<think>Hm.</think>\n\n"])
def test_the_models_own_markup_is_allowed(rig, lead):
    choice = rig.say(lead + rig.markup, tools=STRICT)
    assert parsed(choice)[2] == CALLS and choice.schema_error is None
    assert parsed(rig.say(rig.markup, tools=STRICT, tool_choice="required"))[2] == CALLS


@pytest.mark.parametrize(
    "arguments",
    [{"city": "Paris", "days": 2}, {"city": "Oslo", "days": 4}, {"city": "Oslo"}, {"city": "", "days": 1, "x": 1}],
    ids=json.dumps,
)
def test_only_the_strict_tool_is_held_to_its_schema(rig, arguments):
    assert rig.say("So: " + written(rig, "weather", arguments), tools=STRICT) is None
    choice = rig.say("So: " + written(rig, "weath", arguments), tools=STRICT)
    assert parsed(choice)[2] == [("weath", arguments)] and choice.schema_error is None


def test_a_call_cannot_slip_past_the_grammar_by_spelling_its_markers(rig):
    for trigger in rig.format.triggers:
        ids = [id for character in f"a{trigger}?" for id in rig.text.tokenizer.encode_plain(character)]
        assert rig.say(ids, end=False, tools=STRICT) is None


def test_random_calls_fit_the_schema(rig):
    for seed in range(8):
        opener = rig.format.open or (rig.format.begin, *rig.format.other_begins)[-1]
        _, _, [(name, arguments)] = rig.walk(seed, f"So: {opener}", tools=STRICT[:1], parallel_tool_calls=False)
        assert name == "weather" and is_weather(arguments)


def test_values_of_each_kind_are_held_as_the_model_writes_them(rig):
    good = {"text": '\n<a href="x">\\n 1 </\n', "mode": "cut", "id": "007", "lines": [1, 2]}
    for arguments in (good, {"text": ""}, {"text": "12", "id": None}):
        choice = rig.say(written(rig, "f", arguments), tools=strict(EDIT))
        assert parsed(choice)[2] == [("f", arguments)] and choice.schema_error is None
    for change in ({"mode": "put"}, {"id": "x"}, {"lines": [0]}, {"lines": "x"}):
        assert rig.say(written(rig, "f", good | change), tools=strict(EDIT)) is None
    assert "non-unique" in rig.say(written(rig, "f", good | {"lines": [1, 1]}), tools=strict(EDIT)).schema_error


def test_what_tags_cannot_hold_is_written_as_json(rig):
    closed = {"required": ["a"], "additionalProperties": False}
    either = {"anyOf": [closed | {"properties": {"a": {"const": value}}} for value in (1, "1")]}
    fields = {"tools": strict(either), "parallel_tool_calls": False}
    calls = [rig.walk(seed, rig.format.open or rig.format.begin, **fields)[2] for seed in range(10)]
    assert {arguments["a"] for [(_, arguments)] in calls} == {1, "1"}


def test_blanks_around_and_inside_a_call_come_to_an_end(rig):
    fields = {"tools": strict(EDIT | {"properties": {"text": {"type": "integer"}}}), "parallel_tool_calls": False}
    choice = rig.prefer(" \n", rig.format.open or rig.format.begin, **fields)
    assert len(choice.tokens) < 600 and [name for name, _ in parsed(choice)[2]] == ["f"]
    choice = rig.prefer(" \n", "<think>Hm.</think>", tool_choice="required", **fields)
    assert len(choice.tokens) < 500 and choice.schema_error is None


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_interrupts_the_reasoning_is_held_too(rig, choice):
    fields = {"tools": STRICT, "tool_choice": choice, "reasoning_effort": "high"}
    if not rig.choices(**fields)[0].sampling.constraint.reasoning.interrupt:
        pytest.skip("this model always closes its reasoning first")
    assert parsed(rig.say("Hm." + rig.markup, **fields)) == ("Hm.", "", CALLS)
    assert rig.say("Hm." + written(rig, "weather", {"city": "Oslo"}), **fields) is None


def test_the_reasoning_stays_unmasked_and_keeps_its_budget(rig):
    _, guide = rig.start(tools=STRICT, thinking_token_budget=2)
    for token in rig.text.tokenizer.encode("\n<think>a"):
        guide.advance(token)
    assert guide.mask() is None
    guide.advance(*rig.text.tokenizer.encode("b"))
    assert rig.allowed(guide) == rig.text.tokenizer.encode("</think>")
