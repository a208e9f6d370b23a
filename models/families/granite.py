"""Granite MoE: grouped-query attention, experts in every layer, and a constant factor on most things."""

from msgspec.structs import replace

from mlaserve.models.config import LayerSpec, ModelConfig, Names
from mlaserve.models.families.common import read_head_counts, read_model, require_full_attention
from mlaserve.models.keys import Keys
from mlaserve.models.rope import read_rope
from mlaserve.models.specs import Experts, GroupedAttention, PreNorm

_NAMES = Names(
    router="block_sparse_moe.router.layer",
    stacked_experts=("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
)


def read(keys: Keys) -> ModelConfig:
    heads, kv_heads, head_dim = read_head_counts(keys)
    rope, _, positions = read_rope(keys, head_dim, adjacent_pairs=False)
    require_full_attention(keys, positions)
    softmax_scale = keys.number("attention_multiplier", default=1.0)
    attention = GroupedAttention(heads, kv_heads, rope, softmax_scale, qk_norm=False)
    # A softmax over the chosen logits is a softmax over all of them, renormalised.
    experts = Experts(
        count=keys.size("num_local_experts"),
        top_k=keys.size("num_experts_per_tok"),
        width=keys.size("intermediate_size"),
        shared=0,
        scoring="softmax",
        biased=False,
        renormalize=True,
        scaling=1.0,
    )
    layer = LayerSpec(PreNorm(keys.number("residual_multiplier", default=1.0)), attention, experts)
    return replace(
        read_model(keys, [layer] * keys.size("num_hidden_layers"), positions, names=_NAMES),
        embedding_scale=keys.number("embedding_multiplier", default=1.0),
        logit_scale=1 / keys.number("logits_scaling", default=1.0),
    )
