"""Every kernel variant that this rank serves, in real steps, against the reference."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from mlaserve.kernels.reference.kda import Sequences
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import (
    Activations,
    BlockMixing,
    Entries,
    ExpertWeights,
    HashedChoice,
    IndexCache,
    IndexQueries,
    KeyMask,
    KVCache,
    PagedPlan,
    Pooling,
    StreamMixing,
    Streams,
    TokenPlaces,
    Weight,
    WindowSettings,
)
from mlaserve.server.checks.deviation import Deviation, Finding
from mlaserve.server.checks.operations import UNCOMPARED, compare
from mlaserve.server.checks.stage import SETTINGS, Settings, Stage
from mlaserve.server.ipc.wire import GraphShape
from mlaserve.server.runner import dummy
from mlaserve.server.runner.inputs import longest_expanded
from mlaserve.server.runner.isolation import isolated
from mlaserve.server.runner.runner import Runner

_CPU_TOKENS = 140  # enough for a chunk to be expanded
_CPU_CONTEXT = 2**14  # a longer one would only take a CPU's time: its operations are the reference
# The operations whose work depends on where a token is in its sequence.
_BY_POSITION = (
    *("rotate", "store_latent", "store_grouped", "absorb_query", "paged_attention"),
    *("store_index", "score_index", "select_top", "sparse_attention"),
    *("normalize_latents", "pool_entries", "index_queries", "plan_entries", "block_maxima", "window_attention"),
    *("keep_rows", "hash_ngrams", "pool_keys", "list_tokens"),
)
# A launch whose longest context is short may never give these anything to do.
_IDLE_WHEN_SHORT = {"score_index", "select_top", "pool_entries", "block_maxima", "pool_keys"}
_OUTPUTS = {"paged_attention": 4, "sparse_attention": 6}  # the argument in which each leaves padding rows unwritten


class _StepShape(NamedTuple):
    graph: GraphShape | None = None
    chunks: tuple[tuple[int, int], ...] = ()  # (start, size), without a graph
    settings: tuple[Settings, ...] = ()  # of its first rows
    again: tuple[str, ...] = ()  # operations to compare even if an earlier step made calls of the same shapes


def check_kernels(runner: Runner, every_variant: bool) -> list[Finding]:
    """One finding for each distinct call. It takes no other rank."""
    probe = _Probe(runner.model.device)
    steps = [
        *(_all_steps(runner) if every_variant else _few_steps(runner)),
        *_far_steps(runner),
        *_sampling_steps(runner),
    ]
    with torch.inference_mode(), isolated(runner), runner.model.hooks.intercepting(probe.call):
        stage = Stage(runner)
        for step in steps:
            _run(step, stage, probe)
        stage.clear()
    compared = {finding.operation for finding in probe.findings}
    starved = Deviation(math.inf, 1)
    return [
        *probe.findings,
        *(Finding(name, "no finite input", starved) for name in probe.called - compared - _may_idle(runner)),
    ]


def _may_idle(runner: Runner) -> set[str]:
    """Under context parallelism, a rank's turn may never come if no chunk is as long as a round."""
    ranks = runner.model.mesh.dcp.size
    longest_chunk = min(runner.limits.max_tokens, runner.limits.max_model_len // 2 - 1)
    return _IDLE_WHEN_SHORT | ({"store_latent", "paged_attention"} if ranks > max(longest_chunk, 1) else set())


def _run(step: _StepShape, stage: Stage, probe: "_Probe") -> None:
    runner = stage.runner
    graph = step.graph
    rows = _real_rows(graph) if graph else 0
    chunks = list(step.chunks)
    if graph and graph.mixed:
        rows, chunks = stage.filling(graph, 4)
    lengths = [0] * rows if step.again else _ragged(runner, rows)
    plan = stage.set(lengths, chunks, graph, step.settings)
    probe.forget(step.again)
    probe.real_tokens = plan.tokens[runner.replica]
    probe.real_sequences = plan.sequences[runner.replica]
    probe.size = graph.size * (1 if graph.mixed else runner.decode_len) if graph else None
    # Of the other data-parallel replicas, the next is idle.
    idle = (runner.replica + 1) % len(plan.replicas) if len(plan.replicas) > 1 else None
    plan = replace(plan, tokens=[0 if replica == idle else count for replica, count in enumerate(plan.tokens)])
    inputs = runner.inputs(plan)
    probe.sequences = len(inputs.rows)
    runner.step(inputs)


def _real_rows(graph: GraphShape) -> int:
    """The rest is padding."""
    return graph.size - graph.size // 4


def _longest_context(runner: Runner) -> int:
    on_kernels = hasattr(runner.model.ops, "runtime")
    return runner.limits.max_model_len if on_kernels else min(runner.limits.max_model_len, _CPU_CONTEXT)


def _few_steps(runner: Runner) -> Iterator[_StepShape]:
    """Enough to reach every operation, for the CPU's, which have no variants."""
    limits = runner.limits
    start = min(runner.config.page_size + 3, limits.max_model_len // 2)
    yield _StepShape(GraphShape(min(limits.max_seqs, 4)))
    if size := min(limits.max_tokens, limits.max_model_len - 1 - start, _CPU_TOKENS):
        yield _StepShape(chunks=((start, size),))


def _all_steps(runner: Runner) -> Iterator[_StepShape]:
    """Warm-up's steps, a little short of their round sizes."""
    limits = runner.limits
    seen = set[_StepShape]()
    for plan in dummy.every_variant(runner):
        own = plan.replicas[runner.replica]
        chunks = tuple(
            (chunk.start, chunk.size - 3 * (chunk.size % 16 == 0)) for chunk in own.chunks[: limits.max_seqs]
        )
        step = _StepShape(chunks=chunks) if chunks else _StepShape(plan.graph or GraphShape(len(own.decode) // 4))
        if step not in seen:
            seen.add(step)
            yield step


def _far_steps(runner: Runner) -> Iterator[_StepShape]:
    """A prompt's last chunk at the end of the longest context: a short one, which is absorbed, and a longer one.

    And one at the last position where a chunk is expanded, if that comes sooner.
    """
    end = _longest_context(runner) - 1
    for size in (5, _CPU_TOKENS):
        if size <= runner.limits.max_tokens and end - size > 2 * _CPU_TOKENS:  # or the other steps get about as far
            yield _StepShape(chunks=((end - size, size),), again=_BY_POSITION)
    if _CPU_TOKENS <= (last := longest_expanded(runner.model)) < end and runner.limits.max_tokens >= _CPU_TOKENS:
        yield _StepShape(chunks=((last - _CPU_TOKENS, _CPU_TOKENS),), again=(*_BY_POSITION, "prefill_attention"))


def _sampling_steps(runner: Runner) -> Iterator[_StepShape]:
    """As few as give each kind of sampling settings a row."""
    graph = GraphShape(min(runner.limits.max_seqs, 16))
    rows = _real_rows(graph)
    for first in range(0, len(SETTINGS), rows):
        yield _StepShape(graph, settings=SETTINGS[first : first + rows], again=("sample", "commit"))


def _ragged(runner: Runner, count: int) -> list[int]:
    """Cached tokens for each row: the most that there can be, none, up to a page's edge, a few."""
    page = runner.config.page_size
    most = _longest_context(runner) - 2
    lengths = [most, 0, page - 1, page, *(row * 7 % 23 for row in range(count))][:count]
    return [min(length, most) for length in lengths]


class _Probe:
    """Stands between the model and its operations."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(1)
        self._compared: set[tuple[str, ...]] = set()  # an operation's name, then its arguments
        self.findings: list[Finding] = []
        self.called: set[str] = set()
        self.size: int | None = None  # the tokens that the step is padded to
        self.sequences = 0  # likewise
        self.real_tokens = self.real_sequences = 0

    def forget(self, names: tuple[str, ...]) -> None:
        self._compared = {key for key in self._compared if key[0] not in names}

    def call(self, name: str, run: Callable[..., Any], *arguments: Any) -> Any:
        if name in UNCOMPARED:
            return run(*arguments)
        self.called.add(name)
        key = name, *(_describe(argument, padded) for argument in arguments)  # as the choice of a kernel sees it
        if key in self._compared:
            result = run(*arguments)
        else:
            result, deviation = compare(name, run, *arguments)
            if deviation:
                shapes = ", ".join(filter(None, (_describe(argument, int) for argument in arguments)))
                self.findings.append(Finding(name, shapes, deviation))
                self._compared.add(key)
        if name == "embed":  # a rank's own share is zero for most tokens, and zeros would hide any fault
            result.normal_(generator=self._generator)
        if self.size and name in ("embed", "window_attention", *_OUTPUTS):  # where padding rows come into being
            rows = arguments[_OUTPUTS[name]] if name in _OUTPUTS else result
            drafting = len(rows) != self.size  # a pass of the drafter alone has equally many tokens for each sequence
            rows[self.real_sequences * len(rows) // self.sequences if drafting else self.real_tokens :] = math.nan
        return result


def _describe(argument: object, count: Callable[[int], int]) -> str:
    """What can set one call apart from another, with first axes passed through `count`."""
    if isinstance(argument, Tensor):
        return f"{str(argument.dtype).removeprefix('torch.')}{[count(len(argument)), *argument.shape[1:]]}"
    if isinstance(argument, Activations):
        return _describe(argument.values, count) + " quantized" * bool(argument.quantized)
    if isinstance(argument, Weight):
        groups = f" in groups of {argument.row_group}x{argument.column_group}" * (argument.scale is not None)
        return f"{argument.format.name} weights {[argument.stack, argument.rows, argument.columns]}{groups}"
    if isinstance(argument, ExpertWeights):
        return _describe(argument.gate_up, count)
    if isinstance(argument, TokenPlaces):
        return _describe(argument.rows, count)
    if isinstance(argument, IndexQueries | Streams):
        return _describe(argument.values, count)
    if isinstance(argument, KeyMask):
        return "masked"
    if isinstance(argument, StreamMixing):
        return f"{len(argument.projection.base) if argument.projection else 0} mixing weights"
    if isinstance(argument, Sequences):
        return f"{count(len(argument.spans))} rows of {argument.width}" if argument.width else "chunks"
    if isinstance(argument, BlockMixing):
        return f"{argument.filled} blocks" + " and a new one" * argument.closes
    if isinstance(argument, HashedChoice):
        return "hashed"
    if isinstance(argument, Pooling):
        return f"{argument.span} tokens pooled for every {argument.ratio}"
    if isinstance(argument, Entries):
        return f"{'all' if argument.lists is None else 'chosen'} entries of ratio {argument.ratio}"
    if isinstance(argument, WindowSettings):
        return f"window of {argument.window}" + f" before blocks of {argument.block}" * bool(argument.block)
    if isinstance(argument, list):  # of rows and their rings
        return " and ".join(_describe(rows, count) for rows, _ in argument)
    if isinstance(argument, KVCache | IndexCache):
        return f"cache {_describe(argument.data, int)}"
    if isinstance(argument, PagedPlan):
        return (
            f"{count(len(argument.blocks))} blocks of {argument.block_tokens} in {argument.page_table.shape[1]} pages"
        )
    return str(argument) if isinstance(argument, int) else ""
