"""Kimi-K2, which has DeepSeek-V3's layers, and K2.5, which wraps it in a multimodal model."""

from msgspec.structs import replace

from mlaserve.models.config import ModelConfig, Names
from mlaserve.models.errors import ConfigError
from mlaserve.models.families.deepseek import read_v3
from mlaserve.models.keys import Keys

_VISION_KEYS = (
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


def read_k2(keys: Keys) -> ModelConfig:
    return read_v3(keys)


def read_k25(keys: Keys) -> ModelConfig:
    """The text part of a multimodal checkpoint."""
    inherited = {key: keys.values.get(key) for key in ("dtype", "quantization_config", "eos_token_id")}
    own = keys.child("text_config")
    methods = {part.child("quantization_config").values.get("quant_method") for part in (keys, own)} - {None}
    if len(methods) > 1:
        raise ConfigError(f"{keys.where} contradicts itself: it and its text_config give quant_method {methods}")
    del keys.children["quantization_config"]  # it is read below, as the text model's
    text = keys.adopt("text_config", inherited | own.values | {"model_type": "kimi_k2"})
    config = read_k2(text)

    # Whether the head is tied shows in the tensors, which the loader checks.
    keys.ignore(*inherited, "torch_dtype", "tie_word_embeddings", *_VISION_KEYS)
    for key in text.asked.intersection(keys.unread()):
        if keys.values[key] != text.values.get(key):
            raise ConfigError(f"{keys.where}: {key} has no effect at the top level; put it under text_config")
        keys.ignore(key)
    names = Names(prefix="language_model.", foreign=("vision_tower.", "mm_projector."))
    return replace(config, names=names, quantization=replace(config.quantization, prefix=names.prefix))
