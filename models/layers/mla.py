"""Multi-head latent attention.

The cache holds one latent and one rotated key a token, for all heads. Decoding absorbs the key and
value up-projections into the query and the output, and attends to the latents as they lie. A long
prompt chunk is cheaper the other way: expand latents to per-head keys and values.
"""

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, KVCache, Weight
from mlaserve.models.batch import ANY_LENGTH, Batch, Expanded, PagedShape
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Mixer, Site, kv_cache
from mlaserve.models.layers.rotary import shared_rotary
from mlaserve.models.layout import share
from mlaserve.models.specs import LatentAttention

LATENT_NORM_EPS = 1e-6  # DeepSeek's code does not pass rms_norm_eps to these two norms


class Mla(Mixer):
    paged_shape: PagedShape

    def __init__(self, build: Builder, spec: LatentAttention, site: Site) -> None:
        module = site.module
        hidden = build.config.hidden_size
        tp = build.mesh.tp
        self.ops = build.ops
        self.spec = spec
        self.dtype = build.dtype
        self.rotary = shared_rotary(build, spec.rope)
        self.scale = spec.softmax_scale
        self.heads = spec.heads // tp.size
        self.paged_shape = PagedShape(
            self.heads, spec.kv_rank + spec.rope.dim, self.ops.prompt_block_tokens(self.heads), ANY_LENGTH
        )

        def by_head(name: str, per_head: int, columns: int) -> Matrix:
            rows = spec.heads * per_head
            return Matrix(f"{module}.{name}", rows, columns, own_rows=share(rows, tp.size, tp.index))

        self.query_norm = self.query_up = None
        if spec.query_rank:
            query = Matrix(f"{module}.q_a_proj", spec.query_rank, hidden)
            self.query_norm = build.vector(f"{module}.q_a_layernorm.weight", spec.query_rank)
            self.query_up = build.linear(by_head("q_b_proj", spec.nope_dim + spec.rope.dim, spec.query_rank))
        else:
            query = by_head("q_proj", spec.nope_dim + spec.rope.dim, hidden)
        self.down = build.linear(query, Matrix(f"{module}.kv_a_proj_with_mqa", spec.kv_rank + spec.rope.dim, hidden))
        self.latent_norm = build.vector(f"{module}.kv_a_layernorm.weight", spec.kv_rank)
        self.latent_up = build.linear(by_head("kv_b_proj", spec.nope_dim + spec.value_dim, spec.kv_rank), unpacked=True)
        width = spec.heads * spec.value_dim
        own = share(width, tp.size, tp.index)
        self.output = build.linear(Matrix(f"{module}.o_proj", hidden, width, own_columns=own, gain=OUTPUT_GAIN))

    @property
    def first_weight(self) -> Weight:
        return self.down.weight

    def bind(self, states: list[StateTensors]) -> KVCache:
        return kv_cache(states[0], self.spec.kv_rank, latent=True, dtype=self.dtype)

    def __call__(self, x: Activations, batch: Batch, cache: KVCache) -> Tensor:
        spec = self.spec
        projected = self.down(x)
        self.ops.store_latent(
            projected,
            self.query_norm,
            self.latent_norm,
            LATENT_NORM_EPS,
            batch.positions,
            self.rotary,
            batch.slots,
            cache,
        )
        query, entries = projected.tensor_split([-(spec.kv_rank + spec.rope.dim)], 1)
        if self.query_up:
            query = self.query_up(Activations(query))
        query = query.unflatten(1, (self.heads, -1))
        out = query.new_empty(len(query), self.heads, spec.value_dim)
        if batch.paged_tokens:
            self._absorbed(query[: batch.paged_tokens], batch, cache, out[: batch.paged_tokens])
        if batch.expanded:
            part = batch.expanded.tokens
            self.ops.rotate(query[part, :, spec.nope_dim :], batch.positions[part], self.rotary)
            self._expanded(query[part], entries[part], batch.expanded, cache, out[part])
        return self.output(Activations(out.flatten(1)))

    def _absorbed(self, query: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> None:
        up = self.latent_up.weight.data.view(self.heads, -1, self.spec.kv_rank)
        key_up, value_up = up.tensor_split([self.spec.nope_dim], 1)
        absorbed = self.ops.absorb_query(query, key_up, batch.positions[: len(query)], self.rotary)
        mixed = query.new_empty(len(query), self.heads, self.spec.kv_rank)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        for plans in batch.paged:
            self.ops.paged_attention(absorbed, cache, plans[self.paged_shape], self.scale, mixed, lse)
        self.ops.expand_values(mixed, value_up, out)

    def _expanded(self, query: Tensor, own_entries: Tensor, work: Expanded, cache: KVCache, out: Tensor) -> None:
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)

        def attend(entries: Tensor, segments: Tensor, context: bool) -> None:
            latent, shared_key = entries.tensor_split([self.spec.kv_rank], 1)
            heads = self.latent_up(Activations(latent)).unflatten(1, (self.heads, -1))
            key, value = heads.tensor_split([self.spec.nope_dim], 2)
            self.ops.prefill_attention(query, key, shared_key, value, segments, self.scale, out, lse, context)

        attend(own_entries, work.segments, context=False)
        for slots, segments in work.contexts:
            attend(self.ops.read_cache(cache, slots, query.dtype)[:, 0], segments, context=True)
