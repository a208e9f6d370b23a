"""Count what the AMD machine code of the main kernels does, in the emulator, at the documented deployments' widths.

    python scripts/count_amd.py gfx942 [--only paged prefill] [--tuning-file FILE]

Each case is first checked against its float32 reference. The figures are counts over all of a case's launches, and say
nothing of time. It needs LLVM, as docs/emulation.md says.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mlaserve.kernels.cases import Case, Cases
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Rule, Tuning, read_tuning
from mlaserve.kernels.types import ExpertWeights, IndexCache, KVCache, Weight

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from emulator.costs import Costs
from emulator.driver import install

# So few compute units that small cases fill the chip unsplit, as a large batch does.
PROCESSORS = 2
CASES: dict[str, Callable[[Cases], Case]] = {
    "paged, 16 rows": lambda cases: cases.paged(16, [512] * 8),
    "paged, 16 rows, FP8 cache": lambda cases: cases.paged(16, [512] * 8, fp8=True),
    "paged, 32 rows, FP8 cache": lambda cases: cases.paged(32, [512] * 8, fp8=True),
    "paged, 128 rows": lambda cases: cases.paged(128, [1024]),
    "paged, 8 grouped heads": lambda cases: cases.paged(8, [1024] * 8, dims=(128, 128), kv_heads=1),
    "sparse, 16 heads, FP8 cache": lambda cases: cases.sparse(16, 8, 1, 2500, 2048, fp8=True),
    "index scores, 32 heads": lambda cases: cases.index_scores(32, 128, 2, 1, 8192),
    "prefill, heads of 192 and 128": lambda cases: cases.prefill(1, [1024]),
    "prefill, heads of 256": lambda cases: cases.prefill(1, [1024], (192, 64, 256)),
    "FP8 GEMM, 16 tokens": lambda cases: cases.matmul("fp8", 256, 7168, 16, normed=True),
    "FP8 GEMM, 256 tokens": lambda cases: cases.matmul("fp8", 256, 7168, 256, normed=True),
    "FP8 experts, 1 token": lambda cases: cases.experts("fp8", 2, 2, 7168, 256, 1),
    "INT4 experts, 1 token": lambda cases: cases.experts("int4", 2, 2, 7168, 256, 1),
    "MXFP4 experts, 1 token": lambda cases: cases.experts("mxfp4", 2, 2, 7168, 256, 1),
}
TITLES = [
    *("Case", "MFMA work over useful", "Vector per MFMA", "Bytes over needed", "Bytes a lane"),
    *("LDS cycles over least", "Registers", "Resident programs", "Planned"),
]


def resident_tensors(operand: object) -> list[torch.Tensor]:
    """Those of a weight or a cache: what a decode step has to stream from memory."""
    if isinstance(operand, ExpertWeights):
        return resident_tensors(operand.gate_up) + resident_tensors(operand.down)
    if isinstance(operand, Weight):
        return [field for field in vars(operand).values() if isinstance(field, torch.Tensor)]
    if isinstance(operand, KVCache | IndexCache):
        return [field for field in operand if isinstance(field, torch.Tensor)]
    return []


def count(driver: Any, name: str, rules: list[Rule]) -> list[str]:
    """A row of the table."""
    torch.manual_seed(0)
    tuning = Tuning(driver.arch, rules)
    ops = GpuOps(Runtime(TARGETS[driver.arch]._replace(processors=PROCESSORS), tuning))
    case = CASES[name](Cases(ops, torch.device("cpu")))
    rows, expected = case.expected()
    streamed = [tensor for operand in case.operands.values() for tensor in resident_tensors(operand)]
    costs = Costs(streamed)
    plan = case.plan

    def plan_then_watch() -> None:
        plan()
        driver.observers = [costs]

    driver.observers = []
    case.plan = plan_then_watch
    if case.error(rows, expected) > 1:
        raise SystemExit(f"error: {name} gives a wrong result")
    fullest = min(costs.residencies, key=lambda each: (each.programs, -each.registers))
    planned = max(tiles.split_programs for tiles in tuning.picked.values())
    return [
        name,
        f"{costs.matrix_operations / case.operations:.2f}",
        f"{costs.vector_instructions / costs.matrix_instructions:.1f}",
        f"{costs.loaded_bytes / case.nbytes:.2f}" if streamed else "",
        f"{costs.bytes_by_width / costs.loaded_bytes:.1f}" if streamed else "",
        f"{costs.lds_cycles / costs.least_lds_cycles:.2f}" if costs.lds_cycles else "",
        f"{fullest.registers}" + ", spills" * any(each.spilled_bytes for each in costs.residencies),
        f"{fullest.programs}",
        f"{planned:g}" if planned else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", choices=["gfx942", "gfx950"])
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORDS", help="cases whose names hold any of these")
    parser.add_argument("--tuning-file", type=Path)
    args = parser.parse_args()
    names = [name for name in CASES if any(words in name for words in args.only)]
    if not names:
        parser.error(f"--only matches none of: {'; '.join(CASES)}")
    rules = read_tuning(args.tuning_file).rules if args.tuning_file else []
    driver = install(args.arch)
    print(f"| {' | '.join(TITLES)} |\n|---{'|--:' * (len(TITLES) - 1)}|")
    for name in names:
        print(f"| {' | '.join(count(driver, name, rules))} |", flush=True)


if __name__ == "__main__":
    main()
