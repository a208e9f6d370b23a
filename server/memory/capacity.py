"""Which layouts fit a GPU, from `config.json` alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from mlaserve.kernels.ops import Ops
from mlaserve.models.builder import Builder
from mlaserve.models.config import LatentAttention, ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import Layout, tp_obstacle
from mlaserve.models.loader import META
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.models.model import Model
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import Limits
from mlaserve.server.memory.sizing import GIB, batch_limits, choose_dtype
from mlaserve.server.runner.inputs import CONTEXT_KEYS
from mlaserve.server.worker.devices import check_node

_GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_LEAST_CONTEXT = 4096  # a layout "fits" with this many KV tokens, unless --max-model-len asks for a number


class Fit(NamedTuple):
    """Bytes are those of the fullest GPU."""

    layout: Layout
    weights: int
    working: int  # an estimate; a real start measures it
    per_token: int
    kv_tokens: int  # per data-parallel replica

    def describe(self) -> str:
        return f"{self.weights / GIB:.1f} GiB of weights and about {self.kv_tokens:,} KV tokens per GPU"


def layout_flags(layout: Layout, short: bool = False) -> str:
    names = "--tensor-parallel-size", "--data-parallel-size", "--enable-expert-parallel"
    tensor, data, expert = ("-tp", "-dp", "-ep") if short else names
    flags = [f"{tensor} {layout.tp}"] + [f"{data} {layout.dp}"] * (layout.dp > 1) + [expert] * layout.expert_parallel
    return " ".join(flags + ["--all2all-backend all_to_all"] * layout.all_to_all)


class Planner:
    """`memory` is one GPU's total."""

    def __init__(
        self, config: EngineConfig, model: ModelConfig, dtype: torch.dtype, limits: Limits, memory: int
    ) -> None:
        self.config = config
        self.model = model
        self.dtype = dtype
        self.limits = limits
        self.kv_bytes = config.kv_cache_memory_bytes
        self.budget = memory if self.kv_bytes else int(memory * config.gpu_memory_utilization)
        named = config.max_model_len == limits.max_model_len
        least = config.block_size if self.kv_bytes else _LEAST_CONTEXT
        self.context = limits.max_model_len if named else min(least, limits.max_model_len)

    def measure(self, layout: Layout) -> Fit:
        """By building the first rank, which is never smaller than another, without storage."""
        build = Builder(self.model, unconnected_mesh(layout), Ops(), META, self.dtype)
        rank = Model(build, positions=0, tokens=0, draft=self.config.num_speculative_tokens > 0)
        working = self._working_bytes(layout)
        per_token = rank.kv_bytes_per_token(self.config.kv_cache_dtype == "fp8")
        spare = max(self.budget - rank.weight_bytes - working, 0)
        if self.kv_bytes:
            spare = self.kv_bytes if self.kv_bytes <= spare else 0
        pages = spare // (per_token * self.config.block_size)
        return Fit(layout, rank.weight_bytes, working, per_token, pages * self.config.block_size)

    def fitting(self, most_gpus: int = _GPU_COUNTS[-1]) -> Iterator[Fit]:
        """Fewest GPUs first, then the most tensor parallelism. That stays within a node of eight."""
        for gpus in (count for count in _GPU_COUNTS if count <= most_gpus):
            for tp in (tp for tp in (8, 4, 2, 1) if tp <= gpus and not tp_obstacle(self.model, tp)):
                whole = gpus > 8 or (self.config.enable_expert_parallel and gpus > 1)
                fit = self.measure(Layout(tp, gpus // tp, whole, whole and self.config.all2all_backend == "all_to_all"))
                if fit.kv_tokens >= self.context:
                    yield fit

    def check(self) -> None:
        """Refuse a launch that cannot fit. Working memory is only an estimate, so it counts against no launch."""
        fit = self.measure(self.config.layout)
        context_bytes = self.context * fit.per_token
        if self.kv_bytes and self.kv_bytes < context_bytes:
            raise ConfigError(
                f"--kv-cache-memory-bytes {self.kv_bytes:,} is less than the {context_bytes:,} bytes "
                f"that a context of {self.context:,} tokens takes on each GPU"
            )
        if fit.weights + (self.kv_bytes or context_bytes) <= self.budget:
            return
        if self.kv_bytes:
            cache = f"{self.kv_bytes / GIB:.1f} GiB for --kv-cache-memory-bytes, but it has"
        else:
            cache = (
                f"{context_bytes / GIB:.1f} GiB for a context of {self.context:,} tokens, but "
                f"--gpu-memory-utilization {self.config.gpu_memory_utilization} allows"
            )
        better = next(self.fitting(), None)
        raise ConfigError(
            f"with {layout_flags(fit.layout)}, each GPU needs {fit.weights / GIB:.1f} GiB for weights and "
            f"{cache} {self.budget / GIB:.1f} GiB. "
            + (f"This would fit: {layout_flags(better.layout)} ({better.describe()})" if better else "No layout fits")
        )

    def _working_bytes(self, layout: Layout) -> int:
        """The largest step's tensors, the table of requests, and an allowance for libraries and graphs."""
        model = self.model
        limits = self.limits
        size = self.dtype.itemsize
        row = model.hidden_size * size
        tokens = limits.max_tokens
        spec = model.attention
        gathered = tokens * layout.dp
        choices = model.experts.top_k + model.experts.shared
        width = model.experts.width // (1 if layout.expert_parallel else layout.world)
        pairs = min(gathered * choices, 4 * GIB // row)
        experts = pairs * (row + 2 * width * size) + gathered * row * (5 if layout.all_to_all else 3)
        dense = 3 * tokens * model.dense_width // layout.tp * size
        if isinstance(spec, LatentAttention):
            per_head = tokens * (spec.nope_dim + spec.rope_dim + spec.value_dim)
            per_head += max(tokens, CONTEXT_KEYS) * (spec.nope_dim + spec.value_dim)
        else:
            per_head = 3 * tokens * spec.head_dim
        attention = per_head * spec.heads // layout.tp * size
        sampling = limits.max_seqs * model.vocab_size * (4 + (1 + self.config.num_speculative_tokens) * (2 * size + 4))
        return max(experts, dense, attention) + 4 * tokens * row + sampling + (GIB if layout.world == 1 else 3 * GIB)


def planner_for(config: EngineConfig, model: ModelConfig, memory: int) -> Planner:
    return Planner(config, model, choose_dtype(config, model, gpu=True), batch_limits(config, model, gpu=True), memory)


def check_visible_gpus(config: EngineConfig, model: ModelConfig) -> None:
    """What the ranks would refuse, found without starting one."""
    if config.device == "cuda" or torch.cuda.is_available():
        check_node(len(config.ranks))
        planner_for(config, model, torch.cuda.get_device_properties(0).total_memory).check()
