"""The per-head GEMMs before and after absorbed MLA.

Grid:   (token tiles, heads, output tiles), and one more output tile for the query's rotated part.
Tile:   `block_m` tokens by `block_n` outputs, in steps of `block_k` inputs.
Layout: weights [heads, inputs, outputs] with any strides, so that both GEMMs read views of `kv_b_proj`.
Bound:  reading the weights, and with few tokens the launch itself.
Why:    a library's batched GEMM would need a transpose, a rotation and a join as launches of their own.

The GEMM after attention has the variant "gemv" too.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.cache import rotated
from mlaserve.kernels.gpu.gemv import launch_gemv
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, dot, load_columns, pdl_wait, store_columns
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import Rotary


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions"])
def _per_head(
    x, weights, out, positions, table, tokens, x_token, x_head, w_head, w_input, w_output, out_token, out_head,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROPE: tl.constexpr, PADDED_ROPE: tl.constexpr, ADJACENT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """out = x @ weights[head]. With ROPE, one more program carries the rest of each row over, rotated."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    head = tl.program_id(1)
    present = token < tokens
    x_rows = x + token * x_token + head * x_head
    out_rows = out + token * out_token + head * out_head
    if tl.program_id(2) * BLOCK_N < OUTPUTS:
        outputs = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        inputs = tl.arange(0, BLOCK_K)
        tile = weights + head * w_head + inputs[:, None] * w_input + outputs * w_output
        first_weights = tl.load(tile, (inputs < INPUTS)[:, None] & (outputs < OUTPUTS), 0.0)
        pdl_wait(PDL)
        first_values = tl.load(x_rows[:, None] + inputs[None, :], present[:, None] & (inputs < INPUTS), 0.0)
        total = dot(first_values, first_weights)
        for start in range(BLOCK_K, INPUTS, BLOCK_K):
            inside = start + inputs < INPUTS
            values = tl.load(x_rows[:, None] + start + inputs[None, :], present[:, None] & inside[None, :], 0.0)
            total = dot(values, tl.load(tile + start * w_input, inside[:, None] & (outputs < OUTPUTS), 0.0), total)
        tl.store(out_rows[:, None] + outputs, total, present[:, None] & (outputs < OUTPUTS))
    elif ROPE > 0:
        pdl_wait(PDL)
        angles = table + tl.load(positions + token, present, 0)[:, None] * ROPE
        rope = rotated(load_columns(x_rows + INPUTS, present, ROPE, PADDED_ROPE), angles, ROPE, ADJACENT)
        store_columns(out_rows + OUTPUTS, present, rope, ROPE)


def _launch(
    runtime: Runtime,
    name: str,
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    positions: Tensor | None,
    rotary: Rotary | None,
) -> None:
    heads, inputs, outputs = weights.shape
    tiles = runtime.tuning.pick(
        name, bytes=x.element_size(), heads=heads, columns=inputs, tokens=runtime.bucket(len(x))
    )
    if tiles.variant == "gemv":
        return launch_gemv(runtime, x, weights.mT, out, tiles, launch_next_early=len(x) == 1)
    rope = x.shape[2] - inputs
    runtime.launch(
        _per_head, (cdiv(len(x), tiles.block_m), heads, cdiv(outputs, tiles.block_n) + bool(rope)), tiles,
        x, weights, out, positions, rotary and rotary.table, len(x),
        *x.stride()[:2], *weights.stride(), *out.stride()[:2],
        INPUTS=inputs, OUTPUTS=outputs, ROPE=rope, PADDED_ROPE=padded(rope),
        ADJACENT=bool(rotary and rotary.adjacent_pairs), BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n,
        BLOCK_K=min(tiles.block_k, padded(inputs, 16)),
    )  # fmt: skip


def absorb_query(runtime: Runtime, query: Tensor, key_up: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    out = query.new_empty(*query.shape[:2], key_up.shape[2] + rotary.table.shape[1])
    _launch(runtime, "absorb", query, key_up, out, positions, rotary)
    return out


def expand_values(runtime: Runtime, mixed: Tensor, value_up: Tensor, out: Tensor) -> None:
    _launch(runtime, "expand", mixed, value_up.transpose(1, 2), out, None, None)
