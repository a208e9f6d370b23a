"""An indexer whose keys each stand for a block of tokens. A query attends to the tokens of the blocks that it chose."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.reference.rings import recall
from mlaserve.kernels.reference.sparse import quantize_vectors
from mlaserve.kernels.types import IndexCache, KeyPooling, TokenPlaces


def pool_keys(rows: Tensor, ring: Tensor, places: TokenPlaces, pooling: KeyPooling, cache: IndexCache) -> None:
    """Cache the key of each block that a token closes. `rows` is [tokens, key | gate], before the keys' LayerNorm."""
    store_keys(rows, ring, places, pooling, cache, closers(places, len(pooling.position_bias)))


def closers(places: TokenPlaces, size: int) -> Tensor:
    return ((places.slots >= 0) & (places.positions % size == size - 1)).nonzero()[:, 0]


def pooled_keys(rows: Tensor, ring: Tensor, places: TokenPlaces, pooling: KeyPooling, tokens: Tensor) -> Tensor:
    """Float32 [tokens, dim]: for each channel, a softmax-weighted sum over the block's tokens."""
    back = torch.arange(len(pooling.position_bias) - 1, -1, -1, device=rows.device)
    keys, gates = recall(rows, ring, places, tokens, back).float().chunk(2, 2)
    keys = F.layer_norm(keys, pooling.gain.shape, pooling.gain, pooling.bias, pooling.eps)
    return ((gates + pooling.position_bias).softmax(1) * keys).sum(1)


def store_keys(
    rows: Tensor, ring: Tensor, places: TokenPlaces, pooling: KeyPooling, cache: IndexCache, tokens: Tensor
) -> None:
    where = places.slots[tokens].long() // len(pooling.position_bias)
    values, scales = quantize_vectors(pooled_keys(rows, ring, places, pooling, tokens), cache.data.dtype)
    cache.data.flatten(0, 1).view(torch.uint8)[where] = values.view(torch.uint8)
    if cache.scales is not None:
        cache.scales.flatten(0, 1)[where] = scales


def list_tokens(chosen: Tensor, places: TokenPlaces, page_table: Tensor, page_size: int, size: int) -> Tensor:
    """From `select_top`'s lists of blocks, those for `sparse_attention`: int32 [tokens, (blocks + 1) * size].

    The chosen blocks' tokens come first, then those of the open block, then -1s. Padding gets only -1s.
    """
    seen = torch.where(places.rows >= 0, places.positions + 1, 0)[:, None]
    complete = (seen // size).clamp(max=chosen.shape[1]) * size
    index = torch.arange((chosen.shape[1] + 1) * size, device=chosen.device)
    in_blocks = F.pad(chosen, (0, 1)).repeat_interleave(size, 1) * size + index % size
    page = page_table[places.rows.clamp(min=0), places.positions // page_size][:, None]
    in_open_block = page * page_size + (seen - seen % size) % page_size + index - complete
    return torch.where(
        index < complete, in_blocks, torch.where(index < complete + seen % size, in_open_block, -1)
    ).int()
