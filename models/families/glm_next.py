"""GLM-5.3-Flash: KDA beside sparse MLA without RoPE, between DeepSeek-V4's hyper-connections."""

from msgspec.structs import asdict, replace

from mlaserve.models.config import LayerSpec, ModelConfig, Names
from mlaserve.models.errors import ConfigError
from mlaserve.models.families.common import read_layers, read_model, read_mtp, read_text_model
from mlaserve.models.families.deepseek import read_v3_experts
from mlaserve.models.families.kda import read_delta_attention, read_unrotated_attention, unrotated_indexer
from mlaserve.models.families.mla import read_top_k
from mlaserve.models.hybrid_specs import PooledLatentAttention, StreamMean
from mlaserve.models.keys import Keys
from mlaserve.models.specs import HyperConnections, MixerSpec, PreNorm

_NAMES = Names(
    foreign=("model.visual.",),
    bare=("index_kpool_compress_gate",),
    embedding="model.language_model.embed_tokens",
    layers="model.language_model.layers",
    final_norm="model.language_model.norm",
)
_MIXING_TENSORS = (("input_layernorm", "hc_attn_"), ("post_attention_layernorm", "hc_ffn_"))
_VISION_KEYS = (
    *("vision_config", "language_model_only"),
    *(f"{medium}_{token}_id" for medium in ("image", "video") for token in ("token", "start_token", "end_token")),
)
_IS_RECURRENT = {"linear_attention": True, "deepseek_sparse_attention": False, "indexed_attention": False}
_INDEX_NORM_EPS = 1e-6


def read(keys: Keys) -> ModelConfig:
    return read_text_model(keys, "glm5_next", _read_text, _VISION_KEYS)


def _read_text(keys: Keys) -> ModelConfig:
    keys.require("mhc", True)
    keys.require("hc_mult", 2, 4)
    limit = keys.number("swiglu_limit")
    experts = replace(read_v3_experts(keys), swiglu_limit=limit, clamps_shared=True)
    residual = HyperConnections(
        streams=keys.size("hc_mult"),
        eps=keys.get(float, "hc_eps"),
        magnitude=2.0,
        prefixes=_MIXING_TENSORS,
        sinkhorn_iterations=keys.size("hc_sinkhorn_iters"),
    )
    attention = _read_attention(keys)
    layers = read_layers(keys, _read_mixers(keys, attention), experts, dense_default=3, dense_limit=limit)
    layers = [replace(layer, residual=residual) for layer in layers]
    drafter = read_mtp(keys, LayerSpec(PreNorm(), attention, experts), copies=False)
    config = read_model(keys, layers, keys.size("max_position_embeddings"), drafter, _NAMES)
    return replace(config, final_norm=StreamMean(residual.streams, 0.0, None, ()))


def _read_attention(keys: Keys) -> PooledLatentAttention:
    keys.size("q_lora_rank")  # the indexer's queries come from the query's latent
    keys.require("index_kpool_compress", True)
    keys.require("index_kpool_always_select_tail", True)
    keys.require("index_kpool", 2, 4, 8, 16)
    keys.ignore("indexer_rope_interleave")  # it rotates nothing
    if others := sorted(set(keys.get(list[str], "indexer_types", default=[])) - {"full"}):
        raise ConfigError(f"{keys.where}: indexer_types holds {others}, and only 'full' is supported for this model")
    top_k = read_top_k(keys, "index_topk")
    block = keys.size("index_kpool")
    if top_k % block:
        raise ConfigError(f"{keys.where}: index_topk must be a multiple of index_kpool, {block}, not {top_k}")
    attention = replace(read_unrotated_attention(keys), norm_eps=keys.number("rms_norm_eps"))
    indexer = unrotated_indexer(keys.size("index_n_heads"), keys.size("index_head_dim"), _INDEX_NORM_EPS)
    return PooledLatentAttention(top_k, indexer, block=block, **asdict(attention))


def _read_mixers(keys: Keys, attention: MixerSpec) -> list[MixerSpec]:
    count = keys.size("num_hidden_layers")
    kinds = keys.get(list[str], "layer_types")[:count]
    if len(kinds) < count or not set(kinds) <= set(_IS_RECURRENT):
        raise ConfigError(f"{keys.where}: layer_types needs one of {list(_IS_RECURRENT)} for each of {count} layers")
    linear = keys.child("linear_attn_config")
    for name, recurrent in (("kda_layers", True), ("full_attn_layers", False)):  # which count from 0, unlike Kimi's
        wanted = [index for index, kind in enumerate(kinds) if _IS_RECURRENT[kind] == recurrent]
        if sorted(index for index in linear.get(list[int], name, default=wanted) if index < count) != wanted:
            raise ConfigError(f"{keys.where} contradicts itself: layer_types differs from {name}")
    delta = read_delta_attention(keys)
    if delta.lower_bound is None:  # transformers would assume one
        raise ConfigError(f"{linear.where} lacks 'gate_lower_bound'")
    return [delta if _IS_RECURRENT[kind] else attention for kind in kinds]
