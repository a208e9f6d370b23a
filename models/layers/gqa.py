"""Grouped-query attention."""

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, KVCache, PagedPlan, Weight
from mlaserve.models.batch import Batch, PagedShape
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Mixer, Site, kv_cache
from mlaserve.models.layers.rotary import shared_rotary
from mlaserve.models.layout import share
from mlaserve.models.specs import GroupedAttention


class Gqa(Mixer):
    paged_shape: PagedShape

    def __init__(self, build: Builder, spec: GroupedAttention, site: Site) -> None:
        module = site.module
        hidden = build.config.hidden_size
        width = site.width or hidden
        dim = spec.head_dim
        tp = build.mesh.tp
        heads = share(spec.heads, tp.size, tp.index)
        per_kv_head = spec.heads // spec.kv_heads
        sources = [head // per_kv_head for head in heads[:: spec.heads_per_kv_copy(tp.size)]]  # KV heads
        self.ops = build.ops
        self.spec = spec
        self.dtype = build.dtype
        self.eps = build.config.norm_eps
        self.rotary = shared_rotary(build, spec.rope)
        self.heads = len(heads)
        self.paged_shape = PagedShape(len(heads), 2 * dim, self.ops.prompt_block_tokens(len(heads) // len(sources)))

        own = range(heads.start * dim, heads.stop * dim)
        parts = [Matrix(f"{module}.q_proj", spec.heads * dim, width, own_rows=own)]
        for name in ("k_proj", "v_proj"):
            spans = (range(head * dim, (head + 1) * dim) for head in sources)
            parts += (Matrix(f"{module}.{name}", spec.kv_heads * dim, width, own_rows=span) for span in spans)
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

    def bind(self, states: list[StateTensors]) -> KVCache:
        return kv_cache(states[0], self.spec.head_dim, latent=False, dtype=self.dtype)

    def plan(self, page_table: Tensor, blocks: Tensor, block_tokens: int, cache: KVCache) -> PagedPlan:
        return self.ops.plan_paged(page_table, blocks, block_tokens, self.heads, cache)

    def remember(self, x: Activations, batch: Batch, cache: KVCache) -> None:
        self._store(x, batch, cache)

    def __call__(self, x: Activations, batch: Batch, cache: KVCache) -> Tensor:
        query = self._store(x, batch, cache)
        out = query.new_empty(query.shape)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        for plans in batch.paged:
            self.ops.paged_attention(query, cache, plans[self.paged_shape], self.spec.softmax_scale, out, lse)
        return self.output(Activations(out.flatten(1)))

    def _store(self, x: Activations, batch: Batch, cache: KVCache) -> Tensor:
        """Caches keys and values, and returns the queries."""
        qkv = self.projection(x).unflatten(1, (-1, self.spec.head_dim))
        self.ops.store_grouped(qkv, self.norms, self.eps, batch.positions, self.rotary, batch.slots, cache)
        return qkv[:, : self.heads]
