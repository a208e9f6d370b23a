"""The keys of `config.json` that families spell alike."""

from collections.abc import Callable, Sequence

from mlaserve.kernels.formats import Limit
from mlaserve.models.config import DrafterSpec, LayerSpec, ModelConfig, Mtp, Names
from mlaserve.models.errors import ConfigError
from mlaserve.models.keys import Keys
from mlaserve.models.quantization import Quantization, read_quantization
from mlaserve.models.specs import DenseMlp, Experts, MixerSpec, PreNorm, SparseLatentAttention


def read_model(
    keys: Keys,
    layers: Sequence[LayerSpec],
    positions: int,
    drafter: DrafterSpec | None = None,
    names: Names | None = None,
    quantization: Quantization | None = None,
    activation: str = "silu",
) -> ModelConfig:
    """Around layers that the family has put together. The final norm is of the last layer's kind."""
    keys.require("hidden_act", activation)
    keys.require("attention_bias", False)
    keys.require("mlp_bias", False)
    keys.ignore("eos_token_id", "torch_dtype")  # read below, but not always through `keys`
    eos = keys.values.get("eos_token_id", [])
    eos_ids = Keys({"eos_token_id": eos if isinstance(eos, list) else [eos]}).get(list[int], "eos_token_id")
    return ModelConfig(
        model_type=keys.get(str, "model_type"),
        vocab_size=keys.size("vocab_size"),
        hidden_size=keys.size("hidden_size"),
        layers=tuple(layers),
        final_norm=layers[-1].residual,
        drafter=drafter,
        norm_eps=keys.number("rms_norm_eps"),
        max_positions=positions,
        dtype=keys.optional(str, "dtype") or keys.get(str, "torch_dtype", default="bfloat16"),
        tied_head=keys.get(bool, "tie_word_embeddings", default=False),
        names=names or Names(),
        quantization=quantization or read_quantization(keys.child("quantization_config")),
        eos_token_ids=tuple(eos_ids),
    )


def read_text_model(
    keys: Keys, model_type: str, read: Callable[[Keys], ModelConfig], vision_keys: Sequence[str]
) -> ModelConfig:
    """The text part of a multimodal checkpoint, which `read` gets as a `model_type` of its own."""
    inherited = {key: keys.values.get(key) for key in ("dtype", "quantization_config", "eos_token_id")}
    own = keys.child("text_config")
    methods = {part.child("quantization_config").values.get("quant_method") for part in (keys, own)} - {None}
    if len(methods) > 1:
        raise ConfigError(f"{keys.where} contradicts itself: it and its text_config give quant_method {methods}")
    del keys.children["quantization_config"]  # it is read below, as the text model's
    text = keys.adopt("text_config", inherited | own.values | {"model_type": model_type})
    config = read(text)

    # Whether the head is tied shows in the tensors, which the loader checks.
    keys.ignore(*inherited, "torch_dtype", "tie_word_embeddings", *vision_keys)
    for key in text.asked.intersection(keys.unread()):
        if keys.values[key] != text.values.get(key):
            raise ConfigError(f"{keys.where}: {key} has no effect at the top level; put it under text_config")
        keys.ignore(key)
    return config


def read_layers(
    keys: Keys, mixers: MixerSpec | list[MixerSpec], experts: Experts, dense_default: int, dense_limit: Limit = None
) -> list[LayerSpec]:
    """With one mixer for all layers or one for each. Some have a dense MLP and the others experts."""
    dense = DenseMlp(keys.size("intermediate_size"), dense_limit)
    feed_forwards = [experts if moe else dense for moe in _has_experts(keys, dense_default)]
    each = mixers if isinstance(mixers, list) else [mixers] * len(feed_forwards)
    return [LayerSpec(PreNorm(), *parts) for parts in zip(each, feed_forwards, strict=True)]


def read_mtp(keys: Keys, layer: LayerSpec, norm: str = "shared_head.norm", copies: bool = True) -> Mtp | None:
    stored = keys.size("num_nextn_predict_layers", "num_mtp_layers", default=0, least=0)
    sparse = isinstance(layer.mixer, SparseLatentAttention)
    shares_selection = sparse and keys.get(bool, "index_share_for_mtp_iteration", default=False)
    return Mtp(layer, stored, norm, copies, shares_selection) if stored else None


def read_head_counts(keys: Keys) -> tuple[int, int, int]:
    """Of grouped-query attention: query heads, KV heads, and the width of each."""
    heads = keys.size("num_attention_heads")
    kv_heads = keys.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise ConfigError(f"{keys.where}: {kv_heads} KV heads do not divide {heads} attention heads")
    return heads, kv_heads, keys.size("head_dim", default=keys.size("hidden_size") // heads)


def require_full_attention(keys: Keys, positions: int) -> None:
    """A sliding window asks for nothing if it is switched off, no layer has it, or no context can outgrow it."""
    kinds = keys.get(list[str], "layer_types", default=[])
    if others := sorted(set(kinds) - {"full_attention", "attention"}):
        raise ConfigError(f"{keys.where}: layer_types holds {others}, and only 'full_attention' is supported")
    keys.ignore("max_window_layers", "sliding_window_pattern")
    window = keys.get(int, "sliding_window", default=0)
    switched_on = keys.get(bool, "use_sliding_window", default=True)
    if switched_on and not kinds and 0 < window < positions:
        keys.require("sliding_window")


def _has_experts(keys: Keys, dense_default: int) -> tuple[bool, ...]:
    layers = keys.size("num_hidden_layers")
    if kinds := keys.optional(list[str], "mlp_layer_types"):
        keys.ignore("first_k_dense_replace", "moe_layer_freq")
        if len(kinds) < layers or not set(kinds) <= {"dense", "sparse"}:
            raise ConfigError(f"{keys.where}: mlp_layer_types needs 'dense' or 'sparse' for each of {layers} layers")
        return tuple(kind == "sparse" for kind in kinds[:layers])
    dense = keys.size("first_k_dense_replace", default=dense_default, least=0)
    period = keys.size("moe_layer_freq", default=1)
    return tuple(layer >= dense and layer % period == 0 for layer in range(layers))
