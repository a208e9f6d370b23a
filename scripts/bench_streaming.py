"""Measure what a streamed token costs the API process, with no model behind it.

    python scripts/bench_streaming.py MODEL [--rate 30000] [--clients 256] [--tokens 512] [--chat]

MODEL is a folder, of which only the config and the tokenizer are read. The real HTTP server runs in this process. A
stand-in for the engine gives every open request one token a step, at `--rate` tokens/s in all, and a second process
reads the streams over the loopback. While both keep up, each token is a write of its own, which is the dearest case.
"""

import argparse
import asyncio
import multiprocessing
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from mlaserve.models.families import read_config
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.listener import claim_port
from mlaserve.server.api.server import HttpServer
from mlaserve.server.client.remote import Remote
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Command, Output, ReplicaStats, Start, Submit, Update
from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.translator import Translator


class PacedEngine:
    """Starts once every client has asked, and notes the clocks at its first and its last step."""

    def __init__(self, clients: int, tokens: int, rate: float, vocab_size: int) -> None:
        self.config = EngineConfig(model="paced")
        self.clocks: list[tuple[float, float, float]] = []  # wall, user and system seconds
        self._clients = clients
        self._tokens = tokens
        self._period = clients / rate
        self._vocab_size = vocab_size
        self._ids: list[int] = []
        self._step = 0

    def send(self, command: Command) -> None:
        if isinstance(command, Submit):
            self._ids.append(command.id)

    def receive(self, timeout: float) -> Update | None:
        if len(self._ids) < self._clients or self._step == self._tokens:
            time.sleep(timeout)
            return None
        if not self._step:
            self.note_clocks()
        time.sleep(max(self.clocks[0][0] + self._step * self._period - time.monotonic(), 0))
        start = None if self._step else Start(0, 0.0, None)
        self._step += 1
        finish: Any = "length" if self._step == self._tokens else None
        outputs = [Output(id, [(id + 31 * self._step) % self._vocab_size], finish, None, start) for id in self._ids]
        return Update(outputs, [ReplicaStats()])

    def note_clocks(self) -> None:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        self.clocks.append((time.monotonic(), usage.ru_utime, usage.ru_stime))


def read_streams(url: str, clients: int, tokens: int, chat: bool) -> int:
    """The events that arrived."""
    asked = {"messages": [{"role": "user", "content": "?"}]} if chat else {"prompt": [5]}
    body = msgspec.json.encode(asked | {"max_tokens": tokens, "ignore_eos": True, "stream": True})
    route = "/v1/chat/completions" if chat else "/v1/completions"
    events = list[bytes]()

    async def read() -> None:
        async with Remote(url) as remote:
            await asyncio.gather(*(remote.stream(route, body, events.append) for _ in range(clients)))

    uvloop.run(read())
    return len(events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rate", type=float, default=30_000, help="tokens/s that the stand-in offers (30000)")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512, help="in each reply (512)")
    parser.add_argument("--chat", action="store_true", help="use the chat route, with a reasoning parser")
    args = parser.parse_args()
    model = read_config(args.model, {})
    config = HttpConfig(served_model_name=["paced"], root="paced", port=0)
    text = Translator(TextConfig(reasoning_parser="deepseek_r1" if args.chat else None), args.model, model)
    engine: Any = PacedEngine(args.clients, args.tokens, args.rate, model.vocab_size)
    server = HttpServer(config, engine, text)
    sockets = claim_port(config)
    threading.Thread(target=server.run_until_done, args=(sockets,), daemon=True).start()
    while not server.started:
        time.sleep(0.01)
    url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        events = pool.submit(read_streams, url, args.clients, args.tokens, args.chat).result()
        engine.note_clocks()
    if events != args.clients * args.tokens:
        raise SystemExit(f"error: {events} events arrived for {args.clients * args.tokens} tokens")
    wall, user, system = (after - before for before, after in zip(*engine.clocks, strict=True))
    print(
        f"{events / wall:,.0f} tokens/s delivered; CPU time per token: {user / events * 1e6:.1f} µs user and "
        f"{system / events * 1e6:.1f} µs system, so one core carries {events / (user + system):,.0f} tokens/s"
    )


if __name__ == "__main__":
    main()
