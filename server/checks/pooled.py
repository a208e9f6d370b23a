"""An indexer that chooses blocks of tokens: its calls against the reference, and its choice written plainly."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.pooled import closers, pooled_keys
from mlaserve.kernels.reference.sparse import quantize_vectors, read_index_keys
from mlaserve.kernels.types import IndexCache, KeyPooling, TokenPlaces
from mlaserve.models.hybrid_specs import PooledLatentAttention
from mlaserve.server.checks.calls import Outcome, Run, SlotGuard, beyond, finite_rows, row_batches
from mlaserve.server.checks.deviation import exactly, measure, rounding_tolerance, worst
from mlaserve.server.checks.reference import Reference, fp8_rounded
from mlaserve.server.checks.selection import index_scores, visible_keys, wrong_lists


def pool_keys(
    run: Run, rows: Tensor, ring: Tensor, places: TokenPlaces, pooling: KeyPooling, cache: IndexCache
) -> Outcome:
    """If no token closes a block, the next call of the same shapes is compared instead."""
    size = len(pooling.position_bias)
    closing = closers(places, size)
    slots = torch.full_like(places.slots, -1).index_put_((closing,), places.slots[closing] // size)
    guard = SlotGuard(cache.data, slots)
    run(rows, ring, places, pooling, cache)
    deviations = []
    for tokens in row_batches(guard.written_once & finite_rows(rows), 4 * size * rows.shape[1]):
        wanted = pooled_keys(rows, ring, places, pooling, tokens)
        values, scales = quantize_vectors(wanted, cache.data.dtype)
        got = beyond(values.float() * scales, read_index_keys(cache, slots[tokens].long()), wanted)
        deviations.append(measure(got, wanted, rounding_tolerance(torch.float32)))
    return None, worst(*deviations, exactly(guard.intact())) if deviations else None


def list_tokens(
    run: Run, chosen: Tensor, places: TokenPlaces, page_table: Tensor, page_size: int, size: int
) -> Outcome:
    out = run(chosen, places, page_table, page_size, size)
    right = []
    for rows in row_batches(places.rows >= 0, 8 * out.shape[1]):
        some = TokenPlaces(places.positions[rows], places.slots[rows], places.rows[rows], places.state_slots)
        right.append(torch.equal(out[rows], Ops.list_tokens(chosen[rows], some, page_table, page_size, size)))
    return out, exactly(all(right)) if right else None


def plain_block_scores(spec: PooledLatentAttention, reference: Reference, mixer: str, x: Tensor) -> Tensor:
    """[2, queries, blocks] of the mixer's input [2, tokens, hidden]."""
    indexer = spec.indexer
    assert indexer
    module = f"{mixer}.indexer"
    latent = reference.norm(f"{mixer}.q_a_layernorm", reference.linear(f"{mixer}.q_a_proj", x), spec.norm_eps)
    query = reference.linear(f"{module}.wq_b", latent).unflatten(2, (indexer.heads, indexer.dim))
    in_blocks = x[:, : x.shape[1] // spec.block * spec.block].unflatten(1, (-1, spec.block))
    gain, bias = (reference.tensor(f"{module}.k_norm.{name}") for name in ("weight", "bias"))
    keys = F.layer_norm(reference.linear(f"{module}.wk", in_blocks), gain.shape, gain, bias, indexer.norm_eps)
    gates = reference.linear(f"{module}.index_kpool_compress_gate", in_blocks)
    keys = (keys * (gates + reference.tensor(f"{module}.index_kpool_compress_ape")).softmax(2)).sum(2)
    if reference.prefers_fp8:
        query[1] = fp8_rounded(query[1])
        keys[1] = fp8_rounded(keys[1])
    return index_scores(query, keys, reference.linear(f"{module}.weights_proj", x) * indexer.weight_scale, spec.block)


def wrong_token_lists(spec: PooledLatentAttention, seen: Tensor, scores: Tensor) -> Tensor:
    """bool [queries]: whether a row of `seen` is other than the best whole blocks and the open one."""
    tokens = len(seen)
    complete = visible_keys(tokens, spec.block, seen.device)
    chosen = seen[:, spec.block - 1 :: spec.block]

    def by_token(blocks: Tensor) -> Tensor:
        return F.pad(blocks.repeat_interleave(spec.block, 1), (0, tokens % spec.block))

    wanted = by_token(chosen) | (torch.ones_like(seen).tril() & ~by_token(complete))
    wrong = (seen != wanted).any(1)
    return wrong | wrong_lists(chosen, spec.top_k // spec.block, scores, complete) if chosen.numel() else wrong
