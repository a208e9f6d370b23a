"""How a step's time grows with the context, on one GPU, for a model with random weights.

    python scripts/profile_context.py v4-slice [--contexts 4096 500000] [--prefills 12000 120000] [--drafts 3]
    python scripts/profile_context.py v4-slice --count   # only the launches in each decode layer, which needs no GPU

It also sets a decode step's time against that of reading its weights once.
A decode step's context holds random entries. With drafts, this is a step's cost and says nothing of its yield.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import make_checkpoint
import torch
from profile_step import kernel_times, milliseconds, start

from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning
from mlaserve.models.hooks import ENDS
from mlaserve.models.layers.moe import Moe
from mlaserve.models.loader import META
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.models.model import Model
from mlaserve.server.checks.stage import Stage
from mlaserve.server.config import make_config
from mlaserve.server.ipc.messages import Sampling, Submit
from mlaserve.server.ipc.wire import GraphShape
from mlaserve.server.runner.dummy import dummy_plan
from mlaserve.server.runner.runner import Runner
from mlaserve.server.scheduler.scheduler import Scheduler
from mlaserve.server.worker.startup import load_model

PAGE = 256
GIB = 2**30


class _Counting(Runtime):
    """Launches nothing. A launch belongs to the layer that last showed a tensor."""

    def __init__(self) -> None:
        super().__init__(TARGETS["sm90"], Tuning("sm90"))
        self.layer = ENDS
        self.launches = Counter[int]()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.launches[self.layer] += 0 not in grid

    def watch(self, layer: int, point: str, tensor: torch.Tensor) -> None:
        self.layer = layer


def layer_launches(preset: str, max_model_len: int) -> list[int]:
    """In each layer of a decode step of one row, on an H100."""
    runtime = _Counting()
    with tempfile.TemporaryDirectory() as folder:
        sizes = make_checkpoint.preset_config(preset, None, False, False)
        make_checkpoint.write_config(Path(folder), sizes, make_checkpoint.PRESETS[preset][1])
        config = make_config(model=folder, max_model_len=max_model_len, max_num_seqs=1, block_size=PAGE)
        model, limits = load_model(config, Path(folder), META, unconnected_mesh(), GpuOps(runtime))
    runner = Runner(model, config, limits)
    with model.hooks.watching(runtime.watch):
        runner.step(runner.inputs(dummy_plan(runner, 1)))
    return [runtime.launches[layer.index] for layer in model.layers]


def bytes_read(model: Model) -> float:
    """Of weights, for one token: not the tables that it reads a row of, nor the experts that it does not choose."""
    unread: float = model.vocabulary.embedding.weight.nbytes
    for layer in model.layers:
        if layer.memory:
            unread += layer.memory.table.data.nbytes
        if isinstance(moe := layer.feed_forward, Moe):
            chosen = (moe.routing.top_k + moe.routing.always) / moe.held.total
            unread += (1 - chosen) * (moe.held.gate_up.nbytes + moe.held.down.nbytes)
    return model.weight_bytes - unread


def decode_step(stage: Stage, context: int) -> Callable[[], object]:
    """Each call runs a step of one row, at four late positions in turn. So one in four closes an entry of ratio 4."""
    runner = stage.runner
    plan = stage.set([context], graph=GraphShape(1) if runner.graphs else None)
    lengths = itertools.cycle([(runner.table.requests.length - back).clamp(min=0) for back in range(2, 6)])

    def step() -> None:
        runner.table.requests.length.copy_(next(lengths))
        runner.launch(plan)

    plan.replicas[0].admits = []
    plan.replicas[0].copies = []  # a made-up step has some, and a running request's has none
    return step


def prefill_seconds(runner: Runner, tokens: int) -> float:
    scheduler = Scheduler(runner.config, runner.limits)
    prompt = torch.randint(runner.model.config.vocab_size, (tokens,)).tolist()
    scheduler.submit(Submit(0, prompt, Sampling(max_tokens=1)))
    started = time.perf_counter()
    while plan := scheduler.plan():
        scheduler.update(runner.result(runner.launch(plan)))
    return time.perf_counter() - started


def memory_use() -> str:
    """Torch keeps freed blocks until memory runs out, so the process holds more than its tensors."""
    tensors = f"{torch.cuda.memory_allocated() / GIB:.1f} GiB of tensors"
    peak = f"at most {torch.cuda.max_memory_allocated() / GIB:.1f} since the cache was sized"
    return f"{tensors}, {peak}; torch holds {torch.cuda.memory_reserved() / GIB:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=make_checkpoint.PRESETS)
    parser.add_argument("--contexts", type=int, nargs="*", default=[4096, 500_000], metavar="TOKENS")
    parser.add_argument("--prefills", type=int, nargs="*", default=[12_000, 120_000], metavar="TOKENS")
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--bandwidth", type=float, default=3.06, help="in TB/s (3.06, as measured on an H100)")
    parser.add_argument("--kernels", action="store_true", help="list each decode step's kernels")
    parser.add_argument("--count", action="store_true", help="count each layer's launches, and time nothing")
    args = parser.parse_args()
    longest = max([PAGE, *args.contexts, *args.prefills]) + PAGE
    if args.count:
        return print("launches in each decode layer:", *layer_launches(args.preset, longest))
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    limits = {"max_model_len": longest, "max_num_seqs": 1, "num_gpu_blocks_override": longest // PAGE + 8}
    if not args.prefills:  # far fewer kernels to compile
        limits["max_num_batched_tokens"] = 64
    runner = start(args.preset, num_speculative_tokens=args.drafts, block_size=PAGE, **limits)
    print(f"after the start: {memory_use()}")
    floor = bytes_read(runner.model) / args.bandwidth / 1e9

    stage = Stage(runner)
    for context in args.contexts:
        step = decode_step(stage, context)
        whole, _ = milliseconds(step, 50)
        kernels = kernel_times(step)
        launches = sum(int(line.split("=")[1].split("x")[0]) for line in kernels)
        line = f"decode after {context:,} tokens: {whole:.3f} ms, {launches} launches"
        if not args.drafts:
            line += f"; {whole / floor:.2f} times the {floor:.3f} ms for its weights"
        print(line, *(kernels if args.kernels else ()), sep="\n", flush=True)
        stage.clear()
    for tokens in args.prefills:
        print(f"prefill of {tokens:,} tokens: {min(prefill_seconds(runner, tokens) for _ in range(2)):.3f} s")
    print(f"at the end: {memory_use()}")


if __name__ == "__main__":
    main()
