"""Measure the KV cache in host memory: what a hit saves, what agents gain, and what it costs while unused.

    python scripts/bench_host_memory.py r1-slice

Two engines run in their own processes, on random weights and without HTTP. They differ only in --kv-offloading-size,
and take turns on the one device. The device's cache holds a third of what the agents' histories come to.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import make_checkpoint
import numpy as np

from mlaserve.server.config import make_config
from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc.messages import ResetPrefixCache, Sampling, Submit

PAGE = 64
AGENTS = 24
WORKING = 6  # agents with a request in the engine at once; the others are running their tools
TURNS = 4  # timed, after the one that brings each history


class Client:
    def __init__(self, engine: Engine, vocabulary: int, scale: int) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._scale = scale
        self._ids = itertools.count()
        self._random = np.random.default_rng(0)

    def first_token(self) -> tuple[float, float]:
        """Seconds for a long prompt, and the share of it that was cached, after others have filled the device."""
        self._engine.send(ResetPrefixCache())
        prompts = [self._text(30_000) for _ in range(AGENTS // 3 + 5)]
        self._run(iter(prompts), 1, WORKING)
        runs = [self._run(iter([prompt]), 1, 1) for prompt in prompts[:3]]
        return statistics.median(seconds for seconds, _ in runs), min(cached for _, cached in runs)

    def agents(self) -> tuple[float, float]:
        """Turns a second, and the share of their prompts that was cached. A turn adds 1,500 tokens, and gets 100."""
        self._engine.send(ResetPrefixCache())
        histories = [self._text(24_000) for _ in range(AGENTS)]
        self._run(iter(histories), 1, WORKING)
        prompts = []
        for _ in range(TURNS):
            for agent in self._random.permutation(AGENTS):
                histories[agent] = histories[agent] + self._text(1500)
                prompts.append(histories[agent])
        seconds, cached = self._run(iter(prompts), max(100 // self._scale, 2), WORKING)
        return len(prompts) / seconds, cached

    def unused(self) -> float:
        """Output tokens a second for 32 clients, whose requests all fit the device."""
        self._engine.send(ResetPrefixCache())
        output_len = max(256 // self._scale, 2)
        seconds, _ = self._run(iter([self._text(1024) for _ in range(32)]), output_len, 32)
        return 32 * output_len / seconds

    def _text(self, tokens: int) -> list[int]:
        return self._random.integers(self._vocabulary, size=tokens // self._scale).tolist()

    def _run(self, prompts: Iterator[list[int]], output_len: int, at_once: int) -> tuple[float, float]:
        """Seconds, and the share of the prompts that was cached."""
        started = time.perf_counter()
        running = tokens = cached = 0
        while True:
            for prompt in itertools.islice(prompts, at_once - running):
                self._engine.send(Submit(next(self._ids), prompt, Sampling(max_tokens=output_len)))
                running += 1
                tokens += len(prompt)
            if not running:
                return time.perf_counter() - started, cached / tokens
            update = self._engine.receive()
            assert update
            for output in update.outputs:
                if output.error:
                    raise SystemExit(f"error: a request failed: {output.error}")
                cached += output.start.cached_tokens if output.start else 0
                running -= bool(output.finish)


def report(without: Client, offloading: Client) -> None:
    rounds = [[client.unused() for client in (without, offloading)] for _ in range(4)]
    off, on = np.median(rounds[1:], axis=0)  # the first round warms up
    print(f"nothing evicted: {off:.0f} output tokens/s without, {on:.0f} with; cost {1 - on / off:.1%}", flush=True)
    (off, off_cached), (on, on_cached) = without.first_token(), offloading.first_token()
    print(
        f"first token of an evicted prompt: {off * 1e3:.1f} ms without ({off_cached:.0%} cached), "
        f"{on * 1e3:.1f} ms with ({on_cached:.0%}); ratio {off / on:.2f}",
        flush=True,
    )
    (off, off_cached), (on, on_cached) = without.agents(), offloading.agents()
    print(
        f"agents: {off:.1f} turns/s without ({off_cached:.0%} cached), "
        f"{on:.1f} with ({on_cached:.0%}); ratio {on / off:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=make_checkpoint.PRESETS)
    parser.add_argument("--tiny", action="store_true", help="a model of a few MB and short prompts, for a CPU")
    parser.add_argument("--kv-offloading-size", type=float, default=11, metavar="GIB")
    args = parser.parse_args()
    scale = 100 if args.tiny else 1
    pages = -(-30_200 // scale // PAGE)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        sizes = make_checkpoint.preset_config(args.preset, None, False, args.tiny)
        make_checkpoint.write_config(Path(folder), sizes, make_checkpoint.PRESETS[args.preset][1])
        flags = {"load_format": "dummy", "self_check": False, "block_size": PAGE, "max_num_seqs": 32}
        flags |= {"max_model_len": pages * PAGE, "num_gpu_blocks_override": AGENTS * pages // 3}
        engines = [
            stack.enter_context(Engine(make_config(model=folder, kv_offloading_size=size, **flags)))
            for size in (None, args.kv_offloading_size / scale)
        ]
        for engine in engines:
            engine.wait_ready()
        report(*(Client(engine, sizes["vocab_size"], scale) for engine in engines))


if __name__ == "__main__":
    main()
