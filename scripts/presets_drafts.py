"""The sizes of Kimi's published draft checkpoints, as their config.json has them. docs/models.md names the sources."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_KIMI = {"hidden_size": 7168, "vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64}
_KIMI |= {"rope_theta": 5e4, "rms_norm_eps": 1e-5, "num_hidden_layers": 1}
_MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_TAPS = "eagle_aux_hidden_state_layer_ids"

DRAFTERS: dict[str, Config] = {
    "eagle3-llama": _KIMI  # lightseekorg/kimi-k2.5-eagle3
    | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "head_dim": 128, "rms_norm_eps": 1e-6}
    | {"intermediate_size": 12288, "rope_scaling": _YARN, "max_position_embeddings": 262144},
    "eagle3-mla": _KIMI  # lightseekorg/kimi-k2.6-eagle3.1-mla
    | _MLA
    | {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "kimi_k2", "intermediate_size": 18432}
    | {"rope_scaling": _YARN | {"beta_fast": 1.0}, "eagle_config": {_TAPS: [1, 29, 57]}}
    | {"fc_norm": True, "norm_output": True},
    "dspark": _KIMI  # Inferact/Kimi-K3-DSpark
    | _MLA
    | {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark", "intermediate_size": 14336}
    | {"num_hidden_layers": 5, "target_layer_ids": [2, 23, 47, 71, 89], "mask_token_id": 163837, "markov_rank": 256}
    | {"rope_parameters": _YARN | {"factor": 32.0, "original_max_position_embeddings": 32768}}
    | {"max_position_embeddings": 2**20},
}


def sliced(name: str, model: Config) -> Config:
    """For a slice of a model: the share of the drafter that the same rank holds, with its taps spread as widely.

    Only the projection of the taps stays whole.
    """
    config = DRAFTERS[name]
    ranks = config["vocab_size"] // model["vocab_size"]
    heads = max(config["num_attention_heads"] // ranks, 2)
    config = config | {key: model[key] for key in ("hidden_size", "vocab_size")}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    config |= {"intermediate_size": max(config["intermediate_size"] // ranks // 128, 1) * 128}
    last = model["num_hidden_layers"] - 1
    if "target_layer_ids" in config:
        return config | {"target_layer_ids": sorted({last * i // 4 for i in range(5)}), "mask_token_id": 2}
    return config | {"eagle_config": {_TAPS: sorted({0, last // 2, last})}}


def write_drafter(folder: Path, config: Config) -> str:
    """Its config.json alone, for `--load-format dummy`. Returns the folder."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
