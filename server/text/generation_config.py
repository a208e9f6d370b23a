"""What `generation_config.json` and the flags that override it say."""

import logging
from pathlib import Path
from typing import Any

from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json
from mlaserve.models.keys import Keys
from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Options, convert

logger = logging.getLogger(__name__)
MODEL_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def end_ids(generation: dict[str, Any]) -> list[int]:
    ids = generation.get("eos_token_id")
    keys = Keys({"eos_token_id": [ids] if isinstance(ids, int) else ids}, "generation_config.json")
    return keys.get(list[int], "eos_token_id", default=[])


def sampling_defaults(config: TextConfig, published: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """The sampling values for requests that omit them, and the cap on a reply's length."""
    if config.generation_config == "auto":
        values = published
    elif config.generation_config == "vllm":
        values = {}
    else:
        values = read_json(Path(config.generation_config).expanduser() / "generation_config.json")
    if unknown := config.override_generation_config.keys() - {*MODEL_DEFAULTS, "max_new_tokens", "eos_token_id"}:
        raise ConfigError(f"--override-generation-config cannot set {', '.join(sorted(unknown))}")
    values = values | config.override_generation_config
    try:
        fields = {key: values.get(key) for key in MODEL_DEFAULTS}
        options = convert(fields | {"max_tokens": values.get("max_new_tokens")}, Options)
    except RequestError as error:
        raise ConfigError(f"the generation config is invalid: {error}") from error
    defaults = {key: value for key in MODEL_DEFAULTS if (value := getattr(options, key)) is not None}
    if defaults or options.max_tokens:
        cap = f"; replies are capped at {options.max_tokens} tokens" if options.max_tokens else ""
        logger.info("Sampling defaults from the generation config: %s%s", defaults, cap)
    return defaults, options.max_tokens
