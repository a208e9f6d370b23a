"""The routes that take a body: each reads it, prepares it, and then asks the engine or answers at once."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from mlaserve.server.api.answer import Answer
from mlaserve.server.api.bodies import BodyReader
from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.encoding import Json, json_response
from mlaserve.server.api.handoff import prepare_leg
from mlaserve.server.api.preparation import Preparation
from mlaserve.server.api.replies import Reply
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.grammars import GrammarTrial
from mlaserve.server.text.translator import Translator

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]


class Handlers:
    def __init__(self, translator: Translator, dispatcher: Dispatcher, model_names: list[str]) -> None:
        self._translator = translator
        self._dispatcher = dispatcher
        self._model_names = model_names
        self._bodies = BodyReader()

    def generating(self, route: Callable[[Preparation], Reply]) -> Handler:
        def with_handoff(preparation: Preparation) -> Reply:
            port = self._translator.ready.kv_port if self._translator.ready else 0
            return prepare_leg(preparation.fields, partial(route, preparation), self._dispatcher.engine.config, port)

        async def handle(request: Request) -> Response:
            self._dispatcher.check_room(1)
            replica = _chosen_replica(request, self._dispatcher.engine.config.data_parallel_size)
            reply = await self._prepare(request, with_handoff)
            for choice in reply.choices:
                choice.replica = replica
            return Answer(self._dispatcher, self._dispatcher.submit(reply, request.scope["record"].arrived))

        return _named_after(route, handle)

    def immediate(self, route: Callable[[Preparation], Json | bytes]) -> Handler:
        async def handle(request: Request) -> Response:
            return json_response(await self._prepare(request, route))

        return _named_after(route, handle)

    async def _prepare(self, request: Request, route: Callable[[Preparation], T]) -> T:
        id = request.scope["record"].id
        checks: list[GrammarTrial] = []

        def work(fields: Json) -> T:
            return route(Preparation(self._translator, self._model_names, id, fields, checks))

        return await self._bodies.process(request, work, checks)


def _chosen_replica(request: Request, replicas: int) -> int | None:
    value = request.headers.get("x-data-parallel-rank")
    if value is None:
        return None
    if value not in map(str, range(replicas)):
        raise RequestError(f"X-data-parallel-rank must be a number from 0 to {replicas - 1}")
    return int(value)


def _named_after(route: Callable[[Preparation], object], handler: Handler) -> Handler:
    """FastAPI describes a route by these two."""
    handler.__name__ = route.__name__
    handler.__doc__ = route.__doc__
    return handler
