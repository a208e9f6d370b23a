"""Small bodies that ask for much: each costly part is done once, and has a limit."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from frontend.families import FAMILIES
from frontend.scripted import events, scripted, until
from frontend.test_guides import Rig
from frontend.test_http import CHAT, COMPLETIONS, HELLO, refusal
from mlaserve.server.api import completion_reply, replies
from mlaserve.server.ipc.messages import Constraint, Output, Sampling, Start, TokenLogprob
from mlaserve.server.scheduler import guides
from mlaserve.server.text import compiler, grammars, submissions
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.schemas import sandbox
from support.tokenizers import write_tokenizer

SCHEMA = {"type": "object", "properties": {f"field_{i}": {"enum": [i], "title": "x" * 40} for i in range(1300)}}
INTERNAL = re.compile(r"(?i)lexe[rm]|parser|fuel|row has|NoExt|verbose|registry|coerce|%json|start:|\n|⟦")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_tokenizer(folder, FAMILIES["kimi_k2"].markers, FAMILIES["kimi_k2"].template)
    return folder


@pytest.fixture
def server(folder):
    with scripted(folder) as server:
        server.say("ok")
        yield server


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 20}, {"echo": True, "logprobs": 20}], ids=str)
def test_each_prompt_is_scored_and_rendered_once_for_all_its_choices(server, monkeypatch, fields):
    server.engine.logprob = lambda token: TokenLogprob(-token, 1, [token], [-token])
    rendered = counted(monkeypatch, completion_reply if "echo" in fields else replies, "ranked")
    prompts = [[7] * 300, [8] * 200]
    choices = server.complete(prompts, n=128, max_tokens=1, **fields)["choices"]
    scored = [submit.id for submit in server.engine.submits if submit.sampling.prompt_logprobs is not None]
    assert scored == [0, 128] and 498 <= len(rendered) <= 500 + 256 == 500 + len(choices)
    for choice in choices:
        token, *rest = prompts[choice["index"] // 128]
        if "echo" in fields:
            assert choice["logprobs"]["token_logprobs"][:-1] == [None] + [-token] * len(rest)
        else:
            assert [entry and entry[str(token)]["logprob"] for entry in choice["prompt_logprobs"]] == [None] + [
                -token
            ] * len(rest)


def test_a_streamed_choice_waits_for_the_scores_of_its_prompt(server):
    server.say("", end=())
    score = TokenLogprob(-2.0, 1, [7], [-2.0])
    with ThreadPoolExecutor() as pool:
        body = {"prompt": [7, 7], "n": 2, "echo": True, "logprobs": 0, "stream": True}
        asked = pool.submit(server.post, COMPLETIONS, body)
        until(lambda: len(server.engine.submits) == 2)
        server.engine.emit(Output(1, [9], None, [score], Start(0, 0.0, None)))
        server.engine.emit(Output(1, [9], "length", [score]))
        server.engine.emit(Output(0, [9], None, [score], Start(0, 0.0, [score])), running=1)
        until(lambda: server.metric("num_requests_running"))
        server.engine.emit(Output(0, [9], "length", [score]))
        entries = [event["choices"][0] for event in events(asked.result())]
    for index in (0, 1):
        own = [
            (entry["logprobs"]["token_logprobs"], entry["finish_reason"])
            for entry in entries
            if entry["index"] == index
        ]
        assert own == [([None, -2, -2], None), ([-2], "length")]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": [5] * 2000, "n": 128, "prompt_logprobs": 20}),
        (COMPLETIONS, {"prompt": [[5] * 1000] * 2, "n": 128, "echo": True, "logprobs": 20, "stream": True}),
        (COMPLETIONS, {"prompt": [5], "n": 128, "logprobs": 20, "max_tokens": 2000}),
        (CHAT, {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "max_completion_tokens": 2000}),
    ],
)
def test_a_reply_past_the_limit_is_refused_before_the_engine(server, path, fields):
    assert "more than the limit of 4194304" in refusal(server.post(path, fields)) and not server.engine.commands


def test_a_reply_of_open_length_is_stopped_at_the_limit_but_a_stream_is_not(server, monkeypatch):
    monkeypatch.setattr(submissions, "MAX_REPLY_LOGPROBS", 20)
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 1}
    assert server.post(CHAT, body).status_code == 200
    server.say("x" * 30)
    assert "22 logprobs" in refusal(server.post(CHAT, body)) and server.engine.aborted == [1]
    assert len(events(server.post(CHAT, body | {"stream": True}))) == 31


@pytest.mark.parametrize(("most", "allowed", "refused"), [(20, 20, -1), (0, 0, 1), (50, 50, 51), (-1, -1, -2)])
def test_max_logprobs_bounds_every_field(folder, most, allowed, refused):
    with scripted(folder, engine={"max_logprobs": most}) as server:
        server.say("ok")
        for path, name in [(COMPLETIONS, "logprobs"), (CHAT, "top_logprobs"), (CHAT, "prompt_logprobs")]:
            body = {"prompt": "x", "messages": HELLO, "logprobs": True, "max_tokens": 3}
            assert server.post(path, body | {name: allowed}).status_code == 200
            sampling = server.engine.submits[-1].sampling
            assert getattr(sampling, name.removeprefix("top_")) == (331 if allowed == -1 else allowed)
            assert refusal(server.post(path, body | {name: refused})).startswith(name)
        assert len(events(server.post(COMPLETIONS, {"prompt": "x", "logprobs": allowed, "stream": True}))) == 3


def test_a_long_prompt_and_a_large_schema_are_sent_and_checked_once(server, monkeypatch):
    checks = counted(monkeypatch, grammars.Checker, "_prepare")
    for _ in range(2):
        server.complete([5] * 5000, n=128, guided_json=SCHEMA)
    sent = len(msgspec.msgpack.encode(server.engine.submits))
    assert len(checks) == 1 and sent < 2 * 1.5 * len(json.dumps(SCHEMA))


def test_the_engine_compiles_a_grammar_once_and_its_requests_do_not_share_their_state(folder, monkeypatch):
    rig, compiles = Rig(folder), counted(monkeypatch, guides, "new_matcher")
    started = [rig.start(structured_outputs={"choice": ["ab", "cd"]})[1] for _ in range(3)]
    a, b, c, d = rig.text.tokenizer.encode("abcd")
    started[0].advance(a)
    started[1].advance(c)
    assert len(compiles) == 1 and [rig.allowed(guide) for guide in started] == [[b], [d], [a, c]]


def test_the_cache_of_grammars_is_bounded_by_count_and_size():
    cache, built = compiler.Compiler(), []
    for size, count in ((1, compiler.CACHED_GRAMMARS), (2**20, 4)):
        built.clear()
        for key in [*range(count), 0, count, 0, 1]:
            cache.submit((size, key), size, lambda key=key: built.append(key)).result()
        assert built == [*range(count + 1), 1]


def test_many_slow_compiles_hold_up_neither_text_nor_a_small_grammar(server, monkeypatch):
    run, finish = sandbox.run, threading.Event()
    monkeypatch.setattr(
        sandbox, "run", lambda job, limit: (len(job.grammar) < 9000 or finish.wait(60)) and run(job, limit)
    )
    started = counted(monkeypatch, grammars.Checker, "start")
    with ThreadPoolExecutor(20) as pool:
        slow = [pool.submit(server.complete, "x", guided_regex=f"{i}{'a' * 9000}") for i in range(20)]
        until(lambda: len(started) == 20)
        assert server.complete("x" * 5000, guided_choice=["yes", "no"])["choices"][0]["text"] == "ok"
        assert not any(future.done() for future in slow)
        finish.set()


def test_a_tokenizer_that_was_named_at_the_start_is_not_loaded_by_a_request(folder, tmp_path, monkeypatch):
    loads, known = counted(monkeypatch, guides, "load_tokenizer"), guides.Guides(tmp_path, 331)
    known.load(folder).result()
    assert loads == [(folder,)]
    sampling = Sampling(max_tokens=1, constraint=Constraint(tokenizer=str(folder), grammar='start: "a"'))
    assert known.start(sampling).result().mask() and len(loads) == 1


@pytest.mark.parametrize("lead", ["", "<think>hm</think>"])
def test_thousands_of_labels_tools_and_alternatives_work(folder, lead):
    rig = Rig(folder, reasoning_parser="kimi_k2")
    labels = [f"label {number}" for number in range(2100)]
    for wanted in ({"choice": labels}, {"grammar": "start: " + " | ".join(map(json.dumps, labels))}):
        assert rig.walk(0, lead, structured_outputs=wanted)[1] in labels
    assert json.loads(rig.walk(0, lead, structured_outputs={"json": {"enum": labels}})[1]) in labels
    value = json.loads(
        rig.walk(0, lead + '{"field_1200":', structured_outputs={"json": SCHEMA | {"additionalProperties": False}})[1]
    )
    assert value["field_1200"] == 1200 and all(name == f"field_{number}" for name, number in value.items())
    schemas = [
        {"properties": {"k": {"const": i}}, "required": ["k"], "additionalProperties": False} for i in range(1024)
    ]
    tools = [{"function": {"name": f"tool_{i}", "parameters": schema}} for i, schema in enumerate(schemas)]
    calls = rig.walk(random.Random(lead).random(), lead, tools=tools, tool_choice="required")[2]
    assert calls and all(name == f"tool_{arguments['k']}" for name, arguments in calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_that_are_spread_over_several_grammars_are_all_held_to_their_schemas(tmp_path, monkeypatch, family):
    monkeypatch.setattr(grammars, "_KEYS_PER_GRAMMAR", 1)
    write_tokenizer(tmp_path, FAMILIES[family].markers, FAMILIES[family].template)
    rig, values = Rig(tmp_path), {"a": True, "ab": None, "b": [12, "x"]}
    tools = [{"function": {"name": name, "parameters": {"const": {name: value}}}} for name, value in values.items()]
    assert len(rig.start(tools=tools, tool_choice="required")[0].sampling.constraint.more_grammars) == 2
    calls = [call for seed in range(10) for call in rig.walk(seed, tools=tools, tool_choice="required")[2]]
    assert len(calls) > 10 and all(arguments == {name: values[name]} for name, arguments in calls)
    assert {name for name, _ in calls} == set(values)


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"regex": r"a\b"}, "word boundary"),
        ({"json": {"$ref": "urn:x"}}, "inside the schema"),
        ({"grammar": "start: <|nothing|>"}, r"unknown special token: .<\|nothing\|>.$"),
        ({"grammar": 'start: "a" ) "b"'}, "line 1, column 12"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause_in_plain_words(folder, wanted, cause):
    with pytest.raises(RequestError, match=cause) as refused:
        Rig(folder).start(structured_outputs=wanted)
    assert not INTERNAL.search(str(refused.value))


@pytest.mark.parametrize(
    ("limit", "grammar", "cause"),
    [
        ("max_items_in_row", 'start: "a" | start start', "too many alternatives"),
        ("step_max_items", 'start: "a" | start start', "too many alternatives"),
        ("step_lexer_fuel", "start: /.*a.{30}/", "too complex"),
        ("max_lexer_states", "start: /.*a.{30}/", "too complex"),
        ("initial_lexer_fuel", "start: /.*a.{30}/", "too complex"),
        ("max_grammar_size", "start: %json {}", "too many parts"),
        ("max_grammar_size", 'start: "secret"', "does not allow"),
    ],
)
def test_each_limit_of_llguidance_has_plain_words(limit, grammar, cause):
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    limits = LLParserLimits(verbose_errors=False, **{limit: 20})
    matcher = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0, limits=limits)
    for byte in b"a" * 50:
        matcher.compute_bitmask()
        matcher.consume_token(byte)
    words = compiler.explain(matcher.get_error())
    assert cause in words and not INTERNAL.search(words)


def test_priority_and_cache_salt_reach_the_engine(server, folder):
    assert "--scheduling-policy priority" in refusal(server.post(COMPLETIONS, {"prompt": "x", "priority": 1}))
    assert "cache_salt" in refusal(server.post(COMPLETIONS, {"prompt": "x", "cache_salt": ""}))
    with scripted(folder, engine={"scheduling_policy": "priority"}) as server:
        server.say("ok")
        for path, fanout in ((COMPLETIONS, 6), (CHAT, 3)):
            body = {"prompt": ["x", "y"], "messages": HELLO, "n": 3, "priority": -4, "cache_salt": "é"}
            assert server.post(path, body).status_code == 200
            sent = {(one.priority, one.cache_salt, one.fanout) for one in server.engine.submits[-fanout:]}
            assert sent == {(-4, "é", fanout)}
