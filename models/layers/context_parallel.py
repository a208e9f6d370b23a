"""MLA under decode context parallelism, where each rank of a group holds only its turns of the cache (`turns.py`).

Absorbed, the queries travel. Every rank attends to its own keys for all the group's heads, and a head's owner merges
the results by their log-sum-exp: an all-gather and an all-to-all. Expanded, the cached latents travel instead.
"""

from torch import Tensor

from mlaserve.kernels.types import Activations, KVCache, PagedPlan
from mlaserve.models.batch import Batch, Context
from mlaserve.models.builder import Builder
from mlaserve.models.layers.base import Mixer, Site
from mlaserve.models.layers.mla import LatentHeads, Mla
from mlaserve.models.layout import MOST_GATHERED_TOKENS
from mlaserve.models.specs import LatentAttention
from mlaserve.models.turns import own_blocks


def dense_mla(build: Builder, spec: LatentAttention, site: Site) -> Mixer:
    return (Mla if build.mesh.dcp.size == 1 else ContextParallelMla)(build, spec, site)


class _Heads(LatentHeads):
    def __init__(self, build: Builder, spec: LatentAttention, site: Site) -> None:
        super().__init__(build, spec, site)
        self._group = build.mesh.dcp

    def store(self, x: Activations, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        assert batch.own
        return super().store(x, batch._replace(slots=batch.own.slots), cache)

    def read_context(self, context: Context, cache: KVCache) -> Tensor:
        assert context.order is not None
        return self._group.all_gather(super().read_context(context, cache)).index_select(0, context.order)


class ContextParallelMla(Mla):
    core_type = _Heads

    def __init__(self, build: Builder, spec: LatentAttention, site: Site) -> None:
        super().__init__(build, spec, site)
        self._group = build.mesh.dcp
        self.paged_shape = self.paged_shape._replace(block_tokens=1, most_absorbed=MOST_GATHERED_TOKENS)

    def plan(self, page_table: Tensor, blocks: Tensor, block_tokens: int, cache: KVCache) -> PagedPlan:
        group = self._group
        return self.ops.plan_paged(
            page_table, own_blocks(blocks, block_tokens, group), 1, group.size * self.heads, cache
        )

    def mix(self, batch: Batch, cache: KVCache, absorbed: Tensor, mixed: Tensor) -> None:
        assert batch.own
        group = self._group
        tokens = len(absorbed)
        queries = group.all_gather(absorbed).unflatten(0, (group.size, tokens)).transpose(0, 1).contiguous()
        out = mixed.new_empty(tokens, group.size * self.heads, mixed.shape[2])
        lse = self.attend_pages(batch, cache, queries.flatten(1, 2), out)
        message = self.ops.pack_partials(out, lse, batch.own.attended, group.size)
        self.ops.merge_partials(group.all_to_all(message), mixed)
