"""What the nodes of one engine must have in common: their settings and their patience."""

import hashlib
from importlib.metadata import version
from typing import Any

import msgspec

from mlaserve.models.config import ModelConfig
from mlaserve.server.config import EngineConfig

PULSE_SECONDS = 1
SILENCE_SECONDS = 6
_LEAST_START_SECONDS = 300  # a cold import of torch, or one large kernel's compilation, shows no progress for minutes
# Places and roles differ between nodes. `hf_overrides` and a draft checkpoint are compared through the model.
_PLACES = ("model", "download_dir", "tuning_file", "profile_dir", "report_dir", "master_addr", "master_port")
_OWN_BUSINESS = (
    *_PLACES,
    "speculative_model",
    "first_rank",
    "local_ranks",
    "hf_overrides",
    "safetensors_load_strategy",
    "log_format",
    "kv_events_config",
    "kv_transfer_config",
    "kv_transfer_peers",
)


def start_timeout(config: EngineConfig) -> float:
    """How long a process may go without progress during the start."""
    return max(config.distributed_timeout_seconds, _LEAST_START_SECONDS)


def shared_settings(config: EngineConfig, model: ModelConfig) -> dict[str, Any]:
    settings = {key: value for key, value in msgspec.to_builtins(config).items() if key not in _OWN_BUSINESS}
    transfer = config.kv_transfer_config
    return settings | {
        "kv_connector and kv_role": transfer and f"{transfer.kv_connector} as {transfer.kv_role}",
        "the version of mlaserve": version("mlaserve"),
        "the version of torch": version("torch"),
        "the digest of config.json": hashlib.sha256(msgspec.json.encode(model)).hexdigest()[:12],
    }
