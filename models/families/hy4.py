"""Hy4: GLM-5.2's layers, with sinks and a gate in the attention, clamped experts and several residual streams."""

from msgspec.structs import replace

from mlaserve.models.config import LayerSpec, ModelConfig, Names
from mlaserve.models.families.common import read_layers, read_model, read_mtp
from mlaserve.models.families.deepseek import read_v3_experts
from mlaserve.models.families.mla import read_indexer, read_latent_attention, read_sparse_mixers, sparse
from mlaserve.models.keys import Keys
from mlaserve.models.specs import HyperConnections, PreNorm

_STACKED_EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
_MIXING_TENSORS = (
    ("input_layernorm", "hc_attn_layer.hc_pre.hc_"),
    ("post_attention_layernorm", "hc_mlp_layer.hc_pre.hc_"),
    ("norm", "hc_head.hc_head_"),
)


def read(keys: Keys) -> ModelConfig:
    for switch in ("use_mla", "use_dsa", "enable_ihc", "gated_mla", "learnable_sink"):
        keys.require(switch, True)
    keys.require("gating_type", "elementwise")
    keys.ignore("learnable_sink_init", "bitwise_backward_align")  # for training
    experts = replace(read_v3_experts(keys), swiglu_limit=keys.number("swiglu_limit", default=10.0))
    dense_attention, positions = read_latent_attention(keys)
    indexer = read_indexer(keys, dense_attention, adjacent_pairs=True, rope_first=False)
    attention = replace(sparse(keys, dense_attention, indexer), sinks=True, gate="linear_gate")
    residual = HyperConnections(
        streams=keys.size("hc_mult", default=4),
        eps=keys.get(float, "hc_eps", default=1e-6),
        magnitude=keys.number("hc_magnitude", default=2.0),
        prefixes=_MIXING_TENSORS,
    )
    layers = read_layers(keys, read_sparse_mixers(keys, attention, period=4), experts, dense_default=1)
    drafter = read_mtp(keys, LayerSpec(PreNorm(), attention, experts), norm="final_layernorm", copies=False)
    names = Names(
        bare=_STACKED_EXPERTS, draft_layers=("model.mtp_layers", len(layers)), stacked_experts=_STACKED_EXPERTS
    )
    return replace(
        read_model(keys, [replace(layer, residual=residual) for layer in layers], positions, drafter, names),
        final_norm=replace(residual, magnitude=None),
        float32_head=keys.get(bool, "enable_lm_head_fp32", default=False),
    )
