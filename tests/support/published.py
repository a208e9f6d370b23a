"""The published models at full size, put together from the sizes that the scripts state.

They hold what decides the tensors and the arithmetic, and no token ids.
"""

from compile_deployments import DEPLOYMENTS
from make_checkpoint import preset_config
from presets_kimi import GLM53_FLASH, K3, K31, KIMI_LINEAR
from presets_v4 import V4_FLASH, V4_FLASH_DSPARK, V4_PRO, V4_PRO_DSPARK, V41_FLASH

from mlaserve.models.families import parse_config


def _stretched(preset, **yarn):
    """A preset's positions, with changes to its YaRN settings."""
    config = preset_config(preset)
    return {"rope_theta": config["rope_theta"], "rope_scaling": config["rope_scaling"] | yarn}


def _deployed(name):
    return DEPLOYMENTS[name][0]


_V2_LITE = preset_config("v2-lite")
_V3 = _deployed("r1-fp8") | _stretched("r1-slice")
_FP8 = _V3["quantization_config"]
_K2_THINKING = _deployed("kimi-k2-thinking") | _stretched("kimi-slice") | {"rms_norm_eps": 1e-5}
_K2 = _K2_THINKING | _stretched("kimi-slice", factor=32.0) | {"max_position_embeddings": 131072}
_K2 |= {"rms_norm_eps": 1e-6, "quantization_config": _FP8}

# V2-Lite's shape under V3's routing, without YaRN.
_MOONLIGHT = _V2_LITE | {"model_type": "deepseek_v3", "vocab_size": 163840, "intermediate_size": 11264}
_MOONLIGHT |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
_MOONLIGHT |= {"routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5}
_MOONLIGHT |= {"rope_theta": 5e4, "rope_scaling": None, "max_position_embeddings": 8192}

_GLM_FLASH = _MOONLIGHT | {"model_type": "glm4_moe_lite", "vocab_size": 154880, "intermediate_size": 10240}
_GLM_FLASH |= {"num_hidden_layers": 47, "num_nextn_predict_layers": 1}
_GLM_FLASH |= {"num_attention_heads": 20, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
_GLM_FLASH |= {"moe_intermediate_size": 1536, "n_shared_experts": 1, "num_experts_per_tok": 4}
_GLM_FLASH |= {"routed_scaling_factor": 1.8, "rope_theta": 1e6, "max_position_embeddings": 202752}

_GLM_52_FP8 = _deployed("glm52-fp8")
_GLM_52 = _GLM_52_FP8 | {"quantization_config": None}
_GLM_5 = _GLM_52 | {"index_topk_freq": 1, "index_share_for_mtp_iteration": False}
_GLM_5 |= {"rope_theta": 1e6, "max_position_embeddings": 202752}

PUBLISHED = {
    "DeepSeek-V2-Lite": _V2_LITE,
    "DeepSeek-V2-Lite-Chat": _V2_LITE,
    "DeepSeek-V3": _V3,
    "DeepSeek-V3.1": _V3 | {"quantization_config": _FP8 | {"scale_fmt": "ue8m0"}},
    "DeepSeek-R1": _V3,
    "DeepSeek-R1-0528-MXFP4-Preview": _deployed("r1-mxfp4") | _stretched("r1-slice"),
    "Kimi-K2-Instruct": _K2,
    "Kimi-K2-Thinking": _K2_THINKING,
    "Kimi-K2.5": {"model_type": "kimi_k25", "text_config": _K2_THINKING | _stretched("kimi-slice", beta_fast=32.0)},
    "Moonlight-16B-A3B-Instruct": _MOONLIGHT,
    "GLM-4.7-Flash": _GLM_FLASH,
    "Hy3-preview": _deployed("hy3"),
    "DeepSeek-V3.2": _deployed("v32-fp8") | _stretched("r1-slice"),
    "GLM-5": _GLM_5,
    "GLM-5.1": _GLM_5,
    "GLM-5.2": _GLM_52,
    "GLM-5.2-FP8": _GLM_52_FP8,
    "Hy4-preview": _deployed("hy4"),
    "DeepSeek-V4-Flash": V4_FLASH,
    "DeepSeek-V4-Flash-0731": V4_FLASH_DSPARK,
    "DeepSeek-V4-Pro": V4_PRO,
    "DeepSeek-V4-Pro-0813": V4_PRO_DSPARK,
    "DeepSeek-V4.1-Flash": V41_FLASH,
    "Kimi-Linear-48B-A3B-Instruct": KIMI_LINEAR,
    "Kimi-K3": K3,
    "Kimi-K3.1-Pro": K31,
    "GLM-5.3-Flash": GLM53_FLASH,
}


def published(name, **changes):
    """The model's `ModelConfig`."""
    return parse_config(PUBLISHED[name] | changes)
