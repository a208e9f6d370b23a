"""From a publisher's `config.json` to a `ModelConfig`: one function per architecture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mlaserve.models.config import Experts, GroupedAttention, LatentAttention, ModelConfig, Names
from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json
from mlaserve.models.keys import Keys
from mlaserve.models.quantization import read_quantization, refuse_formats_in_other_files
from mlaserve.models.rope import read_rope
from mlaserve.models.unread import unknown_keys

_KIMI_VISION = (
    "vision_config",
    "use_unified_vision_chunk",
    "video_placeholder",
    "media_placeholder_token_id",
    "image_token_id",
    "video_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
    "projection_hidden_size",
    "projection_layer_norm_eps",
)


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    return inspect_config(folder, overrides)[0]


def inspect_config(folder: Path, overrides: dict[str, Any] | None = None) -> tuple[ModelConfig, list[str]]:
    """The model, and the names of the keys that were ignored without being known as harmless."""
    config, unknown = _parse(_merge(read_json(folder / "config.json"), overrides or {}))
    refuse_formats_in_other_files(folder, config.quantization)
    return config, unknown


def parse_config(values: dict[str, Any]) -> ModelConfig:
    return _parse(values)[0]


def _parse(values: dict[str, Any]) -> tuple[ModelConfig, list[str]]:
    keys = Keys(values)
    model_type = keys.get(str, "model_type")
    if model_type not in ARCHITECTURES:
        raise ConfigError(f"the architecture {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    config = ARCHITECTURES[model_type](keys)
    _check_experts(config.experts)
    return config, list(unknown_keys(keys))


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        k: _merge(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | changes | nested


def _common(keys: Keys) -> dict[str, Any]:
    keys.require("hidden_act", "silu")
    keys.require("attention_bias", False)
    keys.require("mlp_bias", False)
    keys.ignore("eos_token_id", "torch_dtype")  # read below, but not always through `keys`
    eos = keys.values.get("eos_token_id", [])
    return {
        "model_type": keys.get(str, "model_type"),
        "vocab_size": keys.size("vocab_size"),
        "hidden_size": keys.size("hidden_size"),
        "draft_layers": keys.size("num_nextn_predict_layers", "num_mtp_layers", default=0, least=0),
        "dense_width": keys.size("intermediate_size"),
        "norm_eps": keys.number("rms_norm_eps"),
        "dtype": keys.optional(str, "dtype") or keys.get(str, "torch_dtype", default="bfloat16"),
        "tied_head": keys.get(bool, "tie_word_embeddings", default=False),
        "quantization": read_quantization(keys.child("quantization_config")),
        "eos_token_ids": tuple(
            Keys({"eos_token_id": eos if isinstance(eos, list) else [eos]}).get(list[int], "eos_token_id")
        ),
    }


def _require_full_attention(keys: Keys, positions: int) -> None:
    """A sliding window asks for nothing if it is switched off, no layer has it, or no context can outgrow it."""
    kinds = keys.get(list[str], "layer_types", default=[])
    if others := sorted(set(kinds) - {"full_attention", "attention"}):
        raise ConfigError(f"{keys.where}: layer_types holds {others}, and only 'full_attention' is supported")
    keys.ignore("max_window_layers", "sliding_window_pattern")
    window = keys.get(int, "sliding_window", default=0)
    switched_on = keys.get(bool, "use_sliding_window", default=True)
    if switched_on and not kinds and 0 < window < positions:
        keys.require("sliding_window")


def _sparse_layers(keys: Keys, dense_default: int) -> tuple[bool, ...]:
    layers = keys.size("num_hidden_layers")
    if kinds := keys.optional(list[str], "mlp_layer_types"):
        keys.ignore("first_k_dense_replace", "moe_layer_freq")
        if len(kinds) < layers or not set(kinds) <= {"dense", "sparse"}:
            raise ConfigError(f"{keys.where}: mlp_layer_types needs 'dense' or 'sparse' for each of {layers} layers")
        return tuple(kind == "sparse" for kind in kinds[:layers])
    dense = keys.size("first_k_dense_replace", default=dense_default, least=0)
    period = keys.size("moe_layer_freq", default=1)
    return tuple(layer >= dense and layer % period == 0 for layer in range(layers))


def _deepseek(keys: Keys) -> ModelConfig:
    model_type = keys.get(str, "model_type")
    v2 = model_type == "deepseek_v2"
    keys.require("scoring_func", "softmax" if v2 else "sigmoid")
    keys.require("topk_method", *(("greedy", "group_limited_greedy") if v2 else ("noaux_tc",)))
    grouped = not v2 or keys.optional(str, "topk_method") == "group_limited_greedy"
    keys.ignore("n_group", "topk_group", "routed_scaling_factor")  # where V2's routing has no use for them
    keys.ignore("num_key_value_heads", "head_dim", "qk_head_dim")  # they follow from MLA's own sizes
    top_k = keys.size("num_experts_per_tok")
    renormalize = keys.get(bool, "norm_topk_prob", default=not v2) and (top_k > 1 or not v2)
    experts = Experts(
        count=keys.size("n_routed_experts", "num_experts", "num_local_experts"),
        top_k=top_k,
        width=keys.size("moe_intermediate_size"),
        shared=keys.size("n_shared_experts", default=0, least=0),
        scoring="softmax" if v2 else "sigmoid",
        biased=not v2,
        renormalize=renormalize,
        # DeepSeek's V2 code either renormalises or scales; V3 does both.
        scaling=1.0 if v2 and renormalize else keys.number("routed_scaling_factor"),
        groups=keys.size("n_group", default=1) if grouped else 1,
        top_groups=keys.size("topk_group", default=1) if grouped else 1,
    )
    attention = LatentAttention(
        heads=keys.size("num_attention_heads"),
        query_rank=keys.size("q_lora_rank", default=0, least=0) or None,
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=keys.size("qk_nope_head_dim"),
        rope_dim=keys.size("qk_rope_head_dim"),
        value_dim=keys.size("v_head_dim"),
    )
    rope, gain, positions = read_rope(keys, attention.rope_dim, keys.get(bool, "rope_interleave", default=True))
    _require_full_attention(keys, positions)
    return ModelConfig(
        **_common(keys),
        sparse=_sparse_layers(keys, dense_default=int(model_type == "glm4_moe_lite")),
        attention=attention,
        softmax_scale=gain * (attention.nope_dim + attention.rope_dim) ** -0.5,
        rope=rope,
        experts=experts,
        max_positions=positions,
    )


def _kimi_k25(keys: Keys) -> ModelConfig:
    """The text part of a multimodal checkpoint."""
    inherited = {key: keys.values.get(key) for key in ("dtype", "quantization_config", "eos_token_id")}
    own = keys.child("text_config")
    methods = {part.child("quantization_config").values.get("quant_method") for part in (keys, own)} - {None}
    if len(methods) > 1:
        raise ConfigError(f"{keys.where} contradicts itself: it and its text_config give quant_method {methods}")
    del keys.children["quantization_config"]  # it is read below, as the text model's
    text = keys.adopt("text_config", inherited | own.values | {"model_type": "kimi_k2"})
    config = _deepseek(text)

    # Whether the head is tied shows in the tensors, which the loader checks.
    keys.ignore(*inherited, "torch_dtype", "tie_word_embeddings", *_KIMI_VISION)
    for key in text.asked.intersection(keys.unread()):
        if keys.values[key] != text.values.get(key):
            raise ConfigError(f"{keys.where}: {key} has no effect at the top level; put it under text_config")
        keys.ignore(key)
    names = Names(prefix="language_model.", foreign=("vision_tower.", "mm_projector."))
    return replace(config, names=names, quantization=replace(config.quantization, prefix=names.prefix))


def _grouped_attention(keys: Keys, qk_norm: bool) -> GroupedAttention:
    heads = keys.size("num_attention_heads")
    kv_heads = keys.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise ConfigError(f"{keys.where}: {kv_heads} KV heads do not divide {heads} attention heads")
    return GroupedAttention(heads, kv_heads, keys.size("head_dim", default=keys.size("hidden_size") // heads), qk_norm)


def _hy3(keys: Keys) -> ModelConfig:
    keys.require("moe_router_use_sigmoid", True)
    attention = _grouped_attention(keys, qk_norm=keys.get(bool, "qk_norm", default=True))
    rope, _, positions = read_rope(keys, attention.head_dim, adjacent_pairs=False)
    _require_full_attention(keys, positions)
    experts = Experts(
        count=keys.size("num_experts", "num_local_experts"),
        top_k=keys.size("num_experts_per_tok"),
        width=keys.size("moe_intermediate_size", "expert_hidden_dim"),
        shared=keys.size("num_shared_experts", default=0, least=0),
        scoring="sigmoid",
        biased=keys.get(bool, "moe_router_enable_expert_bias", default=True),
        renormalize=keys.get(bool, "route_norm", default=True),
        scaling=keys.number("router_scaling_factor"),
    )
    return ModelConfig(
        **_common(keys),
        sparse=_sparse_layers(keys, dense_default=1),
        attention=attention,
        softmax_scale=attention.head_dim**-0.5,
        rope=rope,
        experts=experts,
        max_positions=positions,
        float32_head=keys.get(bool, "enable_lm_head_fp32", default=False),
        names=Names(
            router="mlp.router.gate",
            router_bias="mlp.expert_bias",
            shared="mlp.shared_mlp",
            draft_norm="final_layernorm",
            draft_copies=False,
        ),
    )


def _granite(keys: Keys) -> ModelConfig:
    attention = _grouped_attention(keys, qk_norm=False)
    rope, _, positions = read_rope(keys, attention.head_dim, adjacent_pairs=False)
    _require_full_attention(keys, positions)
    # A softmax over the chosen logits is a softmax over all of them, renormalised.
    experts = Experts(
        count=keys.size("num_local_experts"),
        top_k=keys.size("num_experts_per_tok"),
        width=keys.size("intermediate_size"),
        shared=0,
        scoring="softmax",
        biased=False,
        renormalize=True,
        scaling=1.0,
    )
    return ModelConfig(
        **_common(keys),
        sparse=(True,) * keys.size("num_hidden_layers"),
        attention=attention,
        softmax_scale=keys.number("attention_multiplier", default=1.0),
        rope=rope,
        experts=experts,
        max_positions=positions,
        embedding_scale=keys.number("embedding_multiplier", default=1.0),
        residual_scale=keys.number("residual_multiplier", default=1.0),
        logit_scale=1 / keys.number("logits_scaling", default=1.0),
        names=Names(router="block_sparse_moe.router.layer", stacked_experts="block_sparse_moe"),
    )


def _check_experts(experts: Experts) -> None:
    per_group, spare = divmod(experts.count, experts.groups)
    if spare or experts.top_groups > experts.groups or experts.top_k > experts.top_groups * per_group:
        raise ConfigError(
            f"config.json: cannot choose {experts.top_k} of {experts.count} experts "
            f"from the best {experts.top_groups} of {experts.groups} equal groups"
        )


ARCHITECTURES: dict[str, Callable[[Keys], ModelConfig]] = {
    "deepseek_v2": _deepseek,
    "deepseek_v3": _deepseek,
    "kimi_k2": _deepseek,
    "kimi_k25": _kimi_k25,
    "glm4_moe_lite": _deepseek,
    "hy_v3": _hy3,
    "granitemoe": _granite,
}
