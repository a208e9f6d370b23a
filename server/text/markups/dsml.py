"""DSML, DeepSeek's markup from V3.2 on: tags in ordinary text, whose names start with one added token."""

from mlaserve.server.text.tools import GAP, NAME, ArgumentTags, Markup, ToolFormat

TOKEN = "｜DSML｜"


def _dsml(calls: str, call: str, argument: str) -> ToolFormat:
    """The generations differ in these three names of tags."""
    return ToolFormat(
        open=f"<{TOKEN}{calls}>\n",
        begin=f"<{TOKEN}{call}",
        head=' name="{name}">\n',
        head_pattern=f'name="{NAME}"{GAP}>',
        tags=ArgumentTags(
            key_open=f'<{TOKEN}{argument} name="',
            key_close='"',
            value_open=">",
            string_open=' string="true">',
            json_open=' string="false">',
            value_close=f"</{TOKEN}{argument}>",
            between="\n",
        ),
        tail="\n",
        end=f"</{TOKEN}{call}>",
        between="\n",
        close=f"\n</{TOKEN}{calls}>",
    )


V41_NAMES = (" calls", " invoke", " parameter")

# All generations have the token, so only a prompt can show that a checkpoint is one of the newer.
V41 = Markup(clue=f"<{TOKEN} calls>", format=_dsml(*V41_NAMES))
V4 = Markup(clue=f"<{TOKEN}tool_calls>", format=_dsml("tool_calls", "invoke", "parameter"))
V32 = Markup(clue=TOKEN, format=_dsml("function_calls", "invoke", "parameter"))
