"""DeepSeek-V2, V3 and R1: MLA in every layer, and experts after a few dense layers."""

from mlaserve.models.config import LayerSpec, ModelConfig
from mlaserve.models.families.common import read_layers, read_model, read_mtp, require_full_attention
from mlaserve.models.keys import Keys
from mlaserve.models.rope import read_rope
from mlaserve.models.specs import Experts, LatentAttention, PreNorm


def read_v2(keys: Keys) -> ModelConfig:
    keys.require("scoring_func", "softmax")
    keys.require("topk_method", "greedy", "group_limited_greedy")
    keys.ignore("n_group", "topk_group", "routed_scaling_factor")  # where the routing has no use for them
    grouped = keys.optional(str, "topk_method") == "group_limited_greedy"
    top_k = keys.size("num_experts_per_tok")
    renormalize = keys.get(bool, "norm_topk_prob", default=False) and top_k > 1
    experts = Experts(
        count=keys.size("n_routed_experts", "num_experts", "num_local_experts"),
        top_k=top_k,
        width=keys.size("moe_intermediate_size"),
        shared=keys.size("n_shared_experts", default=0, least=0),
        scoring="softmax",
        biased=False,
        renormalize=renormalize,
        scaling=1.0 if renormalize else keys.number("routed_scaling_factor"),  # V2 does one or the other; V3 both
        groups=keys.size("n_group", default=1) if grouped else 1,
        top_groups=keys.size("topk_group", default=1) if grouped else 1,
    )
    return _read(keys, experts, dense_default=0)


def read_v3(keys: Keys, dense_default: int = 0) -> ModelConfig:
    keys.require("scoring_func", "sigmoid")
    keys.require("topk_method", "noaux_tc")
    experts = Experts(
        count=keys.size("n_routed_experts", "num_experts", "num_local_experts"),
        top_k=keys.size("num_experts_per_tok"),
        width=keys.size("moe_intermediate_size"),
        shared=keys.size("n_shared_experts", default=0, least=0),
        scoring="sigmoid",
        biased=True,
        renormalize=keys.get(bool, "norm_topk_prob", default=True),
        scaling=keys.number("routed_scaling_factor"),
        groups=keys.size("n_group", default=1),
        top_groups=keys.size("topk_group", default=1),
    )
    return _read(keys, experts, dense_default)


def _read(keys: Keys, experts: Experts, dense_default: int) -> ModelConfig:
    keys.ignore("num_key_value_heads", "head_dim", "qk_head_dim")  # they follow from MLA's own sizes
    nope_dim = keys.size("qk_nope_head_dim")
    rope_dim = keys.size("qk_rope_head_dim")
    rope, gain, positions = read_rope(keys, rope_dim, keys.get(bool, "rope_interleave", default=True))
    require_full_attention(keys, positions)
    attention = LatentAttention(
        heads=keys.size("num_attention_heads"),
        query_rank=keys.size("q_lora_rank", default=0, least=0) or None,
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=keys.size("v_head_dim"),
        rope=rope,
        softmax_scale=gain * (nope_dim + rope_dim) ** -0.5,
    )
    layers = read_layers(keys, attention, experts, dense_default)
    return read_model(keys, layers, positions, read_mtp(keys, LayerSpec(PreNorm(), attention, experts)))
