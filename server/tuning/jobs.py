"""The operations of a launch, as jobs to tune: what its steps call when they run on the meta device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import Tuning
from mlaserve.kernels.types import Activations, ExpertWeights, KVCache, PagedPlan, Routing, Weight
from mlaserve.models.loader import META
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.config import EngineConfig
from mlaserve.server.runner import dummy
from mlaserve.server.runner.isolation import isolated
from mlaserve.server.runner.runner import Runner
from mlaserve.server.tuning.patching import replaced
from mlaserve.server.tuning.search import KernelCall
from mlaserve.server.worker.startup import load_model

_CONTEXT, _MOST_KEYS = 2048, 2**21  # while paged attention is timed: the keys of a block, and of all blocks


def _form(weight: Weight) -> str:
    if weight.kind != "fp8":
        return weight.kind
    return weight.rounding if weight.column_group else "fp8_channel"


class _Describer:
    """Each method takes the arguments of the operation with its name."""

    def __init__(self) -> None:
        self._always = 0

    def matmul(self, x: Activations, weight: Weight, gated: bool = False, float32: bool = False) -> KernelCall:
        normed = x.quantized_for(weight) is not None
        return KernelCall("matmul", (_form(weight), weight.rows, weight.columns, len(x.values), gated, normed, float32))

    def route(self, x: Tensor, router: Weight, bias: Tensor | None, routing: Routing, valid: Tensor) -> KernelCall:
        self._always = routing.always
        return KernelCall("route", (router.rows, router.columns, routing, len(x)))

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, held: ExpertWeights, *_: Any) -> KernelCall:
        sizes = held.down.stack, ids.shape[1] - self._always, held.down.rows, held.down.columns, len(ids)
        return KernelCall("experts", (_form(held.down), *sizes), {"total": held.total, "always": self._always})

    def paged_attention(self, query: Tensor, cache: KVCache, plan: PagedPlan, *_: Any) -> KernelCall:
        page, kv_heads, width = cache.data.shape[1:]
        layout = {"dims": (cache.value_dim, width - cache.value_dim), "kv_heads": 0 if cache.latent else kv_heads}
        context = max(min(_CONTEXT, _MOST_KEYS // len(plan.blocks)), plan.block_tokens)
        rows = query.shape[1], [context] * len(plan.blocks), plan.block_tokens, cache.scales is not None
        return KernelCall("paged", rows, layout | {"page": page})

    def prefill_attention(self, query: Tensor, key: Tensor, shared_key: Tensor, value: Tensor, *_: Any) -> KernelCall:
        return KernelCall(
            "prefill", (query.shape[1], [len(query)], (key.shape[2], shared_key.shape[1], value.shape[2]))
        )

    def absorb_query(self, query: Tensor, key_up: Tensor, *_: Any) -> KernelCall:
        heads, nope, latent = key_up.shape
        return KernelCall("absorb", (heads, len(query), nope, query.shape[2] - nope, latent))

    def expand_values(self, mixed: Tensor, value_up: Tensor, out: Tensor) -> KernelCall:
        return KernelCall("expand", (len(value_up), len(mixed), *value_up.shape[1:]))


def find_jobs(config: EngineConfig, folder: Path, target: Target) -> tuple[list[KernelCall], torch.dtype]:
    """Those of the first rank. Jobs that share weights stand together, so that these are made once."""
    runtime = Runtime(target, Tuning(target.arch))
    describer = _Describer()
    calls: list[KernelCall] = []
    layers: list[KernelCall] = []
    ops = GpuOps(runtime)
    model, limits = load_model(config, folder, META, unconnected_mesh(config.layout), ops)
    runner = Runner(model, config, limits)

    def noting(name: str) -> Callable[..., Any]:
        operation = getattr(ops, name)

        def call(*arguments: Any, **keywords: Any) -> Any:
            calls.append(getattr(describer, name)(*arguments, **keywords))
            return operation(*arguments, **keywords)

        return call

    def on_side_stream(work: Callable[[], Tensor], rows: Tensor) -> Callable[[], Tensor]:
        """Notes the shared expert's two GEMMs, and the router and the experts that follow them."""
        first = len(calls)
        result = work()

        def join() -> Tensor:
            layers.append(KernelCall("shared_expert", tuple(calls[first:])))
            return result

        return join

    noted = {name: noting(name) for name in vars(_Describer) if not name.startswith("_")}
    if target.second_stream == "tuned":
        noted["on_side_stream"] = on_side_stream
    with isolated(runner), replaced(runtime, launch=lambda *_, **__: None), replaced(ops, **noted):
        for plan in dummy.every_variant(runner):
            runner.launch(plan)
    operations = sorted(_distinct(calls), key=lambda job: (job.method, repr(job.arguments[:3])))
    return operations + _distinct(layers), model.dtype  # a layer comes after its parts, whose tiles it uses


def _distinct(jobs: list[KernelCall]) -> list[KernelCall]:
    return list({repr(job): job for job in jobs}.values())
