"""The keys of `config.json` for KDA, and for the MLA without RoPE that stands beside it."""

from mlaserve.models.errors import ConfigError
from mlaserve.models.hybrid_specs import DeltaAttention
from mlaserve.models.keys import Keys
from mlaserve.models.rope import no_rope
from mlaserve.models.specs import IndexerSpec, LatentAttention

_MOST_TAPS = 16  # the convolution's kernel finds them all in a tile
_HEAD_SIZES = (16, 32, 64, 128)


def read_delta_attention(keys: Keys) -> DeltaAttention:
    """Publishers write `linear_attn_config`, and transformers writes flat keys."""
    linear = keys.child("linear_attn_config")

    def size(name: str, flat_name: str) -> int:
        flat = keys.optional(int, flat_name)
        value = linear.size(name, default=flat)
        if flat not in (None, value):
            raise ConfigError(f"{keys.where} contradicts itself: {flat_name} differs from linear_attn_config's {name}")
        return value

    heads = size("num_heads", "linear_num_heads")
    dim = size("head_dim", "linear_head_dim")
    taps = size("short_conv_kernel_size", "linear_conv_kernel_dim")
    if dim not in _HEAD_SIZES:
        raise ConfigError(f"{linear.where}: head_dim={dim} is not supported, only one of {_HEAD_SIZES}")
    if not 2 <= taps <= _MOST_TAPS:
        raise ConfigError(f"{linear.where}: short_conv_kernel_size must be from 2 to {_MOST_TAPS}, not {taps}")
    bounds = {linear.optional(float, "gate_lower_bound"), keys.optional(float, "linear_lower_bound")} - {None}
    if len(bounds) > 1 or not all(bound and bound < 0 for bound in bounds):
        raise ConfigError(f"{linear.where}: gate_lower_bound must be one number below 0, not {bounds}")
    return DeltaAttention(
        heads=heads,
        dim=dim,
        taps=taps,
        lower_bound=next(iter(bounds), None),
        full_rank_gate=linear.get(bool, "use_full_rank_gate", default=False),
        rate_shape=(heads,),
    )


def read_unrotated_attention(keys: Keys) -> LatentAttention:
    """The key part that all heads share keeps its name in the config, but nothing rotates it."""
    keys.require("mla_use_nope", True)
    keys.require("rope_scaling")
    keys.child("rope_parameters").require("rope_type", "default")  # vLLM would scale the softmax for any other
    keys.child("rope_parameters").ignore("rope_theta")
    keys.ignore("rope_theta", "num_key_value_heads", "head_dim", "qk_head_dim")
    nope_dim = keys.size("qk_nope_head_dim")
    shared_dim = keys.size("qk_rope_head_dim", least=0)
    if shared_dim % 2:
        raise ConfigError(f"{keys.where}: qk_rope_head_dim must be even, not {shared_dim}")
    return LatentAttention(
        heads=keys.size("num_attention_heads"),
        query_rank=keys.size("q_lora_rank", default=0, least=0) or None,
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=keys.size("v_head_dim"),
        rope=no_rope(shared_dim),
        softmax_scale=(nope_dim + shared_dim) ** -0.5,
    )


def unrotated_indexer(heads: int, dim: int, norm_eps: float) -> IndexerSpec:
    """The kernels hold a head as two tiles, of which they rotate one. Here that half is turned by no angle."""
    return IndexerSpec(heads, dim, no_rope(dim // 4 * 2), rope_first=False, norm_eps=norm_eps)
