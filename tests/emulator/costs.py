"""Counts from which a kernel's waste can be read. None of them is a time."""

import re
from typing import NamedTuple

import numpy as np

from emulator.driver import LDS_BYTES
from emulator.observers import Observer
from emulator.waves import LANE

_MFMA_SHAPE = re.compile(r"v_mfma_\w*?(\d+)x(\d+)x(\d+)")
_SIMDS = 4  # of a compute unit
_SIMD_REGISTERS = 512  # for each lane, vector and accumulator ones together
_SIMD_WAVES = 8
_BANK_BYTES = 4

# The LDS serves a wave in phases, and lanes conflict only within one. 16-byte reads group the lanes as AMD's Composable
# Kernel manual says for gfx942, and as Hu et al. measured for gfx950 (HipKittens, arXiv:2511.08083, table 5).
_WIDE_READ_PHASES = {  # for each four lanes of half a wave
    "gfx942": np.array([0, 1, 2, 3, 1, 0, 3, 2]),
    "gfx950": np.array([0, 1, 1, 0, 1, 0, 0, 1]),
}


class Residency(NamedTuple):
    registers: int
    lds_bytes: int
    spilled_bytes: int  # for each lane
    programs: int  # that fit a compute unit at once


def residency(code, launch):
    descriptor = code.descriptor
    registers = descriptor.vgprs + descriptor.agprs
    lds_bytes = descriptor.lds_bytes + launch.lds_bytes
    waves = _SIMDS * min(_SIMD_REGISTERS // registers, _SIMD_WAVES)
    programs = min(waves // launch.waves_per_program, LDS_BYTES[code.arch] // max(lds_bytes, 1))
    return Residency(registers, lds_bytes, descriptor.scratch_bytes, programs)


def lds_cycles(access, arch):
    """(with its bank conflicts, without), summed over the waves. Lanes that ask for the same word share a cycle."""
    is_load = access.action == "load"
    banks = 64 if arch == "gfx950" and is_load and access.size >= 8 else 32
    words_per_lane = -(-access.size // _BANK_BYTES)
    if is_load and access.size == 16:
        phase = _WIDE_READ_PHASES[arch][LANE % 32 // 4] + LANE // 32 * 4
    else:
        phase = LANE // (banks // words_per_lane)
    waves, lanes = np.broadcast_arrays(access.mask, access.addresses)[0].nonzero()
    first_words = np.broadcast_to(access.addresses, access.mask.shape)[waves, lanes] // _BANK_BYTES
    groups = waves * 64 + phase.ravel()[lanes]  # a number for each phase of each wave
    asked = np.unique((groups << 20)[:, None] + first_words[:, None] + np.arange(words_per_lane))
    depths = np.bincount((asked >> 20) * banks + asked % banks, minlength=(groups.max() + 1) * banks)
    by_group = depths.reshape(-1, banks).max(1)
    return int(by_group.sum()), np.count_nonzero(by_group)


class Costs(Observer):
    """Over all launches that it sees. Of the loads, it counts those from `tensors`."""

    def __init__(self, tensors):
        self._spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        self.matrix_instructions = 0
        self.matrix_operations = 0  # floating-point
        self.vector_instructions = 0
        self.loaded_bytes = 0  # as the waves ask for them, without caches. Lanes at one address count once
        self.bytes_by_width = 0  # their sum, each weighed by the bytes that its lane asked for at once
        self.lds_cycles = 0
        self.least_lds_cycles = 0
        self.residencies = set()  # of the kernels with matrix instructions

    def launch(self, code, launch):
        self._arch = code.arch
        self._residency = residency(code, launch)

    def instruction(self, instruction, waves):
        if shape := _MFMA_SHAPE.match(instruction.opcode):
            self.matrix_instructions += waves.running_count
            self.matrix_operations += 2 * int(shape[1]) * int(shape[2]) * int(shape[3]) * waves.running_count
            self.residencies.add(self._residency)
        elif instruction.opcode.startswith("v_"):
            self.vector_instructions += waves.running_count

    def access(self, access, waves):
        if access.space == "lds":
            cycles, least = lds_cycles(access, self._arch)
            self.lds_cycles += cycles
            self.least_lds_cycles += least
        elif (access.space, access.action) == ("global", "load"):
            inside = sum((start <= access.addresses) & (access.addresses < end) for start, end in self._spans)
            ordered = np.sort(np.where(access.mask & (inside > 0), access.addresses, 0))
            size = access.size * np.count_nonzero(np.diff(ordered, prepend=0))
            self.loaded_bytes += size
            self.bytes_by_width += size * access.size
