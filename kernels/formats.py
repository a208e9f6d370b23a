"""Number formats as descriptions. Code asks a format what it is like, and never which one it is."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class NumberFormat:
    """A value is (element - zero point) * its group's scale."""

    name: str  # for logs, and as a key in tuning files
    element: Literal["float", "e4m3", "e2m1", "uint"]  # "float": the tensor's own dtype
    bits: int = 0  # of an element; 0: the tensor's own
    group: int = 0  # columns that share a scale, unless a rank's cut makes the groups finer
    scale: Literal["none", "float", "power_of_two", "e8m0"] = "none"  # a power of two is still stored as a float
    zero_point: int = 0

    @property
    def quantized(self) -> bool:
        return self.scale != "none"


UNQUANTIZED = NumberFormat("dense", "float")
FP8 = NumberFormat("fp8", "e4m3", bits=8, group=128, scale="float")
FP8_POWER_OF_TWO = NumberFormat("fp8_power_of_two", "e4m3", bits=8, group=128, scale="power_of_two")
INT4 = NumberFormat("int4", "uint", bits=4, group=32, scale="float", zero_point=8)
MXFP4 = NumberFormat("mxfp4", "e2m1", bits=4, group=32, scale="e8m0")
