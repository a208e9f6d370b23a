"""DeepSeek-V2, V3 and R1: MLA in every layer, and experts after a few dense layers. V3.2's MLA is sparse."""

from msgspec.structs import replace

from mlaserve.models.config import LayerSpec, ModelConfig
from mlaserve.models.families.common import read_layers, read_model, read_mtp, require_full_attention
from mlaserve.models.families.mla import read_indexer, read_latent_attention, read_sparse_mixers, sparse
from mlaserve.models.keys import Keys
from mlaserve.models.specs import Experts, PreNorm


def read_v2(keys: Keys) -> ModelConfig:
    keys.require("scoring_func", "softmax")
    keys.require("topk_method", "greedy", "group_limited_greedy")
    keys.ignore("n_group", "topk_group", "routed_scaling_factor")  # where the routing has no use for them
    grouped = keys.optional(str, "topk_method") == "group_limited_greedy"
    top_k = keys.size("num_experts_per_tok")
    renormalize = keys.get(bool, "norm_topk_prob", default=False) and top_k > 1
    experts = Experts(
        count=keys.size("n_routed_experts", "num_experts", "num_local_experts"),
        top_k=top_k,
        width=keys.size("moe_intermediate_size"),
        shared=keys.size("n_shared_experts", default=0, least=0),
        scoring="softmax",
        biased=False,
        renormalize=renormalize,
        scaling=1.0 if renormalize else keys.number("routed_scaling_factor"),  # V2 does one or the other; V3 both
        groups=keys.size("n_group", default=1) if grouped else 1,
        top_groups=keys.size("topk_group", default=1) if grouped else 1,
    )
    return _read(keys, experts, dense_default=0)


def read_v3(keys: Keys, dense_default: int = 0) -> ModelConfig:
    return _read(keys, read_v3_experts(keys), dense_default)


def read_v32(keys: Keys) -> ModelConfig:
    return replace(read_sparse(keys, adjacent_pairs=False, copies=True), prompt_format="deepseek_v32")


def read_sparse(keys: Keys, adjacent_pairs: bool, copies: bool) -> ModelConfig:
    """V3's layers with sparse attention. `adjacent_pairs`: of the indexer's rotation, unless the config says."""
    experts = read_v3_experts(keys)
    dense_attention, positions = read_latent_attention(keys)
    attention = sparse(keys, dense_attention, read_indexer(keys, dense_attention, adjacent_pairs, rope_first=True))
    layers = read_layers(keys, read_sparse_mixers(keys, attention), experts, dense_default=3)
    return read_model(keys, layers, positions, read_mtp(keys, LayerSpec(PreNorm(), attention, experts), copies=copies))


def read_v3_experts(keys: Keys) -> Experts:
    keys.require("scoring_func", "sigmoid")
    keys.require("topk_method", "noaux_tc")
    return Experts(
        count=keys.size("n_routed_experts", "num_experts", "num_local_experts"),
        top_k=keys.size("num_experts_per_tok"),
        width=keys.size("moe_intermediate_size"),
        shared=keys.size("n_shared_experts", default=0, least=0),
        scoring="sigmoid",
        biased=True,
        renormalize=keys.get(bool, "norm_topk_prob", default=True),
        scaling=keys.number("routed_scaling_factor"),
        groups=keys.size("n_group", default=1),
        top_groups=keys.size("topk_group", default=1),
    )


def _read(keys: Keys, experts: Experts, dense_default: int) -> ModelConfig:
    attention, positions = read_latent_attention(keys)
    require_full_attention(keys, positions)
    layers = read_layers(keys, attention, experts, dense_default)
    return read_model(keys, layers, positions, read_mtp(keys, LayerSpec(PreNorm(), attention, experts)))
