"""The routes, and their OpenAPI description."""

import time
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from mlaserve.server.api import protocol
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.gate import Gate, error_response
from mlaserve.server.api.handlers import Handlers, json_response
from mlaserve.server.api.tracing import Tracer
from mlaserve.server.ipc.messages import Command, Profile, ResetPrefixCache
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.translator import Translator

_REFERENCE = "#/components/schemas/{name}"


def build_app(config: HttpConfig, translator: Translator, dispatcher: Dispatcher) -> ASGIApp:
    app = FastAPI(title="mlaserve", version=version("mlaserve"), docs_url=None, redoc_url=None, redirect_slashes=False)
    translator.follow(dispatcher.engine.config)
    dispatcher.metrics.describe_engine(dispatcher.engine.config, translator.ready)
    handlers = Handlers(translator, dispatcher, config.served_model_name)
    card = {"object": "model", "created": int(time.time()), "owned_by": "mlaserve", "root": config.root}
    card |= {"max_model_len": translator.max_model_len}

    def command(message: Command) -> Response:
        dispatcher.check_room(0)
        dispatcher.engine.send(message)
        return Response()

    # The bodies are read by msgspec, so FastAPI has to be told what they hold.
    for path, handler, schema in (
        ("/v1/completions", handlers.completions, _all_of("CompletionRequest", "Scheduling")),
        ("/v1/chat/completions", handlers.chat_completions, _all_of("ChatRequest", "Conversation", "Scheduling")),
        ("/tokenize", handlers.tokenize, {"anyOf": [_schema("TokenizeRequest"), _schema("Conversation")]}),
        ("/detokenize", handlers.detokenize, _schema("DetokenizeRequest")),
    ):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        refusals: dict[int | str, Any] = {"4XX": {"description": "Refused; `error.message` says why"}}
        app.add_api_route(path, handler, methods=["POST"], responses=refusals, openapi_extra={"requestBody": body})

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        """200, or 503 once the engine has died and while the sentinel keeps finding faults."""
        return Response(status_code=503 if dispatcher.failure or dispatcher.metrics.suspect(time.monotonic()) else 200)

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(dispatcher.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [{"id": name} | card for name in config.served_model_name]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return json_response({"id": handlers.model_name(name)} | card)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        return command(ResetPrefixCache())

    if config.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info")
        async def tokenizer_info() -> Response:
            tokens = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | translator.tokenizer.named
            return json_response(tokens | {"chat_template": translator.template and translator.template.source})

    if dispatcher.engine.config.profile_dir:

        @app.post("/start_profile")
        async def start_profile() -> Response:
            return command(Profile(on=True))

        @app.post("/stop_profile")
        async def stop_profile() -> Response:
            return command(Profile(on=False))

    @app.exception_handler(RequestError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            headers = error.headers
            error = RequestError(error.detail, status=error.status_code)
        refusal = error if isinstance(error, RequestError) else RequestError("internal error", status=500)
        request.scope["record"].fail(refusal)
        response = error_response(refusal)
        response.headers.update(headers or {})
        return response

    def describe() -> dict[str, Any]:
        description = get_openapi(title=app.title, version=app.version, routes=app.routes)
        _, schemas = msgspec.json.schema_components(protocol.BODIES, ref_template=_REFERENCE)
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return description

    app.openapi = describe  # type: ignore[method-assign]
    tracer = Tracer(config.otlp_traces_endpoint) if config.otlp_traces_endpoint else None
    if tracer:
        dispatcher.on_stop.append(tracer.close)
    gate = Gate(app, config, dispatcher.metrics, tracer)
    if not config.allowed_origins:
        return gate
    return CORSMiddleware(gate, config.allowed_origins, ["GET", "HEAD", "POST"], ["*"], expose_headers=["x-request-id"])


def _schema(name: str) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(name=name)}


def _all_of(*names: str) -> dict[str, Any]:
    return {"allOf": [_schema(name) for name in names]}
