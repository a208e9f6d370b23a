"""Expanded MLA on Hopper. A producer drives the copy engine; two warpgroups take turns on the tensor cores.

Grid: a program a processor. Each draws items, a head's tile of queries, in the order that `segments.py` lays out.
A context's splits follow one another.
Tile: 128 queries by 128 keys, or by 64 keys for values of 256, whose output takes half of a thread's registers.
Layout: queries, and two stages of keys and values, lie in shared memory. Queries and keys are in parts of 64 columns.
Some of the queries' parts are also held in registers.
Bound: the tensor cores. In its turn a warpgroup scores one tile of keys and weighs the previous tile's values, and
its softmax runs in the other's turn. The tiles go from last to first, so the causal diagonal comes first.
Why: the next item's queries and keys arrive while this one's output is written.

The copy engine reads whole tiles, past a segment's end. Such scores are masked, but a NaN among such values would
survive a weight of 0. So a partial tile of values is copied by the producer's threads.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mlaserve.kernels.gpu.context_splits import keys_of_split
from mlaserve.kernels.gpu.hopper.stages import CONSUMERS, new_barriers, release
from mlaserve.kernels.gpu.hopper.tiles import (
    barrier,
    copy_described,
    describe_heads,
    fetch,
    load_rows,
    mma_layout,
    row_numbers,
    shared_tiles,
    store_rows,
)
from mlaserve.kernels.gpu.runtime import pdl_wait
from mlaserve.kernels.gpu.segments import find_queries
from mlaserve.kernels.gpu.softmax import LOG2_E, online_softmax_step
from mlaserve.kernels.gpu.sparse.mask import load_mask

_PART = gl.constexpr(64)  # columns, and also a warpgroup's queries
_SLACK = gl.constexpr(8)  # of the running max: weights up to 2 ** 8 fit float16
# The barriers of a ring: a tile's stage is its number, counted through all items, modulo 2.
_KEYS = gl.constexpr(0)
_VALUES = gl.constexpr(2)
_QUERIES = gl.constexpr(4)  # and the item


class _Item(NamedTuple):
    head: gl.tensor
    segment: gl.tensor
    first: gl.tensor  # the segment's first query
    tokens: gl.tensor  # 0: there are no more items
    corner: gl.tensor  # the tile's first query in the segment
    end: gl.tensor  # of the keys that any of them sees
    split: gl.tensor
    skipped: gl.tensor  # the segment's keys before the split's


_ITEM_FIELDS = gl.constexpr(len(_Item._fields))


def describe(query: Tensor, key: Tensor, shared_key: Tensor, value: Tensor, block_n: int) -> list[TensorDescriptor]:
    part = _PART.value
    return [
        describe_heads(query, part, part),
        describe_heads(key, block_n, part),
        describe_heads(shared_key[:, None], block_n, part),
        describe_heads(value, block_n, value.shape[2]),
    ]


@gluon.constexpr_function
def _everywhere():
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def _publish(buffers, items, item):
    """Waits until the consumers are done with the queries of the `items` before."""
    fields = buffers[3]
    empty = buffers[5]
    mbarrier.wait(empty.index(_QUERIES), items % 2 ^ 1)
    for index in gl.static_range(_ITEM_FIELDS):
        fields.index(index).store(gl.full((1,), 0, gl.int32, _everywhere()) + item[index])
    barrier()


@gluon.jit
def _receive(buffers, items):
    fields = buffers[3]
    full = buffers[4]
    mbarrier.wait(full.index(_QUERIES), items % 2)
    values = ()
    for index in gl.static_range(_ITEM_FIELDS):
        values += (fields.index(index).load(_everywhere()).item(),)
    return _Item(*values)


@gluon.jit
def _fetch_keys(buffers, key, shared_key, tile, row, column):
    _, keys, _, _, full, empty, _ = buffers
    PARTS: gl.constexpr = keys.shape[0] // 2
    arrival = full.index(_KEYS + tile % 2)
    mbarrier.wait(empty.index(_KEYS + tile % 2), tile // 2 % 2 ^ 1)
    mbarrier.expect(arrival, PARTS * key.block_type.nbytes)
    for part in gl.static_range(PARTS - 1):
        copy_described(key, [row, column + part * _PART], arrival, keys.index(tile % 2 * PARTS + part))
    copy_described(shared_key, [row, 0], arrival, keys.index(tile % 2 * PARTS + PARTS - 1))


@gluon.jit
def _fetch_values(buffers, value, value_data, tile, row, column, count, VALUE_TOKEN: gl.constexpr):
    _, _, values, _, full, empty, _ = buffers
    BLOCK_N: gl.constexpr = values.shape[1]
    arrival = full.index(_VALUES + tile % 2)
    mbarrier.wait(empty.index(_VALUES + tile % 2), tile // 2 % 2 ^ 1)
    if count >= BLOCK_N:
        mbarrier.expect(arrival, value.block_type.nbytes)
        copy_described(value, [row, column], arrival, values.index(tile % 2))
    else:
        offsets = row_numbers(BLOCK_N)
        rows = value_data + (row.to(gl.int64) * VALUE_TOKEN + column) + offsets * VALUE_TOKEN
        fetch(values.index(tile % 2), rows, offsets < count)
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        release(full, _VALUES + tile % 2)


@gluon.jit
def _produce(
    buffers, query, key, shared_key, value, value_data, segments, drawn, count, tiles, splits,
    HEADS: gl.constexpr, KEY_HEAD: gl.constexpr, VALUE_TOKEN: gl.constexpr, VALUE_HEAD: gl.constexpr,
    CONTEXT: gl.constexpr,
):  # fmt: skip
    queries, keys, _, _, full, _, _ = buffers
    BLOCK_N: gl.constexpr = keys.shape[1]
    PARTS: gl.constexpr = keys.shape[0] // 2
    GROUP: gl.constexpr = 8 if BLOCK_N == 2 * _PART else 4  # at 8,192 keys, eight heads of 256 outgrow the L2 cache
    number = gl.program_id(0)
    items = 0
    done = 0  # tiles of keys
    per_split = (HEADS + GROUP - 1) // GROUP * GROUP * tiles
    while number < per_split * splits:
        split = number // per_split if CONTEXT else 0
        head, segment, first, tokens, first_key, key_count, corner = find_queries(
            number - split * per_split, segments, count, tiles, 2 * _PART, GROUP
        )
        skipped = 0
        if CONTEXT:
            skipped, key_count = keys_of_split(split, splits, key_count, BLOCK_N)
        if (corner < tokens) & (head < HEADS) & (key_count > 0):
            end = key_count if CONTEXT else gl.minimum(corner + 2 * _PART, key_count)
            last = (end - 1) // BLOCK_N
            row = first_key.to(gl.int32) + skipped + last * BLOCK_N
            _fetch_keys(buffers, key, shared_key, done, row, head * KEY_HEAD)
            _publish(buffers, items, _Item(head, segment, first, tokens, corner, end, split, skipped))
            mbarrier.expect(full.index(_QUERIES), 2 * PARTS * query.block_type.nbytes)
            for part in gl.static_range(2 * PARTS):
                place = [first + corner + part // PARTS * _PART, (head * PARTS + part % PARTS) * _PART]
                copy_described(query, place, full.index(_QUERIES), queries.index(part))
            for tile in range(last + 1):
                if tile < last:
                    _fetch_keys(buffers, key, shared_key, done + 1, row - BLOCK_N, head * KEY_HEAD)
                left = end - (last - tile) * BLOCK_N
                _fetch_values(buffers, value, value_data, done, row, head * VALUE_HEAD, left, VALUE_TOKEN)
                row -= BLOCK_N
                done += 1
            items += 1
        number = gl.num_programs(0) + gl.atomic_add(drawn, 1, sem="relaxed")
    _publish(buffers, items, _Item(0, 0, 0, 0, 0, 0, 0, 0))
    mbarrier.arrive(full.index(_QUERIES))


@gluon.constexpr_function
def _held_parts(block_n, masked):
    """How many parts of the queries stay in registers.

    Scoring 64 keys with both operands in shared memory takes all of its bandwidth. At 128, only masked launches gain.
    """
    return 2 if block_n == _PART or masked else 0


@gluon.jit
def _hold_queries(buffers, COUNT: gl.constexpr, SIDE: gl.constexpr, layout: gl.constexpr):
    queries = buffers[0]
    PARTS: gl.constexpr = queries.shape[0] // 2
    held = ()
    for part in gl.static_range(COUNT):
        query = queries.index(SIDE * PARTS + part).load(gl.DotOperandLayout(0, layout, 2))
        held += (query,)  # type: ignore[assignment]
    return held


@gluon.jit
def _start_scores(buffers, held, tile, SIDE: gl.constexpr, layout: gl.constexpr):
    queries, keys, _, _, _, _, _ = buffers
    PARTS: gl.constexpr = keys.shape[0] // 2
    scores = gl.full([_PART, keys.shape[1]], 0, gl.float32, layout)
    for part in gl.static_range(PARTS):
        key = keys.index(tile % 2 * PARTS + part).permute((1, 0))
        query = held[part] if part < len(held) else queries.index(SIDE * PARTS + part)
        scores = warpgroup_mma(query, key, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.constexpr_function
def _rescaling(count):
    """PTX and its constraints, for a thread's `count` sums and their factors. Sums 0 and 2 lie in its two rows."""
    factor = 2 * count  # the first one's operand, after the results and the sums
    products = "".join(f"mul.f32 ${index}, ${index}, ${factor + index};" for index in range(count))
    test = f"setp.neu.f32 p, ${factor}, 1.0; setp.neu.or.f32 p, ${factor + 2}, 1.0, p; vote.sync.any.pred p, p, -1;"
    constraints = ["=f"] * count + list(map(str, range(count))) + ["f"] * count
    return f"{{.reg .pred p; {test} @!p bra.uni SAME; {products} SAME:}}", ",".join(constraints)


@gluon.jit
def _rescaled(total, decay):
    """Most tiles raise no maximum in a warp's 16 rows, and it then skips the products. Gluon has no branch by warp."""
    factors = gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout))[:, None]
    count: gl.constexpr = total.shape[1] // 2
    code: gl.constexpr = _rescaling(count)
    return gl.inline_asm_elementwise(code[0], code[1], [total, factors], gl.float32, is_pure=False, pack=count)


@gluon.jit
def _start_values(buffers, tile, weights, total, decay):
    _, _, values, _, full, _, _ = buffers
    total = _rescaled(total, decay)
    mbarrier.wait(full.index(_VALUES + tile % 2), tile // 2 % 2)
    return warpgroup_mma(weights, values.index(tile % 2), total, is_async=True)


@gluon.jit
def _attend(
    buffers, item, done, turn, results, mask, mask_words, starts, scale,
    HEADS: gl.constexpr, CONTEXT: gl.constexpr, MASKED: gl.constexpr, SIDE: gl.constexpr,
):  # fmt: skip
    """One item, after `done` tiles and `turn` turns. Returns the number of its own tiles."""
    _, _, values, _, full, empty, turns = buffers
    BLOCK_N: gl.constexpr = values.shape[1]
    VALUE: gl.constexpr = values.shape[2]
    by_key: gl.constexpr = mma_layout(4, 1, BLOCK_N)
    by_value: gl.constexpr = mma_layout(4, 1, VALUE)
    operand: gl.constexpr = gl.DotOperandLayout(0, by_value, 2)
    corner = item.corner + _PART * SIDE
    tokens = item.tokens - corner
    last = (item.end - 1) // BLOCK_N
    place = (item.first + corner).to(gl.int64) * HEADS + item.head
    out, lse, part_out, part_lse, all_tokens = results
    row = row_numbers(_PART)
    own = gl.arange(0, _PART, gl.SliceLayout(1, by_key))
    if CONTEXT:  # go on from the earlier result, as from one key with that score and that value
        continued = tokens if item.split == 0 else 0
        before = load_rows(out + place * VALUE + row * (HEADS * VALUE), row < continued, VALUE)
        total = gl.convert_layout(before, by_value).to(gl.float32)
        row_max = gl.load(lse + place + own * HEADS, own < continued, -float("inf")) * LOG2_E
        row_sum = gl.where(row_max == -float("inf"), 0.0, gl.full_like(row_max, 1.0))
        visible = own * 0 + item.end
    else:
        total = gl.zeros((_PART, VALUE), gl.float32, by_value)
        row_max = gl.full((_PART,), -float("inf"), gl.float32, gl.SliceLayout(1, by_key))
        row_sum = gl.zeros_like(row_max)
        visible = gl.minimum(corner + own + 1, item.end)
    held = _hold_queries(buffers, _held_parts(BLOCK_N, MASKED), SIDE, by_key)
    mbarrier.wait(full.index(_KEYS + done % 2), done // 2 % 2)

    scores = warpgroup_mma_wait(0, (_start_scores(buffers, held, done, SIDE, by_key),))
    release(empty, _KEYS + done % 2)
    mbarrier.arrive(empty.index(_QUERIES), pred=last == 0)
    offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(0, by_key))
    scores = gl.where(offsets[None, :] < (visible - last * BLOCK_N)[:, None], scores, -float("inf"))
    if MASKED:
        mask += (item.first + corner + own).to(gl.int64) * mask_words
        first_position = gl.load(starts + item.segment) + item.skipped
        selected = load_mask(mask, own < tokens, mask_words, first_position + last * BLOCK_N, offsets)
        scores = gl.where(selected != 0, scores, -float("inf"))
    weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
    earlier = gl.convert_layout(weights.to(values.dtype), operand)
    mbarrier.wait(full.index(_KEYS + (done + 1) % 2), (done + 1) // 2 % 2, last > 0)
    for step in range(1, last + 1):
        tile = done + step
        mbarrier.wait(turns.index(SIDE), (turn + step + SIDE) % 2)
        pending = _start_scores(buffers, held, tile, SIDE, by_key)
        weighed = _start_values(buffers, tile - 1, earlier, total, decay)
        release(turns, 1 - SIDE)
        start = (last - step) * BLOCK_N
        if MASKED:  # while the tensor cores work
            selected = load_mask(mask, own < tokens, mask_words, first_position + start, offsets)
        scores = warpgroup_mma_wait(1, (pending,))
        release(empty, _KEYS + tile % 2)
        mbarrier.arrive(empty.index(_QUERIES), pred=step == last)
        if MASKED:
            scores = gl.where(selected != 0, scores, -float("inf"))
        if BLOCK_N < 2 * _PART and not CONTEXT and SIDE == 0 and step == 1:  # the diagonal crosses two tiles
            scores = gl.where(offsets[None, :] < (visible - start)[:, None], scores, -float("inf"))
        weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum, _SLACK)
        # Placed here, the wait for the next keys also keeps ptxas from moving the next line ahead of the softmax.
        mbarrier.wait(full.index(_KEYS + (tile + 1) % 2), (tile + 1) // 2 % 2, step < last)
        total = warpgroup_mma_wait(0, (weighed,))
        release(empty, _VALUES + (tile - 1) % 2)
        earlier = gl.convert_layout(weights.to(values.dtype), operand)
    total = warpgroup_mma_wait(0, (_start_values(buffers, done + last, earlier, total, decay),))
    release(empty, _VALUES + (done + last) % 2)

    if MASKED:  # a query may have selected none of these keys
        row_sum = gl.where(row_sum == 0, 1.0, row_sum)
    if CONTEXT and item.split > 0:
        out, lse = part_out, part_lse
        place += (item.split - 1) * all_tokens * HEADS
    gl.store(lse + place + own * HEADS, (row_max + gl.log2(row_sum)) * 0.6931471805599453, own < tokens)
    total *= gl.convert_layout(1 / row_sum, gl.SliceLayout(1, by_value))[:, None]
    store_rows(out + place * VALUE + row * (HEADS * VALUE), row < tokens, total)
    return last + 1


@gluon.jit
def _consume(
    buffers, results, mask, mask_words, starts, scale,
    HEADS: gl.constexpr, CONTEXT: gl.constexpr, MASKED: gl.constexpr, SIDE: gl.constexpr,
):  # fmt: skip
    items = 0
    done = 0
    item = _receive(buffers, items)
    while item.tokens > 0:
        turn = done - items  # an item's first tile takes none
        done += _attend(
            buffers, item, done, turn, results, mask, mask_words, starts, scale, HEADS, CONTEXT, MASKED, SIDE
        )
        items += 1
        item = _receive(buffers, items)


@gluon.jit(do_not_specialize=["count", "tiles", "splits", "all_tokens"], do_not_specialize_on_alignment=["starts"])
def attend_rows(
    query, key, shared_key, value, value_data, drawn, segments, out, lse, part_out, part_lse,
    mask, starts, mask_words, scale, count, tiles, splits, all_tokens,
    HEADS: gl.constexpr, KEY_HEAD: gl.constexpr, VALUE_TOKEN: gl.constexpr, VALUE_HEAD: gl.constexpr,
    WIDTH: gl.constexpr, CONTEXT: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """`drawn` starts at 0, and counts the items that are taken after each program's first. WIDTH is a query's."""
    BLOCK_N: gl.constexpr = value.block_type.shape[0]
    VALUE: gl.constexpr = value.block_type.shape[1]
    PARTS: gl.constexpr = WIDTH // _PART
    dtype: gl.constexpr = value.dtype
    buffers = (
        shared_tiles((2 * PARTS, _PART, _PART), dtype),
        shared_tiles((2 * PARTS, BLOCK_N, _PART), dtype),
        shared_tiles((2, BLOCK_N, VALUE), dtype),
        gl.allocate_shared_memory(gl.int32, (_ITEM_FIELDS, 1), gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(_QUERIES + 1, 1),
        new_barriers(_QUERIES + 1, CONSUMERS),
        new_barriers(CONSUMERS, 1),  # whose turn it is
    )
    pdl_wait(PDL)
    MASKED: gl.constexpr = mask is not None
    HOLDS: gl.constexpr = _held_parts(BLOCK_N, MASKED) > 0
    own_mask = mask if MASKED else segments  # a partition takes no None
    own_starts = starts if MASKED else segments
    words = mask_words if MASKED else 0
    results = out, lse, part_out, part_lse, all_tokens
    gl.warp_specialize(
        [
            (_consume, (buffers, results, own_mask, words, own_starts, scale, HEADS, CONTEXT, MASKED, 0)),
            (_consume, (buffers, results, own_mask, words, own_starts, scale, HEADS, CONTEXT, MASKED, 1)),
            (_produce, (buffers, query, key, shared_key, value, value_data, segments, drawn, count, tiles, splits,
                        HEADS, KEY_HEAD, VALUE_TOKEN, VALUE_HEAD, CONTEXT)),
        ],
        [4, 4],  # the warps of the second consumer and of the producer
        [240, 24] if HOLDS else [232, 40],  # and their registers
    )  # fmt: skip
