"""What an operator sees of requests: ids, log lines, metrics and traces."""

import contextlib
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from frontend.scripted import connect, scripted, until
from frontend.test_http import CHAT, COMPLETIONS, HELLO, refusal
from mlaserve.models.errors import ConfigError
from mlaserve.server.api import record
from mlaserve.server.api.tracing import check_tracing
from mlaserve.server.ipc.messages import Output, Ready, Start
from support.tokenizers import TEMPLATE, write_tokenizer

# The names and labels in the queries of vLLM's Grafana dashboards (examples/observability), but for those of features
# that this server lacks: LoRA, sleep mode, KV connectors, multimodal caches, block residency and FLOP estimates.
HISTOGRAMS = """
    e2e_request_latency_seconds inter_token_latency_seconds request_time_per_output_token_seconds iteration_tokens_total
    time_to_first_token_seconds request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds
    request_prompt_tokens request_generation_tokens request_max_num_generation_tokens
"""
SERIES = """
    num_requests_running num_requests_waiting kv_cache_usage_perc num_preemptions_total prompt_tokens_total
    generation_tokens_total prompt_tokens_cached_total prefix_cache_hits_total prefix_cache_queries_total
    spec_decode_num_drafts_total spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total
"""
QUERIED = {
    **{f"vllm:{name}": "model_name engine" for name in SERIES.split()},
    **{f"vllm:{name}_{part}": "model_name engine" for name in HISTOGRAMS.split() for part in ("sum", "count")},
    **{f"vllm:{name}_bucket": "model_name engine le" for name in HISTOGRAMS.split()},
    "vllm:request_success_total": "model_name engine finished_reason",
    "vllm:num_requests_waiting_by_reason": "model_name engine reason",
    "vllm:prompt_tokens_by_source_total": "model_name engine source",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "model_name engine position",
    "vllm:cache_config_info": (
        "engine num_gpu_blocks block_size cache_dtype gpu_memory_utilization enable_prefix_caching"
    ),
    "http_requests_total": "handler status",
    "http_request_duration_seconds_sum": "handler",
    "http_request_duration_seconds_count": "handler",
    **{f"process_{name}": "" for name in ("start_time_seconds", "cpu_seconds_total", "resident_memory_bytes")},
    **{f"process_{name}_fds": "" for name in ("open", "max")},
}
TARGETS = {  # bucket bounds that the panels for service levels select
    "time_to_first_token": "0.1 0.25 0.5 0.75 1.0 2.5 5.0 10.0",
    "request_time_per_output_token": "0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.5",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    fussy = "{% if 'secret' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}"
    write_tokenizer(folder, template=fussy + TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    with scripted(folder, {"enable_log_requests": True, "enable_tokenizer_info_endpoint": True}) as server:
        yield server


def samples_of(server):
    return [
        sample for family in text_string_to_metric_families(server.get("/metrics").text) for sample in family.samples
    ]


def test_every_get_route_answers_head(shared):
    paths = [path for path, methods in shared.get("/openapi.json").json()["paths"].items() if "get" in methods]
    with httpx.Client(base_url=shared.url, trust_env=False) as client:  # one connection, which a stray body would break
        for path in [*(path.format(name="tiny") for path in paths), "/openapi.json"]:
            head, get = client.head(path), client.get(path)
            assert (head.status_code, head.content) == (200, b"")
            assert head.headers.get("content-type") == get.headers.get("content-type")
        assert len(paths) >= 7 and client.head(COMPLETIONS).status_code == 405


@pytest.mark.parametrize("id", ["{0B1C-42}", "a b;c=d,|e@%s", '"\\', "é", "x" * 1024], ids=lambda id: id[:9])
def test_any_request_id_is_kept(shared, id):
    shared.say("ok")
    response = shared.post(COMPLETIONS, {"prompt": "x"}, headers={"X-Request-Id": id.encode()})
    assert (response.headers["x-request-id"], response.json()["id"]) == (id, f"cmpl-{id}")


def test_an_overlong_request_id_is_refused(shared):
    assert "1024 bytes" in refusal(shared.get("/v1/models", headers={"X-Request-Id": "x" * 1025}))


def test_a_requests_log_line_says_how_it_ended_and_nothing_of_its_text(shared, monkeypatch):
    lines = []
    monkeypatch.setattr(record.logger, "handle", lines.append)
    monkeypatch.setattr(record.logger, "isEnabledFor", lambda level: level >= logging.INFO)

    def logged(id):
        line = until(lambda: next((line for line in lines if line.fields["request_id"] == id), None))
        return line.getMessage(), line.fields

    shared.say("secret")
    shared.post(COMPLETIONS, {"prompt": [5, 6, 7], "n": 2, "max_tokens": 4}, headers={"X-Request-Id": "%s"})
    message, fields = logged("%s")
    assert "200 after" in message and "finish reason length; 3 prompt tokens (0 cached), 8 generated" in message
    assert (fields["finish_reason"], fields["prompt_tokens"], fields["completion_tokens"]) == ("length", 3, 8)
    assert 0 < fields["first_token_seconds"] + fields["decode_seconds"] <= fields["seconds"]
    shared.post(CHAT, {"messages": [{"role": "user", "content": "secret"}]}, headers={"X-Request-Id": "refused"})
    assert logged("refused")[1]["error"] == "the chat template rejects these messages"

    shared.say("a", end=())
    with ThreadPoolExecutor() as pool:
        count = len(shared.engine.submits)
        pool.submit(shared.post, CHAT, {"messages": HELLO, "stream": True}, headers={"X-Request-Id": "failed"})
        until(lambda: len(shared.engine.submits) > count)
        shared.engine.emit(Output(shared.engine.submits[-1].id, [], "error", error="not finite"))
    assert (logged("failed")[1]["finish_reason"], logged("failed")[1]["error"]) == ("error", "not finite")
    with connect(shared, {"prompt": "x"}):
        until(lambda: len(shared.engine.submits) > count + 1)
    until(lambda: lines[-1].fields.get("finish_reason") == "abort")
    assert not any("secret" in f"{line.getMessage()}{line.fields}" for line in lines)


@pytest.mark.parametrize("fallbacks", [(), ("graphs",)])
def test_metrics_hold_what_vllms_dashboards_query(folder, fallbacks):
    with scripted(folder, engine={"num_speculative_tokens": 2}, ready=Ready(4096, 6400, fallbacks)) as server:
        server.post(COMPLETIONS, {"prompt": []})
        with ThreadPoolExecutor() as pool:
            pool.submit(server.complete, [5] * 100, n=2)
            until(lambda: len(server.engine.submits) == 2)
            outputs = (
                Output(0, [9], "length", None, Start(0, 0, None)),
                Output(1, [9] * 3, "length", None, Start(64, 0, None)),
            )
            server.engine.emit(*outputs, waiting=5, deferred=2, accepted_by_position=[7, 4])
        samples = until(lambda: server.metric("http_responses_total") and samples_of(server))

    def values(name, label="engine"):
        return {sample.labels[label]: sample.value for sample in samples if sample.name == name}

    labels = {sample.name: sample.labels for sample in samples}
    assert [name for name in QUERIED if name not in labels or set(QUERIED[name].split()) - set(labels[name])] == []
    assert all(set(le.split()) <= set(values(f"vllm:{name}_seconds_bucket", "le")) for name, le in TARGETS.items())
    assert values("vllm:cache_config_info", "num_gpu_blocks") == {"100": 1}
    assert values("mlaserve:fallback", "kind") == {"kernels": 0, "graphs": len(fallbacks)}
    assert values("vllm:prompt_tokens_by_source_total", "source") == {
        "local_compute": 136,
        "local_cache_hit": 64,
        "external_kv_transfer": 0,
    }
    assert values("vllm:num_requests_waiting_by_reason", "reason") == {"capacity": 3, "deferred": 2}
    assert values("vllm:spec_decode_num_accepted_tokens_per_pos_total", "position") == {"0": 7, "1": 4}
    assert values("vllm:iteration_tokens_total_sum") == {"0": 140}
    assert values("vllm:request_max_num_generation_tokens_sum") == {"0": 3}
    assert values("http_requests_total", "status") == {"2xx": 1, "4xx": 1}
    assert values("http_request_duration_seconds_count", "handler") == {COMPLETIONS: 2}


@contextlib.contextmanager
def grpc_collector(received):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def http_collector(received):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


def attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
def test_traces_reach_a_collector_and_join_the_callers(folder, monkeypatch, collector):
    pytest.importorskip("opentelemetry.sdk")
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    if collector is http_collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "named")
    received, trace, parent = [], "12" * 16, "34" * 8
    with collector(received) as endpoint, scripted(folder, {"otlp_traces_endpoint": endpoint}) as server:
        server.say("ok")
        body = {"prompt": [5, 6], "n": 2, "max_tokens": 9, "temperature": 0.5, "top_p": 0.25, "stream": True}
        server.post(COMPLETIONS, body, headers={"traceparent": f"00-{trace}-{parent}-01", "X-Request-Id": "mine"})
        server.post(COMPLETIONS, body, headers={"traceparent": f"00-{trace}-{parent}-00"})  # the caller does not sample
        server.post(CHAT, {"messages": []}, headers={"traceparent": "malformed"})
        server.get("/v1/models")
    served, refused = [span for batch in received for scope in batch.scope_spans for span in scope.spans]
    assert attributes(received[0].resource)["service.name"] == ("named" if collector is http_collector else "mlaserve")
    assert (served.name, served.kind, served.status.code) == ("llm_request", served.SPAN_KIND_SERVER, 0)
    assert (served.trace_id.hex(), served.parent_span_id.hex()) == (trace, parent)
    values = {name.removeprefix("gen_ai."): value for name, value in attributes(served).items()}
    expected = {"request.id": "mine", "request.n": 2, "request.max_tokens": 9, "request.temperature": 0.5}
    expected |= {"request.top_p": 0.25, "usage.prompt_tokens": 2, "usage.completion_tokens": 6}
    assert {name: values[name] for name in expected} == expected
    parts = ["in_queue", "to_first_token", "in_model_prefill", "in_model_decode", "in_model_inference"]
    assert all(0 <= values[f"latency.time_{part}"] <= values["latency.e2e"] for part in parts)
    assert (served.end_time_unix_nano - served.start_time_unix_nano) / 1e9 == pytest.approx(
        values["latency.e2e"], abs=1e-8
    )
    assert (refused.status.code, refused.parent_span_id) == (refused.status.STATUS_CODE_ERROR, b"")


def test_tracing_that_cannot_work_is_an_error(monkeypatch):
    pytest.importorskip("opentelemetry.sdk")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(ConfigError, match="these are: grpc, http/protobuf"):
        check_tracing("unused")
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc.trace_exporter", None)
    with pytest.raises(ConfigError, match=r"mlaserve\[tracing\]"):
        check_tracing("unused")
