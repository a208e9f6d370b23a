"""`mlaserve tune`."""

import argparse
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from mlaserve.kernels.tuning import Rule, TuningFile, read_tuning, write_tuning
from mlaserve.models.errors import ConfigError
from mlaserve.server.cli.flags import add_engine_flags
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.engine.preflight import read_model

if TYPE_CHECKING:
    from mlaserve.server.tuning.search import SearchResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [--minutes N] [flags]"
    parser.add_argument(
        "--minutes", type=float, default=20, metavar="N", help="stop searching after this long, and save the best (20)"
    )
    parser.add_argument("--rounds", type=int, default=4, metavar="N", help="steps away from the defaults, at most (4)")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = engine_config(args)
    if not (args.minutes > 0 and args.rounds > 0):
        raise ConfigError("--minutes and --rounds must be above 0")
    if config.deterministic:
        raise ConfigError("tune without --deterministic; a deterministic server uses the same file")
    if config.portable_kernels:
        raise ConfigError("tune does not support --portable-kernels")
    folder, _ = read_model(config)
    import torch

    if config.device == "cpu" or not torch.cuda.is_available():
        raise ConfigError("tuning times kernels, so it needs a GPU; `mlaserve compile` works without one")
    from mlaserve.kernels.target import detect_target
    from mlaserve.server.tuning.jobs import find_jobs
    from mlaserve.server.tuning.search import Search
    from mlaserve.server.worker import startup
    from mlaserve.server.worker.devices import default_tuning_file

    startup.logger.setLevel(logging.WARNING)  # it would speak of weights that do not exist
    target = detect_target(torch.device("cuda"))
    path = Path(config.tuning_file or default_tuning_file(target.arch))
    source = f"mlaserve {version('mlaserve')} on {torch.cuda.get_device_name()}, torch {torch.__version__}"
    save(path, target.arch, source, [])  # a bad path should fail before the search
    jobs, dtype = find_jobs(config, folder, target)
    search = Search(target, jobs, dtype)
    with Progress(console=Console(stderr=True), transient=True) as bar, suppress(KeyboardInterrupt):
        task = bar.add_task(f"Tuning {len(search.findings)} kernel shapes", total=None)
        search.run(args.rounds, 60 * args.minutes, lambda done, total: bar.update(task, completed=done, total=total))
    reached = [finding for finding in search.findings if finding.after]
    sound = [finding for finding in reached if math.isfinite(finding.after)]
    save(path, target.arch, source, [finding.rule for finding in sound])
    console = Console(highlight=False, markup=False, width=160)
    console.print(_table(reached))
    candidates = sum(len(finding.tried) for finding in reached)
    wrong = sum(finding.wrong for finding in reached)
    console.print(f"{candidates} candidates, of which {wrong} gave wrong results and were passed over")
    if miscompiled := sum(finding.miscompiled for finding in reached):
        console.print(f"{miscompiled} were not run, because their code holds a known fault of the compiler")
    console.print(f"saved {len(sound)} of {len(search.findings)} kernel shapes in {path}", soft_wrap=True)
    return int(len(sound) < len(reached))


def save(path: Path, arch: str, source: str, rules: Sequence[Rule]) -> None:
    """Rules for other shapes stay, so one file serves several models and layouts."""
    try:
        earlier = read_tuning(path) if path.exists() else TuningFile(version=2, arch=arch, rules=[])
        if earlier.arch != arch:
            raise ValueError(f"it is for {earlier.arch}, not for this {arch}")
        replaced = [(rule.kernel, rule.when, rule.upto) for rule in rules]
        kept = [rule for rule in earlier.rules if (rule.kernel, rule.when, rule.upto) not in replaced]
        write_tuning(path, TuningFile(version=2, arch=arch, source=source, rules=[*rules, *kept]))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot save to the tuning file {path}: {error}") from error


def _table(findings: list["SearchResult"]) -> Table:
    times = (Column(title, justify="right") for title in ("before, µs", "after, µs"))
    table = Table("kernel", "shape", *times, box=None, pad_edge=False)
    for finding in findings:
        kernel, fields = finding.key
        after = f"{finding.after:,.1f}" if math.isfinite(finding.after) else "NO CANDIDATE IS RIGHT"
        table.add_row(kernel, " ".join(f"{name}={value}" for name, value in fields), f"{finding.before:,.1f}", after)
    return table
