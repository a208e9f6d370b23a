"""Measure mlaserve and vLLM one after the other: same card, same checkpoint, same client, same workloads.

    python scripts/compare_vllm.py --output results
    python scripts/compare_vllm.py --output results --report first/comparison.json second/comparison.json

vLLM must be importable by this interpreter, and for v4-slice also the TileLang, CuTe DSL and QuACK that it depends on.
The output folder gets comparison.json, rewritten after every measurement, comparison.png and the servers' logs. The
tables go to stdout as Markdown.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import uvloop
from msgspec import Struct
from msgspec.structs import replace
from server_process import LaunchError, serving
from workloads import DECODE, GREEDY, LONG, SAMPLED, WORKLOADS, longest_context, run_workload

from mlaserve.server.bench.display import caveats, save_plot
from mlaserve.server.bench.results import Level
from mlaserve.server.client.remote import RemoteError

MODELS = (
    *("v2-lite", "kimi-slice", "r1-slice", "mxfp4-slice", "v32-slice", "glm52-slice", "glm-slice", "r1-dp-rank"),
    *("linear-slice", "v4-slice"),
)
ENGINES = {"mlaserve": ["mlaserve", "serve"], "vllm": ["vllm.entrypoints.openai.api_server"]}
VLLM_ENVIRONMENT = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",  # --launch-timeout is the limit
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# With DeepGEMM, its default for block FP8, vLLM compiles for minutes; this selects its CUTLASS kernels.
VLLM_MODEL_ENVIRONMENT = {
    "r1-slice": {"VLLM_USE_DEEP_GEMM": "0"},
    "r1-dp-rank": {"VLLM_USE_DEEP_GEMM": "0"},
    **dict.fromkeys(("v32-slice", "glm52-slice"), {"VLLM_USE_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip"}),  # noqa: RUF024
}
# vLLM caches the prefixes of a model with recurrent layers only when asked to.
MODEL_FLAGS = {"linear-slice": ["--enable-prefix-caching"]}
VLLM_MODEL_FLAGS = {
    "linear-slice": ["--prefix-match-unit", "64"],  # or hits end only at its blocks, which grow to 1,920 tokens here
    "v4-slice": ["--kv-cache-dtype", "fp8", "--block-size", "256"],  # the only cache that it has for V4 on Hopper
}
CACHE_VARIABLES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "TILELANG_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "XDG_CACHE_HOME",
)
ATTEMPTS = 3


class Run(Struct, kw_only=True):
    """One engine on one model."""

    model: str
    engine: str
    started: str
    device: str
    versions: dict[str, str]
    flags: list[str]
    environment: dict[str, str]
    launch_s: dict[str, float] = {}  # by the state of the compile caches: "empty" or "warm"
    kv_tokens: int | None = None
    levels: dict[str, Level] = {}
    errors: list[str] = []


class Comparison(Struct):
    version: int = 1
    command: str = ""
    runs: list[Run] = []


def _device() -> str:
    """Asks no framework, whose context would take memory from the servers."""
    if not shutil.which("nvidia-smi"):
        return "no NVIDIA GPU"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0] or "an unknown GPU"


def _versions(*packages: str) -> dict[str, str]:
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _serve_flags(workloads: list[str]) -> list[str]:
    longest = max(map(longest_context, workloads), default=0)
    return ["--max-model-len", str(max(1 << longest.bit_length(), 16384)), "--max-num-seqs", "256"]


@contextlib.contextmanager
def _checkpoint(model: str, args: argparse.Namespace) -> Iterator[Path]:
    if args.checkpoint:
        yield args.checkpoint
        return
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        maker = [sys.executable, str(Path(__file__).with_name("make_checkpoint.py")), model, folder]
        if subprocess.run(maker + ["--tiny"] * args.tiny + ["--mtp"] * args.mtp).returncode:
            raise SystemExit(f"error: could not make the {model} checkpoint in {args.scratch}")
        yield Path(folder)


def _compiled(caches: Path) -> set[Path]:
    """Triton and DeepGEMM leave a cubin for each kernel, and TileLang a library."""
    return {*caches.rglob("*.cubin"), *caches.rglob("*.so")}


def _measure_compiled(run: Run, caches: Path, url: str, name: str, tiny: bool) -> Level:
    """vLLM compiles some kernels on their first use, which stalls it. A workload that met one is repeated."""
    for attempt in range(ATTEMPTS):
        before = _compiled(caches)
        level = uvloop.run(run_workload(url, name, tiny, attempt))
        if _compiled(caches) <= before:
            return level
    run.errors.append(f"workload {name} still compiled kernels in the last of {ATTEMPTS} attempts")
    return level


def _caveats(name: str, level: Level) -> list[str]:
    """Conversations are meant to hit the prefix cache."""
    return caveats(replace(level, cached_tokens=0) if name == "agents" else level)


def _run_engine(run: Run, folder: Path, caches: Path, args: argparse.Namespace, save: Callable[[], None]) -> None:
    def note(text: str) -> None:
        save()
        print(f"{run.model}, {run.engine}: {text}", file=sys.stderr, flush=True)

    state = "warm" if caches.exists() else "empty"
    (caches / "xdg_cache_home").mkdir(parents=True, exist_ok=True)  # or torch caches none of its own kernels
    # A safe path keeps this checkout's `kernels` folder from posing as the package that transformers looks for.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    environment |= run.environment | {name: str(caches / name.lower()) for name in CACHE_VARIABLES}
    command = [sys.executable, "-P", "-m", *ENGINES[run.engine], "--model", str(folder), *run.flags]
    log = args.output / f"{run.model}-{run.engine}.log"
    try:
        with serving(command, environment, log, args.launch_timeout) as server:
            run.launch_s[state] = server.launch_s
            run.kv_tokens = server.kv_tokens
            if server.kv_tokens is None:
                run.errors.append(f"{log} does not state the KV cache's size")
            note(f"healthy after {server.launch_s:.1f} s with {state} caches, {server.kv_tokens} KV tokens")
            for name in (name for name in args.workloads if name not in SAMPLED or run.engine == "mlaserve"):
                level = run.levels[name] = _measure_compiled(run, caches, server.url, name, args.tiny)
                rates = f"{level.output_tokens_per_s:,.0f} output and {level.input_tokens_per_s:,.0f} input tokens/s"
                note("; ".join([f"workload {name}: {rates}", *_caveats(name, level)]))
        if state == "empty" and run.engine in args.relaunch:
            with serving(command, environment, log, args.launch_timeout) as server:
                run.launch_s["warm"] = server.launch_s
                note(f"healthy after {server.launch_s:.1f} s with warm caches")
    except (LaunchError, RemoteError) as error:
        run.errors.append(str(error))
        note(f"failed: {error}")


def _compare(args: argparse.Namespace, comparison: Comparison, save: Callable[[], None]) -> None:
    for model in args.models:
        flags = _serve_flags(args.workloads) + MODEL_FLAGS.get(model, [])
        with _checkpoint(model, args) as folder, tempfile.TemporaryDirectory() as fresh:
            for engine in args.engines:
                own_flags = VLLM_MODEL_FLAGS.get(model, []) if engine == "vllm" else []
                run = Run(
                    model=model + "-tiny" * args.tiny,
                    engine=engine,
                    started=datetime.now(UTC).isoformat(timespec="seconds"),
                    device=_device(),
                    versions=_versions(engine, "torch", "triton"),
                    flags=flags + args.serve_flags + own_flags + getattr(args, f"{engine}_flags"),
                    environment=VLLM_ENVIRONMENT | VLLM_MODEL_ENVIRONMENT.get(model, {}) if engine == "vllm" else {},
                )
                comparison.runs.append(run)
                _run_engine(run, folder, Path(args.caches or fresh).resolve() / run.model / engine, args, save)


def _figures(run: Run | None) -> dict[str, float]:
    """The table's rows. A workload in which any request failed gives none."""
    if run is None:
        return {}
    levels = {name: level for name, level in run.levels.items() if not level.errors}
    figures = {}
    if "1" in levels and (tpot := levels["1"].tpot_ms):
        figures["Time per output token, 1 client, ms"] = tpot.p50
    for name in ("32", "256"):
        if name in levels:
            figures[f"Output tokens/s, {levels[name].workload.concurrency} clients"] = levels[name].output_tokens_per_s
    if level := levels.get("prefill"):
        figures[f"Input tokens/s, {level.workload.input_len:,}-token prompts"] = level.input_tokens_per_s
    for name in (name for name in LONG if name in levels):
        if name.startswith("context") and (tpot := levels[name].tpot_ms):
            figures[f"Time per output token after {levels[name].workload.input_len:,}, ms"] = tpot.p50
        else:
            figures[f"Output tokens/s, {name}"] = levels[name].output_tokens_per_s
    for level in (levels[name] for name in GREEDY if name in levels):
        if level.ttft_ms:
            load = f"{level.workload.concurrency} × {level.workload.input_len:,} tokens"
            figures[f"Time to first token, {load}, ms"] = level.ttft_ms.p50
    figures |= {f"Time from launch to healthy, {state} caches, s": seconds for state, seconds in run.launch_s.items()}
    return figures | ({"KV tokens": run.kv_tokens} if run.kv_tokens else {})


def _number(value: float | None) -> str:
    return "–" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _by_model(comparison: Comparison) -> dict[str, dict[str, Run]]:
    """Of two runs of one engine on one model, the later one counts."""
    models: dict[str, dict[str, Run]] = {}
    for run in comparison.runs:
        models.setdefault(run.model, {})[run.engine] = run
    return models


def markdown(comparison: Comparison) -> str:
    lines = ["Latencies are medians. A ratio above 1 favours mlaserve."]
    for model, runs in _by_model(comparison).items():
        ours = _figures(runs.get("mlaserve"))
        theirs = _figures(runs.get("vllm"))
        lines += ["", f"| {model} | mlaserve | vLLM | Ratio |", "|---|--:|--:|--:|"]
        for row in ours | theirs:
            ratio = "–"
            if row in ours and row in theirs:
                ratio = f"{theirs[row] / ours[row] if row.startswith('Time') else ours[row] / theirs[row]:.2f}×"
            lines.append(f"| {row} | {_number(ours.get(row))} | {_number(theirs.get(row))} | {ratio} |")
        levels = runs["mlaserve"].levels if "mlaserve" in runs else {}
        for name in DECODE:
            greedy = levels.get(name)
            sampled = levels.get(f"sampled-{name}")
            if greedy and sampled and not (greedy.errors or sampled.errors):
                cost = 1 - sampled.output_tokens_per_s / greedy.output_tokens_per_s
                row = f"Throughput lost to temperature and top-p, concurrency {greedy.workload.concurrency}"
                lines.append(f"| {row} | {cost:.1%} | – | – |")
        lines.append("")
        for run in runs.values():
            versions = ", ".join(f"{package} {version}" for package, version in run.versions.items())
            settings = shlex.join([*(f"{key}={value}" for key, value in run.environment.items()), *run.flags])
            lines.append(f"- {run.engine} at {run.started} on {run.device} ({versions}): `{settings}`")
            notes = [*run.errors, *(note for name, level in run.levels.items() for note in _caveats(name, level))]
            lines += [f"  - {note.splitlines()[0]}" for note in notes]
    return "\n".join(lines)


def _plot(comparison: Comparison, path: Path) -> None:
    panels: dict[str, dict[str, list[Level]]] = {}
    for model, runs in _by_model(comparison).items():
        for engine in (engine for engine in ENGINES if engine in runs):  # a fixed order keeps the colours
            if levels := [level for name, level in runs[engine].levels.items() if name in DECODE and not level.errors]:
                panels.setdefault(model, {})[engine] = levels
    if panels:
        save_plot(panels, path)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FOLDER")
    add("--report", type=Path, nargs="+", metavar="JSON", help="measure nothing: merge and show earlier results")
    add("--models", nargs="+", choices=MODELS, default=MODELS[:3], help="default: the first three")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    add(
        "--workloads",
        nargs="*",
        choices=WORKLOADS,
        default=[*GREEDY, *SAMPLED],
        help="default: all but the long ones. Sampled ones run on mlaserve only",
    )
    add("--relaunch", nargs="*", choices=ENGINES, default=["mlaserve"], help="time a warm launch too (mlaserve)")
    for name, whom in (("serve", "both servers"), ("mlaserve", "mlaserve"), ("vllm", "vLLM")):
        add(f"--{name}-flags", type=shlex.split, default=[], metavar="='FLAGS'", help=f"more flags for {whom}")
    add("--checkpoint", type=Path, metavar="FOLDER", help="use this one; --models then gives its one name")
    add("--mtp", action="store_true", help="make the checkpoints with a draft layer")
    add("--scratch", type=Path, default=Path("/dev/shm"), help="holds one checkpoint at a time (/dev/shm)")
    add("--caches", type=Path, metavar="FOLDER", help="keep compile caches here for a later run (fresh ones)")
    add("--launch-timeout", type=float, default=1200.0, metavar="SECONDS")
    add("--tiny", action="store_true", help="tiny checkpoints and workloads, to try this script on a CPU")
    args = parser.parse_args(argv)
    if len(set(args.workloads)) < len(args.workloads):
        parser.error("a repeated workload would be answered from the prefix cache")
    if args.checkpoint and (len(args.models) != 1 or args.mtp or not (args.checkpoint / "config.json").is_file()):
        parser.error("--checkpoint needs a folder with config.json, one name in --models and no --mtp")
    if not (args.checkpoint or args.report or args.scratch.is_dir()):
        parser.error(f"--scratch: {args.scratch} is not a folder")
    for package in ("matplotlib", *([] if args.report else args.engines)):
        if importlib.util.find_spec(package) is None:
            parser.error(f"{package} is not importable by {sys.executable}")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(command=shlex.join(sys.argv[1:] if argv is None else argv))

    def save() -> None:
        draft = args.output / "comparison.json.tmp"
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(comparison)) + b"\n")
        draft.replace(args.output / "comparison.json")

    for path in args.report or ():
        try:
            comparison.runs += msgspec.json.decode(path.read_bytes(), type=Comparison).runs
        except (OSError, msgspec.DecodeError) as error:
            raise SystemExit(f"error: cannot read {path}: {error}") from error
    try:
        if not args.report:
            _compare(args, comparison, save)
    finally:
        save()
        print(markdown(comparison), flush=True)
        _plot(comparison, args.output / "comparison.png")
    return int(any(run.errors or any(level.errors for level in run.levels.values()) for run in comparison.runs))


def stop_on_sigterm() -> None:
    """As on Ctrl-C, with the server and the checkpoint cleaned up. A running event loop would swallow a plain exit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


if __name__ == "__main__":
    stop_on_sigterm()
    sys.exit(main())
