"""Users' schemas: a valid value gets through, and an invalid one is forbidden by the masks or reported afterwards."""

import datetime
import decimal
import enum
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import pydantic
import pytest

from frontend.scripted import scripted, until
from frontend.test_guides import Rig
from mlaserve.server.text import constraints, grammars
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.schemas import sandbox
from mlaserve.server.text.schemas.messages import Finding, Relax, Validate
from support.tokenizers import write_tokenizer

UUID4 = "3fa85f64-5717-4562-b3fc-2c963f66afa6"
DRAFT = "http://json-schema.org/draft-0{}/schema#".format
INTEGER = {"type": "integer"}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
Color = enum.StrEnum("Color", ["red", "blue"])


def emitted(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# A schema, a valid value, a value that the masks forbid, and one that only the check of the finished reply catches.
NONE = object()
CASES = {
    "uuid4": (emitted(pydantic.UUID4), UUID4, UUID4.replace("4562", "1562"), NONE),
    "set": (emitted(set[int]), [1, 2], ["a"], [1, 1]),
    "set of an enum": (emitted(set[Color]), ["blue", "red"], ["red"] * 3, ["red", "red"]),
    "enum keys": (emitted(dict[Color, int]), {"blue": 1, "red": 2}, {"green": 1}, NONE),
    "uuid keys": (emitted(dict[pydantic.UUID4, int]), {UUID4: 1}, {UUID4: "a"}, {"a": 1}),
    "discriminator": (emitted(Pet), {"kind": "dog", "friend": {"kind": "cat"}}, {}, NONE),
    "decimal": (emitted(decimal.Decimal), "1.50", [], NONE),
    "date": (emitted(datetime.date), "2024-02-29", "2024-13-01", "2023-02-29"),
    "64 bits": (emitted(Annotated[int, pydantic.Field(ge=0, lt=2**64)]), 2**64 - 1, -1, 2**64),
    "large constant": ({"const": 2**53 + 1}, 2**53 + 1, NONE, 2**53),
    "key lengths": ({"propertyNames": {"maxLength": 2}}, {"ab": 1}, {"abc": 1}, NONE),
    "key pattern": ({"propertyNames": {"pattern": "^k"}, "properties": {"k": INTEGER}}, {"k": 1}, {"k": ""}, {"j": 1}),
    "look-ahead": ({"type": "string", "pattern": r"^(?=.*\d)(?!(a|b)c)[\w-.]{3}\b$"}, "a-1", "a 1", "abc"),
    "back-reference": ({"type": "string", "pattern": r"^(.)\1$"}, "aa", 1, "ab"),
    "loose escapes": ({"type": "string", "pattern": r"^\_[[a]{x}\Z"}, "_[{x}", "_b{x}", NONE),
    "absent in zod": ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a", NONE),
    "not": ({"not": {"type": "string"}, "allOf": [{"not": {"const": 1}}]}, 2, "a", 1),
    "oneOf": ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]}, 1, "a", 3),
    "if": ({"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, "a", 7),
    "contains": ({"type": "array", "contains": INTEGER}, ["a", 1], [], ["a"]),
    "dependentRequired": ({"type": "object", "dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, [], {"a": 1}),
    "unevaluated": ({"properties": {"a": INTEGER}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, NONE),
    "minProperties": ({"properties": {"a": INTEGER, "b": INTEGER}, "minProperties": 1}, {"a": 1}, {"a": ""}, {}),
    "overlapping keys": ({"patternProperties": {"a": INTEGER, "b": {"minimum": 3}}}, {"ab": 3}, NONE, {"ab": 2}),
    "multipleOf": ({"type": "number", "multipleOf": 0.07}, 0.14, "a", 0.1),
    "annotations": (INTEGER | {"deprecated": True, "format": "int9", "title": None, "examples": 1}, 1, "a", NONE),
    "keywords as names": (closed(title=INTEGER, id=INTEGER, type=INTEGER), {"title": 1, "id": 2, "type": 3}, {}, NONE),
    "anchor as id": (
        {"$id": "#user"} | closed(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": INTEGER}},
        {"a": 1},
        {},
        NONE,
    ),
    "any text as id": ({"$id": "my schema"} | INTEGER, 1, "a", NONE),
    "draft 3": ({"$schema": DRAFT(3), "properties": {"a": {"type": "any", "required": True}}}, {"a": 1}, {}, NONE),
    "draft 4": ({"$schema": DRAFT(4), "minimum": 1, "exclusiveMinimum": True}, 2, 1, NONE),
    "undeclared draft 4": ({"minimum": 1, "exclusiveMinimum": True}, 2, 1, NONE),
    "undeclared tuple": ({"items": [INTEGER, {"$ref": "#/items/0"}], "additionalItems": False}, [1, 2], [1, ""], NONE),
    "siblings in draft 7": (
        {"$schema": DRAFT(7), "$ref": "#/definitions/a", "minimum": 5, "definitions": {"a": INTEGER}},
        *(1, "a", NONE),
    ),
    "recursion with siblings": (
        {"type": "object", "properties": {"a": {"$ref": "#", "required": ["b"]}, "b": INTEGER}},
        *({"a": {"b": 1}}, {"b": ""}, NONE),
    ),
    "unsatisfiable option": (
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": INTEGER | {"minimum": 2, "maximum": 1}}},
        *({}, {"a": 1}, NONE),
    ),
    "many combinations": (
        {"type": "object", "allOf": [{"anyOf": [{"required": [i + j]} for j in "abcdef"]} for i in "abcdefg"]},
        *({i + "a": 1 for i in "abcdefg"}, {}, {i + "a": 1 for i in "ag"}),
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schemas")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def rig(folder):
    return Rig(folder)


def fate(rig, schema, text):
    choice = rig.say(text, structured_outputs={"json": schema})
    return "forbidden" if choice is None else "reported" if choice.schema_error else "accepted"


@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_enforced_or_checked(rig, name):
    schema, *values = CASES[name]
    for value, expected in zip(values, ("accepted", "forbidden", "reported"), strict=True):
        if value is not NONE:
            assert fate(rig, schema, json.dumps(value)) == expected


def test_a_report_says_what_is_wrong_and_where(rig):
    schema = closed(tags=emitted(set[int]))
    choice = rig.say('{"tags": [1, 1]}', structured_outputs={"json": schema})
    assert choice.schema_error == "the reply does not satisfy its schema: the value has non-unique elements (at /tags)"
    tools = [{"function": {"name": "f", "parameters": schema}}]
    choice = rig.say('[{"name": "f", "arguments": {"tags": [1, 1]}}]', tools=tools, tool_choice="required")
    assert choice.schema_error.startswith("the call of f does not satisfy its schema")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "word"}}}, r'"word" is not allowed here \(at /properties/a/type\)'),
        ({"minimum": "3"}, r'"3" is not of type "number" \(at /minimum\)'),
        ({"pattern": "("}, r'"\(" is not a "regex"'),
        ({"$ref": "#/$defs/a"}, r"the \$ref '#/\$defs/a' points to nothing"),
        ("[]", "must be an object"),
        ({"$ref": "#"}, "no value can satisfy it"),
        (closed(next={"$ref": "#"}), "no value can satisfy it: required property 'next'"),
        ({"type": "string", "minLength": 5, "maxLength": 2}, r"minLength \(5\) is greater than maxLength \(2\)"),
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "pattern, format and length exclude each other"),
        ({"oneOf": [INTEGER, INTEGER]}, "no value can satisfy it"),
        ({"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, "no value can satisfy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_or_unsatisfiable_schema_is_refused_in_the_users_words(rig, schema, cause):
    with pytest.raises(RequestError, match=cause):
        rig.start(structured_outputs={"json": schema})


def test_a_reference_is_never_fetched(rig, tmp_path):
    asked = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    (tmp_path / "a.json").write_text(json.dumps(INTEGER))
    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.json"
        for address in (url, (tmp_path / "a.json").as_uri()):
            with pytest.raises(RequestError, match="may only point inside the schema"):
                rig.start(structured_outputs={"json": {"$ref": address}})
        assert fate(rig, {"$schema": url, "$id": url} | INTEGER, "1") == "accepted"
        server.shutdown()
    assert not asked


def test_a_long_chain_of_references_is_served_or_refused_but_kills_nothing(rig):
    definitions = {str(number): {"items": {"$ref": f"#/$defs/{number + 1}"}} for number in range(3000)}
    assert fate(rig, {"$ref": "#/$defs/0", "$defs": definitions | {"3000": INTEGER}}, "[[]]") == "accepted"


def test_a_check_that_takes_too_long_is_ended_and_reported(rig, monkeypatch):
    monkeypatch.setattr(constraints, "SLOW_CPU_SECONDS", 0.1)
    schema = {"type": "string", "allOf": [{"pattern": rf"^(a*)*\1b{{{count}}}$|a"} for count in range(1, 200)]}
    choice = rig.say(json.dumps("a" * 16), structured_outputs={"json": schema})
    assert "could not be checked against its schema: it takes too much time" in choice.schema_error
    assert fate(rig, {"uniqueItems": True}, "[1, 1]") == "reported"


@pytest.mark.parametrize("kind", [Relax, Validate])
def test_any_number_of_hostile_schemas_leave_room_for_an_ordinary_one(rig, monkeypatch, kind):
    run, finish, overrun = sandbox.run, threading.Event(), []
    quick = grammars.QUICK_SECONDS if kind is Relax else constraints.QUICK_CPU_SECONDS

    def hostile(job, seconds):
        if not (isinstance(job, kind) and "hostile" in job.schema):
            return run(job, seconds)
        if seconds <= quick:
            overrun.append(job)
            return Finding("too slow", too_complex=True, cpu_seconds=seconds)
        assert finish.wait(60)
        return run(job, seconds)

    monkeypatch.setattr(sandbox, "run", hostile)
    with ThreadPoolExecutor(20) as pool:
        slow = [pool.submit(fate, rig, INTEGER | {"title": f"hostile {kind} {n}"}, "1") for n in range(20)]
        until(lambda: len(overrun) == 20)
        assert fate(rig, INTEGER | {"title": f"ordinary {kind}"}, "1") == "accepted"
        assert not any(future.done() for future in slow)
        finish.set()
        assert {future.result() for future in slow} == {"accepted"}


def test_schemas_that_overrun_all_their_time_are_refused(rig, monkeypatch):
    monkeypatch.setattr(grammars, "QUICK_SECONDS", 0.01)
    monkeypatch.setattr(grammars, "SLOW_SECONDS", 0.02)
    with pytest.raises(RequestError, match="take too long to compile"):
        rig.start(structured_outputs={"json": closed(**{f"key {number}": INTEGER for number in range(9000)})})


def test_a_slow_check_holds_up_no_other_request(folder, monkeypatch):
    run, entered, finish = sandbox.run, threading.Event(), threading.Event()

    def held(job, seconds):
        if isinstance(job, Validate) and "slow" in job.schema:
            entered.set()
            assert finish.wait(60)
        return run(job, seconds)

    monkeypatch.setattr(sandbox, "run", held)
    with scripted(folder) as server, ThreadPoolExecutor() as pool:
        server.say("[1, 1]")
        slow = pool.submit(server.complete, "x", n=20, guided_json={"title": "slow", "uniqueItems": True})
        until(entered.is_set)
        assert server.complete("x", guided_json={"type": "array"})["choices"][0]["finish_reason"] == "stop"
        assert not slow.done()
        finish.set()
        assert all("non-unique" in choice["schema_error"] for choice in slow.result()["choices"])


@pytest.mark.parametrize("style", [{"indent": 2}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}, {}])
def test_ordinary_layouts_of_json_are_allowed(rig, style):
    value = {"a": [1.25e-07, 2**127, {}], "digits": "1" * 99 + ", " + "2" * 99, "blanks": " " * 200}
    for _ in range(13):
        value = {"a": value}
    text = json.dumps(value, **style)
    assert (
        fate(rig, {"type": "object"}, text) == fate(rig, {"type": "object"}, text.replace("\n", "\r\n")) == "accepted"
    )


@pytest.mark.parametrize("liked", [" ", "\n", "\t", " \n\t\r", "0", "9", "0.e", "1234567890"], ids=repr)
@pytest.mark.parametrize(
    "schema",
    [
        closed(a=INTEGER, b={"type": "number"}),
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {"type": "integer", "minimum": 1, "multipleOf": 7},
        {"type": "string", "format": "date-time"},
    ],
    ids=["object", "positive", "multiple", "date-time"],
)
def test_a_model_that_prefers_blanks_or_digits_comes_to_an_end(rig, schema, liked):
    choice = rig.prefer(liked, structured_outputs={"json": schema})
    assert len(choice.tokens) < 500 and choice.schema_error is None


def test_an_optional_property_that_could_never_be_finished_cannot_be_begun(rig):
    schema = {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/a"}},
        "$defs": {"a": closed(a={"$ref": "#/$defs/a"})},
    }
    assert rig.say('{"a": {', end=False, structured_outputs={"json": schema}) is None
    assert fate(rig, schema, "{}") == "accepted"
