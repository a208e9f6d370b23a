"""The comparison for each operation of `Ops`, and those of the element-wise ones. `calls.py` has their contract."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.dense import rmsnorm
from mlaserve.kernels.types import Activations, BlockMixing, StreamMixing, Streams, Weight
from mlaserve.server.checks import (
    attention,
    balancing,
    compressed,
    gemms,
    kda,
    ngrams,
    partials,
    pooled,
    sparse,
    tokens,
)
from mlaserve.server.checks.calls import Outcome, Run, finite_rows, row_batches
from mlaserve.server.checks.deviation import ROUTER_TOLERANCE, exactly, measure, rounding_tolerance, worst


def embed(run: Run, ids: Tensor, table: Tensor, first: int, scale: float) -> Outcome:
    """A token whose embedding is stored as NaN is the sentinel's business: it harms only requests that hold it."""
    ids[0] = first + len(table) - 1  # the highest address
    out = run(ids, table, first, scale)
    wanted = Ops.embed(ids, table, first, scale)
    batches = row_batches(finite_rows(wanted), table.shape[1])
    return out, worst(*(measure(out[rows], wanted[rows], rounding_tolerance(out.dtype)) for rows in batches))


def add(run: Run, x: Tensor, other: Tensor) -> Outcome:
    before = x.clone()
    out = run(x, other)
    deviations = []
    for rows in row_batches(finite_rows(before) & finite_rows(other), x.shape[1]):
        deviations.append(measure(out[rows], before[rows].float() + other[rows], rounding_tolerance(out.dtype)))
    return out, worst(*deviations)


def add_rmsnorm(
    run: Run,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scale: float = 1.0,
    feeds: Weight | None = None,
) -> Outcome:
    """What it quantizes on the way is checked with the GEMM that reads it."""
    normed, total = out = run(x, residual, weight, eps, scale, feeds)
    real = finite_rows(x) if residual is None else finite_rows(x) & finite_rows(residual)
    tolerance = rounding_tolerance(x.dtype)
    deviations = []
    for rows in row_batches(real, x.shape[1]):
        wanted = x[rows].float() if residual is None else residual[rows].float() + scale * x[rows].float()
        deviations.append(measure(total[rows], wanted, tolerance))
        deviations.append(measure(normed.values[rows], rmsnorm(wanted, weight, eps), tolerance))
    return out, worst(*deviations)


def mix_streams(
    run: Run, update: Tensor, streams: Streams | None, mixing: StreamMixing, gain: Tensor, feeds: Weight | None = None
) -> Outcome:
    """The weights and the input are judged on the kernel's own streams, since those are rounded."""
    normed, new = out = run(update, streams, mixing, gain, feeds)
    real = finite_rows(update) if streams is None else finite_rows(update) & finite_rows(streams.values)
    tolerance = rounding_tolerance(update.dtype)
    deviations = []
    for rows in row_batches(real, 2 * mixing.streams * new.values.shape[1]):
        before = streams and Streams(streams.values[rows], streams.weights[rows])
        joined = Ops.mix_streams(update[rows], before, mixing, gain)[1].values
        deviations.append(measure(new.values[rows], joined.float(), tolerance))
        wanted, wanted_new = Ops.mix_streams(new.values[rows], before, mixing, gain)
        deviations.append(measure(normed.values[rows], wanted.values.float(), tolerance))
        deviations.append(measure(new.weights[rows], wanted_new.weights, ROUTER_TOLERANCE))
    return out, worst(*deviations)


def mix_blocks(
    run: Run, x: Tensor, residual: Tensor | None, blocks: Tensor, mixing: BlockMixing, feeds: Weight | None = None
) -> Outcome:
    """The mean is judged on the kernel's own sum, since that is rounded."""
    normed, total = out = run(x, residual, blocks, mixing, feeds)
    real = finite_rows(x) if residual is None else finite_rows(x) & finite_rows(residual)
    tolerance = rounding_tolerance(x.dtype)
    deviations = []
    for rows in row_batches(real & finite_rows(blocks[:, : mixing.filled]), 4 * blocks[0].numel()):
        wanted = x[rows].float() if residual is None else residual[rows].float() + x[rows]
        deviations.append(measure(total[rows], wanted, tolerance))
        mean = Ops.mix_blocks(total[rows].float(), None, blocks[rows].float(), mixing)[0].values
        deviations.append(measure(normed.values[rows], mean, tolerance))
        if mixing.closes:
            deviations.append(exactly(torch.equal(blocks[rows, mixing.filled], total[rows])))
    return out, worst(*deviations)


# A plan is checked through the attention that follows it, `read_cache` is the reference's own, and the last two
# compute nothing. A model that calls any other operation needs a comparison for it.
UNCOMPARED = ("plan_paged", "read_cache", "prompt_block_tokens", "on_side_stream")
COMPARISONS: dict[str, Callable[..., Outcome]] = {
    "embed": embed,
    "add": add,
    "add_rmsnorm": add_rmsnorm,
    "mix_streams": mix_streams,
    "mix_blocks": mix_blocks,
    "matmul": gemms.matmul,
    "route": gemms.route,
    "assign_slots": balancing.assign_slots,
    "experts": gemms.experts,
    "rotate": attention.rotate,
    "store_latent": attention.store_latent,
    "store_grouped": attention.store_grouped,
    "absorb_query": attention.absorb_query,
    "paged_attention": attention.paged_attention,
    "expand_values": attention.expand_values,
    "prefill_attention": attention.prefill_attention,
    "pack_partials": partials.pack_partials,
    "merge_partials": partials.merge_partials,
    "store_index": sparse.store_index,
    "score_index": sparse.score_index,
    "select_top": sparse.select_top,
    "sparse_attention": sparse.sparse_attention,
    "pool_keys": pooled.pool_keys,
    "list_tokens": pooled.list_tokens,
    "gate": sparse.gate,
    "normalize_latents": compressed.normalize_latents,
    "pool_entries": compressed.pool_entries,
    "index_queries": compressed.index_queries,
    "plan_entries": compressed.plan_entries,
    "block_maxima": compressed.block_maxima,
    "window_attention": compressed.window_attention,
    "keep_rows": compressed.keep_rows,
    "grouped_matmul": gemms.grouped_matmul,
    "plan_sequences": kda.plan_sequences,
    "short_conv": kda.short_conv,
    "kda_prefill": kda.kda_prefill,
    "kda_decode": kda.kda_decode,
    "gated_norm": kda.gated_norm,
    "hash_ngrams": ngrams.hash_ngrams,
    "read_rows": ngrams.read_rows,
    "add_memory": ngrams.add_memory,
    "gather": tokens.gather,
    "sample": tokens.sample,
    "commit": tokens.commit,
}
# The positions of the tensors that an operation may write. It must leave its other ones as they are.
WRITTEN: dict[str, tuple[int, ...]] = {
    "add": (0,),
    "rotate": (0,),
    "store_latent": (0,),
    "store_grouped": (0,),
    "expand_values": (2,),
    "paged_attention": (4, 5),
    "prefill_attention": (6, 7),
    "merge_partials": (1,),
    "store_index": (1,),
    "select_top": (3, 4),
    "sparse_attention": (6,),
    "gate": (0,),
    "pool_entries": (7,),
    "mix_blocks": (2,),
    "short_conv": (2, 4),
    "kda_prefill": (4,),
    "kda_decode": (4,),
}
# And those of the rings that it only reads. They are whole pools, which are too large to sum for every call.
_RINGS = {"pool_keys": (1,), "pool_entries": (1,), "window_attention": (2,), "hash_ngrams": (1,)}


def compare(name: str, run: Run, *arguments: Any) -> Outcome:
    """The references read the inputs after the kernel has run, so those must not have changed."""
    intact = []

    def guarded(*given: Any) -> Any:
        inputs = [x.values if isinstance(x, Activations) else x for x in given]
        left_out = *WRITTEN.get(name, ()), *_RINGS.get(name, ())
        inputs = [x for at, x in enumerate(inputs) if isinstance(x, Tensor) and at not in left_out]
        before = _checksums(inputs)
        result = run(*given)
        intact.append(torch.equal(before, _checksums(inputs)))
        return result

    result, deviation = COMPARISONS[name](guarded, *arguments)
    return result, deviation if all(intact) else exactly(False)


def _checksums(tensors: list[Tensor]) -> Tensor:
    sums = [tensor.nansum(dtype=torch.float32) for tensor in tensors]
    return torch.stack(sums).view(torch.int32) if sums else torch.zeros(0)
