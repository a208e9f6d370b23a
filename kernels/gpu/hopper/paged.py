"""Absorbed MLA on Hopper, with the keys as the left operand.

Grid:   a program for each tile of query rows of each work item (see `gpu.splits`).
Tile:   64 keys by `block_m` query rows, any multiple of 8 up to 64. With eight warps, the two warpgroups halve the
        queries in the first GEMM and the latent in the second.
Layout: two stages of 64 entries in shared memory. Both GEMMs read the one copy while the next arrives by cp.async.
Bound:  reading the cache; with 64 rows or more, the tensor cores.
Why:    the left operand must have 64 rows, so 16 heads there would waste three quarters of each instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.hopper import fp8
from mlaserve.kernels.gpu.hopper.tiles import (
    barrier,
    copy_async,
    fetch,
    mma_layout,
    row_numbers,
    shared_tiles,
    store_rows,
)
from mlaserve.kernels.gpu.runtime import pdl_wait

KEYS = gl.constexpr(64)
_SLACK = gl.constexpr(6)  # weights may reach 2 to this power, so that the sums seldom need rescaling


@gluon.jit
def _fetch_keys(stages, stage, cache, scales, page, key, end, PAGE: gl.constexpr):
    latents, ropes, factors = stages
    width: gl.constexpr = latents.shape[2] + ropes.shape[2]
    if key < end:
        entry = page.to(gl.int64) * PAGE + key % PAGE
        offsets = row_numbers(KEYS)
        rows = cache.to(gl.pointer_type(latents.dtype)) + entry * width + offsets * width
        fetch(latents.index(stage), rows, offsets < end - key)
        fetch(ropes.index(stage), rows + latents.shape[2], offsets < end - key)
        if scales is not None:
            each = gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            for part in gl.static_range(2):
                source = scales + entry * 2 + each * 2 + part
                copy_async(factors.index(2 * stage + part), source, each < end - key)
    async_copy.commit_group()


@gluon.jit
def attend_pages(
    query, cache, scales, page_table, work, out, lse, part_out, part_lse, scale, query_token, table_row, first_pages,
    HEADS: gl.constexpr, BLOCK_TOKENS: gl.constexpr, PAGE: gl.constexpr, VALUE: gl.constexpr, KEY: gl.constexpr,
    BLOCK_M: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tiles: gl.constexpr = (BLOCK_TOKENS * HEADS + BLOCK_M - 1) // BLOCK_M
    packed: gl.constexpr = 1 if scales is None else 2  # entries in an element of a tile
    stored: gl.constexpr = query.dtype.element_ty if scales is None else gl.int16
    # Where the GEMMs take longer than the copies, a copy starts behind the first GEMM, not as early as it can.
    busy: gl.constexpr = tiles > 1 and BLOCK_M == 64 and scales is None
    by_key: gl.constexpr = mma_layout(4, gl.num_warps() // 4, BLOCK_M)
    by_latent: gl.constexpr = mma_layout(gl.num_warps(), 1, BLOCK_M)
    corner = gl.program_id(0) % tiles * BLOCK_M
    work += gl.program_id(0) // tiles * t.BLOCK_FIELDS
    tokens = gl.load(work + t.TOKENS)
    first = gl.load(work + t.FIRST)
    position = gl.load(work + t.POSITION)
    start = gl.load(work + t.START)
    end = gl.load(work + t.END)
    page_table += gl.load(work + t.ROW) * table_row
    slot = gl.load(work + t.SLOT)
    splits = gl.load(work + t.SPLITS)
    if first_pages is not None:
        first_pages += gl.program_id(0) // tiles * 2
        page = gl.load(first_pages)
        second_page = gl.load(first_pages + 1)
    if corner >= tokens * HEADS:
        return
    if first_pages is None:
        page = gl.load(page_table + start // PAGE, start < end, 0)
        second_page = gl.load(page_table + (start + KEYS) // PAGE, start + KEYS < end, 0)

    latents = shared_tiles((2, KEYS, VALUE // packed), stored)
    ropes = shared_tiles((2, KEYS, KEY // packed), stored)
    factors = gl.allocate_shared_memory(gl.float32, (4, KEYS), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    stages = (latents, ropes, factors)
    weights = shared_tiles((KEYS, BLOCK_M), stored if scales is None else gl.float16)
    row = corner + row_numbers(BLOCK_M)
    present = row < tokens * HEADS
    query += (first + row // HEADS).to(gl.int64) * query_token + row % HEADS * (VALUE + KEY)
    if scales is None:
        query_latent = shared_tiles((BLOCK_M, VALUE), stored)
        query_rope = shared_tiles((BLOCK_M, KEY), stored)
        fetch(query_latent, query, present)
        fetch(query_rope, query + VALUE, present)
    _fetch_keys(stages, 0, cache, scales, page, start, end, PAGE)
    if not busy:
        _fetch_keys(stages, 1, cache, scales, second_page, start + KEYS, end, PAGE)
    if scales is not None:
        query_latent = fp8.share_query(query, present, BLOCK_M, VALUE)
        query_rope = fp8.share_query(query + VALUE, present, BLOCK_M, KEY)
        fence_async_shared()

    column = corner + gl.arange(0, BLOCK_M, gl.SliceLayout(0, by_key))
    visible = gl.minimum(position + column // HEADS + 1, end)
    offsets = gl.arange(0, KEYS, gl.SliceLayout(1, by_key))
    row_max = gl.full((BLOCK_M,), -float("inf"), gl.float32, gl.SliceLayout(0, by_key))
    key_sums = gl.zeros((KEYS, BLOCK_M), gl.float32, by_key)
    total = gl.zeros((VALUE // packed, BLOCK_M), gl.float32, by_latent)
    odd_total = total
    stage = 0
    for key in range(start, end, KEYS):
        page = gl.load(page_table + (key + 2 * KEYS) // PAGE, key + 2 * KEYS < end, 0)
        latent = latents.index(stage)
        rope = ropes.index(stage)
        async_copy.wait_group(0 if busy else 1)
        barrier()
        if scales is None:
            pending = gl.zeros_like(key_sums)
            pending = warpgroup_mma(rope, query_rope.permute((1, 0)), pending, use_acc=False, is_async=True)
            pending = warpgroup_mma(latent, query_latent.permute((1, 0)), pending, is_async=True)
            if busy:
                _fetch_keys(stages, stage ^ 1, cache, scales, second_page, key + KEYS, end, PAGE)
            scores = warpgroup_mma_wait(0, (pending,)) * scale
            share = 1.0
        else:  # a value's scale joins its score, so that the weights times the scales stay within float16's range
            factor = gl.where(offsets < end - key, factors.index(2 * stage).load(offsets.type.layout), 1.0)[:, None]
            rope_factor = factors.index(2 * stage + 1).load(offsets.type.layout)[:, None]
            scores = fp8.score(rope, query_rope, by_key) * rope_factor
            scores = (scores + fp8.score(latent, query_latent, by_key) * factor) * scale + gl.log2(factor)
            share = 1 / factor
        scores = gl.where(offsets[:, None] < (visible - key)[None, :], scores, -float("inf"))
        new_max = gl.max(scores, 0)
        new_max = gl.where(new_max > row_max + _SLACK, new_max, row_max)
        shift = gl.where(new_max == -float("inf"), 0.0, new_max)  # a query may have seen no key yet
        scores = gl.exp2(scores - shift[None, :])
        decay = gl.exp2(row_max - shift)
        row_max = new_max
        key_sums = key_sums * decay[None, :] + scores * share  # summed over the keys only at the end: that spans warps
        weights.store(scores.to(weights.dtype))
        shrink = gl.convert_layout(decay, gl.SliceLayout(0, by_latent))
        fence_async_shared()
        barrier()
        if scales is None:
            if BLOCK_M < 64 or gl.min(shrink, 0) < 1:
                total *= shrink[None, :]
            total = warpgroup_mma_wait(0, (warpgroup_mma(latent.permute((1, 0)), weights, total, is_async=True),))
        else:
            total, odd_total = fp8.weigh(latent, weights, total * shrink[None, :], odd_total * shrink[None, :])
        if busy:
            second_page = page
        else:
            barrier()
            _fetch_keys(stages, stage, cache, scales, page, key + 2 * KEYS, end, PAGE)
        stage ^= 1
    async_copy.wait_group(0)
    barrier()

    row_sum = gl.sum(key_sums, 0)
    row_sum = gl.where(row_sum == 0, 1.0, row_sum)
    inverse = gl.convert_layout(1 / row_sum, gl.SliceLayout(0, by_latent))[None, :]
    if scales is None:
        result = (total * inverse).permute(1, 0)
    else:
        result = gl.join(total * inverse, odd_total * inverse).permute(1, 0, 2).reshape((BLOCK_M, VALUE))
    row_lse = (row_max + gl.log2(row_sum)) * 0.6931471805599453
    if splits > 1:
        place = slot * BLOCK_TOKENS * HEADS
        store_rows(part_out + (place + row) * VALUE, present, result)
        gl.store(part_lse + place + column, row_lse, column < tokens * HEADS)
    else:
        target = first.to(gl.int64) * HEADS
        store_rows(out + (target + row) * VALUE, present, result)
        gl.store(lse + target + column, row_lse, column < tokens * HEADS)
