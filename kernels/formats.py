"""Number formats as descriptions. Code asks a format what it is like, and never which one it is.

Kernels take a description as a compile-time constant.
"""

from dataclasses import dataclass
from typing import Literal

_ELEMENTS = {("float", 0), ("e4m3", 8), ("e2m1", 4), ("uint", 4)}  # with their bits


@dataclass(frozen=True)
class NumberFormat:
    """A value is (element - zero point) * its group's scale * its matrix's global scale."""

    name: str  # for logs, and in the keys of tuning files
    element: Literal["float", "e4m3", "e2m1", "uint"]  # "float": the tensor's own dtype
    bits: int = 0  # of an element; 0: the tensor's own
    group: int = 0  # columns that share a scale; a `Weight` in FP8 may have other groups
    # "float" and "power_of_two" are held as floats, "e8m0" and "e4m3" as their bytes.
    scale: Literal["none", "float", "power_of_two", "e8m0", "e4m3"] = "none"
    zero_point: int = 0  # of all groups
    group_zero_points: bool = False  # each group has its own instead
    global_scale: bool = False

    def __post_init__(self) -> None:
        """The kernels tell formats apart by these fields, and would take any other combination for one they know."""
        known = (self.element, self.bits) in _ELEMENTS
        offset = self.zero_point or self.group_zero_points
        if not known or (offset and self.element != "uint") or (self.global_scale and self.bits != 4):
            raise NotImplementedError(f"no kernel decodes {self}")

    @property
    def quantized(self) -> bool:
        return self.scale != "none"


UNQUANTIZED = NumberFormat("dense", "float")
FP8 = NumberFormat("fp8", "e4m3", bits=8, group=128, scale="float")
FP8_POWER_OF_TWO = NumberFormat("fp8_power_of_two", "e4m3", bits=8, group=128, scale="power_of_two")
INT4 = NumberFormat("int4", "uint", bits=4, group=32, scale="float", zero_point=8)
MXFP4 = NumberFormat("mxfp4", "e2m1", bits=4, group=32, scale="e8m0")
NVFP4 = NumberFormat("nvfp4", "e2m1", bits=4, group=16, scale="e4m3", global_scale=True)

INT4_GROUPS = (16, 32, 64, 128)


def int4_format(group: int, zero_points: bool) -> NumberFormat:
    """For one of `INT4_GROUPS`."""
    if zero_points:
        return NumberFormat(f"int4_g{group}_zp", "uint", bits=4, group=group, scale="float", group_zero_points=True)
    if group == INT4.group:
        return INT4
    return NumberFormat(f"int4_g{group}", "uint", bits=4, group=group, scale="float", zero_point=8)


_INT4_FORMATS = [int4_format(group, zero_points) for group in INT4_GROUPS for zero_points in (False, True)]
NUMBER_FORMATS = {each.name: each for each in (UNQUANTIZED, FP8, FP8_POWER_OF_TWO, MXFP4, NVFP4, *_INT4_FORMATS)}


@dataclass(frozen=True)
class Situ:
    """SwiGLU with soft bounds: gate * tanh(g / gate) * sigmoid(g), times up * tanh(u / up)."""

    gate: float
    up: float


Limit = float | Situ | None  # on SwiGLU's values. A number L means silu(min(g, L)) * clamp(u, -L, L)
