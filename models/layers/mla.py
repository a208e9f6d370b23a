"""Multi-head latent attention.

The cache holds one latent and one rotated key a token, for all heads. Decoding absorbs the key and
value up-projections into the query and the output, and attends to the latents as they lie. A long
prompt chunk is cheaper the other way: expand latents to per-head keys and values.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, KeyMask, KVCache, PagedPlan, Weight
from mlaserve.models.batch import ANY_LENGTH, Batch, Context, Expanded, PagedShape
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Mixer, Site, kv_cache
from mlaserve.models.layers.rotary import shared_rotary, table_rows
from mlaserve.models.layout import share
from mlaserve.models.specs import LatentAttention

MixLatents = Callable[[Tensor, Tensor], None]  # from absorbed queries, fills [tokens, heads, latent]


class LatentHeads:
    """MLA's weights, and all of it but the choice of the latents that a query attends to.

    `with_down` and `with_query` are more matrices with the input and the format of those two projections. Their rows
    go after the query's in the first, and before the queries in the second.
    """

    def __init__(
        self,
        build: Builder,
        spec: LatentAttention,
        site: Site,
        with_down: Sequence[Matrix] = (),
        with_query: Sequence[Matrix] = (),
    ) -> None:
        module = site.module
        hidden = build.config.hidden_size
        inputs = site.width or hidden
        tp = build.mesh.tp
        self.ops = build.ops
        self.spec = spec
        self.rotary = shared_rotary(build, spec.rope)
        self.rotary_rows = table_rows(build, spec.rope)
        self.scale = spec.softmax_scale
        self.heads = spec.heads // tp.size

        def by_head(name: str, per_head: int, columns: int) -> Matrix:
            rows = spec.heads * per_head
            return Matrix(f"{module}.{name}", rows, columns, own_rows=share(rows, tp.size, tp.index))

        self.query_norm = self.query_up = None
        if spec.query_rank:
            query = Matrix(f"{module}.q_a_proj", spec.query_rank, inputs)
            self.query_norm = build.vector(f"{module}.q_a_layernorm.weight", spec.query_rank)
            self.query_up = build.linear(
                *with_query, by_head("q_b_proj", spec.nope_dim + spec.rope.dim, spec.query_rank)
            )
        else:
            query = by_head("q_proj", spec.nope_dim + spec.rope.dim, inputs)
        self.down = build.linear(
            query, *with_down, Matrix(f"{module}.kv_a_proj_with_mqa", spec.kv_rank + spec.rope.dim, inputs)
        )
        self.latent_norm = build.vector(f"{module}.kv_a_layernorm.weight", spec.kv_rank)
        self.latent_up = build.linear(by_head("kv_b_proj", spec.nope_dim + spec.value_dim, spec.kv_rank), unpacked=True)
        width = spec.heads * spec.value_dim
        own = share(width, tp.size, tp.index)
        self.output = build.linear(Matrix(f"{module}.o_proj", hidden, width, own_columns=own, gain=OUTPUT_GAIN))
        self.gate = build.linear(by_head(spec.gate, spec.value_dim, inputs)) if spec.gate else None

    def store(self, x: Activations, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        """Project down, and cache. Returns the columns before the cache's entries, the query's first, and those."""
        projected = self.down(x)
        self.ops.store_latent(
            projected,
            self.query_norm,
            self.latent_norm,
            self.spec.norm_eps,
            self.rotary_rows(batch.positions),
            self.rotary,
            batch.slots,
            cache,
        )
        front, entries = projected.tensor_split([-(self.spec.kv_rank + self.spec.rope.dim)], 1)
        return front, entries

    def attend(
        self, query: Tensor, entries: Tensor, batch: Batch, cache: KVCache, mix: MixLatents, bits: Tensor | None = None
    ) -> Tensor:
        """[tokens, heads * value]. `mix` serves the tokens that attend through the pages.

        The others attend to all that they see, or to those keys of it that their row of `bits` selects.
        """
        query = query.unflatten(1, (self.heads, -1))
        out = query.new_empty(len(query), self.heads, self.spec.value_dim)
        if batch.paged_tokens:
            self._absorbed(query[: batch.paged_tokens], batch, mix, out[: batch.paged_tokens])
        if batch.expanded:
            part = batch.expanded.tokens
            self.ops.rotate(query[part, :, self.spec.nope_dim :], self.rotary_rows(batch.positions)[part], self.rotary)
            own_bits = None if bits is None else bits[part]
            self._expanded(query[part], entries[part], own_bits, batch.expanded, cache, out[part])
        return out.flatten(1)

    def project_out(self, heads: Tensor, x: Activations) -> Tensor:
        """From what `attend` gave, and the layer's input."""
        if self.gate:
            self.ops.gate(heads, self.gate(x))
        return self.output(Activations(heads))

    def read_context(self, context: Context, cache: KVCache) -> Tensor:
        """[keys, latent | key]."""
        return self.ops.read_cache(cache, context.slots, cache.dtype)[:, 0]

    def _absorbed(self, query: Tensor, batch: Batch, mix: MixLatents, out: Tensor) -> None:
        up = self.latent_up.weight.data.view(self.heads, -1, self.spec.kv_rank)
        key_up, value_up = up.tensor_split([self.spec.nope_dim], 1)
        absorbed = self.ops.absorb_query(query, key_up, self.rotary_rows(batch.positions[: len(query)]), self.rotary)
        mixed = query.new_empty(len(query), self.heads, self.spec.kv_rank)
        mix(absorbed, mixed)
        self.ops.expand_values(mixed, value_up, out)

    def _expanded(
        self, query: Tensor, own_entries: Tensor, bits: Tensor | None, work: Expanded, cache: KVCache, out: Tensor
    ) -> None:
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)

        def attend(entries: Tensor, segments: Tensor, starts: Tensor, context: bool) -> None:
            latent, shared_key = entries.tensor_split([self.spec.kv_rank], 1)
            heads = self.latent_up(Activations(latent)).unflatten(1, (self.heads, -1))
            key, value = heads.tensor_split([self.spec.nope_dim], 2)
            mask = None if bits is None else KeyMask(bits, starts)
            self.ops.prefill_attention(query, key, shared_key, value, segments, self.scale, out, lse, context, mask)

        attend(own_entries, work.segments, work.starts, context=False)
        for earlier in work.contexts:
            attend(self.read_context(earlier, cache), earlier.segments, earlier.starts, context=True)


class Mla(Mixer):
    core_type: type[LatentHeads] = LatentHeads
    paged_shape: PagedShape

    def __init__(self, build: Builder, spec: LatentAttention, site: Site) -> None:
        self.ops = build.ops
        self.spec = spec
        self.dtype = build.dtype
        self.core = self.core_type(build, spec, site)
        self.heads = self.core.heads
        block_tokens = self.ops.prompt_block_tokens(self.heads)
        self.paged_shape = PagedShape(self.heads, spec.kv_rank + spec.rope.dim, block_tokens, ANY_LENGTH)

    @property
    def first_weight(self) -> Weight:
        return self.core.down.weight

    def bind(self, states: list[StateTensors]) -> KVCache:
        return kv_cache(states[0], self.spec.kv_rank, latent=True, dtype=self.dtype)

    def plan(self, page_table: Tensor, blocks: Tensor, block_tokens: int, cache: KVCache) -> PagedPlan:
        return self.ops.plan_paged(page_table, blocks, block_tokens, self.heads, cache)

    def remember(self, x: Activations, batch: Batch, cache: KVCache) -> None:
        self.core.store(x, batch, cache)

    def mix(self, batch: Batch, cache: KVCache, absorbed: Tensor, mixed: Tensor) -> None:
        self.attend_pages(batch, cache, absorbed, mixed)

    def attend_pages(self, batch: Batch, cache: KVCache, queries: Tensor, out: Tensor) -> Tensor:
        """Fills `out`, and returns the log-sum-exps."""
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
        for plans in batch.paged:
            self.ops.paged_attention(queries, cache, plans[self.paged_shape], self.core.scale, out, lse)
        return lse

    def __call__(self, x: Activations, batch: Batch, cache: KVCache) -> Tensor:
        core = self.core
        mix = partial(self.mix, batch, cache)
        query, entries = core.store(x, batch, cache)
        if core.query_up:
            query = core.query_up(Activations(query))
        return core.project_out(core.attend(query, entries, batch, cache, mix), x)
