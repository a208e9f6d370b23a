"""DeepSeek-V4: windowed and compressed attention, experts in every layer, and constrained hyper-connections (mHC).

This reads what V4.1 spells alike too. `deepseek_v41.py` has the rest of that.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from mlaserve.models.config import DrafterSpec, Dspark, LayerSpec, ModelConfig, Names, StreamMtp
from mlaserve.models.errors import ConfigError
from mlaserve.models.families.common import read_model
from mlaserve.models.families.mla import read_top_k
from mlaserve.models.keys import Keys
from mlaserve.models.quantization import read_quantization_of_v4
from mlaserve.models.rope import Rope, read_rope
from mlaserve.models.specs import Compression, Experts, HyperConnections, IndexerSpec, Selection, WindowedAttention

_NAMES = Names(
    embedding="embed",
    layers="layers",
    final_norm="norm",
    head="head",
    mixer_norm="attn_norm",
    mixer="attn",
    feed_forward_norm="ffn_norm",
    router="ffn.gate",
    router_bias="ffn.gate.bias",
    router_table="ffn.gate.tid2eid",
    experts="ffn.experts",
    shared="ffn.shared_experts",
    gate="w1",
    up="w3",
    down="w2",
)
_MIXING_TENSORS = (("attn_norm", "hc_attn_"), ("ffn_norm", "hc_ffn_"), ("norm", "hc_head_"))
_INDEXED_RATIO = 4  # its entries overlap too
_DSPARK_LAYERS = 3  # whatever num_nextn_predict_layers says


def read(keys: Keys) -> ModelConfig:
    window_only, attention, positions = read_attention(keys, query_norm=True)
    selection = read_selection(keys, attention)

    def mixer(ratio: int) -> WindowedAttention:
        if not ratio:
            return window_only
        indexed = ratio == _INDEXED_RATIO
        compression = Compression(ratio, overlap=indexed, biased=True)
        return replace(attention, compression=compression, selection=selection if indexed else None)

    residual = read_residual(keys, delayed=False)
    experts = read_experts(keys)
    hashed = replace(experts, biased=False, hashed=True)
    hash_layers = keys.size("num_hash_layers", default=0, least=0)
    layers = [
        LayerSpec(residual, mixer(ratio), hashed if index < hash_layers else experts)
        for index, ratio in enumerate(read_ratios(keys, (0, _INDEXED_RATIO, 128)))
    ]

    draft_layer = LayerSpec(residual, window_only, experts)
    stored = keys.size("num_nextn_predict_layers", default=0, least=0)
    drafter: DrafterSpec | None = StreamMtp(draft_layer, stored, last_norm(residual)) if stored else None
    if "dspark_block_size" in keys.values:
        stages = [draft_layer] * keys.size("n_mtp_layers", default=_DSPARK_LAYERS)
        drafter = read_dspark(keys, stages, last_norm(residual), ("markov_w1", "markov_w2"), of_outputs=True)
    return assemble(keys, layers, last_norm(residual), positions, drafter, "deepseek_v4")


def read_attention(keys: Keys, query_norm: bool) -> tuple[WindowedAttention, WindowedAttention, int]:
    """That of a layer without entries; the same with the rotation of those that have some; the longest context."""
    keys.require("num_key_value_heads", 1)
    heads = keys.size("num_attention_heads")
    groups = keys.size("o_groups")
    if heads % groups:
        raise ConfigError(f"{keys.where}: {groups} o_groups do not divide {heads} attention heads")
    rope_dim = keys.size("qk_rope_head_dim")
    dim = keys.size("head_dim", least=rope_dim)
    if dim % 2:
        raise ConfigError(f"{keys.where}: head_dim must be even, not {dim}")
    plain = Rope(rope_dim, keys.number("rope_theta", above=1), True, (1.0,) * (rope_dim // 2), 1.0)
    stretched, _, positions = read_rope(keys, rope_dim, True, theta_key="compress_rope_theta", gains=False)
    attention = WindowedAttention(
        heads=heads,
        dim=dim,
        query_rank=keys.size("q_lora_rank"),
        query_norm=query_norm,
        output_groups=groups,
        output_rank=keys.size("o_lora_rank"),
        window=keys.size("sliding_window"),
        rope=plain,
    )
    return attention, replace(attention, rope=stretched), positions


def read_ratios(keys: Keys, supported: tuple[int, ...]) -> list[int]:
    """Each layer's. Those of draft layers may follow."""
    layers = keys.size("num_hidden_layers")
    ratios = keys.get(list[int], "compress_ratios")
    if len(ratios) < layers or not set(ratios[:layers]) <= set(supported):
        raise ConfigError(f"{keys.where}: compress_ratios needs one of {supported} for each of {layers} layers")
    return ratios[:layers]


def read_selection(keys: Keys, attention: WindowedAttention) -> Selection:
    indexer = IndexerSpec(
        heads=keys.size("index_n_heads"),
        dim=keys.size("index_head_dim", least=attention.rope.dim),
        rope=attention.rope,
        rope_first=False,
        norm_eps=keys.number("rms_norm_eps"),
    )
    return Selection(read_top_k(keys, "index_topk"), indexer)


def read_residual(keys: Keys, delayed: bool) -> HyperConnections:
    keys.require("hc_mult", 2, 4)
    return HyperConnections(
        streams=keys.size("hc_mult"),
        eps=keys.get(float, "hc_eps"),
        magnitude=2.0,
        prefixes=_MIXING_TENSORS,
        sinkhorn_iterations=keys.size("hc_sinkhorn_iters"),
        delayed=delayed,
    )


def last_norm(residual: HyperConnections) -> HyperConnections:
    return replace(residual, magnitude=None)


def read_experts(keys: Keys) -> Experts:
    keys.require("scoring_func", "sqrtsoftplus")
    keys.require("topk_method", "noaux_tc")
    keys.require("norm_topk_prob", True)
    return Experts(
        count=keys.size("n_routed_experts"),
        top_k=keys.size("num_experts_per_tok"),
        width=keys.size("moe_intermediate_size"),
        shared=keys.size("n_shared_experts", default=0, least=0),
        scoring="sqrtsoftplus",
        biased=True,
        renormalize=True,
        scaling=keys.number("routed_scaling_factor"),
        swiglu_limit=keys.number("swiglu_limit"),
        clamps_shared=True,
    )


def read_dspark(
    keys: Keys, stages: list[LayerSpec], final_norm: HyperConnections, markov_names: tuple[str, str], of_outputs: bool
) -> Dspark:
    """`of_outputs`: it reads the streams after the layers that the config names, and not before them."""
    keys.size("dspark_block_size")  # as in vLLM, a block has a row for each draft
    layers = keys.size("num_hidden_layers")
    targets = keys.get(list[int], "dspark_target_layer_ids")
    if not targets or not all(0 <= target < layers for target in targets):
        raise ConfigError(f"{keys.where}: dspark_target_layer_ids must name some of the {layers} layers, not {targets}")
    return Dspark(
        stages=tuple(stages),
        final_norm=final_norm,
        tapped=tuple(target + of_outputs for target in targets),
        noise_token_id=read_token_id(keys, "dspark_noise_token_id"),
        markov_rank=keys.size("dspark_markov_rank"),
        markov_names=markov_names,
    )


def read_token_id(keys: Keys, key: str) -> int:
    token = keys.size(key, least=0)
    if token >= keys.size("vocab_size"):
        raise ConfigError(f"{keys.where}: {key} is {token}, which is not in the vocabulary")
    return token


def assemble(
    keys: Keys,
    layers: Sequence[LayerSpec],
    final_norm: HyperConnections,
    positions: int,
    drafter: DrafterSpec | None,
    prompt_format: str,
) -> ModelConfig:
    names = replace(_NAMES, draft_layers=("mtp", len(layers)))
    config = read_model(keys, layers, positions, drafter, names, read_quantization_of_v4(keys))
    return replace(config, final_norm=final_norm, prompt_format=prompt_format)
