"""Hy3 and Hy4: GLM's tags inside an outer one. Released checkpoints add a suffix, as in `<tool_call:opensource>`."""

from msgspec.structs import replace

from mlaserve.server.text.markups.glm import tagged_format
from mlaserve.server.text.tools import GAP, NAME, Markup, ToolFormat


def _v4(suffix: str) -> ToolFormat:
    return replace(tagged_format(suffix), open=f"<tool_calls{suffix}>", close=f"</tool_calls{suffix}>")


def _v3(suffix: str) -> ToolFormat:
    """With a separator after the name, and a line for each tag."""
    newer = _v4(suffix)
    assert newer.tags
    return replace(
        newer,
        open=newer.open + "\n",
        head=f"{{name}}<tool_sep{suffix}>\n",
        head_pattern=f"{NAME}{GAP}<tool_sep{suffix}>",
        tags=replace(newer.tags, key_close=newer.tags.key_close + "\n", between="\n"),
        tail="\n",
        between="\n",
        close="\n" + newer.close,
    )


V3 = Markup(clue=r"<tool_sep(?P<suffix>:\w+)?>", format=_v3(""), with_suffix=_v3)
V4 = Markup(clue=r"<tool_calls(?P<suffix>:\w+)?>", format=_v4(""), with_suffix=_v4)
