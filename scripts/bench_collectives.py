"""Times the kernels over peer memory, with eight ranks as streams on one GPU.

The times exclude the links, and include the ranks' competition for the one chip. Each is the median over several runs
of graphs with many calls in a row.
"""

import argparse
import os
import statistics
import time

import torch
from stream_ranks import Job, Streams
from torch import Tensor

from mlaserve.kernels.formats import FP8
from mlaserve.kernels.gpu import norm
from mlaserve.kernels.gpu.peers import collectives, dispatch
from mlaserve.kernels.gpu.peers.links import Links
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import detect_target
from mlaserve.kernels.tuning import Tuning
from mlaserve.kernels.types import Weight

HIDDEN = 7168
EXPERTS = 256
CHOICES = 8
CALLS = 100  # in a graph
REPLAYS = 10  # in a run


def microseconds(ranks: Streams, call: Job) -> str:
    def job(links: Links) -> None:
        for _ in range(CALLS):
            call(links)

    ranks.capture(job)
    runs = []
    for _ in range(5):
        started = time.perf_counter()
        ranks.replay(REPLAYS)
        runs.append((time.perf_counter() - started) / (REPLAYS * CALLS))
    return "stalled" if any(ranks.stalled) else f"{1e6 * statistics.median(runs):.1f}"


def all_reduces(ranks: Streams, x: Tensor, feeds: Weight) -> dict[str, Job]:
    rest = torch.randn_like(x[0]), torch.ones_like(x[0, 0]), 1e-6, 1.0, feeds
    return {
        "one shot": lambda links: collectives.one_shot(links, x[links.rank]),
        "two shots": lambda links: collectives.two_shot(links, x[links.rank]),
        "one shot, norm": lambda links: norm.add_rmsnorm(
            ranks.runtime, collectives.one_shot(links, x[links.rank]), *rest
        ),
        "two shots, norm": lambda links: norm.add_rmsnorm(
            ranks.runtime, collectives.two_shot(links, x[links.rank]), *rest
        ),
        "fused": lambda links: collectives.all_reduce_norm(links, x[links.rank], *rest),
    }


def exchange(x: Tensor, feeds: Weight) -> Job:
    """Uniform routing, and experts that take no time."""
    weights, ids = torch.rand(*x.shape[:2], EXPERTS, device=x.device).topk(CHOICES)
    ids = ids.int()
    return lambda links: dispatch.exchange(
        links, EXPERTS, x[links.rank], ids[links.rank], weights[links.rank], feeds, lambda rows, *_: rows.values
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="*", default=[1, 8], help="of an all-reduce")
    parser.add_argument("--dispatch", type=int, nargs="*", default=[], metavar="TOKENS", help="a rank")
    parser.add_argument("--programs", type=int, default=56, help="the most in one rank's all-reduce")
    parser.add_argument("--no-pdl", action="store_true")
    options = parser.parse_args()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    target = detect_target(torch.device("cuda"))
    runtime = Runtime(target, Tuning(target.arch))
    runtime.pdl &= not options.no_pdl
    feeds = Weight(FP8, torch.empty(1, 16, HIDDEN, dtype=target.fp8_dtype, device="cuda"), activations=FP8)
    print(f"{options.ranks} ranks on one {torch.cuda.get_device_name()}; µs a call, excluding the links")

    def rows(tokens: int) -> Tensor:
        return torch.randn(options.ranks, tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")

    ranks = Streams(runtime, options.ranks, collectives.INBOX_BYTES, options.programs)
    for tokens in options.tokens:
        for name, call in all_reduces(ranks, rows(tokens), feeds).items():
            print(f"all-reduce of {tokens} tokens, {name}: {microseconds(ranks, call)}", flush=True)
    for tokens in options.dispatch:
        nbytes = dispatch.inbox_bytes(options.ranks, tokens, CHOICES, 2 * HIDDEN)
        ranks = Streams(runtime, options.ranks, nbytes, target.processors // options.ranks)
        print(f"dispatch and combine of {tokens} tokens: {microseconds(ranks, exchange(rows(tokens), feeds))}")


if __name__ == "__main__":
    main()
