"""The captured graphs against eager steps, once nothing but their own buffers can still hold what they read."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.types import KEPT_TOKENS
from mlaserve.server.checks.deviation import Deviation, Finding, exactly, row_errors
from mlaserve.server.checks.stage import SETTINGS, Stage
from mlaserve.server.ipc.wire import GraphShape, Plan
from mlaserve.server.runner.graphs import graph_shapes
from mlaserve.server.runner.runner import Runner
from mlaserve.server.runner.step import StepOutputs

_TOLERANCE = 0.02  # both ways run the same kernels, so they usually agree in every bit
_ROWS = 3  # real ones; padding reaches no expert, which keeps the large graphs quick
_SETTINGS = SETTINGS[7], SETTINGS[2]  # with token_stats, and with a filter

# Among more than two ranks, a library may sum in another order inside a graph. The last bits then differ, and may tip
# a near-tie in a router. A shallow model does that now and then, so a mismatch is tried again on other tokens. A deep
# one does it in every token, so the tolerance grows by what another order of the sums does to an eager step.
_ATTEMPTS = 3
_HEADROOM = 2  # times that drift


class _Outcome(NamedTuple):
    logits: Tensor  # float32, of the real samples
    state: list[Tensor]  # the tokens kept, and what the step left in the table


@torch.inference_mode()
def check_graphs(runner: Runner, seconds: float) -> list[Finding]:
    """Call on every rank. The largest graphs and the smallest come first, then as many as `seconds` allow."""
    if not runner.graphs:
        return []
    deadline = time.monotonic() + seconds
    stage = Stage(runner)
    findings = []
    _disturb_allocator(runner.model.device)
    shapes = graph_shapes(runner.limits)
    firsts = [GraphShape(runner.limits.max_seqs), shapes[0], shapes[-1]]
    for shape in dict.fromkeys([*firsts, *shapes]):
        if shape not in firsts and not _on_all_ranks(runner, time.monotonic() < deadline):
            break
        findings.append(check_graph(stage, shape))
    stage.clear()
    return findings


@torch.inference_mode()
def check_graph(stage: Stage, shape: GraphShape) -> Finding:
    """Call on every rank. Where a whole step samples from shares, its halves are another path."""
    whole = _check_path(stage, shape, halves=False)
    halves = _check_path(stage, shape, halves=True) if stage.runner.step.share else whole
    return whole if halves.deviation.ok else halves


def _check_path(stage: Stage, shape: GraphShape, halves: bool) -> Finding:
    runner = stage.runner
    order_matters = runner.model.mesh.world.size > 2 and not runner.config.deterministic
    for _ in range(_ATTEMPTS):
        step = _RepeatableStep(stage, shape, halves)
        replayed = step.replay()  # first, or it could read keys that only the eager step wrote
        eager = step.eager()
        deviation = _compare(replayed, eager)
        if not order_matters or _on_all_ranks(runner, deviation.ok):
            break
        drift = _distance(step.eager_in_rank_order().logits, eager.logits)
        if math.isfinite(drift) and not torch.equal(replayed.logits, eager.logits):
            deviation = deviation._replace(tolerance=_TOLERANCE + _HEADROOM * drift)
        if _on_all_ranks(runner, deviation.ok):
            break
    return Finding("graph", str(shape), deviation)


class _RepeatableStep:
    """A made-up step that can be run several times from the same state."""

    def __init__(self, stage: Stage, shape: GraphShape, halves: bool) -> None:
        self.runner = runner = stage.runner
        self.halves = halves
        self.shape = shape
        room = runner.limits.pages // 3  # rows must not share a page here
        lengths = [min(length, runner.limits.max_model_len - 2) for length in (runner.config.page_size + 3, 0, 5)]
        lengths = lengths[: max(min(_ROWS, room, runner.limits.state_slots or _ROWS), 1)]
        decoding, chunks = stage.filling(shape, len(lengths) - 1) if shape.mixed else (shape.size, [])
        short_chunks = [(start, min(size, 9)) for start, size in chunks]
        settings = _SETTINGS[:1] if runner.step.share and not halves else _SETTINGS
        self.plan: Plan = stage.set(lengths[:decoding], short_chunks, shape, settings)
        self._rows = self.plan.sequences[0]
        self._samples = (self._rows - len(chunks)) * runner.decode_len + len(chunks)
        table = runner.table.requests
        self._state = table.length[: self._rows], table.pending[: self._rows], table.token_stats[: self._rows]
        # A step rewrites its pages with the same values, but it moves a state slot on.
        slots = [allocation.tensor[-self._rows :] for allocation in runner.pools.allocations("state_slots")]
        self._before = [(tensor, tensor.clone()) for tensor in (*self._state, *slots)]

    def replay(self) -> _Outcome:
        graphs = self.runner.graphs
        assert graphs
        self.runner.inputs(self.plan, graphs.inputs)
        if self.halves:
            graphs.replay_forward(self.shape)
            return self._conclude(graphs.replay_finish(self.shape))
        return self._conclude(graphs.replay(self.shape))

    def eager(self) -> _Outcome:
        step = self.runner.step
        inputs = self.runner.inputs(self.plan)
        return self._conclude(step.finish(step.forward(inputs)) if self.halves else step(inputs))

    def eager_in_rank_order(self) -> _Outcome:
        with self.runner.model.mesh.summing_in_rank_order():
            return self.eager()

    def _conclude(self, outputs: StepOutputs) -> _Outcome:
        assert outputs.logits is not None
        logits = outputs.logits[: self._samples].to(torch.float32, copy=True)
        state = [tensor.clone() for tensor in (outputs.kept[: self._rows, : KEPT_TOKENS + 1], *self._state)]
        for tensor, saved in self._before:
            tensor.copy_(saved)
        return _Outcome(logits, state)


def _compare(replayed: _Outcome, eager: _Outcome) -> Deviation:
    if torch.equal(replayed.logits, eager.logits):
        return exactly(all(map(torch.equal, replayed.state, eager.state)))
    return Deviation(_distance(replayed.logits, eager.logits), _TOLERANCE)


def _distance(got: Tensor, wanted: Tensor) -> float:
    """The worst row's. A row that is NaN both ways has met a damaged embedding, which is the sentinel's business."""
    sound = got.isfinite().all(1) | wanted.isfinite().all(1)
    if not sound.any():
        return math.nan if len(sound) > 1 else 0.0
    got, wanted = (x[sound] - x[sound].mean(1, keepdim=True) for x in (got, wanted))
    return float(row_errors(got, wanted).max())


def _on_all_ranks(runner: Runner, truth: bool) -> bool:
    world = runner.model.mesh.world
    if world.handle is None:
        return truth
    return bool(world.all_gather(torch.tensor([int(truth)], device=runner.model.device)).all())


def _disturb_allocator(device: torch.device) -> None:
    """Overwrite freed memory of every size with bits that are NaN as a float and -1 as an integer."""
    sizes = [2**exponent for exponent in range(9, 26) for _ in range(32 if exponent < 18 else 2)]
    [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes]
