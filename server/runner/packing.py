"""From a rank's pools to whole blocks and back, on the device. `memory/blocks.py` has their form."""

import math

import torch
from torch import Tensor

from mlaserve.models.cache import StatePools
from mlaserve.models.mesh import RankGroup
from mlaserve.server.ipc.wire import Pool
from mlaserve.server.memory.blocks import BlockFormat, Part

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Packer:
    """Of one pool. All ranks of the replica must make the same calls."""

    def __init__(self, pool: Pool, format: BlockFormat, group: RankGroup, device: torch.device) -> None:
        self._pool = pool
        self._format = format
        self._group = group
        self._word = math.gcd(8, *(part.inner for part in format.parts))  # indexing by bytes would be slow
        self._own = {
            part: torch.tensor(_own_entries(part, group), device=device) for part in format.parts if part.own_entries
        }

    def pack(self, pools: StatePools, places: Tensor, stripes: Tensor) -> None:
        """Fills `stripes`, [places, stripe bytes], with this rank's share of the blocks."""
        own = self._format.stripe(self._group.index)
        pieces = []
        start = 0
        for part, words in self._tensors(pools):
            first = max(own.start - start, 0)
            last = min(own.stop - start, part.nbytes)
            start += part.nbytes
            span = slice(first // self._word, last // self._word)
            if part.own_entries:  # a collective, so also where none of it is this rank's
                whole = self._joined(part, words.index_select(0, places))
                pieces += [whole[:, span]] if first < last else []
            elif first < last:
                pieces.append(words[:, span].index_select(0, places))
        if pieces:
            stripes[:, : len(own)].view(_WORDS[self._word]).copy_(torch.cat(pieces, 1))

    def unpack(self, pools: StatePools, places: Tensor, stripes: Tensor) -> None:
        count = len(places)
        gathered = self._group.all_gather(stripes).view(_WORDS[self._word])
        blocks = gathered.unflatten(0, (-1, count)).transpose(0, 1).flatten(1)
        start = 0
        for part, words in self._tensors(pools):
            values = blocks[:, start : start + part.nbytes // self._word]
            start += values.shape[1]
            if part.own_entries:
                values = values.unflatten(1, (part.outer, part.entries, -1)).index_select(2, self._own[part]).flatten(1)
            words.index_copy_(0, places, values)

    def _tensors(self, pools: StatePools) -> list[tuple[Part, Tensor]]:
        """Each as [pages or state slots, words]."""
        tensors = (each.raw.flatten(1).view(_WORDS[self._word]) for each in pools.allocations(self._pool))
        return list(zip(self._format.parts, tensors, strict=True))

    def _joined(self, part: Part, own: Tensor) -> Tensor:
        """All ranks' entries, each once."""
        assert part.own_entries
        size = self._group.size
        gathered = self._group.all_gather(own.view(torch.uint8)).view(own.dtype)
        if part.interleaved:
            turns = gathered.view(size, len(own), part.own_entries, -1)[: part.entries // part.own_entries]
            return turns.permute(1, 2, 0, 3).flatten(1)
        entries = gathered.view(size, len(own), part.outer, part.own_entries, -1).permute(1, 2, 0, 3, 4).flatten(2, 3)
        return entries[:, :, :: size * part.own_entries // part.entries].flatten(1)


def _own_entries(part: Part, group: RankGroup) -> list[int]:
    assert part.own_entries
    if part.interleaved:
        ranks = part.entries // part.own_entries
        return list(range(group.index % ranks, part.entries, ranks))
    copies = group.size * part.own_entries // part.entries
    return [(group.index * part.own_entries + entry) // copies for entry in range(part.own_entries)]
