"""The models with KDA by their published sizes, and slices of Kimi's for `make_checkpoint.py`."""

from typing import Any

Config = dict[str, Any]

_MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
_PACKED_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _MXFP4}},
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*lm_head.*"],
}
_COMMON: Config = {
    "model_type": "kimi_linear",
    "architectures": ["KimiLinearForCausalLM"],
    "vocab_size": 163840,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2**20,
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_KDA: Config = {"head_dim": 128, "short_conv_kernel_size": 4}


def _with_layers(config: Config, count: int, heads: int) -> Config:
    """Every fourth layer has MLA, and so has the last."""
    full = sorted({*range(4, count, 4), count})
    lists = {"full_attn_layers": full, "kda_layers": [number for number in range(1, count) if number not in full]}
    linear = config["linear_attn_config"] | lists | {"num_heads": heads}
    sizes = {"num_hidden_layers": count, "num_attention_heads": heads, "num_key_value_heads": heads}
    return config | sizes | {"linear_attn_config": linear}


_LINEAR = _COMMON | {"hidden_size": 2304, "intermediate_size": 9216, "moe_intermediate_size": 1024, "q_lora_rank": None}
_LINEAR |= {"num_experts": 256, "num_experts_per_token": 8, "num_shared_experts": 1, "routed_scaling_factor": 2.446}
_LINEAR |= {"hidden_act": "silu", "linear_attn_config": _KDA}
KIMI_LINEAR = _with_layers(_LINEAR, 27, 32)

_K3 = _COMMON | {"hidden_size": 7168, "intermediate_size": 33792, "moe_intermediate_size": 3072, "q_lora_rank": 1536}
_K3 |= {"num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2, "routed_scaling_factor": 1.0}
_K3 |= {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
_K3 |= {"routed_expert_hidden_size": 3584, "latent_moe_use_norm": True, "quantization_config": _PACKED_EXPERTS}
_K3 |= {"attn_res_block_size": 12, "mla_use_output_gate": True}
_K3 |= {"linear_attn_config": _KDA | {"gate_lower_bound": -5.0, "use_full_rank_gate": True}}
_K3 = _with_layers(_K3, 93, 96)
_DSA = {"dsa_layers": _K3["linear_attn_config"]["full_attn_layers"], "index_k_norm_type": "layernorm"}
_DSA |= {"index_topk": 2048, "index_num_heads": 32, "index_head_dim": 128, "index_rope_dim": 0}
K3 = {"model_type": "kimi_k3", "text_config": _K3}
K31 = {"model_type": "kimi_k31", "text_config": _K3 | {"dsa_config": _DSA}}

_GLM: Config = {"vocab_size": 154880, "hidden_size": 4096, "intermediate_size": 12288, "moe_intermediate_size": 2048}
_GLM |= {"num_hidden_layers": 45, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
_GLM |= {"layer_types": ["indexed_attention" if layer % 4 == 3 else "linear_attention" for layer in range(45)]}
_GLM |= {"linear_attn_config": _KDA | {"num_heads": 64, "gate_lower_bound": -5.0}, "num_attention_heads": 64}
_GLM |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256}
_GLM |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 4}
_GLM |= {"n_routed_experts": 288, "n_shared_experts": 1, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
_GLM |= {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "swiglu_limit": 10.0, "rms_norm_eps": 1e-5}
_GLM |= {"max_position_embeddings": 2**20, "index_share_for_mtp_iteration": True}
GLM53_FLASH = {"model_type": "glm5_next", "text_config": _GLM}

# A real rank holds only an eighth of routed_expert_up_proj, which no config can say. So this one reads more.
_K3_RANK = _with_layers(_K3, 12, 12) | {"intermediate_size": 4224, "moe_intermediate_size": 384, "vocab_size": 20480}

KIMI_PRESETS = {
    "linear-slice": _with_layers(KIMI_LINEAR, 12, 32),  # unsplit
    "k3-slice": _K3_RANK,  # of TP8
}


def is_kimi_linear(config: Config) -> bool:
    return config["model_type"] == "kimi_linear"


def kimi_config(config: Config, layers: int | None, drafter: bool, tiny: bool) -> Config:
    """A preset's, with so many `layers`. A tiny model keeps the real sizes of one head, and both kinds of layer."""
    if drafter:
        raise ValueError("Kimi's models have no MTP layer")
    if not tiny:
        return _with_layers(config, layers or config["num_hidden_layers"], config["num_attention_heads"])
    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 128, "num_experts": 32}
    sizes |= {key: 128 for key in ("q_lora_rank", "routed_expert_hidden_size") if config.get(key)}
    return _with_layers(config | sizes | {"vocab_size": 2048}, layers or 2, 4)
