"""Tiny checkpoints written by transformers, and transformers as the oracle for them."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB = 331  # a prime, so that no rank count divides it
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 64,
}
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 12,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 2560,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
MLA = {
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
V3 = MLA | {"q_lora_rank": 64, "first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale": 1.0}}
V2 = MLA | {"first_k_dense_replace": 1, "rope_parameters": YARN, "n_shared_experts": 2}
# With few index heads many scores are exactly 0, and transformers breaks those ties at will.
SPARSE = MLA | {"q_lora_rank": 64, "index_n_heads": 32, "index_head_dim": 32, "index_topk": 24}
SHARING = SPARSE | {"qk_nope_head_dim": 48, "v_head_dim": 64, "indexer_types": ["full", "shared", "full"]}

# name: (transformers' model type, settings)
MODELS = {
    "deepseek_v2_lite": ("deepseek_v2", V2 | {"q_lora_rank": None}),
    "deepseek_v2": (
        "deepseek_v2",
        V2
        | {"q_lora_rank": 48, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        | {"routed_scaling_factor": 3.0},
    ),
    "deepseek_v3": ("deepseek_v3", V3 | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}),
    "moonlight": (
        "deepseek_v3",
        MLA | {"q_lora_rank": None, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    ),
    "kimi_k2": ("deepseek_v3", V3 | {"n_routed_experts": 12, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        MLA | {"q_lora_rank": 48, "num_attention_heads": 20, "qk_nope_head_dim": 48, "v_head_dim": 64},
    ),
    "deepseek_v32": ("deepseek_v32", V3 | SPARSE | {"n_group": 2, "topk_group": 1}),
    "glm_moe_dsa": ("glm_moe_dsa", SHARING | {"first_k_dense_replace": 1}),
    "hy_v4": ("hy_v4", SHARING | {"swiglu_limit": 1.0, "pad_token_id": None}),
    "hy_v3": ("hy_v3", {"num_key_value_heads": 2, "head_dim": 32, "num_experts": 10, "moe_intermediate_size": 64}),
    "granitemoe": (
        "granitemoe",
        {"num_key_value_heads": 3, "num_attention_heads": 6, "num_local_experts": 8, "tie_word_embeddings": True}
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 9.0},
    ),
}
_HY4_NAMES = {
    r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
    r"hc_pre\.hc_head": "hc_head",
    r"(mlp|shared_experts)\.linear_gate": r"\1.gate_proj",
}


def build_model(name, seed=0, **changes):
    """A random model in float32 whose every weight matters: no norm is 1 and no bias is 0."""
    model_type, settings = MODELS[name]
    settings = COMMON | settings | changes
    settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
    if "indexer_types" in settings:
        settings["indexer_types"] = settings["indexer_types"][: settings["num_hidden_layers"]]
    if name == "hy_v4" and not hasattr(transformers.models.hy_v4.modeling_hy_v4, "apply_rotary_pos_emb_interleave"):
        settings |= {"rope_interleave": False, "indexer_rope_interleave": False}  # as early releases rotate it
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if "bias" in key:
            tensor.normal_(0, 0.2, generator=generator)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            tensor.normal_(0, 1.0 if "embed" in key else tensor.shape[-1] ** -0.5, generator=generator)
    return model.eval()


def save(model, folder: Path):
    """Under the publisher's names. transformers reads Hy4's rightly, but misplaces them when it writes."""
    model.save_pretrained(folder)
    if model.config.model_type == "hy_v4":
        tensors = load_file(folder / "model.safetensors")
        for wrong, right in _HY4_NAMES.items():
            tensors = {re.sub(wrong, right, name): tensor.clone() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_checkpoint(folder: Path, name, seed=0, **changes):
    """Save the model `name` without a tokenizer, and return it."""
    model = build_model(name, seed, **changes)
    save(model, folder)
    if name == "kimi_k2":  # transformers has no class of its own for it
        edit_config(folder, model_type="kimi_k2")
    return model


def edit_config(folder: Path, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.inference_mode()
def oracle_logprobs(model, tokens):
    """[len(tokens), vocabulary]: row i is the distribution of the token after tokens[i]."""
    ids = torch.tensor([tokens], device=model.device)
    return model(ids, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def errors_against(model, replies):
    """The absolute error of every logprob in `replies`, against transformers fed the same tokens."""
    errors = []
    for reply in replies:
        assert reply.finish in ("stop", "length"), reply.error
        tokens = reply.prompt + reply.tokens
        expected = oracle_logprobs(model, tokens[:-1]).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        assert len(reply.values) == (len(expected) if reply.prompt_logprobs is not None else len(reply.tokens))
        errors.append((reply.values - expected[-len(reply.values) :]).abs())
    return torch.cat(errors)
