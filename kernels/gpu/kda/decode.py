"""The delta rule for decode rows, with or without drafts.

Grid: one axis, over rows, heads and spans of the values. Rows of S are values, so a span is one run of memory.
Tile: `block_n` values by all keys, in registers from its one read to its one write. One warp a program keeps both sums
over the keys out of shared memory.
Bound: memory, at 128 KiB a head and row. Drafts add arithmetic, and 1.5 KiB each.

The log is a ring of 1 + 2 * drafts. A step reads at most `drafts` entries before its position and writes at most
1 + `drafts` from it on, so no program writes what another reads.

Which drafts were kept never changes a bit of the state. For that, the compiler may form no FMA of its own: one in the
first round of a sum across lanes leaves each lane another total, and the log has room for only one of them.
A server without drafts has a leaner variant, whose sums may be ordered differently. Under --deterministic it runs the
same one, and so do prompts.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.kda.gates import check_operands, inverse_length, log2_decay
from mlaserve.kernels.gpu.kda.sequences import load_span
from mlaserve.kernels.gpu.runtime import Runtime, pdl_wait
from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState, Sequences
from mlaserve.kernels.tuning import Tiles

_SETTLING_TILES = Tiles(block_n=16, num_warps=1, num_stages=1)


@triton.jit
def _find_span(HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_V: tl.constexpr):
    """The program's sequence, its head, and its first value."""
    parts: tl.constexpr = DIM // BLOCK_V
    number = tl.program_id(0)
    return number // (HEADS * parts), number // parts % HEADS, number % parts * BLOCK_V


@triton.jit
def _count_kept(pending, ring, slot, position):
    """The drafts before `position` that S lacks. Bounded, since made-up steps find anything in a slot."""
    kept = tl.load(pending + slot * ring + (position + ring - 1) % ring, (position > 0) & (ring > 1), 0.0)
    return tl.minimum(tl.maximum(kept.to(tl.int32), 0), tl.minimum(position, ring // 2))


@triton.jit
def _apply_kept(matrix, drafted, kept, ring, slot, position, head, values, HEADS: tl.constexpr, DIM: tl.constexpr):
    """With the very operations of `_kda_decode`, so that the state is that of plain decoding to the last bit."""
    keys = tl.arange(0, DIM)[None, :]
    for earlier in range(position - kept, position):
        entry = drafted + ((slot * ring + earlier % ring) * HEADS + head) * (3 * DIM)
        decayed = matrix * tl.load(entry + keys)
        update, key = tl.broadcast(tl.load(entry + 2 * DIM + values), tl.load(entry + DIM + keys))
        matrix = tl.fma(update, key, decayed)
    return matrix


@triton.jit(do_not_specialize=["ring", "certain"], do_not_specialize_on_alignment=["beta"])
def _kda_decode(
    qkv, forget, beta, rate, bias, matrices, drafted, pending, spans, out,
    qkv_stride, forget_stride, beta_stride, out_stride, ring, certain,
    HEADS: tl.constexpr, DIM: tl.constexpr, LOWER_BOUND: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The first `certain` tokens enter S. If that is more than one, the kept drafts must be in it already.

    With a `ring` of 1, the log is neither read nor written.
    """
    sequence, head, corner = _find_span(HEADS, DIM, BLOCK_V)
    keys = tl.arange(0, DIM)[None, :]
    values = corner + tl.arange(0, BLOCK_V)[:, None]
    head_rate = tl.load(rate + head)
    head_bias = tl.load(bias + head * DIM + keys)
    pdl_wait(PDL)
    first, length, position, slot = load_span(spans, sequence)
    if length == 0:
        return
    tile = matrices + (slot * HEADS + head) * (DIM * DIM) + (values * DIM + keys)
    matrix = tl.load(tile, position > 0, 0.0)
    if drafted is not None:
        kept = tl.where(certain == 1, _count_kept(pending, ring, slot, position), 0)
        matrix = _apply_kept(matrix, drafted, kept, ring, slot, position, head, values, HEADS, DIM)

    for index in range(1 if drafted is None else length):
        token = first + index
        row = qkv + token * qkv_stride + head * DIM
        query = tl.load(row + keys).to(tl.float32)
        key = tl.load(row + HEADS * DIM + keys).to(tl.float32)
        value = tl.load(row + 2 * HEADS * DIM + values).to(tl.float32)
        strength = tl.sigmoid(tl.load(beta + token * beta_stride + head).to(tl.float32))
        raw = tl.load(forget + token * forget_stride + head * DIM + keys)
        decay = tl.exp2(log2_decay(raw, head_bias, head_rate, LOWER_BOUND))
        key *= inverse_length(key)

        decayed = matrix * decay
        update = strength * (value - tl.sum(decayed * key, 1, keep_dims=True))
        wide_update, wide_key = tl.broadcast(update, key)
        matrix = tl.fma(wide_update, wide_key, decayed)
        if drafted is None or index == tl.minimum(certain, length) - 1:
            tl.store(tile, matrix)
        result = tl.sum(matrix * query, 1, keep_dims=True) * (inverse_length(query) * DIM**-0.5)
        tl.store(out + token * out_stride + head * DIM + values, result)

        if drafted is not None:
            place = slot * ring + (position + index) % ring
            tl.store(pending + place, tl.maximum(index + 1 - certain, 0), (ring > 1) & (head == 0) & (corner == 0))
            entry = drafted + (place * HEADS + head) * (3 * DIM)
            tl.store(entry + keys, decay, (index >= certain) & (corner == 0))
            tl.store(entry + DIM + keys, key, (index >= certain) & (corner == 0))
            tl.store(entry + 2 * DIM + values, update, index >= certain)


@triton.jit
def _settle_drafts(
    matrices, drafted, pending, spans, ring,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    sequence, head, corner = _find_span(HEADS, DIM, BLOCK_V)
    _, length, position, slot = load_span(spans, sequence)
    kept = _count_kept(pending, ring, slot, position)
    if (length == 0) | (kept == 0):
        return
    values = corner + tl.arange(0, BLOCK_V)[:, None]
    tile = matrices + (slot * HEADS + head) * (DIM * DIM) + (values * DIM + tl.arange(0, DIM)[None, :])
    tl.store(tile, _apply_kept(tl.load(tile), drafted, kept, ring, slot, position, head, values, HEADS, DIM))


def default_tiles(runtime: Runtime, heads: int, rows: int) -> Tiles:
    return runtime.tuning.pick("kda_decode", heads=heads, tokens=runtime.bucket(rows))


def ring_size(state: KdaState) -> int:
    return 1 if state.drafted is None else state.drafted.shape[1]


def kda_decode(
    runtime: Runtime,
    inputs: KdaInputs,
    gate: KdaGate,
    state: KdaState,
    sequences: Sequences,
    out: Tensor,
    tiles: Tiles | None = None,
) -> None:
    """Under --deterministic it also takes chunks."""
    heads, dim = check_operands(inputs, gate, state)
    assert sequences.width or runtime.deterministic
    assert 2 * sequences.width - 1 <= ring_size(state), "the drafts have no room"
    tiles = tiles or default_tiles(runtime, heads, len(sequences.spans))
    span = min(tiles.block_n, dim)
    log = (gate.bias, gate.bias) if runtime.deterministic and state.drafted is None else state[1:]
    runtime.launch(
        _kda_decode, (len(sequences.spans) * heads * (dim // span),), tiles, *inputs, gate.rate, gate.bias,
        state.matrices, *log, sequences.spans, out, *(tensor.stride(0) for tensor in (*inputs, out)), ring_size(state),
        1 if sequences.width else len(out) + 1,
        HEADS=heads, DIM=dim, LOWER_BOUND=gate.lower_bound, BLOCK_V=span, enable_fp_fusion=False,
        launch_next_early=len(out) == 1 and not runtime.deterministic,
    )  # fmt: skip


def settle_drafts(runtime: Runtime, state: KdaState, sequences: Sequences) -> None:
    """Applies the kept drafts, for a chunk that follows a decode row or resumes from a snapshot of one."""
    _, heads, dim, _ = state.matrices.shape
    span = min(_SETTLING_TILES.block_n, dim)
    runtime.launch(
        _settle_drafts, (len(sequences.spans) * heads * (dim // span),), _SETTLING_TILES, *state, sequences.spans,
        ring_size(state), HEADS=heads, DIM=dim, BLOCK_V=span, enable_fp_fusion=False,
    )  # fmt: skip
