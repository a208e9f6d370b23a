"""What a vector instruction's encoding adds to its operands: SDWA and `op_sel` pick fields, and DPP picks lanes."""

import numpy as np

from emulator.errors import Unsupported
from emulator.isa.operands import DWORD, WORDS, Field, reader, vector_writer, width
from emulator.waves import LANE

_SDWA_FIELDS = {"DWORD": DWORD, "WORD_0": WORDS[0], "WORD_1": WORDS[1]}
_SDWA_FIELDS |= {f"BYTE_{index}": Field(8 * index, 8) for index in range(4)}
_ROW_START = LANE & ~15
_COLUMN = LANE & 15


class Dpp:
    """The first source comes from another lane. A lane without a valid source gets zero, or is not written."""

    def __init__(self, modifiers):
        source, self._in_range = _dpp_sources(modifiers)
        self._source = source & 63
        self._gives_zero = modifiers.pop("bound_ctrl", None) is not None
        rows = modifiers.pop("row_mask") >> (LANE >> 4) & 1
        banks = modifiers.pop("bank_mask") >> (_COLUMN >> 2) & 1
        self._enabled = (rows & banks).astype(bool)

    def _valid(self, waves):
        return self._in_range & waves.active.take(self._source, 1)

    def shuffle(self, waves, bits):
        return bits.take(self._source, 1) * self._valid(waves)

    def written_lanes(self, waves):
        lanes = waves.active & self._enabled
        return lanes if self._gives_zero else lanes & self._valid(waves)


def _dpp_sources(modifiers):
    """(the lane that each lane reads, whether there is one). A row has 16 lanes."""
    if order := modifiers.pop("quad_perm", None):
        return (LANE & ~3) + np.array(order)[LANE & 3], True
    if shift := modifiers.pop("row_shr", None):
        return LANE - shift, _COLUMN - shift >= 0
    if shift := modifiers.pop("row_shl", None):
        return LANE + shift, _COLUMN + shift < 16
    if shift := modifiers.pop("row_ror", None):
        return _ROW_START + (_COLUMN - shift) % 16, True
    if last := modifiers.pop("row_bcast", None):  # lane 15 of each row to the next row, or lane 31 to the upper half
        return (_ROW_START - 1, LANE >= 16) if last == 15 else (np.full_like(LANE, 31), LANE >= 32)
    if modifiers.pop("row_mirror", None):
        return LANE ^ 15, True
    if modifiers.pop("row_half_mirror", None):
        return LANE ^ 7, True
    if "row_newbcast" in modifiers:
        return _ROW_START + modifiers.pop("row_newbcast"), True
    raise Unsupported(f"the DPP control in {modifiers}")


class Encoding:
    """Makes an instruction's readers and its writer, and pops the modifiers that they implement."""

    def __init__(self, instruction):
        self._operands = instruction.operands
        self._modifiers = instruction.modifiers
        self._dpp = Dpp(self._modifiers) if instruction.encoding == "dpp" else None
        self._op_sel = None

    def sources(self, texts, kinds):
        if all(width(kind) == 16 for kind in kinds):
            self._op_sel = self._modifiers.pop("op_sel", None)  # a half for each source, and then for the result
        readers = []
        for index, (text, kind) in enumerate(zip(texts, kinds, strict=True)):
            field = _SDWA_FIELDS[self._modifiers.pop(f"src{index}_sel", "DWORD")]
            if self._op_sel:
                field = WORDS[self._op_sel[index]]
            shuffle = self._dpp.shuffle if self._dpp and index == 0 else None
            readers.append(reader(text, kind, field, shuffle))
        return readers

    def result(self, kind, keeps_other_half=False):
        """`write(waves, values)`. Call `sources` first."""
        field = _SDWA_FIELDS[self._modifiers.pop("dst_sel", "DWORD")]
        unused = self._modifiers.pop("dst_unused", "UNUSED_PAD")
        if unused == "UNUSED_SEXT":
            raise Unsupported(unused)
        high = self._op_sel[-1] if self._op_sel else 0
        if keeps_other_half:
            field = WORDS[high]
        elif high:
            raise Unsupported("op_sel for the result")
        write = vector_writer(self._operands[0], kind, field, keeps_other_half or unused == "UNUSED_PRESERVE")
        if self._dpp:
            return lambda waves, values: write(waves, values, self._dpp.written_lanes(waves))
        return write
