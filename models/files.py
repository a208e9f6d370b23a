"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from mlaserve.models.errors import ConfigError

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_METADATA = ["*.json", "*.jinja", "*.model"]
# In place of a chat template. They are read, and never run.
_PROMPT_ENCODERS = ["encoding/encoding*.py", "encoding_*.py"]
_LFS_POINTER = b"version https://git-lfs"


def locate(
    model: str, revision: str | None = None, cache: str | None = None, *, weights: bool = False, fetched: bool = False
) -> Path:
    """The folder that holds `model`, downloading configuration and tokenizer, and the weights if asked.

    If it was `fetched` before, the hub is not asked again.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if folder.exists():
        raise ConfigError(f"{model} is a file; name the folder that holds config.json")
    if not _HUB_NAME.fullmatch(model):
        raise ConfigError(f"the folder {model} does not exist")

    from huggingface_hub import constants, snapshot_download

    patterns = [*_METADATA, "*.safetensors"] if weights else _METADATA
    try:
        found = snapshot_download(
            model,
            revision=revision,
            cache_dir=cache,
            allow_patterns=[*patterns, *_PROMPT_ENCODERS],
            ignore_patterns=[f"*/{pattern}" for pattern in patterns],  # those in subfolders
            local_files_only=fetched or constants.HF_HUB_OFFLINE,  # or some releases still ask for a list of files
        )
    except Exception as error:  # among them those of an HTTP client, which differs between releases
        reason = " ".join(str(error).split())
        if snapshot := getattr(error, "snapshot_path", None):
            # Another program cached only what it reads. A missing file that we need is named when it is opened.
            logger.warning("using the cached files as they are. %s", reason)
            return Path(snapshot)
        if constants.HF_HUB_OFFLINE:
            raise ConfigError(
                f"HF_HUB_OFFLINE is set, and {cache or constants.HF_HUB_CACHE} does not hold {model} "
                f"at revision {revision or 'main'}"
            ) from error
        raise ConfigError(f"{model} is not a folder, and the hub did not provide it: {reason}") from error
    return Path(found)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    """Given bytes, `json.loads` takes UTF-8, UTF-16 and UTF-32, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    refuse_lfs_pointer(path, data)
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return value
