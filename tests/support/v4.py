"""Tiny checkpoints of DeepSeek-V4 and V4.1, with the makers' names, keys and number formats, and their oracles."""

import functools
import json
import string
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from support.checkpoints import VOCAB
from support.plain_v4 import PlainModel, engram_primes

_ROOT = tempfile.TemporaryDirectory(prefix="v4-")
WINDOW = 12
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 160,  # two blocks of FP8 scales, the second partial
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 4,
    "o_lora_rank": 96,
    "sliding_window": WINDOW,
    "index_n_heads": 32,  # with few, many scores are exactly 0, and their ties may go either way
    "index_head_dim": 32,
    "index_topk": 10,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 256,
    },
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
}
_V4 = _COMMON | {"model_type": "deepseek_v4", "rms_norm_eps": 1e-6, "num_hash_layers": 1, "num_nextn_predict_layers": 1}
_V4 |= {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "expert_dtype": "fp4"}
_DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 300, "dspark_markov_rank": 16}
_V41 = _COMMON | _DSPARK | {"model_type": "deepseek_v41_text", "rms_norm_eps": 1e-20, "num_nextn_predict_layers": 3}
_V41 |= {"num_hidden_layers": 6, "compress_ratios": [0, 2, 2, 1, 1, 1, 0, 0, 0]}
_V41 |= {"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4]}
_V41 |= {"candidate_source_layer_id": 3, "candidate_block_size": 4, "candidate_topk_blocks": 5}
_V41 |= {"engram_layer_ids": [1, 4], "engram_max_ngram_size": 4, "engram_n_heads": 2, "engram_head_dim": 64}
_V41 |= {"engram_vocab_size": 50, "engram_pad_token_id": 2, "dspark_target_layer_ids": [3, 5]}
_V41 |= {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 2}
MODELS = {"v4": _V4, "v4-dspark": _V4 | _DSPARK | {"dspark_target_layer_ids": [1, 2]}, "v41": _V41}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Tiny(NamedTuple):
    folder: Path
    plain: PlainModel


class _Tensors:
    """Random ones, both as they are stored and in float32."""

    def __init__(self, block):
        self.block = block
        self.generator = torch.Generator().manual_seed(0)
        self.stored = {}
        self.decoded = {}

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def put(self, name, values):
        self.stored[name] = values
        self.decoded[name] = values.float() if values.is_floating_point() else values

    def norm(self, name, size):
        self.put(f"{name}.weight", (1 + 0.2 * self.normal(size)).bfloat16())

    def dense(self, name, rows, columns, deviation=None):
        self.put(f"{name}.weight", (self.normal(rows, columns) * (deviation or columns**-0.5)).bfloat16())

    def _scaled(self, name, stored, values, group, deviation):
        rows, columns = values.shape
        noise = self.normal(-(-rows // group[0]), -(-columns // group[1]))
        exponents = (torch.log2(deviation / values.std()) + 0.5 * noise).round()
        scales = exponents.exp2().repeat_interleave(group[0], 0).repeat_interleave(group[1], 1)
        self.stored[f"{name}.weight"] = stored
        self.stored[f"{name}.scale"] = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
        self.decoded[f"{name}.weight"] = values * scales[:rows, :columns]

    def fp8(self, name, rows, columns, group=None):
        codes = (64 * self.normal(rows, columns)).to(torch.float8_e4m3fn)
        self._scaled(name, codes, codes.float(), group or (self.block,) * 2, 1.0 if group else columns**-0.5)

    def fp4(self, name, rows, columns):
        codes = torch.randint(16, (rows, columns), generator=self.generator)
        pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        self._scaled(name, pairs, _E2M1[codes], (1, 32), columns**-0.5)

    def mixing(self, name, c, kinds):
        count = c.hc_mult if kinds == 1 else (2 + c.hc_mult) * c.hc_mult
        width = c.hc_mult * c.hidden_size
        self.put(f"{name}_fn", self.normal(count, width) * width**-0.5)
        self.put(f"{name}_base", self.normal(count))
        self.put(f"{name}_scale", 1 + 0.2 * self.normal(kinds))


def _layer(t, c, name, experts, hashed=False):
    """Of a layer, all that does not depend on its ratio."""
    hidden, dim, heads = c.hidden_size, c.head_dim, c.num_attention_heads
    for part in ("attn", "ffn"):
        t.mixing(f"{name}.hc_{part}", c, kinds=3)
        t.norm(f"{name}.{part}_norm", hidden)
    t.fp8(f"{name}.attn.wq_a", c.q_lora_rank, hidden)
    t.fp8(f"{name}.attn.wq_b", heads * dim, c.q_lora_rank)
    t.fp8(f"{name}.attn.wkv", dim, hidden)
    t.fp8(f"{name}.attn.wo_a", c.o_groups * c.o_lora_rank, heads * dim // c.o_groups)
    t.fp8(f"{name}.attn.wo_b", hidden, c.o_groups * c.o_lora_rank)
    t.norm(f"{name}.attn.q_norm", c.q_lora_rank)
    t.norm(f"{name}.attn.kv_norm", dim)
    t.put(f"{name}.attn.attn_sink", 1 + t.normal(heads))

    t.dense(f"{name}.ffn.gate", experts, hidden)
    if hashed:
        t.put(f"{name}.ffn.gate.tid2eid", t.normal(c.vocab_size, experts).topk(c.num_experts_per_tok).indices)
    else:
        t.put(f"{name}.ffn.gate.bias", 0.2 * t.normal(experts))
    routed = t.fp8 if getattr(c, "expert_dtype", "fp4") is None else t.fp4
    for mlp, matrix in [("shared_experts", t.fp8), *((f"experts.{expert}", routed) for expert in range(experts))]:
        matrix(f"{name}.ffn.{mlp}.w1", c.moe_intermediate_size, hidden)
        matrix(f"{name}.ffn.{mlp}.w3", c.moe_intermediate_size, hidden)
        matrix(f"{name}.ffn.{mlp}.w2", hidden, c.moe_intermediate_size)


def _compressor(t, c, name, dim, ratio, biased):
    width = dim * (2 if ratio == 4 else 1)
    for matrix in ("wkv", "wgate")[: min(ratio, 2)]:
        t.dense(f"{name}.{matrix}", width, c.hidden_size)
    t.norm(f"{name}.norm", dim)
    if biased:
        t.put(f"{name}.ape", t.normal(ratio, width))


def _indexer(t, c, name):
    t.fp8(f"{name}.wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank)
    t.dense(f"{name}.weights_proj", c.index_n_heads, c.hidden_size)


def _v4_layers(t, c):
    t.mixing("hc_head", c, kinds=1)
    for index, ratio in enumerate(c.compress_ratios[: c.num_hidden_layers]):
        name = f"layers.{index}"
        _layer(t, c, name, c.n_routed_experts, hashed=index < c.num_hash_layers)
        if ratio:
            _compressor(t, c, f"{name}.attn.compressor", c.head_dim, ratio, biased=True)
        if ratio == 4:
            _indexer(t, c, f"{name}.attn.indexer")
            _compressor(t, c, f"{name}.attn.indexer.compressor", c.index_head_dim, ratio, biased=True)


def _v41_layers(t, c):
    for name in ("image_start", "vision.blocks.0.mlp.w1.weight", "aligner.w1.weight"):
        t.put(name, t.normal(4))
    for index, ratio in enumerate(c.compress_ratios[: c.num_hidden_layers]):
        name = f"layers.{index}"
        _layer(t, c, name, c.n_routed_experts)
        t.put(f"{name}.ffn.gate.bias_vl", t.normal(c.n_routed_experts))
        if index in c.kv_source_layer_ids:
            _compressor(t, c, f"{name}.attn.compressor", c.head_dim, ratio, biased=False)
            t.dense(f"{name}.attn.indexer.wk", c.index_head_dim, c.head_dim)
            t.norm(f"{name}.attn.indexer.k_norm", c.index_head_dim)
        if index in c.index_source_layer_ids:
            _indexer(t, c, f"{name}.attn.indexer")
    for index, primes in zip(c.engram_layer_ids, engram_primes(c), strict=True):
        name = f"layers.{index}.engram"
        t.fp8(f"{name}.embed", sum(primes), c.engram_head_dim, group=(1, 32))
        t.fp8(f"{name}.wkv", (c.hc_mult + 1) * c.hidden_size, len(primes) * c.engram_head_dim)
        for factor in "qk":
            t.put(f"{name}.{factor}_weight", (1 + 0.5 * t.normal(c.hc_mult, c.hidden_size)).bfloat16())


def _drafter(t, c, newer):
    hidden = c.hidden_size
    stages = 3 if hasattr(c, "dspark_block_size") else 1
    last = f"mtp.{stages - 1}"
    for stage in range(stages):
        _layer(t, c, f"mtp.{stage}", getattr(c, "dspark_n_routed_experts", c.n_routed_experts))
    t.norm(f"{last}.norm", hidden)
    if not newer:
        t.mixing(f"{last}.hc_head", c, kinds=1)
    if stages == 1:
        for source in "eh":
            t.fp8(f"mtp.0.{source}_proj", hidden, hidden)
            t.norm(f"mtp.0.{source}norm", hidden)
        return
    t.fp8("mtp.0.main_proj", hidden, hidden * len(c.dspark_target_layer_ids))
    t.norm("mtp.0.main_norm", hidden)
    for name in ("embed", "head") if newer else ("markov_w1", "markov_w2"):
        t.dense(f"{last}.markov_head.{name}", c.vocab_size, c.dspark_markov_rank, deviation=0.4)
    t.dense(f"{last}.confidence_head.proj", 1, hidden + c.dspark_markov_rank)


def _write_tokenizer(folder):
    """Returns each id's class: three ids in a row spell one word in three ways."""
    words = [first + second for first in string.ascii_lowercase for second in string.ascii_lowercase]
    tokens = [form for word in words for form in (word, word.upper(), f" {word}\u0301\n")][:VOCAB]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, tokens[0]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return torch.arange(VOCAB) // 3


@functools.cache
def tiny(name, **changes):
    """Written once a process; change nothing in its folder."""
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    newer = name == "v41"
    config = MODELS[name] | changes
    c = SimpleNamespace(**config)
    t = _Tensors(block=32 if newer else 128)
    t.dense("embed", c.vocab_size, c.hidden_size, deviation=1.0)
    t.dense("head", c.vocab_size, c.hidden_size)
    t.norm("norm", c.hidden_size)
    (_v41_layers if newer else _v4_layers)(t, c)
    _drafter(t, c, newer)

    formats = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [t.block] * 2}
    classes = _write_tokenizer(folder)
    if newer:
        config |= {"engram_compressed_vocab_size": int(classes.max()) + 1}
        config |= {"engram_num_embeddings": [sum(primes) for primes in engram_primes(c)]}
        config = {"model_type": "deepseek_v41", "text_config": config, "vision_config": {}}
        formats["expert_dtype"] = "fp4"
    save_file(t.stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": formats, "dtype": "bfloat16"}))
    return Tiny(folder, PlainModel(config, t.decoded, classes))


@functools.cache
def oracle(name):
    """transformers where it has the model, reading the decoded weights under the makers' names."""
    plain = tiny(name).plain
    if plain.newer:
        return plain
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    weights = {key: value.contiguous() for key, value in plain.weights.items() if not key.startswith("mtp.")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()
