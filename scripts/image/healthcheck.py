"""The image's health check: asks /health of each `mlaserve serve` in the container, whatever its flags.

A container that is not meant to answer HTTP (another command, or a node other than the first) counts as healthy.
Usage: healthcheck.py [PID], where PID is the container's first process.
"""

import contextlib
import http.client
import os
import ssl
import sys
from pathlib import Path

import psutil

from mlaserve.server.cli.main import parse

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def complaint(process: psutil.Process) -> str | None:
    line = process.cmdline()
    if len(line) < 2 or Path(line[1]).name != "mlaserve":  # the first word is the interpreter
        return None
    os.chdir(process.cwd())  # --config may name a relative path
    command, args = parse(line[2:])
    if command != "serve" or args.headless or args.node_rank:
        return None
    connections = process.net_connections()
    addresses = [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]
    if not addresses:
        return "the server is not listening: it is starting"
    if args.ssl_cert_reqs == 2:  # only clients with a certificate get further, and a failed engine ends the server
        return None
    host = _LOOPBACK.get(addresses[0].ip, addresses[0].ip)
    port = addresses[0].port
    client = http.client.HTTPConnection(host, port, timeout=10)
    if args.ssl_certfile:  # its certificate names the public address, not this one
        context = ssl.create_default_context()
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        client = http.client.HTTPSConnection(host, port, timeout=10, context=context)
    try:
        client.request("GET", "/health")
        status = client.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return f"port {port} does not answer: {error}"
    return None if status == 200 else f"/health gives {status}"


def main() -> str | None:
    first = psutil.Process(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
    for process in [first, *first.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if problem := complaint(process):
                return problem
    return None


if __name__ == "__main__":
    sys.exit(main())
