"""Grouped-query attention."""

import math

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, KVCache, Rotary, Weight
from mlaserve.models.batch import Batch
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.config import GroupedAttention
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layout import share


class Gqa:
    latent = False

    def __init__(self, build: Builder, module: str, spec: GroupedAttention, rotary: Rotary) -> None:
        self.ops = build.ops
        self.rotary = rotary
        self.config = build.config
        hidden = build.config.hidden_size
        dim = spec.head_dim
        tp = build.mesh.tp
        # Each run of `group` local query heads lies within one KV head, of which it gets a copy of its own.
        heads = share(spec.heads, tp.size, tp.index)
        per_kv_head = spec.heads // spec.kv_heads
        sources = [head // per_kv_head for head in heads[:: math.gcd(len(heads), per_kv_head)]]
        self.heads = len(heads)
        self.kv_heads = len(sources)
        self.value_dim = dim
        self.key_dim = dim

        own = range(heads.start * dim, heads.stop * dim)
        parts = [Matrix(f"{module}.q_proj", spec.heads * dim, hidden, own_rows=own)]
        for name in ("k_proj", "v_proj"):
            spans = (range(head * dim, (head + 1) * dim) for head in sources)
            parts += (Matrix(f"{module}.{name}", spec.kv_heads * dim, hidden, own_rows=span) for span in spans)
        self.projection = build.linear(*parts)
        self.norms = None
        if spec.qk_norm:
            self.norms = build.vector(f"{module}.q_norm.weight", dim), build.vector(f"{module}.k_norm.weight", dim)
        self.output = build.linear(
            Matrix(f"{module}.o_proj", hidden, spec.heads * dim, own_columns=own, gain=OUTPUT_GAIN)
        )

    @property
    def first_weight(self) -> Weight:
        return self.projection.weight

    def __call__(self, x: Activations, batch: Batch, cache: KVCache) -> Tensor:
        projected = self.projection(x).unflatten(1, (-1, self.value_dim))
        self.ops.store_grouped(
            projected, self.norms, self.config.norm_eps, batch.positions, self.rotary, batch.slots, cache
        )
        query = projected[:, : self.heads]
        out = query.new_empty(query.shape)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        for plan in batch.paged:
            self.ops.paged_attention(query, cache, plan, self.config.softmax_scale, out, lse)
        return self.output(Activations(out.flatten(1)))
