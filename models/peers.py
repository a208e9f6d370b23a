"""Which of a group's messages go over peer memory. `server/worker/peers.py` decides that at the start."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

_MOVES = ("all_gather", "all_to_all", "broadcast")  # these add nothing, so they take any dtype
_WORD_BYTES = 4

# Round numbers have 32 bits. Starting afresh this often, a step could have 16,384 rounds before one came up twice.
RENEWAL_STEPS = 2**18


class PeerTimeout(RuntimeError):
    """The ranks are out of step for good."""


class Inbox(Protocol):
    @property
    def stalled(self) -> bool: ...

    def renew(self) -> None:
        """Call on every rank. Back to the first round, unless it has stalled."""


class Choice(NamedTuple):
    most_bytes: int  # of the caller's tensor
    kernel: Callable[..., Any] | None  # None: the library


class Peers:
    """All ranks hold the same choices, and pick by shape and dtype alone. So they never disagree."""

    def __init__(self, name: str, ranks: int, dtype: torch.dtype, inbox: Inbox) -> None:
        self.choices: dict[str, list[Choice]] = defaultdict(list)  # by operation, ascending
        self._name = name
        self._ranks = ranks
        self._dtype = dtype
        self._inbox = inbox
        self._steps = 0

    def pick(self, operation: str, x: Tensor) -> Callable[..., Any] | None:
        unit = _WORD_BYTES * (self._ranks if operation in ("reduce_scatter", "all_to_all") else 1)
        if not x.nbytes or x.nbytes % unit or (operation not in _MOVES and x.dtype != self._dtype):
            return None
        return next((choice.kernel for choice in self.choices[operation] if x.nbytes <= choice.most_bytes), None)

    def raise_if_stalled(self) -> None:
        if self._inbox.stalled:
            raise PeerTimeout(
                f"a collective over peer memory gave up waiting for another rank of the {self._name} group. "
                "--disable-custom-all-reduce serves without peer memory"
            )

    def end_step(self) -> None:
        self._steps += 1
        if self._steps % RENEWAL_STEPS == 0:
            self._inbox.renew()
        self.raise_if_stalled()
