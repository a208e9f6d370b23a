"""Granite 3: a JSON list. The template asks for an added token before it, but 3.1 writes a plain tag instead."""

from msgspec.structs import replace

from mlaserve.server.text.tools import JSON_LIST, Markup

GRANITE = Markup(
    clue=r"<\|tool_call\|>",
    format=replace(JSON_LIST, begin="<|tool_call|>", other_begins=("<tool_call>",)),
)
