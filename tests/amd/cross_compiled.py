"""Compiles a group of kernels at the default tiles, and prints `mlaserve compile`'s faults.

"hopper": each Gluon kernel with each kind of operand, and the GEMVs.
"formats": the 4-bit formats that no deployment has.
"""

import json
import sys
from pathlib import Path

from mlaserve.kernels import gpu
from mlaserve.kernels.cases import Cases
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning
from mlaserve.models.loader import META
from mlaserve.server.tuning import resources
from mlaserve.server.tuning.variants import Recorder

HOPPER = [
    lambda cases: cases.matmul("dense", 4096, 2048, 8192, gated=True),
    lambda cases: cases.matmul("fp8", 2112, 7168, 2048),
    lambda cases: cases.matmul("int4", 2112, 7168, 16),
    lambda cases: cases.experts("mxfp4", 8, 2, 7168, 256, 16),
    lambda cases: cases.paged(16, [4096] * 4),
    lambda cases: cases.paged(16, [4096] * 4, fp8=True),
    lambda cases: cases.paged(128, [4096] * 4),
    lambda cases: cases.paged(128, [4096] * 4, fp8=True),
    lambda cases: cases.paged(8, [4096] * 4, 7),  # a thread's two rows are then one head of successive tokens
    lambda cases: cases.prefill(16, [4096]),
    lambda cases: cases.index_scores(64, 128, 4, 8, 4096),
]
HOPPER_PROMPTS = [lambda cases: cases.prefill(8, [4096], (192, 64, 256), masked=True)]  # spills a few registers
ONE_TOKEN = [
    lambda cases: cases.matmul("fp8", 7168, 2048, 1),
    lambda cases: cases.experts("int4", 8, 2, 7168, 512, 1),
    lambda cases: cases.experts("dense", 8, 2, 2048, 1408, 1),
]
FORMATS = [lambda cases, form=form: cases.matmul(form, 2112, 7168, 16) for form in ("nvfp4", "int4_g128_zp")]


def reports(arch, builders, wanted, may_spill=False):
    """Of the variants that these cases launch and whose tiles are `wanted`."""
    recorder = Recorder(TARGETS[arch], Tuning(arch))
    recorder.decoding = not may_spill
    with recorder.compiling():
        for build in builders:
            case = build(Cases(GpuOps(recorder), META))
            case.plan()
            case.run()
    return list(resources.build_all([each for each in recorder.variants.values() if wanted(each)], TARGETS[arch]))


def is_hopper(variant):
    return variant.tiles.variant == "hopper"


def unused_hopper_modules():
    names = {path.stem for path in (Path(gpu.__file__).parent / "hopper").glob("[!_]*.py")}
    return sorted(name for name in names if f"{gpu.__name__}.hopper.{name}" not in sys.modules)


if __name__ == "__main__":
    missed = []
    if sys.argv[1] == "hopper":
        built = reports("sm90", HOPPER, is_hopper) + reports("sm90", HOPPER_PROMPTS, is_hopper, may_spill=True)
        built += reports("sm90", ONE_TOKEN, lambda variant: variant.tiles.variant == "gemv")
        missed = unused_hopper_modules()
    else:
        arches = "sm90", "gfx942", "gfx950"
        built = [each for arch in arches for each in reports(arch, FORMATS, lambda variant: variant.kernel == "gemm")]
    faults = [f"{variant.kernel} {variant.choice}: {fault}" for variant, report in built for fault in report.faults]
    print(json.dumps({"compiled": len(built), "faults": faults, "missed": missed}))
