"""Finds missing barriers, whichever order the waves happened to run in.

Between two barriers nothing orders the waves of a program. So there, no wave may read or overwrite a byte of LDS that
another one writes. Storing the same value is harmless, and Triton does it where waves hold copies of a tile. Atomics
commute with each other, so they count as reads.
"""

from typing import NamedTuple

import numpy as np

from emulator.errors import Race
from emulator.memory import Bytes, selected
from emulator.observers import Access, Observer


class _Use(NamedTuple):
    access: Access
    text: str  # of the instruction
    program: np.ndarray  # [waves, 1]
    wave: np.ndarray  # [waves, 1], within the program


class RaceDetector(Observer):
    """Only notes accesses until the next barrier. Most stretches between barriers write nothing, and cost no more."""

    def __init__(self, lds):
        self._lds = lds
        self._uses = []
        self._instruction = None

    def instruction(self, instruction, waves):
        self._instruction = instruction

    def access(self, access, waves):
        if access.space == "lds":
            self._uses.append(_Use(access, self._instruction.text, waves.program, waves.index))

    def barrier(self):
        uses = self._uses
        self._uses = []
        stores = [use for use in uses if use.access.action == "store"]
        atomics = [use for use in uses if use.access.action == "atomic"]
        if stores:
            self._check(stores, uses)
        if atomics:
            self._check(atomics, [use for use in uses if use.access.action == "load"])

    def _check(self, writes, uses):
        writers = Bytes(np.zeros(self._lds.total_bytes, np.uint8))  # 1 + the last wave to write each byte
        for use in writes:
            offsets, marks = self._footprint(use)
            writers.write(offsets, marks.repeat(use.access.size, 1))
        for use in uses:
            offsets, marks = self._footprint(use)
            last = writers.read(offsets, use.access.size)
            clash = (last != 0) & (last != marks)
            if use.access.action == "store" and clash.any():
                clash &= self._lds.bytes.read(offsets, use.access.size) != selected(use.access.data, use.access.mask)
            if clash.any():
                lane, byte = np.argwhere(clash)[0]
                address = selected(use.access.addresses, use.access.mask)[lane] + byte
                raise Race(
                    f"wave {marks[lane, 0] - 1} executes `{use.text}` on byte {address} of LDS, "
                    f"which wave {last[lane, byte] - 1} writes, with no barrier in between"
                )

    def _footprint(self, use):
        """(offsets [lanes], 1 + the wave of each as uint8 [lanes, 1])."""
        marks = selected((use.wave + 1).astype(np.uint8), use.access.mask)
        return self._lds.offsets(use.access, use.program), marks[:, None]
