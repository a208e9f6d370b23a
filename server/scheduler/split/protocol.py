"""What two servers' schedulers say to each other. The decode side asks, and the prefill side answers."""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct

from mlaserve.server.ipc.wire import Grant
from mlaserve.server.scheduler.request import Request

VERSION = 1  # a frame of its own, before each message. It also covers the form of a block


class Claim(Struct, tag=True):
    id: int  # the asker's, which the answer repeats
    ticket: str
    identity: dict[str, str]
    prompt: bytes  # `prompt_digest`
    known_pages: Annotated[int, Meta(ge=0)]  # leading ones, which the asker has
    ranks: Annotated[int, Meta(ge=1, le=1024)]  # of its replica


class Renew(Struct, tag=True):
    tickets: list[str]


class Release(Struct, tag=True):
    """It has no answer."""

    ticket: str


class Granted(Struct, tag=True):
    id: int
    ticket: str  # ids begin anew when an asker restarts, and a wrong grant's checksums would be right
    pages: Annotated[int, Meta(ge=0)]  # the state reaches this far: the grant's pages end here, at its snapshot
    grant: Grant


class Refused(Struct, tag=True):
    id: int | None  # None: all that this asker may say
    reason: str


class Renewed(Struct, tag=True):
    unknown: list[str]  # tickets


Question = Claim | Renew | Release
Answer = Granted | Refused | Renewed
NO_LEASE = "it holds nothing for this ticket: the lease has run out or was used, or that server has restarted"


def prompt_digest(request: Request) -> bytes:
    return hashlib.sha256(request.salt_digest + request.tokens[: request.prompt_length].tobytes()).digest()
