"""Prints `mlaserve compile`'s verdict on small kernels, each with one fault or with none."""

import json
import os
import resource

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tiles, Tuning
from mlaserve.server.tuning import resources
from mlaserve.server.tuning.variants import Recorder, Variant


@triton.jit
def _product(x, out, M: tl.constexpr, K: tl.constexpr, SCALED: tl.constexpr, PDL: tl.constexpr):
    tl.static_assert(K > 1, "planted error")
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, K)[None, :]
    tile = tl.load(x + rows * K + columns)
    if SCALED != "":
        scales = tl.load(x + rows * K + tl.arange(0, K // 16)[None, :])
        if SCALED == "e2m1":
            total = tl.dot_scaled(tile, scales, "e2m1", tile.T, scales, "e2m1")
        else:
            total = tl.dot_scaled(tile, scales, "e2m1", tl.interleave(tile, tile).to(tl.bfloat16).T, None, "bf16")
    else:
        total = tl.dot(tile, tile.T)
    tl.store(out + rows * M + rows.T, total)


@triton.jit
def _center(x, out, N: tl.constexpr, PDL: tl.constexpr):
    """Holds all N values across a reduction."""
    offsets = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
    values = tl.load(x + offsets)
    tl.store(out + offsets, values - tl.sum(values))


@gluon.jit
def _copy(x, out, PDL: gl.constexpr):
    gl.store(out, gl.load(x))


def judge(arch, kernel, dtype, size=2**20, tiles=None, decode=True, **constants):
    recorder = Recorder(TARGETS[arch], Tuning(arch))
    recorder.decoding = decode
    x, out = torch.empty(size, dtype=dtype, device="meta"), torch.empty(size, device="meta")
    with recorder.compiling():
        recorder.launch(kernel, (1,), tiles or Tiles(), x, out, **constants)
    ((_, report),) = resources.build_all(list(recorder.variants.values()), TARGETS[arch])
    return report._asdict()


def product(arch, dtype, m=32, k=128, scaled="", **options):
    return judge(arch, _product, dtype, M=m, K=k, SCALED=scaled, **options)


def endless():
    while True:
        pass


if __name__ == "__main__":
    crowded = {"tiles": Tiles(num_warps=16), "N": 2**17}  # 128 values a lane, and 16 waves leave each 128 registers
    reports = {
        "bf16 on gfx942": product("gfx942", torch.bfloat16),
        "bf16 on sm90": product("sm90", torch.bfloat16),
        "fnuz on gfx942": product("gfx942", torch.float8_e4m3fnuz),
        "fn on gfx950": product("gfx950", torch.float8_e4m3fn),
        "mxfp4 on gfx950": product("gfx950", torch.uint8, scaled="e2m1"),
        "128 KiB on gfx950": product("gfx950", torch.bfloat16, m=64, k=1024, decode=False),
        "128 KiB on gfx942": product("gfx942", torch.bfloat16, m=64, k=1024, decode=False),
        "spill in prefill": judge("gfx942", _center, torch.float32, decode=False, **crowded),
        "spill in decode": judge("gfx942", _center, torch.float32, **crowded),
        "error": product("gfx942", torch.bfloat16, k=1),
        "tiny product": product("gfx942", torch.bfloat16, m=2, k=2),
        "fn on gfx942": product("gfx942", torch.float8_e4m3fn),
        "fnuz on gfx950": product("gfx950", torch.float8_e4m3fnuz),
        "mxfp4 by bf16 on gfx950": product("gfx950", torch.uint8, scaled="bf16"),
        "gluon": judge("sm90", _copy, torch.float32),
        "under 2 GiB": judge("gfx942", _center, torch.float32, size=2**29 - 1, N=1024),
        "2 GiB": judge("gfx942", _center, torch.float32, size=2**29, N=1024),
    }
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resources.MOST_SECONDS = 0.5
    broken = [Variant(name, "", Tiles(), build) for name, build in (("crash", os.abort), ("hang", endless))]
    reports |= {variant.kernel: report._asdict() for variant, report in resources.build_all(broken, TARGETS["gfx942"])}
    print(json.dumps(reports))
