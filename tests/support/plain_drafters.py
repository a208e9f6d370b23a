"""Tiny draft checkpoints in their publishers' layouts, and plain float32 drafters that keep nothing between calls."""

import functools
import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from support import kimi
from support.stock import stock

_ROOT = tempfile.TemporaryDirectory(prefix="drafters-")
LAYERS = 4  # of the model
_YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0}
_LLAMA = {"model_type": "llama", "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 16}
_MLA = {"num_attention_heads": 8, "q_lora_rank": 48, "kv_lora_rank": 32}
_MLA |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 16}
_DSPARK = _MLA | {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark", "num_hidden_layers": 2}
_DSPARK |= {"target_layer_ids": [0, 1, 3], "num_target_layers": 3, "mask_token_id": 9, "markov_rank": 16}
_TAPS = "eagle_aux_hidden_state_layer_ids"

# Each has the keys and tensors of the published ones beside it, in small sizes.
KINDS = {
    "llama": _LLAMA  # lightseekorg/kimi-k2.5-eagle3, with the smaller vocabulary that SpecForge's have
    | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 101, "eagle_config": {_TAPS: [0, 1, 3]}}
    | {"rope_scaling": _YARN | {"type": "yarn", "mscale_all_dim": 1.0}},
    "mla": _MLA  # lightseekorg/kimi-k2.6-eagle3.1-mla
    | {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "kimi_k2", "eagle_config": {_TAPS: [0, 1, 2]}}
    | {"fc_norm": True, "norm_output": True, "rope_scaling": _YARN | {"type": "yarn", "mscale_all_dim": 1.0}},
    "speculators": _LLAMA | {"num_key_value_heads": 12, _TAPS: [0, 2]},
    "dspark": _DSPARK  # Inferact/Kimi-K3-DSpark
    | {"rope_parameters": _YARN | {"rope_type": "yarn", "mscale_all_dim": 1.0}},
    "dspark-causal": _DSPARK  # Inferact/Kimi-K3.1-Pro-DSpark-preview
    | {"dflash_config": {"causal": True}, "full_attention_causal": True, "block_size": 5}
    | {"rope_parameters": _YARN | {"rope_type": "yarn", "mscale_all_dim": 0.0, "attn_factor": 0.83}},
}
_OWN_VOCABULARY = {"llama": ["lm_head"], "mla": ["embed_tokens", "lm_head"], "speculators": []}


class Target(NamedTuple):
    embedding: torch.Tensor
    head: torch.Tensor
    states: object  # from tokens to the residual stream before each layer, and after the last


def target_of(model):
    """Of transformers' model."""

    def states(tokens):
        seen = []
        parts = [*model.model.layers, model.model.norm]
        hooks = [part.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])) for part in parts]
        model.model(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return seen

    return Target(model.model.embed_tokens.weight, model.lm_head.weight, states)


def target_of_k3(plain):
    def states(tokens):
        plain(torch.tensor([tokens]))
        return plain.sums

    return Target(plain.weights["model.embed_tokens.weight"], plain.weights["lm_head.weight"], states)


class PlainDrafter:
    """It draws each weight when it first needs it, so its `tensors` are the checkpoint."""

    def __init__(self, kind, target, seed=0, **changes):
        self.kind, self.target, self.tensors = kind, target, {}
        self.vocabulary, self.hidden = target.embedding.shape
        sizes = {"hidden_size": self.hidden, "vocab_size": self.vocabulary, "intermediate_size": 112}
        # So large an epsilon shows wherever another one is used.
        self.c = sizes | {"num_hidden_layers": 1, "rms_norm_eps": 0.05, "rope_theta": 500.0} | KINDS[kind] | changes
        self.generator = torch.Generator().manual_seed(seed)

    def weight(self, name, *shape):
        if name not in self.tensors:
            noise = torch.randn(*shape, generator=self.generator)
            self.tensors[name] = 1 + 0.2 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        return self.tensors[name]

    def linear(self, module, x, rows):
        return x @ self.weight(f"{module}.weight", rows, x.shape[-1]).T

    def norm(self, module, x):
        return F.rms_norm(x, x.shape[-1:], self.weight(f"{module}.weight", x.shape[-1]), self.c["rms_norm_eps"])

    def rotated(self, x, pairs):
        """[tokens, heads, dim] from position 0. `pairs` splits it into each pair's elements. And the gain on scores."""
        dim, theta = x.shape[2], self.c["rope_theta"]
        frequencies = theta ** (-torch.arange(0, dim, 2) / dim)
        size = gain = 1.0
        if yarn := self.c.get("rope_scaling") or self.c.get("rope_parameters"):
            span = yarn["original_max_position_embeddings"]
            fast, slow = (dim * math.log(span / (2 * math.pi * n)) / (2 * math.log(theta)) for n in (32, 1))
            fast, slow = max(math.floor(fast), 0), math.ceil(slow)
            stretched = ((torch.arange(dim // 2) - fast) / (slow - fast)).clamp(0, 1)
            frequencies = frequencies * (1 - stretched + stretched / yarn["factor"])
            own, gain = (1 + 0.1 * yarn[key] * math.log(yarn["factor"]) for key in ("mscale", "mscale_all_dim"))
            size = own / gain * yarn.get("attn_factor", 1.0)
        turned = torch.complex(*pairs(x)) * torch.polar(
            torch.tensor(size), torch.arange(len(x))[:, None, None] * frequencies
        )
        return torch.cat([turned.real, turned.imag], 2), gain**2

    def attention(self, module, x, seen):
        c, heads = self.c, self.c["num_attention_heads"]

        def by_head(name, x, count, dim):
            return self.linear(f"{module}.{name}", x, count * dim).unflatten(1, (count, dim))

        if "kv_lora_rank" in c:
            nope, rope, rank = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["kv_lora_rank"]
            low = self.norm(f"{module}.q_a_layernorm", self.linear(f"{module}.q_a_proj", x, c["q_lora_rank"]))
            query, query_rope = by_head("q_b_proj", low, heads, nope + rope).split([nope, rope], 2)
            latent, key_rope = by_head("kv_a_proj_with_mqa", x, 1, rank + rope).split([rank, rope], 2)
            latent = self.norm(f"{module}.kv_a_layernorm", latent[:, 0])
            key, value = by_head("kv_b_proj", latent, heads, nope + c["v_head_dim"]).tensor_split([nope], 2)
            (query_rope, gain), (key_rope, _) = (
                self.rotated(part, lambda v: (v[..., ::2], v[..., 1::2])) for part in (query_rope, key_rope)
            )
            query, key = torch.cat([query, query_rope], 2), torch.cat([key, key_rope.expand(-1, heads, -1)], 2)
        else:
            dim, kv_heads, gain = c["head_dim"], c["num_key_value_heads"], 1.0
            query, _ = self.rotated(by_head("q_proj", x, heads, dim), lambda v: v.chunk(2, 2))
            key, _ = self.rotated(by_head("k_proj", x, kv_heads, dim), lambda v: v.chunk(2, 2))
            value = by_head("v_proj", x, kv_heads, dim)
            key, value = (part.repeat_interleave(heads // kv_heads, 1) for part in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) * gain / math.sqrt(query.shape[2])
        mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -math.inf).softmax(2), value)
        return self.linear(f"{module}.o_proj", mixed.flatten(1), self.hidden)

    def after_mlp(self, layer, stream):
        x = self.norm(f"{layer}.post_attention_layernorm", stream)
        gate, up = (self.linear(f"{layer}.mlp.{name}_proj", x, self.c["intermediate_size"]) for name in ("gate", "up"))
        return stream + self.linear(f"{layer}.mlp.down_proj", F.silu(gate) * up, self.hidden)

    @torch.inference_mode()
    def logits(self, tokens, count):
        """[count, vocabulary] of the greedy drafts that follow `tokens`. Tokens that it cannot draft get -inf."""
        states = self.target.states(tokens[:-1])
        return torch.stack((self.dspark if "dspark" in self.kind else self.eagle3)(list(tokens), states, count))

    def eagle3(self, tokens, states, count):
        c, own, layer = self.c, _OWN_VOCABULARY[self.kind], "midlayer" if self.kind == "llama" else "layers.0"
        taps = [states[i] for i in c[_TAPS]] if _TAPS in c else [states[i + 1] for i in c["eagle_config"][_TAPS]]
        if c.get("fc_norm"):
            taps = [self.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        features = self.linear("fc", torch.cat(taps, 1), self.hidden)
        ids = torch.arange(self.vocabulary)
        if size := c.get("draft_vocab_size"):
            ids = torch.arange(size) * 3 + torch.arange(size) % 2  # which holds 4 and 6
            self.tensors |= {"d2t": ids - torch.arange(size), "t2d": torch.isin(torch.arange(self.vocabulary), ids)}
        table = self.weight("embed_tokens.weight", self.vocabulary, self.hidden) if "embed_tokens" in own else None
        table = self.target.embedding if table is None else table

        logits = []
        for _ in range(count):
            normed = self.norm(f"{layer}.hidden_norm", features)
            x = torch.cat([self.norm(f"{layer}.input_layernorm", table[tokens[1:]]), normed], 1)
            attended = self.attention(f"{layer}.self_attn", x, torch.ones(len(x), len(x), dtype=torch.bool).tril())
            out = self.after_mlp(layer, (normed if self.kind == "speculators" else features) + attended)[-1]
            last = self.norm("norm", out)
            scores = self.linear("lm_head", last, len(ids)) if "lm_head" in own else self.target.head @ last
            logits.append(torch.full((self.vocabulary,), -math.inf).index_put((ids,), scores))
            tokens.append(int(logits[-1].argmax()))
            features = torch.cat([features, (last if c.get("norm_output") else out)[None]])
        return logits

    def dspark(self, tokens, states, count):
        c = self.c
        taps = torch.cat([states[index + 1] for index in c["target_layer_ids"]], 1)
        context = self.norm("context_norm", self.linear("context_proj", taps, self.hidden))
        stream = self.target.embedding[[tokens[-1], *[c["mask_token_id"]] * (count - 1)]]
        seen = torch.ones(len(context) + count, len(context) + count, dtype=torch.bool)
        for layer in (f"layers.{index}" for index in range(c["num_hidden_layers"])):
            x = torch.cat([context, self.norm(f"{layer}.input_layernorm", stream)])
            attended = self.attention(f"{layer}.self_attn", x, seen.tril() if "dflash_config" in c else seen)
            stream = self.after_mlp(layer, stream + attended[-count:])
        for unread, shape in (("embed_tokens.weight", self.target.embedding.shape), ("confidence_head.proj.bias", [1])):
            self.weight(unread, *shape)

        logits, previous = [], tokens[-1]
        for row in self.norm("final_norm", stream) @ self.target.head.T:
            embedded = self.weight("markov_head.markov_w1.weight", self.vocabulary, c["markov_rank"])[previous]
            logits.append(row + self.linear("markov_head.markov_w2", embedded, self.vocabulary))
            previous = int(logits[-1].argmax())
        return logits

    def save(self):
        self.logits([2, 3], 1)
        folder, config = Path(tempfile.mkdtemp(dir=_ROOT.name)), self.c
        if self.kind == "speculators":
            layer = {key: value for key, value in config.items() if key != _TAPS}
            config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", _TAPS: config[_TAPS]}
            config |= {"transformer_layer_config": layer, "speculators_config": {"algorithm": "eagle3"}}
        (folder / "config.json").write_text(json.dumps(config))
        save_file({name: tensor.clone() for name, tensor in self.tensors.items()}, folder / "model.safetensors")
        return folder


class Pair(NamedTuple):
    folder: Path
    model: torch.nn.Module
    draft_folder: Path
    drafter: PlainDrafter

    def flags(self, drafts=3):
        return {"speculative_model": str(self.draft_folder), "num_speculative_tokens": drafts}


@functools.cache
def pair(kind, seed=0):
    """A tiny drafter, and a Kimi-K2 or the K3 that follows its name, as in "dspark@kimi_k3". Change neither folder."""
    kind, _, k3 = kind.partition("@")
    folder, model = kimi.tiny(k3) if k3 else stock("kimi_k2", num_hidden_layers=LAYERS)
    drafter = PlainDrafter(kind, (target_of_k3 if k3 else target_of)(model), seed)
    return Pair(folder, model, drafter.save(), drafter)
