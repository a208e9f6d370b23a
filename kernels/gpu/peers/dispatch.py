"""Expert dispatch and combine, a launch each. A token's row goes only to the ranks that hold one of its experts.

These messages are bound by their bytes, so they carry no round numbers. Instead an empty inbox is all zeros, no word
is ever sent as zero, and the receiver zeroes what it has read. Words travel inverted, so the one that cannot be sent
is all ones. That is a NaN, and goes as another NaN.

One bank takes tokens and the other answers. In each launch a rank hears from every other: a header for each token in
the dispatch, and one word in the combine. So it knows that all have emptied the bank that it writes next.

Without links the same kernels fill a local buffer, a library's all-to-all moves it, and a second launch reads it. A
graph fixes that message's size, so there the unused slots travel too. A row that arrives empty becomes NaN.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.gpu.peers.links import (
    ARRIVED,
    FLOATS,
    POISON,
    WAITING,
    Links,
    all_inboxes,
    as_words,
    judge,
    pack,
    patience,
    peek,
    post,
    report,
    tiles_of,
    unpack,
)
from mlaserve.kernels.gpu.quantize import quantized
from mlaserve.kernels.gpu.runtime import Runtime, cdiv, pdl_wait
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import Activations, Weight

_THREADS = tl.constexpr(256)
_LINE = 32  # words; every part of a slot starts at a cache line

_Pair = tuple[Tensor, Tensor | None]  # rows and their scales


class Library(NamedTuple):
    """In place of `Links`."""

    runtime: Runtime
    ranks: int
    all_to_all: Callable[[Tensor, Tensor], Tensor]


@triton.jit
def _wire(words):
    return tl.where(words == -1, 1, ~words)


@triton.jit
def _inbox(addresses, rank):
    """The compiler cannot see that a loaded address is aligned, and would move one word a thread at a time."""
    return tl.multiple_of(tl.load(addresses + rank).to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def _take(slot, polls, WORDS: tl.constexpr, TILE: tl.constexpr, LINKED: tl.constexpr, AMD: tl.constexpr):
    """Waits for WORDS and empties their place. Returns them, and the polls that are left."""
    lanes = tl.arange(0, TILE)
    sent = lanes < WORDS
    words = tl.zeros((TILE,), tl.int32)
    verdict = tl.full((), WAITING, tl.int32)
    left = polls
    while verdict == WAITING:
        words = peek(slot + lanes, sent, AMD)
        verdict, left = judge(sent & (words == 0), left)
    if LINKED:  # a library's loss harms only its own row
        post(slot + lanes, 0, sent)
        polls = left
    return tl.where(verdict == ARRIVED, ~words, POISON), polls


@triton.jit
def _owners(ids, EXPERTS: tl.constexpr, RANKS: tl.constexpr):
    """The rank of each expert, or -1 for none. The first ranks hold one more, if the experts do not divide."""
    each: tl.constexpr = EXPERTS // RANKS
    spare: tl.constexpr = EXPERTS % RANKS
    owners = ids // (each + 1)
    if each > 0:
        owners = tl.where(owners < spare, owners, (ids - spare) // each)
    return tl.where(ids < 0, -1, owners)


@triton.jit
def _any(truths):
    return tl.max(truths.to(tl.int32)) > 0


@triton.jit
def _choices_of(ids, token, CHOICES: tl.constexpr, PADDED: tl.constexpr):
    choices = tl.arange(0, PADDED)
    return tl.load(ids + token * CHOICES + choices, choices < CHOICES, -1)


@triton.jit(do_not_specialize=["tokens", "rank"], do_not_specialize_on_alignment=["x_scales", "ids", "weights"])
def _dispatch(
    x, x_scales, ids, weights, rows, scales, their_ids, their_weights, elements, values, tokens,
    buffer, addresses, state, alarm, rank,
    CHOICES: tl.constexpr, PADDED_CHOICES: tl.constexpr, HEADER: tl.constexpr, WORDS: tl.constexpr,
    SCALES: tl.constexpr, SLOT: tl.constexpr, TILE: tl.constexpr, EXPERTS: tl.constexpr,
    SEND: tl.constexpr, RECEIVE: tl.constexpr, RANKS: tl.constexpr, AMD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Everything is int32 words, but for `elements`, which is `rows` as FP8, and `values`, which is that dequantized.

    Grid:   programs loop over this rank's tokens, then over all ranks'.
    Tile:   one token.
    Layout: a bank is [senders, tokens] slots: the ids and the weights; from HEADER on, the row and then its SCALES.
    Bound:  the links' bandwidth.
    Why:    a token keeps its index, so no count travels and the experts' launches have a fixed size.
    """
    LINKED: tl.constexpr = buffer is None
    lanes = tl.arange(0, TILE)
    is_row = lanes < WORDS
    is_scale = ~is_row & (lanes < WORDS + SCALES)
    inbox = _inbox(addresses, rank) if LINKED else buffer
    if LINKED:
        inboxes = all_inboxes(addresses, RANKS, tl.int32)

    pdl_wait(PDL)
    if SEND:
        choices = tl.arange(0, PADDED_CHOICES)
        for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
            chosen = _choices_of(ids, token, CHOICES, PADDED_CHOICES)
            shares = _choices_of(weights, token, CHOICES, PADDED_CHOICES)
            words = tl.load(x + token * WORDS + lanes, is_row, 0)
            if SCALES > 0:
                words |= tl.load(x_scales + token * SCALES + tl.maximum(lanes - WORDS, 0), is_scale, 0)
            owners = _owners(chosen, EXPERTS, RANKS)
            for peer in tl.static_range(RANKS):
                held = owners == peer
                if LINKED:
                    slot = tl.multiple_of(inboxes[peer] + (rank * tokens + token) * SLOT, 16)
                else:
                    slot = buffer + tl.cast(peer * tokens + token, tl.int64) * SLOT
                post(slot + choices, _wire(tl.where(held, chosen + 1, 0)), choices < CHOICES)
                post(slot + CHOICES + choices, _wire(shares), choices < CHOICES)
                if _any(held):
                    post(slot + HEADER + lanes, _wire(words), is_row | is_scale)

    if RECEIVE:
        polls = patience(state) if LINKED else tl.zeros((), tl.int32)
        fields = tl.arange(0, _THREADS)
        is_id = fields < CHOICES
        is_weight = ~is_id & (fields < 2 * CHOICES)
        for index in range(tl.program_id(0), RANKS * tokens, tl.num_programs(0)):
            job = tl.cast(index, tl.int64)
            header, polls = _take(inbox + job * SLOT, polls, 2 * CHOICES, _THREADS, LINKED, AMD)
            tl.store(their_ids + job * CHOICES + fields, tl.maximum(header, 0) - 1, is_id)
            tl.store(their_weights + job * CHOICES + tl.maximum(fields - CHOICES, 0), header, is_weight)
            body = tl.zeros((TILE,), tl.int32)
            if _any(is_id & (header > 0)):
                body, polls = _take(inbox + job * SLOT + HEADER, polls, WORDS + SCALES, TILE, LINKED, AMD)
            tl.store(rows + job * WORDS + lanes, body, is_row)
            if SCALES > 0:
                tl.store(scales + job * SCALES + tl.maximum(lanes - WORDS, 0), body, is_scale)
                _dequantize(elements + job * 4 * WORDS, scales + job * SCALES, values + job * 4 * WORDS, 4 * WORDS,
                            4 * WORDS // SCALES, 4 * TILE)  # fmt: skip
        if LINKED:
            report(state, alarm, polls)


@triton.jit
def _dequantize(elements, scales, values, WIDTH: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr):
    """A row that this program has just stored. The experts' sentinel reads the values."""
    tl.debug_barrier()
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    scale = tl.load(scales + columns // GROUP, inside).to(tl.float32, bitcast=True)
    tl.store(values + columns, tl.load(elements + columns, inside).to(tl.float32) * scale, inside)


@triton.jit(do_not_specialize=["tokens", "rank"], do_not_specialize_on_alignment=["ids"])
def _combine(
    answers, their_ids, ids, out, tokens, buffer, addresses, state, alarm, rank,
    CHOICES: tl.constexpr, PADDED_CHOICES: tl.constexpr, WORDS: tl.constexpr, SLOT: tl.constexpr, TILE: tl.constexpr,
    DTYPE: tl.constexpr, BANK: tl.constexpr, EXPERTS: tl.constexpr,
    SEND: tl.constexpr, RECEIVE: tl.constexpr, RANKS: tl.constexpr, AMD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Returns the answers, and adds a token's in rank order. The sender's own routing says which it waits for.

    Grid:   programs loop over all ranks' tokens, then over this rank's.
    Tile:   one token.
    Layout: the bank is [senders, tokens] rows, from word BANK on. The ranks' single words lie just before it.
    Bound:  the links' bandwidth.
    """
    LINKED: tl.constexpr = buffer is None
    lanes = tl.arange(0, TILE)
    inside = lanes < WORDS
    inbox = _inbox(addresses, rank) + BANK if LINKED else buffer

    pdl_wait(PDL)
    if LINKED:
        for other in range(tl.program_id(0), RANKS, tl.num_programs(0)):
            post(_inbox(addresses, other) + BANK - RANKS + rank, 1)
    if SEND:
        for index in range(tl.program_id(0), RANKS * tokens, tl.num_programs(0)):
            job = tl.cast(index, tl.int64)
            if LINKED:
                slot = _inbox(addresses, index // tokens) + BANK + (rank * tokens + index % tokens) * SLOT
            else:
                slot = buffer + job * SLOT
            if _any(_choices_of(their_ids, job, CHOICES, PADDED_CHOICES) >= 0):
                post(slot + lanes, _wire(tl.load(answers + job * WORDS + lanes, inside, 0)), inside)
            elif not LINKED:
                post(slot, 0)  # shows up at a rank that did ask

    if RECEIVE:
        polls = patience(state) if LINKED else tl.zeros((), tl.int32)
        for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
            owners = _owners(_choices_of(ids, token, CHOICES, PADDED_CHOICES), EXPERTS, RANKS)
            low = tl.zeros((TILE,), tl.float32)
            high = tl.zeros((TILE,), tl.float32)
            for peer in range(RANKS):
                if _any(owners == peer):
                    source = inbox + tl.cast(peer * tokens + token, tl.int64) * SLOT
                    words, polls = _take(source, polls, WORDS, TILE, LINKED, AMD)
                    more_low, more_high = unpack(words, DTYPE)
                    low += more_low
                    high += more_high
            tl.store(out + token * WORDS + lanes, pack(low, high, DTYPE), inside)
        if LINKED:
            if tl.program_id(0) == 0:
                _, polls = _take(inbox - RANKS, polls, RANKS, _THREADS, LINKED, AMD)
            report(state, alarm, polls)


def _lines(words: int) -> int:
    return cdiv(words, _LINE) * _LINE


def inbox_bytes(ranks: int, tokens: int, choices: int, row_bytes: int) -> int:
    """For up to `tokens` a rank."""
    return 2 * 4 * (ranks * tokens * (_lines(2 * choices) + _lines(row_bytes // 4)) + _LINE)


def _launch(via: Links | Library, kernel: Any, tokens: int, *arguments: Any, **constants: Any) -> None:
    jobs = via.ranks * tokens
    if isinstance(via, Links):
        if 4 * (jobs * constants["SLOT"] + _LINE) > via.nbytes // 2:
            raise OverflowError(f"{tokens} tokens a rank exceed the inbox")
        via.launch(kernel, jobs, _THREADS.value, *arguments, tokens, None, SEND=True, RECEIVE=True, **constants)
        return

    def half(buffer: Tensor, send: bool) -> None:
        via.runtime.launch(
            kernel, (min(jobs, 8 * via.runtime.target.processors),), tiles_of(via.runtime, _THREADS.value),
            *arguments, tokens, buffer, None, None, None, None,
            SEND=send, RECEIVE=not send, RANKS=via.ranks, AMD=via.runtime.target.amd, **constants,
        )  # fmt: skip

    outgoing = arguments[0].new_empty(jobs, constants["SLOT"])
    half(outgoing, send=True)
    half(via.all_to_all(outgoing, torch.empty_like(outgoing)), send=False)


def travels_in_fp8(feeds: Weight | None) -> bool:
    return feeds is not None and feeds.activations.bits == 8 and feeds.columns % feeds.activation_group == 0


def dispatch(
    via: Links | Library, x: Tensor, ids: Tensor, weights: Tensor, experts: int, feeds: Weight | None
) -> tuple[Activations, Tensor, Tensor]:
    """Every rank's tokens, with their ids and weights. There are `experts` on all ranks together.

    Other ranks' experts become -1, and a token with none here is zeros. `feeds` is the experts' first weight.
    """
    tokens, choices = ids.shape
    jobs = via.ranks * tokens
    arrived = Activations(x.new_empty(jobs, x.shape[1]))
    their_ids = ids.new_empty(jobs, choices)
    their_weights = weights.new_empty(jobs, choices)
    sent: _Pair = as_words(x, alignment=16), None
    received: _Pair = as_words(arrived.values), None
    dequantizing: tuple[Tensor | None, ...] = None, None
    groups = 0
    if feeds is not None and travels_in_fp8(feeds):
        own = quantized(via.runtime, Activations(x), feeds)
        assert own.quantized
        data, scales = (part.new_empty(jobs, part.shape[1]) for part in own.quantized)
        arrived = Activations(arrived.values, (data, scales), own.form)
        sent = as_words(own.quantized[0]), as_words(own.quantized[1])
        received = as_words(data), as_words(scales)
        dequantizing = data, arrived.values
        groups = scales.shape[1]
    words = len(sent[0]) // tokens
    header = _lines(2 * choices)
    _launch(
        via, _dispatch, tokens,
        *sent, ids, as_words(weights), *received, their_ids, as_words(their_weights), *dequantizing,
        CHOICES=choices, PADDED_CHOICES=padded(choices), HEADER=header, WORDS=words, SCALES=groups, EXPERTS=experts,
        SLOT=header + _lines(words + groups), TILE=padded(words + groups, _THREADS.value),
    )  # fmt: skip
    return arrived, their_ids, their_weights


def combine(via: Links | Library, answers: Tensor, their_ids: Tensor, ids: Tensor, experts: int) -> Tensor:
    """The sums for this rank's tokens. Must follow each `dispatch`, with the ids that it gave and took."""
    tokens, choices = ids.shape
    out = answers.new_empty(tokens, answers.shape[1])
    words = answers.shape[1] * answers.element_size() // 4
    _launch(
        via, _combine, tokens, as_words(answers), their_ids, ids, as_words(out),
        CHOICES=choices, PADDED_CHOICES=padded(choices), WORDS=words, SLOT=_lines(words), EXPERTS=experts,
        TILE=padded(words, _THREADS.value), DTYPE=FLOATS[answers.dtype],
        BANK=via.nbytes // 8 if isinstance(via, Links) else 0,
    )  # fmt: skip
    return out


def exchange(
    via: Links | Library,
    experts: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    feeds: Weight | None,
    run: Callable[[Activations, Tensor, Tensor], Tensor],
) -> Tensor:
    """Dispatch, `run` this rank's experts, and combine."""
    arrived, their_ids, their_weights = dispatch(via, x, ids, weights, experts, feeds)
    return combine(via, run(arrived, their_ids, their_weights), their_ids, ids, experts)
