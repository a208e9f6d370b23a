"""Which layouts fit a GPU, from `config.json` alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from mlaserve.kernels.ops import Ops
from mlaserve.models.builder import Builder
from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import MOST_GATHERED_TOKENS, Layout
from mlaserve.models.loader import META
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.models.model import Model
from mlaserve.models.specs import Experts
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import Limits
from mlaserve.server.memory.node import check_node
from mlaserve.server.memory.sizing import GIB, batch_limits, choose_dtype, divide_memory, state_layout

_GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_LEAST_CONTEXT = 4096  # a layout "fits" with this many KV tokens, unless --max-model-len asks for a number


class Fit(NamedTuple):
    """Bytes are those of the fullest GPU."""

    layout: Layout
    weights: int
    working: int  # an estimate; a real start measures it
    per_token: int
    per_request: int  # of windows and recurrent states
    state_slots: int  # per data-parallel replica, like the next
    kv_tokens: int

    def describe(self) -> str:
        return f"{self.weights / GIB:.1f} GiB of weights and about {self.kv_tokens:,} KV tokens per GPU"


def layout_flags(layout: Layout, short: bool = False) -> str:
    names = "--tensor-parallel-size", "--decode-context-parallel-size", "--data-parallel-size"
    tensor, context, data = ("-tp", "-dcp", "-dp") if short else names
    flags = [f"{tensor} {layout.tp}"]
    flags += [f"{context} {layout.dcp}"] * (layout.dcp > 1)
    flags += [f"{data} {layout.dp}"] * (layout.dp > 1)
    flags += ["-ep" if short else "--enable-expert-parallel"] * layout.expert_parallel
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
        least = config.page_size if self.kv_bytes else _LEAST_CONTEXT
        self.context = limits.max_model_len if named else min(least, limits.max_model_len)
        self._weights: dict[Layout, int] = {}

    def measure(self, layout: Layout) -> Fit:
        weights = self._weight_bytes(layout._replace(dcp=1))  # which cuts no weight
        state = state_layout(self.config, self.model, self.dtype, layout.tp, layout.dcp)
        working = self._working_bytes(layout)
        spare = max(self.budget - weights - working, 0)
        if self.kv_bytes:
            spare = self.kv_bytes if self.kv_bytes <= spare else 0
        sizes = divide_memory(self.config, self.limits, state, spare)
        page_size = state.settings.page_size
        per_token = -(-state.page_bytes // page_size)
        return Fit(layout, weights, working, per_token, state.slot_bytes, sizes.state_slots, sizes.pages * page_size)

    def fitting(self, most_gpus: int = _GPU_COUNTS[-1]) -> Iterator[Fit]:
        """Fewest GPUs first, then the most tensor parallelism. That stays within a node of eight.

        Where the model can have context parallelism, each layout is followed by the same with all of that.
        """
        drafting = self.config.num_speculative_tokens > 0
        shareable = not self.model.dcp_obstacle(drafting)
        parts = (layer.feed_forward for layer in self.model.all_layers(drafting))
        expert_counts = {part.count for part in parts if isinstance(part, Experts)}
        for gpus in (count for count in _GPU_COUNTS if count <= most_gpus):
            for tp in (tp for tp in (8, 4, 2, 1) if tp <= gpus and not self.model.tp_obstacle(tp)):
                whole = gpus > 8 or (self.config.enable_expert_parallel and gpus > 1)
                layout = Layout(tp, gpus // tp, whole, whole and self.config.all2all_backend == "all_to_all")
                layout = self.config.with_balancing(layout)
                if any(layout.redundant_experts > layout.most_redundant(count) for count in expert_counts):
                    continue
                for dcp in sorted({1, tp if shareable else 1}):
                    fit = self.measure(layout._replace(dcp=dcp))
                    if fit.kv_tokens >= self.context:
                        yield fit

    def check(self) -> None:
        """Refuse a launch that cannot fit. Working memory is only an estimate, so it counts against no launch."""
        fit = self.measure(self.config.layout)
        context_bytes = self.context * fit.per_token + fit.per_request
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

    def _weight_bytes(self, layout: Layout) -> int:
        """By building the first rank, which is never smaller than another, without storage."""
        if layout not in self._weights:
            build = Builder(self.model, unconnected_mesh(layout), Ops(), META, self.dtype)
            self._weights[layout] = Model(build, drafting=self.config.num_speculative_tokens > 0).weight_bytes
        return self._weights[layout]

    def _working_bytes(self, layout: Layout) -> int:
        """The largest step's tensors, the table of requests, and an allowance for libraries and graphs."""
        model = self.model
        size = self.dtype.itemsize
        tokens = self.limits.max_tokens
        layers = set(model.all_layers())
        absorbed = self.limits.max_seqs * (1 + self.config.num_speculative_tokens) + MOST_GATHERED_TOKENS
        absorbed = tokens if self.config.deterministic else min(absorbed, tokens)
        mixers = [layer.mixer for layer in layers]
        mixer = max(
            each.working_elements(tokens, layout.tp) + each.gathered_elements(absorbed, layout) for each in mixers
        )
        feed_forward = max(layer.feed_forward.working_elements(tokens, model.hidden_size, layout) for layer in layers)
        taps = model.drafter.taps(model) if model.drafter and self.config.num_speculative_tokens else ()
        streams = (
            (model.final_norm.held_rows() + 2 * len(taps)) * tokens * model.hidden_size
        )  # each tap is kept, and then joined
        per_logit = 2 * size + 4  # as computed, as a graph keeps it, and adjusted
        sampling = self.limits.max_seqs * model.vocab_size * (4 + (1 + self.config.num_speculative_tokens) * per_logit)
        libraries = GIB if layout.world == 1 else 3 * GIB
        return (max(mixer, feed_forward) + streams) * size + sampling + libraries


def planner_for(config: EngineConfig, model: ModelConfig, memory: int) -> Planner:
    return Planner(config, model, choose_dtype(config, model, gpu=True), batch_limits(config, model, gpu=True), memory)


def check_visible_gpus(config: EngineConfig, model: ModelConfig) -> None:
    """What the ranks would refuse, found without starting one."""
    if config.device == "cuda" or torch.cuda.is_available():
        check_node(len(config.ranks))
        planner_for(config, model, torch.cuda.get_device_properties(0).total_memory).check()
