"""The reference's `Definition` at every start: config.json as the server read it, and attention written plainly.

Importing transformers would take longer than the whole self-check. `verify` does, in `oracle_definition.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.types import Routing
from mlaserve.models.config import ModelConfig
from mlaserve.models.hybrid_specs import DeltaAttention, PooledLatentAttention
from mlaserve.models.layers.rotary import rotary_table
from mlaserve.models.specs import (
    DenseMlp,
    Experts,
    GroupedAttention,
    LatentAttention,
    PreNorm,
    SparseLatentAttention,
    WindowedAttention,
)
from mlaserve.server.checks.kda import plain_delta_attention
from mlaserve.server.checks.reference import Definition, Reference, WindowedLayer, attend

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each [2, tokens, heads, dim]


def own_definition(config: ModelConfig) -> Definition:
    layers = config.all_layers()

    def routing(layer: int) -> Routing:
        spec = layers[layer].feed_forward
        assert isinstance(spec, Experts)
        return Routing(spec.top_k, spec.scoring, spec.renormalize, spec.scaling, spec.groups, spec.top_groups)

    def mixer(reference: Reference, layer: int, x: Tensor, seen: Tensor) -> Tensor:
        spec = layers[layer].mixer
        module = reference.mixer_name(layer)
        return reference.linear(f"{module}.o_proj", PLAIN_MIXERS[type(spec)](spec, reference, module, x, seen))

    def windowed(layer: int) -> WindowedLayer:
        spec = layers[layer].mixer
        assert isinstance(spec, WindowedAttention)
        rope = spec.rope
        compression = spec.compression
        return WindowedLayer(
            heads=spec.heads,
            groups=spec.output_groups,
            window=spec.window,
            query_norm=spec.query_norm,
            frequencies=rope.theta ** (-torch.arange(0, rope.dim, 2) / rope.dim) / torch.tensor(rope.divisors),
            ratio=compression.ratio if compression else 0,
            source=layer if compression is None or compression.source is None else compression.source,
            top_k=spec.selection.top_k if spec.selection else 0,
        )

    experts = [layer.feed_forward for layer in layers if isinstance(layer.feed_forward, Experts)]
    dense = [layer.feed_forward for layer in config.layers if isinstance(layer.feed_forward, DenseMlp)]
    dense_limit = dense[0].swiglu_limit if dense else None
    return Definition(
        routing=routing,
        norm_eps=config.norm_eps,
        embedding_scale=config.embedding_scale,
        residual_scale=config.final_norm.scale if isinstance(config.final_norm, PreNorm) else 1.0,
        logit_scale=config.logit_scale,
        swiglu_limit=experts[0].swiglu_limit if experts else dense_limit,
        mixer=mixer,
        windowed=windowed,
        clamps_shared=experts[0].clamps_shared if experts else True,
    )


def _latent(spec: LatentAttention, reference: Reference, module: str, x: Tensor, seen: Tensor) -> Tensor:
    return _gated(spec, reference, module, x, _attend(spec, _latent_heads(spec, reference, module, x), seen))


def _sparse(spec: SparseLatentAttention, reference: Reference, module: str, x: Tensor, seen: Tensor) -> Tensor:
    sinks = reference.tensor(f"{module}.learnable_sink_param") if spec.sinks else None
    return _gated(spec, reference, module, x, _attend(spec, _latent_heads(spec, reference, module, x), seen, sinks))


def _gated(spec: LatentAttention, reference: Reference, module: str, x: Tensor, heads: Tensor) -> Tensor:
    return heads * reference.linear(f"{module}.{spec.gate}", x).sigmoid() if spec.gate else heads


def _grouped(spec: GroupedAttention, reference: Reference, module: str, x: Tensor, seen: Tensor) -> Tensor:
    return _attend(spec, _grouped_heads(spec, reference, module, x), seen)


# For each mixer's spec: (the spec, the reference, the mixer's module, its input, the keys seen) to o_proj's input.
PLAIN_MIXERS: dict[type, Callable[[Any, Reference, str, Tensor, Tensor], Tensor]] = {
    LatentAttention: _latent,
    SparseLatentAttention: _sparse,
    PooledLatentAttention: _sparse,
    GroupedAttention: _grouped,
    DeltaAttention: plain_delta_attention,
}


def _attend(
    spec: LatentAttention | GroupedAttention, heads: Heads, seen: Tensor, sinks: Tensor | None = None
) -> Tensor:
    query, key, value = heads
    positions = torch.arange(len(seen), device=query.device)
    rotary = rotary_table(spec.rope, len(seen), query.device)
    for copy in (*query, *key) if spec.rope.rotates else ():
        Ops.rotate(copy[..., -spec.rope.dim :], positions, rotary)
    return attend(query, key, value, spec.softmax_scale, seen, sinks).flatten(2)


def _latent_heads(spec: LatentAttention, reference: Reference, module: str, x: Tensor) -> Heads:
    if spec.query_rank:
        low_rank = reference.linear(f"{module}.q_a_proj", x)
        low_rank = reference.norm(f"{module}.q_a_layernorm", low_rank, spec.norm_eps)
        query = reference.linear(f"{module}.q_b_proj", low_rank)
    else:
        query = reference.linear(f"{module}.q_proj", x)
    latent, key_rope = reference.linear(f"{module}.kv_a_proj_with_mqa", x).tensor_split([spec.kv_rank], 2)
    latent = reference.norm(f"{module}.kv_a_layernorm", latent, spec.norm_eps)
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
