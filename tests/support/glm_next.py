"""A tiny GLM-5.3-Flash under its publisher's names, with an MTP layer, and transformers as its oracle."""

import functools
import json

import torch
import transformers
from safetensors.torch import save_file

from support.checkpoints import VOCAB
from support.kimi import Tensors, new_folder

TEXT = {
    "model_type": "glm5_next_text",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "indexer_types": ["full"] * 3,
    "linear_attn_config": {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 0,
    "v_head_dim": 32,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 24,
    "index_kpool": 4,
    "index_kpool_always_select_tail": True,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "rms_norm_eps": 1e-3,  # large, so that it shows where it is used
    "max_position_embeddings": 2560,
    "num_nextn_predict_layers": 1,
    "index_share_for_mtp_iteration": True,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_REAL_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256, "index_head_dim": 128}
_REAL_HEADS |= {"hidden_size": 256, "q_lora_rank": 128, "moe_intermediate_size": 128, "intermediate_size": 256}
_REAL_HEADS |= {"linear_attn_config": TEXT["linear_attn_config"] | {"head_dim": 128}}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 96}
_VISION |= {"projection_intermediate_size": 16}
_PREFIX = "model.language_model"


def _layer(t, c, index):
    layer, hidden = f"{_PREFIX}.layers.{index}", c["hidden_size"]
    drafts = index == c["num_hidden_layers"]
    for norm in ("input_layernorm", "post_attention_layernorm", *("enorm", "hnorm", "shared_head.norm") * drafts):
        t.norm(f"{layer}.{norm}", hidden)
    if drafts:
        t.dense(f"{layer}.eh_proj", hidden, 2 * hidden)
    for part in () if drafts else ("attn", "ffn"):
        t.normal(f"{layer}.hc_{part}_fn", 24, 4 * hidden, deviation=(4 * hidden) ** -0.5)
        t.normal(f"{layer}.hc_{part}_base", 24)
        t.normal(f"{layer}.hc_{part}_scale", 3)

    if not drafts and c["layer_types"][index] == "linear_attention":
        t.kda(f"{layer}.self_attn", hidden, c["linear_attn_config"], (c["linear_attn_config"]["num_heads"],))
    else:
        indexer, dim = f"{layer}.self_attn.indexer", c["index_head_dim"]
        t.mla(f"{layer}.self_attn", c)
        t.indexer(indexer, c, c["index_n_heads"], dim)
        t.normal(f"{indexer}.index_kpool_compress_gate", dim, hidden, deviation=hidden**-0.5)
        t.normal(f"{indexer}.index_kpool_compress_ape", c["index_kpool"], dim)
    if not drafts and c["mlp_layer_types"][index] == "dense":
        t.mlp(f"{layer}.mlp", hidden, c["intermediate_size"])
        return
    t.router(f"{layer}.mlp.gate", c["n_routed_experts"], hidden)
    for module in ("shared_experts", *(f"experts.{expert}" for expert in range(c["n_routed_experts"]))):
        t.mlp(f"{layer}.mlp.{module}", hidden, c["moe_intermediate_size"])


@functools.cache
def folder(real_heads=False, **changes):
    """Written once a process; change nothing in it."""
    path, text, t = new_folder(), TEXT | (_REAL_HEADS if real_heads else {}) | changes, Tensors()
    t.normal(f"{_PREFIX}.embed_tokens.weight", VOCAB, text["hidden_size"])
    t.norm(f"{_PREFIX}.norm", text["hidden_size"])
    t.dense("lm_head", VOCAB, text["hidden_size"])
    t.normal("model.visual.post_layernorm.weight", _VISION["hidden_size"])
    for index in range(text["num_hidden_layers"] + 1):
        _layer(t, text, index)
    save_file(t.stored, path / "model.safetensors", {"format": "pt"})
    config = {"model_type": "glm5_next", "text_config": text, "vision_config": _VISION, "tie_word_embeddings": False}
    (path / "config.json").write_text(json.dumps(config))
    return path


@functools.cache
def oracle():
    model, report = transformers.Glm5NextForConditionalGeneration.from_pretrained(
        folder(), dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert all(".visual." in key for key in report["missing_keys"]), report
    return model.eval()
