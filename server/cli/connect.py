"""The flags that `bench` and `chat` share: which server, which model, which key."""

import argparse
import math
import os
from collections.abc import Callable
from typing import TypeVar

from mlaserve.server.client.remote import Remote, RemoteError

Number = TypeVar("Number", int, float)


def bounded(kind: type[Number], low: float, high: float = math.inf) -> Callable[[str], Number]:
    """An argparse type for numbers from `low` to `high`."""

    def parse(text: str) -> Number:
        try:
            if low <= (value := kind(text)) <= high and value != math.inf:
                return value
        except ValueError:
            pass
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {'an integer' if kind is int else 'a number'} {limits}")

    return parse


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("model_name", nargs="?", metavar="MODEL", help="default: the first one that the server lists")
    group.add_argument("--model", help="the same, as a flag")
    group.add_argument("--url", "--base-url", help="with or without /v1; replaces --host and --port")
    group.add_argument("--host", help="default: 127.0.0.1")
    group.add_argument("--port", type=bounded(int, 1, 65535), help="default: 8000")
    group.add_argument("--api-key", help="default: $OPENAI_API_KEY")
    group.add_argument("--timeout", type=bounded(float, 0.001), default=600.0, help="seconds of silence allowed (600)")


def open_remote(args: argparse.Namespace) -> Remote:
    if args.url and (args.host or args.port):
        raise RemoteError("give either --url, or --host and --port")
    host = args.host or "127.0.0.1"
    url = args.url or f"http://{f'[{host}]' if ':' in host else host}:{args.port or 8000}"
    return Remote(url, args.api_key or os.environ.get("OPENAI_API_KEY"), args.timeout)


async def choose_model(args: argparse.Namespace, remote: Remote) -> str:
    if args.model and args.model_name and args.model != args.model_name:
        raise RemoteError(f"two models were named: {args.model_name!r} and {args.model!r}")
    return args.model or args.model_name or await remote.first_model()
