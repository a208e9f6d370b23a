"""Over HTTP with the real engine. Many of these are faults that other servers have had."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from frontend.families import TOOLS, WEATHER
from frontend.scripted import connect, events, until
from support.checkpoints import VOCAB, oracle_logprobs
from support.server import COMMAND, serve
from support.tokenizers import BOS, END_OF_TURN, EOS

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def client(live):
    return openai.OpenAI(base_url=f"{live.url}/v1", api_key="none", max_retries=0)


def generate(server, prompt, **fields):
    return server.complete(prompt, **GREEDY | fields)["choices"][0]["token_ids"]


def assert_greedy(model, prompt, tokens):
    assert oracle_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


def test_echoed_logprobs_match_transformers(live, tiny):
    prompts = [list(range(20, 60)), [7]]
    for prompt, choice in zip(
        prompts, live.complete(prompts, echo=True, logprobs=2, max_tokens=1, **GREEDY)["choices"], strict=True
    ):
        tokens, logprobs = prompt + choice["token_ids"], choice["logprobs"]
        expected = oracle_logprobs(tiny[1], tokens)[:-1]
        assert {len(values) for values in logprobs.values()} == {len(prompt) + 1}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        actual = [row[token].item() for row, token in zip(expected, tokens[1:], strict=True)]
        assert logprobs["token_logprobs"][1:] == pytest.approx(actual, abs=1e-4)
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
        assert logprobs["token_logprobs"][-1] == best[-1]


def test_echo_without_generation(live):
    body = live.complete("a the", echo=True, logprobs=0, max_tokens=0)
    choice = body["choices"][0]
    assert (choice["text"], choice["finish_reason"], body["usage"]["completion_tokens"]) == ("a the", "length", 0)
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (["<|bos|>", "a", " the"], [0, 0, 1])


def test_a_stream_of_several_choices_joins_to_the_unstreamed_reply(client):
    fields = {"model": "tiny", "prompt": ["a", "bc"], "n": 2, "seed": 1, "max_tokens": 12, "logprobs": 1, "echo": True}
    whole, chunks = client.completions.create(**fields), list(client.completions.create(**fields, stream=True))
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_prompt_of_exactly_two_pages_twice(live, tiny):
    prompt = list(range(100, 132))
    first, second = (live.complete(prompt, **GREEDY) for _ in range(2))
    assert first["choices"] == second["choices"]
    assert_greedy(tiny[1], prompt, second["choices"][0]["token_ids"])
    assert 0 < second["usage"]["prompt_tokens_details"]["cached_tokens"] < 32
    assert live.post("/reset_prefix_cache").status_code == 200
    assert live.complete(prompt, **GREEDY)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_small_pool_refuses_what_cannot_fit_and_preempts_the_rest(tiny):
    folder, model = tiny
    pool = ["--block-size", 16, "--num-gpu-blocks-override", 8, "--max-model-len", "auto"]
    with serve(folder, "--device", "cpu", "--dtype", "float32", *pool) as server:
        response = server.post("/v1/completions", {"prompt": [5] * 200})
        assert response.status_code == 400 and "128" in response.json()["error"]["message"]
        prompts = [[10 + index] * 8 for index in range(8)]
        body = server.complete(prompts, max_tokens=56, **GREEDY)
        assert body["usage"]["completion_tokens"] == 8 * 56 and server.metric("num_preemptions_total") > 0
        for prompt, choice in zip(prompts, body["choices"], strict=True):
            assert_greedy(model, prompt, choice["token_ids"])


def test_the_tokenizer_file_overrides_its_class_name(live):
    tokens = live.post("/tokenize", {"prompt": "a b\nc", "add_special_tokens": False}).json()["tokens"]
    assert len(tokens) == 5 and live.post("/detokenize", {"tokens": tokens}).json()["prompt"] == "a b\nc"


def test_one_bos_and_every_end_id_stops(live):
    for special in (None, True):
        body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True, "add_special_tokens": special}
        assert live.post("/v1/chat/completions", body).json()["prompt_token_ids"].count(BOS) == 1
    for end in (EOS, END_OF_TURN):
        choice = live.complete("a", logit_bias={end: 100}, min_tokens=2, return_token_ids=True)["choices"][0]
        assert (choice["finish_reason"], choice["token_ids"].index(end), len(choice["token_ids"])) == ("stop", 2, 3)
        assert generate(live, "a", logit_bias={end: 100}, max_tokens=3) == [end] * 3


@pytest.mark.parametrize(("stop", "text"), [("xyz", "a🙂xy🙂"), ("xyq", "a🙂xy🙂xyz!"), ("🙂x", "a")])
def test_split_characters_and_stop_strings(live, stop, text):
    body = {"prompt": "a", "structured_outputs": {"choice": ["a🙂xy🙂xyz!"]}, "stop": stop, "max_tokens": 40}
    chunks = [event["choices"][0]["text"] for event in events(live.post("/v1/completions", body | {"stream": True}))]
    assert "".join(chunks) == live.complete(**body)["choices"][0]["text"] == text
    assert len(chunks) > len(text)


def test_a_tiny_temperature_is_greedy_and_a_seed_ignores_its_neighbours(live, tiny):
    assert_greedy(tiny[1], [5, 6], generate(live, [5, 6], temperature=1e-12))
    alone = generate(live, [5, 6], temperature=1, seed=42)
    assert alone != generate(live, [5, 6], temperature=1, seed=43)
    neighbour = {"prompt": [9], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{live.url}/v1/completions", json=neighbour, timeout=60, trust_env=False) as response:
        lines = response.iter_lines()
        next(lines)
        assert generate(live, [5, 6], temperature=1, seed=42) == alone
        assert live.metric("num_requests_running") >= 1


@pytest.mark.parametrize("id", [-1, VOCAB])
def test_ids_outside_the_vocabulary(live, id):
    with ThreadPoolExecutor() as pool:
        other = pool.submit(generate, live, [5], max_tokens=32)
        for field, value in {"prompt": [5, id], "logit_bias": {id: 1}, "stop_token_ids": [id]}.items():
            response = live.post("/v1/completions", {"prompt": [5], field: value})
            assert (response.status_code, response.json()["error"]["param"]) == (400, field)
        assert len(other.result()) == 32
    assert generate(live, [VOCAB - 1], logit_bias={VOCAB - 1: 100}, max_tokens=2) == [VOCAB - 1] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request(live, stream):
    until(lambda: live.metric("num_requests_running") == 0)
    with connect(live, {"prompt": [5], "max_tokens": 2500, "ignore_eos": True, "stream": stream}):
        until(lambda: live.metric("num_requests_running") == 1 and live.metric("kv_cache_usage_perc") > 0)
    # An engine that missed the abort would still be running its 2,500 steps after these few.
    generate(live, [5], max_tokens=20)
    assert (live.metric("num_requests_running"), live.metric("kv_cache_usage_perc")) == (0, 0)


def test_sampling_fields_reach_the_engine(live):
    greedy = generate(live, [5, 6])
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}):
        assert generate(live, [5, 6], temperature=1, **narrow) == greedy
    favourite = {"logit_bias": {9: 9}, "max_tokens": 8}
    assert generate(live, [5, 6], **favourite) == [9] * 8
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 100}):
        assert generate(live, [5, 6], **favourite, **penalty) != [9] * 8


def test_a_schema_after_budgeted_reasoning(client):
    schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER["parameters"]}}
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, n=4, seed=0, response_format=schema, reasoning_effort="high",
        extra_body={"thinking_token_budget": 5},
    )  # fmt: skip
    assert 4 < reply.usage.completion_tokens_details.reasoning_tokens <= 4 * 6
    for choice in reply.choices:
        assert choice.finish_reason == "stop" and list(json.loads(choice.message.content)) == ["city", "days"]


def test_a_grammar_that_outgrows_its_limits_midway_is_the_callers_fault(live):
    response = live.post("/v1/completions", {"prompt": "a", "guided_regex": "(b|c)(a{1000}){1000}"})
    assert response.status_code == 400 and "the grammar cannot continue" in response.json()["error"]["message"]


def test_a_json_object(live, client):
    close = live.post("/tokenize", {"prompt": '"}'}).json()["tokens"][1:]
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, seed=0, response_format={"type": "json_object"}, reasoning_effort="none",
        logit_bias=dict.fromkeys(map(str, close), 6),
    )  # fmt: skip
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_forced_calls(client, choice):
    fields = {"model": "tiny", "messages": HELLO, "tools": TOOLS[:1], "seed": 3, "reasoning_effort": "none"}
    reply = client.chat.completions.create(**fields, tool_choice=choice).choices[0]
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    calls = [(call.id, call.function.arguments) for call in reply.message.tool_calls]
    assert all(id.startswith("functions.weather:") and json.loads(text)["days"] in (1, 2, 3) for id, text in calls)
    deltas = [
        chunk.choices[0].delta for chunk in client.chat.completions.create(**fields, tool_choice=choice, stream=True)
    ]
    streamed = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls or []):
        if piece.id:
            streamed.append((piece.id, ""))
        streamed[piece.index] = streamed[piece.index][0], streamed[piece.index][1] + piece.function.arguments
    assert streamed == calls


def test_bench_and_chat_work_against_this_server(live, client, tmp_path):
    load = ["--concurrency=1,4", "--requests=4", "--input-len=20", "--output-len=3", f"--vocab-size={VOCAB}"]
    subprocess.run([*COMMAND, "bench", "--url", live.url, *load, "--json", tmp_path / "report"], check=True)
    assert [level["output_tokens"] for level in json.loads((tmp_path / "report").read_text())["levels"]] == [12, 12]
    said = subprocess.check_output(
        [*COMMAND, "chat", "--url", live.url, "-q=Hello", "--temperature=0", "--max-tokens=6"]
    )
    reply = client.chat.completions.create(model="tiny", messages=HELLO, temperature=0, max_tokens=6)
    assert said.decode() == reply.choices[0].message.content + "\n"


def test_models_and_logs(live, client, tiny):
    (model,) = client.models.list().data
    assert (model.id, model.root, model.max_model_len) == ("tiny", str(tiny[0]), 2560)
    for tokens in (1, 0):
        live.post(
            "/v1/completions", {"prompt": "a secret", "max_tokens": tokens}, headers={"X-Request-Id": f"id-{tokens}"}
        )
    live.wait_for_log("Request id-0: POST .*400")
    assert "secret" not in live.log and "Traceback" not in live.log
