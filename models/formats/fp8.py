"""FP8 weights with a scale for each square block, each matrix or each row. Activations get dynamic scales."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlaserve.kernels.formats import FP8, FP8_POWER_OF_TWO
from mlaserve.kernels.types import Weight
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import (
    FLOATS,
    Format,
    Lookup,
    Matrix,
    Piece,
    Stored,
    cut,
    exponent_bytes,
    regrouped,
    scalar,
)
from mlaserve.models.layout import SMALLEST_GROUP
from mlaserve.models.quantization import Quantization

BLOCK = 128
_DRAWN_DEVIATION = 64.0
_EXPONENTS = ("F8_E8M0", *FLOATS)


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


def _exponents(matrix: Matrix, suffix: str, shape: tuple[int, ...]) -> Stored:
    """Some copies of such a checkpoint hold the same scales as floats."""
    typical = 127 + math.log2(matrix.deviation / _DRAWN_DEVIATION)

    def draw(noise: Tensor) -> Tensor:
        return (typical + 0.4 * noise).round().to(torch.uint8).view(torch.float8_e8m0fnu)

    return Stored(f"{matrix.module}.{suffix}", shape, _EXPONENTS, draw)


def _has_scales(tensor: Lookup, suffix: str, *shapes: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> bool:
    scales = tensor(suffix)
    return tensor("weight").dtype == "F8_E4M3" and scales.dtype in dtypes and scales.shape in shapes


class BlockFp8(Format):
    """Where a rank's cut or a join of matrices falls inside a block, the scales are repeated over finer blocks."""

    def __init__(self, scale_suffix: str, block: int = BLOCK, e8m0: bool = False) -> None:
        self._scale_suffix = scale_suffix
        self._e8m0 = e8m0
        self._block = self.column_step = block

    def recognizes(self, tensor: Lookup) -> bool:
        dtypes = _EXPONENTS if self._e8m0 else FLOATS
        return _has_scales(tensor, self._scale_suffix, self._blocks(tensor("weight").shape), dtypes=dtypes)

    def _blocks(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(-(-size // self._block) for size in shape)

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        block = self._block
        sizes = [len(part.kept_rows) for part in parts]
        columns = parts[0].kept_columns
        cuts = [*(part.kept_rows.start for part in parts), *sizes[:-1]]
        if stack > 1 and sizes[-1] < parts[-1].rows:  # the next matrix may be the next rows of the same one
            cuts.append(sizes[-1])
        row_group = math.gcd(block, *cuts) if sum(sizes) else block
        column_group = math.gcd(block, columns.start) if columns else block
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
            if blocks.dtype == torch.float8_e8m0fnu:
                blocks = torch.exp2(exponent_bytes(stored.name, blocks).double() - 127)
            blocks = regrouped(blocks, 0, matrix.kept_rows, self._block, weight.row_group)
            blocks = regrouped(blocks, 1, matrix.kept_columns, self._block, weight.column_group)
            weight.scale[index, cut(rows, weight.row_group)].copy_(blocks)

        yield _values(matrix, weight, index, rows)
        scales = _exponents if self._e8m0 else _scales
        stored = scales(matrix, self._scale_suffix, self._blocks((matrix.rows, matrix.columns)))
        yield Piece(stored, (cut(matrix.kept_rows, self._block), cut(matrix.kept_columns, self._block)), put)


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
