"""Layers ask a `Builder` for their weights. It allocates them, and remembers what must be read to fill them."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.packing import decoded
from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.checkpoint import Header
from mlaserve.models.config import DRAFT_PREFIX, ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats import FORMATS
from mlaserve.models.formats.base import FLOATS, Found, Matrix, Piece, Stored, cut
from mlaserve.models.hooks import Hooks
from mlaserve.models.layout import SMALLEST_GROUP, share
from mlaserve.models.mesh import Mesh, RankGroup
from mlaserve.models.quantization import FormatName

logger = logging.getLogger(__name__)

T = TypeVar("T")

OUTPUT_GAIN = 0.15  # of random output projections: small enough that routing goes on following the token
_MIXED_FORMATS = (
    "%s shares a GEMM with matrices that are stored in another format, so they are all held decoded, in %s. "
    "The same goes for any other such GEMM"
)


class Linear:
    """One matrix or a stack of them. `weight` takes its final form in `Builder.finish`."""

    def __init__(self, ops: Ops, weight: Weight, parts_of: Callable[[int], list[Matrix]]) -> None:
        self.ops = ops
        self.weight = weight
        self.parts_of = parts_of  # for each matrix of the stack, where its rows come from

    def __call__(
        self, x: Activations, gated: bool = False, float32: bool = False, swiglu_limit: Limit = None
    ) -> Tensor:
        return self.ops.matmul(x, self.weight, gated, float32, swiglu_limit)


class Builder:
    """`headers` are a real checkpoint's. Without them, `config` alone decides the formats.

    `max_positions` bounds the context and `max_tokens` a step, for the tables and buffers that layers share.
    """

    def __init__(
        self,
        config: ModelConfig,
        mesh: Mesh,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        headers: dict[str, Header] | None = None,
        max_positions: int = 0,
        max_tokens: int = 0,
    ) -> None:
        self.config = config
        self.mesh = mesh
        self.hooks = Hooks()
        self.backend = ops
        self.ops = self.hooks.around(ops)
        self.device = device
        self.dtype = dtype
        self.headers = headers
        self.max_positions = max_positions
        self.max_tokens = max_tokens
        self._sizes: list[int] = []
        self.finishers: list[Callable[[], None]] = []
        self.linears: list[Linear] = []
        self.vectors: dict[str, Tensor] = {}  # by their names in the checkpoint
        self._possible_formats = _possible_formats(config)
        self._told_of_mixed_formats = False
        self._shared: dict[Hashable, Any] = {}
        self._reads: list[Callable[[], Iterable[Piece]]] = []  # lazy: sizing a model must not list 200,000 tensors

    @property
    def nbytes(self) -> int:
        """Of the weights: as a GPU would hold them, and after `finish` as this device does."""
        return sum(self._sizes)

    def for_drafter(self) -> "Builder":
        """One that adds to the same model, under the names and settings of any draft checkpoint."""
        config = self.config.for_drafter()
        if config is self.config:
            return self
        build = copy.copy(self)
        build.config = config
        build._possible_formats = _possible_formats(config)
        for name in build._calibration_tensors():
            if name.startswith(DRAFT_PREFIX):
                self.allow(name)
        return build

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """One for all the layers that ask with an equal `key`."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def format_of(self, module: str) -> FormatName:
        """The tensors decide, since lists of exclusions are incomplete. Where they are absent, the config does."""
        declared = self.config.quantization.format_of(module)
        if self.headers is None:
            return declared
        candidates = declared, *self._possible_formats
        return next((name for name in candidates if self._is_stored_as(name, module)), declared)

    def _is_stored_as(self, name: FormatName, module: str) -> bool:
        def tensor(suffix: str) -> Found:
            header = self.headers.get(f"{module}.{suffix}") if self.headers else None
            return Found(header.dtype, header.shape) if header else Found()

        return FORMATS[name].recognizes(tensor)

    def stored_dtype(self, name: str) -> str | None:
        return header.dtype if self.headers and (header := self.headers.get(name)) else None

    def width_share(self, width: int, group: RankGroup, down_module: str) -> range:
        """This rank's units of an MLP: whole scale blocks, unless that would leave ranks with nothing."""
        step = FORMATS[self.format_of(down_module)].column_step
        while step > SMALLEST_GROUP and -(-width // step) < group.size:
            step //= 2
        return share(width, group.size, group.index, step)

    def vector(self, name: str, size: int, bias: bool = False) -> Tensor:
        """In float32: a norm's gain, or a router's bias."""
        values = torch.empty(size, dtype=torch.float32, device=self.device)
        dtypes = FLOATS[::-1] if bias else FLOATS
        stored = Stored(name, (size,), dtypes, lambda noise: 0.01 * noise if bias else (1 + 0.1 * noise).bfloat16())
        self._reads.append(lambda: [Piece(stored, (slice(None),), values.copy_)])
        self.vectors[name] = values
        self._sizes.append(values.nbytes)
        return values

    def tensor(self, name: str, *shape: int, deviation: float = 1.0) -> Tensor:
        """Any other small one, whole and in float32. Random ones have that `deviation`."""
        values = torch.empty(shape, dtype=torch.float32, device=self.device)
        stored = Stored(name, shape, FLOATS[::-1], lambda noise: deviation * noise)
        self._reads.append(lambda: [Piece(stored, (slice(None),) * len(shape), values.copy_)])
        self.vectors[name] = values
        self._sizes.append(values.nbytes)
        return values

    def choices(self, name: str, rows: int, count: int, among: int) -> Tensor:
        """int32 [rows, count] of numbers below `among`."""
        values = torch.empty(rows, count, dtype=torch.int32, device=self.device)

        def draw(noise: Tensor) -> Tensor:
            """Distinct within a row, from the noise's own low bits."""
            first = noise[:, :1].view(torch.int32).long() >> 4
            return (first + torch.arange(count, device=noise.device) * (among // count)) % among

        def put(stored: Tensor) -> None:
            if stored.min() < 0 or stored.max() >= among:
                raise ConfigError(f"{name} holds a number outside 0 to {among - 1}")
            values.copy_(stored)

        self.hold(values, lambda: [Piece(Stored(name, (rows, count), ("I64", "I32"), draw), (slice(None),) * 2, put)])
        self.vectors[name] = values
        return values

    def hold(self, tensor: Tensor, read: Callable[[], Iterable[Piece]]) -> None:
        """A weight that its caller has allocated, and the reads that fill it."""
        self._reads.append(read)
        self._sizes.append(tensor.nbytes)

    def plain(self, matrix: Matrix, dtype: torch.dtype | None = None) -> Linear:
        """A matrix that is used unquantized, whatever the config says. If it is stored quantized, it is decoded."""
        name = self.format_of(matrix.module)
        if name == "dense" or not self._is_stored_as(name, matrix.module):
            return self._stack(1, lambda _: [matrix], "dense", dtype or self.dtype)
        return self._stack(1, lambda _: [matrix], name, dtype or self.dtype, unpacked=True)

    def linear(self, *parts: Matrix, unpacked: bool = False) -> Linear:
        """The parts' rows, joined. `unpacked` decodes them, for a caller that reads the values itself."""
        return self.stack(1, lambda _: list(parts), unpacked)

    def stack(self, count: int, parts_of: Callable[[int], list[Matrix]], unpacked: bool = False) -> Linear:
        """`count` matrices that are all cut like the first."""
        name, *others = {self.format_of(part.module) for part in parts_of(0)}
        if others or self._has_exception(name, count, parts_of):
            return self._mixed_stack(count, parts_of)
        return self._stack(count, parts_of, name, self.dtype, unpacked)

    def _has_exception(self, name: FormatName, count: int, parts_of: Callable[[int], list[Matrix]]) -> bool:
        """Whether the checkpoint holds one of the later matrices in another format."""
        if self.headers is None or len(self._possible_formats) == 1:
            return False
        modules = (part.module for index in range(1, count) for part in parts_of(index))
        return any(not self._is_stored_as(name, module) and self.format_of(module) != name for module in modules)

    def expect(self, stored: Stored) -> None:
        self._reads.append(lambda: [Piece(stored)])

    def allow(self, name: str) -> None:
        """The checkpoint may hold this tensor, which is not read."""
        if header := (self.headers or {}).get(name):
            self.expect(Stored(name, header.shape, (header.dtype,), torch.ones_like))

    def pieces(self) -> Iterator[Piece]:
        for read in self._reads:
            yield from read()
        for name, header in self._calibration_tensors().items():  # allowed, and not read
            yield Piece(Stored(name, header.shape, (header.dtype,), torch.ones_like))

    def _calibration_tensors(self) -> dict[str, Header]:
        endings = self.config.quantization.calibration
        return {name: header for name, header in (self.headers or {}).items() if name.endswith(endings)}

    def finish(self) -> None:
        """Once the pieces are in."""
        self._reads.clear()
        if self.device.type != "meta" and self._calibration_tensors():
            logger.info("the checkpoint's static scales are not used: activations and the KV cache get dynamic ones")
        while self.finishers:
            self.finishers.pop(0)()

    def _stack(
        self,
        count: int,
        parts_of: Callable[[int], list[Matrix]],
        name: FormatName,
        dtype: torch.dtype,
        unpacked: bool = False,
    ) -> Linear:
        form = FORMATS[name]
        weight = form.allocate(count, parts_of(0), self.device, dtype, self.config.quantization)
        linear = Linear(self.ops, weight, parts_of)
        self.linears.append(linear)
        planned = count * weight.rows * weight.columns * dtype.itemsize if unpacked else weight.nbytes
        self._sizes.append(planned)

        def read() -> Iterator[Piece]:
            for index, part, rows in _places(linear.weight, parts_of):
                yield from form.pieces(part, linear.weight, index, rows)

        def finish() -> None:
            linear.weight = (decoded if unpacked else self.ops.prepare)(linear.weight, dtype)
            self._sizes.append(linear.weight.nbytes - planned)

        self._reads.append(read)
        self.finishers.append(finish)
        return linear

    def _mixed_stack(self, count: int, parts_of: Callable[[int], list[Matrix]]) -> Linear:
        """One GEMM takes one format, so parts in several are each read in their own, and decoded."""
        settings = self.config.quantization
        weight = FORMATS["dense"].allocate(count, parts_of(0), self.device, self.dtype, settings)
        linear = Linear(self.ops, weight, parts_of)
        self.linears.append(linear)
        self._sizes.append(weight.nbytes)
        packed: dict[tuple[int, range], Weight] = {}  # by matrix and rows

        def read() -> Iterator[Piece]:
            for index, part, rows in _places(weight, parts_of):
                name = self.format_of(part.module)
                form = FORMATS[name]
                if name == "dense":
                    yield from form.pieces(part, weight, index, rows)
                    continue
                if (index, rows) not in packed:
                    packed[index, rows] = form.allocate(1, [part], self.device, torch.float32, settings)
                yield from form.pieces(part, packed[index, rows], 0, range(len(rows)))

        def finish() -> None:
            while packed:
                (index, rows), part = packed.popitem()
                weight.data[index, cut(rows)] = decoded(part, self.dtype).data[0]
            linear.weight = self.ops.prepare(weight, self.dtype)
            if not weight.data.is_meta and not self._told_of_mixed_formats:
                self._told_of_mixed_formats = True
                logger.warning(_MIXED_FORMATS, parts_of(0)[0].module, self.dtype)

        self._reads.append(read)
        self.finishers.append(finish)
        return linear


def _possible_formats(config: ModelConfig) -> list[FormatName]:
    return sorted({*config.quantization.formats, *config.quantization.unlisted})


def _places(weight: Weight, parts_of: Callable[[int], list[Matrix]]) -> Iterator[tuple[int, Matrix, range]]:
    """Each part, between the matrix of the stack and the rows there that it fills."""
    for index in range(weight.stack if weight.data.numel() else 0):
        start = 0
        for part in parts_of(index):
            yield index, part, range(start, start + len(part.kept_rows))
            start += len(part.kept_rows)
