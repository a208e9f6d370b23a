"""Embedding tables that are held as they are stored: floats, or FP8 with an exponent for every 32 columns of a row."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from mlaserve.kernels.types import RowTable
from mlaserve.models.builder import Builder
from mlaserve.models.formats.base import FLOATS, Matrix, Piece, Stored, exponent_bytes

_GROUP = 32
_ROWS_AT_ONCE = 2**18  # which bounds a reader's memory


def row_table(build: Builder, matrix: Matrix) -> RowTable:
    """The matrix's own rows."""
    own = matrix.kept_rows
    name = f"{matrix.module}.weight"
    dtype = build.stored_dtype(name)
    quantized = dtype == "F8_E4M3" if dtype else build.format_of(matrix.module) != "dense"
    shape = matrix.rows, matrix.columns
    data = torch.empty(len(own), matrix.columns, dtype=torch.uint8 if quantized else build.dtype, device=build.device)

    def pieces(stored: Stored, target: Tensor) -> Iterator[Piece]:
        def put(rows: Tensor, values: Tensor) -> None:
            if stored.name != name:
                values = exponent_bytes(stored.name, values)
            rows.copy_(values.view(torch.uint8) if quantized else values)

        for start in range(0, len(own), _ROWS_AT_ONCE):
            rows = target[start : start + _ROWS_AT_ONCE]
            region = slice(own.start + start, own.start + start + len(rows)), slice(None)
            yield Piece(stored, region, partial(put, rows))

    if not quantized:
        build.hold(data, partial(pieces, Stored(name, shape, FLOATS, Tensor.bfloat16), data))
        return RowTable(data, None, own.start)

    def draw_exponents(noise: Tensor) -> Tensor:
        return (122 + 0.4 * noise).round().to(torch.uint8).view(torch.float8_e8m0fnu)

    scales = data.new_empty(len(own), matrix.columns // _GROUP)
    values = Stored(name, shape, ("F8_E4M3",), lambda noise: (32 * noise).to(torch.float8_e4m3fn))
    exponents = Stored(f"{matrix.module}.scale", (matrix.rows, scales.shape[1]), ("F8_E8M0", "U8"), draw_exponents)
    build.hold(data, partial(pieces, values, data))
    build.hold(scales, partial(pieces, exponents, scales))
    return RowTable(data, scales, own.start)
