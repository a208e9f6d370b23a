"""The markups in which models write tool calls. A new one is a file here and an entry in `MARKUPS`."""

import re
from collections.abc import Iterable

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.markups import deepseek, dsml, glm, granite, hunyuan, kimi, xtml
from mlaserve.server.text.tools import Markup, ToolFormat

# By the names of vLLM's parsers. Where the clues of several fit, the first wins.
MARKUPS: dict[str, Markup] = {
    "deepseek_v41": dsml.V41,
    "deepseek_v4": dsml.V4,
    "deepseek_v32": dsml.V32,
    "deepseek_v31": deepseek.V31,
    "deepseek_v3": deepseek.V3,
    "kimi_k3": xtml.K3,
    "kimi_k2": kimi.K2,
    "hy_v3": hunyuan.V3,
    "hy_v4": hunyuan.V4,
    "glm47": glm.GLM,
    "glm45": glm.GLM,
    "granite": granite.GRANITE,
}
FORMATS = {name: markup.format for name, markup in MARKUPS.items()}


def choose_format(name: str | None, evidence: Iterable[str]) -> ToolFormat | None:
    """The named format, or else the one whose clue is in the earliest text of `evidence`."""
    if name is not None and name not in MARKUPS:
        raise ConfigError(f"--tool-call-parser {name} is not supported; these are: {', '.join(MARKUPS)}")
    for text in evidence:
        for markup in [MARKUPS[name]] if name else MARKUPS.values():
            if clue := re.search(markup.clue, text):
                return markup.with_suffix(clue["suffix"] or "") if markup.with_suffix else markup.format
    return FORMATS[name] if name else None
