"""Expanded MLA on Hopper. Four warps fetch; two warpgroups of 64 queries take turns on the tensor cores.

Grid: heads by tiles of queries, as `segments.py` lays them out.
Tile: 128 queries by 128 keys, or by 64 keys for values of 256, whose output takes half of a thread's registers.
Layout: queries, and two stages of keys and values, lie in shared memory. A width of 192 is three tiles of 64.
Bound: the tensor cores. In its turn a warpgroup scores one tile of keys and weighs the previous tile's values, and
its softmax runs in the other's turn. The tiles go from last to first, so the causal diagonal comes first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from mlaserve.kernels.gpu.hopper.stages import PRODUCER_THREADS, new_barriers, release
from mlaserve.kernels.gpu.hopper.tiles import (
    barrier,
    fetch,
    load_rows,
    mma_layout,
    row_numbers,
    shared_tiles,
    store_rows,
)
from mlaserve.kernels.gpu.runtime import pdl_wait
from mlaserve.kernels.gpu.segments import find_queries
from mlaserve.kernels.gpu.softmax import online_softmax_step
from mlaserve.kernels.gpu.sparse.mask import load_mask


@gluon.jit
def _fetch_rows(tile, base, stride: gl.constexpr, start, end):
    """A constant stride puts the rows' offsets into the instructions, and there is no register to spare for them."""
    offsets = row_numbers(tile.shape[0])
    fetch(tile, base + gl.cast(start, gl.int64) * stride + offsets * stride, offsets < end - start)


@gluon.jit
def _fetch(
    buffers, key, shared_key, value, end,
    KEY_TOKEN: gl.constexpr, SHARED_TOKEN: gl.constexpr, VALUE_TOKEN: gl.constexpr,
):  # fmt: skip
    """Tile i goes to stage i % 2. Barriers 0 and 1 are the keys', 2 and 3 the values'."""
    _, _, nopes, ropes, values, full, empty, _ = buffers
    BLOCK_N: gl.constexpr = nopes.shape[1]
    PARTS: gl.constexpr = nopes.shape[0] // 2
    last = (end - 1) // BLOCK_N
    for tile in range(last + 2):
        if tile <= last:
            mbarrier.wait(empty.index(tile % 2), tile // 2 % 2 ^ 1)
            for part in gl.static_range(PARTS):
                nope = nopes.index(tile % 2 * PARTS + part)
                _fetch_rows(nope, key + part * nopes.shape[2], KEY_TOKEN, (last - tile) * BLOCK_N, end)
            _fetch_rows(ropes.index(tile % 2), shared_key, SHARED_TOKEN, (last - tile) * BLOCK_N, end)
            async_copy.mbarrier_arrive(full.index(tile % 2), increment_count=False)
        if tile > 0:
            before = tile - 1
            mbarrier.wait(empty.index(2 + before % 2), before // 2 % 2 ^ 1)
            _fetch_rows(values.index(before % 2), value, VALUE_TOKEN, (last - before) * BLOCK_N, end)
            async_copy.mbarrier_arrive(full.index(2 + before % 2), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _start_scores(buffers, tile, SIDE: gl.constexpr, layout: gl.constexpr):
    query_nopes, query_ropes, nopes, ropes, _, _, _, _ = buffers
    PARTS: gl.constexpr = nopes.shape[0] // 2
    scores = gl.full([64, nopes.shape[1]], 0, gl.float32, layout)
    for part in gl.static_range(PARTS):
        nope = nopes.index(tile % 2 * PARTS + part).permute((1, 0))
        scores = warpgroup_mma(query_nopes.index(SIDE * PARTS + part), nope, scores, use_acc=part > 0, is_async=True)
    rope = ropes.index(tile % 2).permute((1, 0))
    return warpgroup_mma(query_ropes.index(SIDE), rope, scores, is_async=True)


@gluon.jit
def _start_values(buffers, tile, weights, total, decay):
    values = buffers[4]
    full = buffers[5]
    total *= gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout))[:, None]
    mbarrier.wait(full.index(2 + tile % 2), tile // 2 % 2)
    return warpgroup_mma(weights, values.index(tile % 2), total, is_async=True)


@gluon.jit
def _attend(
    buffers, query, out, lse, mask, mask_words, first_position, scale, heads, query_token, corner, tokens, end,
    CONTEXT: gl.constexpr, MASKED: gl.constexpr, SIDE: gl.constexpr,
):  # fmt: skip
    """The pointers are at the head's part of the segment's first token."""
    query_nopes, query_ropes, nopes, _, values, full, empty, turns = buffers
    BLOCK_N: gl.constexpr = nopes.shape[1]
    PARTS: gl.constexpr = nopes.shape[0] // 2
    VALUE: gl.constexpr = values.shape[2]
    by_key: gl.constexpr = mma_layout(4, 1, BLOCK_N)
    by_value: gl.constexpr = mma_layout(4, 1, VALUE)
    operand: gl.constexpr = gl.DotOperandLayout(0, by_value, 2)
    corner = corner + 64 * SIDE
    last = (end - 1) // BLOCK_N
    row = corner + row_numbers(64)
    own = corner + gl.arange(0, 64, gl.SliceLayout(1, by_key))
    query += row.to(gl.int64) * query_token
    for part in gl.static_range(PARTS):
        fetch(query_nopes.index(SIDE * PARTS + part), query + part * nopes.shape[2], row < tokens)
    fetch(query_ropes.index(SIDE), query + PARTS * nopes.shape[2], row < tokens)
    async_copy.commit_group()
    if CONTEXT:  # go on from the earlier result, as from one key with that score and that value
        before = load_rows(out + row.to(gl.int64) * heads * VALUE, row < tokens, VALUE)
        total = gl.convert_layout(before, by_value).to(gl.float32)
        row_max = gl.load(lse + own.to(gl.int64) * heads, own < tokens, 0.0) * 1.4426950408889634
        row_sum = gl.where(row_max == -float("inf"), 0.0, gl.full_like(row_max, 1.0))
        visible = own * 0 + end
    else:
        total = gl.zeros((64, VALUE), gl.float32, by_value)
        row_max = gl.full((64,), -float("inf"), gl.float32, gl.SliceLayout(1, by_key))
        row_sum = gl.zeros_like(row_max)
        visible = gl.minimum(own + 1, end)
    async_copy.wait_group(0)
    barrier()
    mbarrier.wait(full.index(0), 0)

    scores = warpgroup_mma_wait(0, (_start_scores(buffers, 0, SIDE, by_key),))
    release(empty, 0)
    offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(0, by_key))
    scores = gl.where(offsets[None, :] < (visible - last * BLOCK_N)[:, None], scores, -float("inf"))
    if MASKED:
        mask += own * mask_words
        selected = load_mask(mask, own < tokens, mask_words, first_position + last * BLOCK_N, offsets)
        scores = gl.where(selected != 0, scores, -float("inf"))
    weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
    earlier = gl.convert_layout(weights.to(values.dtype), operand)
    mbarrier.wait(full.index(1), 0, last > 0)
    for tile in range(1, last + 1):
        mbarrier.wait(turns.index(SIDE), (tile + SIDE) % 2)
        pending = _start_scores(buffers, tile, SIDE, by_key)
        weighed = _start_values(buffers, tile - 1, earlier, total, decay)
        release(turns, 1 - SIDE)
        start = (last - tile) * BLOCK_N
        if MASKED:  # while the tensor cores work
            selected = load_mask(mask, own < tokens, mask_words, first_position + start, offsets)
        scores = warpgroup_mma_wait(1, (pending,))
        release(empty, tile % 2)
        if MASKED:
            scores = gl.where(selected != 0, scores, -float("inf"))
        if BLOCK_N < 128 and not CONTEXT:  # the diagonal crosses two tiles
            scores = gl.where(offsets[None, :] < (visible - start)[:, None], scores, -float("inf"))
        weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
        # Placed here, the wait for the next keys also keeps ptxas from moving the next line ahead of the softmax.
        mbarrier.wait(full.index((tile + 1) % 2), (tile + 1) // 2 % 2, tile < last)
        total = warpgroup_mma_wait(0, (weighed,))
        release(empty, 2 + (tile - 1) % 2)
        earlier = gl.convert_layout(weights.to(values.dtype), operand)
    total = warpgroup_mma_wait(0, (_start_values(buffers, last, earlier, total, decay),))

    if MASKED:  # a query may have selected none of these keys
        row_sum = gl.where(row_sum == 0, 1.0, row_sum)
    gl.store(lse + own.to(gl.int64) * heads, (row_max + gl.log2(row_sum)) * 0.6931471805599453, own < tokens)
    total *= gl.convert_layout(1 / row_sum, gl.SliceLayout(1, by_value))[:, None]
    store_rows(out + row.to(gl.int64) * heads * VALUE, row < tokens, total)


@gluon.jit(do_not_specialize=["count", "tiles"], do_not_specialize_on_alignment=["starts"])
def attend_rows(
    query, key, shared_key, value, segments, out, lse, mask, starts, mask_words, scale, count, tiles, heads,
    query_token, key_token: gl.constexpr, key_head, shared_token: gl.constexpr, value_token: gl.constexpr, value_head,
    NOPE: gl.constexpr, ROPE: gl.constexpr, VALUE: gl.constexpr, CONTEXT: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    gl.static_assert(BLOCK_M == 128 and BLOCK_N * VALUE == 128 * 128)
    pdl_wait(PDL)
    dtype: gl.constexpr = query.dtype.element_ty
    head, segment, first, tokens, first_key, keys, corner = find_queries(segments, count, tiles, BLOCK_M)
    if (corner >= tokens) | (head >= heads) | (keys == 0):
        return
    PART: gl.constexpr = 128 if NOPE == 128 else 64  # a tile's sides are powers of two
    buffers = (
        shared_tiles((2 * NOPE // PART, 64, PART), dtype), shared_tiles((2, 64, ROPE), dtype),
        shared_tiles((2 * NOPE // PART, BLOCK_N, PART), dtype), shared_tiles((2, BLOCK_N, ROPE), dtype),
        shared_tiles((2, BLOCK_N, VALUE), dtype),
        new_barriers(4, PRODUCER_THREADS), new_barriers(4, 2), new_barriers(2, 1),
    )  # fmt: skip
    end = keys if CONTEXT else gl.minimum(corner + BLOCK_M, keys)
    place = first.to(gl.int64) * heads + head
    query += first.to(gl.int64) * query_token + head * (NOPE + ROPE)
    out = out + place * VALUE
    lse = lse + place
    shared_key = shared_key + first_key * shared_token
    key = key + first_key * key_token + head * key_head
    value = value + first_key * value_token + head * value_head
    MASKED: gl.constexpr = mask is not None
    own_mask = mask + first.to(gl.int64) * mask_words if MASKED else segments  # a partition takes no None
    words = mask_words if MASKED else 0
    first_position = gl.load(starts + segment) if MASKED else 0
    gl.warp_specialize(
        [
            (_attend, (buffers, query, out, lse, own_mask, words, first_position, scale, heads, query_token,
                       corner, tokens, end, CONTEXT, MASKED, 0)),
            (_attend, (buffers, query, out, lse, own_mask, words, first_position, scale, heads, query_token,
                       corner, tokens, end, CONTEXT, MASKED, 1)),
            (_fetch, (buffers, key, shared_key, value, end, key_token, shared_token, value_token)),
        ],
        [4, 4], [232, 40],
    )  # fmt: skip
