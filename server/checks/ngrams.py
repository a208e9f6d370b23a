"""The n-gram memory: each call against the reference, and the whole of it written plainly."""

import math

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.types import NgramHashing, RowTable, Streams, TokenPlaces
from mlaserve.models.specs import NgramMemory
from mlaserve.server.checks.calls import Outcome, Run, finite_rows, row_batches
from mlaserve.server.checks.deviation import exactly, measure, rounding_tolerance, worst
from mlaserve.server.checks.reference import Reference


def hash_ngrams(run: Run, ids: Tensor, ring: Tensor, places: TokenPlaces, hashing: NgramHashing) -> Outcome:
    """Made-up rings hold numbers near 0, which would all be one class."""
    used = places.state_slots[places.rows[places.rows >= 0]]
    ring[used] = (ring[used].abs() * len(hashing.classes)).floor()
    out = run(ids, ring, places, hashing)
    return out, exactly(all(map(torch.equal, out, Ops.hash_ngrams(ids, ring, places, hashing))))


def read_rows(run: Run, rows: Tensor, table: RowTable, dtype: torch.dtype) -> Outcome:
    rows[0, -1] = table.first + len(table.data) - 1  # the highest address
    out = run(rows, table, dtype)
    tolerance = rounding_tolerance(dtype)
    batches = row_batches(rows[:, 0] >= 0, out.shape[1])
    return out, worst(
        *(measure(out[own], Ops.read_rows(rows[own], table, torch.float32), tolerance) for own in batches)
    )


def add_memory(run: Run, update: Tensor, streams: Streams, memory: Tensor, weight: Tensor, eps: float) -> Outcome:
    out = run(update, streams, memory, weight, eps)
    deviations = []
    for rows in row_batches(finite_rows(update) & finite_rows(streams.values), 4 * memory.shape[1]):
        own = Streams(streams.values[rows], streams.weights[rows])
        wanted = Ops.add_memory(update[rows], own, memory[rows], weight, eps).float()
        deviations.append(measure(out[rows], wanted, rounding_tolerance(out.dtype)))
    return out, worst(*deviations)


def plain_memory(
    spec: NgramMemory, hashing: NgramHashing, reference: Reference, module: str, ids: Tensor, streams: Tensor
) -> Tensor:
    """An exact and a rough copy of [tokens, streams * hidden] after the memory. It takes the served classes."""
    multipliers = hashing.multipliers.tolist()
    padded = [spec.padding_id] * (spec.longest - 1) + ids.clamp(min=0).tolist()
    classes = hashing.classes[padded].tolist()
    per_length = len(spec.primes) // (spec.longest - 1)

    def row(token: int, head: int) -> int:
        mixed = 0
        for back in range(2 + head // per_length):
            mixed ^= classes[token + spec.longest - 1 - back] * multipliers[back]
        return sum(spec.primes[:head]) + mixed % spec.primes[head]

    rows = torch.tensor([row(token, head) for token in range(len(ids)) for head in range(len(spec.primes))])
    found = reference.weights.matrix(f"{module}.embed", reference.device, rows).view(len(ids), -1)
    projected = reference.linear(f"{module}.wkv", found.expand(2, -1, -1)).unflatten(2, (spec.streams + 1, -1))
    keys, value = projected.tensor_split([spec.streams], 2)

    own = streams.unflatten(1, (spec.streams, -1))
    query = reference.rms(own) * reference.tensor(f"{module}.q_weight")
    match = (query * reference.rms(keys) * reference.tensor(f"{module}.k_weight")).sum(3) / math.sqrt(own.shape[2])
    gate = torch.sigmoid(match.abs().clamp(min=1e-6).sqrt().copysign(match))
    return (own + gate[..., None] * value).flatten(2)
