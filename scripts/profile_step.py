"""Where a step's time goes on one GPU: decode graphs and prefills of a model with random weights, kernel by kernel.

    python scripts/profile_step.py r1-slice [--decode 1 32 256] [--prefill 1024 8192] [--drafts 3]

Launches overlap, so each kernel is charged the time from its predecessor's end to its own.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import make_checkpoint
import torch

from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.config import make_config
from mlaserve.server.ipc.messages import Sampling, Submit
from mlaserve.server.ipc.wire import Plan
from mlaserve.server.runner.runner import Runner
from mlaserve.server.scheduler.scheduler import Scheduler
from mlaserve.server.worker import startup
from mlaserve.server.worker.devices import choose_ops

CONTEXT = 1152  # halfway through a request of the serving benchmark


def start(preset: str, tiny: bool = False, **flags: Any) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        own_drafter = bool(flags.get("num_speculative_tokens")) and not flags.get("speculative_model")
        sizes = make_checkpoint.preset_config(preset, None, own_drafter, tiny)
        make_checkpoint.write_config(Path(folder), sizes, make_checkpoint.PRESETS[preset][1])
        limits = {"max_model_len": 16384, "max_num_seqs": 256, "num_gpu_blocks_override": 5500}
        config = make_config(model=folder, load_format="dummy", **limits | flags)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return startup.start(config, Path(folder), device, unconnected_mesh(), choose_ops(config, device))


def _submitted(runner: Runner, rows: int, tokens: int, **sampling: Any) -> Scheduler:
    scheduler = Scheduler(runner.config, runner.limits)
    for row, prompt in enumerate(torch.randint(runner.model.config.vocab_size, (rows, tokens)).tolist()):
        scheduler.submit(Submit(row, prompt, Sampling(**{"max_tokens": 64, "temperature": 0.0} | sampling)))
    return scheduler


def decode_step(runner: Runner, rows: int, context: int = CONTEXT, **sampling: Any) -> Callable[[], object]:
    """Prefills the rows. Each call then runs the same step on them, from the same lengths."""
    scheduler = _submitted(runner, rows, context, **sampling)
    while (plan := scheduler.plan()) and plan.replicas[0].chunks:
        scheduler.update(runner.result(runner.launch(plan)))
    assert isinstance(plan, Plan) and plan.sequences == [rows]
    lengths = runner.table.requests.length.clone()

    def step() -> None:
        runner.table.requests.length.copy_(lengths)
        runner.launch(plan)

    step()
    plan.replicas[0].pages = b""
    return step


def prefill_step(runner: Runner, tokens: int) -> Callable[[], object]:
    plan = _submitted(runner, 1, tokens).plan()
    assert plan and plan.tokens == [tokens]
    return lambda: runner.launch(plan)


def milliseconds(step: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Of a step among others, and of the host's part in it."""
    step()
    hosts = []
    for _ in range(3):
        torch.cuda.synchronize()
        started = time.perf_counter()
        step()
        hosts.append(time.perf_counter() - started)
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats * 1e3, statistics.median(hosts) * 1e3


def kernel_times(step: Callable[[], object]) -> list[str]:
    """The device waits at first, so that the host's pace leaves no gaps."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda._sleep(100_000_000)
        step()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = [
            event for event in json.loads(Path(file.name).read_text())["traceEvents"] if event.get("cat") == "kernel"
        ]
    events.sort(key=lambda event: event["ts"] + event["dur"])
    charged = defaultdict(list)
    for before, event, after in zip(events, events[1:], [*events[2:], events[0]], strict=False):
        name = f"{event['name'][:40]} {event['args']['grid']} > {after['name'][:14]}"
        charged[name].append(event["ts"] + event["dur"] - before["ts"] - before["dur"])
    return [
        f"{sum(times):9.0f} µs = {len(times):3} x {statistics.mean(times):7.1f}  {name}"
        for name, times in charged.items()
    ]


def report(label: str, step: Callable[[], object], repeats: int, kernels: bool = True) -> None:
    whole, host = milliseconds(step, repeats)
    print(
        f"{label}: {whole:.3f} ms a step; the host needs {host:.3f} ms",
        *(kernel_times(step) if kernels else ()),
        sep="\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=make_checkpoint.PRESETS)
    parser.add_argument("--decode", type=int, nargs="*", default=[1, 32, 256], metavar="ROWS")
    parser.add_argument("--prefill", type=int, nargs="*", default=[1024, 8192], metavar="TOKENS")
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--tuning-file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    runner = start(args.preset, num_speculative_tokens=args.drafts, tuning_file=args.tuning_file)
    for rows in args.decode:
        report(f"decode, {rows} rows", decode_step(runner, rows), 50)
    for tokens in args.prefill:
        report(f"prefill, {tokens} tokens", prefill_step(runner, tokens), 5)


if __name__ == "__main__":
    main()
