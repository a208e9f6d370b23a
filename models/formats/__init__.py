"""Weight formats: each owns how its matrices are recognized, stored, sharded and packed."""

from mlaserve.kernels.formats import INT4_GROUPS, int4_format
from mlaserve.models.formats.base import Format
from mlaserve.models.formats.dense import Dense
from mlaserve.models.formats.fp4 import Mxfp4, Nvfp4
from mlaserve.models.formats.fp8 import BlockFp8, ChannelFp8, TensorFp8
from mlaserve.models.formats.int4 import Awq, Int4
from mlaserve.models.quantization import FormatName

_INT4_FORMATS = [int4_format(group, zero_points) for group in INT4_GROUPS for zero_points in (False, True)]

FORMATS: dict[FormatName, Format] = {
    "dense": Dense(),
    "fp8_block": BlockFp8("weight_scale_inv"),
    "fp8_block_scale": BlockFp8("weight_scale"),
    "fp8_e8m0": BlockFp8("scale", e8m0=True),
    "fp8_e8m0_32": BlockFp8("scale", 32, e8m0=True),
    "fp8_channel": ChannelFp8(),
    "fp8_tensor": TensorFp8(),
    "mxfp4": Mxfp4("U8", "weight_scale", "U8"),
    "mxfp4_i8": Mxfp4("I8", "scale", "F8_E8M0"),
    "mxfp4_packed": Mxfp4("U8", "weight_scale", "U8", "weight_packed"),
    "nvfp4": Nvfp4("weight", "weight_scale_2", divides=False),
    "nvfp4_packed": Nvfp4("weight_packed", "weight_global_scale", divides=True),
    **{numbers.name: Int4(numbers) for numbers in _INT4_FORMATS},
    **{f"awq_g{group}": Awq(int4_format(group, zero_points=True)) for group in INT4_GROUPS},
}
