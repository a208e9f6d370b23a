"""The reference's `Definition` under `verify`: config.json read anew, and transformers' attention."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mlaserve.kernels.formats import Situ
from mlaserve.kernels.types import Routing
from mlaserve.models.files import read_json
from mlaserve.server.checks.reference import LATENT_NORM_EPS, Definition, Reference, WindowedLayer, attend

_UNREAD = ("model_type", "quantization_config", "auto_map", "architectures")
# Given the keys that each query has selected, these are DeepSeek-V3's attention, with Hy4's sinks and gate beside it.
_SPARSE = ("deepseek_v32", "glm_moe_dsa", "hy_v4")
_UNREAD_IF_SPARSE = ("head_dim", "layer_types", "mlp_layer_types")
_WINDOWED = ("deepseek_v4", "deepseek_v41")
_HYBRID = ("kimi_linear", "kimi_k3", "kimi_k31", "glm5_next")
_LATENT_KEYS = (
    *("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank"),
    *("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
)
_ROTARY_KEYS = (
    *("head_dim", "qk_rope_head_dim", "max_position_embeddings"),
    *("rope_theta", "compress_rope_theta", "rope_scaling", "rope_parameters"),
)
_OVER_SELECTED_KEYS = "mlaserve_reference"


def oracle_definition(folder: Path, overrides: dict[str, Any]) -> Definition:
    values = _text_settings(read_json(folder / "config.json"), overrides)
    if values["model_type"] in _HYBRID:
        return _hybrid_definition(values)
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
        mixer=_SparseAttention(values) if family in _SPARSE else Attention(family, values),
    )


class Attention:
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


class _SparseAttention(Attention):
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
            attention.o_proj = Function(lambda heads: reference.linear(f"{module}.o_proj", heads * opening))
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


def _hybrid_definition(values: dict[str, Any]) -> Definition:
    """Of the models with KDA beside MLA. A layer's tensors say which it has."""
    transformers.AttentionInterface.register(_OVER_SELECTED_KEYS, _attend_to_selected)

    def mixer(reference: Reference, layer: int, x: Tensor, seen: Tensor) -> Tensor:
        module = reference.mixer_name(layer)
        if f"{module}.A_log" in reference.weights:
            return _delta_attention(values, reference, module)(x)
        return _unrotated_attention(values, reference, module, x)(x, seen, sinks=None)[0]

    routing = Routing(
        top_k=values.get("num_experts_per_token") or values["num_experts_per_tok"],
        scoring="sigmoid",
        renormalize=values.get("moe_renormalize", values.get("norm_topk_prob", True)),
        scaling=values["routed_scaling_factor"],
        groups=values.get("num_expert_group", values.get("n_group", 1)),
        top_groups=values.get("topk_group", 1),
    )
    limit = values.get("swiglu_limit")
    if values.get("hidden_act") == "situ":
        limit = Situ(values["activation_situ_beta"], values["activation_situ_linear_beta"])
    return Definition(lambda _: routing, values["rms_norm_eps"], 1.0, 1.0, 1.0, limit, mixer, clamps_shared=True)


def _delta_attention(values: dict[str, Any], reference: Reference, module: str) -> nn.Module:
    """GLM's, which is Kimi's with a choice of a bound on the decay."""
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention

    linear = values.get("linear_attn_config", {})
    heads = linear.get("num_heads") or values["linear_num_heads"]
    settings = transformers.Glm5NextTextConfig(
        hidden_size=values["hidden_size"],
        rms_norm_eps=values["rms_norm_eps"],
        linear_num_heads=heads,
        linear_head_dim=linear.get("head_dim") or values["linear_head_dim"],
        linear_conv_kernel_dim=linear.get("short_conv_kernel_size") or values["linear_conv_kernel_dim"],
    )
    with torch.device("meta"):
        attention: Any = Glm5NextTextLinearAttention(settings, 0)
    forget = attention.forget_gate
    for owner in (attention, forget):
        for name, part in list(owner.named_children()):
            if isinstance(part, nn.Linear):
                setattr(owner, name, _stand_for(part, reference, f"{module}.{name}"))
    if linear.get("use_full_rank_gate"):
        attention.g_a_proj = Function(lambda x: reference.linear(f"{module}.g_proj", x))
        attention.g_b_proj = nn.Identity()

    taps = torch.cat([reference.tensor(f"{module}.{name}_conv1d.weight") for name in "qkv"])
    attention.conv1d.weight = nn.Parameter(taps, requires_grad=False)
    attention.o_norm.weight = nn.Parameter(reference.tensor(f"{module}.o_norm.weight"), requires_grad=False)
    forget.A_log = nn.Parameter(reference.tensor(f"{module}.A_log").flatten()[:heads], requires_grad=False)
    forget.dt_bias = nn.Parameter(reference.tensor(f"{module}.dt_bias"), requires_grad=False)
    forget.safe_gate_lower_bound = linear.get("gate_lower_bound", values.get("linear_lower_bound"))
    return attention.eval()


def _unrotated_attention(values: dict[str, Any], reference: Reference, module: str, x: Tensor) -> nn.Module:
    """Kimi Linear's, with K3's gate of `x` beside it."""
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearAttention

    sizes = {key: values[key] for key in _LATENT_KEYS} | {"num_key_value_heads": values["num_attention_heads"]}
    settings: Any = transformers.AutoConfig.for_model("kimi_linear", **sizes, attn_implementation=_OVER_SELECTED_KEYS)
    with torch.device("meta"):
        attention = KimiLinearAttention(settings, 0)
    eps = values["rms_norm_eps"] if values["model_type"] == "glm5_next" else LATENT_NORM_EPS
    for name, part in list(attention.named_children()):
        setattr(attention, name, _stand_for(part, reference, f"{module}.{name}", eps))
    if values.get("mla_use_output_gate"):
        opening = reference.linear(f"{module}.g_proj", x).sigmoid()
        attention.o_proj = Function(lambda heads: reference.linear(f"{module}.o_proj", heads * opening))  # type: ignore[assignment]
    return attention.eval()


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def _stand_for(part: nn.Module, reference: Reference, module: str, latent_eps: float = LATENT_NORM_EPS) -> nn.Module:
    if isinstance(part, nn.Linear):
        return Function(lambda x: reference.linear(module, x))
    if f"{module}.weight" not in reference.weights:
        return nn.Identity()
    return Function(lambda x: reference.norm(module, x, latent_eps if module.endswith("_a_layernorm") else None))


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
