"""The narrow floats, from their definitions. The tests compare them with torch's, so nothing here uses torch."""

import numpy as np


def _values(exponent_bits, mantissa_bits, bias):
    """float64, by code, before any code is set aside for NaN or infinity."""
    codes = np.arange(1 << (exponent_bits + mantissa_bits))
    exponent = codes >> mantissa_bits
    fraction = codes % (1 << mantissa_bits) / (1 << mantissa_bits)
    sizes = np.where(exponent == 0, fraction * 2.0 ** (1 - bias), (1 + fraction) * 2.0 ** (exponent - bias))
    return np.concatenate([sizes, -sizes])


def _with(values, specials):
    values[list(specials)] = list(specials.values())
    return values


_FP4 = _values(2, 1, bias=1)
_E5M2_SPECIALS = {0x7C: np.inf, 0xFC: -np.inf} | dict.fromkeys([0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF], np.nan)

# The opcodes call E4M3 "fp8" and E5M2 "bf8". gfx942 has the FNUZ forms, whose one NaN takes the place of -0.
VALUES = {
    "gfx942": {
        "fp8": _with(_values(4, 3, bias=8), {0x80: np.nan}),
        "bf8": _with(_values(5, 2, bias=16), {0x80: np.nan}),
    },
    "gfx950": {
        "fp8": _with(_values(4, 3, bias=7), {0x7F: np.nan, 0xFF: np.nan}),
        "bf8": _with(_values(5, 2, bias=15), _E5M2_SPECIALS),
        "fp4": _FP4,
    },
}
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)  # the scales of the MX formats, by code


def _nearest(sizes, x):
    """The index in `sizes` that is nearest to |x|, the even one at a tie. len(sizes) stands for overflow and NaN."""
    following = np.append(sizes[1:], 2 * sizes[-1] - sizes[-2])
    midpoints = (sizes + following) / 2
    ties_down = np.searchsorted(midpoints, np.abs(x), "left")
    ties_up = np.searchsorted(midpoints, np.abs(x), "right")
    return np.where(ties_down & 1, ties_up, ties_down)


def to_fp8(x, arch, saturates):
    """uint32 codes of E4M3. Overflow gives NaN, or the largest value where `saturates` is set and `x` is finite."""
    sizes = VALUES[arch]["fp8"][:128]
    sizes = sizes[np.isfinite(sizes)]
    code = _nearest(sizes, x)
    code = np.where(saturates & np.isfinite(x), np.minimum(code, len(sizes) - 1), code)
    negative = np.signbit(x)
    if arch == "gfx942":  # there is no -0, and the overflow's code, 0x80, is already NaN
        negative = negative & (code > 0)
    return (code | negative * 0x80).astype(np.uint32)


def to_bf16(x):
    """uint32 codes, rounded to even. NaN stays NaN."""
    bits = x.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(x), bits >> 16 | 0x40, rounded)


def from_bf16(codes):
    return (codes.astype(np.uint32) << 16).view(np.float32)


def to_f16(x):
    """uint32 codes."""
    return x.astype(np.float16).view(np.uint16).astype(np.uint32)
