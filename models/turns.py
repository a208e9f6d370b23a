"""Which cached tokens a rank holds under context parallelism: the ranks of a group take turns, token by token.

Position p is on rank p % ranks, as that rank's key p // ranks. A page has a whole number of rounds, so the same goes
for a slot, and one page table serves all ranks. To the kernels, a rank's part is then an ordinary, shorter sequence.

Nothing here waits for the device.
"""

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.models.batch import Batch, Context, OwnTokens
from mlaserve.models.mesh import RankGroup


def own_blocks(blocks: Tensor, block_tokens: int, group: RankGroup) -> Tensor:
    """For paged attention over this rank's keys: a block for each token, since the next token may see no more of them.

    A token that sees none becomes padding.
    """
    offsets = torch.arange(block_tokens, dtype=blocks.dtype, device=blocks.device)
    own = blocks[:, None].repeat(1, block_tokens, 1)
    seen = torch.minimum(own[..., t.POSITION] + offsets + 1, own[..., t.END])
    keys = (seen + (group.size - 1 - group.index)) // group.size
    own[..., t.TOKENS] = (offsets < own[..., t.TOKENS]) & (keys > 0)
    own[..., t.FIRST] += offsets
    own[..., t.POSITION] = keys - 1
    own[..., t.END] = keys
    return own.flatten(0, 1)


def with_own_tokens(batch: Batch, group: RankGroup) -> Batch:
    """Once a pass, for all layers. Its plans must come from `own_blocks`."""
    if group.size == 1:
        return batch
    slots = torch.where(batch.slots % group.size == group.index, batch.slots // group.size, -1)
    attended = slots.new_zeros(batch.paged_tokens)
    for plans in batch.paged:
        blocks = next(iter(plans.values())).blocks
        tokens = blocks[:, t.FIRST].clamp(0, len(attended) - 1)  # while kernels only compile, blocks hold anything
        attended.index_add_(0, tokens, blocks[:, t.TOKENS])
    expanded = batch.expanded
    if expanded:
        expanded = expanded._replace(contexts=[_own_context(context, group) for context in expanded.contexts])
    return batch._replace(own=OwnTokens(slots, attended), expanded=expanded)


def _own_context(context: Context, group: RankGroup) -> Context:
    """All ranks read equally many slots, for an all-gather. Those that have fewer fill up with one that is not used."""
    owners = (context.slots % group.size).long()
    places = context.slots // group.size
    most = len(places) // group.size + len(context.segments)  # each segment may end amid a round
    counts = (owners == torch.arange(group.size, device=owners.device)[:, None]).cumsum(1)
    order = owners * most + counts.gather(0, owners[None])[0] - 1
    by_rank = places[:1].repeat(group.size * most).scatter_(0, order, places)
    return context._replace(slots=by_rank.chunk(group.size)[group.index], order=order)
