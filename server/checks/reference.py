"""A plain float32 model that reads one matrix at a time, straight from the checkpoint.

It shares no arithmetic with the served model. It reads config.json anew and decodes the formats itself, and its
attention is transformers'. Activations are [2, tokens, width]: an exact copy, and a rough one that is rounded
wherever the deployment rounds. How far the two drift apart says what error to expect from these very weights.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from mlaserve.kernels.types import Routing
from mlaserve.models.checkpoint import Checkpoint, draw_tensor
from mlaserve.models.config import ModelConfig
from mlaserve.models.files import read_json
from mlaserve.models.loader import expected_tensors
from mlaserve.server.config import EngineConfig

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_MANTISSA_BITS = {"fp8": 3, "mxfp4": 1}
_CACHED = ("kv_a_proj_with_mqa", "k_proj", "v_proj")


class Weights:
    """Of the served model's description, this takes only the names of tensors, and random ones from the same source."""

    def __init__(self, config: EngineConfig, folder: Path, spec: ModelConfig, device: torch.device) -> None:
        self.device, self.names, dummy = device, spec.names, config.load_format == "dummy"
        self._random = expected_tensors(spec, config.num_speculative_tokens > 0) if dummy else {}
        self._stored = {} if dummy else Checkpoint(folder, spec.names.prefix, spec.names.foreign).headers

    def __contains__(self, name: str) -> bool:
        return name in self._random or name in self._stored

    def __getitem__(self, name: str) -> Tensor:
        if name in self._random:
            return draw_tensor(self._random[name], self.device)
        with safe_open(self._stored[name].path, "pt") as file:
            return file.get_tensor(self.names.prefix + name).to(self.device)

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self or f"{module}.weight_packed" in self

    def matrix(self, module: str) -> tuple[Tensor, str]:
        """In float32, and the name of its format."""
        if f"{module}.weight_packed" in self:
            shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=self.device)
            levels = (self[f"{module}.weight_packed"][..., None] >> shifts & 15).flatten(1) - 8
            return levels * self[f"{module}.weight_scale"].float().repeat_interleave(32, 1), "int4"
        stored = self[f"{module}.weight"]
        if stored.dtype == torch.uint8:
            codes = torch.stack([stored % 16, stored // 16], 2).flatten(1).int()
            scales = (self[f"{module}.weight_scale"].int() << 23).view(torch.float32)  # the byte is an exponent
            return torch.tensor(_FP4, device=self.device)[codes] * scales.repeat_interleave(32, 1), "mxfp4"
        if stored.dtype != torch.float8_e4m3fn:
            return stored.float(), "dense"
        if f"{module}.weight_scale_inv" not in self:
            return stored.float() * self[f"{module}.weight_scale"].float().view(-1, 1), "fp8"
        scales = self[f"{module}.weight_scale_inv"].float().repeat_interleave(128, 0).repeat_interleave(128, 1)
        return stored.float() * scales[: stored.shape[0], : stored.shape[1]], "fp8"


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class Reference:
    """`rounded_formats` are those whose products round their activations too."""

    def __init__(
        self, config: EngineConfig, folder: Path, weights: Weights, dtype: torch.dtype, rounded_formats: set[str]
    ) -> None:
        self.weights, self.names, self.dtype, self.rounded_formats = weights, weights.names, dtype, rounded_formats
        self.fp8_cache = config.kv_cache_dtype == "fp8"
        self.values = values = _text_settings(read_json(folder / "config.json"), config.hf_overrides)
        family = "deepseek_v3" if values["model_type"].startswith("kimi") else values["model_type"]
        self.routing = _routing(values, family)
        unread = ("model_type", "quantization_config", "auto_map", "architectures")
        self._settings = transformers.AutoConfig.for_model(
            family, **{key: value for key, value in values.items() if key not in unread}, attn_implementation="sdpa"
        )
        code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        prefix = type(self._settings).__name__.removesuffix("Config")
        self._attention = getattr(code, f"{prefix}Attention")
        self._rotary = getattr(code, f"{prefix}RotaryEmbedding")(self._settings).to(weights.device)

    def embed(self, ids: Tensor) -> Tensor:
        """After a fault, the served model samples an id below zero, which has no embedding."""
        rows = self.weights["model.embed_tokens.weight"][ids].float().masked_fill(ids[:, None] < 0, 0.0)
        return rows * self.values.get("embedding_multiplier", 1.0)

    def add(self, stream: Tensor, update: Tensor) -> Tensor:
        return stream + self.values.get("residual_multiplier", 1.0) * update

    def norm(self, module: str, x: Tensor, eps: float | None = None) -> Tensor:
        size = (x.square().mean(-1, keepdim=True) + (eps or self.values["rms_norm_eps"])).sqrt()
        return x / size * self.weights[f"{module}.weight"].float()

    def linear(self, module: str, x: Tensor) -> Tensor:
        matrix, kind = self.weights.matrix(module)
        out = self._product(x, matrix, "dense" if module.endswith("kv_b_proj") else kind)
        return self._rough(out, _MANTISSA_BITS["fp8"]) if self.fp8_cache and module.endswith(_CACHED) else out

    def head(self, x: Tensor) -> Tensor:
        module = "lm_head" if self.weights.has_matrix("lm_head") else "model.embed_tokens"
        return self.linear(module, x) / self.values.get("logits_scaling", 1.0)

    def attention(self, layer: str, x: Tensor) -> Tensor:
        """Causal, over a whole sequence."""
        with torch.device("meta"):
            attention = self._attention(self._settings, layer_idx=0)
        for name, part in list(attention.named_children()):
            setattr(attention, name, self._stand_for(part, f"{layer}.self_attn.{name}"))
        angles = self._rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        return attention.eval()(hidden_states=x, position_embeddings=angles, attention_mask=None)[0]

    def mlp(self, module: str, x: Tensor) -> Tensor:
        hidden = F.silu(self.linear(f"{module}.gate_proj", x)) * self.linear(f"{module}.up_proj", x)
        return self.linear(f"{module}.down_proj", hidden)

    def scores(self, layer: str, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each expert's score for each of [tokens, hidden], and the bias on the selection."""
        logits = x @ self.weights[f"{layer}.{self.names.router}.weight"].float().T
        bias = self.weights[name].float() if (name := f"{layer}.{self.names.router_bias}") in self.weights else None
        return logits.softmax(1) if self.routing.scoring == "softmax" else logits.sigmoid(), bias

    def shares(self, scores: Tensor, ids: Tensor) -> Tensor:
        chosen = scores.gather(1, ids)
        return self.routing.scaling * chosen / (chosen.sum(1, keepdim=True) + 1e-20 if self.routing.renormalize else 1)

    def experts(self, layer: str, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """The given experts, and the shared ones."""
        shared, stacked = f"{layer}.{self.names.shared}", self.names.stacked_experts
        out = self.mlp(shared, x) if self.weights.has_matrix(f"{shared}.up_proj") else torch.zeros_like(x)
        stacks = [self.weights[f"{layer}.{stacked}.{way}_linear.weight"] for way in ("input", "output") if stacked]
        for expert in ids.unique().tolist():
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            if stacks:
                gate, up = self._product(x[:, tokens], stacks[0][expert].float(), "dense").chunk(2, 2)
                result = self._product(F.silu(gate) * up, stacks[1][expert].float(), "dense")
            else:
                result = self.mlp(f"{layer}.mlp.experts.{expert}", x[:, tokens])
            out[:, tokens] += result * shares[tokens, choices, None]
        return out

    def _stand_for(self, part: nn.Module, module: str) -> nn.Module:
        if isinstance(part, nn.Linear):
            return _Function(lambda x: self.linear(module, x))
        if f"{module}.weight" not in self.weights:
            return nn.Identity()
        return _Function(lambda x: self.norm(module, x, 1e-6 if module.endswith("_a_layernorm") else None))

    def _product(self, x: Tensor, matrix: Tensor, kind: str) -> Tensor:
        return self._rough(self._rough(x, _MANTISSA_BITS[kind] if kind in self.rounded_formats else None) @ matrix.T)

    def _rough(self, x: Tensor, mantissa_bits: int | None = None) -> Tensor:
        rough = x[1].to(self.dtype).float()
        if mantissa_bits:
            dropped = 1 << 23 - mantissa_bits
            rough = (rough.contiguous().view(torch.int32) + dropped // 2 & -dropped).view(torch.float32)
        return torch.stack([x[0], rough])


def _text_settings(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    def overridden(old: Any, new: Any) -> Any:
        if not isinstance(old, dict) or not isinstance(new, dict):
            return new
        return old | {key: overridden(old.get(key), value) for key, value in new.items()}

    values = overridden(stored, overrides)
    values = values.get("text_config", values) | {"model_type": values["model_type"]}
    values = {key: value for key, value in values.items() if value is not None}
    if "rope_scaling" in values and "rope_parameters" in values:  # an override in the older spelling
        newer = {key: value for key, value in values.pop("rope_parameters").items() if "type" not in key}
        values["rope_scaling"] = newer | values["rope_scaling"]
    latent = {"q_lora_rank": None, "num_key_value_heads": values["num_attention_heads"]}
    return latent | values if "kv_lora_rank" in values else values


def _routing(values: dict[str, Any], family: str) -> Routing:
    top_k, groups = values["num_experts_per_tok"], (values.get("n_group", 1), values.get("topk_group", 1))
    if family == "granitemoe":
        return Routing(top_k, "softmax", True, 1.0)
    if family == "hy_v3":
        return Routing(top_k, "sigmoid", values.get("route_norm", True), values["router_scaling_factor"])
    if family != "deepseek_v2":
        return Routing(top_k, "sigmoid", values.get("norm_topk_prob", True), values["routed_scaling_factor"], *groups)
    renormalize = values.get("norm_topk_prob", False) and top_k > 1
    groups = groups if values.get("topk_method") == "group_limited_greedy" else (1, 1)
    return Routing(top_k, "softmax", renormalize, 1.0 if renormalize else values["routed_scaling_factor"], *groups)
