"""The loads under which servers are compared."""

import asyncio
from collections.abc import Sequence
from time import process_time

import numpy as np
from msgspec.structs import replace

from mlaserve.server.bench.load import completion, measure, send
from mlaserve.server.bench.results import Level, TimedReply, Workload, summarize
from mlaserve.server.client.remote import Remote, RemoteError


def _load(clients: int, requests: int, input_len: int, output_len: int) -> Workload:
    return Workload(
        concurrency=clients, requests=requests, input_len=input_len, output_len=output_len, vocab_size=16000
    )


DECODE = {str(clients): _load(clients, requests, 1024, 256) for clients, requests in ((1, 5), (32, 64), (256, 512))}
GREEDY = DECODE | {"prefill": _load(4, 32, 8192, 1)}
SAMPLED = {f"sampled-{name}": replace(load, temperature=0.7, top_p=0.9) for name, load in DECODE.items()}
LONG = {
    "32x8000": _load(32, 32, 8000, 512),
    "8x30000": _load(8, 8, 30000, 256),
    "agents": _load(16, 96, 6000, 96),  # see `_converse`
    "context-4k": _load(1, 2, 4000, 256),
    "context-120k": _load(1, 1, 120_000, 256),
}
WORKLOADS = GREEDY | SAMPLED | LONG


def longest_context(name: str) -> int:
    load = WORKLOADS[name]
    turns = load.requests // load.concurrency
    if name == "agents":
        return load.input_len + turns * (load.input_len // 2 + load.output_len)
    return load.input_len + load.output_len


def _shrink(load: Workload) -> Workload:
    clients = max(load.concurrency // 32, min(load.concurrency, 2))
    lengths = {"input_len": load.input_len // 32, "output_len": min(load.output_len, 8)}
    return replace(load, concurrency=clients, requests=2 * clients, vocab_size=256, **lengths)


async def _converse(remote: Remote, model: str, load: Workload, seed: Sequence[int]) -> Level:
    """Each client holds one conversation, on a system prompt of `input_len` that all share and the server has seen.

    A turn adds from 1/30 to 1/2 as many tokens. Random ones stand for the replies, so every server gets the same.
    """
    random = np.random.default_rng(seed)
    system = random.integers(load.vocab_size, size=load.input_len).tolist()
    conversations = []
    for _ in range(load.concurrency):
        history = list(system)
        conversations.append(requests := [])
        for _ in range(load.requests // load.concurrency):
            added = random.integers(load.input_len // 30, load.input_len // 2, endpoint=True)
            history += random.integers(load.vocab_size, size=added).tolist()
            requests.append(completion(model, load, history, load.output_len))
            history += random.integers(load.vocab_size, size=load.output_len).tolist()
    if error := (await send(remote, completion(model, load, system, 1))).error:
        raise RemoteError(f"the warm-up failed: {error}")

    replies: list[TimedReply] = []

    async def client(index: int) -> None:
        for request in conversations[index]:
            replies.append(await send(remote, request))

    cpu_before = process_time()
    await asyncio.gather(*map(client, range(load.concurrency)))
    return summarize(load, replies, process_time() - cpu_before)


async def run_workload(url: str, name: str, tiny: bool, attempt: int) -> Level:
    async with Remote(url, timeout=900) as remote:  # vLLM compiles and tunes its KDA kernels in the first request
        load = _shrink(WORKLOADS[name]) if tiny else WORKLOADS[name]
        run = _converse if name == "agents" else measure
        return await run(remote, await remote.first_model(), load, [list(WORKLOADS).index(name), attempt])
