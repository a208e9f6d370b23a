"""The table of a rotary embedding."""

from collections.abc import Callable

import torch
from torch import Tensor

from mlaserve.kernels.types import Rotary
from mlaserve.models.builder import Builder
from mlaserve.models.rope import Rope


def rotary_table(rope: Rope, positions: int, device: torch.device) -> Rotary:
    """Angles are rounded to float32, as they were in training."""
    if device.type == "meta":  # arithmetic there would import torch's compiler, which takes seconds
        return Rotary(torch.empty(positions, rope.dim, device=device), rope.adjacent_pairs)
    exponents = torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim
    frequencies = (1 / (torch.tensor(rope.divisors) * rope.theta**exponents)).to(device)
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies
    return Rotary(torch.cat([angles.cos(), angles.sin()], 1) * rope.magnitude, rope.adjacent_pairs)


def shared_rotary(build: Builder, rope: Rope) -> Rotary:
    return build.shared(rope, lambda: rotary_table(rope, build.max_positions if rope.rotates else 1, build.device))


def table_rows(build: Builder, rope: Rope) -> Callable[[Tensor], Tensor]:
    """From tokens' positions to their rows of `shared_rotary`. Without rotation, one row serves them all."""
    if rope.rotates:
        return lambda positions: positions
    zeros = build.shared("zeros", lambda: torch.zeros(build.max_tokens, dtype=torch.int32, device=build.device))
    return lambda positions: zeros.narrow(0, 0, len(positions))
