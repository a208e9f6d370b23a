"""From a draft checkpoint's `config.json` to a drafter for a given model: EAGLE-3, and Kimi K3's DSpark."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mlaserve.models.config import (
    DRAFT_PREFIX,
    MOST_DRAFTS,
    DraftCheckpoint,
    DrafterSpec,
    Eagle3,
    LayerSpec,
    ModelConfig,
    PagedDspark,
)
from mlaserve.models.errors import ConfigError
from mlaserve.models.families.common import read_head_counts, require_full_attention
from mlaserve.models.families.mla import read_latent_attention
from mlaserve.models.files import read_json
from mlaserve.models.keys import Keys
from mlaserve.models.quantization import read_other_files, read_quantization
from mlaserve.models.rope import read_rope
from mlaserve.models.specs import DenseMlp, GroupedAttention, HyperConnections, MixerSpec, PreNorm
from mlaserve.models.unread import unknown_keys

LLAMA_EAGLE3 = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
_LLAMA_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}  # transformers'
_TAP_KEY = "eagle_aux_hidden_state_layer_ids"
# Some tools copy these from the model's config. A draft layer has no experts, which its tensors show.
_EXPERT_KEYS = """
    n_routed_experts n_shared_experts num_experts_per_tok moe_intermediate_size moe_layer_freq first_k_dense_replace
    n_group topk_group topk_method scoring_func norm_topk_prob routed_scaling_factor num_nextn_predict_layers
"""
_NOTES = "model_type eos_token_id dtype torch_dtype tie_word_embeddings base_model _torchspec_version"


def with_draft_checkpoint(model: ModelConfig, folder: Path) -> tuple[ModelConfig, list[str]]:
    """The model with that drafter in place of any own, and the keys that were ignored without being known."""
    where = str(folder / "config.json")
    keys = Keys(draft_settings(folder), where)
    architectures = keys.get(list[str], "architectures")
    read = next((_READERS[name] for name in architectures if name in _READERS), None)
    if read is None:
        raise ConfigError(
            f"{where}: the draft architecture {', '.join(architectures)} is not supported; "
            f"these are: {', '.join(_READERS)}"
        )
    if isinstance(model.final_norm, HyperConnections):
        raise ConfigError(f"{model.model_type} has several residual streams, which no draft checkpoint can read")
    _require_sizes(keys, model)
    keys.values.setdefault("max_position_embeddings", model.max_positions)  # past its own, a drafter only errs more
    keys.require("hidden_act", "silu")
    keys.require("attention_bias", False)
    keys.require("mlp_bias", False)
    keys.ignore(*_EXPERT_KEYS.split(), *_NOTES.split())
    drafter = replace(read(keys, model), checkpoint=_read_checkpoint(keys, folder))

    own = model.drafter.modules(model) if model.drafter else ()
    names = replace(model.names, foreign=(*model.names.foreign, *(f"{model.names.prefix}{name}." for name in own)))
    return replace(model, drafter=drafter, names=names), list(unknown_keys(keys))


def is_draft_checkpoint(values: dict[str, Any]) -> bool:
    """By its `config.json`, whose `model_type` may be that of a model."""
    return "speculators_model_type" in values or values.get("architectures") in [[name] for name in _READERS]


def draft_settings(folder: Path) -> dict[str, Any]:
    """`config.json`. The speculators library nests the layer's keys, which come to the top here."""
    values = read_json(folder / "config.json")
    keys = Keys(values, str(folder / "config.json"))
    if "speculators_model_type" in keys.values:
        keys.require("speculators_model_type", "eagle3")
        layer = keys.child("transformer_layer_config")
        layer.require("model_type", "llama")
        nesting = ("speculators_model_type", "speculators_config", "speculators_version", "transformer_layer_config")
        training = ("embed_requires_grad", "has_no_defaults_at_init")
        own = {key: value for key, value in keys.values.items() if key not in (*nesting, *training)}
        values = {"norm_before_residual": True} | own | layer.values | {"architectures": [LLAMA_EAGLE3[0]]}
    return values


def _require_sizes(keys: Keys, model: ModelConfig) -> None:
    sizes = {
        "hidden_size": model.hidden_size,
        "vocab_size": model.vocab_size,
        "target_hidden_size": model.hidden_size,
        "target_num_hidden_layers": len(model.layers),
    }
    for key, wanted in sizes.items():
        size = keys.size(key, default=wanted if key.startswith("target_") else None)
        if size != wanted:
            raise ConfigError(f"{keys.where}: this drafter is for another model: its {key} is {size}, not {wanted}")


def _read_checkpoint(keys: Keys, folder: Path) -> DraftCheckpoint:
    quantization = read_other_files(folder, read_quantization(keys.child("quantization_config")))
    rules = tuple((f"{re.escape(DRAFT_PREFIX)}(?:{pattern})", name) for pattern, name in quantization.rules)
    return DraftCheckpoint(keys.number("rms_norm_eps"), replace(quantization, rules=rules))


def _llama_eagle3(keys: Keys, model: ModelConfig) -> Eagle3:
    nested = keys.get(dict, "rope_parameters", default={}) | keys.get(dict, "rope_scaling", default={})
    keys.values = {key: value for key, value in _LLAMA_DEFAULTS.items() if key not in nested} | keys.values
    heads, kv_heads, head_dim = read_head_counts(keys)
    rope, _, positions = read_rope(keys, head_dim, adjacent_pairs=False)
    require_full_attention(keys, positions)
    return _eagle3(keys, model, GroupedAttention(heads, kv_heads, rope, head_dim**-0.5, qk_norm=False))


def _latent_eagle3(keys: Keys, model: ModelConfig) -> Eagle3:
    return _eagle3(keys, model, _latent_attention(keys))


def _eagle3(keys: Keys, model: ModelConfig, attention: MixerSpec) -> Eagle3:
    keys.require("num_hidden_layers", 1)
    options = keys.child("eagle_config")
    for key in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        options.require(key, True)
    options.require("use_mtp_layernorm", False)
    options.require("parallel_draft_step", 1)
    options.require("layer_ids")
    options.ignore("next_layer_regular", "parallel_draft_heads_num_layers")  # of further layers and heads
    for place in (keys, options):
        place.require("norm_before_fc", False)

    # At the top level the list names layers by their inputs, as vLLM reads it; nested, by their outputs, as trained.
    count = len(model.layers)
    outputs = [index + 1 for index in options.get(list[int], _TAP_KEY, default=[])]
    tapped = keys.get(list[int], _TAP_KEY, default=[]) or outputs or [2, count // 2, count - 3]
    keys.require("num_aux_hidden_states", len(tapped))
    vocab_size = keys.size("draft_vocab_size", default=model.vocab_size)
    if vocab_size > model.vocab_size:
        raise ConfigError(f"{keys.where}: draft_vocab_size {vocab_size} exceeds the model's {model.vocab_size} tokens")
    return Eagle3(
        layer=LayerSpec(PreNorm(), attention, DenseMlp(keys.size("intermediate_size"))),
        tapped=_checked_taps(keys, _TAP_KEY, tapped, model),
        vocab_size=vocab_size,
        norms_taps=keys.get(bool, "fc_norm", default=False),
        normed_residual=keys.get(bool, "norm_before_residual", default=False),
        normed_feedback=keys.get(bool, "norm_output", default=False),
    )


def _k3_dspark(keys: Keys, model: ModelConfig) -> PagedDspark:
    for key in ("mla_use_nope", "mla_use_output_gate", "mla_use_qk_norm", "dspark_bonus_anchor", "fc_norm"):
        keys.require(key, False)
    keys.require("sample_from_anchor", True)
    keys.require("markov_head_type", "vanilla")
    keys.require("aux_hidden_stream", "prefix")  # the running sum of attention residuals, and not their mixture
    keys.require("draft_vocab_size", model.vocab_size)
    keys.ignore("enable_confidence_head", "confidence_head_with_markov", "sliding_window_non_causal")
    tapped = [index + 1 for index in keys.get(list[int], "target_layer_ids")]
    keys.require("num_target_layers", len(tapped))
    noise_token_id = keys.size("mask_token_id", least=0)
    if noise_token_id >= model.vocab_size:
        raise ConfigError(f"{keys.where}: mask_token_id {noise_token_id} is not among the {model.vocab_size} tokens")
    causal = keys.child("dflash_config").get(bool, "causal", default=False)
    causal = keys.get(bool, "is_causal", default=causal)
    keys.require("full_attention_causal", causal)
    layer = LayerSpec(PreNorm(), _latent_attention(keys), DenseMlp(keys.size("intermediate_size")))
    return PagedDspark(
        stages=(layer,) * keys.size("num_hidden_layers"),
        final_norm=PreNorm(),
        tapped=_checked_taps(keys, "target_layer_ids", tapped, model),
        noise_token_id=noise_token_id,
        markov_rank=keys.size("markov_rank"),
        markov_names=("markov_w1", "markov_w2"),
        causal=causal,
        most_drafts=min(keys.size("block_size", default=MOST_DRAFTS), MOST_DRAFTS),
    )


def _latent_attention(keys: Keys) -> MixerSpec:
    """Unlike DeepSeek's own code, the trainers of drafts give the latents' norms `rms_norm_eps`."""
    attention, positions = read_latent_attention(keys)
    require_full_attention(keys, positions)
    scaling = keys.children.get("rope_scaling") or keys.children["rope_parameters"]
    rope = replace(attention.rope, magnitude=attention.rope.magnitude * scaling.number("attn_factor", default=1.0))
    return replace(attention, rope=rope, norm_eps=keys.number("rms_norm_eps"))


def _checked_taps(keys: Keys, key: str, tapped: list[int], model: ModelConfig) -> tuple[int, ...]:
    """Trainers and servers join the states in the layers' order, whatever the list's."""
    if not tapped or tapped != sorted(set(tapped)) or tapped[0] < 0 or tapped[-1] > len(model.layers):
        raise ConfigError(
            f"{keys.where}: {key} must name some of the model's {len(model.layers)} layers in rising order, "
            f"but the drafter would read the inputs of the layers {tapped}"
        )
    return tuple(tapped)


_READERS: dict[str, Callable[[Keys, ModelConfig], DrafterSpec]] = {  # by architecture
    **dict.fromkeys(LLAMA_EAGLE3, _llama_eagle3),
    **dict.fromkeys(("Eagle3DeepseekV2ForCausalLM", "Eagle3DeepseekV3ForCausalLM"), _latent_eagle3),
    "K3DSparkModel": _k3_dspark,
}
