"""A checkpoint's own numbers, read and decoded apart from the loader and from the kernels' formats."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from mlaserve.models.checkpoint import draw_rows, draw_tensor, is_tall
from mlaserve.models.loader import expected_tensors
from mlaserve.models.model import Model

Rows = slice | Tensor
_ALL = slice(None)
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_BLOCK = 128  # rows and columns that share a scale in block FP8
_DRAWN_KEPT = 3  # random tensors: a matrix, its scales, and its zero points or global scale


class StoredWeights:
    """Of the served model, this takes only the tensors' names and files, and random ones from the same source.

    Files are mapped, so only the rows that are asked for are read.
    """

    def __init__(self, model: Model) -> None:
        self.names = model.config.names
        self._device = model.device
        self._headers = model.headers or {}
        self._random = {} if model.headers else expected_tensors(model.config, bool(model.drafter))
        self._files: dict[Path, Any] = {}
        self._drawn: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._random or name in self._headers

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{layout.values}" in self for layout in _LAYOUTS)

    def tensor(self, name: str, device: torch.device, rows: Rows = _ALL) -> Tensor:
        if name in self._random and is_tall(self._random[name]):
            return draw_rows(self._random[name], self._device, rows).to(device)
        whole = torch.atleast_1d(self._whole(name))
        if whole.dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu):  # which cannot be indexed everywhere
            return whole.view(torch.uint8)[rows].to(device).view(whole.dtype)
        return whole[rows].to(device)

    def shape(self, module: str) -> tuple[int, int]:
        """(rows, columns) of the decoded matrix."""
        layout = self._layout(module)
        *_, rows, columns = self._shape(f"{module}.{layout.values}")
        columns *= layout.per_element
        return (columns, rows) if layout.transposed else (rows, columns)

    def kind(self, module: str) -> str:
        """The name of its number format, without any group size."""
        return self._layout(module).kind

    def matrix(self, module: str, device: torch.device, rows: Rows = _ALL, within: int | None = None) -> Tensor:
        """Some rows, in float32. `within` picks one matrix of a tensor that stacks unquantized ones."""
        if within is not None:
            return self._whole(f"{module}.weight")[within][rows].to(device).float()
        return self._layout(module).decode(_Module(self, module, device), rows)

    def _layout(self, module: str) -> "_Layout":
        for layout in _LAYOUTS:
            values = self._dtype(f"{module}.{layout.values}")
            if values in layout.dtypes and (not layout.witness or f"{module}.{layout.witness}" in self):
                return layout
        raise KeyError(f"the checkpoint has no matrix {module}")

    def _dtype(self, name: str) -> str | None:
        if name in self._random:
            return self._random[name].dtypes[0]
        return self._headers[name].dtype if name in self._headers else None

    def _shape(self, name: str) -> tuple[int, ...]:
        return (self._random.get(name) or self._headers[name]).shape

    def _whole(self, name: str) -> Tensor:
        if name in self._random:
            if name not in self._drawn:
                self._drawn = dict(list(self._drawn.items())[1 - _DRAWN_KEPT :])
                self._drawn[name] = draw_tensor(self._random[name], self._device)
            return self._drawn[name]
        path = self._headers[name].path
        if path not in self._files:
            self._files[path] = safe_open(path, "pt")
        return self._files[path].get_tensor(self._headers[name].name)


class _Module:
    """One matrix's tensors, by the last part of their names."""

    def __init__(self, weights: StoredWeights, name: str, device: torch.device) -> None:
        self._weights = weights
        self._name = name
        self.device = device
        self.height, self.width = weights.shape(name)

    def has(self, suffix: str) -> bool:
        return f"{self._name}.{suffix}" in self._weights

    def read(self, suffix: str, rows: Rows = _ALL) -> Tensor:
        return self._weights.tensor(f"{self._name}.{suffix}", self.device, rows)

    def read_columns(self, suffix: str, columns: Tensor) -> Tensor:
        """As rows."""
        return self._weights._whole(f"{self._name}.{suffix}")[:, columns].T.to(self.device)

    def numbers(self, rows: Rows) -> Tensor:
        return rows.cpu() if isinstance(rows, Tensor) else torch.arange(*rows.indices(self.height), device="cpu")

    def rows_of(self, suffix: str) -> int:
        return self._weights._shape(f"{self._name}.{suffix}")[0]

    def spread(self, by_group: Tensor) -> Tensor:
        """Over the columns. A group is a power of two, and the last one may be partial."""
        return by_group.float().repeat_interleave(_group_size(self.width, by_group.shape[1]), 1)[:, : self.width]


def _group_size(size: int, groups: int) -> int:
    group = 1
    while group * groups < size:
        group *= 2
    return group


def _dense(module: _Module, rows: Rows) -> Tensor:
    return module.read("weight", rows).float()


def _fp8(module: _Module, rows: Rows) -> Tensor:
    """The scales' shape says whether one serves the matrix, a row or a block."""
    scales = module.read("weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale").float()
    numbers = module.numbers(rows).to(module.device)
    if scales.numel() == 1:
        factors = scales
    elif len(scales) == module.height:
        factors = scales.view(-1, 1)[numbers]
    else:
        factors = scales[numbers // _BLOCK].repeat_interleave(_BLOCK, 1)[:, : module.width]
    return module.read("weight", rows).float() * factors


def _deepseek_scales(module: _Module, rows: Rows) -> Tensor:
    """One for each weight, from exponents or floats for blocks of any size."""
    scales = module.read("scale", module.numbers(rows) // _group_size(module.height, module.rows_of("scale")))
    return module.spread(2.0 ** (scales.view(torch.uint8).double() - 127) if scales.element_size() == 1 else scales)


def _deepseek_fp8(module: _Module, rows: Rows) -> Tensor:
    return module.read("weight", rows).float() * _deepseek_scales(module, rows)


def _deepseek_mxfp4(module: _Module, rows: Rows) -> Tensor:
    return _e2m1(module.read("weight", rows).view(torch.uint8)) * _deepseek_scales(module, rows)


def _e2m1(pairs: Tensor) -> Tensor:
    return torch.tensor(_FP4, device=pairs.device)[torch.stack([pairs % 16, pairs // 16], 2).flatten(1).int()]


def _mxfp4(module: _Module, rows: Rows) -> Tensor:
    scales = (module.read("weight_scale", rows).int() << 23).view(torch.float32)  # the byte is an exponent
    return _e2m1(module.read("weight" if module.has("weight") else "weight_packed", rows)) * module.spread(scales)


def _modelopt_nvfp4(module: _Module, rows: Rows) -> Tensor:
    values = _e2m1(module.read("weight", rows)) * module.spread(module.read("weight_scale", rows))
    return values * module.read("weight_scale_2").float()


def _packed_nvfp4(module: _Module, rows: Rows) -> Tensor:
    values = _e2m1(module.read("weight_packed", rows)) * module.spread(module.read("weight_scale", rows))
    return values / module.read("weight_global_scale").float()


def _packed_int4(module: _Module, rows: Rows) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=module.device)
    values = (module.read("weight_packed", rows)[..., None] >> shifts & 15).flatten(1)
    zeros: Tensor | int = 8
    if module.has("weight_zero_point"):  # whose words run down the rows
        numbers = module.numbers(rows)
        zeros = module.spread(module.read("weight_zero_point", numbers // 8) >> shifts[numbers % 8, None] & 15)
    return (values - zeros) * module.spread(module.read("weight_scale", rows))


def _awq(module: _Module, rows: Rows) -> Tensor:
    """A word's even rows are in its low half, and its odd rows in its high half."""
    numbers = module.numbers(rows)
    shifts = (numbers % 2 * 16 + numbers % 8 // 2 * 4).int().to(module.device)[:, None]
    values = module.read_columns("qweight", numbers // 8) >> shifts & 15
    zeros = module.read_columns("qzeros", numbers // 8) >> shifts & 15
    return (values - module.spread(zeros)) * module.spread(module.read_columns("scales", numbers))


class _Layout(NamedTuple):
    kind: str
    values: str  # the tensor that holds the elements
    dtypes: tuple[str, ...]  # of that tensor
    decode: Callable[[_Module, Rows], Tensor]
    per_element: int = 1  # weights
    witness: str = ""  # a tensor that tells it from a later layout
    transposed: bool = False


_LAYOUTS = (
    _Layout("dense", "weight", ("BF16", "F16", "F32"), _dense),
    _Layout("fp8", "weight", ("F8_E4M3",), _deepseek_fp8, witness="scale"),
    _Layout("fp8", "weight", ("F8_E4M3",), _fp8),
    _Layout("mxfp4", "weight", ("I8",), _deepseek_mxfp4, per_element=2),
    _Layout("nvfp4", "weight", ("U8",), _modelopt_nvfp4, per_element=2, witness="weight_scale_2"),
    _Layout("mxfp4", "weight", ("U8",), _mxfp4, per_element=2),
    _Layout("nvfp4", "weight_packed", ("U8",), _packed_nvfp4, per_element=2, witness="weight_global_scale"),
    _Layout("mxfp4", "weight_packed", ("U8",), _mxfp4, per_element=2),
    _Layout("int4", "weight_packed", ("I32",), _packed_int4, per_element=8),
    _Layout("int4", "qweight", ("I32",), _awq, per_element=8, transposed=True),
)
