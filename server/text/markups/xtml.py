"""XTML, Kimi K3's markup. Only a tag's brackets are added tokens, so every marker is a sequence of ids."""

import re

from mlaserve.server.text.tools import GAP, NAME, ArgumentTags, Frame, Markup, ToolFormat

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEP = "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"


def open_tag(element: str, /, **attributes: str) -> str:
    return OPEN + element + "".join(f' {key}="{value}"' for key, value in attributes.items()) + SEP


def close_tag(element: str) -> str:
    return CLOSE + element + SEP


FRAME = Frame(
    opener=OPEN,
    closer=CLOSE,
    think_open=open_tag("think"),
    think_close=close_tag("think"),
    answer_open=open_tag("response"),
    answer_close=close_tag("response"),
    end=close_tag("message"),
)

K3 = Markup(
    clue=rf"{re.escape(OPEN)}(?:tools|message)|{re.escape(END_OF_MESSAGE)}",
    format=ToolFormat(
        open=open_tag("tools"),
        begin=OPEN + "call",
        head=' tool="{name}" index="{index}"' + SEP,
        head_pattern=rf'tool="{NAME}"(?:{GAP}index="\d{{1,9}}")?{GAP}{re.escape(SEP)}',
        first_index=1,
        tags=ArgumentTags(
            key_open=OPEN + 'argument key="',
            key_close='"',
            value_open=SEP,
            string_open=' type="string"' + SEP,
            json_open=' type="{type}"' + SEP,
            value_close=close_tag("argument"),
            has_entities=True,
        ),
        object_open=open_tag("json", type="object"),
        object_close=close_tag("json"),
        end=close_tag("call"),
        close=close_tag("tools"),
        frame=FRAME,
    ),
)
