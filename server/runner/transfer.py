"""Copies between host and device that never make the host wait.

Each uses a fresh pinned buffer, which torch's allocator does not hand out again until the copy is
done. So the host can prepare any number of steps ahead without overwriting one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(arrays: Sequence[ArrayLike], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """int32 tensors of the arrays' shapes, from one copy. Each starts on a 16-byte boundary."""
    parts = [np.asarray(array, np.int32) for array in arrays]
    starts = np.cumsum([0, *(-(-part.size // 4) * 4 for part in parts)]).tolist()
    staging = torch.empty(starts[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    flat = staging.numpy()
    for part, start in zip(parts, starts, strict=False):
        flat[start : start + part.size] = part.ravel()
    if into is None:
        whole = staging.to(device, non_blocking=True)
    else:
        whole = into[: starts[-1]].copy_(staging, non_blocking=True)
    return [whole[start : start + part.size].view(part.shape) for part, start in zip(parts, starts, strict=False)]


def download(tensor: Tensor) -> Tensor:
    """Readable once an event that is recorded after this call has completed."""
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor
