"""The 4-bit formats, compressed-tensors INT4 and Quark MXFP4. Both have a scale for every 32 columns of a row."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlaserve.kernels.formats import INT4, MXFP4, UNQUANTIZED
from mlaserve.kernels.types import Weight
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import FLOATS, Format, Matrix, Piece, Stored, cut
from mlaserve.models.quantization import Quantization

NIBBLE_GROUP = 32


def _allocate(stack: int, parts: list[Matrix], device: torch.device, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows = sum(len(part.kept_rows) for part in parts)
    columns = parts[0].kept_columns
    if columns.start % NIBBLE_GROUP or columns.stop % NIBBLE_GROUP:
        raise ConfigError(f"{parts[0].module}: columns {columns.start} to {columns.stop} are not whole groups of 32")
    data = torch.empty(stack, rows, len(columns) // 2, dtype=torch.uint8, device=device)
    return data, data.new_empty((stack, rows, len(columns) // NIBBLE_GROUP), dtype=scale_dtype)


def _random_bytes(noise: Tensor) -> Tensor:
    """Evenly spread, from the noise's own low bits."""
    return (noise.view(torch.int32) >> 4).to(torch.uint8)


class Int4(Format):
    """Words of eight nibbles, lowest first, offset by 8. Read as bytes, that is two columns a byte."""

    column_step = NIBBLE_GROUP

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        return Weight(INT4, *_allocate(stack, parts, device, dtype), column_group=NIBBLE_GROUP)

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        def draw(noise: Tensor) -> Tensor:
            words = noise.view(torch.int32) * 0x2545F491
            words ^= words >> 15 & 0x1FFFF
            unused = ~(words | words >> 1 | words >> 2 | words >> 3) & 0x11111111
            return words | unused << 3  # -8 becomes 0, so that the mean is 0

        scale = weight.scale
        name = matrix.module
        kept = cut(matrix.kept_rows)
        assert scale is not None
        typical = matrix.gain * matrix.columns**-0.5 / 4.2
        yield Piece(
            Stored(f"{name}.weight_packed", (matrix.rows, matrix.columns // 8), ("I32",), draw),
            (kept, cut(matrix.kept_columns, 8)),
            lambda words: weight.data[index, cut(rows)].view(torch.int32).copy_(words),
        )
        yield Piece(
            Stored(
                f"{name}.weight_scale",
                (matrix.rows, matrix.columns // NIBBLE_GROUP),
                FLOATS,
                lambda noise: (typical * (0.2 * noise).exp()).bfloat16(),
            ),
            (kept, cut(matrix.kept_columns, NIBBLE_GROUP)),
            lambda values: scale[index, cut(rows)].copy_(values),
        )
        shape = matrix.rows, matrix.columns
        yield Piece(Stored(f"{name}.weight_shape", (2,), ("I32", "I64"), lambda _: torch.tensor(shape)))


class Mxfp4(Format):
    """Bytes of two E2M1 numbers, the even column low, and scales that are bare exponents."""

    column_step = NIBBLE_GROUP

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        data, scale = _allocate(stack, parts, device, torch.uint8)
        return Weight(MXFP4, data, scale, 1, NIBBLE_GROUP, MXFP4 if settings.mxfp4_activations else UNQUANTIZED)

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        def put_scales(exponents: Tensor) -> None:
            assert weight.scale is not None
            if exponents.max() == 255:
                raise ConfigError(f"{name}.weight_scale holds the byte 255, which means NaN")
            weight.scale[index, cut(rows)].copy_(exponents)

        name = matrix.module
        kept = cut(matrix.kept_rows)
        typical = 127 + math.log2(matrix.gain * matrix.columns**-0.5 / 3.2)
        yield Piece(
            Stored(f"{name}.weight", (matrix.rows, matrix.columns // 2), ("U8",), _random_bytes),
            (kept, cut(matrix.kept_columns, 2)),
            lambda values: weight.data[index, cut(rows)].copy_(values),
        )
        stored = Stored(
            f"{name}.weight_scale",
            (matrix.rows, matrix.columns // NIBBLE_GROUP),
            ("U8",),
            lambda noise: (typical + 0.4 * noise).round().to(torch.uint8),
        )
        yield Piece(stored, (kept, cut(matrix.kept_columns, NIBBLE_GROUP)), put_scales)
