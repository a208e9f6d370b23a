"""The fused experts: sort the (token, choice) pairs by expert, two GEMMs, and the weighted sum.

No launch waits for the host or walks over spare rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from msgspec.structs import replace
from torch import Tensor

from mlaserve.kernels.gpu.gemm import launch_gemm, weight_key
from mlaserve.kernels.gpu.jobs import TILE_FIELDS, TILE_HIGH, TILE_LOW, TILE_MATRIX, Pairs
from mlaserve.kernels.gpu.matmul import choose_split_k, split_k_gemm
from mlaserve.kernels.gpu.norm import add
from mlaserve.kernels.gpu.quantize import quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import Tiles, padded
from mlaserve.kernels.types import Activations, ExpertWeights, Weight

SCRATCH_BYTES = 4 << 30  # for the pairs' results; a larger batch goes in several rounds
_HUGE_BUFFER = 32768  # tokens
_SMALL_BATCH = 128  # tokens
_SMALL_LOAD = 8  # tokens an expert
_EARLY_TOKENS = 32  # up to here, the next launch gains by starting before the sum has its inputs
_ANY_COUNT = range(2**31 - 1)


@triton.jit(do_not_specialize=["tokens", "first"], do_not_specialize_on_alignment=["valid"])
def _sort_pairs(
    ids, valid, sources, places, starts, tokens, first, CHOICES: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr
):
    """A counting sort by expert.

    Grid:   a program for each expert held here.
    Tile:   SPAN pairs at a time, in two passes over all of them: count, then place.
    Layout: see `_SortedPairs`.
    Bound:  the latency of those passes, whose ids are in the L2 cache.
    Why:    each lane gets a run of places, so there are no atomics, and lanes meet only between the passes.
    """
    pdl_wait(PDL)
    expert = tl.program_id(0)
    lane = tl.arange(0, SPAN)
    pairs = (tokens if valid is None else tl.minimum(tokens, tl.load(valid))) * CHOICES
    before = tl.zeros((SPAN,), tl.int32)  # pairs of earlier experts
    own = tl.zeros((SPAN,), tl.int32)
    for start in range(0, pairs, SPAN):
        local = tl.load(ids + start + lane, start + lane < pairs, -1) - first
        before += ((local >= 0) & (local < expert)).to(tl.int32)
        own += (local == expert).to(tl.int32)

    first_place = tl.sum(before)
    place = first_place + tl.cumsum(own, 0) - own
    if expert == 0:
        tl.store(starts, 0)
    tl.store(starts + expert + 1, first_place + tl.sum(own))
    for start in range(0, pairs, SPAN):
        mine = tl.load(ids + start + lane, start + lane < pairs, -1) - first == expert
        tl.store(sources + place, (start + lane) // CHOICES, mine)
        tl.store(places + start + lane, place, mine)
        place += mine.to(tl.int32)


@triton.jit(do_not_specialize=["stack", "block_m", "least", "most"])
def _fill_tile_table(starts, table, stack, block_m, least, most, PADDED_STACK: tl.constexpr, PDL: tl.constexpr):
    """Cut each expert's places into token tiles; into none unless the sorted pairs number from `least` up to `most`.

    Grid:   one program.
    Tile:   all experts, a lane each.
    Layout: the tile table of `jobs`.
    Bound:  latency: one round of stores for each tile of the busiest expert.
    Why:    the GEMM reads the number of its jobs from the table, so the host need not know it.
    """
    pdl_wait(PDL)
    expert = tl.arange(0, PADDED_STACK)
    sorted_pairs = tl.load(starts + stack)
    low = tl.load(starts + expert, expert < stack, 0)
    high = tl.load(starts + expert + 1, expert < stack, 0)
    wanted = (least <= sorted_pairs) & (sorted_pairs < most)
    tiles = tl.where(wanted, tl.cdiv(high - low, block_m), 0)
    first_entry = table + (1 + tl.cumsum(tiles, 0) - tiles) * TILE_FIELDS
    tl.store(table, tl.sum(tiles))
    for tile in range(tl.max(tiles)):
        entry = first_entry + tile * TILE_FIELDS
        exists = tile < tiles
        tl.store(entry + TILE_MATRIX, expert, exists)
        tl.store(entry + TILE_LOW, low + tile * block_m, exists)
        tl.store(entry + TILE_HIGH, high, exists)


@triton.jit
def _row_amax(rows, present, width):
    """For each row pointer, the largest magnitude among its `width` elements; 0 where it is not `present`."""
    span: tl.constexpr = 128
    found = tl.zeros(rows.shape, tl.float32)
    for start in range(0, width, span):
        columns = start + tl.arange(0, span)[None, :]
        values = tl.load(rows[:, None] + columns, present[:, None] & (columns < width), 0.0)
        found = tl.maximum(found, tl.max(tl.abs(values.to(tl.float32)), 1))
    return found


@triton.jit
def _has_silent_expert(results, places, x, ids, live, token, choice, first, stack, width, CHOICES: tl.constexpr):
    """The sentinel: whether one of the token's experts answered with zeros alone, and underflow cannot be why."""
    local = tl.load(ids + token * CHOICES + choice, choice < CHOICES, -1) - first
    held = (local >= 0) & (local < stack)
    rows = token * CHOICES + choice
    if places is not None:
        rows = tl.load(places + rows, held, 0).to(tl.int64)
    answered = _row_amax(results + rows * width, held, width) != 0
    asked = _row_amax(x + token * width + choice * 0, held, width) > tl.load(live + local, held, 0.0)
    return tl.max((asked & ~answered).to(tl.int32)) > 0


@triton.jit(do_not_specialize=["tokens", "first"], do_not_specialize_on_alignment=["valid"])
def _combine(
    results, places, x, ids, weights, live, valid, addend, out, tokens, first, stack, width,
    CHOICES: tl.constexpr, PADDED_CHOICES: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each token's weighted sum over those of its experts that are held here, plus any `addend`.

    Grid:   a program for each span of each token, up to 32 a processor; further spans are looped over.
    Tile:   SPAN columns of all of one token's choices.
    Layout: `results` is [pairs, width], by place.
    Bound:  reading `results`.
    Why:    a gather in the order of the choices gives the same bits in every run, which atomics would not.
    """
    pdl_wait(PDL)
    if valid is not None:
        tokens = tl.minimum(tokens, tl.load(valid))
    spans = tl.cdiv(width, SPAN)
    choices = tl.arange(0, PADDED_CHOICES)
    for job in range(tl.program_id(0), tokens * spans, tl.num_programs(0)):
        token = tl.cast(job // spans, tl.int64)
        columns = job % spans * SPAN + tl.arange(0, SPAN)
        total = tl.zeros((SPAN,), tl.float32)
        suspect = False  # only a result that starts with a zero is worth the sentinel's look
        for choice in tl.static_range(CHOICES):
            pair = token * CHOICES + choice
            local = tl.load(ids + pair) - first
            held = (local >= 0) & (local < stack)
            row = results + (pair if places is None else tl.load(places + pair).to(tl.int64)) * width
            values = tl.load(row + columns, held & (columns < width), 0.0).to(tl.float32)
            total += tl.where(held, tl.load(weights + pair), 0.0) * values
            suspect |= tl.load(row, held, 1.0) == 0
        if addend is not None:  # rounded as by a launch of its own
            more = tl.load(addend + token * width + columns, columns < width, 0.0)
            total = total.to(more.dtype).to(tl.float32) + more.to(tl.float32)
        tl.store(out + token * width + columns, total, columns < width)
        if suspect:
            silent = _has_silent_expert(results, places, x, ids, live, token, choices, first, stack, width, CHOICES)
            tl.store(out + token * width + columns, tl.where(silent, float("nan"), total), columns < width)


class _SortedPairs(NamedTuple):
    """All int32. A pair's place is its row among the pairs of the experts held here, sorted by expert."""

    sources: Tensor  # [pairs]: the token at each place
    places: Tensor  # [pairs]: the place of each (token, choice)
    starts: Tensor  # [experts + 1]: each expert's first place, and last the number of places


class _Regime(NamedTuple):
    """A GEMM's launch with the tiles of `tokens`, which finds work only if the number of places is in `counts`."""

    tokens: int
    counts: range = _ANY_COUNT


class _Round:
    """The launches for as many tokens as the scratch memory holds."""

    def __init__(self, runtime: Runtime, ids: Tensor, held: ExpertWeights, valid: Tensor | None, out: Tensor) -> None:
        self.runtime = runtime
        self.ids = ids
        self.held = held
        self.valid = valid
        self.out = out
        self.tokens, self.choices = ids.shape
        self.stack = held.down.stack
        self.bucket = runtime.bucket(self.tokens)
        self._tile_tables: dict[tuple[int, range], Tensor] = {}

        tokens_share_experts = self.bucket > 1 and 4 * self.bucket * self.choices > held.total
        self.sorted = self._sort() if tokens_share_experts else None
        self.places = self.sorted.places if self.sorted else None
        self.place_count = self.sorted.starts[self.stack :] if self.sorted else None

        self.regimes = [_Regime(self.bucket)]
        if self.sorted and self.bucket >= _HUGE_BUFFER:  # which may be nearly empty
            few = _SMALL_LOAD * self.stack
            self.regimes = [_Regime(_SMALL_BATCH, _ANY_COUNT[:few]), _Regime(self.bucket, _ANY_COUNT[few:])]

    def run(self, x: Activations, weights: Tensor, addend: Callable[[], Tensor] | None = None) -> None:
        hidden = self._gate_up(x) if len(self.regimes) == 1 else self._gate_up_in_each_regime(x)
        if self.held.observe:
            self.held.observe(hidden.values, self.places)
        results = self.out.new_empty(1, self.ids.numel(), self.out.shape[1])
        for regime in self.regimes:
            tiles, pairs = self._plan_gemm("down", self.held.down, regime)
            launch_gemm(self.runtime, hidden, self.held.down, results, tiles, False, pairs, self.place_count)
        self._sum_choices(results, x.values, weights, addend() if addend else None)

    def _sort(self) -> _SortedPairs:
        ids = self.ids
        pairs = _SortedPairs(ids.new_empty(ids.numel()), ids.new_empty(ids.numel()), ids.new_empty(self.stack + 1))
        span = 512 if self.bucket <= 64 else 2048
        self.runtime.launch(
            _sort_pairs, (self.stack,), Tiles(num_warps=span // 256),
            ids, self.valid, pairs.sources, pairs.places, pairs.starts, self.tokens, self.held.first,
            CHOICES=self.choices, SPAN=span,
        )  # fmt: skip
        return pairs

    def _plan_gemm(self, kernel: str, weight: Weight, regime: _Regime) -> tuple[Tiles, Pairs]:
        tiles = self.runtime.tuning.pick(
            kernel,
            **weight_key(self.runtime, self.out, weight),
            tokens=regime.tokens,
            tokens_per_expert=cdiv(regime.tokens * self.choices, self.held.total),
        )
        if regime.counts.stop < self.ids.numel():  # the buffer sizes the grid, so most programs would find no job
            tiles = replace(tiles, max_programs=min(tiles.max_programs, 8))
        pairs = Pairs(self.ids, self.held.first, self.valid, from_tokens=kernel == "gate_up")
        if self.sorted:
            table = self._tile_table(self.sorted.starts, tiles.block_m, regime.counts)
            pairs = pairs._replace(table=table, sources=self.sorted.sources)
        return tiles, pairs

    def _tile_table(self, starts: Tensor, block_m: int, counts: range) -> Tensor:
        """Both GEMMs share one if their tiles are equally tall."""
        if (block_m, counts) not in self._tile_tables:
            pairs = self.ids.numel()
            most_tiles = min(pairs, min(pairs, counts.stop) // block_m + self.stack)
            table = starts.new_empty(1 + most_tiles, TILE_FIELDS.value)
            self.runtime.launch(
                _fill_tile_table, (1,), Tiles(), starts, table, self.stack, block_m, counts.start, counts.stop,
                PADDED_STACK=padded(self.stack, 512),
            )  # fmt: skip
            self._tile_tables[block_m, counts] = table
        return self._tile_tables[block_m, counts]

    def _gate_up(self, x: Activations) -> Activations:
        runtime = self.runtime
        weight = self.held.gate_up
        tiles, pairs = self._plan_gemm("gate_up", weight, self.regimes[0])
        expected_pairs = cdiv(self.bucket * self.choices * self.stack, self.held.total)
        split_k = 1 if runtime.deterministic else choose_split_k(runtime, weight, tiles, expected_pairs)
        limit = self.held.swiglu_limit
        return Activations(split_k_gemm(runtime, x, weight, tiles, split_k, True, self.out.dtype, pairs, limit))

    def _gate_up_in_each_regime(self, x: Activations) -> Activations:
        """The input and the result are quantized once for all regimes."""
        held = self.held
        hidden = self.out.new_empty(self.ids.numel(), held.down.columns)
        x = quantized(self.runtime, x, held.gate_up, self.valid)
        for regime in self.regimes:
            tiles, pairs = self._plan_gemm("gate_up", held.gate_up, regime)
            launch_gemm(self.runtime, x, held.gate_up, hidden[None], tiles, True, pairs, swiglu_limit=held.swiglu_limit)
        return quantized(self.runtime, Activations(hidden), held.down, self.place_count)

    def _sum_choices(self, results: Tensor, x: Tensor, weights: Tensor, addend: Tensor | None) -> None:
        assert addend is None or addend.is_contiguous()
        width = self.out.shape[1]
        span = 512
        programs = min(self.tokens * cdiv(width, span), 32 * self.runtime.target.processors)
        self.runtime.launch(
            _combine, (programs,), Tiles(num_warps=4 if self.bucket <= 16 else 1),
            results, self.places, x, self.ids, weights, self.held.live, self.valid, addend, self.out,
            self.tokens, self.held.first, self.stack, width,
            CHOICES=self.choices, PADDED_CHOICES=padded(self.choices), SPAN=span,
            launch_next_early=self.bucket <= _EARLY_TOKENS,
        )  # fmt: skip


def experts(
    runtime: Runtime,
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    held: ExpertWeights,
    valid: Tensor | None = None,
    addend: Callable[[], Tensor] | None = None,
) -> Tensor:
    values = x.values
    assert values.is_contiguous() and ids.is_contiguous() and weights.is_contiguous()
    if not held.down.data.numel():
        return addend().clone() if addend else torch.zeros_like(values)
    out = torch.empty_like(values)
    token_bytes = ids.shape[1] * values.shape[1] * values.element_size()
    round_tokens = padded(SCRATCH_BYTES // token_bytes + 1) // 2  # the largest power of two that fits
    if len(ids) <= round_tokens:
        _Round(runtime, ids, held, valid, out).run(x, weights, addend)
        return out
    for start in range(0, len(ids), round_tokens):
        part = slice(start, start + round_tokens)
        still_valid = None if valid is None else valid - start
        _Round(runtime, ids[part], held, still_valid, out[part]).run(x.rows(part), weights[part])
    return add(runtime, out, addend()) if addend else out
