"""Prints the verdicts on kernels that known faults of the compiler hit, and on their nearest neighbours."""

import json
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

from mlaserve.kernels.cases import Cases
from mlaserve.kernels.gpu.miscompiles import find_miscompiles
from mlaserve.kernels.gpu.offline import compile_for
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Rule, Tiles, Tuning, TuningFile, write_tuning
from mlaserve.models.loader import META
from mlaserve.server.config import make_config
from mlaserve.server.tuning import resources, search
from mlaserve.server.tuning.variants import Recorder
from mlaserve.server.worker.devices import gpu_ops

GFX942 = TARGETS["gfx942"]
PACKED = {"matrix_instr_nonkdim": 16, "kpack": 2}
SHALLOW = search.KernelCall("prefill", (1, [40], (16, 16, 32)))  # the test model's sizes
# Other sizes, since what a Recorder has noted can no longer be compiled in this process.
SERVED = search.KernelCall("prefill", (1, [40], (16, 16, 16)))
SHALLOW_RULE = Rule("prefill", Tiles(block_m=16, block_n=32, num_warps=1, num_stages=1, options=PACKED))


@triton.jit
def _dot(a, b, c, M: tl.constexpr, K: tl.constexpr, ACCUMULATE: tl.constexpr):
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, K)[None, :]
    c += rows * M + rows.T
    total = tl.load(c) if ACCUMULATE else None
    tl.store(c, tl.dot(tl.load(a + rows * K + columns), tl.load(b + rows * K + columns).T, total))


@triton.jit
def _gemm(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        left = tl.load(a + rows * depth + start + inner[None, :])
        total = tl.dot(left, tl.load(b + columns * depth + start + inner[:, None]), total)
    tl.store(c + rows * N + columns, total)


def verdict(kernel, dtype, *sizes, **options):
    """With what shows the fault at another stage than the one that its detector reads."""
    operand = torch.empty(2**16, dtype=dtype, device=META)
    code = kernel.warmup(operand, operand, operand.float(), *sizes, grid=(1,), **options).asm
    return {
        "found": [known.cause for known in find_miscompiles(code)],
        "scales": any("fmul" in line for line in code["llir"].splitlines()),
        "ping-pong": "s_setprio" in code["amdgcn"],
        "bare barrier": "rocdl.s.barrier" in code["ttgir"],
    }


def dot(dtype, m, k, kpack, accumulate=True):
    return verdict(_dot, dtype, m, k, accumulate, num_warps=1, matrix_instr_nonkdim=m, kpack=kpack)


def gemm(m, n, warps):
    return verdict(_gemm, torch.bfloat16, 4096, m, n, 64, num_warps=warps, num_stages=2)


def run(job, ops):
    case = job.build(Cases(ops, META))
    case.plan()
    case.run()


def start(rules):
    """What a server's warm-up raises."""
    write_tuning(path := Path(sys.argv[1], "tuning.json"), TuningFile(version=2, arch="gfx942", rules=rules))
    ops = gpu_ops(make_config(model="", tuning_file=str(path)), GFX942)
    try:
        with ops.runtime.compiling(load=False):
            run(SERVED, ops)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def compiled(jobs, rules=()):
    """The faults that `mlaserve compile` prints."""
    recorder = Recorder(GFX942, Tuning("gfx942", rules))
    with recorder.compiling():
        for job in jobs:
            run(job, GpuOps(recorder))
    variants = [variant for variant in recorder.variants.values() if variant.choice]
    return [report.faults for _, report in resources.build_all(variants, GFX942)]


if __name__ == "__main__":
    compile_for(GFX942)
    # Each dot of each kernel at its least depth, which is where kpack bites.
    smallest = [
        SHALLOW,
        search.KernelCall("prefill", (1, [40], (256, 16, 256))),
        search.KernelCall("prefill", (1, [40], (16, 32, 16))),
        search.KernelCall("paged", (4, [40]), {"dims": (16, 16), "page": 16}),
        search.KernelCall("paged", (4, [40]), {"dims": (16, 256), "page": 16}),
        search.KernelCall("absorb", (1, 4, 16, 16, 16)),
        search.KernelCall("expand", (1, 4, 16, 16)),
        *(search.KernelCall("matmul", (form, 32, 32, 4), {"float32": True}) for form in ("dense", "fp8", "int4")),
    ]
    found = {"defaults": compiled(smallest), "compile": compiled([SHALLOW], [SHALLOW_RULE])}
    found["dots"] = {
        f"{dtype} {m}x{k} kpack={kpack}": dot(dtype, m, k, kpack)
        for dtype, m, k in [
            (torch.bfloat16, 16, 16),
            (torch.bfloat16, 16, 32),
            (torch.bfloat16, 32, 16),
            (torch.float8_e4m3fnuz, 16, 32),
            (torch.float8_e4m3fnuz, 32, 16),
        ]
        for kpack in (1, 2)
    }
    found["from zero"] = dot(torch.bfloat16, 16, 16, 2, accumulate=False)
    found["two clusters"] = gemm(256, 128, warps=8)
    found["four clusters"] = gemm(256, 256, warps=8)
    found["one cluster"] = gemm(128, 128, warps=4)
    found["start"] = start([Rule("merge", Tiles()), SHALLOW_RULE])
    found["start on defaults"] = start([])
    found["tune"] = [search._builds(SERVED, GFX942, rules, torch.bfloat16) for rules in ([SHALLOW_RULE], [])]
    print(json.dumps(found))
