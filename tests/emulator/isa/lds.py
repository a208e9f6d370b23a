"""Reads, writes and atomics on the LDS, the memory that the waves of one program share."""

import numpy as np

from emulator.errors import Unsupported
from emulator.isa.bits import wide
from emulator.isa.instruction import decodes
from emulator.isa.operands import reader, register, vector_writer
from emulator.isa.transfers import ATOMICS, SIZES, UNIT, receive, send
from emulator.waves import LANES

_ATOMIC_NAMES = {"add_u32": "add", "sub_u32": "sub", "and_b32": "and", "or_b32": "or", "xor_b32": "xor"}
_ATOMIC_NAMES |= {"min_i32": "smin", "max_i32": "smax", "min_u32": "umin", "max_u32": "umax"}


def _addresser(text, offset):
    """The sum wraps at 32 bits, so a register may hold a negative address that the offset makes good."""
    base = reader(text)
    return lambda waves: wide(base(waves) + offset)


def _pair_addressers(instruction, text, strided, unit):
    """Their offsets count units, or 64 units if `strided`."""
    step = SIZES[unit] * (64 if strided else 1)
    return [_addresser(text, step * instruction.modifiers.pop(name, 0)) for name in ("offset0", "offset1")]


def _load(waves, address, size):
    return waves.memory.load(waves, "lds", address(waves), waves.active, size)


@decodes(rf"ds_read_{UNIT}")
def _read(instruction, unit, half):
    first = register(instruction.operands[0]).first
    address = _addresser(instruction.operands[1], instruction.modifiers.pop("offset", 0))
    return lambda waves: receive(waves, first, _load(waves, address, SIZES[unit]), unit, half)


@decodes(r"ds_read2(st64)?_(b32|b64)")
def _read_pair(instruction, strided, unit):
    first = register(instruction.operands[0]).first
    addresses = _pair_addressers(instruction, instruction.operands[1], strided, unit)

    def execute(waves):
        parts = [_load(waves, address, SIZES[unit]) for address in addresses]
        receive(waves, first, np.concatenate(parts, 2), unit)

    return execute


@decodes(r"ds_read_b64_tr_b(8|16)")
def _read_transposed(instruction, element_bits):
    """What 16 lanes read, in their order, is a matrix of 16 columns. Each of them receives one column."""
    first = register(instruction.operands[0]).first
    address = _addresser(instruction.operands[1], instruction.modifiers.pop("offset", 0))
    dtype = np.dtype(f"uint{element_bits}")

    def execute(waves):
        if (waves.active != waves.running).any():
            raise Unsupported("a transposing read while some lanes are inactive")
        matrices = _load(waves, address, 8).view(dtype).reshape(len(waves), LANES // 16, -1, 16)
        columns = np.ascontiguousarray(matrices.transpose(0, 1, 3, 2))
        receive(waves, first, columns.view(np.uint8).reshape(len(waves), LANES, 8), "b64")

    return execute


@decodes(rf"ds_write_{UNIT}")
def _write(instruction, unit, half):
    address = _addresser(instruction.operands[0], instruction.modifiers.pop("offset", 0))
    first = register(instruction.operands[1]).first
    return lambda waves: waves.memory.store(waves, "lds", address(waves), waves.active, send(waves, first, unit, half))


@decodes(r"ds_write2(st64)?_(b32|b64)")
def _write_pair(instruction, strided, unit):
    addresses = _pair_addressers(instruction, instruction.operands[0], strided, unit)
    firsts = [register(text).first for text in instruction.operands[1:]]

    def execute(waves):
        for address, first in zip(addresses, firsts, strict=True):
            waves.memory.store(waves, "lds", address(waves), waves.active, send(waves, first, unit))

    return execute


@decodes(r"ds_(add|sub|and|or|xor|min|max)(_rtn)?_([uib]32)")
def _atomic(instruction, name, returns, kind):
    atomic = ATOMICS[_ATOMIC_NAMES[f"{name}_{kind}"]]
    address = _addresser(instruction.operands[-2], instruction.modifiers.pop("offset", 0))
    operand = reader(instruction.operands[-1], atomic.kind)
    write = vector_writer(instruction.operands[0], atomic.kind) if returns else None

    def execute(waves):
        found = waves.memory.atomic(waves, "lds", address(waves), waves.active, atomic.combine, operand(waves))
        if write:
            write(waves, found)

    return execute
