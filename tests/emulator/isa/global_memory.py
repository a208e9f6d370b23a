"""Scalar loads, and the vector instructions on global memory and scratch."""

import numpy as np

from emulator.errors import StrayAccess, Unsupported
from emulator.isa.bits import wide
from emulator.isa.instruction import any_of, decodes
from emulator.isa.operands import reader, register, vector_writer
from emulator.isa.transfers import ATOMICS, SIZES, UNIT, receive, send
from emulator.waves import LANE, M0

_SPACES = {"global": "global", "buffer": "global", "scratch": "scratch"}  # by the first part of the opcode
_ADD_TID = 1 << 23  # in the last word of a buffer's descriptor
_SWIZZLE = 1 << 31  # in the second
_MASKED = range(2**31, 2**31 + 4096)  # the buffer offset that Triton gives a masked lane, plus any instruction's own


@decodes(r"s_load_dword(?:x\d+)?")
def _scalar_load(instruction):
    result_text, base_text, offset_text = instruction.operands
    result = register(result_text)
    base = reader(base_text, "i64")
    offset = reader(offset_text, "u32" if register(offset_text) else "i32")
    constant = instruction.modifiers.pop("offset", 0)
    instruction.modifiers.pop("glc", None)

    def execute(waves):
        addresses = (base(waves) + offset(waves) + constant) & ~3
        data = waves.memory.load(waves, "global", addresses, waves.running, 4 * result.count)
        waves.set_sgprs(result.first, data.view(np.uint32).transpose(2, 0, 1))

    return execute


def _pointer_addresser(vector_text, scalar_text, offset):
    """A 64-bit address for each lane, or a scalar base with a 32-bit offset for each. Scratch may lack either."""
    is_pointer = vector_text != "off" and register(vector_text).count == 2
    per_lane = reader("0" if vector_text == "off" else vector_text, "i64" if is_pointer else "u32")
    is_wide = scalar_text == "off" or register(scalar_text).count == 2
    base = reader("0" if scalar_text == "off" else scalar_text, "i64" if is_wide else "u32")
    return lambda waves: (per_lane(waves) + (wide(base(waves)) + offset), waves.active)


def _buffer_addresser(vector_text, descriptor_text, scalar_text, offset):
    """A lane that is out of the buffer's range loads zero and stores nothing, which is how Triton masks it.

    The chip treats a negative offset in the same way, in silence. Here that is a stray access.
    """
    per_lane = reader("0" if vector_text == "off" else vector_text)
    scalar = reader(scalar_text)
    first = register(descriptor_text).first

    def address(waves):
        _, base_high, records, flags = waves.sgpr[first : first + 4]
        if (((flags & _ADD_TID) | (base_high & _SWIZZLE)) * waves.running).any():
            raise Unsupported("a buffer that is not raw")
        base = wide(waves.sgpr_pair(first) & (2**48 - 1))
        offsets = np.broadcast_to(wide(per_lane(waves) + offset) + scalar(waves), waves.active.shape)
        inside = offsets < records
        outside = offsets[waves.active & ~inside]
        if len(stray := outside[(outside < _MASKED.start) | (outside >= _MASKED.stop)]):
            raise StrayAccess(f"a global access at offset {stray[0].astype(np.int32)} of a buffer, out of its range")
        return base + offsets, waves.active & inside

    return address


def _addresser(instruction, family, texts):
    """`address(waves)` gives (int64 [waves, 64], the lanes that reach memory). `texts` leave out the data."""
    modifiers = instruction.modifiers
    for cache_policy in ("sc0", "sc1", "nt"):
        modifiers.pop(cache_policy, None)
    offset = modifiers.pop("offset", 0)
    if family == "buffer":
        modifiers.pop("offen", None)  # says that the VGPR is an offset, and not an index
        return _buffer_addresser(*texts, offset)
    return _pointer_addresser(*texts, offset)


@decodes(rf"{any_of(_SPACES)}_load_{UNIT}")
def _load(instruction, family, unit, half):
    if instruction.modifiers.pop("lds", False):
        return _load_to_lds(instruction, family, unit)
    first = register(instruction.operands[0]).first
    address = _addresser(instruction, family, instruction.operands[1:])

    def execute(waves):
        data = waves.memory.load(waves, _SPACES[family], *address(waves), SIZES[unit])
        receive(waves, first, data, unit, half)

    return execute


@decodes(r"(global)_load_lds_(\w+)")
def _load_to_lds(instruction, family, unit):
    """The lanes' bytes land side by side, from the address in M0 on. The instruction's offset moves both ends."""
    if unit not in ("dword", "dwordx4"):
        raise Unsupported(f"loading a {unit} into LDS")
    places = instruction.modifiers.get("offset", 0) + SIZES[unit] * LANE
    address = _addresser(instruction, family, instruction.operands)

    def execute(waves):
        data = waves.memory.load(waves, _SPACES[family], *address(waves), SIZES[unit])
        waves.memory.store(waves, "lds", waves.sgpr[M0] + places, waves.active, data)

    return execute


def _split_data(family, texts):
    """(the data's operand, the address's operands)."""
    index = 0 if family == "buffer" else 1
    return texts[index], texts[:index] + texts[index + 1 :]


@decodes(rf"{any_of(_SPACES)}_store_{UNIT}")
def _store(instruction, family, unit, half):
    data_text, address_texts = _split_data(family, instruction.operands)
    first = register(data_text).first
    address = _addresser(instruction, family, address_texts)
    return lambda waves: waves.memory.store(waves, _SPACES[family], *address(waves), send(waves, first, unit, half))


@decodes(rf"(global|buffer)_atomic_{any_of(ATOMICS)}")
def _atomic(instruction, family, name):
    """With `sc0`, the first operand receives what memory held."""
    atomic = ATOMICS[name]
    returns = "sc0" in instruction.modifiers
    texts = instruction.operands[1:] if returns and family == "global" else instruction.operands
    data_text, address_texts = _split_data(family, texts)
    operand = reader(data_text, atomic.kind)
    address = _addresser(instruction, family, address_texts)
    write = vector_writer(instruction.operands[0], atomic.kind) if returns else None

    def execute(waves):
        found = waves.memory.atomic(waves, "global", *address(waves), atomic.combine, operand(waves))
        if write:
            write(waves, found)

    return execute
