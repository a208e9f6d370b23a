"""Which kernel variants a launch uses, found by running its own warm-up on the meta device."""

import logging
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton

from mlaserve.kernels.gpu.offline import compile_for
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import Origin, Tiles, Tuning
from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.loader import META
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.config import EngineConfig
from mlaserve.server.memory.capacity import planner_for
from mlaserve.server.runner import dummy
from mlaserve.server.runner.isolation import isolated
from mlaserve.server.runner.runner import Runner
from mlaserve.server.worker.startup import load_model

logger = logging.getLogger(__name__)


@dataclass
class Variant:
    kernel: str
    choice: str  # the tuning rule's kernel and the weight's format, where a rule chose the tiles
    tiles: Tiles
    build: Callable[[], Any]  # Triton's own call, which compiles into its cache
    decode: bool = False  # a step of decode rows alone launches it
    origin: Origin | None = None


class _Postponing:
    """An executor that runs nothing: a call's result is the call itself."""

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(call)
        return future


class Recorder(Runtime):
    """Notes what each launch would compile. Once one exists, the process can no longer launch kernels."""

    def __init__(self, target: Target, tuning: Tuning, deterministic: bool = False, portable: bool = False) -> None:
        if triton.knobs.runtime.interpret:
            raise ConfigError("TRITON_INTERPRET is set, and the interpreter compiles nothing")
        super().__init__(target, tuning, deterministic, portable=portable)
        compile_for(target)
        self.variants: dict[Callable[[], Any], Variant] = {}
        self.decoding = False

    def launch(self, kernel: Any, grid: tuple[int, ...], tiles: Tiles, *arguments: Any, **constants: Any) -> None:
        super().launch(SimpleNamespace(run=partial(self._note, kernel, tiles)), grid, tiles, *arguments, **constants)

    def _note(self, kernel: Any, tiles: Tiles, *arguments: Any, **keywords: Any) -> None:
        try:
            build = kernel.run(*arguments, **keywords | {"warmup": True})
        except (KeyError, AssertionError) as error:  # Triton's verdicts on launch options
            raise ConfigError(f"{self.target.arch} cannot launch {kernel.__name__} with {tiles}: {error}") from error
        build = build.result() if hasattr(build, "result") else build
        if build not in self.variants:
            origin = self.tuning.origin(tiles)
            choice = origin.rule.kernel if origin else ""
            if choice and "FORMAT" in keywords:
                choice += f" {keywords['FORMAT'].name}"
            self.variants[build] = Variant(kernel.__name__.lstrip("_"), choice, tiles, build, origin=origin)
        self.variants[build].decode |= self.decoding

    @contextmanager
    def compiling(self, load: bool = False) -> Iterator[list[Any]]:
        with triton.AsyncCompileMode(_Postponing()):
            yield []

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Inside, `variants` and the tuning's keys hold only what is launched there. Afterwards that is forgotten."""
        variants = self.variants
        picked = self.tuning.picked
        self.variants = {}
        self.tuning.picked = {}
        try:
            yield
        finally:
            self.variants = variants
            self.tuning.picked = picked


def record(config: EngineConfig, folder: Path, model: ModelConfig, recorder: Recorder, memory: int) -> list[Variant]:
    """The variants of all ranks, on GPUs of `memory` bytes."""
    pages = most_pages(config, model, memory)
    state_slots = max(planner_for(config, model, memory).measure(config.layout).state_slots, 1)
    seen = set()
    for rank in range(config.world_size):
        runner = meta_runner(config, folder, rank, recorder)
        if (fingerprint := _fingerprint(runner, recorder)) not in seen:
            seen.add(fingerprint)
            warm_up(runner, recorder)
            if recorder.target.amd:  # as at a real start: only there does the cache's size choose kernels
                runner.allocate(pages, state_slots)
                warm_up(runner, recorder)
    return list(recorder.variants.values())


def meta_runner(
    config: EngineConfig, folder: Path, rank: int, recorder: Recorder, device: torch.device = META
) -> Runner:
    model, limits = load_model(config, folder, device, unconnected_mesh(config.layout, rank), GpuOps(recorder))
    return Runner(model, config, limits)


def warm_up(runner: Runner, recorder: Recorder) -> None:
    """The steps of `warmup.compile_kernels`."""
    with isolated(runner), runner.model.ops.compiling():
        for plan in dummy.every_variant(runner):
            recorder.decoding = not (plan.graph or any(replica.chunks for replica in plan.replicas))
            runner.launch(plan)


def _fingerprint(runner: Runner, recorder: Recorder) -> Hashable:
    """Ranks differ where sizes do not divide. That shows in their weights, or in what one step asks for."""
    with recorder.afresh(), isolated(runner), recorder.compiling():
        runner.launch(dummy.dummy_plan(runner, 1))
        return runner.model.weight_bytes, frozenset(recorder.variants), frozenset(recorder.tuning.picked)


def most_pages(config: EngineConfig, model: ModelConfig, memory: int) -> int:
    """With no working memory set aside, so a pool that may pass 2 GiB a layer is taken to."""
    planner = planner_for(config, model, memory)
    fit = planner.measure(config.layout)
    if fit.kv_tokens < planner.context:
        logger.warning("this launch would not fit a GPU of %.0f GiB; `mlaserve plan` lists what does", memory / 2**30)
    spare = config.kv_cache_memory_bytes or max(planner.budget - fit.weights, 0)
    return config.num_gpu_blocks_override or max(spare // (fit.per_token * config.page_size), 1)
