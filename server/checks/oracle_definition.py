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
from mlaserve.server.checks.reference import LATENT_NORM_EPS, Definition, Reference, WindowedLayer, attend

_UNREAD = ("model_type", "quantization_config", "auto_map", "architectures")
# Given the keys that each query has selected, these are DeepSeek-V3's attention, with Hy4's sinks and gate beside it.
_SPARSE = ("deepseek_v32", "glm_moe_dsa", "hy_v4")
_UNREAD_IF_SPARSE = ("head_dim", "layer_types", "mlp_layer_types")
_WINDOWED = ("deepseek_v4", "deepseek_v41")
_ROTARY_KEYS = (
    *("head_dim", "qk_rope_head_dim", "max_position_embeddings"),
    *("rope_theta", "compress_rope_theta", "rope_scaling", "rope_parameters"),
)
_OVER_SELECTED_KEYS = "mlaserve_reference"


def oracle_definition(folder: Path, overrides: dict[str, Any]) -> Definition:
    values = _text_settings(read_json(folder / "config.json"), overrides)
    family = "deepseek_v3" if values["model_type"].startswith("kimi") else values["model_type"]
    if family in _WINDOWED:
        return _windowed_definition(values, family)
    return Definition(
        routing=lambda layer: _routing(values, family),
        norm_eps=values["rms_norm_eps"],
        embedding_scale=values.get("embedding_multiplier", 1.0),
        residual_scale=values.get("residual_multiplier", 1.0),
        logit_scale=1 / values.get("logits_scaling", 1.0),
        swiglu_limit=values.get("swiglu_limit", 10.0) if family == "hy_v4" else None,
        mixer=_SparseAttention(values) if family in _SPARSE else _Attention(family, values),
    )


class _Attention:
    """transformers' module, with the reference's products and norms in place of its own."""

    def __init__(self, family: str, values: dict[str, Any], implementation: str = "sdpa") -> None:
        read = {key: value for key, value in values.items() if key not in _UNREAD}
        self._settings = transformers.AutoConfig.for_model(family, **read, attn_implementation=implementation)
        code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        prefix = type(self._settings).__name__.removesuffix("Config")
        self._attention = getattr(code, f"{prefix}Attention")
        self._rotary = getattr(code, f"{prefix}RotaryEmbedding")(self._settings)

    def __call__(self, reference: Reference, layer: int, x: Tensor, seen: Tensor) -> Tensor:
        """It is causal of its own accord."""
        return self._run(self._module(reference, layer), x, None)

    def _module(self, reference: Reference, layer: int) -> nn.Module:
        with torch.device("meta"):
            attention = self._attention(self._settings, layer_idx=0)
        for name, part in list(attention.named_children()):
            setattr(attention, name, _stand_for(part, reference, f"{reference.mixer_name(layer)}.{name}"))
        return attention.eval()

    def _run(self, attention: nn.Module, x: Tensor, mask: Tensor | None, **more: Any) -> Tensor:
        angles = self._rotary.to(x.device)(x, torch.arange(x.shape[1], device=x.device)[None])
        return attention(hidden_states=x, position_embeddings=angles, attention_mask=mask, **more)[0]


class _SparseAttention(_Attention):
    def __init__(self, values: dict[str, Any]) -> None:
        transformers.AttentionInterface.register(_OVER_SELECTED_KEYS, _attend_to_selected)
        read = {key: value for key, value in values.items() if key not in _UNREAD_IF_SPARSE}
        super().__init__(
            "deepseek_v3", read | {"num_key_value_heads": values["num_attention_heads"]}, _OVER_SELECTED_KEYS
        )

    def __call__(self, reference: Reference, layer: int, x: Tensor, seen: Tensor) -> Tensor:
        module = reference.mixer_name(layer)
        attention = self._module(reference, layer)
        if reference.weights.has_matrix(f"{module}.linear_gate"):
            opening = reference.linear(f"{module}.linear_gate", x).sigmoid()
            attention.o_proj = _Function(lambda heads: reference.linear(f"{module}.o_proj", heads * opening))
        name = f"{module}.learnable_sink_param"
        return self._run(attention, x, seen, sinks=reference.tensor(name) if name in reference.weights else None)


def _attend_to_selected(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, seen: Tensor, **settings: Any
) -> tuple[Tensor, None]:
    """transformers puts the heads before the tokens."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return attend(query, key, value, settings["scaling"], seen, settings["sinks"]), None


def _windowed_definition(values: dict[str, Any], family: str) -> Definition:
    """DeepSeek-V4's and V4.1's. The attention is `windowed.py`'s, with the frequencies of transformers' V4."""
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding

    read = {key: value for key, value in values.items() if key in _ROTARY_KEYS}
    rotary = DeepseekV4RotaryEmbedding(transformers.DeepseekV4Config(**read))
    ratios = values["compress_ratios"][: values["num_hidden_layers"]]

    def windowed(layer: int) -> WindowedLayer:
        ratio = ratios[layer] if layer < len(ratios) else 0
        sources = values.get("kv_source_layer_ids", ())
        return WindowedLayer(
            heads=values["num_attention_heads"],
            groups=values["o_groups"],
            window=values["sliding_window"],
            query_norm=family == "deepseek_v4",
            frequencies=rotary.get_buffer("compress_inv_freq" if ratio else "main_inv_freq"),
            ratio=ratio,
            source=max((source for source in sources if source <= layer), default=layer),
            top_k=values["index_topk"],
        )

    def no_other(*arguments: object) -> Tensor:
        raise NotImplementedError("every layer is windowed")

    return Definition(
        routing=lambda _: Routing(values["num_experts_per_tok"], "sqrtsoftplus", True, values["routed_scaling_factor"]),
        norm_eps=values["rms_norm_eps"],
        embedding_scale=1.0,
        residual_scale=1.0,
        logit_scale=1.0,
        swiglu_limit=values["swiglu_limit"],
        mixer=no_other,
        windowed=windowed,
        clamps_shared=True,
    )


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
