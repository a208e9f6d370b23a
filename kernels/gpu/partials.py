"""The launches before and after context parallelism's all-to-all. `reference/partials.py` has the message's form."""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.runtime import Runtime, cdiv, load_columns, pdl_wait, store_columns
from mlaserve.kernels.gpu.softmax import LOG2_E, online_softmax_finish, online_softmax_step
from mlaserve.kernels.reference.partials import empty_message
from mlaserve.kernels.tuning import Tiles, padded

_HEADS_AT_ONCE = 8


@triton.jit
def _lse_of(rows, ROW: tl.constexpr):
    return (rows + ROW).to(tl.pointer_type(tl.float32)) - 1


@triton.jit(do_not_specialize=["tokens"])
def _pack_partials(
    out, lse, attended, message, tokens,
    RANKS: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr, ROW: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sorts the rows by the rank that owns their head, each with its log-sum-exp.

    Grid:   (tokens, runs of TILE heads).
    Tile:   TILE whole rows.
    Layout: `out` is [tokens, RANKS * HEADS, VALUE], and `message` [RANKS, tokens, HEADS, ROW].
    Bound:  the launch; with many tokens, the copy.
    Why:    a collective takes one contiguous section for each rank.
    """
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)
    present = head < RANKS * HEADS
    has_keys = present & (tl.load(attended + token) != 0)
    source = token * (RANKS * HEADS) + head
    rows = message + (((head // HEADS).to(tl.int64) * tokens + token) * HEADS + head % HEADS) * ROW
    store_columns(rows, present, load_columns(out + source * VALUE, has_keys, VALUE, PADDED), VALUE)
    tl.store(_lse_of(rows, ROW), tl.load(lse + source, has_keys, -float("inf")), present)


def pack_partials(runtime: Runtime, out: Tensor, lse: Tensor, attended: Tensor, ranks: int) -> Tensor:
    assert out.is_contiguous() and lse.is_contiguous()
    tokens, heads, value = out.shape
    message = empty_message(out, ranks)
    runtime.launch(
        _pack_partials, (tokens, cdiv(heads, _HEADS_AT_ONCE)), Tiles(num_warps=4), out, lse, attended, message, tokens,
        RANKS=ranks, HEADS=heads // ranks, VALUE=value, PADDED=padded(value), ROW=message.shape[3], TILE=_HEADS_AT_ONCE,
    )  # fmt: skip
    return message


@triton.jit(do_not_specialize=["count"])
def _merge_partials(
    message, out, count,
    RANKS: tl.constexpr, TILE: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr, ROW: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Weighs the ranks' results by their log-sum-exp.

    Grid:   a program for each of the `count` (token, head) pairs.
    Tile:   that pair's row from every rank.
    Layout: `message` is [RANKS, count, ROW], and `out` [count, VALUE].
    Bound:  the launch; with many tokens, reading the message.
    Why:    the sum is in float32 and in one order, so a token's bits do not depend on its batch.
    """
    pdl_wait(PDL)
    pair = tl.program_id(0).to(tl.int64)
    sender = tl.arange(0, TILE)
    sent = sender < RANKS
    rows = message + (sender.to(tl.int64) * count + pair) * ROW
    scores = tl.load(_lse_of(rows, ROW), sent, -float("inf"))
    results = load_columns(rows, sent, VALUE, PADDED).to(tl.float32)
    row_max = tl.full((1,), -float("inf"), tl.float32)
    weights, _, row_max, row_sum = online_softmax_step(scores[None, :], LOG2_E, row_max, tl.zeros((1,), tl.float32))
    total = tl.sum(results * tl.reshape(weights, (TILE, 1)), 0)[None, :]
    total, _ = online_softmax_finish(total, row_max, row_sum)
    columns = tl.arange(0, PADDED)[None, :]
    tl.store(out + pair * VALUE + columns, total, columns < VALUE)


def merge_partials(runtime: Runtime, message: Tensor, out: Tensor) -> None:
    assert message.is_contiguous() and out.is_contiguous()
    ranks, tokens, heads, row = message.shape
    value = out.shape[2]
    runtime.launch(
        _merge_partials, (tokens * heads,), Tiles(num_warps=2), message, out, tokens * heads,
        RANKS=ranks, TILE=padded(ranks), VALUE=value, PADDED=padded(value), ROW=row,
    )  # fmt: skip
