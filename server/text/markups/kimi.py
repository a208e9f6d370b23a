"""Kimi K2 and K2.5: JSON between added tokens. A call's id holds its name, so past ids teach the model its form."""

from mlaserve.server.text.tools import GAP, NAME, Markup, ToolFormat

_ID = "functions.{name}:{index}"

K2 = Markup(
    clue=r"<\|tool_call_begin\|>",
    format=ToolFormat(
        open="<|tool_calls_section_begin|>",
        begin="<|tool_call_begin|>",
        head=_ID + "<|tool_call_argument_begin|>",
        head_pattern=rf"(?P<id>(?:functions\.)?{NAME}(?::\d{{1,9}})?){GAP}<\|tool_call_argument_begin\|>",
        end="<|tool_call_end|>",
        close="<|tool_calls_section_end|>",
        id=_ID,
    ),
)
