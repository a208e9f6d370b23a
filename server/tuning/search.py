"""Hill climbing over launch parameters. Other processes compile the candidates while this one checks and times them."""

import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from mlaserve.kernels.cases import Case, Cases
from mlaserve.kernels.gpu.miscompiles import MiscompiledError
from mlaserve.kernels.gpu.offline import compile_for
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import Rule, Tiles, Tuning, TuningKey
from mlaserve.server.tuning.dry import DryRuntime
from mlaserve.server.tuning.search_space import neighbours
from mlaserve.server.tuning.streams import LayerCases
from mlaserve.server.tuning.timing import Timer

logger = logging.getLogger(__name__)

Verdict = Literal["built", "unusable", "miscompiled"]
Candidates = list[tuple[Tiles, Future[Verdict]]]
_LEAST_GAIN = 0.99  # a candidate has to beat the noise


class KernelCall(NamedTuple):
    """A call of a method of `Cases`, which any process can repeat."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = {}  # noqa: RUF012

    def build(self, cases: Cases) -> Case:
        torch.manual_seed(0)
        return getattr(cases, self.method)(*self.arguments, **self.keywords)


@dataclass
class SearchResult:
    job: KernelCall
    key: TuningKey
    best: Tiles
    before: float = 0  # microseconds of the whole operation, like the next one
    after: float = 0
    settled: bool = False
    tried: list[tuple[Tiles, float]] = field(default_factory=list)  # infinite: it failed to build, or was wrong
    wrong: int = 0
    miscompiled: int = 0  # never run, since a race can pass any comparison

    @property
    def rule(self) -> Rule:
        return Rule(self.key.kernel, self.best, dict(self.key.fields))


def _run_on_meta(job: KernelCall, runtime: Runtime, dtype: torch.dtype) -> None:
    case = job.build(LayerCases(GpuOps(runtime), torch.device("meta"), dtype))
    case.plan()
    case.run()


def _keys(job: KernelCall, target: Target, rules: list[Rule], dtype: torch.dtype) -> dict[TuningKey, Tiles]:
    """Those that the job looks up, with the tiles that it gets."""
    runtime = DryRuntime(target, Tuning(target.arch, rules))
    _run_on_meta(job, runtime, dtype)
    return runtime.tuning.picked


def _builds(job: KernelCall, target: Target, rules: list[Rule], dtype: torch.dtype) -> Verdict:
    """Leaves the kernels in Triton's cache on disk."""
    runtime = Runtime(target, Tuning(target.arch, rules))
    try:
        with runtime.compiling(load=False) as kernels:
            _run_on_meta(job, runtime, dtype)
    except MiscompiledError:
        return "miscompiled"
    except Exception:  # the compiler has many ways to refuse a tile
        return "unusable"
    return "built" if all(kernel.metadata.shared <= target.shared_bytes for kernel in kernels) else "unusable"


def _start_compiler(target: Target) -> None:
    os.nice(5)
    torch.set_num_threads(1)
    compile_for(target)


class Search:
    def __init__(self, target: Target, jobs: list[KernelCall], dtype: torch.dtype = torch.bfloat16) -> None:
        """Each choice of tiles is judged by the first job that makes it."""
        self.target = target
        self.dtype = dtype
        self.runtime = Runtime(target, Tuning(target.arch))
        self._work: list[tuple[KernelCall, list[SearchResult]]] = [(job, []) for job in jobs]
        self._picked = self.runtime.tuning.picked
        for job, findings in self._work:
            self._follow(job, findings)

    @property
    def findings(self) -> list[SearchResult]:
        return [finding for _, findings in self._work for finding in findings]

    def _follow(self, job: KernelCall, findings: list[SearchResult]) -> None:
        """One kernel's tiles can change the next one's shape: those of attention decide how many parts are merged."""
        known = {finding.key: finding.rule for finding in self.findings}
        asked = _keys(job, self.target, list(known.values()), self.dtype)
        findings[:] = [finding for finding in findings if finding.key in asked]
        findings += (SearchResult(job, key, tiles) for key, tiles in asked.items() if key not in known)
        self._picked.update(asked)

    def run(self, rounds: int, seconds: float, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        cases = LayerCases(GpuOps(self.runtime), torch.device("cuda"), self.dtype)
        timer = Timer()
        deadline = time.time() + seconds
        workers = min(max(len(os.sched_getaffinity(0)) - 1, 1), 32)
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(workers, context, _start_compiler, (self.target,))
        try:
            queued = [self._candidates(pool, findings) for _, findings in self._work]
            turns = (rounds + 1) * len(queued)  # the last round is for the shapes that the one before brought up
            for turn in range(turns):
                job, findings = self._work[index := turn % len(queued)]
                done = turn // len(queued) + 1
                builds = [built for _, candidates in queued[index] for _, built in candidates]
                late = wait(builds, min(deadline - time.time(), threading.TIMEOUT_MAX)).not_done  # some never end
                if builds and (late or time.time() > deadline):
                    logger.warning("stopped at the time limit, in round %d of %d", min(done, rounds), rounds)
                    break
                for built in builds:
                    built.result()  # raises after a crash, before any finding is half updated
                if builds:
                    self._improve(job.build(cases), timer, findings, queued[index])
                for finding in findings:
                    finding.settled |= done >= rounds and bool(finding.tried)
                self._follow(job, findings)
                queued[index] = self._candidates(pool, findings) if done <= rounds else []
                progress(turn + 1, turns)
        except BrokenExecutor:
            logger.error("stopped early, because a compiler crashed on a candidate")
        finally:
            for process in list(pool._processes.values()):  # a compile in progress can take a minute
                process.kill()
            pool.shutdown(cancel_futures=True)

    def _candidates(
        self, pool: ProcessPoolExecutor, findings: list[SearchResult]
    ) -> list[tuple[SearchResult, Candidates]]:
        def of(finding: SearchResult) -> Candidates:
            kernel, fields = finding.key
            known = [tiles for tiles, _ in finding.tried]
            near = [
                tiles for tiles in neighbours(kernel, dict(fields), finding.best, self.target) if tiles not in known
            ]
            settings = [other.rule for other in findings]
            return [
                (rule.use, pool.submit(_builds, finding.job, self.target, [rule, *settings], self.dtype))
                for rule in (Rule(kernel, tiles, dict(fields)) for tiles in [finding.best, *near])
            ]

        return [(finding, of(finding)) for finding in findings if not finding.settled]

    def _improve(
        self, case: Case, timer: Timer, findings: list[SearchResult], queued: list[tuple[SearchResult, Candidates]]
    ) -> None:
        expected = case.expected()
        for finding, candidates in queued:
            if finding not in findings:
                continue
            times = []
            for tiles, built in candidates:
                self._picked[finding.key] = tiles
                taken = float("inf")
                if built.result() == "built" and case.error(*expected) <= 1:
                    taken = timer.microseconds(case.run, repeats=7)
                finding.wrong += built.result() == "built" and taken == float("inf")
                finding.miscompiled += built.result() == "miscompiled"
                finding.tried.append((tiles, taken))
                times.append(taken)
            best = min(range(len(times)), key=lambda index: times[index] * (1 if index else _LEAST_GAIN))
            finding.before = finding.before or times[0]
            finding.best = candidates[best][0]
            finding.after = times[best]
            finding.settled = best == 0
            self._picked[finding.key] = finding.best
            self._follow(finding.job, findings)
