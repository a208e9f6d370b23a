"""An n-gram memory (Engram): hash a token's last few classes, read a row for each hash, and gate that into streams."""

import torch
from torch import Tensor

from mlaserve.kernels.reference.rings import recall
from mlaserve.kernels.reference.streams import joined
from mlaserve.kernels.types import NgramHashing, RowTable, Streams, TokenPlaces

SMALLEST_MATCH = 1e-6


def hash_ngrams(ids: Tensor, ring: Tensor, places: TokenPlaces, hashing: NgramHashing) -> tuple[Tensor, Tensor]:
    """int32 [tokens, heads] of rows in the table, and float32 [tokens, 1] of the tokens' classes, for the ring.

    Padding gets rows that exist too.
    """
    classes = hashing.classes[ids.clamp(0, len(hashing.classes) - 1)].float()[:, None]
    back = torch.arange(len(hashing.multipliers), device=ids.device)
    history = recall(classes, ring, places, torch.arange(len(ids), device=ids.device), back)[..., 0]
    known = (places.positions[:, None] >= back) & (places.rows[:, None] >= 0)
    history = torch.where(known, history.clamp(min=0).long(), hashing.classes[hashing.padding_id])

    first, *later = (history * hashing.multipliers).unbind(1)
    hashes = [first]
    for product in later:
        hashes.append(hashes[-1] ^ product)
    by_head = torch.stack(hashes[1:], 1).repeat_interleave(len(hashing.primes) // len(later), 1)
    return (hashing.offsets + by_head % hashing.primes).int(), classes


def read_rows(rows: Tensor, table: RowTable, dtype: torch.dtype) -> Tensor:
    """[tokens, heads * dim] for `rows` [tokens, heads], which are all held here."""
    local = rows.long() - table.first
    if table.scales is None:
        return table.data[local].flatten(1).to(dtype)
    values = table.data[local].view(torch.float8_e4m3fn).float()
    scales = torch.exp2(table.scales[local].float() - 127)
    return (values.unflatten(2, (scales.shape[2], -1)) * scales[..., None]).flatten(1).to(dtype)


def add_memory(update: Tensor, streams: Streams, memory: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Join a part's output to the streams, and add the memory's value to each as far as it matches that one's key.

    `memory` is [tokens, a key for each stream | value], and `weight` [streams, hidden].
    """
    count, hidden = weight.shape
    values = joined(update, streams, count).float().unflatten(1, (count, hidden))
    keys, value = memory.float().unflatten(1, (count + 1, hidden)).tensor_split([count], 1)
    sizes = (values.square().mean(2) + eps).rsqrt() * (keys.square().mean(2) + eps).rsqrt()
    match = (values * weight * keys).sum(2) * sizes * hidden**-0.5
    root = match.abs().clamp(min=SMALLEST_MATCH).sqrt()
    gate = torch.where(match < 0, -root, root).sigmoid()
    return (values + gate[..., None] * value).flatten(1).to(update.dtype)
