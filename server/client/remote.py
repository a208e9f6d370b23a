"""A small streaming client for any OpenAI-compatible server, shared by `bench` and `chat`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import aiohttp
import msgspec


class RemoteError(Exception):
    """The server could not be reached, refused a request or broke the protocol."""


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


def error_message(error: Any) -> str:
    """The text of an error in OpenAI's form, or of whatever stands in its place."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)[:500]


class Remote:
    """Use with `async with`. `timeout` bounds the seconds of silence, not the length of a reply."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600.0) -> None:
        if not url.startswith(("http://", "https://")):
            raise RemoteError(f"the server's address must start with http:// or https://, unlike {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        with self._explained():
            async with self._session.get(f"{self.url}/v1/models") as response:
                await _check_status(response)
                models = msgspec.json.decode(await response.read(), type=_Models).data
        if not models:
            raise RemoteError(f"{self.url} lists no model")
        return models[0].id

    async def stream(self, route: str, body: bytes, on_event: Callable[[bytes], None]) -> None:
        """Post `body` and pass each event's data to `on_event`. A stream that lacks its end marker is an error."""
        done = False
        partial = b""
        with self._explained():
            async with self._session.post(self.url + route, data=body) as response:
                await _check_status(response)
                while received := await response.content.readany():
                    *lines, partial = (partial + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:"):
                            if (data := line[5:].strip()) == b"[DONE]":
                                done = True
                            else:
                                on_event(data)
        if not done:
            raise RemoteError("the stream ended without [DONE]")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise RemoteError(f"{self.url} was silent for {self._timeout:g} s") from error
        except aiohttp.ClientConnectorError as error:
            raise RemoteError(f"cannot connect to {self.url} ({error.os_error}); is the server running?") from error
        except aiohttp.InvalidURL as error:
            raise RemoteError(f"{self.url!r} is not a valid address") from error
        except aiohttp.ClientError as error:
            raise RemoteError(f"the connection to {self.url} broke: {error}") from error
        except msgspec.DecodeError as error:
            raise RemoteError(f"{self.url} does not answer in OpenAI's form: {error}") from error


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    text = (await response.read()).decode(errors="replace")
    try:
        reason = error_message(msgspec.json.decode(text))
    except msgspec.DecodeError:
        reason = error_message(text)
    hint = " (pass the server's key as --api-key)" if response.status == 401 else ""
    raise RemoteError(f"HTTP {response.status} from {response.url.path}: {reason}{hint}")
