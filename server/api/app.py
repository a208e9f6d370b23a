"""The routes, and their OpenAPI description."""

import time
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.encoding import Json, json_response
from mlaserve.server.api.errors import error_response
from mlaserve.server.api.gate import Gate
from mlaserve.server.api.handlers import Handlers
from mlaserve.server.api.handoff import Transferring
from mlaserve.server.api.messages.protocol import MessagesRequest
from mlaserve.server.api.preparation import Preparation, model_name
from mlaserve.server.api.protocol import BODIES, MESSAGES_PATH, RESPONSES_PATH
from mlaserve.server.api.responses.protocol import NOT_STORED, ResponsesRequest
from mlaserve.server.api.tracing import Tracer
from mlaserve.server.ipc.messages import Command, Profile, ResetPrefixCache
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.translator import Translator

_REFERENCE = "#/components/schemas/{name}"


def build_app(config: HttpConfig, translator: Translator, dispatcher: Dispatcher) -> ASGIApp:
    app = FastAPI(title="mlaserve", version=version("mlaserve"), docs_url=None, redoc_url=None, redirect_slashes=False)
    translator.follow(dispatcher.engine.config)
    dispatcher.metrics.describe_engine(dispatcher.engine.config, translator.ready)
    _add_body_routes(app, Handlers(translator, dispatcher, config.served_model_name))
    _add_model_routes(app, config, translator)
    _add_operator_routes(app, dispatcher)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    tracer = Tracer(config.otlp_traces_endpoint) if config.otlp_traces_endpoint else None
    if tracer:
        dispatcher.on_stop.append(tracer.close)
    gate = Gate(app, config, dispatcher.metrics, tracer)
    if not config.allowed_origins:
        return gate
    return CORSMiddleware(
        gate,
        allow_origins=config.allowed_origins,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id"],
    )


def _add_body_routes(app: FastAPI, handlers: Handlers) -> None:
    """The bodies are read by msgspec, so FastAPI has to be told what they hold."""
    generating = handlers.generating
    immediate = handlers.immediate
    chat_body = _all_of("ChatRequest", "Conversation", "Scheduling", "Transferring")
    completion_body = _all_of("CompletionRequest", "Scheduling", "Transferring")
    tokenize_body = {"anyOf": [_schema("TokenizeRequest"), _schema("Conversation")]}
    for path, handler, schema in (
        ("/v1/completions", generating(Preparation.completions), completion_body),
        ("/v1/completions/render", immediate(Preparation.render_completions), completion_body),
        ("/v1/chat/completions", generating(Preparation.chat_completions), chat_body),
        ("/v1/chat/completions/render", immediate(Preparation.render_chat), chat_body),
        (MESSAGES_PATH, generating(Preparation.messages), _all_of("MessagesRequest", "Scheduling")),
        (f"{MESSAGES_PATH}/count_tokens", immediate(Preparation.count_tokens), _schema("MessagesRequest")),
        (RESPONSES_PATH, generating(Preparation.responses), _all_of("ResponsesRequest", "Scheduling")),
        (f"{RESPONSES_PATH}/input_tokens", immediate(Preparation.input_tokens), _schema("ResponsesRequest")),
        ("/tokenize", immediate(Preparation.tokenize), tokenize_body),
        ("/detokenize", immediate(Preparation.detokenize), _schema("DetokenizeRequest")),
    ):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        refusals: dict[int | str, Any] = {"4XX": {"description": "Refused; `error.message` says why"}}
        app.add_api_route(path, handler, methods=["POST"], responses=refusals, openapi_extra={"requestBody": body})

    @app.api_route(RESPONSES_PATH + "/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        raise RequestError(f"responses cannot be fetched, cancelled, deleted or compacted: {NOT_STORED}", status=404)

    def describe() -> dict[str, Any]:
        description = get_openapi(title=app.title, version=app.version, routes=app.routes)
        bodies = (*BODIES, MessagesRequest, ResponsesRequest, Transferring)
        _, schemas = msgspec.json.schema_components(bodies, ref_template=_REFERENCE)
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return description

    app.openapi = describe  # type: ignore[method-assign]


def _add_model_routes(app: FastAPI, config: HttpConfig, translator: Translator) -> None:
    started = datetime.now(UTC).replace(microsecond=0)

    def card(name: str, request: Request) -> Json:
        fields = {
            "id": name,
            "object": "model",
            "created": int(started.timestamp()),
            "owned_by": "mlaserve",
            "root": config.root,
            "max_model_len": translator.max_model_len,
        }
        if "anthropic-version" not in request.headers:  # the two APIs share these routes
            return fields
        return fields | {
            "type": "model",
            "display_name": name,
            "created_at": started,
            "lifecycle": "active",
            "max_input_tokens": translator.max_model_len,
        }

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card(name, request) for name in config.served_model_name]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str, request: Request) -> Response:
        return json_response(card(model_name(name, config.served_model_name), request))

    if config.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info")
        async def tokenizer_info() -> Response:
            tokens = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | translator.tokenizer.named
            return json_response(tokens | {"chat_template": translator.template and translator.template.source})


def _add_operator_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    def command(message: Command) -> Response:
        dispatcher.check_room(0)
        dispatcher.engine.send(message)
        return Response()

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        """200, or 503 once the engine has died and while the sentinel keeps finding faults."""
        unhealthy = dispatcher.failure or dispatcher.metrics.sentinel_alarm(time.monotonic())
        return Response(status_code=503 if unhealthy else 200)

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(dispatcher.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        return command(ResetPrefixCache())

    if dispatcher.engine.config.profile_dir:

        @app.post("/start_profile")
        async def start_profile() -> Response:
            return command(Profile(on=True))

        @app.post("/stop_profile")
        async def stop_profile() -> Response:
            return command(Profile(on=False))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        refusal = error
    elif isinstance(error, HTTPException):
        refusal = RequestError(error.detail, status=error.status_code)
    else:
        refusal = RequestError("internal error", status=500)
    request.scope["record"].fail(refusal)
    response = error_response(refusal, request.scope["path"])
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _schema(name: str) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(name=name)}


def _all_of(*names: str) -> dict[str, Any]:
    return {"allOf": [_schema(name) for name in names]}
