"""Expanded MLA over ragged batches: flash attention with a key part that all heads share.

Grid: heads by tiles of queries, as `segments.py` lays them out, by any splits of a context (`context_splits.py`).
Tile: BLOCK_M queries of one head by BLOCK_N keys. Queries and output stay in registers while the keys stream by.
Layout: a key is two tiles, the head's own part and the shared one, so that no whole key is ever written.
        An own part that is no power of two, such as GLM's 192, is two tiles itself, and not padded to the next.
Bound: the two GEMMs and the softmax between them. A `KeyMask` skips no tile: it only hides scores.
Why: tiles that every query sees whole have a loop of their own. AMD's compiler keeps the scores in the second GEMM's
     layout only if no branch lies between the two.

Two variants suit Hopper, where only the second GEMM runs beside other work, and both read shared memory. "staggered"
scores a tile ahead, so that a softmax runs beside the previous tile's second GEMM. "held_queries" keeps the queries'
last columns in registers, which leaves wide heads room for three stages of 64 keys. It has one loop for all tiles.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.context_splits import count_splits, keys_of_split, merge_context, new_parts
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, load_columns, pdl_wait, store_columns
from mlaserve.kernels.gpu.segments import count_programs, find_queries
from mlaserve.kernels.gpu.softmax import LOG2_E, online_softmax_finish, online_softmax_step
from mlaserve.kernels.gpu.sparse.mask import load_mask
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import KeyMask

_HOPPER_WIDTHS = ((128, 64, 128), (192, 64, 256))  # (nope, rope, value): DeepSeek's and GLM's


class _Keys(NamedTuple):
    """Pointers to a head's part of a segment's first key, and the strides between tokens."""

    own: tl.tensor
    shared: tl.tensor
    value: tl.tensor
    own_stride: tl.tensor
    shared_stride: tl.tensor
    value_stride: tl.tensor
    end: tl.tensor


@triton.jit
def _load_keys(base, stride, start, present, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    rows = base + tl.cast(start, tl.int64) * stride + tl.arange(0, present.shape[0]) * stride
    return load_columns(rows, present, WIDTH, PADDED)


@triton.jit
def _load_tail(keys, start, present, FIRST: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, PADDED: tl.constexpr):
    """The own part from column FIRST on, and the shared part behind it, as one tile. Both are `_aligned`."""
    offsets = tl.arange(0, present.shape[0])
    columns = tl.arange(0, PADDED)[None, :]
    own = keys.own + FIRST + tl.cast(start, tl.int64) * keys.own_stride + offsets * keys.own_stride
    shared = keys.shared - (NOPE - FIRST) + tl.cast(start, tl.int64) * keys.shared_stride + offsets * keys.shared_stride
    mask = present[:, None]
    if NOPE + ROPE - FIRST < PADDED:
        mask = mask & (columns < NOPE + ROPE - FIRST)
    # As integers, since AMD's compiler cannot choose between pointers into two tensors. That loses the alignment.
    rows = tl.where(columns < NOPE - FIRST, own.to(tl.int64)[:, None], shared.to(tl.int64)[:, None])
    return tl.load(tl.multiple_of(tl.max_contiguous(rows.to(own.dtype) + columns, (1, 8)), (16, 16)), mask, 0.0)


@triton.jit
def _in_registers(tile):
    """Triton moves a loaded left operand to shared memory, but not a product."""
    each = tl.arange(0, tile.shape[1])
    return dot(tile, (each[:, None] == each[None, :]).to(tl.float32).to(tile.dtype)).to(tile.dtype)


@triton.jit
def _score(queries, keys, start, present, NOPE: tl.constexpr, ROPE: tl.constexpr):
    """`queries` are the front and the tail, or the front, the own part's rest and the shared part."""
    front: tl.constexpr = queries[0].shape[1]
    own = _load_keys(keys.own, keys.own_stride, start, present, min(NOPE, front), front)
    if len(queries) == 2:
        tail = _load_tail(keys, start, present, min(NOPE, front), NOPE, ROPE, queries[1].shape[1])
        scores = dot(queries[0], own.T, dot(queries[1], tail.T))
    else:
        if front < NOPE:
            rest = _load_keys(keys.own + front, keys.own_stride, start, present, NOPE - front, queries[1].shape[1])
        shared = _load_keys(keys.shared, keys.shared_stride, start, present, ROPE, queries[2].shape[1])
        scores = dot(queries[0], own.T)
        if front < NOPE:
            scores = dot(queries[1], rest.T, scores)
        scores = dot(queries[2], shared.T, scores)
    return scores


@triton.jit
def _hide(scores, start, visible, whole, selection):
    """`visible` is the number of keys that each query sees, or None if all see the whole tile.

    With `whole`, the number that all see, a branch spares the tiles before it the comparison.
    """
    offsets = tl.arange(0, scores.shape[1])
    if visible is not None and (whole is None or start >= whole):
        scores = tl.where(offsets[None, :] < (visible - start)[:, None], scores, -float("inf"))
    if selection is not None:
        rows, real, words, first_position = selection
        scores = tl.where(load_mask(rows, real, words, first_position + start, offsets) != 0, scores, -float("inf"))
    return scores


@triton.jit
def _attend_tile(
    sums, queries, keys, start, visible, whole, selection, scale,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    total, row_max, row_sum = sums
    present = tl.full((BLOCK_N,), True, tl.int1) if visible is None else tl.arange(0, BLOCK_N) < keys.end - start
    if whole is not None:  # loading the values first suits a pipelined loop, but would cost AMD registers
        values = _load_keys(keys.value, keys.value_stride, start, present, VALUE, total.shape[1])
    scores = _score(queries, keys, start, present, NOPE, ROPE)
    if whole is None:
        values = _load_keys(keys.value, keys.value_stride, start, present, VALUE, total.shape[1])
    scores = _hide(scores, start, visible, whole, selection)
    weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
    return dot(weights.to(values.dtype), values, total * decay[:, None]), row_max, row_sum


@triton.jit
def _attend_scored_tile(
    sums, scores, queries, keys, start, visible, selection, scale,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """Also returns the next tile's scores."""
    total, row_max, row_sum = sums
    size: tl.constexpr = scores.shape[1]
    offsets = tl.arange(0, size)
    scores = _hide(scores, start, visible, None, selection)
    weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
    present = tl.full((size,), True, tl.int1) if visible is None else offsets < keys.end - start
    values = _load_keys(keys.value, keys.value_stride, start, present, VALUE, total.shape[1])
    scores = _score(queries, keys, start + size, offsets < keys.end - (start + size), NOPE, ROPE)
    return (dot(weights.to(values.dtype), values, total * decay[:, None]), row_max, row_sum), scores


@triton.jit(do_not_specialize=["count", "tiles", "splits", "all_tokens"], do_not_specialize_on_alignment=["starts"])
def _attend_rows(
    query, key, shared_key, value, segments, out, lse, part_out, part_lse, mask, starts, mask_words, scale,
    count, tiles, splits, all_tokens, heads, query_token, key_token, key_head, shared_token, value_token, value_head,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, CONTEXT: tl.constexpr, FRONT: tl.constexpr,
    PADDED_REST: tl.constexpr, PADDED_ROPE: tl.constexpr, PADDED_TAIL: tl.constexpr, PADDED_VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, VARIANT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    head, segment, first, tokens, first_key, key_count, corner = find_queries(
        tl.program_id(0), segments, count, tiles, BLOCK_M
    )
    if (corner >= tokens) | (head >= heads):
        return
    row = corner + tl.arange(0, BLOCK_M)
    present = row < tokens
    token = (first + row).to(tl.int64)
    query += token * query_token + head * (NOPE + ROPE)
    query_front = load_columns(query, present, min(NOPE, FRONT), FRONT)
    if VARIANT == "held_queries":
        tail = load_columns(query + min(NOPE, FRONT), present, max(NOPE - FRONT, 0) + ROPE, PADDED_TAIL)
        queries = query_front, _in_registers(tail)
    else:
        rest = load_columns(query + FRONT, present, NOPE - FRONT, PADDED_REST) if NOPE > FRONT else 0
        queries = query_front, rest, load_columns(query + NOPE, present, ROPE, PADDED_ROPE)  # type: ignore[assignment]
    skipped = 0
    if CONTEXT:
        split = tl.program_id(1)
        skipped, key_count = keys_of_split(split, splits, key_count, BLOCK_N)
        first_key += skipped
    place = (first + corner).to(tl.int64) * heads + head  # of the tile's first result
    rows = tl.arange(0, BLOCK_M) * heads
    selection = None
    if mask is not None:
        selection = mask + token * mask_words, present, mask_words, tl.load(starts + segment) + skipped

    if CONTEXT:  # go on from the earlier result, as from one key with that score and that value
        continued = present & (split == 0)
        total = load_columns(out + place * VALUE + rows * VALUE, continued, VALUE, PADDED_VALUE).to(tl.float32)
        row_max = tl.load(lse + place + rows, continued, -float("inf")) * LOG2_E
        row_sum = tl.where(row_max == -float("inf"), 0.0, 1.0)
        whole = key_count // BLOCK_N * BLOCK_N
        end = key_count
        visible = tl.full((BLOCK_M,), 0, tl.int32) + key_count
    else:
        total = tl.zeros((BLOCK_M, PADDED_VALUE), tl.float32)
        row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        whole = tl.minimum(corner, key_count) // BLOCK_N * BLOCK_N
        end = tl.minimum(corner + BLOCK_M, key_count)
        visible = tl.minimum(row + 1, key_count)
    keys = _Keys(
        key + first_key * key_token + head * key_head,
        shared_key + first_key * shared_token,
        value + first_key * value_token + head * value_head,
        key_token,
        shared_token,
        value_token,
        end,
    )
    sums = total, row_max, row_sum
    # A second loop is not pipelined: with two such loops, ptxas makes every matrix instruction wait for the one before.
    if VARIANT == "held_queries":
        for start in range(0, end, BLOCK_N):
            sums = _attend_tile(
                sums, queries, keys, start, visible, whole, selection, scale, NOPE, ROPE, VALUE, BLOCK_N
            )
    elif VARIANT == "staggered":
        scores = _score(queries, keys, 0, tl.arange(0, BLOCK_N) < end, NOPE, ROPE)
        for start in range(0, whole, BLOCK_N):
            sums, scores = _attend_scored_tile(
                sums, scores, queries, keys, start, None, selection, scale, NOPE, ROPE, VALUE
            )
        for start in tl.range(whole, end, BLOCK_N, num_stages=1):
            sums, scores = _attend_scored_tile(
                sums, scores, queries, keys, start, visible, selection, scale, NOPE, ROPE, VALUE
            )
    else:
        for start in range(0, whole, BLOCK_N):
            sums = _attend_tile(sums, queries, keys, start, None, None, selection, scale, NOPE, ROPE, VALUE, BLOCK_N)
        for start in tl.range(whole, end, BLOCK_N, num_stages=1):
            sums = _attend_tile(sums, queries, keys, start, visible, None, selection, scale, NOPE, ROPE, VALUE, BLOCK_N)
    total, row_lse = online_softmax_finish(*sums)
    tl.debug_barrier()  # every warp has read the earlier result
    result = total.to(out.dtype.element_ty)
    if CONTEXT and split > 0:
        place += (split - 1) * all_tokens * heads
        store_columns(part_out + place * VALUE + rows * VALUE, present, result, VALUE)
        tl.store(part_lse + place + rows, row_lse, present)
    else:
        store_columns(out + place * VALUE + rows * VALUE, present, result, VALUE)
        tl.store(lse + place + rows, row_lse, present)


def _aligned(*operands: Tensor) -> bool:
    """Whether all rows start at multiples of 8 elements, so of 16 bytes."""
    return all(step % 8 == 0 for x in operands for step in (x.storage_offset(), *x.stride()[:-1]))


def _suits_hopper(runtime: Runtime, query: Tensor, key: Tensor, shared_key: Tensor, value: Tensor) -> bool:
    """The copy engine wants rows that start at multiples of 16 bytes."""
    widths = key.shape[2], shared_key.shape[1], value.shape[2]
    aligned = _aligned(query, key, shared_key, value)
    return runtime.hopper and query.element_size() == 2 and widths in _HOPPER_WIDTHS and aligned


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
    front = max(padded(nope + 1) // 2, 16)
    tail = padded(max(nope - front, 0) + rope, 16)
    aligned = _aligned(key, shared_key) and nope % 8 == 0
    key_fields = {
        "bytes": query.element_size(),
        "width": sum(padded(size, 16) for size in (nope, rope, width)),
        "tokens": runtime.bucket(len(query)),
        "hopper": int(_suits_hopper(runtime, query, key, shared_key, value)),
        "rope": padded(rope, 16),  # the depth of the last dot of the scores, which limits kpack: see `miscompiles`
        "depth": front + tail,
        "aligned": int(aligned),
    }
    tiles = runtime.tuning.pick("prefill", **key_fields)
    programs, count = count_programs(len(query), len(segments), heads, tiles.block_m)
    splits = 1
    if context:  # the host does not know each segment's sizes, so it takes them as equal
        query_tiles = cdiv(len(query), len(segments) * tiles.block_m) * len(segments)
        splits = count_splits(runtime, tiles, heads * query_tiles, cdiv(len(key), len(segments)))
    parts = new_parts(out, splits) if splits > 1 else None
    masking = (*mask, mask.bits.shape[1]) if mask else (None, None, None)
    results = out, lse, *(parts or (out, lse))
    rest = segments, *results, *masking, scale * math.log2(math.e), len(segments), count, splits, len(query)
    if key_fields["hopper"] and tiles.variant == "hopper":
        from mlaserve.kernels.gpu.hopper.prefill import attend_rows, describe

        assert (tiles.num_warps, tiles.block_m, tiles.block_n * width) == (4, 128, 128 * 128)
        if len(key):
            runtime.launch(
                attend_rows, (min(programs * splits, runtime.target.processors),), tiles,
                *describe(query, key, shared_key, value, tiles.block_n), value, segments.new_zeros(1), *rest,
                HEADS=heads, KEY_HEAD=key.stride(1), VALUE_TOKEN=value.stride(0), VALUE_HEAD=value.stride(1),
                WIDTH=nope + rope, CONTEXT=context,
            )  # fmt: skip
    else:
        if tiles.variant == "held_queries" and not aligned:
            runtime.refuse(tiles, 'the variant "held_queries" is for keys in whole runs of 8 columns')
        runtime.launch(
            _attend_rows, (programs, splits), tiles, query, key, shared_key, value, *rest, heads,
            query.stride(0), *key.stride()[:2], shared_key.stride(0), *value.stride()[:2],
            NOPE=nope, ROPE=rope, VALUE=width, CONTEXT=context, FRONT=front, PADDED_REST=padded(nope - front, 16),
            PADDED_ROPE=padded(rope, 16), PADDED_TAIL=tail, PADDED_VALUE=padded(width, 16), BLOCK_M=tiles.block_m,
            BLOCK_N=tiles.block_n, VARIANT=tiles.variant,
        )  # fmt: skip
    if parts:
        merge_context(runtime, parts, out, lse)
