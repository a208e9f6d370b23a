"""From a publisher's `config.json` to a `ModelConfig`. Each family is one file of this package."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import (
    deepseek,
    deepseek_v4,
    deepseek_v41,
    glm,
    glm_next,
    granite,
    hy3,
    hy4,
    kimi,
    kimi_linear,
)
from mlaserve.models.families.drafts import is_draft_checkpoint
from mlaserve.models.files import read_json
from mlaserve.models.keys import Keys
from mlaserve.models.quantization import read_other_files
from mlaserve.models.unread import unknown_keys

FAMILIES: dict[str, Callable[[Keys], ModelConfig]] = {  # by model_type
    "deepseek_v2": deepseek.read_v2,
    "deepseek_v3": deepseek.read_v3,
    "deepseek_v32": deepseek.read_v32,
    "deepseek_v4": deepseek_v4.read,
    "deepseek_v41": deepseek_v41.read,
    "kimi_k2": kimi.read_k2,
    "kimi_k25": kimi.read_k25,
    "kimi_linear": kimi_linear.read,
    "kimi_k3": kimi_linear.read_k3,
    "kimi_k31": kimi_linear.read_k31,
    "glm4_moe_lite": glm.read_flash,
    "glm_moe_dsa": glm.read_v5,
    "glm5_next": glm_next.read,
    "hy_v3": hy3.read,
    "hy_v4": hy4.read,
    "granitemoe": granite.read,
}


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    return inspect_config(folder, overrides)[0]


def inspect_config(folder: Path, overrides: dict[str, Any] | None = None) -> tuple[ModelConfig, list[str]]:
    """The model, and the names of the keys that were ignored without being known as harmless."""
    values = _merge(read_json(folder / "config.json"), overrides or {})
    if is_draft_checkpoint(values):
        raise ConfigError(
            f"{folder} is a draft checkpoint. Serve the model that it drafts for, and name this one with --spec-model"
        )
    config, unknown = _parse(values)
    return replace(config, quantization=read_other_files(folder, config.quantization)), unknown


def parse_config(values: dict[str, Any]) -> ModelConfig:
    return _parse(values)[0]


def _parse(values: dict[str, Any]) -> tuple[ModelConfig, list[str]]:
    keys = Keys(values)
    model_type = keys.get(str, "model_type")
    if model_type not in FAMILIES:
        raise ConfigError(f"the architecture {model_type!r} is not supported; these are: {', '.join(FAMILIES)}")
    config = FAMILIES[model_type](keys)
    return config, list(unknown_keys(keys))


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        k: _merge(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | changes | nested
