"""The wire format, the limits and the guards, with a scripted engine."""

import gc
import json
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from frontend.families import TOOLS
from frontend.scripted import connect, events, scripted, until
from mlaserve.server.api import dispatcher, metrics, protocol
from mlaserve.server.ipc.messages import Output, ReplicaStats, TokenLogprob
from mlaserve.server.process.child import EngineDied
from mlaserve.server.text.schemas import sandbox
from mlaserve.server.text.tokenizer import JsonTokenizer
from support.tokenizers import END_OF_TURN, write_tokenizer

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
NOT_AN_OBJECT = {"function": {"name": "f", "parameters": {"type": "string"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    write_tokenizer(folder)
    return folder


@pytest.fixture
def server(folder):
    with scripted(folder) as server:
        server.say("ok")
        yield server


@pytest.fixture(scope="module")
def shared(folder):
    with scripted(folder, model={"max_position_embeddings": 2**18}) as server:
        server.say("ok")
        yield server


def refusal(response, status=400):
    error = response.json()["error"]
    assert (response.status_code, error["code"], set(error)) == (status, status, {"message", "type", "param", "code"})
    return error["message"]


@pytest.mark.parametrize("step", [1, 3])
def test_a_stream_has_one_event_per_token_and_usage_only_on_request(server, step):
    server.engine.step = step
    server.say("a🙂b")
    for path, body in ((COMPLETIONS, {"prompt": "x"}), (CHAT, {"messages": HELLO})):
        chunks = events(server.post(path, body | {"stream": True}))
        entries = [chunk["choices"][0] for chunk in chunks]
        texts = [entry["text"] if "text" in entry else entry["delta"]["content"] for entry in entries]
        assert texts == ["a", "", "", "", "🙂", "b", ""]
        assert [entry["finish_reason"] for entry in entries] == [None] * 6 + ["stop"]
        assert not any("usage" in chunk for chunk in chunks)
        options = {"include_usage": True, "continuous_usage_stats": True}
        chunks = events(server.post(path, body | {"stream": True, "stream_options": options}))
        assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 6, 7, 7]
        assert chunks[-1]["choices"] == []


def test_null_and_unknown_fields_are_ignored(shared):
    names = {*protocol.ChatRequest.__struct_fields__, *protocol.Conversation.__struct_fields__, "suffix"}
    nulls = dict.fromkeys(names) | {"novel": [1], "best_of": 1, "use_beam_search": False}
    assert shared.complete("x", **nulls)["choices"][0]["text"] == "ok"
    assert shared.engine.submits[-1].sampling.max_tokens == 16
    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert shared.post(CHAT, nulls | {"messages": parts}).json()["choices"][0]["message"]["content"] == "ok"
    assert shared.prompt == "<|bos|><|system|>a\nb<|end|><|assistant|>"
    assert shared.engine.submits[-1].sampling.max_tokens == 2**18 - 7


def test_every_sampling_field_reaches_the_engine_under_its_own_name(shared):
    fields = {"temperature": 0.1, "top_p": 0.2, "min_p": 0.3, "presence_penalty": 0.4, "frequency_penalty": 0.5}
    fields |= {"repetition_penalty": 0.6, "top_k": 7, "max_tokens": 9, "min_tokens": 8, "seed": 10}
    for path in (COMPLETIONS, CHAT):
        assert shared.post(path, fields | {"prompt": "x", "messages": HELLO, "logit_bias": {5: -200}}).is_success
        sampling = shared.engine.submits[-1].sampling
        assert {name: getattr(sampling, name) for name in fields} == fields and sampling.logit_bias == {5: -100}


def test_choices_follow_prompt_order_and_have_seeds_of_their_own(server):
    body = server.complete([[5], [6, 7]], n=3, seed=9)
    assert [choice["index"] for choice in body["choices"]] == list(range(6))
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (3, 18)
    assert [submit.prompt for submit in server.engine.submits] == [[5]] * 3 + [[6, 7]] * 3
    seeds = [submit.sampling.seed for submit in server.engine.submits]
    assert seeds[0] == 9 and len(set(seeds)) == 3 and seeds[:3] == seeds[3:]


def test_logprobs_are_floored_and_ids_beyond_the_tokenizer_have_names(server):
    server.engine.script = [330, END_OF_TURN]
    server.engine.logprob = lambda token: TokenLogprob(-math.inf, 9, [329, 0], [-0.5, -math.inf])
    choice = server.complete("é", echo=True, logprobs=1)["choices"][0]
    assert choice["text"] == "é"
    assert choice["logprobs"]["tokens"] == ["<|bos|>", r"\xc3", r"\xa9", "token_id:330", "<|end|>"]
    assert choice["logprobs"]["token_logprobs"] == [None, -9999, -9999, -9999, -9999]
    assert choice["logprobs"]["top_logprobs"][:2] == [None, {"token_id:329": -0.5, r"\xc3": -9999}]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 1]
    reply = server.client.chat.completions.create(model="tiny", messages=HELLO, logprobs=True, top_logprobs=2)
    last = reply.choices[0].logprobs.content[-1]
    assert (last.bytes, last.logprob, [top.logprob for top in last.top_logprobs]) == (
        [*b"<|end|>"],
        -9999,
        [-0.5, -9999],
    )


def test_vllms_extra_fields(server):
    server.say("a<|system|>bc")
    b, c = server.tokenizer.encode("bc")

    def ask(prompt="x", **fields):
        choice = server.complete(prompt, **fields)["choices"][0]
        return choice["text"], choice["stop_reason"]

    assert ask() == ("abc", None)
    assert ask(skip_special_tokens=False) == ("a<|system|>bc", None)
    assert ask(stop="b") == ("a", "b") and server.engine.aborted == [server.engine.submits[-1].id]
    assert ask(stop=["", "b"], include_stop_str_in_output=True) == ("ab", "b")
    server.say("abc", end=())
    assert ask(stop_token_ids=[c]) == ("ab", c)
    assert ask("xbc", truncate_prompt_tokens=2, echo=True, max_tokens=1) == ("bca", None)
    fields = {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": 0, "prompt_logprobs": 0}
    choice = server.complete("bc", max_tokens=2, add_special_tokens=False, **fields)["choices"][0]
    assert (choice["prompt_token_ids"], choice["token_ids"][1]) == ([b, c], b)
    assert choice["logprobs"]["tokens"][1] == f"token_id:{b}"
    assert choice["prompt_logprobs"] == [None, {str(c): {"logprob": -1, "rank": 1, "decoded_token": f"token_id:{c}"}}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "empty"),
        ({"prompt": ["a", 1]}, "prompt must be"),
        ({"prompt": "x" * 2**18}, "maximum context length"),
        ({"prompt": "x" * 2**23}, "characters"),
        ({"prompt": ["a"] * 33, "n": 128}, "4096"),
        ({"prompt": [5] * 140_000, "n": 128}, "together exceed"),
        ({"max_tokens": 2**18}, "maximum context length"),
        ({"max_tokens": 0}, "except with echo"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"n": 129}, "n:"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": 2**63}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"stop": "a" * 1025}, "stop"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"prompt_logprobs": 1}, "cannot be streamed"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "(at /type)"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "free to end"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "text": "Hello"}]}, "no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only text"),
        ({"messages": HELLO, "tools": [NOT_AN_OBJECT], "tool_choice": "required"}, "type object"),
        ({"messages": HELLO, "top_logprobs": 1}, "top_logprobs"),
        ({"messages": HELLO, "chat_template": "x"}, "chat_template"),
        ({"messages": HELLO, "thinking_token_budget": 1}, "--reasoning-parser"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_a_stream_opens(shared, fields, cause):
    before = len(shared.engine.commands)
    response = shared.post(CHAT if "messages" in fields else COMPLETIONS, {"prompt": "x", "stream": True} | fields)
    assert cause in refusal(response) and len(shared.engine.commands) == before


def test_bad_bodies_and_routes(shared):
    for content in (b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'):
        assert "JSON object" in refusal(shared.post(COMPLETIONS, content=content))
    for depth, status in ((63, 200), (64, 400), (100_000, 400)):
        content = b'{"prompt": "\\"%b\\\\", "x": %b1%b}' % (b"[" * 99, b"[" * depth, b"]" * depth)
        assert shared.post(COMPLETIONS, content=content).status_code == status
    for content in (b" " * (2**24 + 1), (b" " * 2**20 for _ in range(17))):
        assert "larger" in refusal(shared.post(COMPLETIONS, content=content), 413)
    assert "does not exist" in refusal(shared.post(COMPLETIONS, {"prompt": "x", "model": "other"}), 404)
    assert refusal(shared.get(COMPLETIONS), 405)
    for response in (shared.get("/tokenizer_info"), shared.post("/start_profile"), shared.get("/v1/models/other")):
        assert refusal(response, 404)


def test_endless_headers_are_cut_off(shared):
    assert shared.get("/health", headers={"Cookie": "a" * 60_000}).status_code == 200
    with socket.create_connection(("127.0.0.1", int(shared.url.rpartition(":")[2])), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(protocol.MAX_HEAD_BYTES + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_tokenize_and_detokenize(shared):
    body = shared.post("/tokenize", {"prompt": "a<|eos|>", "add_special_tokens": False}).json()
    assert (body["tokens"][1:], body["count"], body["max_model_len"]) == ([1], 2, 2**18)
    tokens = shared.post("/tokenize", {"messages": HELLO}).json()["tokens"]
    assert shared.post("/detokenize", {"tokens": tokens}).json() == {
        "prompt": "<|bos|><|user|>Hello<|end|><|assistant|>"
    }
    assert "331" in refusal(shared.post("/detokenize", {"tokens": [331]}))


def test_ids_without_a_tokenizer(tmp_path):
    with scripted(tmp_path, skip_tokenizer_init=True) as server:
        server.engine.script = [7, 1]
        assert server.complete([5])["choices"][0]["token_ids"] == [7, 1]
        for fields in ({"prompt": "a"}, {"stop": "a"}, {"guided_regex": "a"}):
            assert "--skip-tokenizer-init" in refusal(server.post(COMPLETIONS, {"prompt": [5]} | fields))


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_error_fails_one_request_and_frees_its_other_choices(server, stream):
    server.say("a", end=())
    with ThreadPoolExecutor() as pool:
        ask = server.client.completions.create
        asked = pool.submit(lambda: [*ask(model="tiny", prompt="x", n=2, stream=stream)])
        until(lambda: len(server.engine.submits) == 2)
        server.engine.emit(Output(0, [], "error", error="logits are not finite"))
        with pytest.raises(openai.APIError if stream else openai.InternalServerError, match="not finite"):
            asked.result()
    assert 1 in server.engine.aborted and server.get("/health").status_code == 200


def test_a_dead_engine_fails_open_and_new_requests(server):
    server.say("", end=())
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(server.post, COMPLETIONS, {"prompt": "x"})
        until(lambda: server.engine.submits)
        server.engine.events.put(EngineDied("rank 3 was killed"))
        assert "rank 3" in refusal(asked.result(), 500)
    assert server.get("/health").status_code == 503
    assert "rank 3" in refusal(server.post(COMPLETIONS, {"prompt": "x"}), 503)


def test_repeated_sentinel_hits_fail_health_but_not_requests(server):
    for hits, status in ((2, 200), (3, 503)):
        server.engine.emit(sentinel_hits=hits)
        until(lambda: server.metric("sentinel_hits_total") == hits)  # noqa: B023
        assert server.get("/health").status_code == status
    assert server.complete("x")["choices"][0]["text"] == "ok"


def test_old_sentinel_hits_are_forgiven_and_an_idle_server_is_quiet():
    tally = metrics.Metrics("tiny", 1)
    for hits, now, suspect in ((2, 0, False), (3, 301, False), (5, 302, True), (5, 602, False)):
        tally.update([ReplicaStats(sentinel_hits=hits)], now)
        assert tally.sentinel_alarm(now) == suspect
    tally.generation_tokens = 5
    lines = [tally.status(time.monotonic() + 10 * step) for step in (1, 2, 3)]
    assert "0.5 generated tokens/s" in lines[0] and "0.0 generated" in lines[1] and lines[2] is None


def test_a_full_queue_answers_429_until_a_client_leaves(folder):
    with scripted(folder, {"max_num_queued_reqs": 2}) as server:
        with connect(server, {"prompt": "x", "n": 2}):
            until(lambda: len(server.engine.submits) == 2)
            assert "queue" in refusal(server.post(COMPLETIONS, {"prompt": "x"}), 429)
        until(lambda: sorted(server.engine.aborted) == [0, 1])
        server.say("ok")
        assert server.complete("x", n=2)["usage"]["completion_tokens"] == 6
        assert "--max-num-queued-reqs 2" in refusal(server.post(COMPLETIONS, {"prompt": "x", "n": 3}))


def test_a_client_that_stops_reading_loses_its_request(server, monkeypatch):
    monkeypatch.setattr(dispatcher, "STALL_SECONDS", 0.2)
    server.say("a", end=())
    with connect(server, {"prompt": "x", "stream": True, "max_tokens": 10**6}):
        until(lambda: server.engine.submits)
        until(lambda: server.engine.emit(Output(0, [70] * 500)) or server.engine.aborted)
        assert server.engine.aborted == [0] and server.get("/health").status_code == 200


def test_tokenizing_a_huge_prompt_holds_up_nobody(server, monkeypatch):
    windows, entered, finish = JsonTokenizer.windows, threading.Event(), threading.Event()

    def slow(self, text):
        if len(text) > 1000:
            entered.set()
            finish.wait(60)
        return windows(self, text[:10])

    monkeypatch.setattr(JsonTokenizer, "windows", slow)
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(server.complete, "x" * 10**6)
        assert entered.wait(60) and server.get("/health").status_code == 200
        assert server.complete("x")["choices"][0]["text"] == "ok" and not huge.done()
        finish.set()


def test_checking_a_grammar_holds_up_nobody(server, monkeypatch):
    check, entered, finish = sandbox.run, threading.Event(), threading.Event()
    monkeypatch.setattr(sandbox, "run", lambda *given: entered.set() or (finish.wait(60) and check(*given)))
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.complete, "x", response_format={"type": "json_object"})
        assert entered.wait(60) and server.complete("x")["choices"][0]["text"] == "ok" and not held.done()
        finish.set()
        held.result()
    assert server.engine.submits[-1].sampling.constraint.grammar


def test_the_key_guards_all_but_health_version_and_metrics(folder):
    with scripted(folder, {"api_key": ["one", "two"], "enable_tokenizer_info_endpoint": True}) as server:
        key = {"Authorization": "Bearer two"}
        paths = server.get("/openapi.json", headers=key).json()["paths"]
        open_paths = {path for path in [*paths, "/openapi.json"] if server.get(path).status_code != 401}
        assert open_paths == {"/health", "/ping", "/version", "/metrics"}
        for wrong in ("Bearer", "Bearer tw", "Bearer twoo", "Basic two", "two"):
            assert "API key" in refusal(server.post("/reset_prefix_cache", headers={"Authorization": wrong}), 401)
        assert server.engine.commands == []
        assert server.client.with_options(api_key="one").models.list().data[0].id == "tiny"
        assert server.get("/tokenizer_info", headers=key).json()["eos_token"] == "<|eos|>"


def test_no_cross_origin_access_unless_asked_for(shared, folder):
    page = {"Origin": "https://page.test"}
    response = shared.post(COMPLETIONS, {"prompt": "x"}, headers=page)
    assert "origin" in refusal(response, 403) and "access-control-allow-origin" not in response.headers
    with scripted(folder, {"allowed_origins": [page["Origin"]]}) as server:
        assert server.get("/v1/models", headers=page).headers["access-control-allow-origin"] == page["Origin"]
        assert refusal(server.get("/v1/models", headers={"Origin": "https://other.test"}), 403)


def test_request_ids(shared):
    response = shared.post(COMPLETIONS, {"prompt": "x"}, headers={"X-Request-Id": "trace-1"})
    assert (response.headers["x-request-id"], response.json()["id"]) == ("trace-1", "cmpl-trace-1")
    assert len({shared.get("/nothing").headers["x-request-id"] for _ in range(2)}) == 2


def test_metrics_have_vllms_names(server):
    server.complete("abc", n=2)
    response = server.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    values = {sample.name: sample.value for sample in samples if sample.labels == {"model_name": "tiny", "engine": "0"}}
    timed = "time_to_first_token request_time_per_output_token e2e_request_latency request_queue_time"
    expected = {f"{name}_seconds_count": 2 for name in [*timed.split(), "request_prefill_time", "request_decode_time"]}
    expected |= {"inter_token_latency_seconds_count": 4, "time_per_output_token_seconds_count": 4}
    expected |= {"prompt_tokens_total": 8, "generation_tokens_total": 6}
    expected |= {"request_prompt_tokens_sum": 8, "request_generation_tokens_sum": 6}
    idle = "num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc num_preemptions_total"
    expected |= dict.fromkeys([*idle.split(), "prefix_cache_hits_total", "gpu_prefix_cache_queries_total"], 0)
    assert {name: values[f"vllm:{name}"] for name in expected} == expected
    assert [sample.value for sample in samples if sample.labels.get("finished_reason") == "stop"] == [2]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (COMPLETIONS, {"prompt": "Hello"}, 200),
        (COMPLETIONS, {"prompt": "Hello" * 1000, "stream": True}, 200),
        (COMPLETIONS, {"prompt": "Hello", "guided_regex": "("}, 400),
        (COMPLETIONS, {"prompt": "Hello", "n": 0}, 400),
        pytest.param(COMPLETIONS, '{"prompt": ' + "[" * 99_999, 400, id="nested"),
        (CHAT, {"messages": HELLO, "tools": TOOLS, "tool_choice": "required"}, 200),
    ],
)
def test_a_request_is_freed_without_the_collector(shared, path, body, status):
    """Full collections are rare in the server, so a cycle for each request would look like a leak."""

    def held():
        kinds = ("RequestResponseCycle", "RequestError", "Job", "Choice", "ReplyParser")
        return sum(type(item).__name__ in kinds for item in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before, content = held(), body if isinstance(body, str) else json.dumps(body)
        assert [shared.post(path, content=content).status_code for _ in range(10)] == [status] * 10
        assert held() - before < 10
    finally:
        gc.enable()
