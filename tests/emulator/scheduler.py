"""Runs a batch of waves to its end. Every instruction passes through `_run_together`.

Waves part at a branch that only some take. Those at the lowest address go first, so they soon meet the others again.
A barrier opens when no wave of the batch can run, which is later than the hardware would open it, but never earlier.
"""

import math

import numpy as np

from emulator.isa.control import BARRIER, END

READY = 0
AT_BARRIER = 1
FINISHED = 2
_STATE_AFTER = {BARRIER: AT_BARRIER, END: FINISHED}
_MANY_WAVES = 8  # from here on it pays to drop the registers of those that have finished

# Which of a program's ready waves may run. One at a time is slower, and shows a missing barrier around global memory.
WAVE_ORDERS = {"together": None, "ascending": np.min, "descending": np.max}


def run(instructions, entry, waves, observers, wave_order="together"):
    first_of = WAVE_ORDERS[wave_order]
    pc = np.full((len(waves), 1), entry)
    state = np.full((len(waves), 1), READY)
    while (state != FINISHED).any():
        ready = state == READY
        if not ready.any():
            for observer in observers:
                observer.barrier()
            state[state == AT_BARRIER] = READY
        else:
            if first_of:
                ready &= waves.index == first_of(waves.index[ready])
            lowest = int(pc[ready].min())
            waves.select(ready & (pc == lowest))
            ahead = pc[ready & ~waves.running]
            meeting = int(ahead.min()) if len(ahead) else math.inf
            next_pc, next_state = _run_together(instructions, waves, observers, lowest, meeting)
            np.copyto(pc, next_pc, where=waves.running)
            state[waves.running] = next_state
        alive = state[:, 0] != FINISHED
        if len(waves) >= _MANY_WAVES and 0 < 2 * np.count_nonzero(alive) <= len(waves):
            waves.keep(alive)
            pc = pc[alive]
            state = state[alive]
    for observer in observers:
        observer.barrier()


def _run_together(instructions, waves, observers, pc, meeting):
    """Until the running waves part, stop, or reach the address `meeting`. Returns (their next address, their state)."""
    try:
        while pc < meeting:
            instruction, execute = instructions[pc]
            for observer in observers:
                observer.instruction(instruction, waves)
            event = execute(waves)
            pc = instruction.next_address
            if event is None:
                continue
            if event is BARRIER or event is END:
                return pc, _STATE_AFTER[event]
            taking = np.count_nonzero(event.taken & waves.running)
            if taking == waves.running_count:
                pc = event.target
            elif taking:
                return np.where(event.taken, event.target, pc), READY
    except Exception as error:
        error.add_note(f"at {pc:#x}: {instructions.text_at(pc)}")
        raise
    return pc, READY
