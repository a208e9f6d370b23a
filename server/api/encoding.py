"""JSON and server-sent events, as bytes."""

from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.responses import Response

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode


def json_response(body: Any) -> Response:
    return Response(body if isinstance(body, bytes) else encode(body), media_type="application/json")


def json_items(values: Iterable[Any]) -> bytes:
    """An array's inside. Made item by item, a large one never holds the interpreter lock for long."""
    return b",".join(map(encode, values))


def json_array(*items: bytes | bytearray) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % b",".join(filter(None, items)))


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % encode(body)


def named_event(body: Json) -> bytes:
    """The Messages and Responses APIs repeat an event's type as its name."""
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), encode(body))
