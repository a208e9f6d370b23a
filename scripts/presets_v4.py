"""DeepSeek-V4 and V4.1 by their published sizes, and slices of them for `make_checkpoint.py`."""

from typing import Any

Config = dict[str, Any]

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
_COMMON: Config = {
    "vocab_size": 129280,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_head_dim": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": _YARN,
    "max_position_embeddings": 2**20,
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def _sizes(hidden: int, heads: int, groups: int, query_rank: int, experts: int, width: int) -> Config:
    attention = {"num_attention_heads": heads, "o_groups": groups, "q_lora_rank": query_rank}
    return attention | {"hidden_size": hidden, "n_routed_experts": experts, "moe_intermediate_size": width}


def _layers(ratios: list[int]) -> Config:
    return {"num_hidden_layers": len(ratios), "compress_ratios": [*ratios, 0, 0, 0]}


def _dspark(layers: int, rank: int, noise: int = 128799) -> Config:
    targets = list(range(layers))[-3:]
    sizes = {"dspark_block_size": 5, "dspark_markov_rank": rank}
    return sizes | {"dspark_noise_token_id": noise, "dspark_target_layer_ids": targets}


_V4 = _COMMON | {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"], "rms_norm_eps": 1e-6}
_V4 |= {"index_n_heads": 64, "num_hash_layers": 3, "num_nextn_predict_layers": 1}
_V4 |= {"expert_dtype": "fp4", "quantization_config": _FP8}
V4_FLASH = _V4 | _sizes(4096, 64, 8, 1024, 256, 2048) | _layers([0, 0, *[4, 128] * 20, 4])
V4_FLASH |= {"index_topk": 512, "routed_scaling_factor": 1.5}
V4_PRO = _V4 | _sizes(7168, 128, 16, 1536, 384, 3072) | _layers([128, 128, *[4, 128] * 29, 4])
V4_PRO |= {"index_topk": 1024, "routed_scaling_factor": 2.5}
V4_FLASH_DSPARK = V4_FLASH | _dspark(43, 256)
V4_PRO_DSPARK = V4_PRO | _dspark(61, 512)

# With the text model's keys at the top level.
_V41 = _COMMON | _sizes(5120, 64, 8, 1280, 384, 2304) | _layers([0, 0, *[2] * 18, *[1] * 20]) | _dspark(40, 256)
_V41 |= {"model_type": "deepseek_v41_text", "rms_norm_eps": 1e-20, "routed_scaling_factor": 1.5}
_V41 |= {"index_n_heads": 32, "index_topk": 512}
_V41 |= {"kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36]}
_V41 |= {"candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8}
_V41 |= {"engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682], "engram_vocab_size": 16_000_000}
_V41 |= {"engram_max_ngram_size": 4, "engram_n_heads": 8, "engram_head_dim": 256}
_V41 |= {"engram_pad_token_id": 2, "engram_compressed_vocab_size": 99092}
_V41 |= {"num_nextn_predict_layers": 3, "dspark_n_routed_experts": 128, "dspark_num_experts_per_tok": 3}
_V41 |= {"quantization_config": _FP8 | {"weight_block_size": [32, 32], "expert_dtype": "fp4"}}
V41_FLASH = {"model_type": "deepseek_v41", "text_config": _V41}

_PRO_RANK = (
    V4_PRO | _sizes(7168, 16, 2, 1536, 384, 384) | _layers(V4_PRO["compress_ratios"][:12]) | {"vocab_size": 16384}
)
_V41_RANK = _V41 | _sizes(5120, 16, 2, 1280, 384, 576) | _layers([0, 0, *[2] * 5, *[1] * 5]) | _dspark(12, 256, noise=2)
_V41_RANK |= {"model_type": "deepseek_v41", "vocab_size": 32768}
_V41_RANK |= {"kv_source_layer_ids": [2, 7], "index_source_layer_ids": [2, 7, 10], "candidate_source_layer_id": 7}
# One table, with a rank's six heads at a sixteenth of their rows.
_V41_RANK |= {
    "engram_layer_ids": [1],
    "engram_n_heads": 2,
    "engram_vocab_size": 10**6,
    "engram_num_embeddings": [6001000],
}

V4_PRESETS = {
    "v4-slice": _PRO_RANK,  # of TP8
    "v4-dspark-slice": _PRO_RANK | _dspark(12, 512, noise=2),
    "v41-slice": _V41_RANK,  # of TP4
}


def is_v4(config: Config) -> bool:
    return config["model_type"].startswith("deepseek_v4")


def v4_config(config: Config, layers: int | None, drafter: bool, tiny: bool) -> Config:
    """A preset's, with its first `layers`. A tiny model keeps the real sizes of one head, and all kinds of layer."""
    if tiny:
        config = config | _sizes(256, 4, 2, 128, 32, 128) | {"vocab_size": 2048, "o_lora_rank": 128, "index_topk": 64}
        if "engram_layer_ids" in config:
            config |= _layers([0, 2, 1, 1]) | {"kv_source_layer_ids": [1, 2], "index_source_layer_ids": [1, 2, 3]}
            config |= {"candidate_source_layer_id": 2, "candidate_topk_blocks": 16, "dspark_n_routed_experts": 8}
            config |= {"engram_vocab_size": 100, "engram_num_embeddings": [1000]}
        else:
            config |= _layers([128, 4, 0]) | {"num_hash_layers": 1}
    count = layers or config["num_hidden_layers"]
    if count > config["num_hidden_layers"]:
        raise ValueError(f"this preset has at most {config['num_hidden_layers']} layers")
    config = config | _layers(config["compress_ratios"][:count])
    if "dspark_block_size" in config:
        config |= _dspark(count, config["dspark_markov_rank"], config["dspark_noise_token_id"])
    if not drafter:
        config = {key: value for key, value in config.items() if not key.startswith("dspark_")}
        config["num_nextn_predict_layers"] = 0
    return config
