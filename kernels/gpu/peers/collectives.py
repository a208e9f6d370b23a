"""All-reduce, all-gather, reduce-scatter, all-to-all and broadcast, a launch each. Sums are in float32, in rank order.

A packet is 64 bits, which a store moves whole: a word of data and the number of its round. The receiver polls the
packets themselves. That doubles the bytes, which costs little where latency is the bound.

An inbox has two banks, for odd and even rounds. In every round each rank hears from every other. So a rank that starts
round n + 2 knows that all have started round n + 1, and have therefore finished with the bank that it now overwrites.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels.formats import UNQUANTIZED
from mlaserve.kernels.gpu.norm import normalize
from mlaserve.kernels.gpu.peers.links import (
    ARRIVED,
    FLOATS,
    MOST_PROGRAMS,
    POISON,
    WAITING,
    Links,
    all_inboxes,
    as_words,
    end_round,
    inbox_of,
    judge,
    next_round,
    pack,
    patience,
    peek,
    post,
    report,
    unpack,
)
from mlaserve.kernels.gpu.quantize import quantized_buffers, store_quantized
from mlaserve.kernels.gpu.runtime import cdiv, pdl_wait
from mlaserve.kernels.tuning import padded
from mlaserve.kernels.types import Activations, Weight

INBOX_BYTES = 2**25  # for 256 tokens of 7,168 in two shots
_PACKET_BYTES = 8
_SPAN = 256
_THREADS = 128


@triton.jit
def _bank(number, BANK: tl.constexpr):
    return (number & 1) * BANK


@triton.jit
def _packets(words, number):
    return number.to(tl.int64) << 32 | words.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _is_stale(packets, number):
    return (packets >> 32).to(tl.int32) != number


@triton.jit
def _send_to_all(inboxes, at, words, number, RANKS: tl.constexpr):
    packets = _packets(words, number)
    for peer in tl.static_range(RANKS):
        post(inboxes[peer] + at + tl.arange(0, words.shape[0]), packets)


@triton.jit
def _scatter(inboxes, at, x, columns, section, size, number, RANKS: tl.constexpr):
    """To each rank, `columns` of its section of `x`, which has `size` words in all."""
    parts = ()
    for peer in tl.static_range(RANKS):  # all loads first, since none may pass a store
        offsets = peer * section + columns
        parts += (tl.load(x + offsets, (columns < section) & (offsets < size), 0),)  # type: ignore[assignment]
    for peer in tl.static_range(RANKS):
        post(inboxes[peer] + at + tl.arange(0, columns.shape[0]), _packets(parts[peer], number))


@triton.jit
def _receive(slots, number, polls, RANKS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr, AMD: tl.constexpr):
    """SPAN words from each rank, side by side in a TILE, and the polls that are left."""
    lanes = tl.arange(0, TILE)
    sent = lanes < RANKS * SPAN
    words = tl.zeros((TILE,), tl.int32)
    verdict = tl.full((), WAITING, tl.int32)
    while verdict == WAITING:
        packets = peek(slots + lanes, sent, AMD)
        words = packets.to(tl.int32)
        verdict, polls = judge(sent & _is_stale(packets, number), polls)
    return tl.where(sent, tl.where(verdict == ARRIVED, words, POISON), 0), polls


@triton.jit
def _receive_sum(slots, number, polls, RANKS: tl.constexpr, SPAN: tl.constexpr, DTYPE: tl.constexpr, AMD: tl.constexpr):
    """The sum of SPAN words from each rank, and the polls that are left."""
    lanes = tl.arange(0, SPAN)
    low = tl.zeros((SPAN,), tl.float32)
    high = tl.zeros((SPAN,), tl.float32)
    verdict = tl.full((), WAITING, tl.int32)
    while verdict == WAITING:
        packets = peek(slots + lanes, None, AMD)
        missing = _is_stale(packets, number)
        low, high = unpack(packets.to(tl.int32), DTYPE)
        for peer in tl.static_range(1, RANKS):
            packets = peek(slots + peer * SPAN + lanes, None, AMD)
            missing |= _is_stale(packets, number)
            more_low, more_high = unpack(packets.to(tl.int32), DTYPE)
            low += more_low
            high += more_high
        verdict, polls = judge(missing, polls)
    return tl.where(verdict == ARRIVED, pack(low, high, DTYPE), POISON), polls


@triton.jit(do_not_specialize=["section", "size", "rank"], do_not_specialize_on_alignment=["x", "out"])
def _exchange(
    x, out, section, size, addresses, state, alarm, rank,
    SCATTER: tl.constexpr, SUM: tl.constexpr, GATHER: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
    BANK: tl.constexpr, RANKS: tl.constexpr, AMD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each rank gets a `section` of words from every rank: its own under SCATTER, or else all of `x`.

    With SUM, a dtype, it adds them. With GATHER it joins them, or with both, the ranks' sums. `size` counts the words
    of whichever of `x` and `out` has several sections.

    Grid:   a program for each span of a section, up to MOST_PROGRAMS; further spans are looped over.
    Tile:   SPAN words of each rank.
    Layout: a bank is [shots, spans, senders, SPAN] packets. The last span is sent whole.
    Bound:  one trip over a link for each shot.
    Why:    all sends come before the first wait, so that the spans' trips overlap.
    """
    inboxes = all_inboxes(addresses, RANKS, tl.int64)
    inbox = inbox_of(addresses, rank, tl.int64)
    lanes = tl.arange(0, SPAN)
    spans = tl.cdiv(section, SPAN)

    pdl_wait(PDL)
    number = next_round(state)
    polls = patience(state)
    shot = _bank(number, BANK)
    for span in range(tl.program_id(0), spans, tl.num_programs(0)):
        columns = span * SPAN + lanes
        at = shot + (span * RANKS + rank) * SPAN
        if SCATTER:
            _scatter(inboxes, at, x, columns, section, size, number, RANKS)
        else:
            _send_to_all(inboxes, at, tl.load(x + columns, columns < section, 0), number, RANKS)

    if SUM is not None:
        next_shot = shot + spans * RANKS * SPAN
        for span in range(tl.program_id(0), spans, tl.num_programs(0)):
            total, polls = _receive_sum(inbox + shot + span * RANKS * SPAN, number, polls, RANKS, SPAN, SUM, AMD)
            if GATHER:
                _send_to_all(inboxes, next_shot + (span * RANKS + rank) * SPAN, total, number, RANKS)
            else:
                tl.store(out + span * SPAN + lanes, total, span * SPAN + lanes < section)
        shot = next_shot

    if GATHER:
        for span in range(tl.program_id(0), spans, tl.num_programs(0)):
            words, polls = _receive(inbox + shot + span * RANKS * SPAN, number, polls, RANKS, SPAN, TILE, AMD)
            within = span * SPAN + tl.arange(0, TILE) % SPAN
            offsets = tl.arange(0, TILE) // SPAN * section + within
            tl.store(out + offsets, words, (within < section) & (offsets < size))
    end_round(state, number)
    report(state, alarm, polls)


def _bank_packets(links: Links) -> int:
    return links.nbytes // (2 * _PACKET_BYTES)


def _check_room(links: Links, packets: int) -> None:
    if packets > _bank_packets(links):
        raise OverflowError(f"a message of {packets} packets exceeds the inbox's {_bank_packets(links)}")


def _launch_exchange(
    links: Links, x: Tensor, out: Tensor, scatter: bool = False, add: bool = False, gather: bool = False
) -> Tensor:
    words = as_words(x)
    results = as_words(out)
    section = cdiv(len(words), links.ranks) if scatter else len(words)
    spans = cdiv(section, _SPAN)
    _check_room(links, (add + gather) * spans * links.ranks * _SPAN)
    links.launch(
        _exchange, min(spans, MOST_PROGRAMS.value), _THREADS, words, results, section, max(len(words), len(results)),
        SCATTER=scatter, SUM=FLOATS[x.dtype] if add else None, GATHER=gather,
        SPAN=_SPAN, TILE=padded(links.ranks) * _SPAN, BANK=_bank_packets(links),
    )  # fmt: skip
    return out


# Each rank's part of a message must be whole words. One that is too large raises OverflowError before any launch.


def one_shot(links: Links, x: Tensor) -> Tensor:
    """All-reduce: every rank adds all of the message."""
    return _launch_exchange(links, x, x.new_empty(x.shape), add=True)


def two_shot(links: Links, x: Tensor) -> Tensor:
    """All-reduce: every rank adds a section and sends that on. A link carries 2 / ranks of the message."""
    return _launch_exchange(links, x, x.new_empty(x.shape), scatter=True, add=True, gather=True)


def all_gather(links: Links, x: Tensor) -> Tensor:
    return _launch_exchange(links, x, x.new_empty(links.ranks * len(x), *x.shape[1:]), gather=True)


def reduce_scatter(links: Links, x: Tensor) -> Tensor:
    return _launch_exchange(links, x, x.new_empty(len(x) // links.ranks, *x.shape[1:]), scatter=True, add=True)


def all_to_all(links: Links, x: Tensor) -> Tensor:
    """Section i of `x` goes to rank i, and section i of the result comes from it."""
    return _launch_exchange(links, x, x.new_empty(x.shape), scatter=True, gather=True)


def broadcast(links: Links, x: Tensor) -> Tensor:
    """The first rank's `x`. All ranks send, since the first must not get two rounds ahead."""
    return _launch_exchange(links, x, x.new_empty(x.shape), gather=True)


@triton.jit(do_not_specialize=["rows", "rank"], do_not_specialize_on_alignment=["x"])
def _all_reduce_norm(
    x, residual, weight, out, new_residual, data, scales, eps, scale, rows, addresses, state, alarm, rank,
    WIDTH: tl.constexpr, WORDS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATIONS: tl.constexpr, BANK: tl.constexpr, RANKS: tl.constexpr, AMD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """An all-reduce in two shots, then residual + RMSNorm + quantization.

    Grid:   a program a row, up to MOST_PROGRAMS; further rows are looped over.
    Tile:   the row of WORDS, of which each rank adds SPAN.
    Layout: a bank is [shots, rows, senders, SPAN] packets.
    Bound:  two trips over a link.
    Why:    a norm needs its row in one program. In one shot, that program would move the row once for each rank.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    inboxes = all_inboxes(addresses, RANKS, tl.int64)
    inbox = inbox_of(addresses, rank, tl.int64)
    columns = tl.arange(0, TILE * (WIDTH // WORDS))
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside, 0.0)

    pdl_wait(PDL)
    number = next_round(state)
    polls = patience(state)
    first = _bank(number, BANK)
    second = first + rows * RANKS * SPAN
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = first + (row * RANKS + rank) * SPAN
        _scatter(inboxes, at, x + row * WORDS, tl.arange(0, SPAN), SPAN, WORDS, number, RANKS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        total, polls = _receive_sum(inbox + first + row * RANKS * SPAN, number, polls, RANKS, SPAN, DTYPE, AMD)
        _send_to_all(inboxes, second + (row * RANKS + rank) * SPAN, total, number, RANKS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        before = tl.load(residual + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        words, polls = _receive(inbox + second + row * RANKS * SPAN, number, polls, RANKS, SPAN, TILE, AMD)
        low, high = unpack(words, DTYPE)
        summed = low if WIDTH == WORDS else tl.interleave(low, high)
        values = (before + scale * summed).to(DTYPE)
        tl.store(new_residual + row * WIDTH + columns, values, inside)
        values = normalize(values, gain, eps, WIDTH)
        tl.store(out + row * WIDTH + columns, values, inside)
        if ACTIVATIONS.quantized:
            store_quantized(values, data, scales, row, 0, WIDTH, GROUP, ACTIVATIONS)
    end_round(state, number)
    report(state, alarm, polls)


def all_reduce_norm(
    links: Links, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float, feeds: Weight | None
) -> tuple[Activations, Tensor]:
    """`Ops.add_rmsnorm` of the ranks' sum."""
    rows, width = x.shape
    words = width * x.element_size() // 4
    span = padded(cdiv(words, links.ranks), _THREADS)
    _check_room(links, 2 * rows * links.ranks * span)
    out = torch.empty_like(residual)
    new_residual = torch.empty_like(residual)
    activations = UNQUANTIZED
    group = 1
    buffers = None
    if feeds is not None and feeds.activations.quantized:
        activations = feeds.activations
        group = feeds.activation_group
        buffers = quantized_buffers(x, feeds)
    links.launch(
        _all_reduce_norm, min(rows, MOST_PROGRAMS.value), min(span, 512),
        as_words(x), residual, weight, out, new_residual, *(buffers or (None, None)), eps, scale, rows,
        WIDTH=width, WORDS=words, SPAN=span, TILE=padded(links.ranks) * span, GROUP=group, ACTIVATIONS=activations,
        BANK=_bank_packets(links),
    )  # fmt: skip
    return Activations(out, buffers, (activations, group)), new_residual
