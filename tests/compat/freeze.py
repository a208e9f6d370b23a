"""Record a release's surface and reports, by running that commit's code. The tests here hold today's code to them.

    python tests/compat/freeze.py bf02475

A record is written once, and never edited to make a test pass.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FP8 = """--hf-overrides '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}'"""
# What follows a flag, where its type or its choices do not tell. Each entry makes a line.
VALUES = {
    "--model": ["model"],
    "--config": ["flags.yaml"],
    "--hf-overrides": ["""'{"rms_norm_eps": 0.1}'"""],
    "--load-format": ["dummy", "auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "instanttensor"],
    "--quantization": ["none", f"fp8 {FP8}"],
    "--dtype": ["auto", "bfloat16", "float16", "float32", "half", "fp16", "bf16", "float", "fp32"],
    "--max-model-len": ["4096", "100k", "100K", "1.5M", "auto", "-1"],
    "--kv-cache-dtype": ["auto", "fp8", "fp8_e4m3"],
    "--block-size": ["1", "16", "256"],
    "--speculative-config": ["""'{"method": "deepseek_mtp"}'""", """'{"num_speculative_tokens": 3}'"""],
    "--profiler-config": ["""'{"profiler": "torch", "torch_profiler_dir": "traces"}'"""],
    "--all2all-backend": [
        f"{name} -ep" for name in ("allgather_reducescatter", "all_to_all", "naive", "mori", "deepep_low_latency")
    ],
    "--nnodes": ["2 -tp 4"],
    "--node-rank": ["1 --nnodes 2 -tp 4"],
    "--headless": ["--nnodes 2 --node-rank 1 -tp 2"],
    "--data-parallel-size-local": ["2 -dp 4"],
    "--data-parallel-start-rank": ["2 -dp 4 -dpl 2 --headless"],
    "--tokenizer": ["model"],
    "--tool-call-parser": ["deepseek_v3", "deepseek_v31", "kimi_k2", "glm45", "glm47", "hy_v3", "granite"],
    "--reasoning-parser": ["deepseek_r1", "deepseek_v3", "kimi_k2", "glm45", "glm47", "hy_v3"],
    "--generation-config": ["auto", "vllm"],
    "--served-model-name": ["a b"],
    "--api-key": ["key"],
    "--allowed-origins": ["https://a.test https://b.test", """'["*"]'"""],
    "--safetensors-load-strategy": ["lazy", "eager"],
    "--scheduling-policy": ["fcfs"],
    "--logprobs-mode": ["raw_logprobs"],
    "--response-role": ["assistant"],
    "--runner": ["auto", "generate"],
    "--task": ["auto", "generate"],
    "--model-impl": ["auto", "vllm"],
    "--cpu-offload-gb": ["0"],
    "--concurrency": ["1,4"],
    "--vocab-size": ["100"],
    "--url": ["http://127.0.0.1:8001/v1"],
    "--json": ["bench.json"],
    "--plot": ["bench.png"],
}
HABITS = ["--tensor_parallel_size=2", "--speculative-config.num_speculative_tokens 2", "--config flags.yaml -tp 4"]


def spellings(action):
    """Each way to write one flag."""
    name = next(flag for flag in action.option_strings if flag.startswith("--"))
    values = VALUES.get(name) or action.choices
    if not values:
        kind = getattr(action.type, "__name__", "")
        by_kind = {"int": "2", "size": "2", "json_object": """'{"a": 1}'""", "float": "0.5"}
        values = ["" if action.nargs == 0 else by_kind.get(kind, "1")]
    return [f"{flag} {value}".strip() for flag in action.option_strings for value in values]


def meanings(read, start, lines):
    """What `start` means, and what each line changes when it follows. Lines that the release refused bind nobody."""
    base = read(start)
    changes = {}
    for line in lines:
        try:
            changes[line] = {key: value for key, value in read(f"{start} {line}").items() if value != base[key]}
        except ValueError as error:
            print(f"left out: {line}: {error}")
    return {"start": start, "base": base, "lines": changes}


def record_flags(surface):
    def actions(command):
        return [
            action for action in surface.parser_of(command)._actions if action.option_strings[:1] not in ([], ["-h"])
        ]

    shared = {action.dest for action in actions("serve")}
    lines = [line for action in actions("serve") for line in spellings(action)]
    record = {"shared": meanings(lambda line: surface.settings("serve", line), "model", lines + HABITS)}
    for command in (*surface.ENGINE_COMMANDS, *surface.CLIENT_COMMANDS):
        is_client = command in surface.CLIENT_COMMANDS
        own = [action for action in actions(command) if is_client or action.dest not in shared]
        names = {"model_name", *(action.dest for action in own)}

        def read(line, command=command, names=names):
            return {key: value for key, value in surface.arguments(command, line).items() if key in names}

        start = f"model {surface.ENGINE_COMMANDS.get(command, '')}".strip()
        record[command] = meanings(read, start, [line for action in own for line in spellings(action)])
    return record


def write(path, record):
    """One line for each entry of the second or third level, so that the file can be read."""

    def show(value, indent):
        flat = json.dumps(value)
        if len(flat) < 100 or not isinstance(value, dict):
            return flat
        entries = (f"{indent} {json.dumps(key)}: {show(item, indent + ' ')}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"

    path.write_text(show(record, "") + "\n")


def observe(source, out):
    """In a process that imports the release, and in an empty folder."""
    import compare_logprobs

    from compat import surface
    from mlaserve.server import testmodel
    from support.server import COMMAND, serve

    def run(*words):
        subprocess.run([*map(str, words)], check=True)

    assert testmodel.FOLDER.resolve().is_relative_to(source)
    surface.lay_out_files(Path())
    write(out / "flags.json", record_flags(surface))
    python = {"signatures": surface.signatures(), "sampling": surface.sampling_defaults()}
    write(out / "python.json", python | {"results": surface.result_attributes("generate")})

    shutil.copytree(testmodel.FOLDER, "test-model")
    with serve("test-model", *surface.SERVER_FLAGS, "--profile-dir=traces") as server:
        write(out / "replies.json", surface.replies(server.url))
        write(out / "requests.json", surface.request_fields(server.url))
        write(out / "metrics.json", surface.metrics(server.url))
        load = ["--concurrency=2", "--requests=2", "--input-len=8", "--output-len=3", "--vocab-size=100"]
        run(*COMMAND, "bench", "--url", server.url, *load, "--json", out / "bench.json")

    run(sys.executable, source / "scripts/make_checkpoint.py", "v2-lite", "random", "--tiny")
    logprobs = [source / "scripts/compare_logprobs.py", "random", out / "logprobs", "--prompts=2", "--length=6"]
    with serve("random", *surface.SERVER_FLAGS, "--max-model-len=64") as server:
        run(sys.executable, *logprobs, f"--server=mlaserve={server.url}", "--transformers=float32")
    surface.lay_out_checkpoint(Path("model"))
    prompts = compare_logprobs.make_prompts(Path("model"), 2, 6)
    (out / "logprobs/question.txt").write_text(compare_logprobs.fingerprint(Path("model"), prompts) + "\n")

    run(*COMMAND, "verify", "test-model", "--device=cpu", "--no-self-check", "--report", out / "verify.json")
    comparison = ["--tiny", "--models=v2-lite", "--engines=mlaserve", "--workloads=32", "--relaunch", "--output=runs"]
    run(sys.executable, source / "scripts/compare_vllm.py", *comparison, "--serve-flags=--device=cpu")
    shutil.copy("runs/comparison.json", out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--source", type=Path, help=argparse.SUPPRESS)  # for the inner process
    args = parser.parse_args()
    out = HERE / args.commit
    if args.source:
        return observe(args.source, out)
    out.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        source, work = Path(folder, "source").resolve(), Path(folder, "work")
        source.mkdir()
        work.mkdir()
        archive = subprocess.check_output(["git", "archive", args.commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        package = shutil.copytree(source / "server/public", Path(folder, "site/mlaserve"))
        for name in ("server", "models", "kernels"):
            (package / name).symlink_to(source / name)
        path = os.pathsep.join(map(str, [package.parent, source / "scripts", HERE.parent]))
        inner = [sys.executable, "-P", __file__, args.commit, "--source", source]
        subprocess.run(inner, cwd=work, env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    main()
