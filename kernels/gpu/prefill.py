"""Expanded MLA over ragged batches: flash attention with a key part that all heads share.

Grid: heads by tiles of queries, as `segments.py` lays them out.
Tile: BLOCK_M queries of one head by BLOCK_N keys. Queries and output stay in registers while the keys stream by.
Layout: a key is two tiles, the head's own part and the shared one, so that no whole key is ever written.
Bound: the two GEMMs and the softmax between them. A `KeyMask` skips no tile: it only hides scores.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, dot, load_columns, pdl_wait, store_columns
from mlaserve.kernels.gpu.segments import count_programs, find_queries
from mlaserve.kernels.gpu.softmax import online_softmax_finish, online_softmax_step
from mlaserve.kernels.gpu.sparse.mask import load_mask
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import KeyMask

_HOPPER_WIDTHS = ((128, 64, 128), (192, 64, 256))  # (nope, rope, value): DeepSeek's and GLM's


@triton.jit
def _load_keys(base, stride, start, end, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK_N: tl.constexpr):
    offsets = tl.arange(0, BLOCK_N)
    return load_columns(
        base + tl.cast(start, tl.int64) * stride + offsets * stride, offsets < end - start, WIDTH, PADDED
    )


@triton.jit(do_not_specialize=["count", "tiles"], do_not_specialize_on_alignment=["starts"])
def _attend_rows(
    query, key, shared_key, value, segments, out, lse, mask, starts, mask_words, scale, count, tiles, heads,
    query_token, key_token, key_head, shared_token, value_token, value_head,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, CONTEXT: tl.constexpr, PADDED_NOPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr, PADDED_VALUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    head, segment, first, tokens, first_key, keys, corner = find_queries(segments, count, tiles, BLOCK_M)
    if (corner >= tokens) | (head >= heads):
        return
    row = corner + tl.arange(0, BLOCK_M)
    present = row < tokens
    token = (first + row).to(tl.int64)
    query += token * query_token + head * (NOPE + ROPE)
    query_nope = load_columns(query, present, NOPE, PADDED_NOPE)
    query_rope = load_columns(query + NOPE, present, ROPE, PADDED_ROPE)
    key += first_key * key_token + head * key_head
    shared_key += first_key * shared_token
    value += first_key * value_token + head * value_head
    out = out + (token * heads + head) * VALUE
    lse = lse + token * heads + head
    if mask is not None:
        mask += token * mask_words
        first_position = tl.load(starts + segment)

    if CONTEXT:  # go on from the earlier result, as from one key with that score and that value
        total = load_columns(out, present, VALUE, PADDED_VALUE).to(tl.float32)
        row_max = tl.load(lse, present, 0.0) * 1.4426950408889634
        row_sum = tl.where(row_max == -float("inf"), 0.0, 1.0)
        whole = keys // BLOCK_N * BLOCK_N
        end = keys
        visible = tl.full((BLOCK_M,), 0, tl.int32) + keys
    else:
        total = tl.zeros((BLOCK_M, PADDED_VALUE), tl.float32)
        row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        whole = tl.minimum(corner, keys) // BLOCK_N * BLOCK_N
        end = tl.minimum(corner + BLOCK_M, keys)
        visible = tl.minimum(row + 1, keys)
    for start in range(0, end, BLOCK_N):
        scores = dot(query_nope, _load_keys(key, key_token, start, end, NOPE, PADDED_NOPE, BLOCK_N).T)
        scores = dot(query_rope, _load_keys(shared_key, shared_token, start, end, ROPE, PADDED_ROPE, BLOCK_N).T, scores)
        values = _load_keys(value, value_token, start, end, VALUE, PADDED_VALUE, BLOCK_N)
        if start >= whole:  # before it, every query sees every key
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < (visible - start)[:, None], scores, -float("inf"))
        if mask is not None:
            selected = load_mask(mask, present, mask_words, first_position + start, tl.arange(0, BLOCK_N))
            scores = tl.where(selected != 0, scores, -float("inf"))
        weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
        total = dot(weights.to(values.dtype), values, total * decay[:, None])
    total, row_lse = online_softmax_finish(total, row_max, row_sum)
    tl.debug_barrier()  # every warp has read the earlier result
    store_columns(out, present, total.to(query_nope.dtype), VALUE)
    tl.store(lse, row_lse, present)


def prefill_attention(
    runtime: Runtime,
    query: Tensor,
    key: Tensor,
    shared_key: Tensor,
    value: Tensor,
    segments: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
    context: bool,
    mask: KeyMask | None = None,
) -> None:
    assert query.stride(1) == query.shape[2] and out.is_contiguous() and lse.is_contiguous()
    heads = query.shape[1]
    nope = key.shape[2]
    rope = shared_key.shape[1]
    width = value.shape[2]
    sizes = [padded(size, 16) for size in (nope, rope, width)]
    usual = runtime.hopper and query.element_size() == 2 and (nope, rope, width) in _HOPPER_WIDTHS
    key_fields = {
        "bytes": query.element_size(),
        "width": sum(sizes),
        "tokens": runtime.bucket(len(query)),
        "hopper": int(usual),
        "rope": sizes[1],  # the depth of the second dot, which limits kpack: see `miscompiles`
    }
    tiles = runtime.tuning.pick("prefill", **key_fields)
    programs, count = count_programs(len(query), len(segments), heads, tiles.block_m)
    kernel = _attend_rows
    padding: dict[str, Any] = dict(zip(("PADDED_NOPE", "PADDED_ROPE", "PADDED_VALUE"), sizes, strict=True))
    if usual and tiles.variant == "hopper":
        from mlaserve.kernels.gpu.hopper.prefill import attend_rows

        assert tiles.num_warps == 4
        kernel = attend_rows
        padding = {}
    masking = (*mask, mask.bits.shape[1]) if mask else (None, None, None)
    runtime.launch(
        kernel, (programs,), tiles,
        query, key, shared_key, value, segments, out, lse, *masking,
        scale * math.log2(math.e), len(segments), count, heads,
        query.stride(0), *key.stride()[:2], shared_key.stride(0), *value.stride()[:2],
        NOPE=nope, ROPE=rope, VALUE=width, CONTEXT=context, BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, **padding,
    )  # fmt: skip
