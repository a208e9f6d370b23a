"""Start a server with a small KV pool, load it with mixed requests, and check that nothing is lost or leaked.

    python scripts/soak.py MODEL [--requests 20000] [--clients 512] [flags of mlaserve serve]

The model needs a tokenizer and a chat template; `--load-format dummy` will do for weights. The exit status is non-zero
if a reply is missing or wrong in form, a page stays held, nothing was preempted, or a process keeps growing.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from server_process import LaunchError, serving

CONTEXT = 512
PAGE = 16
LONGEST_REPLY = 48
KINDS = {"whole": 4, "stream": 4, "chat": 3, "batch": 1, "scores": 1, "stop": 1, "format": 1, "bad": 2, "leave": 3}
BAD_FIELDS = [{"prompt": [-1]}, {"prompt": [5] * CONTEXT}, {"temperature": -1}, {"n": 0}, {"guided_regex": "("}]
FLOOD_EVERY, FLOOD_REPLY = 1000, 192  # a flood's replies together outgrow the pool, so some must be preempted
CHOICES = ["yes", "no", "maybe so"]

Json = dict[str, Any]


class Soak:
    def __init__(self, session: aiohttp.ClientSession, requests: int, pages: int, seed: int) -> None:
        self.session = session
        self.requests = requests
        self.pages = pages
        self.seed = seed
        self.done: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory: list[dict[str, float]] = []  # after each quarter of the requests
        self._numbers = iter(range(requests))

    async def client(self) -> None:
        for number in self._numbers:
            draw = random.Random(f"{self.seed} {number}")
            kind = draw.choices(list(KINDS), list(KINDS.values()))[0] if number % FLOOD_EVERY else "flood"
            try:
                await self._one(kind, draw)
            except Exception as error:
                self.faults.append(f"request {number} ({kind}): {error!r}")
            self.done[kind] += 1
            if self.done.total() * 4 // self.requests > len(self.memory):
                self.memory.append(resident_mib())
                print(f"{self.done.total()} requests, {len(self.faults)} faults, {self.memory[-1]}", file=sys.stderr)

    async def metric(self, name: str) -> float:
        async with self.session.get("/metrics") as response:
            values = re.findall(rf"^\w+:{name}{{.*}} (\S+)$", await response.text(), re.MULTILINE)
        expect(bool(values), f"/metrics lacks {name}")
        return sum(map(float, values))

    async def _one(self, kind: str, draw: random.Random) -> None:
        shared = [10 + draw.randrange(8)] * draw.choice([0, 0, PAGE, 3 * PAGE])
        prompt = shared + [draw.randrange(10, 250) for _ in range(draw.randint(1, 40))]
        length = FLOOD_REPLY if kind == "flood" else draw.randint(1, LONGEST_REPLY)
        count = {"batch": 4, "flood": self.pages * PAGE * 5 // 4 // FLOOD_REPLY}.get(kind, 1)
        body: Json = {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "return_token_ids": True}
        body |= draw.choice([{"temperature": 0}, {"top_p": 0.9}, {"seed": 1, "top_k": 5, "presence_penalty": 1}])
        if kind == "leave":
            return await self._leave(body | {"max_tokens": 200, "stream": draw.random() < 0.7}, draw.random() ** 3 * 2)
        if kind == "bad":
            async with self.session.post("/v1/completions", json=body | draw.choice(BAD_FIELDS)) as response:
                return expect((await response.json())["error"]["code"] == response.status == 400, "not refused")
        body |= {
            "stream": {"stream": True},
            "chat": {"messages": [{"role": "user", "content": str(prompt[-5:])}], "stream": draw.random() < 0.5},
            "batch": {"prompt": [prompt, prompt[::-1]], "n": 2},
            "flood": {"prompt": [prompt] * count},
            "scores": {"echo": True, "logprobs": 2},
            "stop": {"stop": ["e", " "]},
            "format": {"guided_choice": CHOICES, "ignore_eos": False, "max_tokens": LONGEST_REPLY},
        }.get(kind, {})
        entries, usage = await self._ask("/v1/chat/completions" if kind == "chat" else "/v1/completions", body)
        ends = [entry["index"] for entry in entries if entry["finish_reason"]]
        tokens = sum(len(entry["token_ids"]) for entry in entries)
        expect(ends == list(range(count)), f"the choices that ended are {ends}")
        expect(usage["completion_tokens"] == tokens, f"{tokens} tokens, but the usage is {usage}")
        expect(kind == "chat" or entries[0]["prompt_token_ids"] == prompt, "the reply is to another prompt")
        if kind == "format":
            expect(entries[0]["text"] in CHOICES, f"{entries[0]['text']!r} is none of the choices")
        elif kind == "stop":
            expect(not {"e", " "} & set(entries[0]["text"]), "the text holds a stop string")
        else:
            expect(tokens == length * len(ends), f"{tokens} tokens in place of {length} a choice")
        if kind == "scores":
            expect(len(entries[0]["logprobs"]["token_logprobs"]) == len(prompt) + length, "logprobs are missing")

    async def _ask(self, path: str, body: Json) -> tuple[list[Json], Json]:
        async with self.session.post(path, json=body | {"stream_options": {"include_usage": True}}) as response:
            text = await response.text()
        expect(response.status == 200, text)
        parts = [text]
        if body.get("stream"):
            *parts, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
            expect(last == "[DONE]", "the stream has no end")
        chunks = [json.loads(part) for part in parts]
        expect("error" not in chunks[-1], parts[-1])
        return [entry for chunk in chunks for entry in chunk["choices"]], chunks[-1]["usage"]

    async def _leave(self, body: Json, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self.session.post("/v1/completions", json=body) as response:
                expect(response.status == 200, f"status {response.status}")
                await response.read()


def expect(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def pool_pages(clients: int) -> int:
    return CONTEXT // PAGE + clients


def resident_mib() -> dict[str, float]:
    """Of the server and of each of its children, whose last argument is their name."""
    (server,) = psutil.Process().children()
    named = {"api": server} | {child.cmdline()[-1]: child for child in server.children()}
    return {name: round(process.memory_info().rss / 2**20, 1) for name, process in named.items()}


async def run(url: str, args: argparse.Namespace) -> Json:
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=args.timeout)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        soak = Soak(session, args.requests, pool_pages(args.clients), args.seed)
        started = time.monotonic()
        await asyncio.gather(*(soak.client() for _ in range(args.clients)))
        seconds = time.monotonic() - started
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        for _ in range(100):  # the last disconnects take a step or two to arrive
            if not (held := {name: value for name in gauges if (value := await soak.metric(name))}):
                break
            await asyncio.sleep(0.1)
        counters = (
            "generation_tokens",
            "num_preemptions",
            "prefix_cache_hits",
            "sentinel_hits",
            "steps",
            "graph_steps",
        )
        totals = {name: int(await soak.metric(f"{name}_total")) for name in counters}

    faults = soak.faults
    if held:
        faults.append(f"the idle server still shows {held}")
    if not totals["num_preemptions"]:
        faults.append("nothing was preempted")
    memory = {name: [sample[name] for sample in soak.memory] for name in soak.memory[0]}
    for name, (_, half, _, end) in memory.items():
        if end - half > args.growth:
            faults.append(f"{name} grew from {half} to {end} MiB over the second half")
    report = {"requests": dict(soak.done), "seconds": round(seconds, 1), **totals, "resident_mib_by_quarter": memory}
    return report | {"fault_count": len(faults), "faults": faults[:10] + faults[10:][-5:]}


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--growth", type=float, default=32, help="MiB that a process may gain in the second half (32)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for the start, and for each reply (600)")
    args, flags = parser.parse_known_args()
    if args.requests < 4 or args.clients < 1:
        parser.error("the soak needs at least 4 requests and 1 client")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    pool = f"--max-model-len {CONTEXT} --block-size {PAGE} --num-gpu-blocks-override {pool_pages(args.clients)}"
    command = [sys.executable, "-P", "-m", "mlaserve", "serve", args.model, *pool.split(), *flags]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        try:
            with serving(command, dict(os.environ), log, args.timeout) as server:
                report = asyncio.run(run(server.url, args))
        except (LaunchError, aiohttp.ClientError, psutil.Error, ValueError) as error:
            raise SystemExit(f"error: {error}\n{log.read_text()[-4000:]}") from error
        if report["faults"]:
            print(log.read_text()[-4000:], file=sys.stderr)
    print(json.dumps(report, indent=2))
    return 1 if report["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
