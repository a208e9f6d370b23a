"""The ways in which a conversation becomes a prompt. A new one is a file here and an entry in `PROMPT_FORMATS`."""

import logging

from mlaserve.server.text.prompt_formats.base import PromptFormat, PromptSources
from mlaserve.server.text.prompt_formats.deepseek_v4 import DeepSeekV4Format, DeepSeekV41Format
from mlaserve.server.text.prompt_formats.deepseek_v32 import DeepSeekV32Format
from mlaserve.server.text.prompt_formats.jinja import JinjaFormat
from mlaserve.server.text.prompt_formats.kimi_k3 import KimiK3Format

logger = logging.getLogger(__name__)

# By the names that `ModelConfig.prompt_format` and --tokenizer-mode give.
PROMPT_FORMATS: dict[str, type[PromptFormat]] = {
    "jinja": JinjaFormat,
    "deepseek_v32": DeepSeekV32Format,
    "deepseek_v4": DeepSeekV4Format,
    "deepseek_v41": DeepSeekV41Format,
    "kimi_k3": KimiK3Format,
}
_TEMPLATE_MODES = ("hf", "slow", "hy_v4")  # vLLM's names for using the checkpoint's chat template


def load_prompt_format(family_format: str, sources: PromptSources) -> PromptFormat | None:
    """None if it would be a chat template, and there is none."""
    kind = _choose(family_format, sources)
    return None if kind is JinjaFormat and not sources.template else kind(sources)


def _choose(family_format: str, sources: PromptSources) -> type[PromptFormat]:
    mode = sources.config.tokenizer_mode
    if sources.config.chat_template is not None:
        if PROMPT_FORMATS.get(mode, JinjaFormat) is not JinjaFormat:
            logger.warning("--tokenizer-mode %s is ignored: --chat-template makes the prompts", mode)
        return JinjaFormat
    if mode in _TEMPLATE_MODES:
        return JinjaFormat
    if mode in PROMPT_FORMATS:
        return PROMPT_FORMATS[mode]
    if mode != "auto":
        logger.warning(
            "--tokenizer-mode %s is ignored: the model's own tokenizer file and prompt format are used", mode
        )
    kind = PROMPT_FORMATS[family_format]
    if sources.template and not kind.has_files(sources):  # such as DeepSeek-V3.2-Exp, which has V3.1's prompts
        logger.info("The checkpoint has a chat template in place of the files of %s, and it is used", family_format)
        return JinjaFormat
    return kind
