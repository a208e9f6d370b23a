"""Runs one inference server as a child process, from its launch to the end of its last worker."""

import contextlib
import http.client
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_KV_TOKENS = re.compile(r"KV cache(?: size)?: ([\d,]+) tokens")  # the lines of mlaserve and of vLLM


class LaunchError(Exception):
    """The server did not become healthy."""


@dataclass(frozen=True)
class Server:
    url: str
    launch_s: float
    kv_tokens: int | None  # None: the log does not say


def _healthy(port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Returns once the workers are gone too, since the next server sizes its cache from the free memory."""
    if process.poll() is not None:
        return
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    psutil.wait_procs(family, timeout=10)


@contextlib.contextmanager
def serving(command: list[str], environment: dict[str, str], log: Path, timeout: float) -> Iterator[Server]:
    """`command` gets a free loopback port, and its output is appended to `log`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("ab") as output:
        output.write(f"$ {shlex.join(command)}\n".encode())
        output.flush()
        offset = output.tell()
        started = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def written() -> str:
        return log.read_bytes()[offset:].decode(errors="replace")

    try:
        while not _healthy(port):
            status = process.poll()
            if status is not None or time.perf_counter() - started > timeout:
                cause = f"was not healthy after {timeout:g} s" if status is None else f"exited with status {status}"
                raise LaunchError(f"the server {cause}; {log} ends:\n{written()[-2000:]}")
            time.sleep(0.1)
        launch_s = time.perf_counter() - started
        found = _KV_TOKENS.search(written())
        yield Server(f"http://127.0.0.1:{port}", launch_s, int(found[1].replace(",", "")) if found else None)
    finally:
        _stop(process)
