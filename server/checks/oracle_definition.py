"""The reference's `Definition` under `verify`: config.json read anew, and transformers' attention."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mlaserve.kernels.types import Routing
from mlaserve.models.files import read_json
from mlaserve.server.checks.reference import LATENT_NORM_EPS, Definition, Reference

_UNREAD = ("model_type", "quantization_config", "auto_map", "architectures")


def oracle_definition(folder: Path, overrides: dict[str, Any]) -> Definition:
    values = _text_settings(read_json(folder / "config.json"), overrides)
    family = "deepseek_v3" if values["model_type"].startswith("kimi") else values["model_type"]
    return Definition(
        routing=lambda layer: _routing(values, family),
        norm_eps=values["rms_norm_eps"],
        embedding_scale=values.get("embedding_multiplier", 1.0),
        residual_scale=values.get("residual_multiplier", 1.0),
        logit_scale=1 / values.get("logits_scaling", 1.0),
        mixer=_Attention(family, values),
    )


class _Attention:
    """transformers' module, with the reference's products and norms in place of its own."""

    def __init__(self, family: str, values: dict[str, Any]) -> None:
        read = {key: value for key, value in values.items() if key not in _UNREAD}
        self._settings = transformers.AutoConfig.for_model(family, **read, attn_implementation="sdpa")
        code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        prefix = type(self._settings).__name__.removesuffix("Config")
        self._attention = getattr(code, f"{prefix}Attention")
        self._rotary = getattr(code, f"{prefix}RotaryEmbedding")(self._settings)

    def __call__(self, reference: Reference, layer: int, x: Tensor) -> Tensor:
        module = f"{reference.names.layer(layer)}.{reference.names.mixer}"
        with torch.device("meta"):
            attention = self._attention(self._settings, layer_idx=0)
        for name, part in list(attention.named_children()):
            setattr(attention, name, _stand_for(part, reference, f"{module}.{name}"))
        angles = self._rotary.to(x.device)(x, torch.arange(x.shape[1], device=x.device)[None])
        return attention.eval()(hidden_states=x, position_embeddings=angles, attention_mask=None)[0]


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def _stand_for(part: nn.Module, reference: Reference, module: str) -> nn.Module:
    if isinstance(part, nn.Linear):
        return _Function(lambda x: reference.linear(module, x))
    if f"{module}.weight" not in reference.weights:
        return nn.Identity()
    return _Function(lambda x: reference.norm(module, x, LATENT_NORM_EPS if module.endswith("_a_layernorm") else None))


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
    top_k = values["num_experts_per_tok"]
    groups = (values.get("n_group", 1), values.get("topk_group", 1))
    if family == "granitemoe":
        return Routing(top_k, "softmax", True, 1.0)
    if family == "hy_v3":
        return Routing(top_k, "sigmoid", values.get("route_norm", True), values["router_scaling_factor"])
    if family != "deepseek_v2":
        return Routing(top_k, "sigmoid", values.get("norm_topk_prob", True), values["routed_scaling_factor"], *groups)
    renormalize = values.get("norm_topk_prob", False) and top_k > 1
    groups = groups if values.get("topk_method") == "group_limited_greedy" else (1, 1)
    return Routing(top_k, "softmax", renormalize, 1.0 if renormalize else values["routed_scaling_factor"], *groups)
