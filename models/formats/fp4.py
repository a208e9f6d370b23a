"""Bytes of two E2M1 numbers: MXFP4 and NVFP4, each as several tools store it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlaserve.kernels.formats import MXFP4, NVFP4, UNQUANTIZED
from mlaserve.kernels.packing import SHUFFLE_COLUMNS
from mlaserve.kernels.types import Weight
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import Format, Lookup, Matrix, Piece, Stored, cut, exponent_bytes, scalar
from mlaserve.models.formats.nibbles import allocate_nibbles
from mlaserve.models.quantization import Quantization

_DRAWN_DEVIATION = 3.2  # about that of evenly spread E2M1 codes
_DRAWN_E4M3_SCALE = 64.0
_BYTES = {"U8": torch.uint8, "I8": torch.int8, "F8_E8M0": torch.float8_e8m0fnu}
_E4M3_NAN = 0x7F  # and all larger bytes have the sign bit


def _values(matrix: Matrix, suffix: str, weight: Weight, index: int, rows: range, dtype: str = "U8") -> Piece:
    def draw(noise: Tensor) -> Tensor:
        """Evenly spread, from the noise's own low bits."""
        return (noise.view(torch.int32) >> 4).to(torch.uint8).view(_BYTES[dtype])

    return Piece(
        Stored(f"{matrix.module}.{suffix}", (matrix.rows, matrix.columns // 2), (dtype,), draw),
        (cut(matrix.kept_rows), cut(matrix.kept_columns, 2)),
        lambda values: weight.data[index, cut(rows)].copy_(values.view(torch.uint8)),
    )


class Mxfp4(Format):
    """A scale is a bare exponent, for 32 columns."""

    column_step = SHUFFLE_COLUMNS

    def __init__(self, dtype: str, scale_suffix: str, scale_dtype: str, values_suffix: str = "weight") -> None:
        self._values_suffix = values_suffix
        self._dtype = dtype
        self._scale_suffix = scale_suffix
        self._scale_dtype = scale_dtype

    def recognizes(self, tensor: Lookup) -> bool:
        values = tensor(self._values_suffix)
        return values.dtype == self._dtype and tensor(self._scale_suffix).dtype == self._scale_dtype

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        data, scale = allocate_nibbles(stack, parts, device, MXFP4.group, torch.uint8)
        return Weight(MXFP4, data, scale, 1, MXFP4.group, MXFP4 if settings.mxfp4_activations else UNQUANTIZED)

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        def put_scales(exponents: Tensor) -> None:
            assert weight.scale is not None
            weight.scale[index, cut(rows)].copy_(exponent_bytes(scales.name, exponents))

        typical = 127 + math.log2(matrix.deviation / _DRAWN_DEVIATION)
        scales = Stored(
            f"{matrix.module}.{self._scale_suffix}",
            (matrix.rows, matrix.columns // MXFP4.group),
            (self._scale_dtype,),
            lambda noise: (typical + 0.4 * noise).round().to(torch.uint8).view(_BYTES[self._scale_dtype]),
        )
        yield _values(matrix, self._values_suffix, weight, index, rows, self._dtype)
        yield Piece(scales, (cut(matrix.kept_rows), cut(matrix.kept_columns, MXFP4.group)), put_scales)


class Nvfp4(Format):
    """An E4M3 scale for 16 columns, and a global one for the matrix, which multiplies or `divides`."""

    column_step = SHUFFLE_COLUMNS

    def __init__(self, values_suffix: str, global_suffix: str, divides: bool) -> None:
        self._values_suffix = values_suffix
        self._global_suffix = global_suffix
        self._power = -1 if divides else 1

    def recognizes(self, tensor: Lookup) -> bool:
        return tensor(self._values_suffix).dtype == "U8" and tensor("weight_scale").dtype == "F8_E4M3"

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        data, scale = allocate_nibbles(stack, parts, device, NVFP4.group, torch.uint8)
        return Weight(
            NVFP4, data, scale, 1, NVFP4.group, global_scales=data.new_empty(data.shape[:2], dtype=torch.float)
        )

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        def put_scales(values: Tensor) -> None:
            assert weight.scale is not None
            codes = values.view(torch.uint8)
            if codes.max() >= _E4M3_NAN:
                raise ConfigError(f"{scales.name} holds a NaN or a negative scale")
            weight.scale[index, cut(rows)].copy_(codes)

        def put_global_scale(value: Tensor) -> None:
            assert weight.global_scales is not None
            factor = value.float() ** self._power
            if not factor.isfinite():
                raise ConfigError(f"{global_scale.name} is {value.item()}, which scales no weight to a number")
            weight.global_scales[index, cut(rows)].fill_(factor.item())

        scales = Stored(
            f"{matrix.module}.weight_scale",
            (matrix.rows, matrix.columns // NVFP4.group),
            ("F8_E4M3",),
            lambda noise: (_DRAWN_E4M3_SCALE * (0.2 * noise).exp()).to(torch.float8_e4m3fn),
        )
        typical = matrix.deviation / _DRAWN_DEVIATION / _DRAWN_E4M3_SCALE
        global_scale = scalar(f"{matrix.module}.{self._global_suffix}", typical**self._power)
        yield _values(matrix, self._values_suffix, weight, index, rows)
        yield Piece(scales, (cut(matrix.kept_rows), cut(matrix.kept_columns, NVFP4.group)), put_scales)
        yield Piece(global_scale, (), put_global_scale)
