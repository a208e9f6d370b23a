"""GLM, from 4.5 to 5.3: a bare name, and then a tag for each key and each value."""

from mlaserve.server.text.tools import GAP, NAME, ArgumentTags, Markup, ToolFormat


def tagged_format(suffix: str) -> ToolFormat:
    return ToolFormat(
        begin=f"<tool_call{suffix}>",
        head="{name}",
        head_pattern=rf"{NAME}{GAP}(?P<next><arg_key{suffix}>|</tool_call{suffix}>|\{{)",
        tags=ArgumentTags(
            key_open=f"<arg_key{suffix}>",
            key_close=f"</arg_key{suffix}>",
            value_open=f"<arg_value{suffix}>",
            value_close=f"</arg_value{suffix}>",
        ),
        end=f"</tool_call{suffix}>",
    )


GLM = Markup(clue="<arg_key>", format=tagged_format(""))
