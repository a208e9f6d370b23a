"""The first lines of a server's log: what runs, and with which settings."""

import json
import logging
import platform
import re
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec import Struct

logger = logging.getLogger(__name__)

_LONGEST_TEMPLATE = 200  # a longer one is the template itself, not its file


def log_summary(*configs: Struct) -> None:
    versions = {"mlaserve": version("mlaserve"), "torch": version("torch"), "python": platform.python_version()}
    logger.info("mlaserve %s (torch %s, Python %s)", *versions.values(), extra={"fields": {"versions": versions}})
    settings: dict[str, Any] = {}
    for config in configs:
        settings |= msgspec.to_builtins(config)
    settings["api_key"] = ["***" for _ in settings["api_key"]]
    if endpoint := settings["otlp_traces_endpoint"]:  # it may hold a password, or a token in its query
        settings["otlp_traces_endpoint"] = re.sub(r"[^/]+(?=@)|(?<=\?).+", "***", endpoint)
    if len(template := settings.get("chat_template") or "") > _LONGEST_TEMPLATE:
        settings["chat_template"] = f"({len(template)} characters)"
    listing = " ".join(f"{name}={json.dumps(value)}" for name, value in settings.items() if value is not None)
    logger.info("Settings: %s", listing, extra={"fields": {"settings": settings}})
