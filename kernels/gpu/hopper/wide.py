"""Absorbed MLA on Hopper for 64 query rows and more. One warpgroup scores; two others fetch, and weigh the values.

Grid:   a program for each tile of query rows of each work item (see `gpu.splits`).
Tile:   64 query rows by 64 keys.
Layout: the scoring warpgroup holds the queries' latent part in registers, and each of the others half of the output.
        That leaves shared memory room for three stages of entries. A tile's weights overwrite its rotated keys.
Bound:  the tensor cores: the softmax of one tile runs while the previous one's values are weighed.
Why:    with both operands in shared memory, a GEMM of 64 by 64 waits for that memory, not for the tensor cores.

An FP8 cache is widened to float16 in its stage, once for both GEMMs. A latent takes only its scale's power of two,
which rounds nothing. The scale's mantissa goes on the scores and on the weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from mlaserve.kernels import types as t
from mlaserve.kernels.gpu.hopper.stages import new_barriers, next_stage, previous_stage, release
from mlaserve.kernels.gpu.hopper.tiles import (
    barrier,
    copy_async,
    fetch,
    load_rows,
    mma_layout,
    reinterpret,
    row_layout,
    row_numbers,
    shared_layout,
    shared_tiles,
)
from mlaserve.kernels.gpu.runtime import pdl_wait
from mlaserve.kernels.gpu.softmax import online_softmax_step

ROWS = gl.constexpr(64)
KEYS = gl.constexpr(64)
LATENT = gl.constexpr(512)
ROPE = gl.constexpr(64)
_STAGES = gl.constexpr(3)
_WEIGHING_THREADS = gl.constexpr(256)
# The scoring warpgroup has 184 registers, and would need 186 to hold all of the latent. So its tail is left out.
_TAIL = gl.constexpr(16)
_HELD_PARTS = gl.constexpr(5)


@gluon.jit
def _held_part(latent, PART: gl.constexpr):
    """Half of the columns, then a quarter, and so on down to the tail."""
    return latent.slice(LATENT - (LATENT >> PART), LATENT >> PART + 1, 1)


@gluon.jit
def _hold_queries(buffers, query, query_token, corner, rows, layout: gl.constexpr, HEADS: gl.constexpr):
    """The parts of the latent that stay in registers. They come through the last stage."""
    latents, _, query_rest, _, _, _, query_read = buffers
    query_tail, query_rope = query_rest
    latent = latents.index(_STAGES - 1)
    row = corner + row_numbers(ROWS)
    query = query + (row // HEADS).to(gl.int64) * query_token + row % HEADS * (LATENT + ROPE)
    if query.dtype.element_ty == latents.dtype:
        fetch(latent, query, row < rows)
        fetch(query_rope, query + LATENT, row < rows)
        async_copy.commit_group()
        async_copy.wait_group(0)
    else:
        latent_values = load_rows(query, row < rows, LATENT)
        rope_values = load_rows(query + LATENT, row < rows, ROPE)
        latent.store(latent_values.to(latents.dtype))
        query_rope.store(rope_values.to(latents.dtype))
    barrier()
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    query_tail.store(latent.slice(LATENT - _TAIL, _TAIL, 1).load(operand))
    fence_async_shared()
    held = ()
    for part in gl.static_range(_HELD_PARTS):
        held += (_held_part(latent, part).load(operand),)  # type: ignore[assignment]
    release(query_read, 0)
    return held


@gluon.jit
def _visible(row, position, key, end, HEADS: gl.constexpr):
    """How many keys each row sees from `key` on, exactly up to a tile and one.

    All of it depends on `key`, and not linearly, so that the compiler carries no part from tile to tile in a register.
    """
    return gl.minimum(gl.maximum(row + gl.minimum(position + 1 - key, KEYS + 1) * HEADS, 0) // HEADS, end - key)


@gluon.jit
def _score(
    buffers, query, lse, scale, query_token, corner, rows, position, start, end, HEADS: gl.constexpr, FP8: gl.constexpr
):
    latents, ropes, query_rest, factors, full, scored, _ = buffers
    query_tail, query_rope = query_rest
    by_key: gl.constexpr = mma_layout(4, 1, KEYS)
    held = _hold_queries(buffers, query, query_token, corner, rows, by_key, HEADS)
    own = corner + gl.arange(0, ROWS, gl.SliceLayout(1, by_key))
    seen_by_all = gl.minimum(position + 1, end)
    offsets = gl.arange(0, KEYS, gl.SliceLayout(0, by_key))
    row_max = gl.full((ROWS,), -float("inf"), gl.float32, gl.SliceLayout(1, by_key))
    row_sum = gl.zeros_like(row_max)
    stage = 0
    phase = 0
    for key in range(start, end, KEYS):
        mbarrier.wait(full.index(stage), phase)
        rope = ropes.index(stage)
        pending = gl.full((ROWS, KEYS), 0, gl.float32, by_key)
        pending = warpgroup_mma(query_rope, rope.permute((1, 0)), pending, use_acc=False, is_async=True)
        tail = latents.index(stage).slice(LATENT - _TAIL, _TAIL, 1)
        pending = warpgroup_mma(query_tail, tail.permute((1, 0)), pending, is_async=True)
        for part in gl.static_range(_HELD_PARTS):
            keys = _held_part(latents.index(stage), part)
            pending = warpgroup_mma(held[part], keys.permute((1, 0)), pending, is_async=True)
        # Only now may the previous tile be weighed. Any earlier, that would delay these scores, not fill their softmax.
        mbarrier.arrive(scored.index(previous_stage(stage, _STAGES)), pred=key > start)
        scores = warpgroup_mma_wait(0, (pending,))
        if key + KEYS > seen_by_all:
            scores = gl.where(
                offsets[None, :] < _visible(own, position, key, end, HEADS)[:, None], scores, -float("inf")
            )
        if FP8:
            scores *= factors.index(stage).load(offsets.type.layout)[None, :]
        weights, decay, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
        if key + KEYS >= seen_by_all:  # a query's last tile also divides by the sum
            visible = _visible(own, position, key, end, HEADS)
            inverse = gl.where((visible > 0) & (visible <= KEYS), 1 / row_sum, 1.0)
            weights *= inverse[:, None]
            decay *= inverse
        if FP8:
            barrier()  # or the compiler would keep them from the first load, in registers that it lacks
            weights *= factors.index(stage).load(offsets.type.layout)[None, :]
        barrier()  # every warp has read the rotated keys, and the factors
        rope.store(weights.to(ropes.dtype))
        factors.index(stage).store(decay)
        fence_async_shared()
        release(scored, stage, key + KEYS >= end)
        stage, phase = next_stage(stage, phase, _STAGES)

    gl.store(lse + own, (row_max + gl.log2(row_sum)) * 0.6931471805599453, own < rows)


@gluon.jit
def _page_of(page_table, key, end, PAGE: gl.constexpr):
    return gl.load(page_table + key // PAGE, key < end, 0)


@gluon.jit
def _fetch_entries(buffers, stage, cache, page, key, end, PAGE: gl.constexpr):
    latents, ropes, _, _, full, _, _ = buffers
    if key < end:
        offsets = row_numbers(KEYS)
        rows = cache + (page.to(gl.int64) * PAGE + key % PAGE) * (LATENT + ROPE) + offsets * (LATENT + ROPE)
        fetch(latents.index(stage), rows, offsets < end - key)
        fetch(ropes.index(stage), rows + LATENT, offsets < end - key)
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _landing(buffers, stage, dtype: gl.constexpr):
    """Where FP8 entries arrive: the latents in the second half of their stage, and the rotated keys in their own."""
    latents, ropes, _, _, _, _, _ = buffers
    return (
        reinterpret(latents, dtype, [2 * _STAGES, KEYS, LATENT], shared_layout(128, 8)).index(2 * stage + 1),
        reinterpret(ropes, dtype, [_STAGES, KEYS, 2 * ROPE], shared_layout(128, 8)).index(stage),
    )


@gluon.jit
def _fetch_fp8(buffers, stage, cache, page, key, end, PAGE: gl.constexpr):
    layout: gl.constexpr = row_layout(8, 8)
    if key < end:
        latent, rope = _landing(buffers, stage, cache.dtype.element_ty)
        offsets = gl.arange(0, KEYS, gl.SliceLayout(1, layout))[:, None]
        rows = cache + (page.to(gl.int64) * PAGE + key % PAGE) * (LATENT + ROPE) + offsets * (LATENT + ROPE)
        copy_async(latent, rows + gl.arange(0, LATENT, gl.SliceLayout(0, layout))[None, :], offsets < end - key)
        columns = gl.arange(0, 2 * ROPE, gl.SliceLayout(0, layout))[None, :]
        copy_async(rope, rows + LATENT + columns, (offsets < end - key) & (columns < ROPE))
    async_copy.commit_group()


@gluon.constexpr_function
def _widening_layout():
    """A thread has one entry, and so one pair of scales."""
    return gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0])


@gluon.jit
def _load_scales(scales, page, key, end, PAGE: gl.constexpr):
    offsets = gl.arange(0, KEYS, gl.SliceLayout(1, _widening_layout()))
    own = scales + (page.to(gl.int64) * PAGE + key % PAGE) * 2 + offsets * 2
    return gl.load(own, offsets < end - key, 0.0), gl.load(own + 1, offsets < end - key, 0.0)


@gluon.jit
def _widen(buffers, stage, scales, dtype: gl.constexpr, wanted):
    """In place, 64 columns at a time. Each piece is read before anything is written over it."""
    latents, ropes, _, factors, full, _, _ = buffers
    if wanted:
        bits = scales[0].to(gl.int32, bitcast=True)
        power = (bits & 0x7F800000).to(gl.float32, bitcast=True).to(gl.float16)
        mantissa = (bits & 0x007FFFFF | 0x3F800000).to(gl.float32, bitcast=True)
        rope_scale = scales[1] / mantissa
        factors.index(stage).store(mantissa)
        latent, rope = _landing(buffers, stage, dtype)
        rotated = rope.slice(0, ROPE, 1).load(_widening_layout())
        barrier()
        ropes.index(stage).store((rotated.to(gl.float32) * rope_scale[:, None]).to(gl.float16))
        for start in gl.static_range(0, LATENT, ROPE):
            values = latent.slice(start, ROPE, 1).load(_widening_layout()).to(gl.float16) * power[:, None]
            barrier()
            latents.index(stage).slice(start, ROPE, 1).store(values)
        fence_async_shared()
        release(full, stage)


@gluon.jit
def _weigh(
    buffers, cache, scales, page_table, out, rows, start, end, first_page, second_page,
    PAGE: gl.constexpr, FP8: gl.constexpr,
):  # fmt: skip
    latents, ropes, _, factors, _, scored, query_read = buffers
    by_latent: gl.constexpr = mma_layout(4, 2, LATENT)
    stored: gl.constexpr = cache.dtype.element_ty
    page = _page_of(page_table, start + 2 * KEYS, end, PAGE)
    if FP8:
        _fetch_fp8(buffers, 0, cache, first_page, start, end, PAGE)
        _fetch_fp8(buffers, 1, cache, second_page, start + KEYS, end, PAGE)
        first_scales = _load_scales(scales, first_page, start, end, PAGE)
        second_scales = _load_scales(scales, second_page, start + KEYS, end, PAGE)
        async_copy.wait_group(1)
        barrier()
        _widen(buffers, 0, first_scales, stored, start < end)
        mbarrier.wait(query_read.index(0), 0)
        _fetch_fp8(buffers, 2, cache, page, start + 2 * KEYS, end, PAGE)
        async_copy.wait_group(1)
        barrier()
        _widen(buffers, 1, second_scales, stored, start + KEYS < end)
    else:
        _fetch_entries(buffers, 0, cache, first_page, start, end, PAGE)
        _fetch_entries(buffers, 1, cache, second_page, start + KEYS, end, PAGE)
        mbarrier.wait(query_read.index(0), 0)
        _fetch_entries(buffers, 2, cache, page, start + 2 * KEYS, end, PAGE)

    total = gl.zeros((ROWS, LATENT), gl.float32, by_latent)
    stage = 0
    phase = 0
    for key in range(start, end, KEYS):
        if FP8:
            own_scales = _load_scales(scales, page, key + 2 * KEYS, end, PAGE)
        page = _page_of(page_table, key + 3 * KEYS, end, PAGE)
        mbarrier.wait(scored.index(stage), phase)
        total *= factors.index(stage).load(gl.SliceLayout(1, by_latent))[:, None]
        pending = warpgroup_mma(ropes.index(stage), latents.index(stage), total, is_async=True)
        if FP8:  # while the tensor cores work
            async_copy.wait_group(0)
            barrier()
            _widen(buffers, previous_stage(stage, _STAGES), own_scales, stored, key + 2 * KEYS < end)
        total = warpgroup_mma_wait(0, (pending,))
        barrier()
        if FP8:
            _fetch_fp8(buffers, stage, cache, page, key + 3 * KEYS, end, PAGE)
        else:
            _fetch_entries(buffers, stage, cache, page, key + 3 * KEYS, end, PAGE)
        stage, phase = next_stage(stage, phase, _STAGES)

    result = reinterpret(latents, out.dtype.element_ty, latents.shape, latents.layout).index(0)
    result.store(total.to(result.dtype))
    barrier()
    row = row_numbers(ROWS)[:, None]
    columns = gl.arange(0, LATENT, gl.SliceLayout(0, row_layout(8)))[None, :]
    gl.store(out + row * LATENT + columns, result.load(row_layout(8)), row < rows)


@gluon.jit
def attend_wide(
    query, cache, scales, page_table, work, out, lse, part_out, part_lse, scale, query_token, table_row, first_pages,
    HEADS: gl.constexpr, BLOCK_TOKENS: gl.constexpr, PAGE: gl.constexpr, VALUE: gl.constexpr, KEY: gl.constexpr,
    BLOCK_M: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    gl.static_assert(BLOCK_M == ROWS and VALUE == LATENT and KEY == ROPE)
    pdl_wait(PDL)
    tiles: gl.constexpr = (BLOCK_TOKENS * HEADS + ROWS - 1) // ROWS
    corner = gl.program_id(0) % tiles * ROWS
    work += gl.program_id(0) // tiles * t.BLOCK_FIELDS
    rows = gl.load(work + t.TOKENS) * HEADS
    first = gl.load(work + t.FIRST).to(gl.int64)
    position = gl.load(work + t.POSITION)
    start = gl.load(work + t.START)
    end = gl.load(work + t.END)
    page_table += gl.load(work + t.ROW) * table_row
    part = gl.load(work + t.SLOT) * BLOCK_TOKENS * HEADS
    split = gl.load(work + t.SPLITS) > 1
    if first_pages is not None:
        first_pages += gl.program_id(0) // tiles * 2
        first_page = gl.load(first_pages)
        second_page = gl.load(first_pages + 1)
    if corner >= rows:
        return
    if first_pages is None:
        first_page = _page_of(page_table, start, end, PAGE)
        second_page = _page_of(page_table, start + KEYS, end, PAGE)

    FP8: gl.constexpr = scales is not None
    dtype: gl.constexpr = gl.float16 if FP8 else query.dtype.element_ty
    buffers = (
        shared_tiles((_STAGES, KEYS, LATENT), dtype),
        shared_tiles((_STAGES, KEYS, ROPE), dtype),
        (shared_tiles((ROWS, _TAIL), dtype), shared_tiles((ROWS, ROPE), dtype)),
        # Until a tile is scored, its keys' mantissas. Then, by what it shrinks the output so far.
        gl.allocate_shared_memory(gl.float32, (_STAGES, ROWS), gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(_STAGES, 1 if FP8 else _WEIGHING_THREADS),  # a stage is full
        new_barriers(_STAGES, 1),  # its factors, and its weights, are there
        new_barriers(1, 1),  # the queries have left the last stage
    )
    query += first * query_token
    own_out = gl.where(split, part_out + part * LATENT, out + first * HEADS * LATENT)
    own_lse = gl.where(split, part_lse + part, lse + first * HEADS)
    own_scales = scales if FP8 else lse  # a partition takes no None
    gl.warp_specialize(
        [
            (_score, (buffers, query, own_lse, scale, query_token, corner, rows, position, start, end, HEADS, FP8)),
            (_weigh, (buffers, cache, own_scales, page_table, own_out + corner * LATENT, rows - corner, start, end,
                      first_page, second_page, PAGE, FP8)),
        ],
        [8], [160],  # ptxas needs 26 registers beside the output's 128
    )  # fmt: skip
