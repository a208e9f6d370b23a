"""A rank's links to the others of its group: every rank's inbox, and the state that its kernels keep between launches.

A rank writes into the others' inboxes and reads only its own, so waiting puts no traffic on a link.

Every word in an inbox shows by itself whether it has arrived. So nothing depends on the order in which stores cross a
link, and there is no flag, fence or atomic. `collectives.py` and `dispatch.py` each say how.

All launches on one `Links` must be in one order, the same on every rank, and never run side by side.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.tuning import Tiles

MOST_RANKS = 8
MOST_PROGRAMS = tl.constexpr(128)  # of a kernel that counts rounds
_POLLS_A_SECOND = 10**6  # roughly: a poll is one trip to memory and one reduction

# The state is int32: the polls that a program may waste in one launch, or -1 after a stall; then each program's round.
_PATIENCE = tl.constexpr(0)
_ROUNDS = tl.constexpr(1)

ARRIVED = tl.constexpr(0)
WAITING = tl.constexpr(1)
STALLED = tl.constexpr(2)
POISON = tl.constexpr(-1)  # in place of a word that never came: NaN in 16 and 32 bits, and `FAULT` as a token


class Links:
    """`addresses` are the ranks' inboxes of `nbytes` each, as this process has mapped them."""

    def __init__(
        self, runtime: Runtime, rank: int, addresses: Sequence[int], nbytes: int, device: torch.device
    ) -> None:
        self.runtime = runtime
        self.rank = rank
        self.ranks = len(addresses)
        self.inbox = addresses[rank]
        self.nbytes = nbytes
        self.programs = runtime.target.processors  # a waiting program keeps its place, so all must fit at once
        self._addresses = torch.tensor(addresses, dtype=torch.int64, device=device)
        self._state = torch.zeros(_ROUNDS.value + MOST_PROGRAMS.value, dtype=torch.int32, device=device)
        # On the host, which so reads it without a copy or a wait.
        self._alarm = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")

    def restart(self, seconds: float) -> None:
        """While no rank launches, and with the inbox zeroed. From now on a launch gives up after about `seconds`."""
        self._state.zero_()
        self._state[_PATIENCE.value] = min(round(seconds * _POLLS_A_SECOND), 2**31 - 1)
        self._alarm.zero_()

    @property
    def stalled(self) -> bool:
        """Whether a launch has given up. Its results are poison, and so are those of all later ones."""
        return bool(self._alarm.item())

    def launch(self, kernel: Any, jobs: int, threads: int, *arguments: Any, **constants: Any) -> None:
        """No tile that the kernel polls may be smaller than `threads`: two threads' copies of a word could differ."""
        self.runtime.launch(
            kernel, (min(jobs, self.programs),), tiles_of(self.runtime, threads),
            *arguments, self._addresses, self._state, self._alarm, self.rank,
            RANKS=self.ranks, AMD=self.runtime.target.amd, **constants,
        )  # fmt: skip


def tiles_of(runtime: Runtime, threads: int) -> Tiles:
    """One stage, since a load that is issued ahead of its loop's turn is no poll."""
    return Tiles(num_warps=threads // (64 if runtime.target.amd else 32), num_stages=1)


@triton.jit
def inbox_of(addresses, rank, WORD: tl.constexpr):
    return tl.load(addresses + rank).to(tl.pointer_type(WORD))


@triton.jit
def all_inboxes(addresses, RANKS: tl.constexpr, WORD: tl.constexpr):
    """Ahead of the stores. On AMD, waiting for a load also waits for every earlier store to cross its link."""
    inboxes = ()
    for peer in tl.static_range(RANKS):
        inboxes += (inbox_of(addresses, peer, WORD),)  # type: ignore[assignment]
    return inboxes


@triton.jit
def post(pointers, words, mask=None):
    """Written through every cache."""
    tl.store(pointers, words, mask, cache_modifier=".wt")


@triton.jit
def peek(pointers, mask, AMD: tl.constexpr):
    """Read past every cache. AMD's buffer loads drop `volatile`, and NVIDIA's assembler refuses the two together."""
    return tl.load(pointers, mask, cache_modifier=".cv" if AMD else "", volatile=True)


@triton.jit
def patience(state):
    return tl.load(state + _PATIENCE)


@triton.jit
def judge(missing, polls):
    """One poll's verdict, and the polls that are left.

    Warps may have read different patience, if another program has just stalled. The reduction makes them agree.
    """
    verdict = tl.max(tl.where(polls < missing.to(tl.int32), STALLED, missing.to(tl.int32)))
    if verdict == WAITING:
        tl.debug_barrier()  # no compiler moves a load across it, and so out of the loop
    return verdict, tl.where(verdict == STALLED, -1, polls - verdict)


@triton.jit
def report(state, alarm, polls):
    """At the end of every kernel."""
    if polls < 0:
        tl.store(state + _PATIENCE, -1)
        post(alarm, 1)


@triton.jit
def next_round(state):
    """Counted on the device, since a graph would freeze an argument."""
    return tl.load(state + _ROUNDS + tl.program_id(0)) + 1


@triton.jit
def end_round(state, number):
    """A program also counts for some that this grid lacks, so that all counters agree whatever the next grid is."""
    tl.debug_barrier()  # every warp has read the counter
    programs = tl.arange(0, MOST_PROGRAMS)
    tl.store(state + _ROUNDS + programs, number, programs % tl.num_programs(0) == tl.program_id(0))


@triton.jit
def unpack(words, DTYPE: tl.constexpr):
    """The two values of each word, in float32. A float32 word gives its value twice."""
    if tl.float32 == DTYPE:
        low = words.to(tl.float32, bitcast=True)
        high = low
    else:
        low = words.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        high = (words >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def pack(low, high, DTYPE: tl.constexpr):
    if tl.float32 == DTYPE:
        words = low.to(tl.int32, bitcast=True)
    else:
        words = low.to(DTYPE).to(tl.int16, bitcast=True).to(tl.int32) & 0xFFFF
        words |= high.to(DTYPE).to(tl.int16, bitcast=True).to(tl.int32) << 16
    return words


FLOATS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def as_words(x: torch.Tensor, alignment: int = 4) -> torch.Tensor:
    """Flat int32. A view, if `x` is contiguous and starts at a multiple of `alignment` bytes."""
    flat = x.contiguous().view(-1)
    if flat.storage_offset() * flat.element_size() % alignment:
        flat = flat.clone()
    return flat.view(torch.int32)
