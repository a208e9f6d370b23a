"""The captured graphs against eager steps, once nothing but their own buffers can still hold what they read."""

import time

import torch

from mlaserve.server.checks.deviation import Deviation, Finding, exactly, row_errors
from mlaserve.server.checks.stage import Stage
from mlaserve.server.wire import Shape
from mlaserve.server.worker.graphs import graph_shapes
from mlaserve.server.worker.rendezvous import Agree
from mlaserve.server.worker.runner import Runner

# One rank runs the same kernels both ways. Between ranks, a library may sum in another order inside a graph, and
# then a near-tie in a router changes a row's experts. A wrong input changes far more.
_TOLERANCE, _TOLERANCE_BETWEEN_RANKS = 0.05, 0.3
_ROWS = 3  # real ones; padding reaches no expert, which keeps the large graphs quick


@torch.inference_mode()
def check_graphs(runner: Runner, agree: Agree, seconds: float) -> list[Finding]:
    """Call on every rank. The largest graphs and the smallest come first, then as many as `seconds` allow."""
    graphs, table = runner.graphs, runner.table.requests
    if not graphs:
        return []
    deadline, stage, findings = time.monotonic() + seconds, Stage(runner), list[Finding]()
    tolerance = _TOLERANCE if runner.model.mesh.world.size == 1 else _TOLERANCE_BETWEEN_RANKS
    page, most = runner.config.block_size, runner.limits.max_model_len - 2
    room = runner.limits.pages // 3  # rows must not share a page here
    lengths = [min(length, most) for length in (page + 3, 0, 5)[: max(min(_ROWS, room), 1)]]
    _disturb_allocator(runner.model.device)
    shapes = graph_shapes(runner.limits)
    firsts = [Shape(runner.limits.max_seqs), shapes[0], shapes[-1]]
    for shape in dict.fromkeys([*firsts, *shapes]):
        if shape not in firsts and not agree(int(time.monotonic() < deadline)):
            break
        decoding, chunks = stage.filling(shape, len(lengths) - 1) if shape.mixed else (shape.size, [])
        plan = stage.set(lengths[:decoding], [(start, min(size, 9)) for start, size in chunks], shape)
        rows, state = plan.sequences[0], (table.length, table.pending, table.marks[:_ROWS])
        before = [tensor.clone() for tensor in state]
        runner.inputs(plan, graphs.inputs)
        kept, logits, _ = graphs.replay(shape)  # first, or it could read keys that only the eager step wrote
        after = [tensor.clone() for tensor in (kept[:rows, :3], *(part[:rows] for part in state[:2]))]
        for tensor, saved in zip(state, before, strict=True):
            tensor.copy_(saved)
        eager = runner.step(runner.inputs(plan))
        assert logits is not None and eager.logits is not None
        got, wanted = (x[: (rows - len(chunks)) * runner.width + len(chunks)].float() for x in (logits, eager.logits))
        sound = wanted.isfinite().all(1)  # where the weights give NaN, the sentinel has its say
        if torch.equal(got, wanted):
            others = zip(after, (eager.kept[:rows, :3], *(part[:rows] for part in state[:2])), strict=True)
            deviation = exactly(all(torch.equal(*pair) for pair in others))
        else:
            got, wanted = (x[sound] - x[sound].mean(1, keepdim=True) for x in (got, wanted))
            deviation = Deviation(max(row_errors(got, wanted).tolist(), default=0.0), tolerance)
        findings.append(Finding("graph", str(shape), deviation))
    stage.clear()
    return findings


def _disturb_allocator(device: torch.device) -> None:
    """Overwrite freed memory of every size with bits that are NaN as a float and -1 as an integer."""
    sizes = [2**exponent for exponent in range(9, 26) for _ in range(32 if exponent < 18 else 2)]
    [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes]
