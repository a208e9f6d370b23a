"""Branches, barriers, waits and modes. A wave's address is the scheduler's, so these return events to it."""

from typing import NamedTuple

import numpy as np

from emulator.errors import Unsupported
from emulator.isa.instruction import any_of, decodes
from emulator.isa.operands import reader, scalar_writer, signed16
from emulator.waves import EXEC, VCC

BARRIER = "barrier"
END = "end"


class Branch(NamedTuple):
    taken: np.ndarray | bool  # [waves, 1]
    target: int


_CONDITIONS = {
    "branch": lambda waves: True,
    "cbranch_scc0": lambda waves: ~waves.scc,
    "cbranch_scc1": lambda waves: waves.scc,
    "cbranch_vccz": lambda waves: waves.sgpr_pair(VCC) == 0,
    "cbranch_vccnz": lambda waves: waves.sgpr_pair(VCC) != 0,
    "cbranch_execz": lambda waves: waves.sgpr_pair(EXEC) == 0,
    "cbranch_execnz": lambda waves: waves.sgpr_pair(EXEC) != 0,
}


@decodes(r"s_nop|v_nop|s_waitcnt|s_setprio|s_sleep|s_dcache_wb|s_dcache_inv|buffer_wbl2|buffer_inv")
def _no_effect(instruction):
    """There is no time here, and there are no caches."""
    instruction.modifiers.clear()
    return lambda waves: None


@decodes(r"s_barrier")
def _barrier(instruction):
    return lambda waves: BARRIER


@decodes(r"s_endpgm")
def _end(instruction):
    return lambda waves: END


@decodes("s_" + any_of(_CONDITIONS))
def _branch(instruction, name):
    condition = _CONDITIONS[name]
    target = instruction.next_address + 4 * signed16(instruction.operands[0])
    return lambda waves: Branch(condition(waves), target)


@decodes(r"s_getpc_b64")
def _get_pc(instruction):
    write = scalar_writer(instruction.operands[0], "b64")
    return lambda waves: write(waves, np.array([[waves.code_base + instruction.next_address]]))


@decodes(r"s_setpc_b64")
def _set_pc(instruction):
    """A branch that is too long for 16 bits."""
    read = reader(instruction.operands[0], "b64")

    def execute(waves):
        target, *others = np.unique(read(waves)[waves.running])
        if others:
            raise Unsupported("a jump to several addresses at once")
        return Branch(True, int(target) - waves.code_base)

    return execute


@decodes(r"s_setreg_imm32_b32")
def _set_mode(instruction):
    field, value = instruction.operands
    if field != "hwreg(HW_REG_MODE, 23, 1)":
        raise Unsupported(field)
    saturates = bool(int(value, 0) & 1)
    return lambda waves: np.copyto(waves.saturates, saturates, where=waves.running)
