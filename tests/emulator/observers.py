"""Watching a launch. Add an `Observer` to the driver's list to count instructions, bytes or bank conflicts."""

from collections import Counter
from typing import Literal, NamedTuple

import numpy as np


class Access(NamedTuple):
    """What the last instruction asks of one memory. A scalar load has one lane."""

    space: Literal["global", "lds", "scratch"]
    action: Literal["load", "store", "atomic"]
    addresses: np.ndarray  # int64 [waves, lanes]; in LDS and scratch, from the start of the program's or lane's own
    mask: np.ndarray  # bool [waves, lanes]: the lanes that take part
    size: int  # bytes for each lane
    data: np.ndarray | None = None  # uint8 [waves, lanes, size], for a store


class Observer:
    """Arrays that an observer is given do not change afterwards, except the registers in `waves`."""

    def launch(self, code, launch):
        pass

    def instruction(self, instruction, waves):
        """Before the `waves.running_count` waves in `waves.running` execute it."""

    def access(self, access, waves):
        """After its bounds were checked."""

    def barrier(self):
        """Every wave of the batch has reached a barrier, or its end."""


class Counts(Observer):
    def __init__(self):
        self.launches = Counter()  # by the kernel's name
        self.instructions = Counter()  # by opcode, once for each wave
        self.bytes = Counter()  # by (space, action), as the lanes ask for them: there are no caches

    def launch(self, code, launch):
        self.launches[code.name] += 1

    def instruction(self, instruction, waves):
        self.instructions[instruction.opcode] += waves.running_count

    def access(self, access, waves):
        self.bytes[access.space, access.action] += access.size * np.count_nonzero(access.mask)
