"""Sparse MLA whose indexer chooses blocks of tokens. All tokens attend in the absorbed form, through their lists."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.reference.sparse import read_index_keys
from mlaserve.kernels.types import SEEN_ENTRIES, Activations, IndexCache, KeyPooling, KVCache, PagedPlan, Weight
from mlaserve.models import specs
from mlaserve.models.batch import Batch, PagedShape
from mlaserve.models.builder import Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.formats.base import Matrix
from mlaserve.models.hybrid_specs import PooledLatentAttention
from mlaserve.models.layers.base import Mixer, Site, kv_cache
from mlaserve.models.layers.mla import LatentHeads
from mlaserve.models.layers.rotary import shared_rotary, table_rows
from mlaserve.models.layers.sparse import SCORED_LIKE_HEADS, SELECTION


class PooledCache(NamedTuple):
    latents: KVCache
    keys: IndexCache  # one a block
    ring: Tensor  # the keys and gates of the open block's tokens


class PooledMla(Mixer):
    """The indexer is whole on every rank, so that all choose alike.

    Shows the points of `SparseMla`. A token's "index.key" is that of the block that it closes.
    """

    paged_shape: PagedShape

    def __init__(self, build: Builder, spec: PooledLatentAttention, site: Site) -> None:
        assert spec.indexer and spec.query_rank
        module = f"{site.module}.indexer"
        hidden = build.config.hidden_size
        dim = spec.indexer.dim
        self.ops = build.ops
        self.spec = spec
        self.indexer = spec.indexer
        self.dtype = build.dtype
        self.show = site.show
        self.hooks = build.hooks
        self.core = LatentHeads(build, spec, site)

        self.index_query = build.linear(Matrix(f"{module}.wq_b", spec.indexer.heads * dim, spec.query_rank))
        sizes = {"wk": dim, "index_kpool_compress_gate": dim, "weights_proj": spec.indexer.heads}
        self.index_inputs = build.linear(*(Matrix(f"{module}.{name}", rows, hidden) for name, rows in sizes.items()))
        self.pooling = KeyPooling(
            gain=build.vector(f"{module}.k_norm.weight", dim),
            bias=build.vector(f"{module}.k_norm.bias", dim, bias=True),
            eps=spec.indexer.norm_eps,
            position_bias=build.tensor(f"{module}.index_kpool_compress_ape", spec.block, dim),
        )
        self.rotary = shared_rotary(build, spec.indexer.rope)
        self.rotary_rows = table_rows(build, spec.indexer.rope)
        block_tokens = self.ops.prompt_block_tokens(SCORED_LIKE_HEADS)
        self.paged_shape = PagedShape(self.core.heads, spec.kv_rank + spec.rope.dim, block_tokens, selects=True)

    @property
    def first_weight(self) -> Weight:
        return self.core.down.weight

    def bind(self, states: list[StateTensors]) -> PooledCache:
        latents, keys, (ring,) = states
        return PooledCache(kv_cache(latents, self.spec.kv_rank, latent=True, dtype=self.dtype), IndexCache(*keys), ring)

    def __call__(self, x: Activations, batch: Batch, cache: PooledCache) -> Tensor:
        core = self.core
        carried = batch.carried
        assert carried and core.query_up
        plans = [plans[self.paged_shape] for plans in batch.paged]
        query_latent, entries = core.store(x, batch, cache.latents)
        if not carried.given:
            carried.tensors[SELECTION] = self._select(x, Activations(query_latent), batch, plans, cache)
        selection = carried.tensors[SELECTION]
        self.show("slots", batch.slots)
        self.show("selection", selection)

        def mix(absorbed: Tensor, mixed: Tensor) -> None:
            for plan in plans:
                self.ops.sparse_attention(absorbed, cache.latents, plan, selection, None, core.scale, mixed)

        query = core.query_up(Activations(query_latent))
        return core.project_out(core.attend(query, entries, batch, cache.latents, mix), x)

    def _select(
        self, x: Activations, query_latent: Activations, batch: Batch, plans: list[PagedPlan], cache: PooledCache
    ) -> Tensor:
        """Cache the keys of the blocks that the step closes, and list the tokens that each of its own attends to."""
        ops = self.ops
        block = self.spec.block
        rows, weights = self.index_inputs(x).tensor_split([2 * self.indexer.dim], 1)
        ops.pool_keys(rows, cache.ring, batch.places, self.pooling, cache.keys)
        ops.keep_rows(batch.places, [(rows, cache.ring)])
        query = self.index_query(query_latent).unflatten(1, (self.indexer.heads, -1))
        unrotated = self.rotary_rows(batch.positions), self.rotary
        queries = ops.index_queries(query, weights, self.indexer.weight_scale, *unrotated, cache.keys)
        self.show("index.query", queries.values)
        self.show("index.weights", queries.weights)
        if self.hooks.watcher:
            self.show("index.key", read_index_keys(cache.keys, batch.slots.clamp(min=0).long() // block))

        chosen = batch.slots.new_empty(len(query), self.spec.top_k // block)
        if not plans:  # an idle replica
            return chosen.new_empty(len(query), self.spec.top_k + block)
        keys_in_page = cache.keys.data.shape[1]
        for plan in plans:
            for scored, by_token in self._rounds(ops.plan_entries(plan, block, None), keys_in_page):
                scores = ops.score_index(queries, cache.keys, scored, chosen.shape[1])
                ops.select_top(scores, by_token, keys_in_page, chosen)
                del scores  # or two rounds' would be held at once
        return ops.list_tokens(chosen, batch.places, plans[0].page_table, batch.page_size, block)

    def _rounds(self, plan: PagedPlan, keys_in_page: int) -> list[tuple[PagedPlan, PagedPlan]]:
        """Parts whose scores have a bounded size, each also with a block for every token.

        Under --deterministic a token scores its own keys and no more, whatever drafts follow it.
        """
        assert plan.by_token is not None
        tokens = plan.by_token[SEEN_ENTRIES]
        blocks, width = (tokens, 1) if self.ops.deterministic else (plan.blocks, plan.block_tokens)
        table = plan.page_table
        step = max(specs.SCORE_BYTES // (width * table.shape[1] * keys_in_page * torch.float32.itemsize), 1)
        parts = zip(blocks.split(step), tokens.split(step * width), strict=True)
        return [(PagedPlan(table, some, width), PagedPlan(table, their_tokens, 1)) for some, their_tokens in parts]
