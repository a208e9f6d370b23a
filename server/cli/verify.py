"""`mlaserve verify`."""

import argparse
import tempfile
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from mlaserve.models.errors import ConfigError
from mlaserve.server import testmodel
from mlaserve.server.checks.report import RANKS_FILE, Check, RankReport, Report, Score, faults, package_versions
from mlaserve.server.cli.flags import add_engine_flags
from mlaserve.server.cli.settings import engine_config, model_argument
from mlaserve.server.config import EngineConfig
from mlaserve.server.engine.client import Engine
from mlaserve.server.engine.headless import run_headless
from mlaserve.server.ipc.messages import Stop
from mlaserve.server.process.child import EngineDied
from mlaserve.server.testmodel.problems import LONGEST_EXCHANGE, make_problems
from mlaserve.server.testmodel.scoring import count_solved

_REQUIRED_SHARE = 0.9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [flags]"
    parser.epilog = "Without a model, it checks the built-in test model and also scores it on word problems."
    parser.add_argument("--report", type=Path, default=Path("mlaserve-verify.json"), help="(mlaserve-verify.json)")
    parser.add_argument("--num-problems", type=int, default=100, help="for the test model (100)")
    add_engine_flags(parser, serving=True)


def run(args: argparse.Namespace) -> int:
    config = replace(engine_config(args, str(testmodel.FOLDER)), verify=True)
    problems = 0 if model_argument(args) else args.num_problems
    if not model_argument(args):
        _check_scoring(config, problems)
    if config.first_rank > 0:
        run_headless(config)
        return 0
    try:
        args.report.touch()  # now, not after an hour of work
    except OSError as error:
        raise ConfigError(f"cannot write --report {args.report}: {error.strerror}") from error
    try:
        report = verify(config, problems)
        args.report.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    finally:
        if args.report.is_file() and not args.report.stat().st_size:
            args.report.unlink()
    show(report, args.report)
    return 0 if report.ok else 1


def _check_scoring(config: EngineConfig, problems: int) -> None:
    if problems < 1:
        raise ConfigError(f"--num-problems must be at least 1, not {problems}")
    if config.load_format == "dummy":
        raise ConfigError("--load-format dummy needs a model: with random weights, the test model solves nothing")
    if 0 < (config.max_model_len or 0) < LONGEST_EXCHANGE:
        raise ConfigError(f"the test model's problems need a --max-model-len of at least {LONGEST_EXCHANGE}")


def verify(config: EngineConfig, problems: int) -> Report:
    """A crash of the engine is a finding too; bad flags are not."""
    started = time.monotonic()
    ranks = list[RankReport]()
    score = None
    error = None
    with tempfile.TemporaryDirectory() as folder, Engine(replace(config, report_dir=folder)) as engine:
        try:
            engine.wait_ready()
            ranks = msgspec.json.decode(Path(folder, RANKS_FILE).read_bytes(), type=list[RankReport])
            if problems:
                solved = count_solved(engine, make_problems(problems))
                score = Score(problems, solved, int(_REQUIRED_SHARE * problems))
        except EngineDied as death:
            error = str(death)
        first = next(iter(faults(ranks)), None)
        ok = not first and not error and (score is None or score.solved >= score.required)
        if not ok and not error:
            engine.send(Stop("verify found a fault; the first node has the report"))
    return Report(
        ok=ok,
        first_fault=first,
        error=error,
        test_model=score,
        seconds=round(time.monotonic() - started, 1),
        versions=package_versions(),
        settings={key: value for key, value in msgspec.to_builtins(config).items() if key != "report_dir"},
        ranks=ranks,
    )


def show(report: Report, path: Path) -> None:
    groups: dict[tuple[str, str], list[Check]] = {}
    for check in sorted((check for rank in report.ranks for check in rank.checks), key=lambda c: c.precedence):
        groups.setdefault((check.stage, check.operation), []).append(check)
    table = Table("stage", "operation", "checks", "failed", "worst error", "its tolerance", box=None)
    for (stage, operation), checks in groups.items():
        worst = max(checks, key=lambda check: float("inf") if check.error is None else check.error / check.tolerance)
        failed = sum(not check.ok for check in checks)
        error = "not finite" if worst.error is None else f"{worst.error:.2g}"
        cells = stage, operation, str(len(checks)), str(failed), error, f"{worst.tolerance:.2g}"
        table.add_row(*cells, style="bold red" if failed else None)
    if groups:
        Console().print(table)
    if any(rank.kernels == "generic" for rank in report.ranks):
        print("The specialised kernels failed, so the model was compared on the generic ones. The log says why.")
    if any(rank.kernels == "reference" for rank in report.ranks):
        print("This ran on a CPU, so it says nothing about the GPU kernels.")
    if score := report.test_model:
        print(f"The test model solved {score.solved} of {score.problems} problems; it needs {score.required}.")
    if report.first_fault:
        print(f"First fault: {report.first_fault}")
    if report.error:
        print(f"The engine failed: {report.error}")
    print(f"{'PASSED' if report.ok else 'FAILED'} in {report.seconds:g} s. The report is {path}")
