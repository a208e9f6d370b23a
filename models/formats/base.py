"""The seam between models and weight formats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.types import Weight
from mlaserve.models.quantization import Quantization

FLOATS = ("BF16", "F16", "F32")
ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4}


class Matrix(NamedTuple):
    """A module's [rows, columns] matrix in the checkpoint, and the part of it that this rank keeps."""

    module: str
    rows: int
    columns: int
    own_rows: range | None = None  # None: all
    own_columns: range | None = None
    gain: float = 1.0  # random weights have the deviation gain / sqrt(columns)
    within: tuple[int, int] | None = None  # (index, count) where one 3-D tensor holds many matrices

    @property
    def kept_rows(self) -> range:
        return range(self.rows) if self.own_rows is None else self.own_rows

    @property
    def kept_columns(self) -> range:
        return range(self.columns) if self.own_columns is None else self.own_columns


class Stored(NamedTuple):
    """What a tensor must look like in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]  # in safetensors' spelling, the publishers' first
    draw: Callable[[Tensor], Tensor]  # makes a plausible one from standard normal noise of this shape


class Piece(NamedTuple):
    """One read: a region of a stored tensor, and where it goes. Without `put`, the tensor only has to exist."""

    stored: Stored
    region: tuple[slice | int, ...] = ()
    put: Callable[[Tensor], object] | None = None

    @property
    def elements(self) -> int:
        spans = zip(self.stored.shape, self.region, strict=True)
        return math.prod(len(range(size)[part]) for size, part in spans if isinstance(part, slice))


def cut(span: range, divisor: int = 1) -> slice:
    """The stored elements that cover `span`, where each stands for `divisor`."""
    return slice(span.start // divisor, -(-span.stop // divisor))


class Format(ABC):
    column_step = 1  # where ranks should cut a matrix's columns

    @abstractmethod
    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        """Room for `stack` matrices, each being the kept rows of matrices like `parts`, one after the other."""

    @abstractmethod
    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        """The reads that fill `rows` of matrix `index` from `matrix`. Touches no tensor until one is put."""
