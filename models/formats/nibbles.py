"""What the 4-bit formats share: two columns a byte, the even one low, and a scale for each group of a row."""

import torch
from torch import Tensor

from mlaserve.kernels.packing import SHUFFLE_COLUMNS
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import Matrix


def allocate_nibbles(
    stack: int, parts: list[Matrix], device: torch.device, group: int, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`Weight.data` and `Weight.scale`."""
    rows = sum(len(part.kept_rows) for part in parts)
    columns = parts[0].kept_columns
    if columns.start % SHUFFLE_COLUMNS or columns.stop % SHUFFLE_COLUMNS:
        raise ConfigError(f"{parts[0].module}: columns {columns.start} to {columns.stop} are not whole groups of 32")
    data = torch.empty(stack, rows, len(columns) // 2, dtype=torch.uint8, device=device)
    return data, data.new_empty((stack, rows, -(-len(columns) // group)), dtype=scale_dtype)
