"""Chat with a running server in the terminal."""

import argparse
import asyncio
import contextlib
import importlib
import sys
from typing import Any

import msgspec
from msgspec import Struct
from rich.console import Console

from mlaserve.server.cli.connect import add_server_arguments, bounded, choose_model, open_remote
from mlaserve.server.client.remote import RemoteError, error_message

Message = dict[str, str]
_HELP = "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops a reply."


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the older name; some servers send both


class _Choice(Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    error: Any = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    add = parser.add_argument_group("chat", "Sampling values that are left out are the server's.").add_argument
    add("--system-prompt", metavar="TEXT")
    add("-q", "--quick", metavar="MESSAGE", help="send one message, print the reply and leave")
    add("--max-tokens", type=bounded(int, 1))
    add("--temperature", type=bounded(float, 0))
    add("--top-p", type=bounded(float, 0, 1))


async def _find_model(args: argparse.Namespace) -> str:
    async with open_remote(args) as remote:
        await remote.first_model()  # fails now, not after the first message has been typed
        return await choose_model(args, remote)


async def _reply(args: argparse.Namespace, model: str, messages: list[Message]) -> str:
    """Stream the answer to stdout and the reasoning, dimmed, to stderr. Returns the answer alone."""
    aside = Console(stderr=True, style="dim")
    answer: list[str] = []
    thinking = cut_off = False

    def on_event(data: bytes) -> None:
        nonlocal thinking, cut_off
        chunk = msgspec.json.decode(data, type=_Chunk)
        if chunk.error:
            raise RemoteError(error_message(chunk.error))
        for choice in chunk.choices or ():
            if thought := choice.delta.reasoning or choice.delta.reasoning_content:
                aside.out(thought if thinking else f"Thinking: {thought}", end="", highlight=False)
                thinking = True
            if choice.delta.content:
                if thinking:
                    aside.out("\n")
                    thinking = False
                print(choice.delta.content, end="", flush=True)
                answer.append(choice.delta.content)
            cut_off |= choice.finish_reason == "length"

    sampling = {
        key: value for key in ("max_tokens", "temperature", "top_p") if (value := getattr(args, key)) is not None
    }
    body = msgspec.json.encode({"model": model, "messages": messages, "stream": True} | sampling)
    try:
        async with open_remote(args) as remote:
            await remote.stream("/v1/chat/completions", body, on_event)
    finally:
        if answer or thinking:
            print(file=sys.stderr if thinking else sys.stdout, flush=True)
    if cut_off:
        aside.out("(cut off at the token limit)")
    return "".join(answer)


def _converse(args: argparse.Namespace, model: str, opening: list[Message]) -> int:
    """A turn that fails or is stopped stays out of the history."""
    interactive = sys.stdin.isatty()
    history = opening
    failed = False
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing
        print(f"Chatting with {model}. {_HELP}")
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            line = "/exit"
        if line == "/exit":
            return int(failed and not interactive)
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": asyncio.run(_reply(args, model, asked))}]
            except RemoteError as error:
                print(f"error: {error}", file=sys.stderr)
                failed = True
            except KeyboardInterrupt:
                if not interactive:
                    raise
                print("(stopped)", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    try:
        model = asyncio.run(_find_model(args))
        if args.quick is None:
            return _converse(args, model, opening)
        asyncio.run(_reply(args, model, [*opening, {"role": "user", "content": args.quick}]))
    except RemoteError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return 0
