"""Anthropic's Messages API, through its SDK, which is made to check every body and event against its own types."""

from itertools import groupby

import anthropic
import pytest

from frontend.agent_server import agent_server, markup, model, named_events
from frontend.families import CALLS, WEATHER
from frontend.scripted import until
from mlaserve.server.ipc.messages import Output, Start

ASK = [{"role": "user", "content": "Rain?"}]
TOOLS = [
    {"name": "weather", "description": "The forecast", "input_schema": WEATHER["parameters"]},
    {"name": "now", "input_schema": {"type": "object"}},
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CONTEXT = 4096
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("messages"), model={"max_position_embeddings": CONTEXT}) as server:
        server.anthropic = client(server)
        yield server


def client(server, **key):
    key = key or {"api_key": "none"}
    return anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=60, _strict_response_validation=True, **key)


def ask(server, stream=False, messages=ASK, **fields):
    fields = {"model": "tiny", "max_tokens": 1000, "messages": messages} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def post(server, **fields):
    return server.post("/v1/messages", {"model": "tiny", "max_tokens": 1000, "messages": ASK} | fields)


def prompt_for(server, **fields):
    server.say("Yes.")
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return server.prompt


def after_a_call(*results, arguments=None):
    call = {"type": "tool_use", "id": "toolu_1", "name": "now", "input": arguments or {}}
    results = [{"type": "tool_result", "tool_use_id": "toolu_1"} | result for result in results]
    return [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": results}]


@both_ways
def test_a_tool_loop_sends_thinking_calls_and_results_back(server, stream):
    turns = [f"<think>Hm é</think>Let me look.{markup(*CALLS)}", f"<think>Again</think>{markup(CALLS[1])}", "Dry."]
    messages = list(ASK)
    replies = []
    for said in turns:
        server.say(said)
        reply = ask(server, stream, messages, tools=TOOLS, system="Be brief.")
        replies.append(reply)
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": call.name.upper()} for call in calls]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]

    thinking, text, *calls = replies[0].content
    assert (thinking.thinking, text.text) == ("Hm é", "Let me look.")
    assert [(call.name, call.input) for call in calls] == CALLS
    assert len({calls[0].id, calls[1].id, replies[1].content[1].id}) == 3
    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    assert server.prompt.endswith(
        f"<|system|>Be brief.<|end|><|user|>Rain?<|end|><|assistant|>{turns[0]}<|end|>"
        f"<|tool|>WEATHER<|end|><|tool|>NOW<|end|><|assistant|>{turns[1]}<|end|><|tool|>NOW<|end|><|assistant|>"
    )


def test_the_sdks_own_tool_runner(server):
    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return f"sum {a + b}"

    with model(server, lambda prompt: "Five." if "<|tool|>sum 5" in prompt else markup(("add", {"a": 2, "b": 3}))):
        runner = server.anthropic.beta.messages.tool_runner(model="tiny", max_tokens=99, messages=ASK, tools=[add])
        assert runner.until_done().content[0].text == "Five."


def test_events_come_in_their_documented_order(server):
    server.say(f"<think>Hm</think>So.{markup(CALLS[0])}")
    events = named_events(post(server, tools=TOOLS, stream=True))
    steps = [(event.get("index"), event.get("delta", {}).get("type") or event["type"]) for event in events]
    assert [step for step, _ in groupby(steps)] == [
        (None, "message_start"),
        (None, "ping"),
        *[(0, kind) for kind in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")],
        *[(1, kind) for kind in ("content_block_start", "text_delta", "content_block_stop")],
        *[(2, kind) for kind in ("content_block_start", "input_json_delta", "content_block_stop")],
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    starts = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    assert (starts[0]["thinking"], starts[1]["text"], starts[2]["name"], starts[2]["input"]) == ("", "", "weather", {})


def test_chat_and_messages_make_the_same_prompt_which_count_tokens_measures(server):
    server.say("Yes.")
    functions = [{"function": WEATHER}]
    server.post("/v1/chat/completions", {"messages": [{"role": "system", "content": "Hi"}, *ASK], "tools": functions})
    expected = server.engine.submits[-1].prompt
    fields = {"model": "tiny", "messages": ASK, "system": [{"type": "text", "text": "Hi"}], "tools": TOOLS[:1]}
    ask(server, **fields)
    assert server.engine.submits[-1].prompt == expected
    assert server.anthropic.messages.count_tokens(**fields).input_tokens == len(expected)


@both_ways
def test_usage_splits_the_prompt_into_cached_and_new_tokens(server, stream, monkeypatch):
    emit = server.engine.emit
    cached = Start(4, 0.0, None)
    monkeypatch.setattr(server.engine, "emit", lambda one: emit(Output(one.id, one.tokens, one.finish, None, cached)))
    server.say("<think>ab</think>c")
    usage = ask(server, stream).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (4, len(server.engine.submits[-1].prompt) - 4)
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (6, 4)


@both_ways
@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "abcdef", "end_turn", None),
        ({"max_tokens": 2}, "ab", "max_tokens", None),
        ({"stop_sequences": ["x", "cd"]}, "ab", "stop_sequence", "cd"),
        (
            {"messages": [{"role": "user", "content": "x" * (CONTEXT - 6)}]},
            "abc",
            "model_context_window_exceeded",
            None,
        ),
    ],
)
def test_stop_reasons(server, stream, fields, text, reason, sequence):
    server.say("abcdef")
    reply = ask(server, stream, **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


def test_omitted_thinking_comes_back_through_its_signature(server):
    server.say("<think>Secret é</think>Yes.")
    reply = ask(server, True, thinking={"type": "adaptive", "display": "omitted"})
    assert reply.content[0].thinking == ""
    ask(server, messages=[*ASK, {"role": "assistant", "content": reply.content}, *ASK])
    assert "<|assistant|><think>Secret é</think>Yes.<|end|>" in server.prompt


def test_thinking_and_sampling_fields_reach_the_engine(server):
    assert prompt_for(server, thinking={"type": "disabled"}).endswith("<|assistant|></think>")
    prompt_for(server, thinking={"type": "enabled", "budget_tokens": 100}, temperature=0.5, top_k=3, top_p=0.25)
    sampling = server.engine.submits[-1].sampling
    assert sampling.constraint.reasoning.budget == 100
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens) == (0.5, 3, 0.25, 1000)


def test_tool_choice_and_formats(server):
    server.say(markup(*CALLS))
    one = ask(server, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.name for block in one.content] == ["weather"]
    assert server.engine.submits[-1].sampling.constraint is None
    assert ask(server, tools=TOOLS, tool_choice={"type": "none"}).stop_reason == "end_turn"
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        assert ask(server, tools=TOOLS, tool_choice=choice).stop_reason == "tool_use"
        assert server.engine.submits[-1].sampling.constraint.grammar
    server.say('{"city": "Oslo", "days": 1}')
    ask(server, output_config={"format": {"type": "json_schema", "schema": WEATHER["parameters"]}})
    assert "city" in server.engine.submits[-1].sampling.constraint.grammar


@pytest.mark.parametrize(
    ("messages", "ending"),
    [
        ([*ASK, {"role": "assistant", "content": "It is"}], "<|assistant|>It is"),
        ([*ASK, {"role": "assistant", "content": []}], "Rain?<|end|><|assistant|>"),
        (
            [*ASK, {"role": "assistant", "content": "No"}, {"role": "user", "content": []}],
            "<|user|><|end|><|assistant|>",
        ),
        (after_a_call({}), "<|tool|><|end|><|assistant|>"),
        (after_a_call({"content": "no", "is_error": True}), "<|tool|>Error: no<|end|><|assistant|>"),
        (after_a_call({"content": "no", "status": "failed"}), "<|tool|>Error: no<|end|><|assistant|>"),
        (after_a_call({"content": [IMAGE]}), "takes only text.]<|end|><|assistant|>"),
        (
            [
                {
                    "role": "user",
                    "content": [{"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}],
                }
            ],
            "<|user|>T\nD<|end|><|assistant|>",
        ),
        (
            [*ASK, {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}, *ASK],
            "Rain?<|end|><|assistant|>",
        ),
    ],
)
def test_histories_that_clients_send(server, messages, ending):
    assert prompt_for(server, messages=messages).endswith(ending)


def test_what_is_meant_for_anthropics_servers_changes_no_prompt(server):
    cache = {"cache_control": {"type": "ephemeral"}}
    expected = prompt_for(server, system="Hi", tools=TOOLS)
    body = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: v=1;"},
            {"type": "text", "text": "Hi"} | cache,
        ],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Rain?"} | cache]}],
        "tools": [tool | cache for tool in TOOLS],
        "metadata": {"user_id": "a"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    server.anthropic.beta.messages.create(model="tiny", max_tokens=32000, betas=["any-2030-01-01"], **body)
    assert server.prompt == expected


def test_a_deferred_tool_is_shown_once_a_search_has_found_it(server):
    tools = [TOOLS[0] | {"defer_loading": True}, TOOLS[1]]
    assert "The forecast" not in prompt_for(server, tools=tools)
    found = after_a_call({"content": [{"type": "tool_reference", "tool_name": "weather"}]})
    assert "The forecast" in prompt_for(server, tools=tools, messages=found)


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "other"}, 404, "not_found_error", "other"),
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        ({"messages": [{"role": "user"}]}, 400, "invalid_request_error", "no content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "invalid_request_error", "only text"),
        ({"messages": after_a_call()[:2]}, 400, "invalid_request_error", "tool_result"),
        ({"messages": ASK * 16385}, 400, "invalid_request_error", "16384"),
        ({"system": "x" * CONTEXT}, 400, "invalid_request_error", f"tokens > {CONTEXT} maximum"),
        ({"system": "x" * 2**24}, 413, "request_too_large", "larger than the limit"),
        ({"max_tokens": 0}, 400, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": ["x"] * 257}, 400, "invalid_request_error", "stop_sequences"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "invalid_request_error", "web_search"),
        ({"tool_choice": {"type": "tool", "name": "now"}}, 400, "invalid_request_error", "not among the tools"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "invalid_request_error", "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, 400, "invalid_request_error", "context_management"),
    ],
)
def test_refusals_have_the_apis_shape_and_name_their_cause(server, fields, status, kind, words):
    response = post(server, stream=True, **fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]
    assert response.headers["request-id"]


def test_a_failure_in_a_stream_is_raised_and_a_closed_stream_is_aborted(server):
    server.say("ab", end=())
    with (
        pytest.raises(anthropic.APIStatusError, match="broken"),
        server.anthropic.messages.stream(model="tiny", max_tokens=9, messages=ASK) as events,
    ):
        server.engine.emit(Output(server.engine.submits[-1].id, [], "error", error="broken"))
        events.get_final_message()
    server.anthropic.messages.create(model="tiny", max_tokens=9, messages=ASK, stream=True).close()
    until(lambda: server.engine.submits[-1].id in server.engine.aborted)


def test_either_header_carries_the_key(tmp_path):
    both = {"auth_token": "secret", "default_headers": {"x-api-key": "placeholder"}}
    with agent_server(tmp_path, http={"api_key": ["secret"]}) as server:
        for key in ({"api_key": "secret"}, {"auth_token": "secret"}, both):
            assert client(server, **key).messages.count_tokens(model="tiny", messages=ASK).input_tokens
        assert [card.display_name for card in client(server, api_key="secret").models.list()] == ["tiny"]
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client(server, api_key="wrong").messages.count_tokens(model="tiny", messages=ASK)
    assert refusal.value.body["error"]["type"] == "authentication_error"
