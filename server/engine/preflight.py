"""What can be checked from `config.json` alone, before any process starts or any weight is fetched."""

import logging
from pathlib import Path

from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import inspect_config
from mlaserve.models.families.drafts import with_draft_checkpoint
from mlaserve.models.files import locate
from mlaserve.server.config import EngineConfig
from mlaserve.server.process.checkpoints import draft_folder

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
    if draft := draft_folder(config, fetched=False):
        model, unknown = with_draft_checkpoint(model, draft)
        if unknown:
            logger.warning(
                "ignoring unknown keys of the draft checkpoint's config.json: %s. "
                "If they change the drafter, fewer drafts will be accepted",
                ", ".join(unknown),
            )
    model.check_tp(config.tensor_parallel_size)
    model.check_dcp(config.decode_context_parallel_size, drafting=config.num_speculative_tokens > 0)
    if (config.max_model_len or 0) > model.max_positions:
        raise ConfigError(
            f"--max-model-len {config.max_model_len:,} exceeds the model's {model.max_positions:,} positions"
        )
    if config.num_speculative_tokens:
        _check_drafter(config, model)
    return folder, model


def _check_drafter(config: EngineConfig, model: ModelConfig) -> None:
    drafter = model.drafter
    if not drafter:
        raise ConfigError(
            "speculation needs a draft layer, and this model's num_nextn_predict_layers is 0. "
            'Name a draft checkpoint as "model" in --speculative-config'
        )
    whose = "the draft checkpoint's" if drafter.checkpoint else "this checkpoint's"
    if config.speculative_method not in (None, drafter.method):
        raise ConfigError(
            f"--speculative-config names the method {config.speculative_method}, "
            f"but {whose} drafter is {drafter.method}"
        )
    if config.num_speculative_tokens > drafter.most_drafts:
        raise ConfigError(
            f"--speculative-config asks for {config.num_speculative_tokens} drafts, "
            f"but {whose} drafter makes at most {drafter.most_drafts}"
        )


def fetch_weights(config: EngineConfig, folder: Path, model: ModelConfig) -> Path:
    """Takes what `read_model` gave.

    Each rank checks that the launch fits its GPU. Where a download comes first, so does that check.
    """
    if config.load_format == "dummy":
        return folder
    local = Path(config.model).expanduser().is_dir()
    if not local and config.device != "cpu" and not any(folder.glob("*.safetensors")):
        from mlaserve.server.memory.capacity import check_visible_gpus  # imports torch, which takes seconds

        check_visible_gpus(config, model)
    draft_folder(config, weights=True, fetched=False)
    return folder if local else locate(config.model, config.revision, config.download_dir, weights=True)
