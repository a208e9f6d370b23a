"""Runs a few lines of assembly without a kernel around them, for tests of single instructions."""

import numpy as np

from emulator import llvm, scheduler
from emulator.isa import Instructions
from emulator.memory import GlobalMemory, Memory, Span
from emulator.races import RaceDetector
from emulator.waves import LANE, Waves

LDS_BYTES = 4096
SCRATCH_BYTES = 64
_REGISTERS = 64


class Snippets:
    """Several pieces of assembly, since each call of LLVM takes longer than running one."""

    def __init__(self, sources, arch):
        self._names = {source: f"snippet{index}" for index, source in enumerate(dict.fromkeys(sources))}
        program = "".join(f"{name}:\n{source}\ns_endpgm\n" for source, name in self._names.items())
        self._listing = llvm.disassemble(llvm.assemble(program, arch), arch)
        self._instructions = Instructions(self._listing.lines, arch)

    def run(self, source, waves):
        """Leaves the results in `waves`."""
        entry = self._listing.symbols[self._names[source]]
        waves.memory.observers.append(RaceDetector(waves.memory.lds))
        with np.errstate(all="ignore"):
            scheduler.run(self._instructions, entry, waves, waves.memory.observers)


def make_waves(count=1, array=None):
    """One program. v0 holds the lane, s2 the wave, and s[0:1] the address of `array`, which is all global memory."""
    array = np.zeros(1, np.uint8) if array is None else array
    memory = Memory(GlobalMemory([Span.of(array)]), 1, count, LDS_BYTES, SCRATCH_BYTES)
    waves = Waves(1, count, _REGISTERS, _REGISTERS, memory)
    waves.vgpr[0] = LANE
    waves.sgpr[0] = array.ctypes.data & 0xFFFFFFFF
    waves.sgpr[1] = array.ctypes.data >> 32
    waves.sgpr[2] = waves.index
    return waves
