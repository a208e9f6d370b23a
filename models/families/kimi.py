"""Kimi-K2, which has DeepSeek-V3's layers, and K2.5, which wraps it in a multimodal model."""

from msgspec.structs import replace

from mlaserve.models.config import ModelConfig, Names
from mlaserve.models.families.common import read_text_model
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
    config = read_text_model(keys, "kimi_k2", read_k2, _VISION_KEYS)
    names = Names(prefix="language_model.", foreign=("vision_tower.", "mm_projector."))
    return replace(config, names=names, quantization=replace(config.quantization, prefix=names.prefix))
