"""The table of a rotary embedding."""

import torch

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
    return build.shared(rope, lambda: rotary_table(rope, build.max_positions, build.device))
