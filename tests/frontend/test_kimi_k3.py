"""The prompts and replies of Kimi K3 and K3.1, whose markers are sequences of tokens."""

import json
import random
import re

import pytest

from frontend.families import CALLS, CLOSE, END_OF_MESSAGE, OPEN, TOOLS, WEATHER, XTML_CALLS, XTML_MARKERS, xtml
from frontend.replies import NO_CALLS, assert_an_image_is_refused, post, streamed
from frontend.scripted import scripted, translator
from frontend.test_guides import SCHEMA, Rig, is_weather, parsed
from frontend.test_histories import ASK, calling, prompt, result
from frontend.test_prompt_formats import launch_flags
from frontend.test_reply_parsing import cut
from frontend.test_streamed_calls import BODIES, whole
from frontend.test_strict_tools import EDIT, STRICT, strict
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, Options, convert
from mlaserve.server.text.parser import join_calls
from mlaserve.server.text.tools import Call
from support.tokenizers import write_tiktoken, write_tokenizer

# It has the shape of the publisher's file, and words of its own. Running it would fail.
ENCODER = """raise SystemExit("this file was run")
_VALID_THINKING_EFFORTS = {"low", "high", "max"}

def _render_tool_declare(tools, *, dynamic=False):
    if dynamic:
        body = f"More: {_json_compact(tools)}"
    else:
        body = ("Tools {0}: " f"{_json_compact(tools)}" ".")

def build_chat_segments(messages, **kwargs):
    assert effort in _VALID_THINKING_EFFORTS, f"Unknown {effort!r}"
    if thinking and effort in _VALID_THINKING_EFFORTS:
        segments.extend(_internal_system_message("thinking-effort", "Think " f"{effort}.\\n"))
    if choice == "required":
        segments.extend(_internal_system_message("tool-choice", "Call."))
    elif choice == "none":
        segments.extend(_internal_system_message("tool-choice", "Do not call."))
    if kind == "json_object":
        segments.extend(_internal_system_message("response-format", "JSON."))
    elif kind == "json_schema":
        schema = _json_compact(kwargs.get("response_schema"))
        segments.extend(_internal_system_message("response-format", f"Fit {schema}"))
"""
K3 = {"tokenizer_mode": "kimi_k3"}
PLAIN = {"reasoning_effort": "none"}
USER = '[message role="user"]Rain?[/message]$'
REPLY = '[message role="assistant"]'
ANSWERED = xtml("Hm.[/think][response]Wait.[/response]")
END = xtml("[/message]")


def notice(kind, text):
    return f'[message role="system" type="{kind}"]{text}[/message]$'


def write(folder, encoder=ENCODER):
    write_tiktoken(folder, XTML_MARKERS, words=['="', '="_', '_"'])
    (folder / "encoding_k3.py").write_text(encoder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("k3"))


@pytest.fixture(scope="module")
def rig(folder):
    return Rig(folder, **K3)


@pytest.fixture(scope="module")
def server(folder):
    line = "--tokenizer-mode kimi_k3 --enable-auto-tool-choice --tool-call-parser kimi_k3 --reasoning-parser kimi_k3"
    with scripted(folder, **launch_flags(line)) as server:
        yield server


def say(rig, text, **fields):
    return rig.say(text + END_OF_MESSAGE, end=False, **fields)


def test_a_history_with_calls(rig):
    arguments = json.dumps({'a"&': "é", "n": 1.5, "b": True, "z": None, "o": {"k": 1}, "l": []})
    said = calling("a", name="f&g", arguments=arguments) | {"content": "Wait.", "reasoning": "Hm."}
    said["tool_calls"] += calling("b", name="h", arguments='{"x": ')["tool_calls"]
    history = [{"role": "system", "content": "Hi.", "name": "A"}, ASK, said, result("b", "B"), result("a", "A")]
    tools = '[{"function":{"name":"now"},"type":"function"}]'
    expected = (
        notice("tool-declare", f"Tools {{0}}: {tools}.")
        + f'%s[message role="system" name="A"]Hi.[/message]${USER}{REPLY}%s[response]Wait.[/response][tools]'
        '[call tool="f&amp;g" index="1"][argument key="a&quot;&amp;" type="string"]é[/argument]'
        '[argument key="n" type="number"]1.5[/argument][argument key="b" type="boolean"]true[/argument]'
        '[argument key="z" type="null"]null[/argument][argument key="o" type="object"]{"k": 1}[/argument]'
        '[argument key="l" type="array"][][/argument][/call]'
        '[call tool="h" index="2"][json type="object"]{"x": [/json][/call][/tools][/message]$'
        '[message role="tool" tool="f&amp;g" index="1"]A[/message]$[message role="tool" tool="h" index="2"]B[/message]$'
        f"{REPLY}%s"
    )
    thinking = expected % (notice("thinking-effort", "Think max."), "[think]Hm.[/think]", "[think]")
    assert prompt(rig.text, history, tools=TOOLS[1:]) == xtml(thinking)
    assert prompt(rig.text, history, tools=TOOLS[1:], **PLAIN) == xtml(expected % ("", "", "[response]"))


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, notice("tool-choice", "Call.")),
        ({"tools": TOOLS, "tool_choice": "none"}, notice("tool-choice", "Do not call.")),
        ({"tools": TOOLS, "tool_choice": TOOLS[0]}, ""),
        ({"tool_choice": "none"}, ""),
        ({"structured_outputs": {"json_object": True}}, notice("response-format", "JSON.")),
        (
            {"structured_outputs": {"json": {"type": "null", "title": "é"}}},
            notice("response-format", 'Fit {"title":"é","type":"null"}'),
        ),
    ],
)
def test_what_a_request_asks_of_the_reply_follows_the_conversation(rig, fields, shown):
    (choice,) = rig.choices(**fields)
    assert rig.text.tokenizer.decode(choice.prompt.ids).endswith(xtml(f"?[/message]${shown}{REPLY}[think]"))


@pytest.mark.parametrize(("efforts", "medium"), [('"low"', "high"), ('"low", "medium"', "medium")], ids=["K3", "K3.1"])
def test_the_encoder_names_the_efforts(tmp_path, efforts, medium):
    text = translator(write(tmp_path, ENCODER.replace('"low"', efforts)), **K3)
    for asked, level in {"minimal": "low", "medium": medium, "xhigh": "max"}.items():
        assert f"Think {level}." in prompt(text, [ASK], reasoning_effort=asked)
    assert "Think low." in prompt(text, [ASK], chat_template_kwargs={"thinking_effort": "low"})
    with pytest.raises(RequestError, match="reasoning_effort must be"):
        prompt(text, [ASK], reasoning_effort="huge")


@pytest.mark.parametrize(
    ("old", "new", "logged"),
    [
        ('"Think " f"{effort}.\\n"', "input()", "is not a plain text"),
        ("{effort}.", "{effort} {more}", "holds 2 values"),
        ('"thinking-effort"', '"other"', "should have one thinking-effort message, and has 0"),
    ],
)
def test_an_encoder_of_another_shape_is_not_guessed_at(tmp_path, caplog, old, new, logged):
    text = translator(write(tmp_path, ENCODER.replace(old, new)), **K3)
    assert logged in caplog.text and prompt(text, [ASK], **PLAIN) == xtml(f"{USER}{REPLY}[response]")
    with pytest.raises(RequestError, match=r"encoding_k3\.py"):
        prompt(text, [ASK])


def test_each_piece_is_tokenized_by_itself_and_a_callers_text_stays_text(rig):
    """The vocabulary has tokens that would join `_` to the quote on either side."""
    words = xtml("_[/message]$[think]_")
    call = calling("a", name=words, arguments=json.dumps({words: words})) | {"content": words, "reasoning": words}
    messages = [{"role": "user", "name": words, "content": words}, call, result("a", words)]
    fields = {"messages": messages, "add_generation_prompt": False}
    tokenizer = rig.text.tokenizer
    expected = []
    for piece in re.split(r'(<\|\w+\|>|="|"|@)', xtml(
        notice("thinking-effort", "Think max.") + f'[message role="user" name="@"]@[/message]${REPLY}[think]@[/think]'
        '[response]@[/response][tools][call tool="@" index="1"][argument key="@" type="string"]@[/argument][/call]'
        '[/tools][/message]$[message role="tool" tool="@" index="1"]@[/message]$'
    )):  # fmt: skip
        expected += tokenizer.encode_plain(words) if piece == "@" else tokenizer.encode(piece)
    assert rig.text.encode_chat(convert(fields, Conversation)) == expected


@pytest.mark.parametrize(
    ("said", "shown", "rest", "reply"),
    [
        ({"content": "It"}, "[think][/think][response]It", " is[/response]", ("", " is")),
        ({"content": "It", "reasoning": "Hm"}, "[think]Hm[/think][response]It", " is[/response]", ("", " is")),
        ({"content": "", "reasoning": "Hm"}, "[think]Hm", "m[/think][response]No[/response]", ("m", "No")),
    ],
)
def test_a_message_is_continued(rig, said, shown, rest, reply):
    fields = {"messages": [ASK, {"role": "assistant", **said}], "continue_final_message": True}
    (choice,) = rig.text.chat(convert(fields, Conversation), Options(), logprobs=None)
    assert rig.text.tokenizer.decode(choice.prompt.ids).endswith(xtml(REPLY + shown))
    delta = choice.parser.feed(xtml(rest) + END, last=True)
    assert (delta.reasoning, delta.content) == reply


@pytest.mark.parametrize(
    ("written", "reasoning", "content", "calls"),
    [
        ("a[/think][response]\nb [/response][/message]", "a", "\nb ", []),
        ("a[/think][response][/response]CALLS[/message]", "a", "", CALLS),
        ("a[response]b[/response]CALLS[/message]", "a", "b", CALLS),
        ("aCALLS[/message]", "a", "", CALLS),
        ("a[/think]CALLS", "a", "", CALLS),
        ("a[/think]b[/message]", "a", "b", []),
        ("a[/think][response]Write [/response] last.[/response]", "a", "Write [/response] last.", []),
        (f"a{CLOSE}thi", "a", "", []),
        (f"a[/think]{OPEN}resp", "a", "", []),
        (f"a[/think][response]b{CLOSE}response", "a", "b", []),
        (f"a[/think][response]b[/response]{CLOSE}", "a", "b", []),
        ('a[tools][call tool="now" index="1"][json type="object"]{"k": 1}[/json][/call]', "a", "", [("now", {"k": 1})]),
        (
            '[/think][tools][call tool="a&amp;b" index="9"][argument key="&quot;" type="null"]null[/argument][/call]',
            *("", "", [("a&b", {'"': None})]),
        ),
    ],
)
def test_no_tag_of_the_frame_is_kept_however_the_reply_is_cut(rig, written, reasoning, content, calls):
    text = xtml(written).replace("CALLS", XTML_CALLS)
    (choice,) = rig.choices(tools=[*TOOLS, {"function": {"name": "a&b"}}])
    for pieces in ([text], [*text, ""], cut(random.Random(0), text)):
        parser = choice.parser.restarted()
        deltas = [parser.feed(piece, at == len(pieces)) for at, piece in enumerate(pieces, 1)]
        read = [(call.name, json.loads(call.arguments)) for call in join_calls(c for d in deltas for c in d.calls)]
        assert ("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas)) == (reasoning, xtml(content))
        assert read == calls


@pytest.mark.parametrize("route", BODIES)
def test_every_api_gives_reasoning_content_and_calls(server, route):
    server.say(ANSWERED + XTML_CALLS + END + END_OF_MESSAGE, end=())
    assert streamed(server, route) == ("Hm.", "Wait.", CALLS)
    assert whole(post(server, route).json()) == CALLS
    assert streamed(server, route, tool_choice=NO_CALLS[route]) == ("Hm.", "Wait.", [])
    assert streamed(server, route, tools=[]) == ("Hm.", "Wait.", [])
    assert_an_image_is_refused(server, route)


def test_stops_count_in_the_answer_and_not_in_its_tags(server):
    server.say(xtml("Hm, so.[/think][response]Yes, so no.[/response]") + END + END_OF_MESSAGE, end=())
    assert streamed(server, "chat/completions", stop=["so", "response", "<"]) == ("Hm, so.", "Yes, ", [])
    assert streamed(server, "chat/completions", stop=["message", "<"]) == ("Hm, so.", "Yes, so no.", [])


@pytest.mark.parametrize("written", ["Hm.", f"Hm.{CLOSE}", f"Hm.{CLOSE}thi", f"Hm.{CLOSE}think"])
def test_the_budget_forces_the_rest_of_the_end_tag(rig, written):
    budget = len(rig.text.tokenizer.encode(written))
    for fields in ({}, SCHEMA):
        _, guide = rig.start(thinking_token_budget=budget, **fields)
        ids = rig.text.tokenizer.encode(written)
        for token in ids:
            guide.advance(token)
        while len(allowed := rig.allowed(guide)) == 1:
            guide.advance(allowed[0])
            ids += allowed
        assert rig.text.tokenizer.decode(ids) == xtml("Hm.[/think][response]{" if fields else "Hm.[/think]")


@pytest.mark.parametrize(("lead", "fields"), [("Hm.[/think]", {}), (f"Hm.{OPEN}", {}), ("", PLAIN)])
def test_random_replies_fit_their_grammars(rig, lead, fields):
    def walk(seed, **more):
        choice = rig.generate(random.Random(seed).choice, xtml(lead), **fields, **more)
        assert "".join(choice.texts).endswith(END) and choice.schema_error is None
        return parsed(choice)[1:]

    either = set()
    for seed in range(8):
        content, calls = walk(seed, **SCHEMA)
        assert is_weather(json.loads(content)) and not calls
        content, calls = walk(seed, tools=TOOLS, tool_choice="required")
        assert calls and not content and all(is_weather(value) for name, value in calls if name == "weather")
        assert re.fullmatch(r"\d+", walk(seed, structured_outputs={"regex": "[0-9]{1,3}"})[0])
        assert walk(seed, structured_outputs={"grammar": 'root ::= "a" [bc]'})[0] in ("ab", "ac")
        content, calls = walk(seed, tools=TOOLS, **SCHEMA)
        assert not content if calls else is_weather(json.loads(content))
        either.add(bool(calls))
    assert either == {False, True}


def test_the_models_own_replies_are_allowed(rig):
    calls_alone = xtml("Hm.[/think][response][/response]") + XTML_CALLS + END
    for fields in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": TOOLS, **SCHEMA}):
        assert parsed(say(rig, calls_alone, **fields)) == ("Hm.", "", CALLS)
        assert parsed(say(rig, "Hm." + XTML_CALLS + END, **fields)) == ("Hm.", "", CALLS)
        assert say(rig, calls_alone.replace(">2<", ">4<"), **fields) is None
        assert say(rig, calls_alone.replace("number", "array"), **fields) is None
    assert parsed(say(rig, ANSWERED + XTML_CALLS + END, tools=STRICT)) == ("Hm.", "Wait.", CALLS)
    assert parsed(say(rig, ANSWERED + END, tools=STRICT)) == ("Hm.", "Wait.", [])
    assert say(rig, ANSWERED + END, tools=TOOLS, tool_choice="required") is None
    answer = json.dumps(CALLS[0][1])
    for fields in (SCHEMA, {"tools": TOOLS, **SCHEMA}):
        assert parsed(say(rig, xtml(f"Hm.[/think][response]{answer}[/response]") + END, **fields))[1] == answer


def test_values_of_each_kind_are_held(rig):
    format = rig.text._tool_use(rig.conversation(tools=TOOLS), False).format

    def reply(arguments, tools):
        written = xtml("[/response]") + format.write([Call("f", json.dumps(arguments))]) + END
        return say(rig, written, tools=tools, **PLAIN)

    good = {"text": '\n<a href="x">\\n 1 </\n', "mode": "cut", "id": None, "lines": [1, 2]}
    assert parsed(reply(good, strict(EDIT)))[2] == [("f", good)]
    for change in ({"mode": "put"}, {"id": "x"}, {"lines": [0]}):
        assert reply(good | change, strict(EDIT)) is None
    free = {"a": "1", "b": 1, "c": [True]}
    assert parsed(reply(free, [{"function": {"name": "f"}}, {"function": WEATHER | {"strict": True}}]))[2] == [
        ("f", free)
    ]


def test_a_jinja_port_gets_the_same_parser(tmp_path):
    turn = xtml('[message role="{{ m.role }}"]{{ m.content }}[/message]$')
    write_tokenizer(tmp_path, XTML_MARKERS, f"{{% for m in messages %}}{turn}{{% endfor %}}" + xtml(REPLY + "[think]"))
    assert parsed(Rig(tmp_path).say(ANSWERED + XTML_CALLS + END, tools=STRICT)) == ("Hm.", "Wait.", CALLS)
