"""Attention over a window of tokens and over entries that each stand for several earlier ones.

One vector is both key and value, for all heads. Entry j of ratio r closes at position (j + 1) * r - 1, and a token sees
the entries that have closed. An entry lies in the page of that position.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.packing import FP8_MAX, SMALLEST_AMAX
from mlaserve.kernels.reference.cache import rotate
from mlaserve.kernels.reference.dense import gemm, rmsnorm
from mlaserve.kernels.reference.rings import keep_rows, recall
from mlaserve.kernels.reference.sparse import quantize_vectors, read_index_keys
from mlaserve.kernels.types import (
    Activations,
    Entries,
    IndexCache,
    IndexQueries,
    PagedPlan,
    Pooling,
    Rotary,
    TokenPlaces,
    Weight,
    WindowSettings,
)

_ELEMENTS_AT_ONCE = 2**24


def rotated_tail(x: Tensor, positions: Tensor, rotary: Rotary, backwards: bool = False) -> Tensor:
    """A float32 copy of [tokens, ..., dim], with its last elements rotated."""
    out = x.to(torch.float32, copy=True)
    cos, sin = rotary.table[positions.long()].chunk(2, 1)
    own = Rotary(torch.cat([cos, -sin if backwards else sin], 1), rotary.adjacent_pairs)
    heads = out if x.ndim == 3 else out[:, None]
    rotate(heads[..., -rotary.table.shape[1] :], torch.arange(len(x), device=x.device), own)
    return out


def normalize_latents(
    projected: Tensor,
    gains: tuple[Tensor, Tensor],
    eps: float,
    positions: Tensor,
    rotary: Rotary,
    feeds: Weight | None = None,
) -> tuple[Activations, Tensor]:
    """[tokens, query latent | window entry] to the two, normed. The entry is rotated too."""
    latent, entry = projected.tensor_split([len(gains[0])], 1)
    entry = rotated_tail(rmsnorm(entry.float(), gains[1], eps), positions, rotary)
    return Activations(rmsnorm(latent, gains[0], eps)), entry.to(projected.dtype)


def closing_tokens(places: TokenPlaces, ratio: int) -> Tensor:
    return ((places.slots >= 0) & ((places.positions + 1) % ratio == 0)).nonzero()[:, 0]


def pooled(rows: Tensor, ring: Tensor | None, places: TokenPlaces, pooling: Pooling, tokens: Tensor) -> Tensor:
    """Float32 [tokens, dim]: the normed entry that each of `tokens` closes."""
    if ring is None:
        return rmsnorm(rows[tokens].float(), pooling.gain, pooling.eps)
    ratio = pooling.ratio
    back = torch.arange(pooling.span - 1, -1, -1, device=rows.device)
    values, gates = recall(rows, ring, places, tokens, back).chunk(2, 2)
    if pooling.bias is not None:
        gates = gates + pooling.bias.repeat(pooling.span // ratio, 1)
    if pooling.span > ratio:  # the first halves of the block before, and the second halves of its own
        dim = len(pooling.gain)
        values, gates = (torch.cat([x[:, :ratio, :dim], x[:, ratio:, dim:]], 1) for x in (values, gates))
    gates = gates.masked_fill((places.positions[tokens, None] < back)[..., None], -torch.inf)
    return rmsnorm((gates.softmax(1) * values).sum(1), pooling.gain, pooling.eps)


def quantize_entries(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values, and a scale for each entry. In FP8 that is a power of two, so elements round as they did in training."""
    if dtype not in FP8_MAX:
        return x.to(dtype), torch.ones_like(x[:, :1])
    mantissa, exponent = torch.frexp(x.abs().amax(1, keepdim=True).clamp(min=SMALLEST_AMAX) * (1 / 448))
    scales = torch.exp2((exponent - (mantissa == 0.5).int()).float()) * (448 / FP8_MAX[dtype])
    return (x / scales).to(dtype), scales


def entry_slots(token_slots: Tensor, cache: IndexCache, page_size: int) -> Tensor:
    """From the slots of the tokens that close them."""
    return token_slots.long() // (page_size // cache.data.shape[1])


def pool_entries(
    rows: Tensor,
    ring: Tensor | None,
    places: TokenPlaces,
    pooling: Pooling,
    rotary: Rotary,
    cache: IndexCache,
    page_size: int,
    unrotated: Tensor | None = None,
) -> None:
    """Cache each entry that a token closes, rotated to its first position.

    `rows` is [tokens, values | gates], pooled by a softmax over the tokens for each channel. Without a `ring` there
    are no gates, and an entry is its last token's row. `unrotated` gets each closing token's entry, or else zeros.
    """
    if unrotated is not None:
        unrotated.zero_()
    store_entries(
        rows, ring, places, pooling, rotary, cache, page_size, unrotated, closing_tokens(places, pooling.ratio)
    )


def store_entries(
    rows: Tensor,
    ring: Tensor | None,
    places: TokenPlaces,
    pooling: Pooling,
    rotary: Rotary,
    cache: IndexCache,
    page_size: int,
    unrotated: Tensor | None,
    tokens: Tensor,
) -> None:
    """Those that `tokens` close."""
    entries = pooled(rows, ring, places, pooling, tokens)
    if unrotated is not None:
        unrotated[tokens] = entries.to(unrotated.dtype)
    entries = rotated_tail(entries, places.positions[tokens] + 1 - pooling.ratio, rotary)
    values, scales = quantize_entries(entries, cache.data.dtype)
    where = entry_slots(places.slots[tokens], cache, page_size)
    cache.data.flatten(0, 1).view(torch.uint8)[where] = values.view(torch.uint8)
    if cache.scales is not None:
        cache.scales.flatten(0, 1)[where] = scales


def index_queries(
    query: Tensor, weights: Tensor, weight_scale: float, positions: Tensor, rotary: Rotary, cache: IndexCache
) -> IndexQueries:
    """Rotate the ends of [tokens, heads, dim], and bring it to the dtype of the keys in `cache`."""
    values, scales = quantize_vectors(rotated_tail(query, positions, rotary), cache.data.dtype)
    return IndexQueries(values, weights.float() * weight_scale * scales[..., 0])


def plan_entries(plan: PagedPlan, ratio: int, candidates: tuple[int, int] | None) -> PagedPlan:
    """Once a step: the plan in terms of entries, for `score_index`, and with `by_token` for `select_top`.

    `candidates` is the size of a block of entries, and how many such blocks a token keeps.
    """
    blocks = plan.blocks
    offsets = torch.arange(plan.block_tokens, device=blocks.device)
    token = blocks[:, t.FIRST, None] + offsets
    row = blocks[:, t.ROW, None].expand_as(token)
    visible = torch.minimum(blocks[:, t.POSITION, None] + offsets + 1, blocks[:, t.END, None]) // ratio
    visible = torch.where(offsets < blocks[:, t.TOKENS, None], visible, 0)

    def seeing(row: Tensor, first: Tensor, tokens: Tensor | int, keys: Tensor) -> Tensor:
        fields = torch.stack([row, first, tokens * (keys > 0), keys, keys], -1).flatten(0, -2)
        return F.pad(fields, (0, t.BLOCK_FIELDS - t.START)).int()

    kinds = [seeing(row, token, 1, visible)]
    if candidates:
        size, most = candidates
        count = -(-visible // size)
        kinds += [seeing(row, token, 1, count), seeing(token, token, 1, visible - (count - most).clamp(min=0) * size)]
    whole = seeing(blocks[:, t.ROW], blocks[:, t.FIRST], blocks[:, t.TOKENS], visible.amax(1))
    return PagedPlan(plan.page_table, whole, plan.block_tokens, by_token=torch.stack(kinds))


def block_maxima(scores: Tensor, blocks: Tensor, size: int) -> Tensor:
    """The best of each `size` neighbouring scores, and infinity for the newest. `blocks` has one for each row.

    A row is defined as far as its scores are.
    """
    maxima = F.pad(scores, (0, -scores.shape[1] % size)).unflatten(1, (-1, size)).amax(2)
    newest = (blocks[:, t.END, None] - 1) // size
    return maxima.masked_fill_(torch.arange(maxima.shape[1], device=scores.device) == newest, torch.inf)


def window_attention(
    query: Tensor,
    current: Tensor,
    ring: Tensor,
    places: TokenPlaces,
    entries: Entries | None,
    settings: WindowSettings,
    rotary: Rotary,
    kept: Sequence[tuple[Tensor, Tensor]] = (),
) -> Tensor:
    """[tokens, heads, dim]: one softmax over a token's window, its `entries` and the head's sink.

    `query` is rotated on the way in, and the result is rotated back. `current` holds the step's own window entries.
    Afterwards, `keep_rows` of the pairs in `kept`.
    """
    out = query.new_empty(query.shape)
    for tokens in attention_batches(query, places, entries, settings):
        out[tokens] = attend_window(query, current, ring, places, entries, settings, rotary, tokens).to(out.dtype)
    keep_rows(places, kept)
    return out


def attention_batches(
    query: Tensor, places: TokenPlaces, entries: Entries | None, settings: WindowSettings
) -> tuple[Tensor, ...]:
    """The tokens that are not padding, in batches that gather a bounded number of elements."""
    tokens = (places.rows >= 0).nonzero()[:, 0]
    if not len(tokens):
        return ()
    keys = settings.window + (int(_entry_counts(entries, places.positions[tokens]).max()) if entries else 0)
    return tokens.split(max(_ELEMENTS_AT_ONCE // (keys * max(query.shape[1:])), 1))


def attend_window(
    query: Tensor,
    current: Tensor,
    ring: Tensor,
    places: TokenPlaces,
    entries: Entries | None,
    settings: WindowSettings,
    rotary: Rotary,
    tokens: Tensor,
) -> Tensor:
    """Float32 [tokens, heads, dim]."""
    positions = places.positions[tokens]
    own = query[tokens].float()
    if settings.query_eps is not None:
        own = own * (own.square().mean(2, keepdim=True) + settings.query_eps).rsqrt()
    own = rotated_tail(own, positions, rotary).to(query.dtype).float()

    keys, seen = _window_keys(current, ring, places, settings, tokens)
    if entries:
        far_keys, far_seen = _entry_keys(entries, places, tokens)
        keys = torch.cat([keys, far_keys], 1)
        seen = torch.cat([seen, far_seen], 1)
    scores = (own @ keys.mT * settings.scale).masked_fill_(~seen[:, None], -torch.inf)
    total = torch.logaddexp(scores.logsumexp(2, keepdim=True), settings.sinks[:, None])
    return rotated_tail((scores - total).exp() @ keys, positions, rotary, backwards=True)


def _window_keys(
    current: Tensor, ring: Tensor, places: TokenPlaces, settings: WindowSettings, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Float32 [tokens, keys, dim], and whether each is seen."""
    back = torch.arange(settings.window - 1, -1, -1, device=tokens.device)
    if not settings.block:
        return recall(current, ring, places, tokens, back).float(), places.positions[tokens, None] >= back
    firsts = tokens - tokens % settings.block
    earlier = recall(current, ring, places, firsts, back + 1)
    own = current.unflatten(0, (-1, settings.block))[tokens // settings.block]
    seen = F.pad(places.positions[firsts, None] > back, (0, settings.block), value=True)
    return torch.cat([earlier, own], 1).float(), seen


def _entry_counts(entries: Entries, positions: Tensor) -> Tensor:
    visible = (positions + 1) // entries.ratio
    return visible if entries.lists is None else visible.clamp(max=entries.lists.shape[1])


def _entry_keys(entries: Entries, places: TokenPlaces, tokens: Tensor) -> tuple[Tensor, Tensor]:
    counts = _entry_counts(entries, places.positions[tokens])
    numbers = torch.arange(int(counts.max()), device=tokens.device)
    seen = numbers < counts[:, None]
    if entries.lists is None:
        closing = (numbers + 1) * entries.ratio - 1
        pages = entries.page_table[places.rows[tokens, None], closing // entries.page_size].long()
        slots = entry_slots(pages * entries.page_size + closing % entries.page_size, entries.cache, entries.page_size)
    else:
        slots = entries.lists[tokens, : len(numbers)].long()
    keys = read_index_keys(entries.cache, torch.where(seen, slots, 0))
    return keys.masked_fill_(~seen[..., None], 0.0), seen  # slot 0 may hold NaN


def grouped_matmul(x: Tensor, weight: Weight, feeds: Weight | None = None) -> Activations:
    """[tokens, groups, columns] to [tokens, groups * rows]: each group has its own matrix of the stack."""
    return Activations(torch.cat([gemm(x[:, group], weight, group).to(x.dtype) for group in range(weight.stack)], 1))
