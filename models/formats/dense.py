"""Unquantized matrices."""

from collections.abc import Iterator

import torch

from mlaserve.kernels.formats import UNQUANTIZED
from mlaserve.kernels.types import Weight
from mlaserve.models.formats.base import FLOATS, Format, Lookup, Matrix, Piece, Stored, cut
from mlaserve.models.quantization import Quantization


class Dense(Format):
    column_step = 16  # keeps rows aligned for wide loads

    def recognizes(self, tensor: Lookup) -> bool:
        return tensor("weight").dtype in FLOATS

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        rows = sum(len(part.kept_rows) for part in parts)
        return Weight(UNQUANTIZED, torch.empty(stack, rows, len(parts[0].kept_columns), dtype=dtype, device=device))

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        outer = matrix.within or ()
        shape = (*outer[1:], matrix.rows, matrix.columns)
        yield Piece(
            Stored(f"{matrix.module}.weight", shape, FLOATS, lambda noise: (noise * matrix.deviation).bfloat16()),
            (*outer[:1], cut(matrix.kept_rows), cut(matrix.kept_columns)),
            lambda values: weight.data[index, cut(rows)].copy_(values),
        )
