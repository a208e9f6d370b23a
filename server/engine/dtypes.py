"""`--kv-cache-dtype bfloat16` and `float16` convert nothing: as in vLLM, they must name the served dtype."""

from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig


def check_kv_dtype(config: EngineConfig, model: ModelConfig) -> None:
    wanted = config.kv_cache_dtype
    served = model.dtype if config.dtype == "auto" else config.dtype
    if config.dtype == "auto" and served == "float32":  # as `sizing.choose_dtype` does, which needs torch
        served = {"cpu": "float32", "cuda": "bfloat16", "auto": "bfloat16 only on a GPU"}[config.device]
    if wanted not in ("auto", "fp8", served):
        raise ConfigError(
            f"--kv-cache-dtype {wanted} must be the model's dtype, which is {served}: "
            f"pass --dtype {wanted}, or --kv-cache-dtype auto"
        )
