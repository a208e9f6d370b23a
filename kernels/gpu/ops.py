"""The operations of `Ops` on Triton kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.formats import UNQUANTIZED
from mlaserve.kernels.gpu import (
    absorb,
    balancing,
    blocks,
    cache,
    experts,
    matmul,
    ngrams,
    norm,
    paged,
    partials,
    prefill,
    rings,
    router,
    sampling,
    step,
    streams,
)
from mlaserve.kernels.gpu.compressed import entries, output, selection
from mlaserve.kernels.gpu.compressed.attention import window_attention
from mlaserve.kernels.gpu.gemm import fits_hopper
from mlaserve.kernels.gpu.kda.conv import short_conv
from mlaserve.kernels.gpu.kda.decode import kda_decode
from mlaserve.kernels.gpu.kda.norm import gated_norm
from mlaserve.kernels.gpu.kda.prefill import kda_prefill
from mlaserve.kernels.gpu.kda.sequences import plan_sequences
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.gpu.sparse import attention, keys, pooled, scores, top_k
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.packing import shuffle, to_fnuz
from mlaserve.kernels.types import Weight

_KERNELS = (
    norm.embed,
    norm.add,
    norm.add_rmsnorm,
    matmul.matmul,
    cache.rotate,
    cache.store_latent,
    cache.store_grouped,
    absorb.absorb_query,
    absorb.expand_values,
    paged.plan_paged,
    paged.paged_attention,
    prefill.prefill_attention,
    partials.pack_partials,
    partials.merge_partials,
    keys.store_index,
    scores.score_index,
    top_k.select_top,
    attention.sparse_attention,
    pooled.pool_keys,
    pooled.list_tokens,
    attention.gate,
    entries.normalize_latents,
    entries.pool_entries,
    selection.index_queries,
    selection.plan_entries,
    selection.block_maxima,
    window_attention,
    output.grouped_matmul,
    rings.keep_rows,
    ngrams.hash_ngrams,
    ngrams.read_rows,
    ngrams.add_memory,
    streams.mix_streams,
    blocks.mix_blocks,
    plan_sequences,
    short_conv,
    kda_prefill,
    kda_decode,
    gated_norm,
    router.route,
    balancing.assign_slots,
    experts.experts,
    step.gather,
    step.commit,
    sampling.sample,
)
_SHUFFLE_BYTES = 2**27  # at a time, which bounds the temporaries
_PROMPT_BLOCK_ROWS = 64
_MOST_SIDE_STREAM_ROWS = 256  # more fill the chip by themselves


def _in_whole_words(by_group: Tensor) -> Tensor:
    """With rows that start at 32-bit words and end in zeros, which is how `nibbles.load_groups` reads them."""
    groups = by_group.shape[2]
    if groups % 4 == 0 and by_group.is_contiguous():
        return by_group
    return F.pad(by_group, (0, -groups % 4)).contiguous()[..., :groups]


class GpuOps(Ops):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.fp8_dtype = runtime.target.fp8_dtype
        self.deterministic = runtime.deterministic
        for function in _KERNELS:  # each has its reference's name and signature, after the runtime
            setattr(self, function.__name__, partial(function, runtime))

    def prepare(self, weight: Weight, dtype: torch.dtype) -> Weight:
        if weight.format.bits == 4:
            return self._prepare_nibbles(weight, dtype)
        if weight.format.bits == 8 and self.fp8_dtype == torch.float8_e4m3fnuz:
            return to_fnuz(weight)
        return weight

    def _prepare_nibbles(self, weight: Weight, dtype: torch.dtype) -> Weight:
        runtime = self.runtime
        scale = weight.scale
        assert scale is not None
        if fits_hopper(runtime, weight, dtype):  # a tile's scales are then a few long runs, not many short ones
            weight = replace(weight, scale=scale.mT.contiguous().mT)
        else:
            zero_points = None if weight.zero_points is None else _in_whole_words(weight.zero_points)
            weight = replace(weight, scale=_in_whole_words(scale), zero_points=zero_points)
        if weight.activations.bits == 4 and runtime.target.native_mxfp4 and not runtime.tuning.generic:
            return weight
        if weight.data.numel() and not weight.data.is_meta:
            for rows in weight.data.flatten(0, 1).split(max(_SHUFFLE_BYTES // weight.data.shape[2], 1)):
                rows.copy_(shuffle(rows))
        return replace(weight, shuffled=True, activations=UNQUANTIZED)

    def prompt_block_tokens(self, group: int) -> int:
        return 1 if self.deterministic else max(_PROMPT_BLOCK_ROWS // group, 1)

    def on_side_stream(self, work: Callable[[], Tensor], rows: Tensor) -> Callable[[], Tensor]:
        """The second stream's memory is reused only by that stream, and each use of it first waits for the main one."""
        if not (self.wants_second_stream(rows) and rows.is_cuda):
            return work
        main = torch.cuda.current_stream()
        second = self._second_stream
        second.wait_stream(main)
        with torch.cuda.stream(second):
            result = work()

        def join() -> Tensor:
            main.wait_stream(second)
            return result

        return join

    def wants_second_stream(self, rows: Tensor) -> bool:
        runtime = self.runtime
        if len(rows) > _MOST_SIDE_STREAM_ROWS or runtime.tuning.generic:
            return False
        if runtime.target.second_stream == "tuned":
            tiles = runtime.tuning.pick("shared_expert", tokens=runtime.bucket(len(rows)), hidden=rows.shape[1])
            return tiles.variant == "second_stream"
        return runtime.target.second_stream == "always"

    @cached_property
    def _second_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)  # from another pool than the streams that capture graphs

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self.runtime.compiling():
            yield
