"""What can be checked from `config.json` alone, before any process starts or any weight is fetched."""

import logging
from pathlib import Path

from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import inspect_config
from mlaserve.models.files import locate
from mlaserve.server.config import EngineConfig

logger = logging.getLogger(__name__)


def read_model(config: EngineConfig) -> tuple[Path, ModelConfig]:
    """Each command calls this once, so warnings about the config belong here and not in the ranks."""
    folder = locate(config.model, config.revision, config.download_dir)
    model, unknown = inspect_config(folder, config.hf_overrides)
    if unknown:
        logger.warning(
            "ignoring unknown keys of %s: %s. If they change the model, its output will be wrong",
            "config.json and --hf-overrides" if config.hf_overrides else "config.json",
            ", ".join(unknown),
        )
    model.check_tp(config.tensor_parallel_size)
    model.check_dcp(config.decode_context_parallel_size, drafting=config.num_speculative_tokens > 0)
    if (config.max_model_len or 0) > model.max_positions:
        raise ConfigError(
            f"--max-model-len {config.max_model_len:,} exceeds the model's {model.max_positions:,} positions"
        )
    if config.num_speculative_tokens and not model.drafter:
        raise ConfigError("speculation needs a draft layer, and this model's num_nextn_predict_layers is 0")
    if (
        config.num_speculative_tokens
        and model.drafter
        and config.speculative_method not in (None, model.drafter.method)
    ):
        raise ConfigError(
            f"--speculative-config names the method {config.speculative_method}, "
            f"but this checkpoint's drafter is {model.drafter.method}"
        )
    return folder, model


def fetch_weights(config: EngineConfig, folder: Path, model: ModelConfig) -> Path:
    """Takes what `read_model` gave.

    Each rank checks that the launch fits its GPU. Where a download comes first, so does that check.
    """
    if config.load_format == "dummy" or Path(config.model).expanduser().is_dir():
        return folder
    if config.device != "cpu" and not any(folder.glob("*.safetensors")):
        from mlaserve.server.memory.capacity import check_visible_gpus  # imports torch, which takes seconds

        check_visible_gpus(config, model)
    return locate(config.model, config.revision, config.download_dir, weights=True)
