"""However a reply is cut into pieces, it reads like the whole."""

import json
import random
import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontend.families import CALLS, DSML, MARKUPS, WEATHER
from mlaserve.server.ipc.messages import Output, Reasoning, Sampling
from mlaserve.server.text.choice import Choice, Decoding, Prompt
from mlaserve.server.text.markers import Markers
from mlaserve.server.text.markups import choose_format
from mlaserve.server.text.parser import ReplyParser, join_calls
from mlaserve.server.text.tools import Call, ToolUse

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
FORMATS = {name: choose_format(None, [family.markup]) for name, family in MARKUPS.items()}
TAGGED = [name for name, format in FORMATS.items() if format.tags]
WRITTEN_CALLS = [(name, json.dumps(arguments)) for name, arguments in CALLS]
STRING = {"type": "string"}


def new_parser(name, open=None, schema=WEATHER["parameters"]):
    """`open` is whether the prompt has opened the reasoning; None if reasoning is not parsed."""
    format = FORMATS[name]
    interrupt = "" if format.is_list else format.triggers[0]
    reasoning = None if open is None else Reasoning(start="<think>", end="</think>", open=open, interrupt=interrupt)
    return ReplyParser(reasoning, ToolUse(format=format, schemas={"weather": schema, "now": {}}))


def parse(name, pieces, open=None, schema=WEATHER["parameters"]):
    parser = new_parser(name, open, schema)
    deltas = [parser.feed(piece, index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    calls = [(call.name, call.arguments) for call in join_calls(piece for delta in deltas for piece in delta.calls)]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def cut(rng, whole):
    cuts = sorted(rng.randint(0, len(whole)) for _ in range(rng.randint(0, 12)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def read(name, text, open=None, schema=WEATHER["parameters"]):
    """The reply, which must be the same whole, in pieces, and a character at a time."""
    whole = parse(name, [text], open, schema)
    assert parse(name, cut(random.Random(text), text), open, schema) == whole, text
    assert parse(name, [*text, ""], open, schema) == whole, text
    return whole


def write(name, **arguments):
    """A family's `markup`, with other arguments for the first call."""
    return FORMATS[name].write([Call("weather", json.dumps(arguments, ensure_ascii=False)), Call("now", "{}")])


def arguments_read(name, text, schema):
    reasoning, content, (first, second) = read(name, text, schema=schema)
    assert (reasoning, content, first[0], second) == ("", "", "weather", ("now", "{}")), text
    return json.loads(first[1])


@pytest.mark.parametrize("name", MARKUPS)
def test_a_familys_markup_is_read_and_written(name):
    assert read(name, MARKUPS[name].markup) == ("", "", WRITTEN_CALLS)
    assert write(name, **CALLS[0][1]).replace("\n", "") == MARKUPS[name].markup.replace("\n", "")


@pytest.mark.parametrize("name", MARKUPS)
def test_any_split_parses_like_the_whole_and_bad_markup_is_text(name):
    rng, family = random.Random(name), MARKUPS[name]
    fragments = [family.markup, *family.markers, "<think>", "</think>", "\n", " ", " " * 70, "<", "a", "{}", '"', "\\"]

    def fragment():
        start, end = (rng.randint(0, len(family.markup)) for _ in range(2))
        return rng.choice([rng.choice(fragments), family.markup[:start] + family.markup[end:]])

    for _ in range(150):
        text = "".join(fragment() for _ in range(rng.randint(0, 4)))
        open = rng.choice([None, False, True])
        _, content, calls = read(name, text, open)
        if open is None and not calls and not FORMATS[name].frame:
            assert content == text


@pytest.mark.parametrize("name", MARKUPS)
def test_the_name_comes_first_and_the_arguments_as_they_are_written(name):
    text = write(name, city="line\n" * 100)
    parser = new_parser(name)
    pieces = [piece for character in text[: text.index("line") + 1] for piece in parser.feed(character).calls]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("weather", '{"city": "l')
    assert all(piece.id is piece.name is None for piece in pieces[1:]) and pieces[0].id
    assert [piece.arguments for piece in parser.feed("ine").calls] == ["ine"]


@pytest.mark.parametrize("name", MARKUPS)
def test_a_call_that_is_cut_off_is_no_valid_call_with_fewer_arguments(name):
    markup = MARKUPS[name].markup
    for end in range(len(markup)):
        _, content, calls = parse(name, [markup[:end]])
        may_be_frame = FORMATS[name].frame and FORMATS[name].frame.answer_open.startswith(markup[:end])
        assert markup[:end].endswith(content) if calls or may_be_frame else content == markup[:end]
        for (called, arguments), expected in zip(calls, WRITTEN_CALLS, strict=False):
            assert called == expected[0] and arguments and expected[1].startswith(arguments), markup[:end]


@pytest.mark.parametrize("name", MARKUPS)
def test_arguments_hold_whatever_a_source_file_can(name):
    rng = random.Random(name)
    schema = {"properties": {"path": STRING, "text": STRING, "lines": {"type": "array"}}}
    markers = [marker for family in MARKUPS.values() for marker in family.markers]
    markers += [f"</{DSML}parameter>", f"</{DSML}invoke>", f"</{DSML}function_calls>", "<think>", "</think>"]
    plain = [*'"\\{}[]<>&\0\t\n é🙂\u2028', "\r\n", "```", "```json", "\\n", "&amp;", "null", "12", " " * 70]
    for _ in range(60):
        # Quoted markers, or whole calls. A closing tag right before a key is the value's end by any reading.
        pieces = [rng.choice([rng.choice(plain), f"'{rng.choice(markers)}'"]) for _ in range(rng.randint(0, 8))]
        text = rng.choice(["".join(pieces), f"example = '''{MARKUPS[name].markup}'''\n"])
        arguments = dict(rng.sample([("path", "a.py"), ("text", text), ("lines", [text, 1])], rng.randint(1, 3)))
        assert arguments_read(name, write(name, **arguments), schema) == arguments


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_may_end_with_its_own_closing_tag_or_hold_the_end_of_a_call(name):
    format = FORMATS[name]
    for text in (format.tags.value_close, f"a{format.tags.value_close}{format.end} b"):
        assert arguments_read(name, write(name, city=text, days=1), WEATHER["parameters"]) == {"city": text, "days": 1}


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v31", "kimi_k2"])
def test_a_call_with_broken_json_is_passed_on_and_the_next_still_counts(name):
    text = MARKUPS[name].markup.replace('"days": 2}', '"days": 2')
    assert read(name, text) == ("", "", [("weather", '{"city": "75", "days": 2'), ("now", "{}")])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("deepseek_v3", "```json", "```"),
        ("deepseek_v3", "\n```json\n", "\n"),
        ("deepseek_v31", "<｜tool▁calls▁begin｜>", ""),
        ("deepseek_v31", "<｜tool▁call▁end｜>", ""),
        ("deepseek_v31", "{}", ""),
        ("deepseek_v32", f"<{DSML}function_calls>\n", ""),
        ("deepseek_v32", 'string="true"', 'string="false"'),
        ("deepseek_v32", 'string="false"', 'string="true"'),
        ("kimi_k2", "functions.", ""),
        ("kimi_k3", ' index="1"', ""),
        ("kimi_k3", 'type="number"', 'type="string"'),
        ("kimi_k3", "|><|", "|>\n <|"),
        ("kimi_k2", "|><|", "|>\n <|"),
        ("glm47", "<arg_key>", "\n<arg_key>"),
        ("glm47", "<arg_value>", ""),
        ("glm47", "weather", "functions.weather"),
        ("granite", "<|tool_call|>", "<tool_call>"),
        ("granite", '"name": "now", "arguments": {}', '"arguments": {}, "name": "now"'),
        ("granite", ', "arguments": {}', ""),
        ("granite", '"arguments": {}', '"arguments": "{}"'),
    ],
)
def test_a_models_usual_slips_lose_no_call(name, old, new):
    assert old in MARKUPS[name].markup
    assert read(name, MARKUPS[name].markup.replace(old, new)) == ("", "", WRITTEN_CALLS)


def test_a_bare_newline_in_a_json_string_is_escaped():
    text = MARKUPS["kimi_k2"].markup.replace("75", "7\n\t5")
    assert arguments_read("kimi_k2", text, {}) == {"city": "7\n\t5", "days": 2}


@pytest.mark.parametrize("name", [name for name in MARKUPS if name != "granite"])
@pytest.mark.parametrize(
    ("open", "text", "reasoning", "content"),
    [
        (True, "Hm.CALLS", "Hm.", ""),
        (True, "Hm.\nCALLS</think>\nSo.", "Hm.", "So."),
        (True, "<think>Hm.</think>CALLS", "Hm.", ""),
        (False, "<think><think>Hm.</think>\n</think>So.CALLS", "Hm.", "So."),
        (False, "<think>a</think>\n<think>b</think>CALLS\nSo.", "ab", "\nSo."),
    ],
)
def test_a_call_may_end_the_reasoning_and_no_repeated_tag_is_kept(name, open, text, reasoning, content):
    assert read(name, text.replace("CALLS", MARKUPS[name].markup), open) == (reasoning, content, WRITTEN_CALLS)


def test_prose_about_the_markup_is_no_call():
    example = "Write <tool_call>name<arg_key>k</arg_key> then."
    assert read("glm47", f"{example}</think>Yes.", open=True) == (example, "Yes.", [])
    for text in ("Use <tool_call> and </tool_call> tags.", "<tool_call>{name}</tool_call>"):
        assert read("glm47", text) == ("", text, [])
    assert read("glm47", "<tool_call>unknown</tool_call>")[2] == [("unknown", "{}")]  # for the client to refuse


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        (STRING, "true", "true"),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, " 1\n", " 1\n"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "", ""),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "False", False),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "9" * 30, int("9" * 30)),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "number"]}, "12", 12),
        ({"type": ["string", "number"]}, "007", "007"),
        ({"type": ["string", "array"]}, "[a]" * 100, "[a]" * 100),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "13", "13"),
        ({"const": "1"}, "1", "1"),
        ({"pattern": "^[0-9]+$"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({}, '{"a": [1]}', {"a": [1]}),
        (True, "NaN", "NaN"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(kind, written, value):
    schema = {"properties": {"x": kind}, "$defs": {"code": {"enum": ["12", "13"]}}}
    markup = f"<tool_call>weather\n<arg_key>x</arg_key>\n<arg_value>{written}</arg_value>\n</tool_call>"
    assert read("glm47", markup, schema=schema)[2] == [("weather", json.dumps({"x": value}))]


HAS_X = {"properties": {"x": STRING}}


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    "root",
    [
        {"anyOf": [{"properties": {"y": {"type": "integer"}}}, HAS_X]},
        {"oneOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": HAS_X}},
        {"$ref": "#/definitions/a~1b", "definitions": {"a/b": {"allOf": [{"$ref": "#"}, HAS_X]}}},
        {"if": {}, "then": HAS_X},
        {"additionalProperties": STRING},
        {"patternProperties": {"^x": STRING}},
    ],
)
def test_a_string_is_found_wherever_the_root_keeps_it(name, root):
    assert arguments_read(name, write(name, x="123"), root) == {"x": "123"}


def test_an_earlier_argument_chooses_the_branch_of_a_union():
    branches = [{"kind": {"const": "name"}, "x": STRING}, {"kind": {"enum": ["id", "rank"]}, "x": {"type": "integer"}}]
    schema = {"oneOf": [{"properties": properties} for properties in branches]}
    for arguments in ({"kind": "name", "x": "123"}, {"kind": "rank", "x": 123}):
        assert arguments_read("glm47", write("glm47", **arguments), schema) == arguments
    wrong_days = {"days": 9, "city": "75"}
    assert arguments_read("glm47", write("glm47", **wrong_days), WEATHER["parameters"]) == wrong_days


def long_replies(name, count):
    format, markup = FORMATS[name], MARKUPS[name].markup
    closing = format.tags.value_close + format.end if format.tags else format.end
    yield from (" " * 10 * count, format.begin * count, markup * (count // 10))
    yield from (write(name, city=text * count) for text in ('a = "b"\n', closing + "a", markup[:40]))
    yield write(name, other=[[]] * count)


@pytest.mark.parametrize("name", ["deepseek_v32", "kimi_k2", "kimi_k3", "glm47", "granite"])
@pytest.mark.parametrize("size", [16, 10**9], ids=["streamed", "whole"])
def test_time_is_linear_in_the_length(name, size):
    def seconds(text):
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        start = time.thread_time()
        parse(name, pieces)
        return time.thread_time() - start

    for short, long in zip(long_replies(name, 200), long_replies(name, 1600), strict=True):
        assert seconds(long) < 24 * seconds(short) + 0.05, short[:200]  # linear: 8 times; quadratic: 64


def stream(pieces, stops, min_tokens=0, keep=False, parser=None):
    decoding = Decoding(pieces, Markers(stops) if stops else None, keep)
    choice = Choice(Prompt([0]), Sampling(max_tokens=len(pieces), min_tokens=min_tokens), decoding, parser)
    choice.take(Output(0, list(range(len(pieces))), "length"))
    return "".join(choice.texts), choice.stop_reason


@QUICK
@given(
    rng=st.randoms(use_true_random=True),
    parts=st.lists(st.sampled_from([b"a", b"b", "🙂".encode(), "é".encode(), b"\xf0", b"\x80"]), max_size=12),
    stops=st.lists(st.text("ab🙂", min_size=1, max_size=4), max_size=3),
    keep=st.booleans(),
)
def test_any_tokens_give_the_text_up_to_the_first_stop(rng, parts, stops, keep):
    text = b"".join(parts).decode(errors="replace")
    ended = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    end, stop = next(((end, stop) for end, stop in ended if text[:end].endswith(stop)), (len(text), None))
    expected = text[: end if keep or not stop else end - len(stop)]
    assert stream(cut(rng, b"".join(parts)), stops, keep=keep) == (expected, stop)


def test_a_stop_string_within_min_tokens_does_not_count_then_or_later():
    assert stream([b"a", b"b", b"c", b"a", b"b", b"d"], ["ab", "abx"], min_tokens=2) == ("abc", "ab")


@pytest.mark.parametrize("name", MARKUPS)
@pytest.mark.parametrize("stop", ["END", "\n\n", ">", "75", '"', "ND b"])
def test_stops_count_in_the_answer_alone(name, stop):
    kept = f"<think>a{stop}E</think>\n\nND{MARKUPS[name].markup}c"
    text = f"{kept}{stop}d".encode()
    rng = random.Random(name + stop)
    for pieces in ([text], [bytes([byte]) for byte in text], *(cut(rng, text) for _ in range(5))):
        assert stream(pieces, [stop], parser=new_parser(name, open=False)) == (kept, stop)
        assert stream(pieces, [stop], keep=True, parser=new_parser(name, open=False)) == (kept + stop, stop)
