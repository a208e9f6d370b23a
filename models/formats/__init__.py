"""Weight formats: each owns how its matrices are stored, sharded and packed."""

from mlaserve.models.formats.base import Format
from mlaserve.models.formats.dense import Dense
from mlaserve.models.formats.fp8 import BlockFp8, ChannelFp8
from mlaserve.models.formats.nibbles import Int4, Mxfp4
from mlaserve.models.quantization import FormatName

FORMATS: dict[FormatName, Format] = {
    "dense": Dense(),
    "fp8_block": BlockFp8(),
    "fp8_channel": ChannelFp8(),
    "int4": Int4(),
    "mxfp4": Mxfp4(),
}

# A module is in the first format that its checkpoint declares and whose mark it has: (suffix, dtype).
SIGNATURE_TENSORS: dict[FormatName, tuple[str, str]] = {
    "int4": ("weight_packed", "I32"),
    "mxfp4": ("weight", "U8"),
    "fp8_block": ("weight", "F8_E4M3"),
    "fp8_channel": ("weight", "F8_E4M3"),
}
