"""The per-head products before and after absorbed MLA. Tiles: `m` tokens by `n` outputs by `k` inputs.

The product after it has the variant "vector" too.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.cache import rotated
from mlaserve.kernels.gpu.runtime import Runtime, await_inputs, cdiv, dot, load_columns, store_columns
from mlaserve.kernels.gpu.vector import launch_vector
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import Rotary


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions"])
def _per_head(
    x, weights, out, positions, table, tokens, x_token, x_head, w_head, w_input, w_output, out_token, out_head,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROPE: tl.constexpr, PADDED_ROPE: tl.constexpr, ADJACENT: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out = x @ weights[head]. With ROPE, one more program carries the rest of each row over, rotated."""
    token = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    head = tl.program_id(1)
    present = token < tokens
    x_rows = x + token * x_token + head * x_head
    out_rows = out + token * out_token + head * out_head
    if tl.program_id(2) * N < OUTPUTS:
        outputs = tl.program_id(2) * N + tl.arange(0, N)[None, :]
        inputs = tl.arange(0, K)
        tile = weights + head * w_head + inputs[:, None] * w_input + outputs * w_output
        early = tl.load(tile, (inputs < INPUTS)[:, None] & (outputs < OUTPUTS), 0.0)
        await_inputs(OVERLAP)
        total = dot(tl.load(x_rows[:, None] + inputs[None, :], present[:, None] & (inputs < INPUTS), 0.0), early)
        for start in range(K, INPUTS, K):
            inside = start + inputs < INPUTS
            values = tl.load(x_rows[:, None] + start + inputs[None, :], present[:, None] & inside[None, :], 0.0)
            total = dot(values, tl.load(tile + start * w_input, inside[:, None] & (outputs < OUTPUTS), 0.0), total)
        tl.store(out_rows[:, None] + outputs, total, present[:, None] & (outputs < OUTPUTS))
    elif ROPE > 0:
        await_inputs(OVERLAP)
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
    tiles = runtime.tuning.pick(name, bytes=x.element_size(), heads=heads, tokens=runtime.band(len(x)))
    if tiles.variant == "vector":
        return launch_vector(runtime, x, weights.mT, out, tiles, brief=len(x) == 1)
    rope = x.shape[2] - inputs
    runtime.launch(
        _per_head, (cdiv(len(x), tiles.m), heads, cdiv(outputs, tiles.n) + bool(rope)), tiles,
        x, weights, out, positions, rotary and rotary.table, len(x),
        *x.stride()[:2], *weights.stride(), *out.stride()[:2],
        INPUTS=inputs, OUTPUTS=outputs, ROPE=rope, PADDED_ROPE=padded(rope),
        ADJACENT=bool(rotary and rotary.adjacent_pairs), M=tiles.m, N=tiles.n, K=min(tiles.k, padded(inputs, 16)),
    )  # fmt: skip


def absorb_query(runtime: Runtime, query: Tensor, key_up: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    out = query.new_empty(*query.shape[:2], key_up.shape[2] + rotary.table.shape[1])
    _launch(runtime, "absorb", query, key_up, out, positions, rotary)
    return out


def expand_values(runtime: Runtime, mixed: Tensor, value_up: Tensor, out: Tensor) -> None:
    _launch(runtime, "expand", mixed, value_up.transpose(1, 2), out, None, None)
