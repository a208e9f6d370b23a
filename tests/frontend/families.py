"""Each model family's tool markup, spelled out apart from the code under test, with a template that writes it."""

import re
from dataclasses import dataclass

from support.tokenizers import TEMPLATE

WEATHER = {
    "name": "weather",
    "description": "The forecast",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 4}, "days": {"enum": [1, 2, 3]}},
        "required": ["city", "days"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "now"}}]
CALLS = [("weather", {"city": "75", "days": 2}), ("now", {})]  # what every family's `markup` says
ARGUMENTS = '{"city": "75", "days": 2}'


@dataclass
class Family:
    markers: list
    markup: str
    template: str


def template(before, call, after, shows_tools=True):
    """`call` is Jinja for one call, with its function as `f`."""
    tools = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}" if shows_tools else ""
    calls = f"{before}{{% for call in message.tool_calls %}}{{% set f = call.function %}}{call}{{% endfor %}}{after}"
    turn = "{{- '<|' + message.role + '|>' + message.content + '<|end|>' -}}"
    full = turn.replace(" + '<|end|>'", "") + "{% if message.tool_calls %}" + calls + "{% endif %}<|end|>"
    return TEMPLATE.replace(turn, full).replace("{{- bos_token -}}", "{{- bos_token -}}" + tools)


CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DEEPSEEK = [CALLS_BEGIN, CALLS_END, BEGIN, SEP, END]
KIMI = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"]
KIMI += ["<|tool_calls_section_end|>"]
TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
PAIRS = (
    "{% for key, value in f.arguments.items() %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}"
)

FAMILIES = {
    "deepseek_v3": Family(
        DEEPSEEK,
        f"{CALLS_BEGIN}{BEGIN}function{SEP}weather\n```json\n{ARGUMENTS}\n```{END}\n"
        f"{BEGIN}function{SEP}now\n```json\n{{}}\n```{END}{CALLS_END}",
        template(
            CALLS_BEGIN,
            f"{BEGIN}function{SEP}{{{{ f.name + '\\n```json\\n' + f.arguments }}}}\n```{END}",
            CALLS_END,
            False,
        ),
    ),
    "deepseek_v31": Family(
        DEEPSEEK,
        f"{CALLS_BEGIN}{BEGIN}weather{SEP}{ARGUMENTS}{END}{BEGIN}now{SEP}{{}}{END}{CALLS_END}",
        template(CALLS_BEGIN, f"{BEGIN}{{{{ f.name + '{SEP}' + f.arguments }}}}{END}", CALLS_END, False),
    ),
    "kimi_k2": Family(
        KIMI,
        f"{KIMI[0]}{KIMI[1]}functions.weather:0{KIMI[2]}{ARGUMENTS}{KIMI[3]}"
        f"{KIMI[1]}functions.now:1{KIMI[2]}{{}}{KIMI[3]}{KIMI[4]}",
        template(KIMI[0], f"{KIMI[1]}{{{{ call.id }}}}{KIMI[2]}{{{{ f.arguments }}}}{KIMI[3]}", KIMI[4]),
    ),
    "glm47": Family(
        TAGS,
        "<tool_call>weather<arg_key>city</arg_key><arg_value>75</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>now</tool_call>",
        template("", f"<tool_call>{{{{ f.name }}}}{PAIRS}</tool_call>", ""),
    ),
    "hy_v3": Family(
        [*TAGS, "<tool_calls>", "</tool_calls>", "<tool_sep>"],
        "<tool_calls>\n<tool_call>weather<tool_sep>\n<arg_key>city</arg_key>\n<arg_value>75</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
        "<tool_call>now<tool_sep>\n</tool_call>\n</tool_calls>",
        template("<tool_calls>", f"<tool_call>{{{{ f.name }}}}<tool_sep>{PAIRS}</tool_call>", "</tool_calls>"),
    ),
    "granite": Family(
        ["<|tool_call|>"],
        f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}, {{"name": "now", "arguments": {{}}}}]',
        TEMPLATE,
    ),
}


DSML = "｜DSML｜"
DEEPSEEK_TURNS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
FAMILIES["deepseek_v32"] = Family(
    [DSML],
    f'<{DSML}function_calls>\n<{DSML}invoke name="weather">\n'
    f'<{DSML}parameter name="city" string="true">75</{DSML}parameter>\n'
    f'<{DSML}parameter name="days" string="false">2</{DSML}parameter>\n</{DSML}invoke>\n'
    f'<{DSML}invoke name="now">\n\n</{DSML}invoke>\n</{DSML}function_calls>',
    TEMPLATE,
)

# The newer generations differ from it, and from each other, only in the names of their tags.
DSML_V4 = FAMILIES["deepseek_v32"].markup.replace("function_calls", "tool_calls")
DSML_V41 = DSML_V4.replace(f"{DSML}tool_", DSML).replace(DSML, f"{DSML} ")

OPEN, CLOSE, TAG_END, END_OF_MESSAGE = XTML_MARKERS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]


def xtml(text):
    """Kimi K3's markup, from `[tag]` and `[/tag]`. A message's end takes its marker where `[/message]$` is written."""
    tags = r"think|response|tools|call|argument|json|message"
    text = re.sub(rf"\[(/?)((?:{tags})\b[^]]*)]", lambda tag: (CLOSE if tag[1] else OPEN) + tag[2] + TAG_END, text)
    return text.replace(TAG_END + "$", TAG_END + END_OF_MESSAGE)


XTML_CALLS = xtml(
    '[tools][call tool="weather" index="1"][argument key="city" type="string"]75[/argument]'
    '[argument key="days" type="number"]2[/argument][/call][call tool="now" index="2"][/call][/tools]'
)


def _suffixed(text):
    for marker in FAMILIES["hy_v3"].markers:
        text = text.replace(marker, marker[:-1] + ":opensource>")
    return text


_hy3 = FAMILIES["hy_v3"]
FAMILIES["hy_v3_suffixed"] = Family([*map(_suffixed, _hy3.markers)], _suffixed(_hy3.markup), _suffixed(_hy3.template))
FAMILIES["hy_v4"] = Family(
    [_suffixed(marker) for marker in _hy3.markers if marker != "<tool_sep>"],
    _suffixed(f"<tool_calls>{FAMILIES['glm47'].markup}</tool_calls>"),
    _suffixed(_hy3.template.replace("<tool_sep>", "")),
)

# For the tests of the parser alone. These models have no template, and the tests of their prompts serve them.
MARKUPS = FAMILIES | {
    "deepseek_v4": Family([DSML], DSML_V4, None),
    "deepseek_v41": Family([DSML], DSML_V41, None),
    "kimi_k3": Family(XTML_MARKERS, XTML_CALLS, None),
}
