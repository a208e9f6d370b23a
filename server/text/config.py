"""The text layer's settings."""

from typing import Any

from msgspec import Struct


class TextConfig(Struct, frozen=True, kw_only=True):
    """Field names are vLLM's flag names."""

    tokenizer: str | None = None  # a folder; None: the model's
    tokenizer_mode: str = "auto"  # or the name of a prompt format
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    chat_template_content_format: str = "auto"  # "string": a message's parts are joined before the template sees them
    default_chat_template_kwargs: dict[str, Any] = {}
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False
    reasoning_parser: str | None = None
    generation_config: str = "auto"  # or "vllm" for neutral defaults, or a folder
    override_generation_config: dict[str, Any] = {}
