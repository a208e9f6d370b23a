"""Routing: from the router's partial GEMMs to expert ids and weights.

Grid:   a program a token.
Tile:   all of its logits as [groups, experts of a group], in one warp's registers.
Layout: `parts` is float32 [split-K parts, tokens, experts]; ids and weights are [tokens, top_k + always].
Bound:  latency: TOP_K rounds of reductions, each of which waits for the one before.
Why:    within one warp a reduction needs neither shared memory nor a barrier.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.matmul import MAX_SPLIT_K, split_k_partials, sum_split_k
from mlaserve.kernels.gpu.runtime import Runtime, ordered_bits, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import HashedChoice, Routing, Weight


@triton.jit
def _softplus(x):
    """Far below 0, 1 + exp(x) would lose the digits that count."""
    small = tl.exp(x)
    return tl.where(x > 20, x, tl.where(x < -5, small * (1 - small / 2), tl.log(1 + small)))


@triton.jit(do_not_specialize=["split_k", "section"], do_not_specialize_on_alignment=["valid", "token_ids"])
def _route(
    parts, bias, valid, ids, weights, split_k, section, scaling, hash_table, token_ids, vocabulary,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ALWAYS: tl.constexpr, SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SPLIT_K: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, PADDED_SIZE: tl.constexpr, PADDED_CHOICES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    size: tl.constexpr = EXPERTS // GROUPS
    group = tl.arange(0, PADDED_GROUPS)
    member = tl.arange(0, PADDED_SIZE)[None, :]
    expert = group[:, None] * size + member
    exists = (group[:, None] < GROUPS) & (member < size)
    favour = 0.0 if bias is None else tl.load(bias + expert, exists, 0.0)
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    real = tl.program_id(0) % section < tl.load(valid + tl.program_id(0) // section)
    logits = sum_split_k(parts + token * EXPERTS + expert, exists, split_k, tl.num_programs(0) * EXPERTS, SPLIT_K)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(_softplus(logits))
    else:
        logits = tl.where(exists, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merit = scores + favour
    merit = tl.where(exists, tl.where(merit == merit, merit, 0.0), -float("inf"))  # a NaN still gets real ids
    if TOP_GROUPS < GROUPS:
        worth = tl.max(merit, 1)
        if SCORING == "sigmoid" and size > 1:
            best = tl.min(tl.where(merit == worth[:, None], member, PADDED_SIZE), 1)
            worth += tl.max(tl.where(member == best[:, None], -float("inf"), merit), 1)
        better = worth[None, :] > worth[:, None]
        wins_tie = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
        ahead = better | wins_tie
        merit = tl.where((tl.sum(ahead.to(tl.int32), 1) < TOP_GROUPS)[:, None], merit, -float("inf"))

    # Integer reductions are single instructions, where float ones are chains of shuffles.
    flat: tl.constexpr = PADDED_GROUPS * PADDED_SIZE
    keys = tl.reshape(ordered_bits(merit), (flat,))
    expert = tl.reshape(tl.where(exists, expert, EXPERTS), (flat,))
    bits = tl.reshape(scores.to(tl.int32, bitcast=True), (flat,))
    choice = tl.arange(0, PADDED_CHOICES)
    chosen = EXPERTS + choice - TOP_K
    shares = tl.zeros((PADDED_CHOICES,), tl.float32)
    if hash_table is not None:
        token_id = tl.minimum(tl.maximum(tl.load(token_ids + token), 0), vocabulary - 1)
        listed = tl.load(hash_table + token_id * TOP_K + choice, choice < TOP_K, 0)
    for rank in range(TOP_K):  # not unrolled: fetching the instructions would take longer than running them
        if hash_table is None:
            winner = tl.min(tl.where(keys == tl.max(keys), expert, EXPERTS))
        else:
            winner = tl.sum(tl.where(choice == rank, listed, 0))
        score = tl.sum(tl.where(expert == winner, bits, 0)).to(tl.float32, bitcast=True)
        keys = tl.where(expert == winner, -(2**31), keys)
        chosen = tl.where(choice == rank, winner, chosen)
        shares = tl.where(choice == rank, score, shares)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    shares = tl.where(choice < TOP_K, shares * scaling, 1.0)
    offsets = token * (TOP_K + ALWAYS) + choice
    tl.store(ids + offsets, tl.where(real, chosen, -1), choice < TOP_K + ALWAYS)
    tl.store(weights + offsets, tl.where(real, shares, 0.0), choice < TOP_K + ALWAYS)


def route(
    runtime: Runtime,
    x: Tensor,
    router: Weight,
    bias: Tensor | None,
    routing: Routing,
    valid: Tensor,
    hashed: HashedChoice | None = None,
) -> tuple[Tensor, Tensor]:
    parts = split_k_partials(runtime, x, router)
    shape = len(x), routing.top_k + routing.always
    ids = runtime.new_indices(valid, *shape)
    weights = x.new_empty(shape, dtype=torch.float32)
    runtime.launch(
        _route, (len(x),), Tiles(num_warps=1), parts, bias, valid, ids, weights, len(parts), len(x) // len(valid),
        routing.scaling, *(hashed or (None, None)), hashed and len(hashed.table),
        EXPERTS=router.rows, TOP_K=routing.top_k, ALWAYS=routing.always,
        SCORING=routing.scoring, RENORMALIZE=routing.renormalize, GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups, SPLIT_K=MAX_SPLIT_K if len(parts) > 1 else 1,
        PADDED_GROUPS=padded(routing.groups), PADDED_SIZE=padded(router.rows // routing.groups),
        PADDED_CHOICES=padded(shape[1]),
    )  # fmt: skip
    return ids, weights
