"""Integer operations that the scalar and the vector ALU share. Shift counts wrap at the value's width."""

import operator

import numpy as np

LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def wide(x):
    return x.astype(np.int64)


def _count_for(x, count):
    return (count & (8 * x.itemsize - 1)).astype(x.dtype, copy=False)


def shift_left(x, count):
    return x << _count_for(x, count)


def shift_right(x, count):
    """Arithmetic for a signed `x`."""
    return x >> _count_for(x, count)


def multiply_high(a, b):
    return wide(a) * wide(b) >> 32  # bits 32 to 63 are right even where the product passes 2**63


def bit_field(x, offset, size):
    """`size` bits from `offset` on, extended by the sign if `x` is signed."""
    spare = np.maximum(8 * x.itemsize - wide(size), 0).astype(x.dtype)
    return np.where(size == 0, 0, shift_right(x, offset) << spare >> spare)


def bit_mask(size, offset):
    return shift_left(shift_left(np.ones_like(size), size) - 1, offset)


def _unpacked(x):
    """uint8 [..., width], the lowest bit first."""
    return np.unpackbits(np.ascontiguousarray(x)[..., None].view(np.uint8), axis=-1, bitorder="little")


def count_ones(x):
    return _unpacked(x).sum(-1)


def trailing_zeros(x):
    """-1 for zero."""
    return np.where(x == 0, -1, _unpacked(x).argmax(-1))


def leading_zeros(x):
    """-1 for zero."""
    return np.where(x == 0, -1, _unpacked(x)[..., ::-1].argmax(-1))


def reverse(x):
    return np.packbits(_unpacked(x)[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]
