"""A compiled kernel: its instructions, its descriptor and the layout of its arguments.

The formats are those of LLVM's "User Guide for AMDGPU Backend", code object version 5.
"""

import struct
from typing import NamedTuple

import msgspec
import numpy as np

from emulator import llvm
from emulator.isa import Instructions

_PT_LOAD = 1
_PT_NOTE = 4
_PRELOAD_PROLOGUE_BYTES = 256  # loads the preloaded arguments under old firmware; newer firmware skips it


class Segment(NamedTuple):
    """An ELF64 program header."""

    kind: int
    flags: int
    file_offset: int
    address: int
    physical_address: int
    file_bytes: int
    memory_bytes: int
    alignment: int


class Descriptor(NamedTuple):
    """The 64 bytes that tell the chip how to start a wave."""

    lds_bytes: int  # static; Triton asks for its LDS at the launch
    scratch_bytes: int  # for each lane
    argument_bytes: int
    entry_offset: int
    rsrc3: int
    rsrc1: int
    rsrc2: int
    properties: int  # a bit for each kind of user SGPR
    preload: int

    @property
    def vgprs(self):
        return 4 * ((self.rsrc3 & 63) + 1)

    @property
    def agprs(self):
        return 8 * ((self.rsrc1 & 63) + 1) - self.vgprs

    @property
    def keeps_denormals(self):
        return self.rsrc1 >> 16 & 15 == 15

    @property
    def user_sgprs(self):
        return self.rsrc2 >> 1 & 31

    @property
    def program_id_axes(self):
        """Those whose program id follows the user SGPRs."""
        return [axis for axis in range(3) if self.rsrc2 >> (7 + axis) & 1]

    @property
    def preloaded_words(self):
        """The part of the arguments that a wave finds in its SGPRs."""
        first = self.preload >> 7
        return slice(first, first + (self.preload & 127))


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str  # "global_buffer", "by_value", or "hidden_..." for those that the runtime fills


class CodeObject:
    def __init__(self, name, binary, arch):
        self.name = name
        self.binary = binary
        self.arch = arch
        listing = llvm.disassemble(binary, arch)
        self.instructions = Instructions(listing.lines, arch)
        segments = _segments(binary)
        self.image = _load(binary, segments)  # the code reads its constant tables from here
        self.arguments = _arguments(binary, segments, name)
        address = listing.symbols[f"{name}.kd"]
        self.descriptor = Descriptor(*struct.unpack_from("<III4xq20xIIIHH", self.image, address))
        self.entry = address + self.descriptor.entry_offset
        if self.descriptor.preload:
            self.entry += _PRELOAD_PROLOGUE_BYTES


def _segments(binary):
    table, entry_bytes, count = struct.unpack_from("<32xQ14xHH", binary)
    return [Segment(*struct.unpack_from("<IIQQQQQQ", binary, table + entry_bytes * index)) for index in range(count)]


def _load(binary, segments):
    loaded = [segment for segment in segments if segment.kind == _PT_LOAD]
    image = np.zeros(max(segment.address + segment.memory_bytes for segment in loaded), np.uint8)
    for segment in loaded:
        contents = np.frombuffer(binary, np.uint8, segment.file_bytes, segment.file_offset)
        image[segment.address : segment.address + segment.file_bytes] = contents
    return image


def _arguments(binary, segments, name):
    """From the metadata, which is MessagePack in the file's one note."""
    (note,) = (segment for segment in segments if segment.kind == _PT_NOTE)
    owner_bytes, metadata_bytes, _ = struct.unpack_from("<III", binary, note.file_offset)
    start = note.file_offset + 12 + -(-owner_bytes // 4) * 4
    metadata = msgspec.msgpack.decode(binary[start : start + metadata_bytes])
    (kernel,) = (kernel for kernel in metadata["amdhsa.kernels"] if kernel[".name"] == name)
    return [Argument(entry[".offset"], entry[".size"], entry[".value_kind"]) for entry in kernel[".args"]]
