"""The operations that a model is made of. This class is the PyTorch reference; `gpu.ops.GpuOps` overrides it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mlaserve.kernels.packing import decoded
from mlaserve.kernels.reference import (
    attention,
    balancing,
    blocks,
    cache,
    compressed,
    dense,
    kda,
    moe,
    ngrams,
    partials,
    pooled,
    rings,
    sampling,
    sparse,
    step,
    streams,
)
from mlaserve.kernels.types import Weight


class Ops:
    """Shapes and contracts stand with the reference functions. Results in padding rows are undefined."""

    embed = staticmethod(dense.embed)
    add = staticmethod(dense.add)
    add_rmsnorm = staticmethod(dense.add_rmsnorm)
    mix_streams = staticmethod(streams.mix_streams)
    mix_blocks = staticmethod(blocks.mix_blocks)
    matmul = staticmethod(dense.matmul)

    rotate = staticmethod(cache.rotate)
    store_latent = staticmethod(cache.store_latent)
    store_grouped = staticmethod(cache.store_grouped)
    read_cache = staticmethod(cache.read_cache)

    absorb_query = staticmethod(attention.absorb_query)
    plan_paged = staticmethod(attention.plan_paged)
    paged_attention = staticmethod(attention.paged_attention)
    expand_values = staticmethod(attention.expand_values)
    prefill_attention = staticmethod(attention.prefill_attention)
    pack_partials = staticmethod(partials.pack_partials)
    merge_partials = staticmethod(partials.merge_partials)

    store_index = staticmethod(sparse.store_index)
    score_index = staticmethod(sparse.score_index)
    select_top = staticmethod(sparse.select_top)
    sparse_attention = staticmethod(sparse.sparse_attention)
    pool_keys = staticmethod(pooled.pool_keys)
    list_tokens = staticmethod(pooled.list_tokens)
    gate = staticmethod(sparse.gate)

    normalize_latents = staticmethod(compressed.normalize_latents)
    pool_entries = staticmethod(compressed.pool_entries)
    index_queries = staticmethod(compressed.index_queries)
    plan_entries = staticmethod(compressed.plan_entries)
    block_maxima = staticmethod(compressed.block_maxima)
    window_attention = staticmethod(compressed.window_attention)
    grouped_matmul = staticmethod(compressed.grouped_matmul)
    keep_rows = staticmethod(rings.keep_rows)

    plan_sequences = staticmethod(kda.plan_sequences)
    short_conv = staticmethod(kda.short_conv)
    kda_prefill = staticmethod(kda.kda_prefill)
    kda_decode = staticmethod(kda.kda_decode)
    gated_norm = staticmethod(kda.gated_norm)

    hash_ngrams = staticmethod(ngrams.hash_ngrams)
    read_rows = staticmethod(ngrams.read_rows)
    add_memory = staticmethod(ngrams.add_memory)

    route = staticmethod(moe.route)
    assign_slots = staticmethod(balancing.assign_slots)
    experts = staticmethod(moe.experts)

    gather = staticmethod(step.gather)
    sample = staticmethod(sampling.sample)
    commit = staticmethod(step.commit)

    fp8_dtype = torch.float8_e4m3fn
    deterministic = False  # a token's results are the same bits whatever shares its batch

    def prepare(self, weight: Weight, dtype: torch.dtype) -> Weight:
        """Turn a weight as stored into what these operations multiply best. May consume its tensors."""
        return decoded(weight, dtype)

    def prompt_block_tokens(self, group: int) -> int:
        """How many prompt tokens to put in a paged-attention block, given the query heads per KV head."""
        return 256

    def on_side_stream(self, work: Callable[[], Tensor], rows: Tensor) -> Callable[[], Tensor]:
        """`work` on `rows` may run beside the operations that follow, until the returned function is called for it."""
        return work

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside, operations only get ready for the calls that they see, and their results are undefined."""
        yield
