"""An indexer whose keys each stand for a compressed entry. It may choose in two levels: blocks, then their entries."""

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.reference.compressed import entry_slots
from mlaserve.kernels.reference.sparse import read_index_keys
from mlaserve.kernels.types import IndexCache, IndexQueries, PagedPlan
from mlaserve.models import specs
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Site
from mlaserve.models.layers.rotary import shared_rotary

SELECTION = "entries"  # in `Batch.carried`: int32 [tokens, top_k] of entries' slots, as `Ops.select_top` fills it
_CANDIDATES = "candidates"  # likewise, of blocks: an entry's slot divided by the blocks' size


class EntryIndexer:
    """Whole on every rank, so that all choose alike.

    It shows "index.query", "index.weights", any "index.candidates", and as "index.key" the one that each token closes.
    Its caller multiplies `query` by the query's latent, and `head_weights` by the layer's input.
    """

    def __init__(self, build: Builder, attention: specs.WindowedAttention, site: Site) -> None:
        assert attention.compression and attention.selection and attention.indexer
        module = f"{site.module}.indexer"
        self.ops = build.ops
        self.show = site.show
        self.hooks = build.hooks
        self.spec = attention.indexer
        self.selection = attention.selection
        self.rotary = shared_rotary(build, self.spec.rope)
        self.query = Matrix(f"{module}.wq_b", self.spec.heads * self.spec.dim, attention.query_rank)
        self.head_weights = Matrix(f"{module}.weights_proj", self.spec.heads, build.config.hidden_size)
        candidates = self.selection.candidates
        self.counting = attention.compression.ratio, (candidates.size, candidates.count) if candidates else None

    def select(self, query: Tensor, weights: Tensor, batch: Batch, plans: list[PagedPlan], keys: IndexCache) -> None:
        """Leaves its choice in `batch.carried`. The step's own keys must be in the cache."""
        assert batch.carried
        carried = batch.carried.tensors
        query = query.unflatten(1, (self.spec.heads, self.spec.dim))
        queries = self.ops.index_queries(query, weights, self.spec.weight_scale, batch.positions, self.rotary, keys)
        self.show("index.query", queries.values)
        self.show("index.weights", queries.weights)
        if self.hooks.watcher:
            self.show("index.key", read_index_keys(keys, entry_slots(batch.slots.clamp(min=0), keys, batch.page_size)))

        candidates = self.selection.candidates
        carried[SELECTION] = batch.slots.new_empty(len(query), self.selection.top_k)
        if candidates and candidates.ranks:
            carried[_CANDIDATES] = batch.slots.new_empty(len(query), candidates.count)
        for plan in plans:
            if candidates and not candidates.ranks:
                self._choose(queries, *_among(carried[_CANDIDATES], candidates.size, keys, plan), carried)
            else:
                self._choose(queries, keys, _token_by_token(plan) if self.ops.deterministic else plan, carried)
        if candidates:
            self.show("index.candidates", carried[_CANDIDATES])

    def _choose(self, queries: IndexQueries, keys: IndexCache, plan: PagedPlan, carried: dict[str, Tensor]) -> None:
        """In rounds, each with room for as many scores as the page table has keys."""
        assert plan.by_token is not None
        ops = self.ops
        candidates = self.selection.candidates
        per_page = keys.data.shape[1]
        bytes_per_block = plan.block_tokens * plan.page_table.shape[1] * per_page * torch.float32.itemsize
        step = max(specs.SCORE_BYTES // bytes_per_block, 1)
        for blocks, by_token in zip(
            plan.blocks.split(step), plan.by_token.split(step * plan.block_tokens, 1), strict=True
        ):
            scores = ops.score_index(
                queries, keys, PagedPlan(plan.page_table, blocks, plan.block_tokens), self.selection.top_k
            )
            ops.select_top(
                scores, PagedPlan(plan.page_table, by_token[t.SEEN_ENTRIES], 1), per_page, carried[SELECTION]
            )
            if candidates and candidates.ranks:
                maxima = ops.block_maxima(scores, by_token[t.SEEN_ENTRIES], candidates.size)
                of_blocks = PagedPlan(plan.page_table, by_token[t.SEEN_BLOCKS], 1)
                ops.select_top(maxima, of_blocks, per_page // candidates.size, carried[_CANDIDATES])
            del scores  # or two rounds' would be held at once


def _token_by_token(plan: PagedPlan) -> PagedPlan:
    """A token then scores its own keys and no more, whatever drafts follow it."""
    assert plan.by_token is not None
    return plan._replace(blocks=plan.by_token[t.SEEN_ENTRIES], block_tokens=1)


def _among(candidates: Tensor, size: int, keys: IndexCache, plan: PagedPlan) -> tuple[IndexCache, PagedPlan]:
    """The same keys as pages of one block each, so that a token's list of candidates is its page table."""
    assert plan.by_token is not None
    by_block = IndexCache(*(part.view(-1, size, part.shape[2]) for part in keys if part is not None))
    blocks = plan.by_token[t.CANDIDATE_ENTRIES]
    return by_block, PagedPlan(candidates, blocks, 1, by_token=blocks[None])
