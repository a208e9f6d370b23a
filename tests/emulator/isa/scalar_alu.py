"""The scalar ALU: one value for a whole wave, and the condition code SCC."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emulator.isa import bits
from emulator.isa.bits import COMPARISONS, LOGIC, wide
from emulator.isa.instruction import any_of, decodes
from emulator.isa.operands import reader, scalar_writer, signed16


class Operation(NamedTuple):
    compute: Callable
    types: str  # of the result, and then of each source
    scc: Callable | None = None  # of the exact result and the sources; None leaves SCC alone
    reads_scc: bool = False  # as a last source


def _nonzero(result, *_):
    return result != 0


def _carry(result, *_):
    return result >> 32 != 0


def _overflow(result, *_):
    return result != result.astype(np.int32)


def _bit_field(x, place):
    return bits.bit_field(x, place, place >> 16 & 127)


OPERATIONS = {
    "add_u32": Operation(lambda a, b: wide(a) + b, "u32 u32 u32", _carry),
    "sub_u32": Operation(lambda a, b: wide(a) - b, "u32 u32 u32", _carry),
    "addc_u32": Operation(lambda a, b, carry: wide(a) + b + carry, "u32 u32 u32", _carry, reads_scc=True),
    "subb_u32": Operation(lambda a, b, borrow: wide(a) - b - borrow, "u32 u32 u32", _carry, reads_scc=True),
    "add_i32": Operation(lambda a, b: wide(a) + b, "i32 i32 i32", _overflow),
    "sub_i32": Operation(lambda a, b: wide(a) - b, "i32 i32 i32", _overflow),
    "mul_i32": Operation(np.multiply, "i32 i32 i32"),
    "abs_i32": Operation(np.abs, "i32 i32", _nonzero),
    "sext_i32_i8": Operation(lambda a: a.astype(np.int8), "i32 i32"),
    "sext_i32_i16": Operation(lambda a: a.astype(np.int16), "i32 i32"),
    "pack_ll_b32_b16": Operation(lambda a, b: a & 0xFFFF | b << 16, "b32 b32 b32"),
    "pack_lh_b32_b16": Operation(lambda a, b: a & 0xFFFF | b & 0xFFFF0000, "b32 b32 b32"),
    "pack_hh_b32_b16": Operation(lambda a, b: a >> 16 | b & 0xFFFF0000, "b32 b32 b32"),
}
for _shift in (1, 2, 3, 4):
    OPERATIONS[f"lshl{_shift}_add_u32"] = Operation(lambda a, b, n=_shift: (wide(a) << n) + b, "u32 u32 u32", _carry)
for _kind in ("i32", "u32"):
    _three = f"{_kind} {_kind} {_kind}"
    OPERATIONS[f"mul_hi_{_kind}"] = Operation(bits.multiply_high, _three)
    OPERATIONS[f"min_{_kind}"] = Operation(np.minimum, _three, lambda _, a, b: a < b)
    OPERATIONS[f"max_{_kind}"] = Operation(np.maximum, _three, lambda _, a, b: a >= b)
for _n in (32, 64):
    OPERATIONS |= {f"{name}_b{_n}": Operation(f, f"b{_n} b{_n} b{_n}", _nonzero) for name, f in LOGIC.items()}
    OPERATIONS |= {
        f"mov_b{_n}": Operation(lambda a: a, f"b{_n} b{_n}"),
        f"cselect_b{_n}": Operation(lambda a, b, scc: np.where(scc, a, b), f"b{_n} b{_n} b{_n}", reads_scc=True),
        f"not_b{_n}": Operation(np.invert, f"b{_n} b{_n}", _nonzero),
        f"lshl_b{_n}": Operation(bits.shift_left, f"b{_n} b{_n} u32", _nonzero),
        f"lshr_b{_n}": Operation(bits.shift_right, f"b{_n} b{_n} u32", _nonzero),
        f"ashr_i{_n}": Operation(bits.shift_right, f"i{_n} i{_n} u32", _nonzero),
        f"bfe_u{_n}": Operation(_bit_field, f"u{_n} u{_n} u32", _nonzero),
        f"bfe_i{_n}": Operation(_bit_field, f"i{_n} i{_n} u32", _nonzero),
        f"brev_b{_n}": Operation(bits.reverse, f"b{_n} b{_n}"),
        f"bcnt1_i32_b{_n}": Operation(bits.count_ones, f"i32 b{_n}", _nonzero),
        f"ff1_i32_b{_n}": Operation(bits.trailing_zeros, f"i32 b{_n}"),
        f"flbit_i32_b{_n}": Operation(bits.leading_zeros, f"i32 b{_n}"),
    }
OPERATIONS["bfm_b32"] = Operation(bits.bit_mask, "b32 u32 u32")


@decodes("s_" + any_of(OPERATIONS))
def _operation(instruction, name):
    operation = OPERATIONS[name]
    result_kind, *source_kinds = operation.types.split()
    result_text, *source_texts = instruction.operands
    sources = [reader(text, kind) for text, kind in zip(source_texts, source_kinds, strict=True)]
    if operation.reads_scc:
        sources.append(lambda waves: waves.scc)
    write = scalar_writer(result_text, result_kind)

    def execute(waves):
        values = [read(waves) for read in sources]
        result = operation.compute(*values)
        if operation.scc:
            waves.set_scc(operation.scc(result, *values))
        write(waves, result)

    return execute


@decodes(r"s_(mov|add|mul)k_i32")
def _with_immediate(instruction, name):
    target, immediate = instruction.operands
    constant = str(signed16(immediate))
    if name == "mov":
        return _operation(instruction._replace(operands=[target, constant]), "mov_b32")
    return _operation(instruction._replace(operands=[target, target, constant]), f"{name}_i32")


@decodes(rf"s_cmp(k?)_{any_of(COMPARISONS)}_(i32|u32|u64)")
def _compare(instruction, immediate, relation, kind):
    left_text, right_text = instruction.operands
    if immediate and kind == "i32":
        right_text = str(signed16(right_text))
    left = reader(left_text, kind)
    right = reader(right_text, kind)
    compare = COMPARISONS[relation]
    return lambda waves: waves.set_scc(compare(left(waves), right(waves)))


@decodes(r"s_bitcmp([01])_(b32|b64)")
def _compare_bit(instruction, wanted, kind):
    value = reader(instruction.operands[0], kind)
    place = reader(instruction.operands[1])
    return lambda waves: waves.set_scc(bits.shift_right(value(waves), place(waves)) & 1 == int(wanted))


@decodes(r"s_bitset([01])_(b32|b64)")
def _set_bit(instruction, wanted, kind):
    value = reader(instruction.operands[0], kind)
    place = reader(instruction.operands[1])
    write = scalar_writer(instruction.operands[0], kind)
    combine = LOGIC["or" if wanted == "1" else "andn2"]

    def execute(waves):
        before = value(waves)
        write(waves, combine(before, bits.shift_left(np.ones_like(before), place(waves))))

    return execute


@decodes(rf"s_{any_of(LOGIC)}_saveexec_b64")
def _save_exec(instruction, name):
    save = scalar_writer(instruction.operands[0], "b64")
    source = reader(instruction.operands[1], "b64")
    read_exec = reader("exec", "b64")
    write_exec = scalar_writer("exec", "b64")

    def execute(waves):
        before = read_exec(waves)
        after = LOGIC[name](source(waves), before)
        save(waves, before)
        write_exec(waves, after)
        waves.set_scc(after != 0)

    return execute
