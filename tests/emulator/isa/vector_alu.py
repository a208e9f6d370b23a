"""The vector ALU: arithmetic, comparisons and selection, lane by lane."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emulator.errors import Unsupported
from emulator.isa import bits
from emulator.isa.bits import COMPARISONS, LOGIC, shift_left, shift_right, wide
from emulator.isa.encodings import Encoding
from emulator.isa.instruction import any_of, decodes
from emulator.isa.operands import DTYPES, reader, scalar_writer, vector_writer
from emulator.waves import LANE, from_lanes, to_lanes

_LOWER_LANES = (np.uint64(1) << LANE.astype(np.uint64)) - np.uint64(1)  # for each lane, a bit for each one below it
_LOWER_LANES_LOW = _LOWER_LANES.astype(np.uint32)
_LOWER_LANES_HIGH = (_LOWER_LANES >> np.uint64(32)).astype(np.uint32)


class Operation(NamedTuple):
    compute: Callable
    types: str  # of the result, and then of each source; the last one repeats
    accumulates: bool = False  # the result's register is also the last source
    keeps_other_half: bool = False  # older 16-bit instructions zero it


def fma(a, b, c):
    """The product is exact in float64. The sum is rounded twice, which very rarely moves the last bit."""
    return a.astype(np.float64) * b + c


def _low24(x):
    """With its sign, if `x` is signed."""
    return wide(x << 8 >> 8)


def _flushed(x):
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x)


def _transcendental(function):
    """These neither take nor give denormals. They are exact here, and good to one last place on the chip."""
    return Operation(lambda x: _flushed(function(_flushed(x).astype(np.float64))), "f32")


def _ordering_zeros(pick, combine_bits):
    """`pick`, but with -0 below +0, which numpy leaves open."""

    def ordered(a, b):
        result = pick(a, b)
        if result.dtype.kind != "f" or result.all():
            return result
        unsigned = f"u{result.itemsize}"
        return np.where(a == b, combine_bits(a.view(unsigned), b.view(unsigned)).view(result.dtype), result)

    return ordered


# The first two ignore a NaN, and the other two pass it on.
_min = _ordering_zeros(np.fmin, np.bitwise_or)
_max = _ordering_zeros(np.fmax, np.bitwise_and)
_minimum = _ordering_zeros(np.minimum, np.bitwise_or)
_maximum = _ordering_zeros(np.maximum, np.bitwise_and)


def _median(a, b, c):
    median = _maximum(_minimum(a, b), _minimum(_maximum(a, b), c))
    return np.where(median != median, _min(_min(a, b), c), median)


def _joined(high, low):
    return high.astype(np.uint64) << 32 | low


def _permute_bytes(high, low, selectors):
    """Each byte of `selectors` picks a byte (0 to 7), the sign of a half (8 to 11), 0x00 (12) or 0xFF."""
    pool = _joined(high, low)
    result = 0
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 255
        byte = pool >> (8 * (selector & 7)) & 255
        if selector.max() >= 8:
            sign = pool >> (16 * (selector & 3) + 15) & 1
            byte = np.where(selector < 8, byte, 255 * np.where(selector < 12, sign, selector > 12))
        result = result | byte << shift
    return result


def _classify(x, classes):
    """The bits of `classes`: two NaNs, then infinity, normal, denormal and zero below zero, and back up above it."""
    size = np.abs(x)
    rank = np.select([size == 0, size < np.finfo(x.dtype).tiny, np.isfinite(x)], [0, 1, 2], 3)
    quiet = x.view(f"u{x.itemsize}") >> (np.finfo(x.dtype).nmant - 1) & 1
    place = np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - rank, 6 + rank))
    return classes >> place & 1 == 1


def _family(name, compute, kinds, **traits):
    return {f"{name}_{kind}": Operation(compute, kind, **traits) for kind in kinds.split()}


def _three_way(name, compute):
    return _family(name, compute, "f32 i32 u32") | _family(name, compute, "f16 i16 u16", keeps_other_half=True)


OPERATIONS = {
    **_family("mov", lambda a: a, "b32 b64"),
    **{f"accvgpr_{name}_b32": Operation(lambda a: a, "b32") for name in ("read", "write", "mov")},
    # Arithmetic on either kind of number.
    **_family("add", np.add, "f32 f16 u32 i32 u16"),
    **_family("sub", np.subtract, "f32 f16 u32 i32 u16"),
    **_family("subrev", lambda a, b: b - a, "f32 f16 u32 u16"),
    **_family("min", _min, "f32 f16 i32 u32 i16 u16"),
    **_family("max", _max, "f32 f16 i32 u32 i16 u16"),
    **_three_way("min3", lambda a, b, c: _min(_min(a, b), c)),
    **_three_way("max3", lambda a, b, c: _max(_max(a, b), c)),
    **_three_way("med3", _median),
    # Floats.
    **_family("mul", np.multiply, "f32 f16"),
    "fma_f32": Operation(fma, "f32"),
    "fma_f16": Operation(fma, "f16", keeps_other_half=True),
    "fmac_f32": Operation(fma, "f32", accumulates=True),
    "fmamk_f32": Operation(fma, "f32"),
    "fmaak_f32": Operation(fma, "f32"),
    "minimum3_f32": Operation(lambda a, b, c: _minimum(_minimum(a, b), c), "f32"),
    "maximum3_f32": Operation(lambda a, b, c: _maximum(_maximum(a, b), c), "f32"),
    "floor_f32": Operation(np.floor, "f32"),
    "ceil_f32": Operation(np.ceil, "f32"),
    "trunc_f32": Operation(np.trunc, "f32"),
    "rndne_f32": Operation(np.rint, "f32"),
    "ldexp_f32": Operation(np.ldexp, "f32 f32 i32"),
    "frexp_mant_f32": Operation(lambda a: np.frexp(a)[0], "f32"),
    "frexp_exp_i32_f32": Operation(lambda a: np.frexp(a)[1], "i32 f32"),
    "rcp_f32": _transcendental(np.reciprocal),
    "rcp_iflag_f32": _transcendental(np.reciprocal),
    "sqrt_f32": _transcendental(np.sqrt),
    "rsq_f32": _transcendental(lambda a: 1 / np.sqrt(a)),
    "exp_f32": _transcendental(np.exp2),
    "log_f32": _transcendental(np.log2),
    # A division is a fixed sequence that gives the IEEE quotient. Here its last instruction does all the work.
    "div_fmas_f32": Operation(fma, "f32"),
    "div_fixup_f32": Operation(lambda _, denominator, numerator: numerator / denominator, "f32"),
    # Integers.
    **_family("mul_lo", np.multiply, "u32 u16"),
    **_family("mul_hi", bits.multiply_high, "u32 i32"),
    **{f"mul_{t}32_{t}24": Operation(lambda a, b: _low24(a) * _low24(b), f"{t}32") for t in "ui"},
    **{f"mul_hi_{t}32_{t}24": Operation(lambda a, b: _low24(a) * _low24(b) >> 32, f"{t}32") for t in "ui"},
    **{f"mad_{t}32_{t}24": Operation(lambda a, b, c: _low24(a) * _low24(b) + c, f"{t}32") for t in "ui"},
    "mad_u16": Operation(lambda a, b, c: a * b + c, "u16", keeps_other_half=True),
    "mad_legacy_u16": Operation(lambda a, b, c: a * b + c, "u16"),
    "add3_u32": Operation(lambda a, b, c: a + b + c, "u32"),
    "xad_u32": Operation(lambda a, b, c: (a ^ b) + c, "u32"),
    "lshl_add_u32": Operation(lambda a, count, c: shift_left(a, count) + c, "u32"),
    "lshl_add_u64": Operation(lambda a, count, c: (a << (count & 7)) + c, "u64 u64 u32 u64"),
    "add_lshl_u32": Operation(lambda a, b, count: shift_left(a + b, count), "u32"),
    # Bits.
    **{f"{name}_b32": Operation(LOGIC[name], "b32") for name in ("and", "or", "xor", "xnor")},
    **_family("lshlrev", lambda count, a: shift_left(a, count), "b32 b16"),
    **_family("lshrrev", lambda count, a: shift_right(a, count), "b32 b16"),
    **_family("ashrrev", lambda count, a: shift_right(a, count), "i32 i16"),
    "lshlrev_b64": Operation(lambda count, a: shift_left(a, count), "b64 u32 b64"),
    "lshrrev_b64": Operation(lambda count, a: shift_right(a, count), "b64 u32 b64"),
    "ashrrev_i64": Operation(lambda count, a: shift_right(a, count), "i64 u32 i64"),
    "not_b32": Operation(np.invert, "b32"),
    "or3_b32": Operation(lambda a, b, c: a | b | c, "b32"),
    "and_or_b32": Operation(lambda a, b, c: a & b | c, "b32"),
    "lshl_or_b32": Operation(lambda a, count, c: shift_left(a, count) | c, "b32"),
    "bfi_b32": Operation(lambda mask, a, b: mask & a | ~mask & b, "b32"),
    "bfm_b32": Operation(bits.bit_mask, "b32"),
    **_family("bfe", lambda a, offset, size: bits.bit_field(a, offset, size & 31), "u32 i32"),
    "alignbit_b32": Operation(lambda high, low, count: _joined(high, low) >> (count & 31), "b32"),
    "alignbyte_b32": Operation(lambda high, low, count: _joined(high, low) >> 8 * (count & 3), "b32"),
    "perm_b32": Operation(_permute_bytes, "b32"),
    "pack_b32_f16": Operation(lambda a, b: a.astype(np.uint32) | b.astype(np.uint32) << 16, "b32 b16"),
    "bfrev_b32": Operation(bits.reverse, "b32"),
    "ffbh_u32": Operation(bits.leading_zeros, "u32"),
    "ffbl_b32": Operation(bits.trailing_zeros, "b32"),
    "bcnt_u32_b32": Operation(lambda a, b: bits.count_ones(a) + b, "u32"),
    "mbcnt_lo_u32_b32": Operation(lambda a, b: bits.count_ones(a & _LOWER_LANES_LOW) + b, "u32"),
    "mbcnt_hi_u32_b32": Operation(lambda a, b: bits.count_ones(a & _LOWER_LANES_HIGH) + b, "u32"),
}


def lane_by_lane(instruction, operation):
    """The decoder of any `Operation`."""
    result_kind, *kinds = operation.types.split()
    texts = instruction.operands[1:] + instruction.operands[:1] * operation.accumulates
    kinds = kinds or [result_kind]
    kinds += kinds[-1:] * (len(texts) - len(kinds))
    encoding = Encoding(instruction)
    sources = encoding.sources(texts, kinds)
    write = encoding.result(result_kind, operation.keeps_other_half)
    compute = _clamped(instruction, operation) if instruction.modifiers.pop("clamp", False) else operation.compute
    return lambda waves: write(waves, compute(*[read(waves) for read in sources]))


def _clamped(instruction, operation):
    """Floats to [0, 1], and integer sums to their type's range."""
    kind = operation.types.split()[0]
    if kind[0] == "f":
        return lambda *values: np.fmin(np.fmax(operation.compute(*values), 0), 1)
    if instruction.opcode not in (f"v_add_{kind}", f"v_sub_{kind}", f"v_subrev_{kind}"):
        raise Unsupported("clamp")
    limits = np.iinfo(DTYPES[kind])
    return lambda *values: np.clip(operation.compute(*map(wide, values)), limits.min, limits.max)


@decodes("v_" + any_of(OPERATIONS))
def _operation(instruction, name):
    return lane_by_lane(instruction, OPERATIONS[name])


@decodes(r"v_bitop3_(b32|b16)")
def _truth_table(instruction, kind):
    """Bit 4a + 2b + c of the table is the result for the bits a, b and c."""
    table = instruction.modifiers.pop("bitop3", 0)
    rows = [row for row in range(8) if table >> row & 1]

    def compute(a, b, c):
        result = np.zeros((1, 1), a.dtype)
        for row in rows:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return lane_by_lane(instruction, Operation(compute, kind, keeps_other_half=kind == "b16"))


_FLOAT_COMPARISONS = {name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")}
_FLOAT_COMPARISONS["lg"] = lambda a, b: (a < b) | (a > b)
_FLOAT_COMPARISONS |= {f"n{name}": lambda a, b, f=f: ~f(a, b) for name, f in _FLOAT_COMPARISONS.items()}
_FLOAT_COMPARISONS["o"] = lambda a, b: ~np.isnan(a) & ~np.isnan(b)
_FLOAT_COMPARISONS["u"] = lambda a, b: np.isnan(a) | np.isnan(b)
_FLOAT_COMPARISONS["class"] = _classify


def _mask_writer(text):
    """A bit for each lane, into a pair of SGPRs. Inactive lanes give zero."""
    write = scalar_writer(text, "b64")
    return lambda waves, flags: write(waves, from_lanes(flags & waves.active))


def _mask_reader(text):
    read = reader(text, "b64")
    return lambda waves: to_lanes(read(waves))


@decodes(rf"v_cmp_{any_of(COMPARISONS)}_([iu](?:16|32|64))")
@decodes(rf"v_cmp_{any_of(_FLOAT_COMPARISONS)}_(f16|f32)")
def _compare(instruction, relation, kind):
    compare = (_FLOAT_COMPARISONS if kind[0] == "f" else COMPARISONS)[relation]
    left, right = Encoding(instruction).sources(
        instruction.operands[1:], [kind, "u32" if relation == "class" else kind]
    )
    write = _mask_writer(instruction.operands[0])
    return lambda waves: write(waves, compare(left(waves), right(waves)))


@decodes(r"v_cndmask_b32")
def _select(instruction):
    encoding = Encoding(instruction)
    if_clear, if_set = encoding.sources(instruction.operands[1:3], ["b32", "b32"])
    condition = _mask_reader(instruction.operands[3])
    write = encoding.result("b32")
    return lambda waves: write(waves, np.where(condition(waves), if_set(waves), if_clear(waves)))


@decodes(r"v_(add|sub)([cb]?)(rev)?_co_u32")
def _add_with_carry(instruction, name, takes_carry, swapped):
    encoding = Encoding(instruction)
    sources = encoding.sources(instruction.operands[2:4], ["u32", "u32"])
    left, right = reversed(sources) if swapped else sources
    carry_in = _mask_reader(instruction.operands[4]) if takes_carry else lambda waves: 0
    write = encoding.result("u32")
    write_carry = _mask_writer(instruction.operands[1])
    combine = np.add if name == "add" else np.subtract

    def execute(waves):
        exact = combine(wide(left(waves)), wide(right(waves)) + carry_in(waves))
        write(waves, exact)
        write_carry(waves, exact >> 32 != 0)

    return execute


@decodes(r"v_mad_(u64|i64)_(u32|i32)")
def _wide_multiply_add(instruction, result_kind, factor_kind):
    result_text, carry_text, *source_texts = instruction.operands
    left, right, addend = map(reader, source_texts, (factor_kind, factor_kind, result_kind))
    write = vector_writer(result_text, result_kind)
    write_carry = _mask_writer(carry_text)

    def execute(waves):
        start = addend(waves)
        product = left(waves).astype(start.dtype) * right(waves)
        total = product + start
        write(waves, total)
        if result_kind == "u64":  # the carry is bit 64 of the exact sum
            write_carry(waves, total < start)
        else:
            write_carry(waves, np.where((product < 0) == (start < 0), start < 0, total < 0))

    return execute


@decodes(r"v_div_scale_f32")
def _scale_for_division(instruction):
    """Never scales: see `div_fixup_f32`."""
    read = reader(instruction.operands[2], "f32")
    write = vector_writer(instruction.operands[0], "f32")
    write_scaled = _mask_writer(instruction.operands[1])

    def execute(waves):
        write(waves, read(waves))
        write_scaled(waves, False)

    return execute


@decodes(r"v_swap_b32")
def _swap(instruction):
    read_first, read_second = map(reader, instruction.operands)
    write_first, write_second = map(vector_writer, instruction.operands)

    def execute(waves):
        first = read_first(waves).copy()
        write_first(waves, read_second(waves))
        write_second(waves, first)

    return execute
