"""However a reply is cut into pieces, it reads like the whole."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontend.families import FAMILIES, WEATHER
from mlaserve.server.ipc.messages import Output, Reasoning, Sampling
from mlaserve.server.text.choice import Choice, Decoding, Prompt
from mlaserve.server.text.markers import Markers
from mlaserve.server.text.markups import FORMATS
from mlaserve.server.text.parser import ReplyParser, join_calls
from mlaserve.server.text.tools import Call, ToolUse

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
NAMES = [name for name in FAMILIES if name in FORMATS]


def parse(name, pieces, open=None, schema=WEATHER["parameters"]):
    format = FORMATS[name]
    interrupt = format.triggers[0] if format.end else ""
    reasoning = None if open is None else Reasoning(start="<think>", end="</think>", open=open, interrupt=interrupt)
    parser = ReplyParser(reasoning, ToolUse(format=format, schemas={"weather": schema}))
    deltas = [parser.feed(piece, index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    calls = [(call.name, call.arguments) for call in join_calls(piece for delta in deltas for piece in delta.calls)]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def cut(data, whole):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=12)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


@pytest.mark.parametrize("name", NAMES)
@QUICK
@given(data=st.data(), open=st.sampled_from([None, False, True]))
def test_any_split_parses_like_the_whole_and_bad_markup_is_text(name, data, open):
    family = FAMILIES[name]
    edge = st.integers(0, len(family.markup))
    fragments = st.one_of(
        st.sampled_from([family.markup, *family.markers, "<think>", "</think>", "\n", " ", "<", "a", "{}"]),
        st.builds(lambda start, end: family.markup[:start] + family.markup[end:], edge, edge),
    )
    text = "".join(data.draw(st.lists(fragments, max_size=6)))
    whole = parse(name, [text], open)
    assert parse(name, cut(data, text), open) == parse(name, [*text, ""], open) == whole
    if open is None and not whole[2]:
        assert whole[1] == text


@pytest.mark.parametrize("name", NAMES)
@QUICK
@given(
    city=st.text('a1 \n"\\<>{é', max_size=6),
    extra=st.recursive(st.none() | st.booleans() | st.integers(-9, 9), lambda inner: st.lists(inner, max_size=2)),
)
def test_a_written_call_reads_back(name, city, extra):
    arguments = {"city": city, "extra": extra}
    markup = FORMATS[name].write([Call("weather", json.dumps(arguments, ensure_ascii=False)), Call("now", "{}")])
    assert parse(name, [markup]) == ("", "", [("weather", json.dumps(arguments, ensure_ascii=False)), ("now", "{}")])


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v31", "kimi_k2"])
def test_a_call_with_broken_json_is_passed_on_and_the_next_still_counts(name):
    _, content, calls = parse(name, [FAMILIES[name].markup.replace('"days": 2}', '"days": 2')])
    assert (content, calls) == ("", [("weather", '{"city": "75", "days": 2'), ("now", "{}")])


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, " 1\n", " 1\n"),
        ({"type": "boolean"}, "true", True),
        ({"type": "integer"}, "many", "many"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "number"]}, "12", 12),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({}, '{"a": [1]}', {"a": [1]}),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(kind, written, value):
    schema = {"properties": {"x": kind}, "$defs": {"code": {"enum": ["12", "13"]}}}
    markup = f"<tool_call>weather\n<arg_key>x</arg_key>\n<arg_value>{written}</arg_value>\n</tool_call>"
    assert parse("glm47", [markup], schema=schema)[2] == [("weather", json.dumps({"x": value}))]


def stream(pieces, stops, min_tokens=0, keep=False):
    decoding = Decoding(pieces, Markers(stops) if stops else None, keep)
    choice = Choice(Prompt([0]), Sampling(max_tokens=len(pieces), min_tokens=min_tokens), decoding, None)
    choice.take(Output(0, list(range(len(pieces))), "length"))
    return "".join(choice.texts), choice.stop_reason


@QUICK
@given(
    data=st.data(),
    parts=st.lists(st.sampled_from([b"a", b"b", "🙂".encode(), "é".encode(), b"\xf0", b"\x80"]), max_size=12),
    stops=st.lists(st.text("ab🙂", min_size=1, max_size=4), max_size=3),
    keep=st.booleans(),
)
def test_any_tokens_give_the_text_up_to_the_first_stop(data, parts, stops, keep):
    text = b"".join(parts).decode(errors="replace")
    ended = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    end, stop = next(((end, stop) for end, stop in ended if text[:end].endswith(stop)), (len(text), None))
    expected = text[: end if keep or not stop else end - len(stop)]
    assert stream(cut(data, b"".join(parts)), stops, keep=keep) == (expected, stop)


def test_a_stop_string_within_min_tokens_does_not_count_then_or_later():
    assert stream([b"a", b"b", b"c", b"a", b"b", b"d"], ["ab", "abx"], min_tokens=2) == ("abc", "ab")
