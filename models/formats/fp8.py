"""FP8 weights with a scale for each 128 x 128 block, each matrix or each row. Activations get dynamic scales."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlaserve.kernels.formats import FP8, FP8_POWER_OF_TWO
from mlaserve.kernels.types import Weight
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import FLOATS, Format, Lookup, Matrix, Piece, Stored, cut, regrouped, scalar
from mlaserve.models.layout import SMALLEST_GROUP
from mlaserve.models.quantization import Quantization

BLOCK = 128
_DRAWN_DEVIATION = 64.0


def _values(matrix: Matrix, weight: Weight, index: int, rows: range) -> Piece:
    def draw(noise: Tensor) -> Tensor:
        return (noise * _DRAWN_DEVIATION).clamp(-448, 448).to(torch.float8_e4m3fn)

    return Piece(
        Stored(f"{matrix.module}.weight", (matrix.rows, matrix.columns), ("F8_E4M3",), draw),
        (cut(matrix.kept_rows), cut(matrix.kept_columns)),
        lambda values: weight.data[index, cut(rows)].view(torch.uint8).copy_(values.view(torch.uint8)),
    )


def _scales(matrix: Matrix, suffix: str, shape: tuple[int, ...]) -> Stored:
    typical = matrix.deviation / _DRAWN_DEVIATION
    return Stored(f"{matrix.module}.{suffix}", shape, ("F32", *FLOATS[:2]), lambda noise: typical * (0.2 * noise).exp())


def _blocks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // BLOCK) for size in shape)


def _has_scales(tensor: Lookup, suffix: str, *shapes: tuple[int, ...]) -> bool:
    scales = tensor(suffix)
    return tensor("weight").dtype == "F8_E4M3" and scales.dtype in FLOATS and scales.shape in shapes


class BlockFp8(Format):
    """Where a rank's cut or a join of matrices falls inside a block, the scales are repeated over finer blocks."""

    column_step = BLOCK

    def __init__(self, scale_suffix: str) -> None:
        self._scale_suffix = scale_suffix

    def recognizes(self, tensor: Lookup) -> bool:
        return _has_scales(tensor, self._scale_suffix, _blocks(tensor("weight").shape))

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        sizes = [len(part.kept_rows) for part in parts]
        columns = parts[0].kept_columns
        row_group = math.gcd(BLOCK, *(part.kept_rows.start for part in parts), *sizes[:-1]) if sum(sizes) else BLOCK
        column_group = math.gcd(BLOCK, columns.start) if columns else BLOCK
        if column_group < SMALLEST_GROUP:
            raise ConfigError(f"{parts[0].module} cannot be cut at column {columns.start}; use fewer ranks")
        data = torch.empty(stack, sum(sizes), len(columns), dtype=torch.float8_e4m3fn, device=device)
        scale = data.new_empty(
            (stack, -(-sum(sizes) // row_group), -(-len(columns) // column_group)), dtype=torch.float
        )
        return Weight(
            FP8, data, scale, row_group, column_group, FP8_POWER_OF_TWO if settings.power_of_two_scales else FP8
        )

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        def put(blocks: Tensor) -> None:
            assert weight.scale is not None
            blocks = regrouped(blocks, 0, matrix.kept_rows, BLOCK, weight.row_group)
            blocks = regrouped(blocks, 1, matrix.kept_columns, BLOCK, weight.column_group)
            weight.scale[index, cut(rows, weight.row_group)].copy_(blocks)

        yield _values(matrix, weight, index, rows)
        stored = _scales(matrix, self._scale_suffix, _blocks((matrix.rows, matrix.columns)))
        yield Piece(stored, (cut(matrix.kept_rows, BLOCK), cut(matrix.kept_columns, BLOCK)), put)


class TensorFp8(BlockFp8):
    """One scale for the whole matrix. It is held as blocks, so joined matrices each keep their own."""

    def __init__(self) -> None:
        super().__init__("weight_scale")

    def recognizes(self, tensor: Lookup) -> bool:
        return _has_scales(tensor, self._scale_suffix, (), (1,))

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        scale = weight.scale
        assert scale is not None
        yield _values(matrix, weight, index, rows)
        stored = scalar(f"{matrix.module}.{self._scale_suffix}", matrix.deviation / _DRAWN_DEVIATION)
        yield Piece(stored, (), lambda value: scale[index, cut(rows, weight.row_group)].fill_(value.item()))


class ChannelFp8(Format):
    column_step = BLOCK

    def recognizes(self, tensor: Lookup) -> bool:
        rows = tensor("weight").shape[:1]
        return _has_scales(tensor, "weight_scale", rows, (*rows, 1))

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        rows = sum(len(part.kept_rows) for part in parts)
        data = torch.empty(stack, rows, len(parts[0].kept_columns), dtype=torch.float8_e4m3fn, device=device)
        return Weight(FP8, data, data.new_empty((stack, rows, 1), dtype=torch.float), activations=FP8)

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        scale = weight.scale
        assert scale is not None
        yield _values(matrix, weight, index, rows)
        stored = _scales(matrix, "weight_scale", (matrix.rows,))._replace(other_shapes=((matrix.rows, 1),))
        yield Piece(stored, (cut(matrix.kept_rows),), lambda values: scale[index, cut(rows), 0].copy_(values.flatten()))
