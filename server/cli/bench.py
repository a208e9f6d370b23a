"""Measure the throughput and latency of any OpenAI-compatible server at several concurrencies."""

import argparse
import importlib.util
import resource
import secrets
import sys
from functools import partial
from pathlib import Path

import msgspec
import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from mlaserve.server.bench.display import caveats, latency_table, save_plot, throughput_table
from mlaserve.server.bench.load import measure
from mlaserve.server.bench.results import BenchReport, Workload
from mlaserve.server.cli.connect import add_server_arguments, bounded, choose_model, open_remote
from mlaserve.server.client.remote import RemoteError

_count = bounded(int, 1)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]


def _output_file(text: str) -> Path:
    path = Path(text)
    if not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    return path


def _plot_file(text: str) -> Path:
    if not text.endswith((".png", ".svg", ".pdf")):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plots need matplotlib, which the `plot` extra installs")
    return _output_file(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    add = parser.add_argument_group("load").add_argument
    add("--concurrency", type=_counts, default=[1, 32, 256], metavar="N,N", help="clients at each level (1,32,256)")
    add("--requests", type=_counts, metavar="N,N", help="for all levels, or for each (2 a client, at least 8)")
    add("--input-len", type=_count, default=1024, help="random token ids in each prompt (1024)")
    add("--output-len", type=_count, default=256, help="tokens in each reply; EOS is ignored (256)")
    add("--vocab-size", type=bounded(int, 2, 2**31), default=10000, help="prompt ids stay below this (10000)")
    add("--temperature", type=bounded(float, 0), default=0.0, help="default: 0, greedy")
    add("--top-p", type=bounded(float, 0, 1), default=1.0, help="default: 1")
    add("--seed", type=bounded(int, 0, 2**63), help="of the prompts (a new one, so that a rerun hits no prefix cache)")
    add = parser.add_argument_group("output").add_argument
    add("--json", type=_output_file, metavar="FILE", help="write the report here, after every level")
    add("--plot", type=_plot_file, metavar="FILE", help="plot throughput against latency")


def _workloads(args: argparse.Namespace) -> list[Workload]:
    requests = args.requests or [max(8, 2 * clients) for clients in args.concurrency]
    if len(requests) == 1:
        requests = requests * len(args.concurrency)
    if len(requests) != len(args.concurrency):
        raise ValueError(f"--requests needs one count, or one for each of the {len(args.concurrency)} levels")
    shared = {key: getattr(args, key) for key in ("input_len", "output_len", "vocab_size", "temperature", "top_p")}
    workloads = [Workload(concurrency=c, requests=r, **shared) for c, r in zip(args.concurrency, requests, strict=True)]
    for workload in workloads:
        if workload.requests < workload.concurrency:
            raise ValueError(f"{workload.requests} requests cannot occupy {workload.concurrency} clients")
    return workloads


def _allow_connections(count: int) -> None:
    needed = count + 64
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise ValueError(f"{count} clients need {needed} open files, and this system allows {hard}")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


async def _sweep(args: argparse.Namespace, workloads: list[Workload]) -> BenchReport:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    async with open_remote(args) as remote:
        seed = secrets.randbits(32) if args.seed is None else args.seed
        report = BenchReport(url=remote.url, model=await choose_model(args, remote), seed=seed)
        print(f"{report.model} at {report.url}: {args.input_len} tokens in, {args.output_len} out, seed {seed}")
        try:
            with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as progress:
                for index, workload in enumerate(workloads):
                    task = progress.add_task(f"concurrency {workload.concurrency}", total=workload.requests)
                    advance = partial(progress.advance, task)
                    report.levels.append(await measure(remote, report.model, workload, (seed, index), advance))
                    if args.json:
                        args.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        finally:  # the levels that ended are worth showing even if a later one is cut off
            if report.levels:
                Console().print(throughput_table(report.levels), latency_table(report.levels))
            for level in report.levels:
                for note in caveats(level):
                    print(note, file=sys.stderr)
    return report


def run(args: argparse.Namespace) -> int:
    try:
        workloads = _workloads(args)
        _allow_connections(max(args.concurrency))
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    try:
        report = uvloop.run(_sweep(args, workloads))
        if args.plot:
            save_plot({report.model: {report.url: report.levels}}, args.plot)
    except (RemoteError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return int(any(level.errors for level in report.levels))
