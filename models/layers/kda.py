"""Kimi Delta Attention (KDA). `kernels/reference/kda.py` has the recurrence, and how drafts stay out of the state."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState
from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.batch import Batch
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.formats.base import Matrix
from mlaserve.models.hybrid_specs import DeltaAttention
from mlaserve.models.layers.base import Mixer, Site
from mlaserve.models.layout import share


class KdaCache(NamedTuple):
    ring: Tensor  # [state slots, length, q | k | v]: the convolution's last inputs
    state: KdaState


class Kda(Mixer):
    """Each rank has some of the heads, and their states.

    One GEMM makes q, k and v, the gates' inputs and beta, if their matrices have one format. Beta is made for all
    heads, because a rank's few would leave that GEMM's rows unaligned.
    """

    recurrent = True
    _taps: Tensor  # once the builder has finished, like the next
    _gate: KdaGate

    def __init__(self, build: Builder, spec: DeltaAttention, site: Site) -> None:
        module = site.module
        hidden = build.config.hidden_size
        tp = build.mesh.tp
        width = spec.heads * spec.dim
        heads = share(spec.heads, tp.size, tp.index)
        own = range(heads.start * spec.dim, heads.stop * spec.dim)
        self.ops = build.ops
        self.spec = spec
        self.eps = build.config.norm_eps
        self._heads = slice(heads.start, heads.stop)
        self._width = len(own)

        def by_head(name: str, columns: int) -> Matrix:
            return Matrix(f"{module}.{name}_proj", width, columns, own_rows=own)

        wide = [by_head(name, hidden) for name in ("qkvg" if spec.full_rank_gate else "qkv")]
        low_rank = ("f_a",) if spec.full_rank_gate else ("g_a", "f_a")
        narrow = [Matrix(f"{module}.{name}_proj", spec.dim, hidden) for name in low_rank]
        narrow.append(Matrix(f"{module}.b_proj", spec.heads, hidden))
        alike = len({build.format_of(part.module) for part in wide + narrow}) == 1
        self.wide = build.linear(*wide, *(narrow if alike else ()))
        self.narrow = None if alike else build.linear(*narrow)
        self.forget_up = build.linear(by_head("f_b", spec.dim))
        self.gate_up = None if spec.full_rank_gate else build.linear(by_head("g_b", spec.dim))
        self.gain = build.vector(f"{module}.o_norm.weight", spec.dim)
        self.output = build.linear(Matrix(f"{module}.o_proj", hidden, width, own_columns=own, gain=OUTPUT_GAIN))

        taps = [build.tensor(f"{module}.{name}_conv1d.weight", width, 1, spec.taps, deviation=0.5) for name in "qkv"]
        log_rates = build.tensor(f"{module}.A_log", *_rate_shape(build, spec, f"{module}.A_log"), deviation=0.5)
        bias = build.tensor(f"{module}.dt_bias", width, deviation=3.0)

        def finish() -> None:
            channels = slice(own.start, own.stop)
            self._taps = torch.cat([part[channels, 0] for part in taps]).T.contiguous()
            self._gate = KdaGate(log_rates.flatten()[self._heads].exp(), bias[channels].clone(), spec.lower_bound)

        build.finishers.append(finish)

    @property
    def first_weight(self) -> Weight:
        return self.wide.weight

    def bind(self, states: list[StateTensors]) -> KdaCache:
        (ring,), *recurrent = states
        return KdaCache(ring.flatten(2), KdaState(*(tensor for state in recurrent for tensor in state)))

    def __call__(self, x: Activations, batch: Batch, cache: KdaCache) -> Tensor:
        ops = self.ops
        spec = self.spec
        projected = self.wide(x)
        narrow = self.narrow(x) if self.narrow else projected
        gate_input, forget_input, beta = narrow.tensor_split([-spec.dim - spec.heads, -spec.heads], 1)
        raw = projected[:, : 3 * self._width]
        if self.gate_up:
            gate = self.gate_up(Activations(gate_input[:, -spec.dim :]))
        else:
            gate = projected[:, 3 * self._width : 4 * self._width]

        inputs = KdaInputs(raw.new_empty(raw.shape), self.forget_up(Activations(forget_input)), beta[:, self._heads])
        out = raw.new_empty(gate.shape)
        for sequences in batch.sequences:
            ops.short_conv(raw, self._taps, cache.ring, sequences, inputs.qkv)
            (ops.kda_decode if sequences.width else ops.kda_prefill)(inputs, self._gate, cache.state, sequences, out)
        return self.output(Activations(ops.gated_norm(out, gate, self.gain, self.eps, batch.slots)))


def _rate_shape(build: Builder, spec: DeltaAttention, name: str) -> tuple[int, ...]:
    """A copy of a checkpoint may have dropped its publisher's padding or spare axes."""
    header = (build.headers or {}).get(name)
    return header.shape if header and header.shape in ((spec.heads,), (1, 1, spec.heads, 1)) else spec.rate_shape
