"""The registers of a batch of waves.

numpy takes little longer for 64 waves than for one, so all waves that stand at the same instruction execute it
together. Every value has the shape [waves, 64], or [waves, 1] if it is scalar, or [1, 1] if it is a constant.
"""

import numpy as np

LANES = 64
LANE = np.arange(LANES)
POISON = 0x7FC17FC1  # NaN as float32, and twice as float16 or bfloat16

# The hardware's numbers of the special SGPRs.
VCC = 106
M0 = 124
EXEC = 126
FIRST_AGPR = 256  # in `Waves.vgpr`


def to_lanes(bits):
    """uint64 [waves, 1] to bool [waves, 64]."""
    return np.unpackbits(np.ascontiguousarray(bits).view(np.uint8), axis=1, bitorder="little").view(bool)


def from_lanes(flags):
    return np.packbits(flags, axis=1, bitorder="little").view(np.uint64)


class Waves:
    """Consecutive waves belong to one program. All registers start as poison, with every lane enabled."""

    def __init__(self, programs, waves_per_program, vgprs, agprs, memory, code_base=0):
        count = programs * waves_per_program
        self.memory = memory
        self.code_base = code_base  # where the code object's address 0 lies in global memory
        self.number = np.arange(count)[:, None]  # in the batch
        self.program = self.number // waves_per_program  # in the batch
        self.index = self.number % waves_per_program  # in its program
        self.sgpr = np.full((EXEC + 2, count, 1), POISON, np.uint32)
        self.sgpr[EXEC:] = 2**32 - 1
        self.vgpr = np.empty((FIRST_AGPR + agprs, count, LANES), np.uint32)
        self.vgpr[:vgprs] = POISON
        self.vgpr[FIRST_AGPR:] = POISON
        self.scc = np.zeros((count, 1), bool)
        self.saturates = np.zeros((count, 1), bool)  # MODE.FP16_OVFL, which also governs conversions to FP8
        self.select(np.ones((count, 1), bool))

    def __len__(self):
        return len(self.number)

    def select(self, running):
        """The next instructions are executed by these waves. The others' registers are read, but never written."""
        self.running = running
        self.running_count = np.count_nonzero(running)
        self._wave_mask = True if self.running_count == len(self) else running  # numpy is faster without a mask
        self._update_lanes()

    def _update_lanes(self):
        self.active = to_lanes(self.sgpr_pair(EXEC)) & self.running  # bool [waves, 64]
        self._lane_mask = True if self.active.all() else self.active

    def keep(self, kept):
        """Drops all other waves. Call `select` next."""
        for name in ("number", "program", "index", "scc", "saturates"):
            setattr(self, name, getattr(self, name)[kept])
        self.sgpr = self.sgpr.compress(kept, axis=1)
        self.vgpr = self.vgpr.compress(kept, axis=1)

    def sgpr_pair(self, first):
        return self.sgpr[first] | self.sgpr[first + 1].astype(np.uint64) << 32

    def vgpr_pair(self, first):
        return self.vgpr[first] | self.vgpr[first + 1].astype(np.uint64) << 32

    def set_sgprs(self, first, words):
        """`words` is uint32 [registers, waves, 1]."""
        end = first + len(words)
        np.copyto(self.sgpr[first:end], words, where=self._wave_mask)
        if end > EXEC:
            self._update_lanes()

    def set_vgprs(self, first, words, lanes=None):
        """`words` is uint32 [registers, waves, 64]. Only the active lanes change, unless `lanes` names others."""
        np.copyto(self.vgpr[first : first + len(words)], words, where=self._lane_mask if lanes is None else lanes)

    def set_whole_vgprs(self, first, words):
        """For the instructions that ignore EXEC."""
        self.set_vgprs(first, words, self._wave_mask)

    def set_scc(self, flag):
        np.copyto(self.scc, flag, where=self._wave_mask)

    def lane_bytes(self, first, count):
        """uint8 [waves, 64, 4 * count]: a copy of what each lane holds in `count` VGPRs."""
        return self.vgpr[first : first + count].transpose(1, 2, 0).copy().view(np.uint8)
