"""The reference's `Definition` at every start: config.json as the server read it, and attention written plainly.

Importing transformers would take longer than the whole self-check. `verify` does, in `oracle_definition.py`.
"""

from functools import partial

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.types import Routing
from mlaserve.models.config import GroupedAttention, LatentAttention, ModelConfig
from mlaserve.models.model import rotary_table
from mlaserve.server.checks.reference import LATENT_NORM_EPS, Definition, Reference

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each [2, tokens, heads, dim]


def own_definition(config: ModelConfig) -> Definition:
    spec = config.experts
    routing = Routing(spec.top_k, spec.scoring, spec.renormalize, spec.scaling, spec.groups, spec.top_groups)
    scales = config.embedding_scale, config.residual_scale, config.logit_scale
    return Definition(routing, config.norm_eps, *scales, partial(_attention, config))


def _attention(config: ModelConfig, reference: Reference, module: str, x: Tensor) -> Tensor:
    if isinstance(config.attention, LatentAttention):
        query, key, value = _latent_heads(config.attention, reference, module, x)
    else:
        query, key, value = _grouped_heads(config.attention, reference, module, x)
    tokens = x.shape[1]
    positions = torch.arange(tokens, device=x.device)
    rotary = rotary_table(config.rope, tokens, x.device)
    for copy in (*query, *key):
        Ops.rotate(copy[..., -config.rope.dim :], positions, rotary)
    scores = torch.einsum("cqhd,ckhd->chqk", query, key) * config.softmax_scale
    scores.masked_fill_(positions > positions[:, None], -torch.inf)
    mixed = torch.einsum("chqk,ckhd->cqhd", scores.softmax(-1), value)
    return reference.linear(f"{module}.o_proj", mixed.flatten(2))


def _latent_heads(spec: LatentAttention, reference: Reference, module: str, x: Tensor) -> Heads:
    if spec.query_rank:
        low_rank = reference.linear(f"{module}.q_a_proj", x)
        low_rank = reference.norm(f"{module}.q_a_layernorm", low_rank, LATENT_NORM_EPS)
        query = reference.linear(f"{module}.q_b_proj", low_rank)
    else:
        query = reference.linear(f"{module}.q_proj", x)
    latent, key_rope = reference.linear(f"{module}.kv_a_proj_with_mqa", x).tensor_split([spec.kv_rank], 2)
    latent = reference.norm(f"{module}.kv_a_layernorm", latent, LATENT_NORM_EPS)
    expanded = reference.linear(f"{module}.kv_b_proj", latent).unflatten(2, (spec.heads, -1))
    key_nope, value = expanded.tensor_split([spec.nope_dim], 3)
    key = torch.cat([key_nope, key_rope[:, :, None].expand(-1, -1, spec.heads, -1)], 3)
    return query.unflatten(2, (spec.heads, -1)), key, value


def _grouped_heads(spec: GroupedAttention, reference: Reference, module: str, x: Tensor) -> Heads:
    query, key, value = (
        reference.linear(f"{module}.{name}_proj", x).unflatten(2, (-1, spec.head_dim)) for name in "qkv"
    )
    if spec.qk_norm:
        query = reference.norm(f"{module}.q_norm", query)
        key = reference.norm(f"{module}.k_norm", key)
    group = spec.heads // spec.kv_heads
    return query, key.repeat_interleave(group, 2), value.repeat_interleave(group, 2)
