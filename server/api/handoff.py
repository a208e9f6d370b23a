"""A body's `kv_transfer_params`, by which a router has one server compute a prompt and another go on from it.

Routers pass the prefill server's object on without reading it, so all but its two switches is our own. It comes from a
client, and so it is trusted with nothing: it may name only a listed peer, and opens only the state of its own prompt.
"""

import secrets
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from mlaserve.server.api.encoding import Json
from mlaserve.server.api.replies import Reply
from mlaserve.server.config import EngineConfig, KvTransferConfig
from mlaserve.server.ipc.messages import Handoff
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import convert

FIELD = "kv_transfer_params"
VERSION = 1


class TransferParams(Struct):
    do_remote_decode: bool | None = None  # the prefill leg
    do_remote_prefill: bool | None = None  # the decode leg
    remote_host: Annotated[str, Meta(max_length=255)] | None = None
    remote_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    remote_ticket: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$")] | None = None
    mlaserve_version: int | None = None


class Transferring(Struct):
    kv_transfer_params: TransferParams | None = None


def prepare_leg(fields: Json, prepare: Callable[[], Reply], config: EngineConfig, port: int) -> Reply:
    """As one leg of a split, if the body asks for that. `port`: where this server's scheduler listens."""
    if not fields.get(FIELD):
        return prepare()
    transfer = config.kv_transfer_config
    if not transfer:
        raise RequestError(f"{FIELD} is not supported without --kv-transfer-config", FIELD)
    params = convert(fields, Transferring).kv_transfer_params
    assert params
    if bool(params.do_remote_decode) == bool(params.do_remote_prefill):
        raise RequestError(f"{FIELD} must set one of do_remote_decode and do_remote_prefill", FIELD)
    if not (transfer.produces if params.do_remote_decode else transfer.consumes):
        leg = "prefill" if params.do_remote_decode else "decode"
        raise RequestError(f"this server's kv_role is {transfer.kv_role}, so it cannot be a {leg} server", FIELD)
    if params.do_remote_decode:
        fields.pop("min_tokens", None)  # vllm-router sets it, and a grammar would refuse it
        reply = prepare()
        first = _prefill_leg(reply, transfer, port)
    else:
        first = _decode_leg(params, config)
        reply = prepare()
    reply.handoffs = [Handoff(f"{first.ticket}.{index}", first.peer) for index in range(len(reply.choices))]
    return reply


def _prefill_leg(reply: Reply, transfer: KvTransferConfig, port: int) -> Handoff:
    if reply.streams:
        raise RequestError(f"with do_remote_decode, the reply holds {FIELD} and cannot be streamed", "stream")
    for choice in reply.choices:  # not every router knows every API's name for the limit
        choice.sampling = replace(choice.sampling, max_tokens=1)
    ticket = secrets.token_urlsafe(24)
    reply.more_fields[FIELD] = TransferParams(False, True, transfer.kv_ip, port, ticket, VERSION)
    return Handoff(ticket)


def _decode_leg(params: TransferParams, config: EngineConfig) -> Handoff:
    if not (params.mlaserve_version == VERSION and params.remote_host and params.remote_port and params.remote_ticket):
        raise RequestError(
            f"{FIELD} must be what an mlaserve prefill server of its version {VERSION} returned: "
            "vLLM's cannot be paired with this one",
            FIELD,
        )
    if not config.is_peer(params.remote_host):
        raise RequestError(f"{FIELD}: remote_host must be a loopback address or in --kv-transfer-peers", FIELD, 403)
    return Handoff(params.remote_ticket, (params.remote_host, params.remote_port))
