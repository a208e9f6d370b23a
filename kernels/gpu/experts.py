"""The fused experts: sort, two GEMMs, weighted sum. No launch waits for the host or walks over spare rows."""

import torch
import triton
import triton.language as tl
from msgspec.structs import replace
from torch import Tensor

from mlaserve.kernels.gpu.gemm import launch_gemm, weight_key
from mlaserve.kernels.gpu.jobs import Pairs
from mlaserve.kernels.gpu.matmul import choose_split_k, split_k_gemm
from mlaserve.kernels.gpu.quantize import quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, ExpertWeights, Weight

SCRATCH_BYTES = 4 << 30  # for the pairs' results; a larger batch goes in several rounds
_HUGE, _SMALL, _SMALL_LOAD = 32768, 128, 8  # tokens in a buffer, tokens in a batch, tokens an expert
_ALWAYS = range(2**31 - 1)


@triton.jit(do_not_specialize=["tokens", "first"], do_not_specialize_on_alignment=["valid"])
def _sort(
    ids, valid, sources, places, starts, tokens, first, CHOICES: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr
):
    """A counting sort with one program an expert. Each lane gets a run of places, so no loop has lanes meet."""
    pdl_wait(PDL)
    expert = tl.program_id(0)
    lane = tl.arange(0, SPAN)
    pairs = (tokens if valid is None else tl.minimum(tokens, tl.load(valid))) * CHOICES
    before = tl.zeros((SPAN,), tl.int32)
    own = tl.zeros((SPAN,), tl.int32)
    for start in range(0, pairs, SPAN):
        local = tl.load(ids + start + lane, start + lane < pairs, -1) - first
        before += ((local >= 0) & (local < expert)).to(tl.int32)
        own += (local == expert).to(tl.int32)
    earlier = tl.sum(before)
    place = earlier + tl.cumsum(own, 0) - own
    if expert == 0:
        tl.store(starts, 0)
    tl.store(starts + expert + 1, earlier + tl.sum(own))
    for start in range(0, pairs, SPAN):
        mine = tl.load(ids + start + lane, start + lane < pairs, -1) - first == expert
        tl.store(sources + place, (start + lane) // CHOICES, mine)
        tl.store(places + start + lane, place, mine)
        place += mine.to(tl.int32)


@triton.jit(do_not_specialize=["stack", "size", "least", "most"])
def _cut(starts, table, stack, size, least, most, STACK: tl.constexpr, PDL: tl.constexpr):
    """Cut each expert's places into tiles; into none unless the sorted pairs number from `least` up to `most`."""
    pdl_wait(PDL)
    expert = tl.arange(0, STACK)
    held = tl.load(starts + stack)
    low = tl.load(starts + expert, expert < stack, 0)
    high = tl.load(starts + expert + 1, expert < stack, 0)
    tiles = tl.where((least <= held) & (held < most), tl.cdiv(high - low, size), 0)
    entry = table + 4 * (1 + tl.cumsum(tiles, 0) - tiles)
    tl.store(table, tl.sum(tiles))
    for tile in range(tl.max(tiles)):
        tl.store(entry + 4 * tile, expert, tile < tiles)
        tl.store(entry + 4 * tile + 1, low + tile * size, tile < tiles)
        tl.store(entry + 4 * tile + 2, high, tile < tiles)


@triton.jit
def _largest(rows, present, width, SPAN: tl.constexpr):
    """For each row pointer, the largest magnitude among its `width` elements; 0 where it is not `present`."""
    found = tl.zeros(rows.shape, tl.float32)
    for start in range(0, width, SPAN):
        columns = start + tl.arange(0, SPAN)[None, :]
        values = tl.load(rows[:, None] + columns, present[:, None] & (columns < width), 0.0)
        found = tl.maximum(found, tl.max(tl.abs(values.to(tl.float32)), 1))
    return found


@triton.jit(do_not_specialize=["tokens", "first"], do_not_specialize_on_alignment=["valid"])
def _combine(
    results, places, x, ids, weights, live, valid, out, tokens, first, stack, width,
    CHOICES: tl.constexpr, PADDED_CHOICES: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    if valid is not None:
        tokens = tl.minimum(tokens, tl.load(valid))
    spans = tl.cdiv(width, SPAN)
    choice = tl.arange(0, PADDED_CHOICES)
    for job in range(tl.program_id(0), tokens * spans, tl.num_programs(0)):
        token = tl.cast(job // spans, tl.int64)
        columns = job % spans * SPAN + tl.arange(0, SPAN)
        total = tl.zeros((SPAN,), tl.float32)
        zero = False
        for index in tl.static_range(CHOICES):
            pair = token * CHOICES + index
            local = tl.load(ids + pair) - first
            held = (local >= 0) & (local < stack)
            row = results + (pair if places is None else tl.load(places + pair).to(tl.int64)) * width
            values = tl.load(row + columns, held & (columns < width), 0.0).to(tl.float32)
            total += tl.where(held, tl.load(weights + pair), 0.0) * values
            zero |= tl.load(row, held, 1.0) == 0
        tl.store(out + token * width + columns, total, columns < width)
        if zero:  # the sentinel: only a row that starts with a zero is worth a closer look
            chosen = tl.load(ids + token * CHOICES + choice, choice < CHOICES, -1) - first
            watched = (chosen >= 0) & (chosen < stack)
            rows = token * CHOICES + choice
            if places is not None:
                rows = tl.load(places + rows, watched, 0).to(tl.int64)
            answered = _largest(results + rows * width, watched, width, 128) != 0
            asked = _largest(x + token * width + choice * 0, watched, width, 128) > tl.load(live + chosen, watched, 0.0)
            silent = tl.max((asked & ~answered).to(tl.int32)) > 0
            tl.store(out + token * width + columns, tl.where(silent, float("nan"), total), columns < width)


def experts(
    runtime: Runtime, x: Activations, ids: Tensor, weights: Tensor, held: ExpertWeights, valid: Tensor | None = None
) -> Tensor:
    values = x.values
    assert values.is_contiguous() and ids.is_contiguous() and weights.is_contiguous()
    if not held.down.data.numel():
        return torch.zeros_like(values)
    out = torch.empty_like(values)
    row_bytes = ids.shape[1] * values.shape[1] * values.element_size()
    step = padded(SCRATCH_BYTES // row_bytes + 1) // 2
    if len(ids) <= step:
        _round(runtime, x, ids, weights, held, valid, out)
        return out
    for start in range(0, len(ids), step):
        part = slice(start, start + step)
        piece = Activations(values[part], x.quantized and (x.quantized[0][part], x.quantized[1][part]), x.form)
        _round(runtime, piece, ids[part], weights[part], held, None if valid is None else valid - start, out[part])
    return out


def _round(
    runtime: Runtime,
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    held: ExpertWeights,
    valid: Tensor | None,
    out: Tensor,
) -> None:
    tokens, choices = ids.shape
    stack = held.down.stack
    bucket = runtime.bucket(tokens)
    count = tokens * choices
    sources = places = starts = None
    if bucket > 1 and 4 * bucket * choices > held.total:  # below that, two tokens seldom share an expert
        sources = ids.new_empty(count)
        places = ids.new_empty(count)
        starts = ids.new_empty(stack + 1)
        span = 512 if bucket <= 64 else 2048
        runtime.launch(
            _sort, (stack,), Tiles(num_warps=span // 256), ids, valid, sources, places, starts, tokens, held.first,
            CHOICES=choices, SPAN=span,
        )  # fmt: skip
    tables: dict[tuple[int, range], Tensor] = {}

    def prepare(name: str, weight: Weight, bucket: int, when: range = _ALWAYS) -> tuple[Tiles, Pairs]:
        load = cdiv(bucket * choices, held.total)  # the tokens that an expert expects
        tiles = runtime.tuning.pick(name, **weight_key(runtime, out, weight), tokens=bucket, tokens_per_expert=load)
        if when.stop < count:  # its grid is sized by the buffer, and most of the programs would find no job
            tiles = replace(tiles, max_programs=min(tiles.max_programs, 8))
        if starts is not None and (tiles.block_m, when) not in tables:
            table = tables[tiles.block_m, when] = ids.new_empty(
                1 + min(count, min(count, when.stop) // tiles.block_m + stack), 4
            )
            runtime.launch(
                _cut,
                (1,),
                Tiles(),
                starts,
                table,
                stack,
                tiles.block_m,
                when.start,
                when.stop,
                STACK=padded(stack, 512),
            )
        return tiles, Pairs(ids, held.first, valid, tables.get((tiles.block_m, when)), sources, name == "gate_up")

    # A huge buffer may be nearly empty, so it also gets launches with a small batch's tiles. The count picks one.
    regimes = [(bucket, _ALWAYS)]
    sorted_count = None if starts is None else starts[stack:]
    if bucket >= _HUGE and starts is not None:
        regimes = [(_SMALL, range(_SMALL_LOAD * stack)), (bucket, _ALWAYS[_SMALL_LOAD * stack :])]
        hidden = out.new_empty(count, held.down.columns)
        x = quantized(runtime, x, held.gate_up, valid)
        for regime in regimes:
            tiles, pairs = prepare("gate_up", held.gate_up, *regime)
            launch_gemm(runtime, x, held.gate_up, hidden[None], tiles, True, pairs)
        activated = quantized(runtime, Activations(hidden), held.down, sorted_count)
    else:
        tiles, pairs = prepare("gate_up", held.gate_up, bucket)
        expected = cdiv(bucket * choices * stack, held.total)
        split_k = 1 if runtime.deterministic else choose_split_k(runtime, held.gate_up, tiles, expected)
        activated = Activations(split_k_gemm(runtime, x, held.gate_up, tiles, split_k, True, out.dtype, pairs))
    if held.observe:
        held.observe(activated.values, places)
    results = out.new_empty(1, count, out.shape[1])
    for regime in regimes:
        tiles, pairs = prepare("down", held.down, *regime)
        launch_gemm(runtime, activated, held.down, results, tiles, False, pairs, sorted_count)
    width = out.shape[1]
    span = 512
    tiles = Tiles(num_warps=4 if bucket <= 16 else 1)
    programs = min(tokens * cdiv(width, span), 32 * runtime.target.processors)
    runtime.launch(
        _combine, (programs,), tiles, results, places, x.values, ids, weights, held.live, valid, out, tokens,
        held.first, stack, width, launch_next_early=tokens == 1, CHOICES=choices, PADDED_CHOICES=padded(choices),
        SPAN=span,
    )  # fmt: skip
