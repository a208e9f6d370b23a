"""Each ALU opcode of the emulator, assembled by LLVM, against values worked out from the CDNA ISA's pseudocode.

An int stands for 32 bits, a float for float32, `H` for float16 and `Q` for 64 bits.
"""

import functools
import itertools
import struct
from math import inf, nan

import numpy as np
import pytest
from emulator.isa import conversions, scalar_alu, vector_alu
from emulator.snippets import Snippets, make_waves

pytestmark = pytest.mark.amd


class H(float):
    pass


class Q(int):
    pass


KEPT = None  # for SCC
# opcodes: (sources, result, SCC)
SCALAR = {
    "add_u32": [([-1, 3], 2, 1), ([4, 3], 7, 0)],
    "sub_u32": [([3, 4], -1, 1), ([4, 4], 0, 0)],
    "add_i32": [([2**31 - 1, 1], 2**31, 1), ([-1, 3], 2, 0)],
    "sub_i32": [([2**31, 1], 2**31 - 1, 1), ([3, 4], -1, 0)],
    "mul_i32": [([-3, 0x40000001], 0x3FFFFFFD, KEPT)],
    "mul_hi_u32": [([-1, -1], -2, KEPT)],
    "mul_hi_i32": [([-1, 5], -1, KEPT)],
    "abs_i32": [([-5], 5, 1), ([0], 0, 0), ([2**31], 2**31, 1)],
    "min_i32": [([-1, 1], -1, 1), ([2, 2], 2, 0)],
    "min_u32": [([-1, 1], 1, 0)],
    "max_i32": [([-1, 1], 1, 0), ([2, 2], 2, 1)],
    "max_u32": [([-1, 1], -1, 1)],
    "sext_i32_i8": [([0x180], -128, KEPT)],
    "sext_i32_i16": [([0x18000], -32768, KEPT)],
    "pack_ll_b32_b16": [([0x11112222, 0x33334444], 0x44442222, KEPT)],
    "pack_lh_b32_b16": [([0x11112222, 0x33334444], 0x33332222, KEPT)],
    "pack_hh_b32_b16": [([0x11112222, 0x33334444], 0x33331111, KEPT)],
    "lshl1_add_u32": [([2**31 + 1, 1], 3, 1)],
    "lshl2_add_u32": [([3, 1], 13, 0)],
    "lshl3_add_u32": [([3, 1], 25, 0)],
    "lshl4_add_u32": [([3, 1], 49, 0)],
    "mov_b32": [([-7], -7, KEPT)],
    "mov_b64": [([Q(2**40 + 1)], Q(2**40 + 1), KEPT)],
    "not_b32": [([-1], 0, 0)],
    "not_b64": [([Q(2**32 - 1)], Q(-(2**32)), 1)],
    "lshl_b32": [([3, 33], 6, 1), ([2, 31], 0, 0)],
    "lshl_b64": [([Q(3), 33], Q(3 << 33), 1)],
    "lshr_b32": [([-1, 28], 15, 1)],
    "lshr_b64": [([Q(-1), 60], Q(15), 1)],
    "ashr_i32": [([-32, 4], -2, 1)],
    "ashr_i64": [([Q(-(2**40)), 38], Q(-4), 1)],
    "bfe_u32": [([0xABCD, 0x80004], 0xBC, 1), ([0xABCD, 4], 0, 0)],
    "bfe_i32": [([0xABCD, 0x80004], 0xBC - 256, 1)],
    "bfe_u64": [([Q(0xABCD << 32), 0x80024], Q(0xBC), 1)],
    "bfe_i64": [([Q(0x180000000), 0x200000], Q(-(2**31)), 1)],
    "bfm_b32": [([3, 4], 0x70, KEPT)],
    "brev_b32": [([6], 0x60000000, KEPT)],
    "brev_b64": [([Q(6)], Q(6 << 60), KEPT)],
    "bcnt1_i32_b32": [([0xF01], 5, 1)],
    "bcnt1_i32_b64": [([Q(-1)], 64, 1)],
    "ff1_i32_b32": [([0x50], 4, KEPT), ([0], -1, KEPT)],
    "ff1_i32_b64": [([Q(5 << 40)], 40, KEPT)],
    "flbit_i32_b32": [([0x50], 25, KEPT), ([0], -1, KEPT)],
    "flbit_i32_b64": [([Q(5 << 40)], 21, KEPT)],
}
for name, result in {"and": 8, "or": 14, "xor": 6, "andn2": 4, "orn2": ~2, "nand": ~8, "nor": ~14, "xnor": ~6}.items():
    SCALAR[f"{name}_b32"] = [([0b1100, 0b1010], result, 1)]
    SCALAR[f"{name}_b64"] = [([Q(0b1100), Q(0b1010)], Q(result), 1)]
SCALAR_ELSEWHERE = {"addc_u32", "subb_u32", "cselect_b32", "cselect_b64"}  # they read SCC: see test_emulator_waves

# opcodes: (sources, result)
VECTOR = {
    "mov_b32": [([7], 7)],
    "mov_b64": [([Q(2**40 + 1)], Q(2**40 + 1))],
    "add_f32": [([1.5, 2.0**-24], 1.5), ([1e-45, 1e-45], 3e-45)],
    "sub_f32": [([1.5, 2.0], -0.5)],
    "subrev_f32": [([1.5, 2.0], 0.5)],
    "mul_f32": [([1.5, -2.0], -3.0), ([0.0, inf], nan)],
    "add_f16": [([H(2048), H(1)], H(2048))],
    "sub_f16": [([H(1.5), H(2)], H(-0.5))],
    "subrev_f16": [([H(1.5), H(2)], H(0.5))],
    "mul_f16": [([H(300), H(300)], H(inf))],
    "add_u32 add_i32": [([-1, 3], 2)],
    "sub_u32 sub_i32": [([1, 3], -2)],
    "subrev_u32": [([1, 3], 2)],
    "add_u16": [([0x5FFFF, 3], 2)],
    "sub_u16": [([1, 3], 0xFFFE)],
    "subrev_u16": [([1, 3], 2)],
    "min_f32": [([2.0, -3.0], -3.0), ([nan, 2.0], 2.0), ([0.0, -0.0], -0.0), ([-0.0, 0.0], -0.0)],
    "max_f32": [([2.0, -3.0], 2.0), ([2.0, nan], 2.0), ([0.0, -0.0], 0.0), ([-0.0, 0.0], 0.0)],
    "min_f16": [([H(2), H(-3)], H(-3))],
    "max_f16": [([H(2), H(-3)], H(2))],
    "min_i32 max_u32": [([-1, 1], -1)],
    "max_i32 min_u32 max_i16 min_u16": [([-1, 1], 1)],
    "min_i16 max_u16": [([-1, 1], 0xFFFF)],
    "min3_f32": [([2.0, nan, 1.0], 1.0)],
    "max3_f32": [([2.0, nan, 1.0], 2.0)],
    "med3_f32": [([5.0, -1.0, 1.0], 1.0), ([nan, -1.0, 1.0], -1.0)],
    "minimum3_f32": [([2.0, 3.0, 1.0], 1.0), ([2.0, nan, 1.0], nan)],
    "maximum3_f32": [([2.0, 3.0, 1.0], 3.0), ([2.0, nan, 1.0], nan)],
    "min3_f16": [([H(2), H(3), H(1)], H(1))],
    "med3_f16": [([H(2), H(3), H(1)], H(2))],
    "max3_f16": [([H(2), H(3), H(1)], H(3))],
    "min3_i32 max3_u32": [([-1, 1, 2], -1)],
    "min3_i16 max3_u16": [([-1, 1, 2], 0xFFFF)],
    "med3_i32 min3_u32 med3_i16 min3_u16": [([-1, 1, 2], 1)],
    "max3_i32 med3_u32 max3_i16 med3_u16": [([-1, 1, 2], 2)],
    "fma_f32": [([1 + 2.0**-20, 1 - 2.0**-20, -1.0], -(2.0**-40))],  # a rounded product would give zero
    "fma_f16": [([H(1 + 2**-8), H(1 - 2**-8), H(-1)], H(-(2**-16)))],
    "floor_f32": [([-1.5], -2.0)],
    "ceil_f32": [([1.25], 2.0)],
    "trunc_f32": [([-1.75], -1.0)],
    "rndne_f32": [([2.5], 2.0), ([3.5], 4.0)],
    "ldexp_f32": [([1.5, -130], 1.5 * 2.0**-130)],
    "frexp_mant_f32": [([12.0], 0.75)],
    "frexp_exp_i32_f32": [([12.0], 4)],
    "rcp_f32 rcp_iflag_f32": [([-4.0], -0.25), ([2.0**127], 0.0), ([2.0**-127], inf)],
    "sqrt_f32": [([6.25], 2.5), ([-1.0], nan)],
    "rsq_f32": [([16.0], 0.25)],
    "exp_f32": [([3.0], 8.0), ([-130.0], 0.0), ([-inf], 0.0)],
    "log_f32": [([8.0], 3.0), ([0.0], -inf)],
    "mul_lo_u32": [([-3, 0x40000001], 0x3FFFFFFD)],
    "mul_lo_u16": [([0x101, 0x101], 0x201)],
    "mul_hi_u32": [([-1, -1], -2)],
    "mul_hi_i32": [([-1, 5], -1)],
    "mul_u32_u24": [([0x7FFFFFF, 2], 0x1FFFFFE)],
    "mul_i32_i24": [([0x7FFFFFF, 2], -2)],
    "mul_hi_u32_u24": [([0x7FFFFFF, 0x1000], 15)],
    "mul_hi_i32_i24": [([0x7FFFFFF, 0x1000], -1)],
    "mad_u32_u24": [([0x7FFFFFF, 2, 2], 0x2000000)],
    "mad_i32_i24": [([0x7FFFFFF, 2, 7], 5)],
    "mad_u16 mad_legacy_u16": [([0x101, 0x101, 2], 0x203)],
    "add3_u32": [([-1, 2, 4], 5)],
    "xad_u32": [([12, 10, 1], 7)],
    "lshl_add_u32": [([3, 36, 1], 49)],
    "lshl_add_u64": [([Q(2**31), 2, Q(-1)], Q(2**33 - 1))],
    "add_lshl_u32": [([3, 4, 1], 14)],
    "and_b32": [([12, 10], 8)],
    "or_b32": [([12, 10], 14)],
    "xor_b32": [([12, 10], 6)],
    "xnor_b32": [([12, 10], ~6)],
    "not_b32": [([12], ~12)],
    "or3_b32": [([1, 3, 8], 11)],
    "and_or_b32": [([12, 10, 1], 9)],
    "lshl_or_b32": [([3, 4, 17], 49)],
    "lshlrev_b32": [([36, 3], 48)],
    "lshlrev_b16": [([20, 0x1003], 48)],
    "lshlrev_b64": [([36, Q(3)], Q(3 << 36))],
    "lshrrev_b32": [([28, -1], 15)],
    "lshrrev_b16": [([12, -1], 15)],
    "lshrrev_b64": [([60, Q(-1)], Q(15))],
    "ashrrev_i32": [([4, -32], -2)],
    "ashrrev_i16": [([4, 0xFFE0], 0xFFFE)],
    "ashrrev_i64": [([38, Q(-(2**40))], Q(-4))],
    "bfi_b32": [([0xFF00, 0x1234, 0xABCD], 0x12CD)],
    "bfm_b32": [([3, 4], 0x70)],
    "bfe_u32": [([0xABCD, 4, 8], 0xBC), ([0xABCD, 4, 32], 0)],
    "bfe_i32": [([0xABCD, 4, 8], 0xBC - 256), ([0xABCD, 0, 1], -1)],
    "alignbit_b32": [([0x12345678, 0x9ABCDEF0, 4], 0x89ABCDEF)],
    "alignbyte_b32": [([0x12345678, 0x9ABCDEF0, 1], 0x789ABCDE)],
    "perm_b32": [([0x77665544, 0x33229100, 0x07000402], 0x77004422), ([0x77665544, 0x33229100, 0x0D0C0908], -0xFFFF01)],
    "pack_b32_f16": [([H(1), H(-2)], 0xC0003C00)],
    "bfrev_b32": [([6], 0x60000000)],
    "ffbh_u32": [([0x50], 25), ([0], -1)],
    "ffbl_b32": [([0x50], 4), ([0], -1)],
    "bcnt_u32_b32": [([0xF01, 10], 15)],
    "cvt_f32_i32": [([-(2**24) - 1], -(2.0**24))],
    "cvt_f32_u32": [([-1], 2.0**32)],
    "cvt_i32_f32": [([-1.9], -1), ([3e9], 2**31 - 1), ([nan], 0)],
    "cvt_u32_f32": [([3e9], 3_000_000_000), ([-1.0], 0), ([inf], -1)],
    "cvt_f32_f16": [([H(2**-24)], 2.0**-24)],
    "cvt_f16_f32": [([2049.0], H(2048)), ([2051.0], H(2052)), ([1e5], H(inf))],
    "cvt_f16_i16": [([0xFFFE], H(-2))],
    "cvt_f16_u16": [([0x8000], H(32768))],
    **{f"cvt_f32_ubyte{index}": [([0xF3F2F1F0], 240.0 + index)] for index in range(4)},
    "cvt_f32_bf16": [([0xC040], -3.0)],
    "cvt_pk_bf16_f32": [([257.0, 259.0], 0x43824380)],
    "cvt_pk_f16_f32": [([1.0, -2.0], 0xC0003C00)],
    "cvt_f32_fp8": [([0x7E], 448.0), ([0x81], -(2.0**-9))],
    "cvt_f32_bf8": [([0x7B], 57344.0), ([0xFC], -inf)],
    "cvt_pk_f32_fp8": [([0xC038], Q(0xC0000000_3F800000))],
    "cvt_pk_fp8_f32": [([17.0, -19.0], 0xDA58), ([464.0, 465.0], 0x7F7E)],
    "cvt_scalef32_pk_fp8_f32": [([4.0, -8.0, 7.0], 0xC038)],  # only the scale's exponent counts
    "cvt_scalef32_f32_fp8": [([0x38, 7.0], 4.0)],
    "cvt_scalef32_pk_f32_fp4": [([0xF1, 2.0], Q(0xC1400000_3F800000))],
    "cvt_scalef32_pk_bf16_fp4": [([0xF1, 2.0], 0xC1403F80)],
    "cvt_scalef32_pk_f16_fp8": [([0xC038, 0.5], 0xBC003800)],
    "pk_add_f16": [([0xC0003C00, 0x3C003C00], 0xBC004000)],
    "pk_sub_i16": [([0x00050001, 0x00020003], 0x0003FFFE)],
    "pk_lshlrev_b16": [([0x00010004, 0x80031001], 0x00060010)],
    "pk_mul_f32": [([Q(0xC0000000_3F800000), Q(0x40000000_40000000)], Q(0xC0800000_40000000))],
}
VECTOR_ELSEWHERE = {"fmac_f32", "fmamk_f32", "fmaak_f32", "div_fmas_f32", "div_fixup_f32"}  # in test_emulator_waves
VECTOR_ELSEWHERE |= {"accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32", "mbcnt_lo_u32_b32", "mbcnt_hi_u32_b32"}

# The relations that hold, for each pair of values.
FLOAT_RELATIONS = "eq lt le gt ge lg o u neq nlt nle ngt nge nlg"
INTEGER_RELATIONS = "eq ne lt le gt ge"
COMPARED = [
    ("f32", [1.0, 2.0], "lt le lg o neq ngt nge"),
    ("f32", [0.0, -0.0], "eq le ge o nlt ngt nlg"),
    ("f32", [nan, 2.0], "u neq nlt nle ngt nge nlg"),
    ("f16", [H(2), H(-2)], "gt ge lg o neq nlt nle"),
    ("i32", [-1, 1], "ne lt le"),
    ("u32", [-1, 1], "ne gt ge"),
    ("i16", [0x1FFFF, 0x2FFFF], "eq le ge"),
    ("i64", [Q(-(2**40)), Q(0)], "ne lt le"),
    ("u64", [Q(2**40), Q(1)], "ne gt ge"),
]


def words(value):
    if isinstance(value, float):
        return struct.unpack("<I", struct.pack("<e2x" if isinstance(value, H) else "<f", value))
    return (value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF) if isinstance(value, Q) else (value & 0xFFFFFFFF,)


def line(file, opcode, sources, result, result_file=None):
    """The result goes to register 10, and the sources are in 12, 14 and 16."""
    operands = []
    for first, value in zip(itertools.count(10, 2), [result, *sources]):
        letter = result_file if first == 10 and result_file else file
        operands.append(f"{letter}[{first}:{first + 1}]" if isinstance(value, Q) else f"{letter}{first}")
    return f"{file}_{opcode} {', '.join(operands)}"


def each(table):
    return [(opcode, *case) for opcodes, cases in table.items() for opcode in opcodes.split() for case in cases]


def comparisons(kind, sources):
    relations = FLOAT_RELATIONS if kind[0] == "f" else INTEGER_RELATIONS
    return {relation: line("v", f"cmp_{relation}_{kind}", sources, Q(0), "s") for relation in relations.split()}


@functools.cache
def assembled():
    lines = [line("s", *case[:3]) for case in each(SCALAR)] + [line("v", *case) for case in each(VECTOR)]
    lines += [text for kind, sources, _ in COMPARED for text in comparisons(kind, sources).values()]
    return Snippets(lines, "gfx950")


def execute(text, sources):
    """Two waves, whose SCC starts as 0 and as 1."""
    waves = make_waves(2)
    waves.scc[1] = True
    registers = waves.sgpr if text.startswith("s_") else waves.vgpr
    registers[10] = 0
    for first, value in zip(itertools.count(12, 2), sources):
        for index, word in enumerate(words(value)):
            registers[first + index] = word
    assembled().run(text, waves)
    return waves


def holds(registers, value):
    if value != value:
        return np.isnan(registers[10].view(np.float32)).all()
    return all((registers[10 + index] == word).all() for index, word in enumerate(words(value)))


def test_scalar_opcodes():
    for opcode, sources, result, scc in each(SCALAR):
        waves = execute(line("s", opcode, sources, result), sources)
        assert holds(waves.sgpr, result), (opcode, sources, waves.sgpr[10:12, 0])
        assert waves.scc[:, 0].tolist() == ([0, 1] if scc is KEPT else [scc, scc]), (opcode, sources)


def test_vector_opcodes():
    for opcode, sources, result in each(VECTOR):
        waves = execute(line("v", opcode, sources, result), sources)
        assert holds(waves.vgpr, result), (opcode, sources, waves.vgpr[10:12, 0, 0])


@pytest.mark.parametrize(("kind", "sources", "true"), COMPARED)
def test_comparisons(kind, sources, true):
    for relation, text in comparisons(kind, sources).items():
        assert holds(execute(text, sources).sgpr, Q(-1 if relation in true.split() else 0)), relation


def test_no_opcode_of_the_emulators_tables_lacks_a_worked_value():
    assert set(scalar_alu.OPERATIONS) == {opcode for opcode, *_ in each(SCALAR)} | SCALAR_ELSEWHERE
    known = {*vector_alu.OPERATIONS, *(f"cvt_{name}" for name in conversions.CONVERSIONS)}
    assert known <= {opcode for opcode, *_ in each(VECTOR)} | VECTOR_ELSEWHERE
