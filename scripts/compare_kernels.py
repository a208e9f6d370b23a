"""Check each kernel against its reference, then time it beside the peer's: graph replays with a cold L2 cache.

    python scripts/compare_kernels.py [--groups NAME ...] [--json FILE]

The peers are the kernels that ship in vLLM; if that is not importable, ours are shown alone. The tables go to stdout
as Markdown. A ratio is our speed over the peer's. A share is the time that the card's ceilings allow, over ours.
"""

import argparse
import importlib.util
import json
import random
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mlaserve.kernels.cases import Case, Cases
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import detect_target
from mlaserve.kernels.tuning import Tuning, read_tuning
from mlaserve.server.tuning.search import KernelCall
from mlaserve.server.tuning.timing import Timer

# (experts, top-k, hidden, width): V2-Lite, R1 at TP8, Kimi-K2 at TP4
EXPERTS = {"dense": (64, 6, 2048, 1408), "fp8": (256, 8, 7168, 256), "int4": (384, 8, 7168, 512)}
# (rows, columns) of R1 at TP8: q_a with kv_a, q_b, o_proj, and the dense MLP's two
R1_MATRICES = (2112, 7168), (3072, 1536), (7168, 2048), (4608, 7168), (7168, 2304)


class Row(NamedTuple):
    group: str
    label: str
    job: KernelCall
    against: KernelCall | None = None  # another case of ours, in place of a peer


def _decode_rows() -> Iterator[Row]:
    source = random.Random(0)
    batches = {f"{batch} × {length:,}": [length] * batch for batch, length in ((1, 65536), (32, 1024), (128, 4096))}
    ragged = [int(2 ** source.uniform(6, 14)) for _ in range(64)]
    shapes = [(heads, 1, name) for heads in (8, 16, 32, 64, 128) for name in batches]
    batches["64 ragged"] = ragged
    shapes += [(16, 1, "64 ragged"), (128, 1, "64 ragged")]
    shapes += [(heads, tokens, name) for heads, tokens in ((16, 2), (8, 4), (16, 4)) for name in list(batches)[1:3]]
    batches["64 × 8,500"] = [8500] * 64
    wide = (96, 1), (128, 1), (32, 4), (128, 2)
    shapes += [(heads, tokens, name) for heads, tokens in wide for name in ("64 ragged", "64 × 8,500")]
    for heads, tokens, name in sorted(dict.fromkeys(shapes), key=lambda shape: shape[0] * shape[1]):
        label = f"{heads} heads{f' × {tokens} tokens' * (tokens > 1)}, {name}"
        group = "decode" if heads * tokens <= 64 else "decode-wide"
        yield Row(group, label, KernelCall("paged", (heads, batches[name], tokens)))
    for heads in (16, 32, 128):
        plain = KernelCall("paged", (heads, [4096] * 128))
        yield Row("decode-fp8", f"{heads} heads, 128 × 4,096", plain._replace(keywords={"fp8": True}), plain)


def _prefill_rows() -> Iterator[Row]:
    for group, dims, head_counts in (("prefill", (128, 64, 128), (16, 128)), ("prefill-256", (192, 64, 256), (20, 64))):
        for heads in head_counts:
            yield Row(group, f"{heads} heads, 8,192", KernelCall("prefill", (heads, [8192], dims)))
        yield Row(
            group, f"{head_counts[0]} heads, 8 × 1,024", KernelCall("prefill", (head_counts[0], [1024] * 8, dims))
        )


def _expert_rows(form: str) -> Iterator[Row]:
    count, top_k, hidden, width = EXPERTS.get(form, EXPERTS["int4"])
    loads: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [
        *((f"{n:,}", (count, top_k, hidden, width, n), {}) for n in (1, 16, 128, 1024, 8192)),
        *((f"{n:,}, skewed", (count, top_k, hidden, width, n), {"skew": 1.0}) for n in (128, 1024)),
        *((f"{n:,}, 32 of 256 experts", (32, 8, 7168, 2048, n), {"total": 256}) for n in (128, 4096)),
    ]
    for label, shape, options in loads:
        against = KernelCall("experts", ("int4", *shape), options) if form == "mxfp4" else None
        yield Row(
            f"moe-{'bf16' if form == 'dense' else form}", label, KernelCall("experts", (form, *shape), options), against
        )
        if label == "16" and form != "mxfp4":
            tight = KernelCall("experts", (form, *shape))
            yield Row("moe-padded", form, tight._replace(keywords={"capacity": 65536}), tight)


def rows() -> list[Row]:
    return [
        *_decode_rows(),
        *_prefill_rows(),
        *(row for form in ("dense", "fp8", "int4", "mxfp4") for row in _expert_rows(form)),
        *(
            Row(
                "dense-fp8",
                f"{columns} → {size}, {tokens}",
                KernelCall("matmul", ("fp8", size, columns, tokens), {"normed": True}),
            )
            for size, columns in R1_MATRICES
            for tokens in (1, 16, 64, 256)
        ),
    ]


def ceilings(timer: Timer) -> tuple[float, float]:
    """Bytes and floating-point operations in a microsecond."""
    source = torch.randn(2**30, dtype=torch.bfloat16, device="cuda")
    a, b = torch.randn(2, 8192, 8192).bfloat16().cuda()
    target = torch.empty_like(source)
    copy = timer.microseconds(lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / copy, 2 * 8192**3 / timer.microseconds(lambda: a @ b)


def peer_times(row: Row, case: Case, expected: tuple[torch.Tensor, torch.Tensor], timer: Timer) -> dict[str, float]:
    """A peer's error is only a guard against calling it wrongly, so the bound is loose."""
    import kernel_peers

    times = {}
    for name, call in getattr(kernel_peers, row.job.method)(**case.operands).items():
        try:
            error = (call()[expected[0]] - expected[1]).norm() / expected[1].norm()
            if name != "Marlin" and not error < 0.1:
                raise RuntimeError(f"its result is off by {error:.2f}")
            times[name] = timer.microseconds(call)
        except (RuntimeError, AssertionError) as failure:
            print(f"{name} failed on {row.group}, {row.label}: {failure}", file=sys.stderr)
    return times


def measure(chosen: list[Row], tuning: Path | None, portable: bool) -> dict[str, Any]:
    device = torch.device("cuda")
    target = detect_target(device)
    timer = Timer()
    ops = GpuOps(Runtime(target, Tuning(target.arch, read_tuning(tuning).rules if tuning else ()), portable=portable))
    bandwidth, rate = ceilings(timer)
    cases = Cases(ops, device)
    results = []
    known = {}
    shapes = Cases(ops, torch.device("meta"))
    with ops.compiling():
        for row in chosen:
            case = row.job.build(shapes)
            case.plan()
            case.run()

    def ours(job: KernelCall) -> tuple[Case, tuple[torch.Tensor, torch.Tensor]]:
        case = job.build(cases)
        if (error := case.error(*(expected := case.expected()))) > 1:
            print(f"{job.method} {job.arguments[:6]} is wrong: {error:.1f} times the tolerance", file=sys.stderr)
        known[repr(job)] = timer.microseconds(case.run) if error <= 1 else float("nan")
        return case, expected

    for row in chosen:
        if row.against and repr(row.against) not in known:
            ours(row.against)
        case, expected = ours(row.job)
        peers = {"ours": known[repr(row.against)]} if row.against else {}
        if not row.against and importlib.util.find_spec("vllm"):
            peers = peer_times(row, case, expected, timer)
        floor = max(case.nbytes / bandwidth, case.operations / (rate * (2 if "fp8" in row.job.arguments else 1)))
        results.append(
            {"group": row.group, "case": row.label, "us": known[repr(row.job)], "floor": floor, "peers": peers}
        )
        print(results[-1], file=sys.stderr, flush=True)
    card = {"name": torch.cuda.get_device_name(), "GB/s": bandwidth / 1e3, "TFLOP/s": rate / 1e6}
    return {"version": 1, "card": card, "results": results}


def markdown(report: dict[str, Any]) -> str:
    card = report["card"]
    lines = [f"{card['name']}: copies {card['GB/s']:,.0f} GB/s, multiplies {card['TFLOP/s']:.0f} TFLOP/s in bf16"]
    for group in dict.fromkeys(result["group"] for result in report["results"]):
        lines += ["", f"| {group} | Ours, µs | Share of the ceiling | Peer, µs | Ratio |", "|---|--:|--:|--:|--:|"]
        ratios = []
        for result in (result for result in report["results"] if result["group"] == group):
            peer = "– | –"
            own = result["us"]
            if result["peers"]:
                name, time = min(result["peers"].items(), key=lambda item: item[1])
                ratios.append(time / own)
                peer = f"{time:,.1f} ({name.partition(',')[0]}) | {time / own:.2f}"
            lines.append(f"| {result['case']} | {own:,.1f} | {result['floor'] / own:.0%} | {peer} |")
        if len(ratios) > 1:
            lines.append(
                f"| geometric mean; worst | | | | {statistics.geometric_mean(ratios):.2f}; {min(ratios):.2f} |"
            )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", nargs="+", choices=list(dict.fromkeys(row.group for row in rows())))
    parser.add_argument("--tuning-file", type=Path, help="launch parameters in place of the defaults")
    parser.add_argument("--portable-kernels", action="store_true", help="time only the source that AMD runs")
    parser.add_argument("--json", type=Path, help="save the figures here too")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    chosen = [row for row in rows() if not args.groups or row.group in args.groups]
    report = measure(chosen, args.tuning_file, args.portable_kernels)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    print(markdown(report))
    return int(any(result["us"] != result["us"] for result in report["results"]))


if __name__ == "__main__":
    sys.exit(main())
