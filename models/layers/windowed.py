"""Attention over a sliding window and over compressed entries, as in DeepSeek-V4.

One vector is both key and value for all heads, so every rank keeps all state. Ranks share out whole groups of heads.
"""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from mlaserve.kernels.types import Activations, Entries, IndexCache, PagedPlan, Weight, WindowSettings
from mlaserve.models.batch import Batch, PagedShape
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.cache import StateTensors
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Mixer, Site
from mlaserve.models.layers.compressor import Compressors
from mlaserve.models.layers.entry_index import SELECTION, EntryIndexer
from mlaserve.models.layers.rotary import shared_rotary
from mlaserve.models.layers.sparse import SCORED_LIKE_HEADS
from mlaserve.models.layout import share
from mlaserve.models.specs import WindowedAttention

_SOURCE = "source"  # in `Batch.carried`: the input of the last layer that made entries for others


class WindowedCache(NamedTuple):
    window: Tensor  # a ring
    entries: IndexCache | None
    index_keys: IndexCache | None
    pooled_rows: Tensor | None  # a ring of the compressors' inputs


class Windowed(Mixer):
    """With entries, it shows the tokens' "slots", the "source" input that they come from, and any "selection"."""

    paged_shape: PagedShape

    def __init__(self, build: Builder, spec: WindowedAttention, site: Site) -> None:
        module = site.module
        hidden = build.config.hidden_size
        tp = build.mesh.tp
        heads = share(spec.heads, tp.size, tp.index)
        groups = share(spec.output_groups, tp.size, tp.index)
        self.ops = build.ops
        self.spec = spec
        self.show = site.show
        self.eps = build.config.norm_eps
        self.rotary = shared_rotary(build, spec.rope)
        self.heads = len(heads)

        self.down = build.linear(
            Matrix(f"{module}.wq_a", spec.query_rank, hidden), Matrix(f"{module}.wkv", spec.dim, hidden)
        )
        self.gains = (
            build.vector(f"{module}.q_norm.weight", spec.query_rank),
            build.vector(f"{module}.kv_norm.weight", spec.dim),
        )
        self.compressors = Compressors(build, spec, module) if spec.makes_entries else None
        self.indexer = EntryIndexer(build, spec, site) if spec.indexer else None
        # All that is projected from the input in float32 shares one GEMM, and so do the two kinds of query.
        side = [
            *(self.compressors.matrices if self.compressors else ()),
            *([self.indexer.head_weights] if self.indexer else ()),
        ]
        self.side = build.linear(*side) if side else None
        own_rows = range(heads.start * spec.dim, heads.stop * spec.dim)
        query = Matrix(f"{module}.wq_b", spec.heads * spec.dim, spec.query_rank, own_rows=own_rows)
        self.query_up = build.linear(*([self.indexer.query] if self.indexer else ()), query)

        sinks = build.tensor(f"{module}.attn_sink", spec.heads)[heads.start : heads.stop]
        self.settings = WindowSettings(spec.window, sinks, spec.dim**-0.5, self.eps if spec.query_norm else None)

        rank = spec.output_rank
        whole = Matrix(f"{module}.wo_a", spec.output_groups * rank, spec.heads * spec.dim // spec.output_groups)
        self.group_output = build.stack(
            len(groups),
            lambda index: [whole._replace(own_rows=range(groups[index] * rank, (groups[index] + 1) * rank))],
        )
        own_columns = range(groups.start * rank, groups.stop * rank)
        self.output = build.linear(
            Matrix(f"{module}.wo_b", hidden, whole.rows, own_columns=own_columns, gain=OUTPUT_GAIN)
        )

        block_tokens = self.ops.prompt_block_tokens(SCORED_LIKE_HEADS)
        self.paged_shape = PagedShape(
            self.heads, spec.dim, block_tokens, counting=self.indexer and self.indexer.counting
        )

    @property
    def first_weight(self) -> Weight:
        return self.down.weight

    def bind(self, states: list[StateTensors]) -> WindowedCache:
        (window,), *rest = states
        entries = IndexCache(*rest.pop(0)) if self.spec.compression else None
        index_keys = IndexCache(*rest.pop(0)) if self.indexer else None
        return WindowedCache(window, entries, index_keys, rest[0][0] if rest else None)

    def plan(self, page_table: Tensor, blocks: Tensor, block_tokens: int, cache: object) -> PagedPlan:
        plan = PagedPlan(page_table, blocks, block_tokens)
        return self.ops.plan_entries(plan, *self.indexer.counting) if self.indexer else plan

    def remember(self, x: Activations, batch: Batch, cache: WindowedCache) -> None:
        assert not self.spec.compression
        _, current = self.ops.normalize_latents(self.down(x), self.gains, self.eps, batch.positions, self.rotary, None)
        self.ops.keep_rows(batch.places, [(current, cache.window)])

    def __call__(self, x: Activations, batch: Batch, cache: WindowedCache) -> Tensor:
        ops = self.ops
        pooled = self.side and ops.on_side_stream(partial(self._pool, x, batch, cache), x.values)
        latent, current = ops.normalize_latents(
            self.down(x), self.gains, self.eps, batch.positions, self.rotary, self.query_up.weight
        )
        index_query, query = self.query_up(latent).tensor_split([-self.heads * self.spec.dim], 1)
        for_rings = [(current, cache.window)]

        if pooled:
            side = pooled()
        if self.compressors and cache.pooled_rows is not None:
            for_rings.append((side[:, : self.compressors.width], cache.pooled_rows))
        if self.indexer:
            assert cache.index_keys
            plans = [plans[self.paged_shape] for plans in batch.paged]
            self.indexer.select(index_query, side[:, -self.indexer.spec.heads :], batch, plans, cache.index_keys)

        entries = self._entries(x, batch, cache)
        settings = self.settings._replace(block=batch.draft_block)
        query = query.unflatten(1, (self.heads, -1))
        kept = [] if batch.draft_block else for_rings
        mixed = ops.window_attention(query, current, cache.window, batch.places, entries, settings, self.rotary, kept)
        by_group = mixed.view(len(mixed), self.group_output.weight.stack, -1)
        return self.output(ops.grouped_matmul(by_group, self.group_output.weight, self.output.weight))

    def _pool(self, x: Activations, batch: Batch, cache: WindowedCache) -> Tensor:
        """Caches the entries and keys that the step closes, which needs no query. Returns the float32 projections."""
        assert self.side
        side = self.side(x, float32=True)
        if self.compressors:
            assert cache.entries
            rows = side[:, : self.compressors.width]
            self.compressors.store(rows, batch, cache.pooled_rows, cache.entries, cache.index_keys)
        return side

    def _entries(self, x: Activations, batch: Batch, cache: WindowedCache) -> Entries | None:
        compression = self.spec.compression
        if not compression:
            return None
        assert cache.entries and batch.carried
        carried = batch.carried.tensors
        if compression.owns:
            carried[_SOURCE] = x.values
        self.show("source", carried[_SOURCE])
        self.show("slots", batch.slots)
        lists = None
        if self.spec.selection:
            lists = carried[SELECTION]
            self.show("selection", lists)
        page_table = batch.paged[0][self.paged_shape].page_table if batch.paged else batch.rows[:0, None]
        return Entries(cache.entries, compression.ratio, batch.page_size, page_table, lists)
