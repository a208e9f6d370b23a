"""How a step's time grows with the context, on one GPU, for a model with random weights.

    python scripts/profile_context.py v4-slice [--contexts 4096 500000] [--prefills 12000 120000] [--drafts 3]

It also counts a decode step's launches, and sets its time against that of reading its weights once.
A decode step's context holds random entries. With drafts, this is a step's cost and says nothing of its yield.
"""

import argparse
import time
from collections.abc import Callable

import make_checkpoint
import torch
from profile_step import kernel_times, milliseconds, start

from mlaserve.models.layers.moe import Moe
from mlaserve.models.model import Model
from mlaserve.server.checks.stage import Stage
from mlaserve.server.ipc.messages import Sampling, Submit
from mlaserve.server.ipc.wire import GraphShape
from mlaserve.server.runner.runner import Runner
from mlaserve.server.scheduler.scheduler import Scheduler

PAGE = 256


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
    """Each call runs the same step of one row."""
    runner = stage.runner
    plan = stage.set([context], graph=GraphShape(1) if runner.graphs else None)
    lengths = runner.table.requests.length.clone()

    def step() -> None:
        runner.table.requests.length.copy_(lengths)
        runner.launch(plan)

    plan.replicas[0].admits = []
    return step


def prefill_seconds(runner: Runner, tokens: int) -> float:
    scheduler = Scheduler(runner.config, runner.limits)
    prompt = torch.randint(runner.model.config.vocab_size, (tokens,)).tolist()
    scheduler.submit(Submit(0, prompt, Sampling(max_tokens=1)))
    started = time.perf_counter()
    while plan := scheduler.plan():
        scheduler.update(runner.result(runner.launch(plan)))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=make_checkpoint.PRESETS)
    parser.add_argument("--contexts", type=int, nargs="*", default=[4096, 500_000], metavar="TOKENS")
    parser.add_argument("--prefills", type=int, nargs="*", default=[12_000, 120_000], metavar="TOKENS")
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--bandwidth", type=float, default=3.35, help="of the GPU's memory, in TB/s (3.35, an H100's)")
    parser.add_argument("--kernels", action="store_true", help="list each decode step's kernels")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    longest = max([PAGE, *args.contexts, *args.prefills]) + PAGE
    limits = {"max_model_len": longest, "max_num_seqs": 1, "num_gpu_blocks_override": longest // PAGE + 8}
    runner = start(args.preset, num_speculative_tokens=args.drafts, block_size=PAGE, **limits)
    layers = len(runner.model.layers)
    floor = bytes_read(runner.model) / args.bandwidth / 1e9

    stage = Stage(runner)
    for context in args.contexts:
        step = decode_step(stage, context)
        whole, _ = milliseconds(step, 50)
        kernels = kernel_times(step)
        launches = sum(int(line.split("=")[1].split("x")[0]) for line in kernels)
        line = f"decode after {context:,} tokens: {whole:.3f} ms, {launches} launches"
        if not args.drafts:
            line += f", {launches / layers:.1f} a layer; {whole / floor:.2f} times the {floor:.3f} ms for its weights"
        print(line, *(kernels if args.kernels else ()), sep="\n", flush=True)
        stage.clear()
    for tokens in args.prefills:
        print(f"prefill of {tokens:,} tokens: {min(prefill_seconds(runner, tokens) for _ in range(2)):.3f} s")


if __name__ == "__main__":
    main()
