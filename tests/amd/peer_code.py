"""Compiles the kernels over peer memory for eight ranks at R1's widths, and prints each one's assembly."""

import json
import sys

import torch

from mlaserve.kernels.formats import FP8
from mlaserve.kernels.gpu.offline import compile_for
from mlaserve.kernels.gpu.peers import collectives, dispatch
from mlaserve.kernels.gpu.peers.links import Links
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning
from mlaserve.kernels.types import Weight


def assemblies(arch):
    target = TARGETS[arch]
    compile_for(target)
    runtime = Runtime(target, Tuning(arch))
    links = Links(runtime, 3, range(8), collectives.INBOX_BYTES, torch.device("cpu"))
    x = torch.empty(8, 7168, dtype=torch.bfloat16)
    feeds = Weight(FP8, torch.empty(1, 16, 7168, dtype=target.fp8_dtype), activations=FP8)
    ids = torch.empty(8, 8, dtype=torch.int32)
    with runtime.compiling(load=False) as kernels:
        collectives.two_shot(links, x)  # which holds every part of `_exchange`
        collectives.all_reduce_norm(links, x, x, x[0], 1e-6, 1.0, feeds)
        arrived, their_ids, _ = dispatch.dispatch(links, x, ids, ids.float(), 256, feeds)
        dispatch.combine(links, arrived.values, their_ids, ids, 256)
    return {
        kernel.name: kernel.asm["amdgcn" if target.amd else "ptx"]
        for kernel in kernels
        if "quantize" not in kernel.name
    }


if __name__ == "__main__":
    print(json.dumps(assemblies(sys.argv[1])))
