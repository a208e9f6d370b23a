"""transformers' DeepSeek-V3 with what training adds: an MTP layer, a hint head and expert balancing."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer, DeepseekV3RMSNorm

from testmodel.data import NOUNS

# Every matrix reads a multiple of 128 channels, and an eighth of an MLP is still a whole quantization group.
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def dense_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Every expert on every token, weighted by zero where it was not chosen: static shapes and no host sync."""
    shares = weights.new_zeros(len(hidden), experts.num_experts).scatter(1, chosen, weights)
    gate, up = (F.linear(hidden, half.flatten(0, 1)) for half in experts.gate_up_proj.chunk(2, 1))
    inner = (F.silu(gate) * up).unflatten(1, (experts.num_experts, -1)) * shares[..., None].to(up.dtype)
    return F.linear(inner.flatten(1), experts.down_proj.transpose(0, 1).flatten(1))


class DraftLayer(DeepseekV3DecoderLayer):
    """Its tensors have the names of a checkpoint's MTP layer."""

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__(config, config.num_hidden_layers)
        self.enorm, self.hnorm, norm = (DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.shared_head = nn.ModuleDict({"norm": norm})

    def step(self, body: Any, hidden: Tensor, next_tokens: Tensor) -> Tensor:
        """From the normed states at i and the tokens at i+1, [batch, length], the normed states that predict i+2."""
        mixed = self.eh_proj(torch.cat([self.enorm(body.embed_tokens(next_tokens)), self.hnorm(hidden)], -1))
        return self.shared_head["norm"](self(mixed.float(), position_embeddings=rotation(body, hidden)))


def rotation(body: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    return body.rotary_emb(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])


class Trainee(nn.Module):
    """Its layers get no mask, which under SDPA means a causal one."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        config = DeepseekV3Config(**CONFIG, vocab_size=vocab_size)
        self.main: Any = DeepseekV3ForCausalLM._from_config(config, attn_implementation="sdpa")
        self.draft = DraftLayer(self.main.config)
        # A look-up needs one layer to mark each word with its sentence's subject and another to match the marks.
        # Neither pays before the other exists, so this head, dropped after training, asks for the first directly.
        self.hint = nn.Linear(config.hidden_size, len(NOUNS), bias=False)
        self.balance_rate = 0.0
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                gain = 0.2 if any(part in name for part in ("o_proj", "down_proj", "lm_head", "hint")) else 1.0
                nn.init.normal_(weight, std=1.0 if "embed" in name else gain * weight.shape[-1] ** -0.5)
        for layer in (*self.main.model.layers[config.first_k_dense_replace :], self.draft):
            layer.mlp.experts.forward = partial(dense_experts, layer.mlp.experts)
            layer.mlp.gate.forward = torch.autocast("cuda", enabled=False)(layer.mlp.gate.forward)  # as it is served
            layer.mlp.gate.register_forward_hook(self._balance)

    @torch.no_grad()
    def _balance(self, router: Any, _: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        """DeepSeek's rule: nudge each expert's selection bias against its load."""
        load = torch.zeros_like(output[0]).scatter_(1, output[2], 1.0).sum(0, dtype=torch.float32)
        router.e_score_correction_bias += self.balance_rate * (load.mean() - load).sign()

    def forward(self, batch: Tensor) -> Tensor:
        """The losses of the next token, the draft and the hint, for one item of `Batches`."""
        tokens, labels, nouns = batch
        body = self.main.model
        states = [body.embed_tokens(tokens[:, :-1])]
        angles = rotation(body, states[0])
        for layer in body.layers:
            states.append(layer(states[-1], position_embeddings=angles))
        hidden = body.norm(states[-1])
        drafted = self.draft.step(body, hidden[:, :-1], tokens[:, 1:-1])
        pairs = (
            (self.main.lm_head(hidden), labels[:, 1:]),
            (self.main.lm_head(drafted), labels[:, 2:]),
            (self.hint(states[1]), nouns[:, :-1]),
        )
        return torch.stack(
            [F.cross_entropy(logits.flatten(0, 1).float(), wanted.flatten()) for logits, wanted in pairs]
        )

    def checkpoint(self) -> dict[str, Tensor]:
        """The publisher's names and types: one matrix for each expert, and copies of the embedding and the head."""
        state = self.main.state_dict()
        draft = f"model.layers.{self.main.config.num_hidden_layers}."
        state |= {draft + name: tensor for name, tensor in self.draft.state_dict().items()}
        state[f"{draft}embed_tokens.weight"] = state["model.embed_tokens.weight"]
        state[f"{draft}shared_head.head.weight"] = state["lm_head.weight"]
        for prefix in [name.removesuffix("gate_up_proj") for name in state if name.endswith("gate_up_proj")]:
            gate, up = state.pop(f"{prefix}gate_up_proj").chunk(2, 1)
            for part, stack in {"gate": gate, "up": up, "down": state.pop(f"{prefix}down_proj")}.items():
                state |= {f"{prefix}{expert}.{part}_proj.weight": matrix for expert, matrix in enumerate(stack)}
        return {
            name: tensor.to("cpu", torch.float32 if name.endswith("bias") else torch.bfloat16, copy=True)
            for name, tensor in state.items()
        }
