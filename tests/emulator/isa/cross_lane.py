"""Moving values between lanes. The `ds_` instructions here use the LDS's crossbar, but none of its memory."""

import re

import numpy as np

from emulator.errors import Unsupported
from emulator.isa.instruction import decodes
from emulator.isa.operands import reader, register, scalar_writer, vector_writer
from emulator.waves import LANE


def _from_lanes(values, lanes):
    """`values` [waves, 64] at `lanes`, which each wave may choose for itself."""
    return np.take_along_axis(values, lanes.astype(np.intp) & 63, 1)


@decodes(r"v_readfirstlane_b32")
def _read_first_lane(instruction):
    write = scalar_writer(instruction.operands[0])
    read = reader(instruction.operands[1])
    return lambda waves: write(waves, _from_lanes(read(waves), waves.active.argmax(1, keepdims=True)))


@decodes(r"v_readlane_b32")
def _read_lane(instruction):
    write = scalar_writer(instruction.operands[0])
    read, lane = map(reader, instruction.operands[1:])
    return lambda waves: write(waves, _from_lanes(read(waves), lane(waves)))


@decodes(r"v_writelane_b32")
def _write_lane(instruction):
    """Even an inactive one."""
    write = vector_writer(instruction.operands[0])
    read, lane = map(reader, instruction.operands[1:])
    return lambda waves: write(waves, read(waves), waves.running & (lane(waves) & 63 == LANE))


@decodes(r"v_permlane(16|32)_swap_b32")
def _swap_rows(instruction, row_lanes):
    """The first register's odd rows change places with the second's even rows."""
    first, second = (register(text).first for text in instruction.operands)
    odd = LANE & int(row_lanes) != 0
    partner = LANE ^ int(row_lanes)

    def execute(waves):
        if (waves.active != waves.running).any():
            raise Unsupported("swapping rows while some lanes are inactive")
        from_first = waves.vgpr[first].take(partner, 1)
        from_second = waves.vgpr[second].take(partner, 1)
        waves.set_vgprs(first, from_second[None], waves.running & odd)
        waves.set_vgprs(second, from_first[None], waves.running & ~odd)

    return execute


def _swizzle_sources(pattern):
    """The lane that each lane reads, from the disassembler's `swizzle(MODE,...)`."""
    match = re.fullmatch(r"swizzle\((.*)\)", str(pattern))
    match match and match[1].split(","):
        case ["SWAP", size]:
            return LANE ^ int(size)
        case ["REVERSE", size]:
            return LANE ^ (int(size) - 1)
        case ["BROADCAST", size, lane]:
            return (LANE & -int(size)) + int(lane)
        case ["QUAD_PERM", *order]:
            return (LANE & ~3) + np.array(order, int)[LANE & 3]
        case ["BITMASK_PERM", letters]:  # one for each of the low five bits: set to 0 or 1, preserve, or invert
            choices = {"0": 0, "1": 31, "p": LANE, "i": ~LANE}
            low_bits = (choices[letter] & 16 >> index for index, letter in enumerate(letters.strip('"')))
            return (LANE & 32) + sum(low_bits)
    raise Unsupported(f"the swizzle {pattern}")


@decodes(r"ds_swizzle_b32")
def _swizzle(instruction):
    """An inactive lane gives zero, here and in the permutes."""
    sources = _swizzle_sources(instruction.modifiers.pop("offset", 0))
    write = vector_writer(instruction.operands[0])
    read = reader(instruction.operands[1])
    return lambda waves: write(waves, (read(waves) * waves.active).take(sources, 1))


@decodes(r"ds_(b?)permute_b32")
def _permute(instruction, backward):
    """Each lane names another by its byte address: to read from if `backward`, else to send to."""
    offset = instruction.modifiers.pop("offset", 0)
    write = vector_writer(instruction.operands[0])
    address, read = map(reader, instruction.operands[1:])

    def execute(waves):
        named = (address(waves) + offset) >> 2 & 63
        if backward:
            write(waves, _from_lanes(read(waves) * waves.active, named))
        else:
            received = np.zeros(named.shape, np.uint32)
            senders = np.nonzero(waves.active)
            received[senders[0], named[senders]] = read(waves)[senders]  # the highest lane wins
            write(waves, received)

    return execute
