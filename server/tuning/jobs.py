"""The operations of a launch, as jobs to tune: what its steps call when they run on the meta device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.reference.kda import KdaGate, KdaState, Sequences
from mlaserve.kernels.samples import form_of
from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import Tuning
from mlaserve.kernels.types import (
    Activations,
    Entries,
    ExpertWeights,
    IndexCache,
    IndexQueries,
    KeyMask,
    KVCache,
    PagedPlan,
    Rotary,
    Routing,
    Weight,
    WindowSettings,
)
from mlaserve.models.loader import META
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.config import EngineConfig
from mlaserve.server.runner import dummy
from mlaserve.server.runner.isolation import isolated
from mlaserve.server.runner.runner import Runner
from mlaserve.server.tuning.dry import DryRuntime
from mlaserve.server.tuning.search import KernelCall
from mlaserve.server.worker.startup import load_model

# While paged attention is timed:
_CONTEXT = 2048  # the keys of a block
_MOST_KEYS = 2**21  # of all blocks
# While sparse attention is timed:
_SELECTED_SHARE = 4  # a context is so many times `top_k`
_ENTRIES = 512  # beside a window
_MOST_SEQUENCES = 128  # more blocks than these are one prompt's


class _Describer:
    """Each method takes the arguments of the operation with its name."""

    def __init__(self) -> None:
        self._always = 0

    def matmul(self, x: Activations, weight: Weight, gated: bool = False, float32: bool = False, *_: Any) -> KernelCall:
        normed = x.quantized_for(weight) is not None
        return KernelCall(
            "matmul", (form_of(weight), weight.rows, weight.columns, len(x.values), gated, normed, float32)
        )

    def grouped_matmul(self, x: Tensor, weight: Weight, *_: Any) -> KernelCall:
        """It takes the tiles of one group's GEMM, where no library can run that."""
        return KernelCall("matmul", (form_of(weight), weight.rows, weight.columns, len(x), False, True, True))

    def route(self, x: Tensor, router: Weight, bias: Tensor | None, routing: Routing, *_: Any) -> KernelCall:
        self._always = routing.always
        return KernelCall("route", (router.rows, router.columns, routing, len(x)))

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, held: ExpertWeights, *_: Any) -> KernelCall:
        sizes = held.down.stack, ids.shape[1] - self._always, held.down.rows, held.down.columns, len(ids)
        keywords = {"total": held.total, "always": self._always, "gate_up_form": form_of(held.gate_up)}
        return KernelCall("experts", (form_of(held.down), *sizes), keywords)

    def paged_attention(self, query: Tensor, cache: KVCache, plan: PagedPlan, *_: Any) -> KernelCall:
        page, kv_heads, width = cache.data.shape[1:]
        layout = {"dims": (cache.value_dim, width - cache.value_dim), "kv_heads": 0 if cache.latent else kv_heads}
        context = max(min(_CONTEXT, _MOST_KEYS // len(plan.blocks)), plan.block_tokens)
        rows = query.shape[1], [context] * len(plan.blocks), plan.block_tokens, cache.scales is not None
        return KernelCall("paged", rows, layout | {"page": page})

    def prefill_attention(
        self, query: Tensor, key: Tensor, shared_key: Tensor, value: Tensor, *rest: Any
    ) -> KernelCall:
        dims = key.shape[2], shared_key.shape[1], value.shape[2]
        masked = any(isinstance(argument, KeyMask) for argument in rest)
        return KernelCall("prefill", (query.shape[1], [len(query)], dims, masked))

    def score_index(self, queries: IndexQueries, cache: IndexCache, plan: PagedPlan, top_k: int) -> KernelCall:
        blocks = len(plan.blocks)
        sizes = *queries.values.shape[1:], blocks, plan.block_tokens, _SELECTED_SHARE * top_k + plan.block_tokens
        return KernelCall("index_scores", sizes, {"fp8": cache.scales is not None, "shared": blocks > _MOST_SEQUENCES})

    def sparse_attention(self, query: Tensor, cache: KVCache, plan: PagedPlan, lists: Tensor, *_: Any) -> KernelCall:
        blocks = len(plan.blocks)
        top_k = lists.shape[1]
        sizes = query.shape[1], blocks, plan.block_tokens, _SELECTED_SHARE * top_k + plan.block_tokens, top_k
        dims = cache.value_dim, query.shape[2] - cache.value_dim
        keywords = {"fp8": cache.scales is not None, "dims": dims, "shared": blocks > _MOST_SEQUENCES}
        return KernelCall("sparse", sizes, keywords)

    def window_attention(
        self,
        query: Tensor,
        current: Tensor,
        ring: Tensor,
        places: object,
        entries: Entries | None,
        settings: WindowSettings,
        rotary: Rotary,
        *_: Any,
    ) -> KernelCall:
        """Layers of all ratios share their tiles, so each is timed with as many entries."""
        tokens, heads, dim = query.shape
        keywords = {"fp8": bool(entries and entries.cache.scales is not None), "dims": (dim, rotary.table.shape[1])}
        return KernelCall("window", (heads, tokens, settings.window, _ENTRIES), keywords)

    def kda_decode(
        self, inputs: object, gate: KdaGate, state: KdaState, sequences: Sequences, out: Tensor
    ) -> KernelCall:
        return KernelCall("kda", (*state.matrices.shape[1:3], len(sequences.spans), sequences.width, gate.lower_bound))

    def kda_prefill(self, inputs: object, gate: KdaGate, state: KdaState, *_: Any) -> KernelCall:
        """Chunks of all lengths share their tiles."""
        return KernelCall("kda", (*state.matrices.shape[1:3], 1, 0, gate.lower_bound))

    def absorb_query(self, query: Tensor, key_up: Tensor, *_: Any) -> KernelCall:
        heads, nope, latent = key_up.shape
        return KernelCall("absorb", (heads, len(query), nope, query.shape[2] - nope, latent))

    def expand_values(self, mixed: Tensor, value_up: Tensor, out: Tensor) -> KernelCall:
        return KernelCall("expand", (len(value_up), len(mixed), *value_up.shape[1:]))


class _Observer:
    """An interceptor for `Hooks`, which notes the operations that `_Describer` has a method for."""

    def __init__(self, target: Target) -> None:
        self._describer = _Describer()
        self._tunes_streams = target.second_stream == "tuned"
        self.calls: list[KernelCall] = []
        self.layers: list[KernelCall] = []

    def __call__(self, name: str, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if name == "on_side_stream" and self._tunes_streams:
            return self._on_side_stream(*arguments, **keywords)
        if describe := getattr(self._describer, name, None):
            self.calls.append(describe(*arguments, **keywords))
        return operation(*arguments, **keywords)

    def _on_side_stream(self, work: Callable[[], Tensor], rows: Tensor) -> Callable[[], Tensor]:
        """Notes the shared expert's two GEMMs, and the router and the experts that follow them."""
        first = len(self.calls)
        result = work()

        def join() -> Tensor:
            self.layers.append(KernelCall("shared_expert", tuple(self.calls[first:])))
            return result

        return join


def find_jobs(config: EngineConfig, folder: Path, target: Target) -> tuple[list[KernelCall], torch.dtype]:
    """Those of the first rank. Jobs that share weights stand together, so that these are made once."""
    ops = GpuOps(DryRuntime(target, Tuning(target.arch)))
    model, limits = load_model(config, folder, META, unconnected_mesh(config.layout), ops)
    runner = Runner(model, config, limits)
    observer = _Observer(target)
    with isolated(runner), model.hooks.intercepting(observer):
        for plan in dummy.every_variant(runner):
            runner.launch(plan)
    operations = sorted(_distinct(observer.calls), key=lambda job: (job.method, repr(job.arguments[:3])))
    return operations + _distinct(observer.layers), model.dtype  # a layer comes after its parts, whose tiles it uses


def _distinct(jobs: list[KernelCall]) -> list[KernelCall]:
    return list({repr(job): job for job in jobs}.values())
