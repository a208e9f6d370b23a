"""OpenTelemetry traces: one span for each request to generate, under vLLM's names."""

import os
import threading
import time
from typing import TYPE_CHECKING

from mlaserve.models.errors import ConfigError
from mlaserve.server.api.record import Record

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_FLUSH_SECONDS = 3  # a collector that is down must not hold up the exit


def check_tracing(endpoint: str | None) -> None:
    """Raises `ConfigError` if traces could not be sent. It needs no model, so it can come first."""
    if endpoint:
        _exporter(endpoint).shutdown()


class Tracer:
    """The SDK reads the standard `OTEL_*` variables, and sends spans in batches from a thread of its own."""

    def __init__(self, endpoint: str) -> None:
        exporter = _exporter(endpoint)
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({SERVICE_NAME: "mlaserve"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("mlaserve")

    def report(self, record: Record, headers: dict[bytes, bytes]) -> None:
        """For a request that has just ended."""
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        parent = extract({name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()})
        ended = time.time_ns()
        started = ended - int(record.seconds * 1e9)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, _attributes(record), start_time=started)
        if record.error:
            span.set_status(StatusCode.ERROR, record.error)
        span.end(ended)

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _attributes(record: Record) -> dict[str, str | float | list[str]]:
    attributes: dict[str, str | float | list[str] | None] = {
        "gen_ai.request.id": record.id,
        "gen_ai.latency.e2e": record.seconds,
        "http.response.status_code": record.status,
    }
    if generated := record.generated:
        attributes |= {
            "gen_ai.response.model": generated.model,
            "gen_ai.response.finish_reasons": generated.finish_reasons,
            "gen_ai.request.n": generated.n,
            "gen_ai.request.max_tokens": generated.max_tokens,
            "gen_ai.request.temperature": generated.temperature,
            "gen_ai.request.top_p": generated.top_p,
            "gen_ai.usage.prompt_tokens": generated.prompt_tokens,
            "gen_ai.usage.completion_tokens": generated.completion_tokens,
            "gen_ai.latency.time_in_queue": generated.queue_seconds,
            "gen_ai.latency.time_to_first_token": generated.first_token_seconds,
            "gen_ai.latency.time_in_model_prefill": generated.prefill_seconds,
            "gen_ai.latency.time_in_model_decode": generated.decode_seconds,
        }
        if generated.prefill_seconds is not None and generated.decode_seconds is not None:
            attributes["gen_ai.latency.time_in_model_inference"] = generated.prefill_seconds + generated.decode_seconds
    return {name: value for name, value in attributes.items() if value is not None}


def _exporter(endpoint: str) -> "SpanExporter":
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
    except ImportError as error:
        raise ConfigError(f"--otlp-traces-endpoint needs `pip install 'mlaserve[tracing]'`: {error}") from error
    protocol = _setting("PROTOCOL") or "grpc"
    if protocol == "grpc":  # in the clear, as in vLLM, unless the scheme or a variable says otherwise
        return GrpcExporter(endpoint, insecure=None if _setting("INSECURE") or _setting("CERTIFICATE") else True)
    if protocol != "http/protobuf":
        raise ConfigError(f"the OTLP protocol {protocol!r} is not supported; these are: grpc, http/protobuf")
    if not endpoint.startswith(("http://", "https://")):
        raise ConfigError(
            "with http/protobuf, --otlp-traces-endpoint must be a URL, such as http://HOST:4318/v1/traces"
        )
    return HttpExporter(endpoint)


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
