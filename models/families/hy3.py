"""Hy3: grouped-query attention with normalised queries and keys, and experts after a dense layer."""

from msgspec.structs import replace

from mlaserve.models.config import LayerSpec, ModelConfig, Names
from mlaserve.models.families.common import read_head_counts, read_layers, read_model, read_mtp, require_full_attention
from mlaserve.models.keys import Keys
from mlaserve.models.rope import read_rope
from mlaserve.models.specs import Experts, GroupedAttention, PreNorm

_NAMES = Names(router="mlp.router.gate", router_bias="mlp.expert_bias", shared="mlp.shared_mlp")


def read(keys: Keys) -> ModelConfig:
    keys.require("moe_router_use_sigmoid", True)
    heads, kv_heads, head_dim = read_head_counts(keys)
    rope, _, positions = read_rope(keys, head_dim, adjacent_pairs=False)
    require_full_attention(keys, positions)
    attention = GroupedAttention(heads, kv_heads, rope, head_dim**-0.5, keys.get(bool, "qk_norm", default=True))
    experts = Experts(
        count=keys.size("num_experts", "num_local_experts"),
        top_k=keys.size("num_experts_per_tok"),
        width=keys.size("moe_intermediate_size", "expert_hidden_dim"),
        shared=keys.size("num_shared_experts", default=0, least=0),
        scoring="sigmoid",
        biased=keys.get(bool, "moe_router_enable_expert_bias", default=True),
        renormalize=keys.get(bool, "route_norm", default=True),
        scaling=keys.number("router_scaling_factor"),
    )
    layers = read_layers(keys, attention, experts, dense_default=1)
    drafter = read_mtp(keys, LayerSpec(PreNorm(), attention, experts), norm="final_layernorm", copies=False)
    config = read_model(keys, layers, positions, drafter, _NAMES)
    return replace(config, float32_head=keys.get(bool, "enable_lm_head_fp32", default=False))
