"""Time the scheduler alone, with a stand-in for the workers.

    python scripts/bench_scheduler.py

Requests are of all ages, so steps mix decoding with new pages, endings, admissions and prompt chunks.
Times are the CPU's. "plan" includes encoding the message; "update" takes in the results and encodes the outputs,
which the front end unpacks.
"""

import argparse
import itertools
import random
import time
from collections import deque

import msgspec
import numpy as np

from mlaserve.server.config import make_config
from mlaserve.server.ipc.messages import Output, Sampling, Submit
from mlaserve.server.ipc.wire import Limits, Plan, Result
from mlaserve.server.scheduler.scheduler import Scheduler, calm_collector

PROMPT = 1024
LONGEST_REPLY = 1024
PAGE = 64


def results_of(plan: Plan) -> list[Result]:
    """Every sequence keeps one token, and it is always the same one."""
    sample = np.array([1, 0, 7000], np.int32).tobytes()
    return [
        Result(index, sample * plan.sequences[index], [], [[] for _ in replica.chunks], [False] * len(replica.chunks))
        for index, replica in enumerate(plan.replicas)
    ]


def measure(requests: int, replicas: int, steps: int) -> dict[str, np.ndarray]:
    """Per step: milliseconds of each part, and the sequences in it. A request that ends is replaced."""
    context = PROMPT + LONGEST_REPLY
    rows = -(-requests // replicas)
    config = make_config(model="none", data_parallel_size=replicas, block_size=PAGE)
    scheduler = Scheduler(config, Limits(context, rows, max(16384, 2 * rows), rows * context // PAGE, buckets=(rows,)))
    ids = itertools.count()
    lengths = random.Random(0)
    generator = np.random.default_rng(0)

    def submit() -> None:
        sampling = Sampling(max_tokens=lengths.randint(1, LONGEST_REPLY))
        scheduler.submit(Submit(next(ids), generator.integers(100_000, size=PROMPT).tolist(), sampling))

    for _ in range(requests):
        submit()
    calm_collector()
    flying = deque[Plan]()
    records = list[tuple[float, float, int]]()
    while len(records) < steps:
        started = time.process_time()
        plan = scheduler.plan()
        assert plan
        msgspec.msgpack.encode(plan)
        planning = time.process_time() - started
        flying.append(plan)
        if len(flying) == 1:
            continue
        results = results_of(flying.popleft())
        started = time.process_time()
        for result in results:
            scheduler.update(result)
        msgspec.msgpack.encode(update := scheduler.take_update())
        updating = time.process_time() - started
        if records or sum(plan.sequences) >= 0.98 * requests:
            records.append((1000 * planning, 1000 * updating, sum(plan.sequences)))
        for output in update.packed:
            if isinstance(output, Output) and output.finish:
                submit()
    return dict(zip(("plan", "update", "running"), np.array(records).T, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, nargs="+", default=[2048, 20480])
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    print("requests  running  plan ms: median     p99  update ms: median     p99")
    for requests in args.requests:
        times = measure(requests, args.replicas, args.steps)
        plan, update = (np.percentile(times[part], [50, 99]) for part in ("plan", "update"))
        print(
            f"{requests:8}  {times['running'].mean():7.0f}  "
            f"{plan[0]:15.2f} {plan[1]:7.2f}  {update[0]:17.2f} {update[1]:7.2f}"
        )


if __name__ == "__main__":
    main()
