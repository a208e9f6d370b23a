"""INT4 in words of eight nibbles, with or without zero points: the layouts of compressed-tensors and of AWQ."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlaserve.kernels.formats import NumberFormat, int4_format
from mlaserve.kernels.packing import SHUFFLE_COLUMNS
from mlaserve.kernels.types import Weight
from mlaserve.models.formats.base import FLOATS, Format, Lookup, Matrix, Piece, Stored, cut, regrouped
from mlaserve.models.formats.nibbles import allocate_nibbles
from mlaserve.models.quantization import Quantization

_PER_WORD = 8
_IN_ORDER = tuple(range(_PER_WORD))
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of each of a word's rows
_DRAWN_DEVIATION = 4.2


def _draw_words(noise: Tensor) -> Tensor:
    words = noise.view(torch.int32) * 0x2545F491
    words ^= words >> 15 & 0x1FFFF
    unused = ~(words | words >> 1 | words >> 2 | words >> 3) & 0x11111111
    return words | unused << 3  # 0 becomes 8, so that the mean is 8


def _draw_zero_points(noise: Tensor) -> Tensor:
    """Nibbles of 7, 8 or 9, with a mean of 8."""
    words = _draw_words(noise)
    return 0x77777777 + (words & 0x11111111) + (words >> 1 & 0x11111111)


def _scales(matrix: Matrix, suffix: str, shape: tuple[int, int]) -> Stored:
    typical = matrix.deviation / _DRAWN_DEVIATION
    return Stored(f"{matrix.module}.{suffix}", shape, FLOATS, lambda noise: (typical * (0.2 * noise).exp()).bfloat16())


def _unpack_rows(words: Tensor, kept: range, order: tuple[int, ...], device: torch.device) -> Tensor:
    """The `kept` rows as uint8, from the words [rows / 8, columns] that cover them."""
    words = words.to(device)
    nibbles = torch.stack([(words >> 4 * place & 15).to(torch.uint8) for place in order], 1).flatten(0, 1)
    return nibbles[kept.start % _PER_WORD :][: len(kept)]


class Int4(Format):
    """Of compressed-tensors. A word has eight columns, lowest first; a word of zero points has eight rows.

    Where a rank's cut falls inside a group, the scales and zero points are repeated over finer groups.
    """

    def __init__(self, numbers: NumberFormat) -> None:
        self.group = numbers.group
        self.zero_points = numbers.group_zero_points
        self.column_step = max(self.group, SHUFFLE_COLUMNS)

    def recognizes(self, tensor: Lookup) -> bool:
        words = tensor("weight_packed")
        if words.dtype != "I32" or len(words.shape) != 2:
            return False
        rows, columns = words.shape
        same_groups = tensor("weight_scale").shape == (rows, self._groups(columns * _PER_WORD))
        return same_groups and bool(tensor("weight_zero_point").dtype) == self.zero_points

    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        group = math.gcd(self.group, parts[0].kept_columns.start)
        data, scale = allocate_nibbles(stack, parts, device, group, dtype)
        zero_points = torch.empty_like(scale, dtype=torch.uint8) if self.zero_points else None
        return Weight(int4_format(group, self.zero_points), data, scale, 1, group, zero_points=zero_points)

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        def put_zero_points(words: Tensor) -> None:
            values = _unpack_rows(words, matrix.kept_rows, _IN_ORDER, weight.data.device)
            self._put_groups(values, weight.zero_points, matrix, weight, index, rows)

        name = matrix.module
        groups = self._groups(matrix.columns)
        kept_groups = cut(matrix.kept_columns, self.group)
        yield Piece(
            Stored(f"{name}.weight_packed", (matrix.rows, matrix.columns // _PER_WORD), ("I32",), _draw_words),
            (cut(matrix.kept_rows), cut(matrix.kept_columns, _PER_WORD)),
            lambda words: weight.data[index, cut(rows)].view(torch.int32).copy_(words),
        )
        yield Piece(
            _scales(matrix, "weight_scale", (matrix.rows, groups)),
            (cut(matrix.kept_rows), kept_groups),
            lambda values: self._put_groups(values, weight.scale, matrix, weight, index, rows),
        )
        if self.zero_points:
            shape = -(-matrix.rows // _PER_WORD), groups
            stored = Stored(f"{name}.weight_zero_point", shape, ("I32",), _draw_zero_points)
            yield Piece(stored, (cut(matrix.kept_rows, _PER_WORD), kept_groups), put_zero_points)
        sizes = matrix.rows, matrix.columns
        yield Piece(Stored(f"{name}.weight_shape", (2,), ("I32", "I64"), lambda _: torch.tensor(sizes)))

    def _groups(self, columns: int) -> int:
        return -(-columns // self.group)

    def _put_groups(
        self, values: Tensor, target: Tensor | None, matrix: Matrix, weight: Weight, index: int, rows: range
    ) -> None:
        """`values` are [kept rows, the stored groups that cover the kept columns]."""
        assert target is not None
        target[index, cut(rows)].copy_(regrouped(values, 1, matrix.kept_columns, self.group, weight.column_group))


class Awq(Int4):
    """AWQ's "gemm" layout. Every tensor is transposed, and a word has eight rows, in `_AWQ_ORDER`."""

    def recognizes(self, tensor: Lookup) -> bool:
        return tensor("qweight").dtype == "I32"

    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        def unpacked(words: Tensor) -> Tensor:
            return _unpack_rows(words.T, matrix.kept_rows, _AWQ_ORDER, weight.data.device)

        def put_values(words: Tensor) -> None:
            nibbles = unpacked(words)
            weight.data[index, cut(rows)].copy_(nibbles[:, 0::2] | nibbles[:, 1::2] << 4)

        name = matrix.module
        groups = self._groups(matrix.columns)
        kept_groups = cut(matrix.kept_columns, self.group)
        words = matrix.rows // _PER_WORD
        kept_words = cut(matrix.kept_rows, _PER_WORD)
        yield Piece(
            Stored(f"{name}.qweight", (matrix.columns, words), ("I32",), _draw_words),
            (cut(matrix.kept_columns), kept_words),
            put_values,
        )
        yield Piece(
            _scales(matrix, "scales", (groups, matrix.rows)),
            (kept_groups, cut(matrix.kept_rows)),
            lambda values: self._put_groups(values.T, weight.scale, matrix, weight, index, rows),
        )
        yield Piece(
            Stored(f"{name}.qzeros", (groups, words), ("I32",), _draw_zero_points),
            (kept_groups, kept_words),
            lambda values: self._put_groups(unpacked(values), weight.zero_points, matrix, weight, index, rows),
        )
