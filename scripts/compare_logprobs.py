"""How far servers' prompt logprobs lie from those of transformers in float32, on a checkpoint of make_checkpoint.py.

    python scripts/compare_logprobs.py CHECKPOINT OUT --server mlaserve=http://127.0.0.1:8000 --server vllm=...
    python scripts/compare_logprobs.py CHECKPOINT OUT --transformers float32 bfloat16

Each source leaves OUT/NAME.json, so the sources can be measured in any order, and transformers when the GPU is free.
Once OUT holds float32.json, every call prints the table and writes it to OUT/distances.md.
"""

import argparse
import hashlib
import json
import re
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1
REFERENCE = "float32"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def make_prompts(checkpoint: Path, count: int, length: int) -> list[list[int]]:
    vocabulary = json.loads((checkpoint / "config.json").read_text())["vocab_size"]
    return np.random.RandomState(0).randint(2, vocabulary, (count, length)).tolist()  # a stream that numpy has frozen


def fingerprint(checkpoint: Path, prompts: list[list[int]]) -> str:
    """Of the question that every source must answer: the prompts, the config and a sample of the weights."""
    digest = hashlib.sha256(json.dumps(prompts).encode() + (checkpoint / "config.json").read_bytes())
    for path in sorted(checkpoint.glob("*.safetensors")):
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            digest.update(file.read(4096))
    return digest.hexdigest()


def ask_server(url: str, prompts: list[list[int]]) -> list[list[float]]:
    """The logprob of each prompt token but the first."""

    def call(route: str, body: dict[str, Any] | None = None) -> Any:
        address = url.rstrip("/").removesuffix("/v1") + route
        data = body and json.dumps(body).encode()
        try:
            request = urllib.request.Request(address, data or None, {"Content-Type": "application/json"})
            return json.load(_DIRECT.open(request, timeout=600))
        except urllib.error.URLError as error:
            reason = error.read().decode()[:500] if isinstance(error, urllib.error.HTTPError) else error.reason
            raise ValueError(f"{address} failed: {reason}") from error

    body = {"model": call("/v1/models")["data"][0]["id"], "prompt": prompts, "max_tokens": 1, "temperature": 0}
    choices = sorted(call("/v1/completions", body | {"echo": True, "logprobs": 1})["choices"], key=lambda c: c["index"])
    rows = [choice["logprobs"]["token_logprobs"] for choice in choices]
    if [len(row) for row in rows] != [len(prompt) + 1 for prompt in prompts]:
        raise ValueError(f"{url} did not echo one logprob for each token of each prompt")
    return [row[1:-1] for row in rows]


def table(out: Path, question: str) -> str:
    """A flipped expert moves a few tokens far, which the mean feels and the median does not."""
    sources = {}
    for path in sorted(out.glob("*.json")):
        saved = json.loads(path.read_text())
        if (saved.get("version"), saved.get("question")) != (VERSION, question):
            raise ValueError(f"{path} is not a result for this checkpoint and these prompts")
        sources[path.stem] = np.array(saved["logprobs"], float)
    reference = sources.pop(REFERENCE)
    lines = ["| Source | Tokens | Mean distance | Median | 99th percentile | Largest |", "|---" * 6 + "|"]
    for name, values in sources.items():
        gaps = np.abs(values - reference)
        figures = (f"{figure:.3g}" for figure in (gaps.mean(), *np.percentile(gaps, [50, 99, 100])))
        lines.append(f"| {' | '.join([name, str(gaps.size), *figures])} |")
    return "\n".join(lines) + "\n"


def _named_url(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([\w-]+)=(https?://.+)", text)) or match[1] == REFERENCE:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=http://HOST:PORT, with a name other than {REFERENCE}")
    return match[1], match[2]


def run(args: argparse.Namespace) -> None:
    prompts = make_prompts(args.checkpoint, args.prompts, args.length)
    question = fingerprint(args.checkpoint, prompts)
    started = time.perf_counter()
    args.out.mkdir(parents=True, exist_ok=True)

    def save(name: str, logprobs: list[list[float]]) -> None:
        scratch = args.out / f"{name}.part"  # another call may be reading the folder
        scratch.write_text(json.dumps({"version": VERSION, "question": question, "logprobs": logprobs}))
        print(f"wrote {scratch.replace(args.out / f'{name}.json')} after {time.perf_counter() - started:.1f} s")

    for name, url in args.server:
        save(name, ask_server(url, prompts))
    for dtype in args.transformers:
        from streamed_transformers import prompt_logprobs  # torch takes seconds to import

        save(dtype, prompt_logprobs(args.checkpoint, prompts, dtype))
    if (args.out / f"{REFERENCE}.json").exists():
        (args.out / "distances.md").write_text(text := table(args.out, question))
        print(text)
    else:
        print(f"the table needs the reference: run again with --transformers {REFERENCE}")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path, help="a folder for this checkpoint's results alone")
    parser.add_argument("--server", type=_named_url, action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--transformers", nargs="+", choices=[REFERENCE, "bfloat16"], default=[])
    parser.add_argument("--prompts", type=int, default=8, help="of random tokens (8)")
    parser.add_argument("--length", type=int, default=1024, help="of each (1024)")
    args = parser.parse_args(words)
    if args.prompts < 1 or args.length < 2:
        parser.error("it takes at least one prompt of two tokens")
    try:
        run(args)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
