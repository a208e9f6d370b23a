"""The mixture of experts, spread over all ranks of all data-parallel replicas.

Without expert parallelism every rank holds a slice of each expert's width; with it, some whole experts.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.packing import live_experts
from mlaserve.kernels.types import Activations, ExpertWeights, HashedChoice, Routing, Weight
from mlaserve.models.batch import Batch
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.config import ModelConfig
from mlaserve.models.formats import FORMATS
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import FeedForward, Site
from mlaserve.models.layers.exchange import Exchange
from mlaserve.models.layers.mlp import Mlp, down_part, gate_up_parts
from mlaserve.models.layers.slots import ExpertSlots
from mlaserve.models.layout import share
from mlaserve.models.mesh import RankGroup
from mlaserve.models.specs import Experts


class Moe(FeedForward):
    """Shows "router.ids" and "router", the weights, for the tokens that this rank routes, and any "hashed" ids."""

    _live: Tensor  # once the builder has finished

    def __init__(self, build: Builder, spec: Experts, site: Site) -> None:
        config = build.config
        names = config.names
        layer = site.module
        world = build.mesh.world
        whole_experts = build.mesh.layout.expert_parallel
        self.ops = build.ops
        self.mesh = build.mesh
        self.show = site.show
        self.slots = ExpertSlots(build, spec.count) if build.mesh.layout.balanced else None
        self.exchange = _shared_exchange(build, spec)

        # Routing is in float32, so a router that is stored in float32 must not be rounded.
        router = Matrix(f"{layer}.{names.router}", spec.count, config.hidden_size)
        stored_in_float32 = build.stored_dtype(f"{router.module}.weight") == "F32"
        self.router = build.plain(router, torch.float32 if stored_in_float32 else None)
        self.bias = build.vector(f"{layer}.{names.router_bias}", spec.count, bias=True) if spec.biased else None
        self.table = None
        if spec.hashed:
            self.table = build.choices(f"{layer}.{names.router_table}", config.vocab_size, spec.top_k, spec.count)
        if names.image_router_bias:
            build.allow(f"{layer}.{names.image_router_bias}")

        # Where they can, the shared experts are folded into the routed ones, as experts that every token chooses.
        first_expert = f"{layer}.{names.experts}.0"
        shared = f"{layer}.{names.shared}"
        mlps = (first_expert, names.in_expert), (shared, names.in_mlp)
        formats = {build.format_of(f"{mlp}.{name}") for mlp, inside in mlps for name in (inside.up, inside.down)}
        shared_limit = spec.swiglu_limit if spec.clamps_shared else None
        alike = len(formats) == 1 and not (names.stacked_experts or spec.latent) and shared_limit == spec.swiglu_limit
        folded = alike and not whole_experts and spec.width % FORMATS[formats.pop()].column_step == 0
        always = spec.shared if folded else 0
        self.routing = Routing(
            spec.top_k, spec.scoring, spec.renormalize, spec.scaling, spec.groups, spec.top_groups, always
        )
        self.shared = None
        if spec.shared and not folded:  # all-to-all gives each rank tokens of its own, so there it is not cut
            group = RankGroup() if self.exchange and not spec.latent else build.mesh.tp
            self.shared = Mlp(build, shared, spec.shared * spec.width, group, shared_limit)

        total = spec.count + always + build.mesh.layout.redundant_experts
        if whole_experts:
            own = share(total, world.size, world.index)
            units = range(spec.width)
        else:
            own = range(total)
            units = build.width_share(spec.width, world, f"{first_expert}.{names.in_expert.down}")

        def matrices(index: int) -> tuple[list[Matrix], Matrix]:
            slot = min(own.start + index, total - 1)  # a rank without experts still asks for their shape
            return _expert_matrices(config, spec, layer, self.slots.expert_in(slot) if self.slots else slot, units)

        if self.slots:
            self.slots.require_one_format(build, lambda expert: _expert_matrices(config, spec, layer, expert, units))
        self.gate_up = build.stack(len(own), lambda index: matrices(index)[0])
        self.down = build.stack(len(own), lambda index: [matrices(index)[1]])
        self._first = own.start
        self._total = total
        self._swiglu_limit = spec.swiglu_limit

        def finish() -> None:
            self._live = live_experts(self.gate_up.weight, self.down.weight, build.dtype)

        build.finishers.append(finish)

    @property
    def held(self) -> ExpertWeights:
        return ExpertWeights(
            self.gate_up.weight, self.down.weight, self._first, self._total, self._live, swiglu_limit=self._swiglu_limit
        )

    @property
    def first_weight(self) -> Weight | None:
        if self.exchange:
            return None
        if self.mesh.dp.size == 1 and self.gate_up.weight.activations.quantized:
            return self.gate_up.weight
        return self.shared.first_weight if self.shared else None

    def route(self, x: Tensor, valid: Tensor, token_ids: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """Only hashed routing asks for the `token_ids`."""
        hashed = None if self.table is None else HashedChoice(self.table, token_ids())
        ids, weights = self.ops.route(x, self.router.weight, self.bias, self.routing, valid, hashed)
        self.show("router.ids", ids)
        self.show("router", weights)
        return self.slots.assign(ids) if self.slots else ids, weights

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.mix(x, x, batch, self.shared)

    def mix(self, x: Activations, inputs: Activations, batch: Batch, mlp: Mlp | None) -> Tensor:
        """A partial sum of the experts that `x` chooses, on `inputs`, and of any `mlp` on `x`."""
        dp = self.mesh.dp
        if self.table is not None:
            self.show("hashed", batch.ids)
        if self.exchange:
            return self._exchanged(x.values, inputs.values, batch, self.exchange, mlp)
        shared = self.ops.on_side_stream(partial(mlp, x, batch), x.values) if mlp else None
        if dp.size == 1:
            routes = self.route(x.values, batch.valid, lambda: batch.ids)
            return self.ops.experts(inputs, *routes, self.held, batch.valid, shared)
        everyone = dp.all_gather(x.values)
        routes = self.route(everyone, batch.valid, lambda: dp.all_gather(batch.ids))
        all_inputs = everyone if inputs is x else dp.all_gather(inputs.values)
        out = self.ops.experts(Activations(all_inputs), *routes, self.held)
        return self.mesh.sum_for_replica(self.ops, out, shared() if shared else None)

    def _exchanged(self, x: Tensor, inputs: Tensor, batch: Batch, exchange: Exchange, mlp: Mlp | None) -> Tensor:
        """The group's ranks take a section of its tokens each, and gather the results."""
        tp = self.mesh.tp
        tokens = len(x)
        count = -(-tokens // tp.size)
        start = tp.index * count
        own = F.pad(x, (0, 0, 0, -tokens % tp.size))[start : start + count]
        sent = own if inputs is x else F.pad(inputs, (0, 0, 0, -tokens % tp.size))[start : start + count]
        valid = batch.valid[self.mesh.dp.index, None] - start
        routes = self.route(own, valid, lambda: F.pad(batch.ids, (0, -tokens % tp.size))[start : start + count])
        out = exchange.run(sent, *routes, self.gate_up.weight, lambda x, ids, w: self.ops.experts(x, ids, w, self.held))
        if mlp:
            out = self.ops.add(out, mlp(Activations(own), batch))
        return tp.as_partial(tp.all_gather(out)[:tokens])


def _shared_exchange(build: Builder, spec: Experts) -> Exchange | None:
    mesh = build.mesh
    if not mesh.layout.all_to_all or mesh.world.size == 1:
        return None
    capacity = -(-build.max_tokens // mesh.tp.size)
    sizes = spec.count + mesh.layout.redundant_experts, spec.top_k, spec.latent or build.config.hidden_size, capacity
    return build.shared((Exchange, sizes), lambda: Exchange(mesh.world, *sizes, build.device, build.dtype))


def _expert_matrices(
    config: ModelConfig, spec: Experts, layer: str, expert: int, units: range
) -> tuple[list[Matrix], Matrix]:
    """Gate and up, and down. Experts from `spec.count` on are equal parts of the shared MLP."""
    names = config.names
    hidden = spec.latent or config.hidden_size
    if names.stacked_experts:
        gate_up, down = (f"{layer}.{name}" for name in names.stacked_experts)
        return _stacked(gate_up, down, hidden, spec.width, units, (expert, spec.count))
    if expert < spec.count:
        shape = f"{layer}.{names.experts}.{expert}", names.in_expert, hidden, spec.width, units
    else:
        start = (expert - spec.count) * spec.width
        units = range(start + units.start, start + units.stop)
        shape = f"{layer}.{names.shared}", names.in_mlp, hidden, spec.shared * spec.width, units
    return gate_up_parts(*shape), down_part(*shape)


def _stacked(
    gate_up: str, down: str, hidden: int, width: int, units: range, within: tuple[int, int]
) -> tuple[list[Matrix], Matrix]:
    """From [experts, gate | up, hidden] and [experts, hidden, width]."""
    spans = units, range(width + units.start, width + units.stop)
    halves = [Matrix(gate_up, 2 * width, hidden, own_rows=span, within=within) for span in spans]
    return halves, Matrix(down, hidden, width, own_columns=units, gain=OUTPUT_GAIN, within=within)
