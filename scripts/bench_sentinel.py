"""What the sentinel costs a decode step: graphs of the served kernels, against graphs of the same without its checks.

    python scripts/bench_sentinel.py r1-slice

The server has no switch for the sentinel, so this cuts the checks out of the two kernels' source.
"""

import argparse
import re
import statistics

import make_checkpoint
import profile_step
import torch

from mlaserve.kernels.gpu import experts, sampling
from mlaserve.kernels.types import TEMPERATURE
from mlaserve.server.checks.stage import Stage
from mlaserve.server.ipc.wire import GraphShape

ROWS = (1, 32, 256)
CONTEXT = 1024
CUTS = (
    (experts._combine, r"(?s) +if zero:.*", ""),
    (sampling._adjust, r"tl\.where\(broken, t\.FAULT, winner\)", "winner"),
)


def microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(5):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 5 * 1e3


@torch.inference_mode()
def measure(preset: str) -> None:
    runner = profile_step.start(preset, self_check=False)
    stage = Stage(runner)
    table = runner.table.requests
    inputs = [runner.inputs(stage.set([CONTEXT] * rows, graph=GraphShape(rows))) for rows in ROWS]
    pending = table.pending.clone()
    table.floats[:, TEMPERATURE] = 0  # greedy, the shortest step

    def step(index: int) -> None:
        table.length.fill_(CONTEXT)
        table.pending.copy_(pending)
        runner.step(inputs[index])

    def capture(index: int) -> torch.cuda.CUDAGraph:
        step(index)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step(index)
        return graph

    watched = [capture(index) for index in range(len(ROWS))]
    loaded = []
    for kernel, check, rest in CUTS:
        source, count = re.subn(check, rest, kernel.src)
        if count != 1:
            raise SystemExit(f"error: the check in {kernel.__name__} no longer matches {check!r}")
        kernel._unsafe_update_src(source)
        loaded.append(dict(kernel.device_caches))  # the first graphs still launch these
        kernel.device_caches.clear()
    for rows, on, off in zip(ROWS, watched, [capture(index) for index in range(len(ROWS))], strict=True):
        times = [(microseconds(on), microseconds(off)) for _ in range(15)]
        with_checks, without = map(statistics.median, zip(*times, strict=True))
        print(f"{rows} rows: {with_checks:.1f} µs with, {without:.1f} µs without, {with_checks / without - 1:+.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=make_checkpoint.PRESETS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    measure(args.preset)


if __name__ == "__main__":
    main()
