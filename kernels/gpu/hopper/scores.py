"""The indexer's scores of a prompt's tokens on Hopper, with FP8 keys.

Grid:   that of `sparse.scores`: tiles of each block's tokens, by splits of the keys.
Tile:   64 keys by `block_m` columns, a column being one head of one token. One warpgroup; several share a processor.
Layout: the queries stay in shared memory, and the heads' weights in registers. Keys pass through a ring of stages,
        and from there into registers, where they are the left operand for each token in turn.
Bound:  the tensor cores. The ReLU and the sum over one token's heads run while the next token is multiplied.
Why:    a key that is read once serves all of the tile's tokens, which spares both the L2 cache and shared memory.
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
from mlaserve.kernels.gpu.hopper.tiles import barrier, copy_async, mma_layout, row_layout, shared_layout
from mlaserve.kernels.gpu.runtime import pdl_wait

KEYS = gl.constexpr(64)
DIM = gl.constexpr(128)


@gluon.jit
def _fetch_rows(tile, first_row, count):
    """Neighbouring rows of DIM bytes. Those from `count` on are not read, and become zeros."""
    layout: gl.constexpr = row_layout(4, 8)
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
    copy_async(tile, first_row + (row * DIM + column), row < count)


@gluon.jit
def _fetch_keys(stages, stage, cache, scales, page, key, end, PAGE: gl.constexpr):
    tiles, factors = stages
    slot = page.to(gl.int64) * PAGE + key % PAGE
    _fetch_rows(tiles.index(stage), cache + slot * DIM, end - key)
    each = gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    copy_async(factors.index(stage), scales + slot + each, each < end - key)
    async_copy.commit_group()


@gluon.jit
def _start_scores(keys, queries, token: gl.constexpr, layout: gl.constexpr):
    unused = gl.full([KEYS, queries.shape[1]], 0, gl.float32, layout)
    return warpgroup_mma(keys, queries.index(token).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit(do_not_specialize=["least_keys"])
def score_prompt(
    queries, weights, cache, cache_scales, page_table, blocks, scores, least_keys, table_stride, score_stride, top_k,
    HEADS: gl.constexpr, PAGE: gl.constexpr, BLOCK_TOKENS: gl.constexpr, TILE_TOKENS: gl.constexpr,
    STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tiles: gl.constexpr = (BLOCK_TOKENS + TILE_TOKENS - 1) // TILE_TOKENS
    block_index = gl.program_id(0) // tiles
    tile_start = gl.program_id(0) % tiles * TILE_TOKENS
    block = blocks + block_index * t.BLOCK_FIELDS
    tokens = gl.load(block + t.TOKENS) - tile_start
    first = (gl.load(block + t.FIRST) + tile_start).to(gl.int64)
    length = gl.load(block + t.END)
    page_table += gl.load(block + t.ROW) * table_stride
    split_keys = gl.cdiv(gl.maximum(gl.cdiv(length, gl.num_programs(1)), least_keys), KEYS) * KEYS
    start = gl.program_id(1) * split_keys
    end = gl.minimum(start + split_keys, length)
    if (tokens <= 0) | (length <= top_k) | (start >= end):
        return

    fp8: gl.constexpr = cache.dtype.element_ty
    by_head: gl.constexpr = mma_layout(4, 1, HEADS, 32)
    own_queries = gl.allocate_shared_memory(fp8, (TILE_TOKENS, HEADS, DIM), shared_layout(DIM, 8))
    key_tiles = gl.allocate_shared_memory(fp8, (STAGES, KEYS, DIM), shared_layout(DIM, 8))
    factors = gl.allocate_shared_memory(gl.float32, (STAGES, KEYS), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    stages = (key_tiles, factors)
    head = gl.arange(0, HEADS, gl.SliceLayout(0, by_head))
    head_weights = ()
    for token in gl.static_range(TILE_TOKENS):
        place = (first + token) * HEADS
        _fetch_rows(own_queries.index(token), queries + place * DIM, gl.where(token < tokens, HEADS, 0))
        head_weights += (gl.load(weights + place + head, token < tokens, 0.0),)  # type: ignore[assignment]
    for ahead in gl.static_range(STAGES - 1):
        early = start + ahead * KEYS
        early_page = gl.load(page_table + early // PAGE, early < end, 0)
        _fetch_keys(stages, ahead, cache, cache_scales, early_page, early, end, PAGE)
    lead: gl.constexpr = (STAGES - 1) * KEYS
    page = gl.load(page_table + (start + lead) // PAGE, start + lead < end, 0)
    async_copy.wait_group(STAGES - 2)
    fence_async_shared()

    offsets = gl.arange(0, KEYS, gl.SliceLayout(1, by_head))
    scores += (block_index * BLOCK_TOKENS + tile_start).to(gl.int64) * score_stride
    stage = 0
    for key in range(start, end, KEYS):
        async_copy.wait_group(STAGES - 2)
        barrier()
        keys = key_tiles.index(stage).load(gl.DotOperandLayout(0, by_head, 4))
        factor = factors.index(stage).load(offsets.type.layout)  # positive, so it passes through the ReLU
        pending = _start_scores(keys, own_queries, 0, by_head)
        _fetch_keys(stages, (stage + STAGES - 1) % STAGES, cache, cache_scales, page, key + lead, end, PAGE)
        page = gl.load(page_table + (key + lead + KEYS) // PAGE, key + lead + KEYS < end, 0)
        for token in gl.static_range(TILE_TOKENS):
            if token + 1 < TILE_TOKENS:
                following = _start_scores(keys, own_queries, token + 1, by_head)
                products = warpgroup_mma_wait(1, (pending,))
                pending = following
            else:
                products = warpgroup_mma_wait(0, (pending,))
            total = gl.sum(gl.maximum(products, 0.0) * head_weights[token][None, :], 1) * factor
            gl.store(scores + token * score_stride + key + offsets, total, (offsets < end - key) & (token < tokens))
        stage = (stage + 1) % STAGES
    async_copy.wait_group(0)
