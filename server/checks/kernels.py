"""Every kernel variant that this rank serves, in real steps, against the reference."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import Activations, ExpertWeights, KVCache, PagedPlan, Weight
from mlaserve.server.checks.deviation import Deviation, Finding
from mlaserve.server.checks.operations import COMPARISONS
from mlaserve.server.checks.stage import Stage
from mlaserve.server.checks.standin import replaced, stand_in
from mlaserve.server.wire import Shape
from mlaserve.server.worker import rehearsal
from mlaserve.server.worker.runner import Runner

Step = tuple[Shape | None, list[tuple[int, int]]]  # a graph's shape, or (start, size) chunks
_LONG_ROW = 2100  # tokens: more than 32 pages of the default size, and enough to be split
_CPU_TOKENS = 140  # enough for a chunk to be expanded


def check_kernels(runner: Runner, every_variant: bool) -> list[Finding]:
    """One finding for each distinct call. It takes no other rank."""
    probe, stage, ops = _Probe(runner.model.device), Stage(runner), runner.model.ops
    proxies = {name: partial(probe.call, name, getattr(ops, name)) for name in COMPARISONS}
    with torch.inference_mode(), stand_in(runner), replaced(ops, **proxies):
        for graph, chunks in _all_steps(runner) if every_variant else _few_steps(runner):
            rows = graph.size - graph.size // 4 if graph else 0
            if graph and graph.mixed:
                rows, chunks = stage.filling(graph, 4)
            plan = stage.set(_ragged(runner, rows), chunks, graph)
            probe.real_tokens, probe.real_sequences = plan.tokens[runner.group], plan.sequences[runner.group]
            probe.size = graph.size * (1 if graph.mixed else runner.width) if graph else None
            # Of the other data-parallel groups, the next is idle.
            idle = (runner.group + 1) % len(plan.groups) if len(plan.groups) > 1 else None
            plan = replace(plan, tokens=[0 if group == idle else count for group, count in enumerate(plan.tokens)])
            runner.step(runner.inputs(plan))
        stage.clear()
    compared = {finding.operation for finding in probe.findings.values()}
    starved = Deviation(math.inf, 1)
    return [*probe.findings.values(), *(Finding(name, "no finite input", starved) for name in probe.called - compared)]


def _few_steps(runner: Runner) -> Iterator[Step]:
    """Enough to reach every operation, for the CPU's, which have no variants."""
    limits = runner.limits
    start = min(runner.config.block_size + 3, limits.max_model_len // 2)
    yield Shape(min(limits.max_seqs, 4)), []
    if size := min(limits.max_tokens, limits.max_model_len - 1 - start, _CPU_TOKENS):
        yield None, [(start, size)]


def _all_steps(runner: Runner) -> Iterator[Step]:
    """Warm-up's steps, a little short of their round sizes."""
    limits, seen = runner.limits, []
    for plan in rehearsal.every_variant(runner):
        own = plan.groups[runner.group]
        chunks = [(chunk.start, chunk.size - 3 * (chunk.size % 16 == 0)) for chunk in own.chunks[: limits.max_seqs]]
        if (step := (None if chunks else plan.graph or Shape(len(own.decode) // 4), chunks)) not in seen:
            seen.append(step)
            yield step


def _ragged(runner: Runner, count: int) -> list[int]:
    """Cached tokens for each row: many, none, up to a page's edge, a few."""
    page, most = runner.config.block_size, runner.limits.max_model_len - 2
    longest = _LONG_ROW if runner.model.device.type == "cuda" else 2 * page + 5
    lengths = [longest, 0, page - 1, page, *(row * 7 % 23 for row in range(count))][:count]
    return [min(length, most) for length in lengths]


class _Probe:
    """Stands between the model and its operations."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(1)
        self.findings: dict[tuple[str, ...], Finding] = {}
        self.called: set[str] = set()
        self.size: int | None = None  # the tokens that the step is padded to
        self.real_tokens = self.real_sequences = 0

    def call(self, name: str, run: Callable[..., Any], *arguments: Any) -> Any:
        self.called.add(name)
        key = name, *(_describe(argument, padded) for argument in arguments)  # as the choice of a kernel sees it
        if key in self.findings:
            result = run(*arguments)
        else:
            result, deviation = COMPARISONS[name](run, *arguments)
            if deviation:
                shapes = ", ".join(filter(None, (_describe(argument, int) for argument in arguments)))
                self.findings[key] = Finding(name, shapes, deviation)
        if name == "embed":  # a rank's own share is zero for most tokens, and zeros would hide any fault
            result.normal_(generator=self._generator)
        if self.size and name in ("embed", "paged_attention"):  # where padding rows come into being
            rows = result if name == "embed" else arguments[4]
            drafting = len(rows) != self.size  # a step of the draft layer alone has one token a sequence
            rows[self.real_sequences if drafting else self.real_tokens :] = math.nan
        return result


def _describe(argument: object, count: Callable[[int], int]) -> str:
    """What can set one call apart from another, with first axes passed through `count`."""
    if isinstance(argument, Tensor):
        return f"{str(argument.dtype).removeprefix('torch.')}{[count(len(argument)), *argument.shape[1:]]}"
    if isinstance(argument, Activations):
        return _describe(argument.values, count) + " quantized" * bool(argument.rounded)
    if isinstance(argument, Weight):
        groups = f" in groups of {argument.row_group}x{argument.column_group}" * (argument.scale is not None)
        return f"{argument.kind} weights {[argument.stack, argument.rows, argument.columns]}{groups}"
    if isinstance(argument, ExpertWeights):
        return _describe(argument.gate_up, count)
    if isinstance(argument, KVCache):
        return f"cache {_describe(argument.data, int)}"
    if isinstance(argument, PagedPlan):
        return f"{count(len(argument.blocks))} blocks of {argument.block_tokens}"
    return str(argument) if isinstance(argument, int) else ""
