"""The check at every start: what to do about its findings."""

import logging
import time
from collections.abc import Callable

from mlaserve.server.checks.collectives import check_collectives
from mlaserve.server.checks.deviation import Finding
from mlaserve.server.checks.graphs import check_graphs
from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.engine.child import EngineDied
from mlaserve.server.worker.rendezvous import Agree
from mlaserve.server.worker.runner import Runner

logger = logging.getLogger(__name__)

_GRAPH_SECONDS = 1.0
_LISTED = 3


class SelfCheckFailed(EngineDied):
    pass


def fall_back(runner: Runner, reason: str) -> bool:
    """Switch to the generic kernels, which then need compiling. False if nothing plainer is left."""
    runtime = getattr(runner.model.ops, "runtime", None)
    if runtime is None or runtime.tuning.generic:
        return False
    logger.error("FALLING BACK TO THE GENERIC KERNELS, which are much slower: %s. Please report this", reason)
    runtime.tuning.fall_back()
    runtime.overlap_launches = False
    return True


class SelfCheck:
    """Call each method on every rank. Under `verify`, faults go into the report and do not stop the start."""

    def __init__(self, runner: Runner, agree: Agree) -> None:
        self.runner, self.agree = runner, agree
        self.findings: list[Finding] = []
        self.seconds = 0.0

    def kernels(self, compile_kernels: Callable[[], None]) -> None:
        """Before the graphs are captured, so that they hold the kernels that passed."""
        gpu = self.runner.model.device.type == "cuda"
        findings = self._timed(lambda: check_kernels(self.runner, gpu))
        faults = self._faults(findings)
        all_passed = self.agree(int(not faults))
        if not all_passed and fall_back(self.runner, faults or "the self-check failed on another rank"):
            compile_kernels()
            findings = self._timed(lambda: check_kernels(self.runner, gpu))
        self._accept(findings, "Run `mlaserve verify` with the same flags for a report")
        self._accept(self._timed(lambda: check_collectives(self.runner)), "Check the links between the devices")

    def graphs(self) -> None:
        seconds = float("inf") if self.runner.config.verify else _GRAPH_SECONDS
        findings = self._timed(lambda: check_graphs(self.runner, self.agree, seconds))
        self._accept(findings, "--enforce-eager serves without graphs")

    def log(self) -> None:
        graphs, limits = sum(finding.operation == "graph" for finding in self.findings), self.runner.limits
        ranked, closest = sorted(self.findings, key=lambda finding: -finding.deviation.share), dict[str, str]()
        for operation, _, deviation, _ in ranked:
            closest.setdefault(operation, f"{operation} ({deviation})")
        logger.info(
            "self-check %s in %.1f s: %d kernel calls and collectives, %d of %d graphs; closest to their limits: %s",
            *("passed" if ranked[0].deviation.ok else "FAILED", self.seconds, len(ranked) - graphs, graphs),
            *(len(limits.buckets + limits.token_buckets), "; ".join(list(closest.values())[:_LISTED])),
        )

    def _timed(self, check: Callable[[], list[Finding]]) -> list[Finding]:
        started = time.monotonic()
        findings = check()
        self.seconds += time.monotonic() - started
        return findings

    def _faults(self, findings: list[Finding]) -> str:
        faults = [str(finding) for finding in findings if not finding.deviation.ok]
        more = f"; and {len(faults) - _LISTED} more" if len(faults) > _LISTED else ""
        rank = self.runner.model.mesh.world.index
        return f"the self-check failed on rank {rank}: {'; '.join(faults[:_LISTED])}{more}" if faults else ""

    def _accept(self, findings: list[Finding], advice: str) -> None:
        """A rank that fails ends the engine; the others wait here, so that its reason is the one reported."""
        self.findings += findings
        if (faults := self._faults(findings)) and not self.runner.config.verify:
            raise SelfCheckFailed(f"{faults}. Refusing to serve. {advice}")
        self.agree(1)
