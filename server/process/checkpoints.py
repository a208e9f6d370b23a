"""The model that a launch serves, as each of its processes reads it: with any draft checkpoint's drafter."""

from pathlib import Path

from mlaserve.models.config import ModelConfig
from mlaserve.models.families import read_config
from mlaserve.models.families.drafts import with_draft_checkpoint
from mlaserve.models.files import locate
from mlaserve.server.config import EngineConfig


def draft_folder(config: EngineConfig, *, weights: bool = False, fetched: bool = True) -> Path | None:
    """A node's first process fetches it, and the others find that copy."""
    if not (config.speculative_model and config.num_speculative_tokens):
        return None
    revision = config.speculative_revision
    return locate(config.speculative_model, revision, config.download_dir, weights=weights, fetched=fetched)


def served_model(config: EngineConfig, folder: Path) -> ModelConfig:
    model = read_config(folder, config.hf_overrides)
    draft = draft_folder(config)
    return with_draft_checkpoint(model, draft)[0] if draft else model
