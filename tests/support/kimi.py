"""Tiny checkpoints of Kimi Linear, K3 and K3.1 under their publisher's names, and their oracles."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from support.checkpoints import VOCAB
from support.plain_k3 import PlainK3

_ROOT = tempfile.TemporaryDirectory(prefix="kimi-")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_KDA = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4}
LINEAR = {
    "model_type": "kimi_linear",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "linear_attn_config": _KDA | {"kda_layers": [1, 3], "full_attn_layers": [2]},
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "num_experts": 8,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "moe_intermediate_size": 64,
    "moe_renormalize": True,
    "routed_scaling_factor": 2.446,
    "rms_norm_eps": 1e-5,
    "model_max_length": 2560,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True},
        }
    },
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*lm_head.*"],
}
# The bounds of SiTU are small, so that random values reach them. Blocks begin at a KDA layer and at an MLA layer.
_K3 = LINEAR | {"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5}
_K3 |= {"num_hidden_layers": 4, "attn_res_block_size": 2, "q_lora_rank": 64, "mla_use_output_gate": True}
_K3 |= {"routed_expert_hidden_size": 64, "latent_moe_use_norm": True, "num_shared_experts": 2}
_K3 |= {"moe_intermediate_size": 128, "routed_scaling_factor": 1.0, "quantization_config": _MXFP4}
_K3["linear_attn_config"] = _KDA | {"kda_layers": [1, 2, 4], "full_attn_layers": [3]}
_K3["linear_attn_config"] |= {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
_DSA = {"dsa_layers": [3], "index_topk": 24, "index_num_heads": 32, "index_head_dim": 32}
_DSA |= {"index_rope_dim": 0, "index_k_norm_type": "layernorm"}
MODELS = {"kimi_linear": LINEAR, "kimi_k3": _K3, "kimi_k31": _K3 | {"dsa_config": _DSA}}


class Tiny(NamedTuple):
    folder: Path
    plain: PlainK3


class Tensors:
    """As they are `stored`, and `decoded`. Every weight matters: no norm is 1 and no bias is 0."""

    def __init__(self):
        self.stored, self.decoded = {}, {}
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, name, *shape, deviation=1.0, mean=0.0):
        self.stored[name] = self.decoded[name] = mean + deviation * torch.randn(shape, generator=self.generator)

    def norm(self, module, size):
        self.normal(f"{module}.weight", size, deviation=0.25, mean=1.0)

    def dense(self, module, rows, columns):
        self.normal(f"{module}.weight", rows, columns, deviation=columns**-0.5)

    def mxfp4(self, module, rows, columns):
        codes = torch.randint(16, (rows, columns), generator=self.generator)
        exponents = torch.randint(-6, -3, (rows, columns // 32), generator=self.generator)
        self.stored[f"{module}.weight_packed"] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        self.stored[f"{module}.weight_scale"] = (exponents + 127).to(torch.uint8)
        self.decoded[f"{module}.weight"] = _E2M1[codes] * 2.0 ** exponents.repeat_interleave(32, 1)

    def mlp(self, module, hidden, width, names=("gate_proj", "up_proj", "down_proj"), packed=False):
        for name, shape in zip(names, ((width, hidden), (width, hidden), (hidden, width)), strict=True):
            (self.mxfp4 if packed else self.dense)(f"{module}.{name}", *shape)

    def kda(self, module, hidden, linear, rate_shape):
        heads, dim = linear["num_heads"], linear["head_dim"]
        for name in "qkv":
            self.dense(f"{module}.{name}_proj", heads * dim, hidden)
            self.normal(f"{module}.{name}_conv1d.weight", heads * dim, 1, 4, deviation=0.5)
        if linear.get("use_full_rank_gate"):
            self.dense(f"{module}.g_proj", heads * dim, hidden)
        for name in "f" if linear.get("use_full_rank_gate") else "fg":
            self.dense(f"{module}.{name}_a_proj", dim, hidden)
            self.dense(f"{module}.{name}_b_proj", heads * dim, dim)
        self.dense(f"{module}.b_proj", heads, hidden)
        self.normal(f"{module}.A_log", *rate_shape, deviation=0.4)
        self.normal(f"{module}.dt_bias", heads * dim, deviation=2.0, mean=-4.0)  # some remember hundreds of tokens
        self.norm(f"{module}.o_norm", dim)
        self.dense(f"{module}.o_proj", hidden, heads * dim)

    def mla(self, module, c):
        hidden, heads, latent = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
        queries = heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"])
        if c["q_lora_rank"]:
            self.dense(f"{module}.q_a_proj", c["q_lora_rank"], hidden)
            self.norm(f"{module}.q_a_layernorm", c["q_lora_rank"])
        self.dense(
            f"{module}.q_b_proj" if c["q_lora_rank"] else f"{module}.q_proj", queries, c["q_lora_rank"] or hidden
        )
        self.dense(f"{module}.kv_a_proj_with_mqa", latent + c["qk_rope_head_dim"], hidden)
        self.norm(f"{module}.kv_a_layernorm", latent)
        self.dense(f"{module}.kv_b_proj", heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), latent)
        self.dense(f"{module}.o_proj", hidden, heads * c["v_head_dim"])
        if c.get("mla_use_output_gate"):
            self.dense(f"{module}.g_proj", heads * c["v_head_dim"], hidden)

    def indexer(self, module, c, heads, dim):
        self.dense(f"{module}.wq_b", heads * dim, c["q_lora_rank"])
        self.dense(f"{module}.wk", dim, c["hidden_size"])
        self.dense(f"{module}.weights_proj", heads, c["hidden_size"])
        self.norm(f"{module}.k_norm", dim)
        self.normal(f"{module}.k_norm.bias", dim, deviation=0.2)

    def router(self, module, experts, hidden):
        self.dense(module, experts, hidden)
        self.normal(f"{module}.e_score_correction_bias", experts, deviation=0.2)

    def attention_residual(self, prefix, hidden):
        self.norm(f"{prefix}_res_norm", hidden)
        self.dense(f"{prefix}_res_proj", 1, hidden)


def _layer(t, c, index):
    layer, hidden, linear = f"model.layers.{index}", c["hidden_size"], c["linear_attn_config"]
    t.norm(f"{layer}.input_layernorm", hidden)
    t.norm(f"{layer}.post_attention_layernorm", hidden)
    if "attn_res_block_size" in c:
        t.attention_residual(f"{layer}.self_attention", hidden)
        t.attention_residual(f"{layer}.mlp", hidden)
    if index + 1 in linear["kda_layers"]:
        rate_shape = (128,) if linear.get("use_full_rank_gate") else (1, 1, linear["num_heads"], 1)
        t.kda(f"{layer}.self_attn", hidden, linear, rate_shape)
    else:
        t.mla(f"{layer}.self_attn", c)
        if dsa := c.get("dsa_config"):
            t.indexer(f"{layer}.self_attn.indexer", c, dsa["index_num_heads"], dsa["index_head_dim"])
    if index < c["first_k_dense_replace"]:
        t.mlp(f"{layer}.mlp", hidden, c["intermediate_size"])
        return

    moe, width = f"{layer}.block_sparse_moe", c["moe_intermediate_size"]
    t.router(f"{moe}.gate", c["num_experts"], hidden)
    t.mlp(f"{moe}.shared_experts", hidden, c["num_shared_experts"] * width)
    if latent := c.get("routed_expert_hidden_size"):
        t.dense(f"{moe}.routed_expert_down_proj", latent, hidden)
        t.norm(f"{moe}.routed_expert_norm", latent)
        t.dense(f"{moe}.routed_expert_up_proj", hidden, latent)
    for expert in range(c["num_experts"]):
        t.mlp(f"{moe}.experts.{expert}", latent or hidden, width, ("w1", "w3", "w2"), "quantization_config" in c)


def new_folder():
    return Path(tempfile.mkdtemp(dir=_ROOT.name))


@functools.cache
def tiny(name, **changes):
    """Written once a process; change nothing in its folder."""
    folder, config, t = new_folder(), MODELS[name] | changes, Tensors()
    t.normal("model.embed_tokens.weight", VOCAB, config["hidden_size"])
    t.dense("lm_head", VOCAB, config["hidden_size"])
    t.norm("model.norm", config["hidden_size"])
    if "attn_res_block_size" in config:
        t.attention_residual("model.output_attn", config["hidden_size"])
    for index in range(config["num_hidden_layers"]):
        _layer(t, config, index)

    stored, written = t.stored, config
    if name != "kimi_linear":
        stored = {f"language_model.{key}": value for key, value in stored.items()}
        stored["vision_tower.patch_embed.proj.weight"] = torch.ones(2)
        written = {"model_type": name, "text_config": config, "vision_config": {}}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(written))
    return Tiny(folder, PlainK3(config, t.decoded))


@functools.cache
def oracle(name):
    """transformers where it has the model, reading the same files."""
    folder, plain = tiny(name)
    if name != "kimi_linear":
        return plain
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()
