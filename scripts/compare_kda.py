"""Check the KDA kernels against their references, then time them beside vLLM's: graph replays with a cold L2 cache.

    python scripts/compare_kda.py [--heads N ...] [--sweep]

If vLLM is not importable, ours are shown alone. Both sides get the gate before its activation and q and k before their
norms. The gate is Kimi Linear's, the only one that vLLM 0.26 has. A ratio is our speed over vLLM's. A share is the time
in which the card could read and write the states, over ours. The exit status is 1 if one of our results is wrong.
vLLM tunes its kernels on their first call, so that call gets the largest case. TRITON_CACHE_DIR keeps what it chose.
"""

import argparse
import gc
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
from compare_kernels import ceilings
from msgspec.structs import replace
from torch import Tensor

from mlaserve.kernels.gpu.kda import decode, prefill
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.reference import kda as reference
from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState, Sequences
from mlaserve.kernels.target import detect_target
from mlaserve.kernels.tuning import Tuning
from mlaserve.server.tuning.timing import Timer

DIM = 128
DECODE_LAYERS = 8  # in one graph, each with its own states, so that neither the replay nor the cache counts for much
TOLERANCE = 1e-2  # of a row's length
PEER_TOLERANCE = 5e-2  # only a guard against calling it wrongly


class Shape(NamedTuple):
    label: str
    lengths: list[int]
    width: int  # as in `Sequences`


SHAPES = [
    *(Shape(f"decode, {rows} rows", [1] * rows, 1) for rows in (1, 32, 64, 256)),
    Shape("decode, 32 rows with 3 drafts", [4] * 32, 4),
    Shape("prefill, 8,192", [8192], 0),
    Shape("prefill, 8 × 1,024", [1024] * 8, 0),
    Shape("prefill, 512", [512], 0),
    Shape("prefill, 16 ragged", [1, 7, 63, 65, 130, 300, 500, 982] * 2, 0),
]


class Case:
    def __init__(self, shape: Shape, heads: int, device: str) -> None:
        self.shape = shape
        self.heads = heads
        self.starts = [0, *accumulate(shape.lengths)]
        tokens = self.starts[-1]
        # vLLM takes slot 0 for padding.
        spans = [(first, first + length, 100, 1 + at) for at, (first, length) in enumerate(self._runs())]
        with torch.device(device):
            self.inputs = KdaInputs(*(torch.randn(tokens, size * heads).bfloat16() for size in (3 * DIM, DIM, 1)))
            self.gate = KdaGate(torch.rand(heads) * 3 + 1, torch.rand(heads * DIM) * 6 - 7)
            self.sequences = Sequences(torch.tensor(spans, dtype=torch.int32), shape.width)
            self._matrices = torch.randn(1 + len(spans), heads, DIM, DIM) / 10
        self.state_bytes = 2 * self._matrices[1:].nbytes

    def _runs(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts, self.shape.lengths, strict=False)

    def new_state(self) -> KdaState:
        """With drafts, each row has two kept ones to apply."""
        if self.shape.width <= 1:
            return KdaState(self._matrices.clone())
        ring = len(self._matrices), 2 * self.shape.width - 1
        drafted = self._matrices.new_tensor([0.9, DIM**-0.5, 0.1])[:, None].repeat(*ring, self.heads, 1, DIM)
        return KdaState(self._matrices.clone(), drafted, drafted.new_full((*ring, 1), 2.0))

    def run(self, function: Callable[..., None], state: KdaState) -> tuple[Tensor, Tensor]:
        """The outputs and the new states, which the peer returns too."""
        out = torch.empty_like(self.inputs.forget)
        function(self.inputs, self.gate, state, self.sequences, out)
        return out, state.matrices[1:]

    @cached_property
    def expected(self) -> tuple[Tensor, Tensor]:
        return self.run(reference.kda_decode if self.shape.width else reference.kda_prefill, self.new_state())

    def peer(self) -> Callable[[KdaState], tuple[Tensor, Tensor]]:
        """The calls of vLLM's Kimi Linear layer, without its gathering and scattering of states around a prefill."""
        from vllm.third_party.flash_linear_attention.ops import kda

        q, k, v = (part.reshape(1, -1, self.heads, DIM).contiguous() for part in self.inputs.qkv.chunk(3, 1))
        forget = self.inputs.forget
        a_log = self.gate.rate.log()
        slots = self.sequences.spans[:, 3].contiguous()
        shared = {"q": q, "k": k, "v": v, "beta": self.inputs.beta.float().sigmoid()[None]}
        options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": slots.new_tensor(self.starts)}

        def step(state: KdaState) -> tuple[Tensor, Tensor]:
            g = kda.fused_kda_gate(forget, a_log, DIM, g_bias=self.gate.bias)[None]
            out, _ = kda.fused_recurrent_kda(
                **shared, **options, g=g, initial_state=state.matrices, ssm_state_indices=slots
            )
            return out.view_as(forget), state.matrices[1:]

        def chunks(state: KdaState) -> tuple[Tensor, Tensor]:
            """It writes its output over `v`, so only the first call's values are right."""
            out, final = kda.chunk_kda_with_fused_gate(
                **shared, **options, raw_g=forget.view_as(q), A_log=a_log, g_bias=self.gate.bias,
                initial_state=state.matrices[1:], output_final_state=True,
            )  # fmt: skip
            return out.view_as(forget), final

        return step if self.shape.width else chunks


def our_variants(runtime: Runtime, case: Case, sweep: bool) -> dict[str, Callable[..., None]]:
    """The default tiles first."""
    tiles: dict[str, Any]
    if case.shape.width:
        tiles = {"ours": decode.default_tiles(runtime, case.heads, len(case.shape.lengths))}
        for values, warps in ((4, 1), (8, 1), (32, 2), (32, 4)) * sweep:
            tiles[f"{values} values, {warps} warps"] = replace(tiles["ours"], block_n=values, num_warps=warps)
        return {name: partial(decode.kda_decode, runtime, tiles=each) for name, each in tiles.items()}
    usual = prefill.default_tiles(runtime, case.heads, torch.bfloat16)
    tiles = {"ours": usual}
    if sweep:
        tiles |= {
            "128 channels": usual._replace(prepare=replace(usual.prepare, block_k=128)),
            "16 values": usual._replace(scan=replace(usual.scan, block_n=16)),
            "64 values, 2 stages": usual._replace(scan=replace(usual.scan, block_n=64, num_stages=2)),
        }
    return {name: partial(prefill.kda_prefill, runtime, tiles=each) for name, each in tiles.items()}


def worst_error(actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> float:
    """Of a token's output or a head's state, relative to its length."""
    rows = [[out.float(), states.flatten(2).flatten(0, 1)] for out, states in (actual, expected)]
    errors = [(got - wanted).norm(dim=1) / wanted.norm(dim=1) for got, wanted in zip(*rows, strict=True)]
    return float(torch.cat(errors).nan_to_num(torch.inf).max())


def compile_peer(head_counts: list[int], share: int, shares: int) -> None:
    """vLLM tunes itself over a hundred variants, one after another. This puts a share of them into Triton's cache."""

    def run_once(call: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
        """Times would mean nothing while the other shares use the card."""
        call()
        return [0.0] * len(quantiles)

    cases = [Case(shape, heads, "cuda") for heads in head_counts for shape in (SHAPES[1], SHAPES[-2])]
    calls = [partial(case.peer(), case.new_state()) for case in cases]
    for tuner in (each for each in gc.get_objects() if type(each) is triton.runtime.Autotuner):
        tuner.configs = tuner.configs[share::shares] or tuner.configs[:1]
        tuner.do_bench = run_once
        tuner.cache_results = False
    for call in calls:
        call()


def compare(case: Case, variants: dict[str, Callable[..., None]], has_peer: bool, timer: Timer, rate: float) -> bool:
    """Prints the case's rows of the table, and returns whether all of ours are right. `rate` is in bytes a µs."""
    width = case.shape.width
    states = [case.new_state() for _ in range(DECODE_LAYERS if width else 1)]

    def measure(call: Callable[[KdaState], tuple[Tensor, Tensor]]) -> tuple[float, float]:
        error = worst_error(call(case.new_state()), case.expected)
        return timer.microseconds(lambda: [call(state) for state in states]) / len(states), error

    ours = {name: measure(partial(case.run, function)) for name, function in variants.items()}
    peer_time, peer_error = measure(case.peer()) if has_peer and width <= 1 else (0.0, 0.0)
    for name, (time, error) in ours.items():
        cells = [f"{case.shape.label}, {case.heads} heads", name, f"{time:.1f}"]
        cells += [
            f"{error:.4f}" + " WRONG" * (error > TOLERANCE),
            f"{case.state_bytes / rate / time:.0%}" * bool(width),
        ]
        if peer_time:
            ratio = f"{peer_time / time:.2f}" if peer_error <= PEER_TOLERANCE else "void"
            cells += [f"{peer_time:.1f}", f"{peer_error:.4f}", ratio]
        print(f"| {' | '.join(cells)} |", flush=True)
    return all(error <= TOLERANCE for _, error in ours.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, nargs="+", default=[32], help="32 is Kimi Linear, 12 a TP8 rank of K3")
    parser.add_argument("--sweep", action="store_true", help="also time other tiles")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    has_peer = importlib.util.find_spec("vllm") is not None
    if not has_peer:
        print("vLLM is not importable, so its kernels are skipped", file=sys.stderr)
    shares = min(len(os.sched_getaffinity(0)), 12) * has_peer
    spawn = multiprocessing.get_context("spawn").Process
    compilers = [spawn(target=compile_peer, args=(args.heads, share, shares), daemon=True) for share in range(shares)]
    for process in compilers:
        process.start()

    torch.manual_seed(0)
    target = detect_target(torch.device("cuda"))
    runtime = Runtime(target, Tuning(target.arch))
    cases = [Case(shape, heads, "cuda") for heads in args.heads for shape in SHAPES]
    with runtime.compiling():
        for case in cases:
            for function in our_variants(runtime, case, args.sweep).values():
                case.run(function, case.new_state())
    if not all(part.isfinite().all() for case in cases for part in case.expected):
        raise SystemExit("error: a reference's result is not finite")
    for process in compilers:
        process.join()

    timer = Timer()
    if has_peer:
        for case in sorted((case for case in cases if case.shape.width <= 1), key=lambda case: -case.starts[-1]):
            case.peer()(case.new_state())
    rate, _ = ceilings(timer)
    print(f"{torch.cuda.get_device_name()}: copies {rate / 1e3:,.0f} GB/s\n")
    print("| Case | Tiles | µs | Error | Share of the ceiling | vLLM, µs | Its error | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    results = [compare(case, our_variants(runtime, case, args.sweep), has_peer, timer, rate) for case in cases]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
