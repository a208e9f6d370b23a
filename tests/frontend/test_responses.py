"""OpenAI's Responses API, through its SDK, which is made to check everything against its types, and its Agents SDK."""

import asyncio
import json
import random
from itertools import groupby, pairwise

import agents
import openai
import pytest

from frontend.agent_server import agent_server, markup, model, named_events
from frontend.families import CALLS, WEATHER
from mlaserve.server.api.responses.tools import CustomInput
from mlaserve.server.ipc.messages import Output, Start

ASK = [{"role": "user", "content": "Rain?"}]
TOOLS = [
    {"type": "function", "strict": False} | WEATHER,
    {"type": "function", "strict": False, "name": "now", "parameters": None},
]
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
CONTEXT = 4096
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("responses"), model={"max_position_embeddings": CONTEXT}) as server:
        server.client = server.client.with_options(_extra_kwargs={"_strict_response_validation": True})
        yield server


def ask(server, stream=False, input=ASK, **fields):
    if not stream:
        return server.client.responses.create(model="tiny", input=input, **fields)
    with server.client.responses.stream(model="tiny", input=input, **fields) as events:  # it checks their indices
        *_, last = events
    assert last.type == f"response.{last.response.status}"
    return last.response


def post(server, **fields):
    return server.post("/v1/responses", {"model": "tiny", "input": ASK} | fields)


def prompt_for(server, **fields):
    server.say("Yes.")
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return server.prompt


def after_a_call(output):
    call = {"type": "function_call", "call_id": "call_1", "name": "now", "arguments": "{}"}
    return [*ASK, call, {"type": "function_call_output", "call_id": "call_1", "output": output}]


@both_ways
def test_a_tool_loop_sends_reasoning_calls_and_results_back(server, stream):
    turns = [f"<think>Hm é</think>Let me look.{markup(*CALLS)}", f"<think>Again</think>{markup(CALLS[1])}", "Dry."]
    items = list(ASK)
    replies = []
    for said in turns:
        server.say(said)
        reply = ask(server, stream, items, tools=TOOLS, instructions="Be brief.")
        replies.append(reply)
        calls = [item for item in reply.output if item.type == "function_call"]
        items += reply.output
        items += [{"type": "function_call_output", "call_id": one.call_id, "output": one.name.upper()} for one in calls]

    reasoning, _, *calls = replies[0].output
    assert (reasoning.content[0].text, replies[0].output_text) == ("Hm é", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert len({calls[0].call_id, calls[1].call_id, replies[1].output[1].call_id}) == 3
    assert {item.status for reply in replies for item in (reply, *reply.output)} == {"completed"}
    assert server.prompt.endswith(
        f"<|system|>Be brief.<|end|><|user|>Rain?<|end|><|assistant|>{turns[0]}<|end|>"
        f"<|tool|>WEATHER<|end|><|tool|>NOW<|end|><|assistant|>{turns[1]}<|end|><|tool|>NOW<|end|><|assistant|>"
    )


@both_ways
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_runs_a_tool_loop(server, api, stream):
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return f"sum {a + b}"

    def reply_to(prompt):
        if "<|tool|>sum 9" in prompt:
            return "Nine."
        return "<think>Add.</think>" + markup(("add", {"a": 5, "b": 4} if "sum 5" in prompt else {"a": 2, "b": 3}))

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            agent = agents.Agent(name="adder", instructions="Add.", tools=[add], model=api("tiny", client))
            if not stream:
                return await agents.Runner.run(agent, "2 + 3 + 4?")
            result = agents.Runner.run_streamed(agent, "2 + 3 + 4?")
            assert [event async for event in result.stream_events()]
            return result

    with model(server, reply_to):
        result = asyncio.run(run())
    assert (result.final_output, result.context_wrapper.usage.requests) == ("Nine.", 3)
    if api is agents.OpenAIResponsesModel:
        assert server.prompt.count("<think>Add.</think>") == 2


def test_events_come_in_their_documented_order(server):
    server.say(f"<think>Hm</think>So.{markup(CALLS[0], ('patch', {'input': 'x'}))}")
    events = named_events(post(server, tools=[*TOOLS, PATCH], stream=True))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(index, text, has_part):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return [(index, kind) for kind in ("output_item.added", *inner, "output_item.done")]

    steps = [(event.get("output_index"), event["type"].removeprefix("response.")) for event in events]
    assert [step for step, _ in groupby(steps)] == [
        (None, "created"),
        (None, "in_progress"),
        *item(0, "reasoning_text", has_part=True),
        *item(1, "output_text", has_part=True),
        *item(2, "function_call_arguments", has_part=False),
        *item(3, "custom_tool_call_input", has_part=False),
        (None, "completed"),
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


def test_chat_and_responses_make_the_same_prompt_which_input_tokens_measures(server):
    server.say("Yes.")
    functions = [{"function": WEATHER | {"strict": False}}]
    server.post("/v1/chat/completions", {"messages": [{"role": "system", "content": "Hi"}, *ASK], "tools": functions})
    expected = server.engine.submits[-1].prompt
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]}
    for fields in ({"instructions": "Hi", "input": "Rain?"}, {"input": [developer, *ASK]}):
        ask(server, tools=TOOLS[:1], store=True, metadata={"a": "b"}, prompt_cache_key="k", **fields)
        assert server.engine.submits[-1].prompt == expected
        assert server.client.responses.input_tokens.count(tools=TOOLS[:1], **fields).input_tokens == len(expected)


@both_ways
def test_usage_counts_cached_and_reasoning_tokens(server, stream, monkeypatch):
    emit = server.engine.emit
    cached = Start(4, 0.0, None)
    monkeypatch.setattr(server.engine, "emit", lambda one: emit(Output(one.id, one.tokens, one.finish, None, cached)))
    server.say("<think>ab</think>c")
    usage = ask(server, stream).usage
    prompt = len(server.engine.submits[-1].prompt)
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 6, prompt + 6)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (4, 4)


@both_ways
def test_a_reply_that_is_cut_off_is_incomplete(server, stream):
    server.say("abcdef")
    reply = ask(server, stream, max_output_tokens=2)
    assert (reply.output_text, reply.status, reply.output[0].status) == ("ab", "incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"


@both_ways
def test_custom_tools_and_namespaces_are_plain_functions_to_the_model(server, stream):
    tools = [PATCH, {"type": "namespace", "name": "sky", "description": "Above", "tools": TOOLS[1:]}]
    source = 'print("é\\n")\n\t🙂'
    said = markup(("patch", json.dumps({"input": source}, ensure_ascii=False)), ("sky__now", {}))
    server.say(said)
    patch, now = ask(server, stream, tools=tools).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", source)
    assert (now.type, now.namespace, now.name) == ("function_call", "sky", "now")
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": now.call_id, "output": "noon"},
    ]
    ask(server, input=[*ASK, patch, now, *results], tools=tools)
    assert "start: A" in server.prompt and "Above" in server.prompt
    assert server.prompt.endswith(f"{said}<|end|><|tool|>done<|end|><|tool|>noon<|end|><|assistant|>")


def test_a_custom_tools_regex_is_enforced(server):
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]+|none"}}
    for text, status in (("12", "completed"), ("none", "completed"), ("12 none", "failed")):
        server.say(markup(("patch", {"input": text})))
        assert ask(server, tools=[digits]).status == status
    assert "[0-9]+" in server.engine.submits[-1].sampling.constraint.grammar


def test_a_custom_tools_input_is_the_same_however_its_arguments_are_cut():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('au"\\/\n\x00é🙂}', k=rng.randrange(12)))
        other = rng.choice([{}, {}, {"first": 1}])
        arguments = json.dumps(other | {"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        cuts = [0, *sorted(rng.choices(range(len(arguments)), k=rng.randrange(30))), None]
        reader = CustomInput()
        pieces = [reader.feed(arguments[start:end]) for start, end in pairwise(cuts)]
        assert "".join(pieces) + reader.finish(arguments) == text


def test_reasoning_comes_back_in_whichever_form_the_client_kept(server):
    server.say("<think>Hm é</think>Yes.")
    packed = ask(server, include=["reasoning.encrypted_content"]).output[0].encrypted_content
    for kept in ({"encrypted_content": packed}, {"summary": [{"type": "summary_text", "text": "Hm é"}]}):
        items = [*ASK, {"type": "reasoning"} | kept, {"role": "assistant", "content": "Yes."}, *ASK]
        assert "<|assistant|><think>Hm é</think>Yes.<|end|>" in prompt_for(server, input=items)
        assert "Hm" not in prompt_for(server, input=items, reasoning={"context": "current_turn"})
    assert prompt_for(server, reasoning={"effort": "none"}).endswith("<|assistant|></think>")


def test_tool_choice_and_formats(server):
    server.say(markup(*CALLS))
    assert [item.name for item in ask(server, tools=TOOLS, parallel_tool_calls=False).output] == ["weather"]
    assert server.engine.submits[-1].sampling.constraint is None
    for choice in ("required", {"type": "function", "name": "weather"}):
        ask(server, tools=TOOLS, tool_choice=choice)
        assert server.engine.submits[-1].sampling.constraint.grammar
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "now"}]}
    assert "The forecast" not in prompt_for(server, tools=TOOLS, tool_choice=allowed)
    server.say('{"city": "Oslo", "days": 1}')
    ask(server, text={"format": {"type": "json_schema", "name": "w", "schema": WEATHER["parameters"]}})
    assert "city" in server.engine.submits[-1].sampling.constraint.grammar


@pytest.mark.parametrize(
    ("output", "shown"),
    [("", ""), ([], ""), ([{"type": "input_text", "text": "dry"}], "dry"), ([IMAGE], "takes only text.]")],
)
def test_results_that_clients_send(server, output, shown):
    assert prompt_for(server, input=after_a_call(output)).endswith(f"{shown}<|end|><|assistant|>")


@pytest.mark.parametrize(
    ("fields", "status", "param", "code", "words"),
    [
        ({"model": "other"}, 404, "model", "model_not_found", "other"),
        ({"previous_response_id": "resp_1"}, 400, "previous_response_id", None, "stores nothing"),
        ({"conversation": "conv_1"}, 400, "conversation", None, "stores nothing"),
        ({"background": True}, 400, "background", None, "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, 400, "input", None, "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, 400, "tools", None, "web_search"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, 400, "tools", None, "hosted"),
        ({"input": [{"type": "web_search_call"}]}, 400, "input[0].type", None, "web_search_call"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, 400, "input", None, "only text"),
        ({"input": "x" * CONTEXT}, 400, "input", "context_length_exceeded", str(CONTEXT)),
        ({"input": "x" * 2**24}, 413, None, None, "larger than the limit"),
        ({"tools": TOOLS * 513}, 400, "tools", None, "1024"),
        ({"max_output_tokens": 0}, 400, "max_output_tokens", None, ">= 1"),
        ({"top_logprobs": 2}, 400, "top_logprobs", None, "chat"),
    ],
)
def test_refusals_have_the_apis_shape_and_name_their_cause(server, fields, status, param, code, words):
    response = post(server, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (status, "invalid_request_error")
    assert (error["param"], error["code"]) == (param, code)
    assert words in error["message"]


def test_nothing_is_stored(server):
    server.say("Yes.")
    reply = ask(server, store=True)
    assert reply.store is False
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        server.client.responses.retrieve(reply.id)


def test_a_failure_in_a_stream_is_raised(server):
    server.say("ab", end=())
    events = server.client.responses.create(model="tiny", input=ASK, stream=True)
    server.engine.emit(Output(server.engine.submits[-1].id, [], "error", error="broken"))
    with pytest.raises(openai.APIError, match="broken"):
        list(events)
