"""MLA with sparse attention (DSA).

An indexer scores every earlier token, and each query attends to its best `top_k`. In the absorbed form that is a gather
of so many latents for each token. Early in a prompt, it is cheaper to expand all keys as dense MLA does, and to mask.
Index keys lie in the same pages as the latents, so a prefix hit needs nothing more.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.types import (
    Activations,
    IndexCache,
    IndexQueries,
    IndexSettings,
    KVCache,
    PagedPlan,
    Weight,
    longest_masked,
)
from mlaserve.models import specs
from mlaserve.models.batch import Batch, PagedShape
from mlaserve.models.builder import Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Mixer, Site, kv_cache
from mlaserve.models.layers.mla import LatentHeads
from mlaserve.models.layers.rotary import shared_rotary, table_rows
from mlaserve.models.layout import share

SELECTION = "selection"  # in `Batch.carried`: int32 [tokens, top_k], as `Ops.select_top` fills it
MASK = "mask"  # likewise: the same choice for expanded tokens, as the bits of a `KeyMask`
SCORED_LIKE_HEADS = 8  # scoring wants as many tokens in a block as attention with so many heads does


class SparseCache(NamedTuple):
    latents: KVCache
    index_keys: IndexCache | None


class Indexer:
    """Whole on every rank, so that all choose alike. Shows "index.query", "index.key" and "index.weights".

    Each of its two projections has the input of one of MLA's, and rides in that GEMM if it has its format too.
    """

    def __init__(self, build: Builder, attention: specs.SparseLatentAttention, site: Site) -> None:
        spec = attention.indexer
        assert spec and attention.query_rank
        module = f"{site.module}.indexer"
        hidden = build.config.hidden_size
        self.ops = build.ops
        self.spec = spec
        self.top_k = attention.top_k
        self.show = site.show

        key = Matrix(f"{module}.wk", spec.dim, hidden)
        key_rides = build.format_of(key.module) == build.format_of(f"{site.module}.q_a_proj")
        self.with_down = [key] if key_rides else []
        self.key = None if key_rides else build.linear(key)
        query = Matrix(f"{module}.wq_b", spec.heads * spec.dim, attention.query_rank)
        query_rides = build.format_of(query.module) == build.format_of(f"{site.module}.q_b_proj")
        self.with_query = [query] if query_rides else []
        self.query = None if query_rides else build.linear(query)
        self.head_weights = build.plain(Matrix(f"{module}.weights_proj", spec.heads, hidden))
        self.settings = IndexSettings(
            gain=build.vector(f"{module}.k_norm.weight", spec.dim),
            bias=build.vector(f"{module}.k_norm.bias", spec.dim, bias=True),
            eps=spec.norm_eps,
            rope_first=spec.rope_first,
            weight_scale=spec.weight_scale,
        )
        self.rotary = shared_rotary(build, spec.rope)
        self.rotary_rows = table_rows(build, spec.rope)

    def select(
        self, query: Tensor, key: Tensor, weights: Tensor, batch: Batch, plans: list[PagedPlan], cache: IndexCache
    ) -> dict[str, Tensor]:
        """Cache the step's keys, and choose for the tokens of the `plans` and for the expanded ones."""
        query = query.unflatten(1, (self.spec.heads, self.spec.dim))
        queries = self.ops.store_index(
            query, key, weights, self.settings, self.rotary_rows(batch.positions), self.rotary, batch.slots, cache
        )
        self.show("index.query", queries.values)
        self.show("index.key", key)
        self.show("index.weights", queries.weights)

        lists = batch.slots.new_empty(len(query), self.top_k)
        for plan in plans:
            self._choose(queries, cache, plan, lists, None)
        if not batch.expanded:
            return {SELECTION: lists}
        masked = batch.expanded.blocks
        assert masked
        longest = longest_masked(self.top_k)
        bits = lists.new_empty(len(lists), -(-longest // 128) * 4)  # rows of whole 16 bytes, so any row is aligned
        near_pages = masked.page_table[:, : -(-longest // cache.data.shape[1])]
        self._choose(queries, cache, masked._replace(page_table=near_pages), lists, bits)
        return {SELECTION: lists, MASK: bits}

    def _choose(
        self, queries: IndexQueries, cache: IndexCache, plan: PagedPlan, lists: Tensor, bits: Tensor | None
    ) -> None:
        """In rounds, each with room for as many scores as the page table has positions."""
        page_size = cache.data.shape[1]
        bytes_per_block = plan.block_tokens * plan.page_table.shape[1] * page_size * torch.float32.itemsize
        for blocks in plan.blocks.split(max(specs.SCORE_BYTES // bytes_per_block, 1)):
            part = plan._replace(blocks=blocks)
            scores = self.ops.score_index(queries, cache, part, self.top_k)
            self.ops.select_top(scores, part, page_size, lists, bits)
            del scores  # or two rounds' would be held at once


class SparseMla(Mixer):
    """Shows "slots", the tokens' own, and "selection", the ones that each attends to."""

    paged_shape: PagedShape

    def __init__(self, build: Builder, spec: specs.SparseLatentAttention, site: Site) -> None:
        tp = build.mesh.tp
        self.ops = build.ops
        self.spec = spec
        self.dtype = build.dtype
        self.show = site.show
        self.indexer = Indexer(build, spec, site) if spec.indexer else None
        riders = (self.indexer.with_down, self.indexer.with_query) if self.indexer else ()
        self.core = LatentHeads(build, spec, site, *riders)

        heads = share(spec.heads, tp.size, tp.index)
        self.sinks = None
        if spec.sinks:
            self.sinks = build.tensor(f"{site.module}.learnable_sink_param", spec.heads)[heads.start : heads.stop]
        self.paged_shape = PagedShape(
            heads=len(heads),
            entry_width=spec.kv_rank + spec.rope.dim,
            block_tokens=self.ops.prompt_block_tokens(SCORED_LIKE_HEADS),
            longest_expanded=0 if spec.sinks else longest_masked(spec.top_k),  # the expanded form has no sinks
            selects=True,
        )

    @property
    def first_weight(self) -> Weight:
        return self.core.down.weight

    def bind(self, states: list[StateTensors]) -> SparseCache:
        latents = kv_cache(states[0], self.spec.kv_rank, latent=True, dtype=self.dtype)
        return SparseCache(latents, IndexCache(*states[1]) if self.indexer else None)

    def __call__(self, x: Activations, batch: Batch, cache: SparseCache) -> Tensor:
        core = self.core
        indexer = self.indexer
        carried = batch.carried
        assert carried and core.query_up
        plans = [plans[self.paged_shape] for plans in batch.paged]

        front, entries = core.store(x, batch, cache.latents)
        query_latent, index_key = front.tensor_split([self.spec.query_rank or 0], 1)
        query_width = core.heads * (self.spec.nope_dim + self.spec.rope.dim)
        index_query, query = core.query_up(Activations(query_latent)).tensor_split([-query_width], 1)

        if indexer and cache.index_keys and not carried.given:
            index_query = indexer.query(Activations(query_latent)) if indexer.query else index_query
            index_key = indexer.key(x) if indexer.key else index_key
            weights = indexer.head_weights(x)
            carried.tensors.update(indexer.select(index_query, index_key, weights, batch, plans, cache.index_keys))
        selection = carried.tensors[SELECTION]
        self.show("slots", batch.slots)
        self.show("selection", selection)

        def mix(absorbed: Tensor, mixed: Tensor) -> None:
            for plan in plans:
                self.ops.sparse_attention(absorbed, cache.latents, plan, selection, self.sinks, core.scale, mixed)

        return core.project_out(core.attend(query, entries, batch, cache.latents, mix, carried.tensors.get(MASK)), x)
