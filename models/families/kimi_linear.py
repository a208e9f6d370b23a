"""Kimi Linear: KDA in three layers of four, and MLA without RoPE in the others.

K3 adds attention residuals, latent experts, SiTU and more gates, and wraps that in a multimodal model. K3.1's MLA is
sparse.
"""

from msgspec.structs import asdict, replace

from mlaserve.kernels.formats import Situ
from mlaserve.models.config import LayerSpec, MlpNames, ModelConfig, Names
from mlaserve.models.errors import ConfigError
from mlaserve.models.families.common import read_layers, read_model, read_text_model
from mlaserve.models.families.kda import read_delta_attention, read_unrotated_attention, unrotated_indexer
from mlaserve.models.families.mla import read_top_k
from mlaserve.models.hybrid_specs import AttentionResiduals
from mlaserve.models.keys import Keys
from mlaserve.models.specs import Experts, LatentAttention, LatentExperts, MixerSpec, SparseLatentAttention

_NAMES = Names(
    router="block_sparse_moe.gate",
    router_bias="block_sparse_moe.gate.e_score_correction_bias",
    experts="block_sparse_moe.experts",
    shared="block_sparse_moe.shared_experts",
    expert_matrices=MlpNames("w1", "w3", "w2"),
)
_MIXING_TENSORS = (
    ("input_layernorm", "self_attention_res_"),
    ("post_attention_layernorm", "mlp_res_"),
    ("norm", "output_attn_res_"),
)
_VISION_KEYS = ("vision_config", "image_placeholder", "media_placeholder_token_id")
_UNQUANTIZED = r".*\.routed_expert_(down|up)_proj"  # which K3's `ignore` leaves out


def read(keys: Keys) -> ModelConfig:
    keys.require("num_nextn_predict_layers", 0)
    limit = _read_situ(keys)
    experts = _read_experts(keys, limit)
    layers = read_layers(keys, _read_mixers(keys), experts, dense_default=1, dense_limit=limit)
    layers = _with_attention_residuals(keys, layers)
    positions = keys.size("max_position_embeddings", "model_max_length")
    config = read_model(keys, layers, positions, names=_NAMES, activation="situ" if limit else "silu")
    if isinstance(config.final_norm, AttentionResiduals):
        config = replace(config, final_norm=replace(config.final_norm, closing_norm=""))
    rules = config.quantization.rules and ((_UNQUANTIZED, "dense"), *config.quantization.rules)
    return replace(config, quantization=replace(config.quantization, rules=rules))


def read_k3(keys: Keys) -> ModelConfig:
    config = read_text_model(keys, "kimi_linear", read, _VISION_KEYS)
    names = replace(_NAMES, prefix="language_model.", foreign=("vision_tower.", "mm_projector."))
    quantization = replace(config.quantization, prefix=names.prefix)
    model_type = keys.get(str, "model_type")
    return replace(config, model_type=model_type, names=names, quantization=quantization, prompt_format="kimi_k3")


def read_k31(keys: Keys) -> ModelConfig:
    keys.child("text_config").get(dict, "dsa_config")
    return read_k3(keys)


def _read_situ(keys: Keys) -> Situ | None:
    keys.require("hidden_act", "silu", "situ")
    if keys.optional(str, "hidden_act") != "situ":
        keys.ignore("activation_situ_beta", "activation_situ_linear_beta")
        return None
    return Situ(keys.number("activation_situ_beta"), keys.number("activation_situ_linear_beta"))


def _read_experts(keys: Keys, limit: Situ | None) -> Experts:
    keys.require("moe_router_activation_func", "sigmoid")
    keys.require("topk_method", "noaux_tc")
    keys.require("use_grouped_topk", True)
    experts = Experts(
        count=keys.size("num_experts", "num_local_experts"),
        top_k=keys.size("num_experts_per_token", "num_experts_per_tok"),
        width=keys.size("moe_intermediate_size"),
        shared=keys.size("num_shared_experts", "n_shared_experts", default=0, least=0),
        scoring="sigmoid",
        biased=True,
        renormalize=keys.get(bool, "moe_renormalize", "norm_topk_prob", default=True),
        scaling=keys.number("routed_scaling_factor"),
        groups=keys.size("num_expert_group", "n_group", default=1),
        top_groups=keys.size("topk_group", default=1),
        swiglu_limit=limit,
        clamps_shared=True,
    )
    if "routed_expert_hidden_size" not in keys.values:
        keys.ignore("latent_moe_use_norm")
        return experts
    keys.get(bool, "latent_moe_use_norm")
    keys.require("latent_moe_use_norm", True)
    return LatentExperts(**asdict(replace(experts, latent=keys.size("routed_expert_hidden_size"))))


def _read_mixers(keys: Keys) -> list[MixerSpec]:
    linear = keys.child("linear_attn_config")
    delta = read_delta_attention(keys)
    padded_rates = (-(-delta.heads // 128) * 128,)
    delta = replace(delta, rate_shape=padded_rates if delta.full_rank_gate else (1, 1, delta.heads, 1))
    gated = keys.get(bool, "mla_use_output_gate", default=False)
    attention = replace(read_unrotated_attention(keys), gate="g_proj" if gated else "")

    is_recurrent = _recurrent_layers(keys, linear)
    if "dsa_config" in keys.values:
        attention = _sparse(keys, attention, is_recurrent)
    return [delta if recurrent else attention for recurrent in is_recurrent]


def _recurrent_layers(keys: Keys, linear: Keys) -> list[bool]:
    """Moonshot's lists count from 1. transformers writes `layer_types` instead, or beside them."""
    count = keys.size("num_hidden_layers")
    named = {"linear_attention": True, "full_attention": False}
    kinds = [named.get(kind) for kind in keys.get(list[str], "layer_types", default=[])][:count]
    if "kda_layers" in linear.values or not kinds:
        kda, full = (linear.get(list[int], name) for name in ("kda_layers", "full_attn_layers"))
        listed = [number in kda if (number in kda) != (number in full) else None for number in range(1, count + 1)]
        if None in listed or 0 in kda + full:
            raise ConfigError(f"{linear.where}: kda_layers and full_attn_layers must name each of 1 to {count} once")
        if kinds and kinds != listed:
            raise ConfigError(f"{keys.where} contradicts itself: layer_types differs from kda_layers")
        kinds = listed
    if len(kinds) < count or None in kinds:
        raise ConfigError(f"{keys.where}: layer_types needs one of {list(named)} for each of {count} layers")
    return [bool(kind) for kind in kinds]


def _sparse(keys: Keys, attention: LatentAttention, is_recurrent: list[bool]) -> SparseLatentAttention:
    """No key has a default, because other programs' defaults are not this model's."""
    dsa = keys.child("dsa_config")
    keys.size("q_lora_rank")  # the indexer's queries come from the query's latent
    listed = {number for number in dsa.get(list[int], "dsa_layers") if number <= len(is_recurrent)}
    if listed != {index + 1 for index, recurrent in enumerate(is_recurrent) if not recurrent}:
        raise ConfigError(f"{dsa.where}: dsa_layers must be the same as full_attn_layers, counted from 1")
    dsa.get(str, "index_k_norm_type")
    dsa.require("index_k_norm_type", "layernorm")
    dsa.get(int, "index_rope_dim")
    dsa.require("index_rope_dim", 0)
    dsa.require("index_topk_freq", 1)
    indexer = unrotated_indexer(dsa.size("index_num_heads"), dsa.size("index_head_dim"), keys.number("rms_norm_eps"))
    return SparseLatentAttention(read_top_k(dsa, "index_topk"), indexer, **asdict(attention))


def _with_attention_residuals(keys: Keys, layers: list[LayerSpec]) -> list[LayerSpec]:
    if "attn_res_block_size" not in keys.values:
        return layers
    size = keys.size("attn_res_block_size")
    within = AttentionResiduals(-(-len(layers) // size), _MIXING_TENSORS)
    first = replace(within, closing_norm=_NAMES.mixer_norm)
    return [replace(layer, residual=within if index % size else first) for index, layer in enumerate(layers)]
