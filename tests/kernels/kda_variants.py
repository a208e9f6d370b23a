"""Compiles the KDA kernels at real widths for a chip that is not there. Prints `mlaserve compile`'s reports as JSON."""

import json
import sys

import torch

from mlaserve.kernels.gpu.kda import conv, decode, norm, prefill, sequences
from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning
from mlaserve.kernels.types import TokenPlaces
from mlaserve.server.tuning import resources
from mlaserve.server.tuning.variants import Recorder

DIM = 128
ROWS = 8
# Heads, the gate's bound and drafts: Kimi Linear, and a TP8 rank of K3.
LAYERS = [(32, None, 0), (12, -5.0, 7)]


def launch_layer(recorder, heads, bound, drafts, is_decode):
    width = 1 + drafts if is_decode else 0
    tokens = ROWS * (width or 256)
    qkv, forget, beta = (torch.empty(tokens, size * heads, dtype=torch.bfloat16) for size in (3 * DIM, DIM, 1))
    log = [torch.empty(ROWS, 1 + 2 * drafts, *shape) for shape in ((heads, 3, DIM), (1,))] if drafts else []
    state = KdaState(torch.empty(ROWS, heads, DIM, DIM), *log)
    gate = KdaGate(torch.empty(heads), torch.empty(heads * DIM), bound)
    indices = torch.empty(tokens, dtype=torch.int32)
    out = torch.empty_like(forget)
    recorder.decoding = is_decode
    plan = sequences.plan_sequences(recorder, TokenPlaces(*[indices] * 4), indices, 1 + drafts, ROWS, not is_decode)
    ring = qkv.new_empty(ROWS, 3 + 2 * drafts, qkv.shape[1])
    conv.short_conv(recorder, qkv, qkv.new_empty(4, qkv.shape[1]), ring, plan, torch.empty_like(qkv))
    recur = decode.kda_decode if is_decode else prefill.kda_prefill
    recur(recorder, KdaInputs(qkv, forget, beta), gate, state, plan, out)
    norm.gated_norm(recorder, out, forget, qkv.new_empty(DIM), 1e-5, indices)


if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    recorder = Recorder(target, Tuning(target.arch))
    with recorder.compiling(), torch.device("meta"):
        for layer in LAYERS:
            for is_decode in (True, False):
                launch_layer(recorder, *layer, is_decode)
    built = resources.build_all(list(recorder.variants.values()), target, jobs=1)
    print(json.dumps([{"kernel": variant.kernel, **report._asdict()} for variant, report in built]))
