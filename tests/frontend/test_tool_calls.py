"""Tool calls and reasoning as the official SDK sees them, for every family's markup."""

import json

import openai
import pytest

from frontend.families import CALLS, FAMILIES, KIMI, TOOLS
from frontend.scripted import scripted
from support.tokenizers import write_tokenizer

ASK = [{"role": "user", "content": "Rain?"}]


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    family, folder = FAMILIES[request.param], tmp_path_factory.mktemp("family")
    write_tokenizer(folder, family.markers, family.template)
    with scripted(folder, reasoning_parser="deepseek_r1") as server:
        yield server, family


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    write_tokenizer(folder)
    with scripted(folder, reasoning_parser="deepseek_r1") as server:
        yield server


def ask(server, stream, messages=ASK, **fields):
    """The SDK's own accumulator joins a stream."""
    create = server.client.chat.completions.create
    if not stream:
        return create(model="tiny", messages=messages, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in create(model="tiny", messages=messages, stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_content_and_two_calls(served, stream):
    server, family = served
    server.say(f"<think>Hm é</think>\n\nLet me look.\n{family.markup}")
    reply = ask(server, stream, tools=TOOLS)
    message = reply.choices[0].message
    assert (message.role, message.content, calls(message)) == ("assistant", "Let me look.", CALLS)
    assert message.reasoning_content == message.reasoning == "Hm é"
    assert reply.choices[0].finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(server.tokenizer.encode("<think>Hm é</think>"))
    assert len({call.id for call in message.tool_calls}) == 2
    assert "The forecast" in server.prompt  # whether or not the template reads `tools`


def test_calls_and_results_go_back_in_the_models_own_markup(served):
    server, family = served
    server.say(family.markup)
    message = ask(server, False, tools=TOOLS).choices[0].message
    assert message.content is None
    results = [{"role": "tool", "tool_call_id": call.id, "content": "dry"} for call in message.tool_calls]
    server.say("No.")
    assert ask(server, False, [*ASK, message, *results], tools=TOOLS).choices[0].message.content == "No."
    history = server.prompt[server.prompt.index("Rain?") :]
    assert family.markup.replace("\n", "") + "<|end|><|tool|>dry<|end|><|tool|>dry" in history.replace("\n", "")
    assert server.tokenizer.added[family.markers[0]] in server.engine.submits[-1].prompt


@pytest.mark.parametrize("stream", [False, True])
def test_markup_that_ends_before_a_whole_name_comes_back_as_text(served, stream):
    server, family = served
    text = "So " + family.markup[: family.markup.index("ther")]
    server.say(text)
    choice = ask(server, stream, tools=TOOLS).choices[0]
    assert (choice.message.content, calls(choice.message), choice.finish_reason) == (text, [], "stop")


def test_a_stream_gives_the_name_and_then_the_arguments_piece_by_piece(served):
    server, family = served
    server.say(family.markup.replace("75", "x" * 50))
    chunks = server.client.chat.completions.create(model="tiny", messages=ASK, tools=TOOLS, stream=True)
    first, *rest = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [] if call.index == 0]
    assert (first.type, first.function.name) == ("function", "weather") and first.id
    assert all(call.id is call.function.name is None for call in rest)
    assert sum("x" in call.function.arguments for call in rest) == 50


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_cut_off_by_the_limit_says_so_and_can_be_sent_back(served, stream):
    server, family = served
    server.say(family.markup)
    limit = len(server.tokenizer.encode(family.markup[: family.markup.index("75") + 1]))
    choice = ask(server, stream, tools=TOOLS, max_tokens=limit).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.function.arguments, choice.finish_reason) == ('{"city": "7', "length")
    past = {"id": call.id, "type": "function", "function": {"name": "weather", "arguments": call.function.arguments}}
    history = [{"role": "assistant", "tool_calls": [past]}, {"role": "tool", "tool_call_id": call.id, "content": "bad"}]
    assert calls(ask(server, stream, [*ASK, *history], tools=TOOLS).choices[0].message) == CALLS


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_not_the_reasoning_or_a_call(served, stream):
    server, family = served
    server.say(f"<think>75 END</think>{family.markup}Done END more")
    choice = ask(server, stream, tools=TOOLS, stop=["END", "75"]).choices[0]
    assert (choice.message.reasoning, choice.message.content, calls(choice.message)) == ("75 END", "Done ", CALLS)


def test_tool_choice_none_and_a_single_call(served):
    server, family = served
    server.say("Well.\n" + family.markup)
    choice = ask(server, False, tools=TOOLS, tool_choice="none").choices[0]
    assert (choice.message.content, calls(choice.message), choice.finish_reason) == ("Well.", [], "stop")
    for stream in (False, True):
        assert calls(ask(server, stream, tools=TOOLS, parallel_tool_calls=False).choices[0].message) == CALLS[:1]


def test_kimi_keeps_its_call_ids_and_may_call_without_closing_its_reasoning(tmp_path):
    write_tokenizer(tmp_path, KIMI, FAMILIES["kimi_k2"].template)
    with scripted(tmp_path, reasoning_parser="kimi_k2", tool_call_parser="kimi_k2") as server:
        server.say("<think>Look it up." + FAMILIES["kimi_k2"].markup)
        message = ask(server, True, tools=TOOLS).choices[0].message
    assert (message.reasoning, calls(message)) == ("Look it up.", CALLS)
    assert [call.id for call in message.tool_calls] == ["functions.weather:0", "functions.now:1"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "said", "reasoning", "content"),
    [
        ({"chat_template_kwargs": {"thinking": True}}, "a</think>b", "a", "b"),
        ({"reasoning_effort": "high"}, "never closed", "never closed", ""),
        ({"reasoning_effort": "none"}, "<think>a</think>b", None, "<think>a</think>b"),
        ({}, "a</think>b", None, "a</think>b"),
        ({"include_reasoning": False}, "\n<think>a</think>b", None, "b"),
    ],
)
def test_the_prompt_decides_whether_a_reply_starts_in_reasoning(plain, stream, fields, said, reasoning, content):
    plain.say(said)
    message = ask(plain, stream, [{"role": "user", "content": "<think>"}], extra_body=fields).choices[0].message
    assert (getattr(message, "reasoning_content", None), message.content or "") == (reasoning, content)


def test_a_model_without_markup_can_only_be_forced_to_call(plain):
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        ask(plain, False, tools=TOOLS)
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        ask(plain, False, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "other"}})
    plain.say('[{"name": "now", "arguments": {}}]')
    assert calls(ask(plain, True, tools=TOOLS, tool_choice="required").choices[0].message) == [("now", {})]
