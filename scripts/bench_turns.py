"""Measure what a further turn of a long conversation costs the API process before the engine has it.

    python scripts/bench_turns.py MODEL [--tokens 100000] [--messages 300] [--turns 20] [--strict] [--api chat]

MODEL is a folder, of which only the config, the tokenizer and the chat template are read. The real HTTP server runs in
this process, before a stand-in for the engine. The history is a coding agent's: 20 tools, and calls whose results are
files of Python's standard library. Each turn adds a call and a result of 2,000 characters.

Unless called wall time, times are CPU time of the whole process, from a request's first byte until its `Submit` is
encoded. The stall is the most CPU time between two rounds of the event loop, for which every stream has to wait.
"""

import argparse
import asyncio
import http.client
import queue
import statistics
import sysconfig
import threading
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mlaserve.models.families import read_config
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.listener import claim_port
from mlaserve.server.api.server import HttpServer
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Command, Output, ReplicaStats, Start, Submit, Update
from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.translator import Translator

Json = dict[str, Any]
TURN_CHARACTERS = 2000


class Turn(NamedTuple):
    tokens: int
    seconds: float
    wall_seconds: float
    stall_seconds: float


class InstantEngine:
    """Ends each request with its first token, and watches the event loop."""

    def __init__(self) -> None:
        self.config = EngineConfig(model="instant")
        self.prompt_tokens = 0
        self.submitted_at = 0.0  # in CPU time, like the ticks
        self.submitted_at_wall = 0.0
        self.ticks: list[float] = []
        self._updates: queue.Queue[Update] = queue.Queue()

    def send(self, command: Command) -> None:
        if isinstance(command, Submit):
            msgspec.msgpack.encode(command)
            self.submitted_at = time.process_time()
            self.submitted_at_wall = time.perf_counter()
            self.prompt_tokens = len(command.prompt)
            self._updates.put(Update([Output(command.id, [5], "length", None, Start(0, 0.0, None))], [ReplicaStats()]))
            if not self.ticks:
                self._tick()

    def receive(self, timeout: float) -> Update | None:
        try:
            return self._updates.get(timeout=timeout)
        except queue.Empty:
            return None

    def _tick(self) -> None:
        self.ticks.append(time.process_time())
        asyncio.get_running_loop().call_later(0.001, self._tick)


def source_text() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(encoding="utf-8") for file in files)


def tool(number: int, strict: bool) -> Json:
    properties = {name: {"type": "string", "description": f"The {name}. " * 10} for name in ("path", "old", "new")}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    description = "Works on a file. " * 30
    return {"name": f"tool_{number}", "description": description, "parameters": parameters, "strict": strict}


def exchange(number: int, result: str) -> list[Json]:
    function = {"name": f"tool_{number % 20}", "arguments": f'{{"path": "src/file_{number}.py"}}'}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": f"Next I will read file {number}.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def chat_body(messages: list[Json], functions: list[Json]) -> Json:
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": one} for one in functions],
        "max_tokens": 1,
    }


def messages_body(messages: list[Json], functions: list[Json]) -> Json:
    def translated(message: Json) -> Json:
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        blocks = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", []):
            arguments = msgspec.json.decode(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
        return {"role": message["role"], "content": blocks}

    tools = [{"input_schema" if key == "parameters" else key: value for key, value in one.items()} for one in functions]
    return {"messages": list(map(translated, messages)), "tools": tools, "max_tokens": 1}


def responses_body(messages: list[Json], functions: list[Json]) -> Json:
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
            continue
        items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": call["id"]} | call["function"])
    return {"input": items, "tools": [{"type": "function"} | one for one in functions], "max_output_tokens": 16}


APIS = {
    "chat": ("/v1/chat/completions", chat_body),
    "messages": ("/v1/messages", messages_body),
    "responses": ("/v1/responses", responses_body),
}


def ask(port: int, engine: InstantEngine, api: str, messages: list[Json], functions: list[Json]) -> Turn:
    path, write_body = APIS[api]
    body = msgspec.json.encode(write_body(messages, functions))
    client = http.client.HTTPConnection("127.0.0.1", port)
    started = time.process_time()
    started_wall = time.perf_counter()
    client.request("POST", path, body)
    response = client.getresponse()
    if response.status != 200:
        raise SystemExit(f"error: {response.read().decode()}")
    client.close()
    ticks = [started, *(tick for tick in engine.ticks if started < tick < engine.submitted_at), engine.submitted_at]
    stall = max(after - before for before, after in pairwise(ticks))
    return Turn(engine.prompt_tokens, engine.submitted_at - started, engine.submitted_at_wall - started_wall, stall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=100_000, help="of the files in the first request (100000)")
    parser.add_argument("--messages", type=int, default=300, help="over which they are spread (300)")
    parser.add_argument("--turns", type=int, default=20, help="further ones (20)")
    parser.add_argument("--strict", action="store_true", help="hold the tools' arguments to their schemas")
    parser.add_argument("--api", choices=APIS, default="chat", help="whose requests are sent (chat)")
    args = parser.parse_args()
    config = HttpConfig(served_model_name=["instant"], root="instant", port=0)
    text = Translator(TextConfig(), args.model, read_config(args.model, {}))
    engine: Any = InstantEngine()
    server = HttpServer(config, engine, text)
    sockets = claim_port(config)
    threading.Thread(target=server.run_until_done, args=(sockets,), daemon=True).start()
    while not server.started:
        time.sleep(0.01)
    port = sockets[0].getsockname()[1]

    source = source_text()
    history = text.tokenizer.decode(text.tokenizer.encode(source[: 8 * args.tokens])[: args.tokens])
    size = -(-len(history) // max(args.messages // 2, 1))
    messages: list[Json] = [{"role": "user", "content": "Find the fault."}]
    ask(port, engine, args.api, messages, [])  # what a process does only once
    for start in range(0, len(history), size):
        messages += exchange(len(messages), history[start : start + size])
    functions = [tool(number, args.strict) for number in range(20)]
    first = ask(port, engine, args.api, messages, functions)
    turns = []
    for start in range(len(history), len(history) + args.turns * TURN_CHARACTERS, TURN_CHARACTERS):
        messages += exchange(len(messages), source[start : start + TURN_CHARACTERS])
        turns.append(ask(port, engine, args.api, messages, functions))

    print(f"first turn: {first.tokens:,} tokens, {first.seconds * 1e3:.0f} ms")
    print(
        f"further turns, up to {turns[-1].tokens:,} tokens: "
        f"median {statistics.median(turn.seconds for turn in turns) * 1e3:.1f} ms, "
        f"most {max(turn.seconds for turn in turns) * 1e3:.1f} ms; "
        f"median wall time {statistics.median(turn.wall_seconds for turn in turns) * 1e3:.1f} ms; "
        f"median stall {statistics.median(turn.stall_seconds for turn in turns) * 1e3:.1f} ms, "
        f"longest {max(turn.stall_seconds for turn in turns) * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    main()
