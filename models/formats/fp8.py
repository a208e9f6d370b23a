"""FP8 weights with dynamic activation scales: DeepSeek's 128 x 128 blocks, and Quark's one scale a row."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlaserve.kernels.formats import FP8, FP8_POWER_OF_TWO
from mlaserve.kernels.types import Weight
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import FLOATS, Format, Matrix, Piece, Stored, cut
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
    typical = matrix.gain * matrix.columns**-0.5 / _DRAWN_DEVIATION
    return Stored(f"{matrix.module}.{suffix}", shape, ("F32", *FLOATS[:2]), lambda noise: typical * (0.2 * noise).exp())


class BlockFp8(Format):
    """Where a rank's cut or a join of matrices falls inside a block, the scales are repeated over finer blocks."""

    column_step = BLOCK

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
            for axis, (kept, group) in enumerate(
                ((matrix.kept_rows, weight.row_group), (matrix.kept_columns, weight.column_group))
            ):
                if group < BLOCK:
                    blocks = blocks.index_select(
                        axis, torch.tensor(kept[::group], device=blocks.device) // BLOCK - kept.start // BLOCK
                    )
            weight.scale[index, cut(rows, weight.row_group)].copy_(blocks)

        yield _values(matrix, weight, index, rows)
        stored = _scales(matrix, "weight_scale_inv", (-(-matrix.rows // BLOCK), -(-matrix.columns // BLOCK)))
        yield Piece(stored, (cut(matrix.kept_rows, BLOCK), cut(matrix.kept_columns, BLOCK)), put)


class ChannelFp8(Format):
    column_step = BLOCK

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
        stored = _scales(matrix, "weight_scale", (matrix.rows,))
        yield Piece(stored, (cut(matrix.kept_rows),), lambda values: scale[index, cut(rows), 0].copy_(values))
