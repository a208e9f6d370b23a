"""Attention over pages and over plain rows, and the per-head GEMMs around absorbed MLA."""

import torch
from torch import Tensor

from mlaserve.kernels.reference.cache import read_cache, rotate
from mlaserve.kernels.types import START, KeyMask, KVCache, PagedPlan, Rotary

_SCORES_AT_ONCE = 2**24  # elements; bounds the memory of a long prompt
_CPU_TOKENS, _GPU_TOKENS = 64, 256  # at once: a CPU wants the scores in its cache, and a GPU few launches


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, skipped: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Float32 [tokens, heads, dim] against [keys, KV heads, dim].

    Token i sees the first visible[i] keys, less those in its row of `skipped`. With none left, it gets 0 and -inf.
    """
    tokens, heads, _ = query.shape
    kv_heads = key.shape[1]
    out = query.new_zeros(tokens, heads, value.shape[-1])
    lse = query.new_full((tokens, heads), -torch.inf)
    step = min(max(_SCORES_AT_ONCE // (heads * len(key) + 1), 1), _CPU_TOKENS if query.is_cpu else _GPU_TOKENS)
    for start in range(0, tokens if len(key) else 0, step):
        part = slice(start, start + step)
        seen = visible[part]
        least = int(seen.min())
        most = int(seen.max())
        grouped = (query[part] * scale).unflatten(1, (kv_heads, -1)).transpose(0, 1)  # [KV heads, tokens, group, dim]
        scores = (grouped.flatten(1, 2) @ key[:most].permute(1, 2, 0)).unflatten(1, (len(seen), -1))
        if least < most:
            hidden = torch.arange(least, most, device=query.device) >= seen[:, None, None]
            scores[..., least:].masked_fill_(hidden, -torch.inf)
        if skipped is not None:
            scores.masked_fill_(skipped[part, None, :most], -torch.inf)
        top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        total = scores.sub_(top).exp_().sum(-1, keepdim=True)
        mixed = (scores.flatten(1, 2) @ value[:most].transpose(0, 1)).unflatten(1, (len(seen), -1))
        mixed /= total.clamp(min=1)  # the top score alone gives 1
        out[part] = mixed.transpose(0, 1).flatten(1, 2)
        lse[part] = (top + total.log())[..., 0].transpose(0, 1).flatten(1)
    return out, lse


def unpack_bits(words: Tensor) -> Tensor:
    """int32 [rows, words] to bool [rows, 32 * words]."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=words.device)
    return (words.view(torch.uint8)[..., None] & bits).bool().flatten(1)


def plan_paged(page_table: Tensor, blocks: Tensor, block_tokens: int, heads: int, cache: KVCache) -> PagedPlan:
    """Once a step: share out the blocks' keys. `cache` is any layer's."""
    return PagedPlan(page_table, blocks, block_tokens)


def paged_attention(query: Tensor, cache: KVCache, plan: PagedPlan, scale: float, out: Tensor, lse: Tensor) -> None:
    """For the plan's tokens of `query` [tokens, heads, key dim], fill `out` [.., value dim] and float32 `lse`.

    A block without keys gives 0 and -inf. Tokens outside every block are left alone.
    """
    page_size = cache.data.shape[1]
    device = query.device
    for row, first, tokens, position, end in plan.blocks[:, :START].tolist():
        if not tokens:
            continue
        keys = torch.arange(end, device=device)
        entries = read_cache(cache, plan.page_table[row, keys // page_size] * page_size + keys % page_size, torch.float)
        key = entries if cache.latent else entries[..., cache.value_dim :]
        visible = torch.arange(position + 1, position + 1 + tokens, device=device).clamp(max=end)
        part = slice(first, first + tokens)
        out[part], lse[part] = _attend(query[part].float(), key, entries[..., : cache.value_dim], visible, scale)


def prefill_attention(
    query: Tensor,
    key: Tensor,
    shared_key: Tensor,
    value: Tensor,
    segments: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
    context: bool,
    mask: KeyMask | None = None,
) -> None:
    """Expanded MLA. A head's key is its part of `key` [keys, heads, nope], then `shared_key` [keys, rope].

    `segments` is int32 [sequences, 4]: first query, queries, first key, keys, in the order of the queries.
    Without `context` the keys are the queries' own tokens, attended causally, and `out` and `lse` are
    written. With it they are earlier tokens, all visible, and the result is merged into `out` and `lse`.
    """
    for segment, (first, tokens, first_key, keys) in enumerate(segments.tolist()):
        part = slice(first, first + tokens)
        span = slice(first_key, first_key + keys)
        whole_key = torch.cat([key[span], shared_key[span, None].expand(-1, key.shape[1], -1)], -1).float()
        visible = torch.full((tokens,), keys) if context else torch.arange(1, tokens + 1).clamp(max=keys)
        skipped = ~unpack_bits(mask.bits[part])[:, int(mask.starts[segment]) :] if mask else None
        values = value[span].float()
        new, new_lse = _attend(query[part].float(), whole_key, values, visible.to(query.device), scale, skipped)
        if not context:
            out[part] = new
            lse[part] = new_lse
        elif keys:
            merged = torch.logaddexp(lse[part], new_lse)
            shift = merged.clamp(min=torch.finfo(merged.dtype).min)
            out[part] = out[part] * (lse[part] - shift).exp()[..., None] + new * (new_lse - shift).exp()[..., None]
            lse[part] = merged


def absorb_query(query: Tensor, key_up: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """[tokens, heads, nope | rope] to [tokens, heads, latent | rotated rope]. `key_up` is [heads, nope, latent]."""
    nope = key_up.shape[1]
    out = torch.cat([torch.einsum("thn,hnl->thl", query[..., :nope], key_up), query[..., nope:]], -1)
    rotate(out[..., key_up.shape[2] :], positions, rotary)
    return out


def expand_values(mixed: Tensor, value_up: Tensor, out: Tensor) -> None:
    """[tokens, heads, latent] to `out` [tokens, heads, value]. `value_up` is [heads, value, latent]."""
    out.copy_(torch.einsum("thl,hvl->thv", mixed, value_up))
