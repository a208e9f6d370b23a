"""What a rank holds, after loading and every conversion, against the checkpoint's own bytes.

The kernels' reference decodes the weights as they are held, so only this can see a fault on the way there. Such a
fault hits whole matrices or their ends, so it is enough to look at some rows of every matrix, and at some experts.
"""

import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from mlaserve.kernels.packing import decode, gather_rows
from mlaserve.models.builder import Linear
from mlaserve.models.formats.base import Matrix
from mlaserve.models.model import Model
from mlaserve.server.checks.calls import finite_rows
from mlaserve.server.checks.deviation import Finding, measure, rounding_tolerance
from mlaserve.server.checks.stored import StoredWeights

_CPU = torch.device("cpu")
_ROWS = 8  # of a matrix, from its first to its last
_EXPERTS = 6  # of a layer, at least: the first, the last, and others that differ from layer to layer
_EXPERTS_IN_ALL = 128  # a model with few layers has time for more


def check_weights(model: Model, stored: StoredWeights, every_expert: bool) -> list[Finding]:
    """For each stack of matrices its worst one, and for the vectors theirs. It takes no other rank."""
    groups = [_vectors(model, stored)]
    stacks = sum(linear.weight.stack > 1 for linear in model.linears)
    count = max(_EXPERTS, _EXPERTS_IN_ALL // max(stacks, 1))
    for number, linear in enumerate(model.linears):
        if linear.weight.data.numel():  # there may be more ranks than rows, columns or experts
            stack = linear.weight.stack
            groups.append(
                _matrices(linear, range(stack) if every_expert else _some(stack, count, number), stored, model.dtype)
            )
    worst_of_each = (max(group, key=lambda finding: finding.deviation.share, default=None) for group in groups)
    return [finding for finding in worst_of_each if finding]


def _finding(name: str, held: Tensor, wanted: Tensor, dtype: torch.dtype) -> Iterator[Finding]:
    if deviation := measure(held.to(dtype), wanted, rounding_tolerance(dtype), cancels=False):
        layer = re.match(r"(?:model\.)?layers\.(\d+)\.", name)
        yield Finding("weights", name, deviation, int(layer[1]) if layer else None)


def _vectors(model: Model, stored: StoredWeights) -> Iterator[Finding]:
    for name, held in model.vectors.items():
        yield from _finding(name, held.cpu(), stored.tensor(name, _CPU).float(), torch.float32)


def _matrices(linear: Linear, indices: Iterable[int], stored: StoredWeights, dtype: torch.dtype) -> Iterator[Finding]:
    weight = linear.weight
    places: list[tuple[int, Matrix, Tensor]] = []  # (matrix of the stack, part, rows among the part's kept ones)
    held_rows = []
    for index in indices:
        start = 0
        for part in linear.parts_of(index):
            if height := len(part.kept_rows):
                rows = torch.linspace(0, height - 1, min(_ROWS, height), dtype=torch.float64).long()
                places.append((index, part, rows))
                held_rows.append(torch.stack([torch.full_like(rows, index), start + rows]))
                start += height
    matrices, matrix_rows = torch.cat(held_rows, 1).to(weight.data.device)
    held = decode(gather_rows(weight, matrices, matrix_rows, _CPU), 0)
    for (_, part, rows), got in zip(places, held.split([len(rows) for *_, rows in places]), strict=True):
        wanted = stored.matrix(part.module, _CPU, part.kept_rows.start + rows, part.within and part.within[0])
        wanted = wanted[:, part.kept_columns.start : part.kept_columns.stop]
        # A token whose embedding is stored as NaN is the sentinel's business.
        sound = finite_rows(wanted) if part.module == stored.names.embedding else slice(None)
        yield from _finding(part.module, got[sound], wanted[sound], dtype)


def _some(stack: int, count: int, number: int) -> list[int]:
    stride = -(-stack // (count - 2))
    return sorted({0, stack - 1, *range(number % stride, stack, stride)})
