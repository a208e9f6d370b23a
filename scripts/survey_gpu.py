"""Verify, tune and benchmark on this machine's GPUs, and leave one file that tells how it went.

    python scripts/survey_gpu.py

It downloads nothing: the models are the built-in test model, and slices with random weights. A step that fails is
recorded, and the next one runs. The file is rewritten after each step, so Ctrl-C keeps what is done.
"""

import argparse
import importlib.util
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from compare_vllm import MODELS, stop_on_sigterm
from msgspec import Struct

_PYTHON = [sys.executable, "-P"]
_MLASERVE = [*_PYTHON, "-m", "mlaserve"]
_WORKLOADS = ["1", "32", "256", "prefill", "32x8000", "8x30000", "agents"]
_DESCRIBE = """
import json, torch, triton
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps({
    "torch": torch.__version__, "triton": triton.__version__, "runtime": torch.version.hip or torch.version.cuda,
    "gpus": [f"{card.name}, {card.multi_processor_count} processors, {card.total_memory >> 30} GiB" for card in cards],
}))
"""


class Machine(Struct):
    torch: str
    triton: str
    runtime: str | None
    gpus: list[str]


class Outcome(Struct):
    step: str  # its output is in STEP.log
    command: str
    status: int
    seconds: float


class Survey(Struct, kw_only=True):
    version: int = 1
    machine: Machine
    outcomes: list[Outcome] = []


class Step(NamedTuple):
    name: str
    command: list[str | Path]


def _script(name: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name(f"{name}.py"))]


def steps(args: argparse.Namespace, gpus: int, results: Path) -> Iterator[Step]:
    """What is right comes before what is fast. A model's checkpoint lives until its last step has run."""
    tuning = results / "tuning.json"

    def verify(name: str, *words: str | Path) -> Step:
        return Step(f"verify-{name}", [*_MLASERVE, "verify", *words, "--report", results / f"verify-{name}.json"])

    yield verify("test-model")
    if gpus >= 2:
        yield verify("test-model-tp2", "-tp", "2")
    if gpus >= 8:
        yield verify("test-model-dp2-tp4", "-dp", "2", "-tp", "4", "--enable-expert-parallel")
    yield Step("kernels", [*_script("compare_kernels"), "--json", results / "kernels.json"])

    for model in args.models:
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            limits = ["--max-model-len", "32768", "--max-num-seqs", "256"]
            tuned = ["--tuning-file", str(tuning)]
            bench = [*_script("compare_vllm"), "--engines", "mlaserve", "--relaunch", "--workloads", *_WORKLOADS]
            bench += ["--models", model, "--checkpoint", folder, *["--tiny"] * args.tiny]
            yield Step(f"make-{model}", [*_script("make_checkpoint"), model, folder, *["--tiny"] * args.tiny])
            yield verify(model, folder, *limits)
            yield Step(f"bench-{model}", [*bench, "--output", results / model])
            yield Step(f"tune-{model}", [*_MLASERVE, "tune", folder, *limits, *tuned, "--minutes", str(args.minutes)])
            yield verify(f"{model}-tuned", folder, *limits, *tuned)
            flags = f"--mlaserve-flags={shlex.join(tuned)}"
            yield Step(f"bench-{model}-tuned", [*bench, flags, "--output", results / f"{model}-tuned"])


def describe_machine() -> Machine:
    """In a process of its own, whose context then takes no memory from the servers."""
    printed = subprocess.run([*_PYTHON, "-c", _DESCRIBE], stdout=subprocess.PIPE, check=True).stdout
    return msgspec.json.decode(printed, type=Machine)


def run_step(step: Step, results: Path) -> Outcome:
    command = list(map(str, step.command))
    started = time.monotonic()
    with (results / f"{step.name}.log").open("wb") as log:
        status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
    return Outcome(step.name, shlex.join(command), status, round(time.monotonic() - started, 1))


def save(survey: Survey, results: Path, output: Path) -> None:
    (results / "survey.json").write_bytes(msgspec.json.format(msgspec.json.encode(survey)) + b"\n")
    draft = shutil.make_archive(f"{output}.part", "zip", results)
    Path(draft).replace(output)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, default=Path("mlaserve-survey.zip"), help="(mlaserve-survey.zip)")
    add("--models", nargs="+", choices=MODELS, default=["r1-slice", "kimi-slice", "mxfp4-slice", "glm52-slice"])
    add("--minutes", type=float, default=10, help="of tuning for each model (10)")
    add("--scratch", type=Path, default=Path("/dev/shm"), help="holds one checkpoint, of up to 32 GB (/dev/shm)")
    add("--tiny", action="store_true", help="tiny checkpoints and workloads, to try this script")
    args = parser.parse_args(argv)
    for folder in (args.output.parent, args.scratch):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("the benchmarks need matplotlib: pip install matplotlib")
    survey = Survey(machine=describe_machine())
    if not survey.machine.gpus:
        parser.error("torch finds no GPU")

    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder)
        save(survey, results, args.output)  # a bad path should fail now
        for step in steps(args, len(survey.machine.gpus), results):
            print(f"{step.name} ... ", end="", flush=True)
            try:
                survey.outcomes.append(outcome := run_step(step, results))
            finally:
                save(survey, results, args.output)
            print(f"{'FAILED' if outcome.status else 'passed'} in {outcome.seconds:.0f} s", flush=True)
    print(f"The results are in {args.output}")
    return int(any(outcome.status for outcome in survey.outcomes))


if __name__ == "__main__":
    stop_on_sigterm()
    sys.exit(main())
