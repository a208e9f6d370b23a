"""The seam between models and weight formats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.types import Weight
from mlaserve.models.errors import ConfigError
from mlaserve.models.quantization import Quantization

FLOATS = ("BF16", "F16", "F32")
ITEM_BYTES = {"U8": 1, "I8": 1, "F8_E8M0": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}


class Matrix(NamedTuple):
    """A module's [rows, columns] matrix in the checkpoint, and the part of it that this rank keeps."""

    module: str
    rows: int
    columns: int
    own_rows: range | None = None  # None: all
    own_columns: range | None = None
    gain: float = 1.0  # of random weights
    within: tuple[int, int] | None = None  # (index, count) where one 3-D tensor holds many matrices

    @property
    def kept_rows(self) -> range:
        return range(self.rows) if self.own_rows is None else self.own_rows

    @property
    def kept_columns(self) -> range:
        return range(self.columns) if self.own_columns is None else self.own_columns

    @property
    def deviation(self) -> float:
        """Of random weights."""
        return self.gain * self.columns**-0.5


class Stored(NamedTuple):
    """What a tensor must look like in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]  # in safetensors' spelling, the publishers' first
    draw: Callable[[Tensor], Tensor]  # makes a plausible one from standard normal noise of this shape
    other_shapes: tuple[tuple[int, ...], ...] = ()  # some writers add an axis of size 1 at the end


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


def regrouped(values: Tensor, axis: int, span: range, stored_group: int, held_group: int) -> Tensor:
    """From the entries `cut(span, stored_group)` along `axis`, one for each `held_group` of `span`."""
    if held_group == stored_group:
        return values
    firsts = torch.arange(span.start, span.stop, held_group, device=values.device)
    return values.index_select(axis, firsts // stored_group - span.start // stored_group)


def scalar(name: str, typical: float) -> Stored:
    """A scale of a whole matrix."""
    return Stored(name, (), FLOATS[::-1], lambda noise: typical * (0.2 * noise).exp(), other_shapes=((1,),))


def exponent_bytes(name: str, scales: Tensor) -> Tensor:
    """E8M0 scales as uint8."""
    exponents = scales.view(torch.uint8)
    if exponents.numel() and exponents.max() == 255:
        raise ConfigError(f"{name} holds the byte 255, which means NaN")
    return exponents


class Found(NamedTuple):
    """A tensor as a checkpoint has it. One that is absent has no dtype."""

    dtype: str = ""
    shape: tuple[int, ...] = ()


Lookup = Callable[[str], Found]  # of a module's tensors, by the last part of their names


class Format(ABC):
    column_step = 1  # where ranks should cut a matrix's columns

    @abstractmethod
    def recognizes(self, tensor: Lookup) -> bool:
        """Whether a module with these tensors is in this format and no other. `pieces` says all that it must have."""

    @abstractmethod
    def allocate(
        self, stack: int, parts: list[Matrix], device: torch.device, dtype: torch.dtype, settings: Quantization
    ) -> Weight:
        """Room for `stack` matrices, each being the kept rows of matrices like `parts`, one after the other."""

    @abstractmethod
    def pieces(self, matrix: Matrix, weight: Weight, index: int, rows: range) -> Iterator[Piece]:
        """The reads that fill `rows` of matrix `index` from `matrix`. Touches no tensor until one is put."""
