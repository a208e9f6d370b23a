"""The two GEMMs of absorbed MLA on an FP8 cache, with the entries converted in registers.

Entries are read as 16-bit pairs, since only those can be transposed on the way, so each GEMM is done in two
halves of the columns. They become float16 even in a bfloat16 model, which takes one instruction, not five.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from mlaserve.kernels.gpu.hopper.tiles import load_rows, shared_tiles


@gluon.jit
def _halves(tile, layout: gl.constexpr, SELECTOR: gl.constexpr):
    """Of each four bytes that a thread holds, in the selector's order, the first two and the last two."""
    split: gl.constexpr = "{ .reg .b32 w; .reg .b16 a, b; prmt.b32 w, $2, 0, " + SELECTOR + "; mov.b32 {a, b}, w; "
    text: gl.constexpr = split + "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    pairs = tile.load(gl.DotOperandLayout(0, layout, 2))
    return gl.inline_asm_elementwise(text, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2)


@gluon.jit
def share_query(rows, present, BLOCK_M: gl.constexpr, WIDTH: gl.constexpr):
    """[2, BLOCK_M, WIDTH / 2] in shared memory: the first two of every four columns, then the other two."""
    halves = shared_tiles((2, BLOCK_M, WIDTH // 2), gl.float16)
    fours = load_rows(rows, present, WIDTH).to(gl.float16)
    first, second = gl.split(
        fours.reshape((BLOCK_M, WIDTH // 4, 2, 2)).permute(0, 1, 3, 2).reshape((BLOCK_M, WIDTH // 2, 2))
    )
    halves.index(0).store(first)
    halves.index(1).store(second)
    return halves


@gluon.jit
def score(tile, query, layout: gl.constexpr):
    """[keys, BLOCK_M], before the entries' scales. A part at a time, which bounds the registers."""
    width: gl.constexpr = tile.shape[1]
    part: gl.constexpr = min(width, 128)
    scores = gl.full([tile.shape[0], query.shape[1]], 0, gl.float32, layout)
    for start in gl.static_range(0, width, part):
        one, other = _halves(tile.slice(start, part, 1), layout, "0x3210")
        pending = warpgroup_mma(one, query.index(0).slice(start, part, 1).permute((1, 0)), scores, is_async=True)
        pending = warpgroup_mma(other, query.index(1).slice(start, part, 1).permute((1, 0)), pending, is_async=True)
        scores = warpgroup_mma_wait(0, (pending,))
    return scores


@gluon.jit
def weigh(tile, weights, even_total, odd_total):
    """Half of the keys at a time where four warps hold them, which bounds the registers."""
    layout: gl.constexpr = even_total.type.layout
    keys: gl.constexpr = tile.shape[0]
    part: gl.constexpr = keys * gl.num_warps() // 8
    for start in gl.static_range(0, keys, part):
        even, odd = _halves(tile.slice(start, part).permute((1, 0)), layout, "0x3120")
        own_weights = weights.slice(start, part)
        even_total = warpgroup_mma_wait(0, (warpgroup_mma(even, own_weights, even_total, is_async=True),))
        odd_total = warpgroup_mma_wait(0, (warpgroup_mma(odd, own_weights, odd_total, is_async=True),))
    return even_total, odd_total
