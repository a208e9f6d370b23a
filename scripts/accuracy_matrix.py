"""Score the test model through the HTTP API in several deployments, against transformers on the same weights.

    python scripts/accuracy_matrix.py OUT [--cells tp4-int4-eager dp2-tp4-ep-fp8]

A cell must solve as many problems, and the logprobs of each reply token's five best candidates must lie close.
A cell's name is made of: tpN, dpN, ep or a2a (expert parallelism by all-gather or all-to-all); bf16, fp8, int4 or
mxfp4; kv8 (FP8 KV cache), eager, mtpN (N drafts), deterministic. OUT gets matrix.md, matrix.json and the logs.
With fewer GPUs than ranks, each rank runs as a node of its own on the first GPU, which shows correctness only.
A rank that waits in a collective holds the shared GPU, so such cells come last and skip the self-check's many syncs.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from quantize import quantize_checkpoint, write_json
from server_process import serving
from tokenizers import Tokenizer

from mlaserve.kernels.target import detect_target
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.runner import warmup
from mlaserve.server.runner.isolation import isolated
from mlaserve.server.runner.runner import Runner
from mlaserve.server.testmodel import FOLDER
from mlaserve.server.testmodel.problems import MAX_REPLY_TOKENS, Problem, make_problems
from mlaserve.server.worker import startup
from mlaserve.server.worker.devices import choose_ops

CELLS = [
    *("bf16", "bf16-eager", "bf16-mtp3", "fp8", "fp8-kv8-mtp1", "int4-kv8", "mxfp4"),
    *("tp2-ep-bf16-mtp2", "tp4-mxfp4-kv8", "dp2-tp4-int4-eager", "dp2-tp2-a2a-fp8"),
]
FORMATS = ("bf16", "fp8", "int4", "mxfp4")
WORDS = {
    "ep": ["--enable-expert-parallel"],
    "a2a": ["--enable-expert-parallel", "--all2all-backend", "all_to_all"],
    "kv8": ["--kv-cache-dtype", "fp8"],
    "eager": ["--enforce-eager"],
    "deterministic": ["--deterministic"],
}
ALLOWED_GAP = 2.0  # points
CANDIDATES = 5
# The mean distance in logprob that each kind of rounding may cause: about 1.5 times what the reference
# operations cause when they round that way. Independent errors add as squares.
ALLOWED_DISTANCES = {"bf16": 0.06, "kv8": 0.1, "fp8 activations": 0.16, "mxfp4 activations": 0.4}
_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Expected(NamedTuple):
    """transformers' greedy reply to one problem."""

    text: str
    tokens: list[int]
    logprobs: np.ndarray  # [tokens, vocabulary]


class Cell:
    def __init__(self, name: str) -> None:
        self.name = name
        self.format = "bf16"
        self.flags = list[str]()
        sizes = {"tp": 1, "dp": 1, "mtp": 0}
        for word in name.split("-"):
            if word in FORMATS:
                self.format = word
            elif match := re.fullmatch(r"(tp|dp|mtp)([1-9]\d*)", word):
                sizes[match[1]] = int(match[2])
            elif word in WORDS:
                self.flags += WORDS[word]
            else:
                raise argparse.ArgumentTypeError(f"{name}: {word!r} means nothing here")
        self.groups = sizes["dp"]
        self.ranks = sizes["tp"] * sizes["dp"]
        self.flags += ["-tp", str(sizes["tp"]), "-dp", str(sizes["dp"])]
        if sizes["mtp"]:
            drafts = {"method": "mtp", "num_speculative_tokens": sizes["mtp"]}
            self.flags += ["--speculative-config", json.dumps(drafts)]

    def allowed_distance(self, device: str) -> float:
        """A CPU quantizes no activations, and only a chip with MXFP4 instructions quantizes them to that."""
        gpu = device == "cuda"
        rounded = {
            "bf16": True,
            "kv8": "kv8" in self.name.split("-"),
            "fp8 activations": gpu and self.format == "fp8",
            "mxfp4 activations": gpu and self.format == "mxfp4" and detect_target(torch.device(device)).native_mxfp4,
        }
        return math.hypot(*(ALLOWED_DISTANCES[kind] for kind, applies in rounded.items() if applies))

    def arguments(self, models: Path, args: argparse.Namespace) -> list[str]:
        """Room for all problems at once and no more, so that many servers fit on one GPU."""
        rows = -(-args.problems // self.groups)
        limits = ["--max-model-len", "512", "--max-num-batched-tokens", "8192", "--max-num-seqs", str(rows)]
        limits += ["--num-gpu-blocks-override", str(5 * rows + 64), "--device", args.device]
        return [str(checkpoint(models, self.format)), *self.flags, *limits]


def checkpoint(models: Path, name: str, decoded: bool = False) -> Path:
    return FOLDER if name == "bf16" else models / (name + "-decoded" * decoded)


def oracle_replies(models: Path, names: set[str], problems: list[Problem], device: str) -> dict[str, list[Expected]]:
    import transformers
    from testmodel import scoring

    transformers.logging.set_verbosity_error()  # about the draft layer, which it does not load
    transformers.logging.disable_progress_bar()
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    prompts = [problem.prompt for problem in problems]
    expected: dict[str, list[Expected]] = {name: [] for name in names}
    for name in names:
        model = scoring.load(checkpoint(models, name, decoded=True), device)
        for prompt, text in zip(prompts, scoring.greedy_replies(model, tokenizer, prompts), strict=True):
            tokens = tokenizer.encode(text, add_special_tokens=False).ids
            ids = torch.tensor([tokenizer.encode(prompt).ids + tokens[:-1]], device=device)
            with torch.no_grad():
                logprobs = model(ids, logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
            expected[name].append(Expected(text, tokens, logprobs.cpu().numpy()))
    return expected


def fill_kernel_cache(arguments: list[str], device_name: str) -> None:
    """Compile one rank's kernels. Ranks that start together would each compile them all."""
    config = engine_config(parse(arguments)[1])
    device = torch.device(device_name, 0)
    mesh = unconnected_mesh(config.layout)
    ops = choose_ops(config, device)
    model, limits = startup.load_model(config, Path(config.model), device, mesh, ops)
    runner = Runner(model, config, limits)
    with isolated(runner):
        warmup.compile_kernels(runner)


def request_body(problems: list[Problem]) -> dict[str, Any]:
    greedy = {"max_tokens": MAX_REPLY_TOKENS, "temperature": 0}
    scored = {"logprobs": CANDIDATES, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return {"prompt": [problem.prompt for problem in problems]} | greedy | scored


def measure(cell: Cell, arguments: list[str], problems: list[Problem], args: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "mlaserve", "serve", *arguments]
    environment = dict(os.environ)
    environment |= {"OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        if cell.ranks > max(torch.cuda.device_count(), 1):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                command += ["--nnodes", str(cell.ranks), "--master-port", str(probe.getsockname()[1])]
            command += ["--no-self-check"]
            environment |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": "node-0"}
            log = stack.enter_context((args.out / f"{cell.name}.others.log").open("wb"))
            for node in range(1, cell.ranks):
                own = environment | {"NCCL_HOSTID": f"node-{node}"}  # NCCL lets only different hosts share a GPU
                words = [*command, "--node-rank", str(node)]
                follower = stack.enter_context(subprocess.Popen(words, env=own, stdout=log, stderr=log))
                stack.callback(follower.terminate)
        server = stack.enter_context(serving(command, environment, args.out / f"{cell.name}.log", args.timeout))
        body = request_body(problems)
        headers = {"Content-Type": "application/json"}
        started = time.perf_counter()
        request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
        choices = json.load(_LOCAL.open(request, timeout=args.timeout))["choices"]
        seconds = {"launch_s": round(server.launch_s, 1), "answer_s": round(time.perf_counter() - started, 1)}
        metrics = _LOCAL.open(f"{server.url}/metrics", timeout=args.timeout).read().decode()
    drafted, accepted = (
        sum(map(float, re.findall(rf"^vllm:spec_decode_num_{name}_tokens_total\S* (\S+)$", metrics, re.MULTILINE)))
        for name in ("draft", "accepted")
    )
    log_text = (args.out / f"{cell.name}.log").read_text(errors="replace")
    return seconds | {
        "choices": sorted(choices, key=lambda choice: choice["index"]),
        "drafts_accepted": round(100 * accepted / drafted, 1) if drafted else None,
        "graphs": "graphs captured" in log_text,
        "generic_kernels": "GENERIC KERNELS" in log_text,
    }


def logprob_distance(choices: list[dict[str, Any]], wanted: list[Expected]) -> float:
    """The mean over the candidates, at every token up to the first where the two replies part."""
    gaps = []
    for choice, expected in zip(choices, wanted, strict=True):
        ours = zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True)
        for (token, candidates), their_token, theirs in zip(ours, expected.tokens, expected.logprobs, strict=False):
            gaps += [abs(value - theirs[int(key.removeprefix("token_id:"))]) for key, value in candidates.items()]
            if token != their_token:
                break
    return float(np.mean(gaps))


def judge(
    choices: list[dict[str, Any]], wanted: list[Expected], problems: list[Problem], allowed_distance: float
) -> dict[str, Any]:
    def percent(truths: Iterable[bool]) -> float:
        return 100 * sum(truths) / len(problems)

    our_texts = [choice["text"] for choice in choices]
    their_texts = [expected.text for expected in wanted]
    ours = percent(map(Problem.is_solved_by, problems, our_texts))
    theirs = percent(map(Problem.is_solved_by, problems, their_texts))
    distance = logprob_distance(choices, wanted)
    return {
        "ok": abs(ours - theirs) <= ALLOWED_GAP and distance <= allowed_distance,
        "mlaserve": ours,
        "transformers": theirs,
        "same": percent(map(str.__eq__, our_texts, their_texts)),
        "distance": distance,
        "allowed_distance": allowed_distance,
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    titles = "Cell", "Graphs", "mlaserve", "transformers", "Same replies", "Distance", "Allowed", "Drafts accepted"
    lines = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for name, result in results.items():
        if "error" in result:
            cells = ["", "failed", *[""] * (len(titles) - 3)]
        else:
            accepted = result["drafts_accepted"]
            cells = [
                "yes" if result["graphs"] else "no",
                *(f"{result[key]:.1f}%" for key in ("mlaserve", "transformers", "same")),
                *(f"{result[key]:.3f}" for key in ("distance", "allowed_distance")),
                "" if accepted is None else f"{accepted:.1f}%",
            ]
        lines.append(f"| {' | '.join([f'`{name}`', *cells])} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cells", nargs="+", type=Cell, default=list(map(Cell, CELLS)))
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, help="cells at once (all on a GPU, one on a CPU)")
    parser.add_argument("--timeout", type=float, default=240, help="seconds, for a launch and for the answers (240)")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    problems = make_problems(args.problems)
    names = {cell.format for cell in args.cells}
    jobs = args.jobs or (len(args.cells) if args.device == "cuda" else 1)
    results = dict[str, dict[str, Any]]()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(jobs + 1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes,
        ThreadPoolExecutor(jobs) as threads,
    ):
        models = Path(scratch)
        for name in names - {"bf16"}:
            quantize_checkpoint(FOLDER, checkpoint(models, name), name, checkpoint(models, name, decoded=True))
        oracle = processes.submit(oracle_replies, models, names, problems, args.device)

        def run(cell: Cell) -> dict[str, Any]:
            arguments = cell.arguments(models, args)
            if cell.ranks > 1:
                processes.submit(fill_kernel_cache, arguments, args.device).result()
                wait(single)
            result = measure(cell, arguments, problems, args)
            wanted = oracle.result()[cell.format]
            return judge(result.pop("choices"), wanted, problems, cell.allowed_distance(args.device)) | result

        single = {threads.submit(run, cell): cell.name for cell in args.cells if cell.ranks == 1}
        runs = single | {threads.submit(run, cell): cell.name for cell in args.cells if cell.ranks > 1}
        for done in as_completed(runs):  # each result is saved at once, in case the run is cut short
            results[runs[done]] = {"ok": False, "error": repr(error)} if (error := done.exception()) else done.result()
            print(runs[done], results[runs[done]], flush=True)
            results = {name: results[name] for name in runs.values() if name in results}
            device = torch.cuda.get_device_name() if args.device == "cuda" else "cpu"
            write_json(args.out / "matrix.json", {"device": device, "problems": args.problems, "cells": results})
            (args.out / "matrix.md").write_text(table(results))
    print(table(results))
    if failed := [name for name, result in results.items() if not result["ok"]]:
        raise SystemExit(f"error: too far from transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
