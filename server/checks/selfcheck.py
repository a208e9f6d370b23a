"""The check at every start: its parts in their order, and what to do about their findings."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from mlaserve.server.checks.collectives import check_collectives
from mlaserve.server.checks.deviation import Deviation, Finding
from mlaserve.server.checks.graphs import check_graph, check_graphs
from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.checks.layers import START_SCOPE, compare_layers, full_scope, trace_layers
from mlaserve.server.checks.own_definition import own_definition
from mlaserve.server.checks.stage import Stage
from mlaserve.server.checks.stored import StoredWeights
from mlaserve.server.checks.weights import check_weights
from mlaserve.server.ipc.wire import Agree
from mlaserve.server.process.checkpoints import draft_folder
from mlaserve.server.process.child import EngineDied
from mlaserve.server.runner.fallback import fall_back
from mlaserve.server.runner.graphs import graph_shapes
from mlaserve.server.runner.runner import Runner

logger = logging.getLogger(__name__)

_GRAPH_SECONDS = 0.7
_LISTED = 3
_VERIFY = "Run `mlaserve verify` with the same flags for a report"


class SelfCheckFailed(EngineDied):
    pass


def describe_faults(runner: Runner, findings: list[Finding]) -> str:
    """Empty if there is none."""
    faults = [str(finding) for finding in findings if not finding.deviation.ok]
    more = f"; and {len(faults) - _LISTED} more" if len(faults) > _LISTED else ""
    rank = runner.model.mesh.world.index
    return f"the self-check failed on rank {rank}: {'; '.join(faults[:_LISTED])}{more}" if faults else ""


@torch.inference_mode()
def recheck_graph(runner: Runner, turn: int) -> None:
    """Call on every rank, while no request is running. Each turn takes the next graph."""
    shapes = graph_shapes(runner.limits)
    stage = Stage(runner, preserve=True)
    with runner.experts.uncounted() if runner.experts else nullcontext():
        finding = check_graph(stage, shapes[turn % len(shapes)])
    stage.clear()
    if faults := describe_faults(runner, [finding]):
        raise SelfCheckFailed(f"{faults}. It was right at the start. --enforce-eager serves without graphs")


class SelfCheck:
    """Call each method on every rank. Under `verify`, faults go into the report and do not stop the start."""

    def __init__(self, runner: Runner, agree: Agree) -> None:
        self.runner = runner
        self.agree = agree
        self.findings: list[Finding] = []
        self.seconds: dict[str, float] = {}  # by part
        self._checked: dict[str, int] = {}  # how many of each thing, in the log's words
        self._on_kernels = hasattr(runner.model.ops, "runtime")

    def kernels(self, compile_kernels: Callable[[], None]) -> None:
        """Before the graphs are captured, so that they hold the kernels that passed."""
        every_variant = self.runner.model.device.type == "cuda"
        with self._timed("kernels"):
            findings = check_kernels(self.runner, every_variant)
        faults = describe_faults(self.runner, findings)
        all_passed = self.agree(int(not faults))
        if not all_passed and fall_back(self.runner, faults or "the self-check failed on another rank"):
            if self.runner.config.verify:
                self.findings += (finding for finding in findings if not finding.deviation.ok)
            compile_kernels()
            with self._timed("kernels"):
                findings = check_kernels(self.runner, every_variant)
        if not self._on_kernels:  # the reference has met itself: a fault still counts, but a pass says nothing
            findings = [finding for finding in findings if not finding.deviation.ok]
        self._accept("kernel calls", findings, _VERIFY)

    def collectives(self) -> None:
        with self._timed("collectives"):
            findings = check_collectives(self.runner)
        self._accept("collectives", findings, "Check the links between the devices")

    def checkpoint(self) -> None:
        """Some rows of every weight, then one layer of each kind on a few tokens."""
        model = self.runner.model
        if model.headers is None:  # random weights would have to be drawn again, and no memory is left for that
            return
        stored = StoredWeights(model)
        with self._timed("weights"):
            findings = check_weights(model, stored, every_expert=False)
        self._accept("weights", findings, _VERIFY)
        if model.mesh.world.size > 1 and model.mesh.world.handle is None:  # the other ranks' parts are missing
            return
        with self._timed("layers"):
            trace = trace_layers(self.runner, START_SCOPE)
            definitions = own_definition(model.config), own_definition(model.config.for_drafter())
            findings = compare_layers(trace, stored, *definitions, START_SCOPE, lambda layer: None)
        self._accept("parts of layers", findings, _VERIFY)

    def whole_model(self, folder: Path, progress: Callable[[int], None]) -> list[Finding]:
        """For `verify`, in place of `checkpoint`. Before the graphs are captured: it borrows the KV cache's memory."""
        from mlaserve.server.checks.draft_oracle import draft_definition  # transformers takes seconds to import
        from mlaserve.server.checks.oracle_definition import oracle_definition

        runner = self.runner
        model = self.runner.model
        scope = full_scope(runner.config.page_size)
        trace = trace_layers(runner, scope)
        with _borrowed_cache(runner):
            stored = StoredWeights(model)
            with self._timed("weights"):
                weights = check_weights(model, stored, every_expert=True)
            definition = oracle_definition(folder, runner.config.hf_overrides)
            draft = draft_folder(runner.config)
            of_drafter = draft_definition(draft, definition, model.config.max_positions) if draft else definition
            findings = compare_layers(trace, stored, definition, of_drafter, scope, progress)
            del stored  # with the random tensors that it keeps
        self._accept("weights", weights, _VERIFY)
        return findings

    def graphs(self) -> None:
        with self._timed("graphs"):
            findings = check_graphs(self.runner, float("inf") if self.runner.config.verify else _GRAPH_SECONDS)
        limits = self.runner.limits
        name = f"of {len(limits.buckets + limits.token_buckets)} graphs"
        self._accept(name, findings, "--enforce-eager serves without graphs")

    def log(self) -> None:
        closest: dict[str, Deviation] = {}  # by operation, the closest to its limit first
        for finding in sorted(self.findings, key=lambda finding: -finding.deviation.share):
            closest.setdefault(finding.operation, finding.deviation)
        if not all(deviation.ok for deviation in closest.values()):
            verdict = "FAILED"
        else:
            verdict = "passed" if self._on_kernels else "has no kernels to test on a CPU, and ended"
        counts = ", ".join(f"{count} {name}" for name, count in self._checked.items() if count) or "nothing else"
        listed = [f"{operation} ({deviation})" for operation, deviation in closest.items()][:_LISTED]
        limits = f"; closest to their limits: {'; '.join(listed)}" if listed else ""
        shares = {operation: deviation.share for operation, deviation in closest.items() if deviation.ok}
        fields = {"seconds": self.seconds, "share_of_tolerance": shares}
        seconds = sum(self.seconds.values())
        logger.info("self-check %s in %.1f s: %s%s", verdict, seconds, counts, limits, extra={"fields": fields})

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[part] = self.seconds.get(part, 0.0) + time.monotonic() - started

    def _accept(self, name: str, findings: list[Finding], advice: str) -> None:
        """A rank that fails ends the engine; the others wait here, so that its reason is the one reported."""
        self.findings += findings
        self._checked[name] = len(findings)
        if (faults := describe_faults(self.runner, findings)) and not self.runner.config.verify:
            raise SelfCheckFailed(f"{faults}. Refusing to serve. {advice}")
        self.agree(1)


@contextmanager
def _borrowed_cache(runner: Runner) -> Iterator[None]:
    runner.allocate(1)
    yield
    if runner.model.device.type == "cuda":
        torch.cuda.empty_cache()
    runner.allocate(runner.limits.pages, runner.limits.state_slots)
