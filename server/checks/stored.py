"""A checkpoint's own numbers, read and decoded apart from the loader and from the kernels' formats."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mlaserve.models.checkpoint import draw_tensor
from mlaserve.models.loader import expected_tensors
from mlaserve.models.model import Model

Rows = slice | Tensor
_ALL = slice(None)
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_BLOCK = 128  # rows and columns that share a scale in block FP8
_GROUP = 32  # columns that share one in the 4-bit formats
_DRAWN_KEPT = 2  # random tensors: a matrix and its scales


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
        return f"{module}.weight" in self or f"{module}.weight_packed" in self

    def tensor(self, name: str, device: torch.device, rows: Rows = _ALL) -> Tensor:
        whole = self._whole(name)
        if whole.dtype == torch.float8_e4m3fn:  # which cannot be indexed everywhere
            return whole.view(torch.uint8)[rows].to(device).view(whole.dtype)
        return whole[rows].to(device)

    def shape(self, module: str) -> tuple[int, int]:
        """(rows, columns) of the decoded matrix."""
        name = f"{module}.weight_packed" if f"{module}.weight_packed" in self else f"{module}.weight"
        *_, rows, stored_columns = (self._random.get(name) or self._headers[name]).shape
        return rows, stored_columns * {"int4": 8, "mxfp4": 2}.get(self.kind(module), 1)

    def kind(self, module: str) -> str:
        if f"{module}.weight_packed" in self:
            return "int4"
        name = f"{module}.weight"
        dtype = self._random[name].dtypes[0] if name in self._random else self._headers[name].dtype
        return {"U8": "mxfp4", "F8_E4M3": "fp8"}.get(dtype, "dense")

    def matrix(self, module: str, device: torch.device, rows: Rows = _ALL, within: int | None = None) -> Tensor:
        """Some rows, in float32. `within` picks one matrix of a tensor that stacks unquantized ones."""
        kind = self.kind(module)
        if within is not None:
            return self._whole(f"{module}.weight")[within][rows].to(device).float()
        if kind == "dense":
            return self.tensor(f"{module}.weight", device, rows).float()
        if kind == "fp8":
            values = self.tensor(f"{module}.weight", device, rows).float()
            return values * self._fp8_scales(module, device, rows)
        scales = self.tensor(f"{module}.weight_scale", device, rows)
        if kind == "int4":
            shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=device)
            values = (self.tensor(f"{module}.weight_packed", device, rows)[..., None] >> shifts & 15).flatten(1) - 8
        else:
            pairs = self.tensor(f"{module}.weight", device, rows)
            values = torch.tensor(_FP4, device=device)[torch.stack([pairs % 16, pairs // 16], 2).flatten(1).int()]
            scales = (scales.int() << 23).view(torch.float32)  # the byte is an exponent
        return values * scales.float().repeat_interleave(_GROUP, 1)

    def _fp8_scales(self, module: str, device: torch.device, rows: Rows) -> Tensor:
        if f"{module}.weight_scale_inv" not in self:
            return self.tensor(f"{module}.weight_scale", device, rows).float().view(-1, 1)
        height, width = self.shape(module)
        blocks = self.tensor(f"{module}.weight_scale_inv", device, torch.arange(height)[rows] // _BLOCK)
        return blocks.float().repeat_interleave(_BLOCK, 1)[:, :width]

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
