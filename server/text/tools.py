"""How each model family writes a tool call: to read one, to write one, and to force one."""

import re
import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.params import Schema
from mlaserve.server.text.tokenizer import Tokenizer

_NAME = r"(?P<name>[\w.:/-]+?)"
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Call(msgspec.Struct):
    name: str
    arguments: str  # a JSON object
    id: str = msgspec.field(default_factory=lambda: f"call_{secrets.token_hex(12)}")


class ToolFormat(msgspec.Struct, frozen=True, kw_only=True):
    """A reply's calls are `open (begin head ARGUMENTS tail end)+ close`, with `between` between two calls."""

    open: str = ""
    begin: str
    head: str  # holds {name}, and perhaps {index}
    tail: str = ""
    end: str  # "": the calls run to the end of the reply
    between: str = ""
    close: str = ""
    body: str = ""  # a lenient pattern for what lies between `begin` and `end`
    tag_suffix: str | None = None  # not None: arguments are key and value tags, whose names end with this
    ends_reasoning: bool = False  # the model may start its calls without closing its reasoning

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which a reply's content ends and its calls start."""
        return tuple(dict.fromkeys(filter(None, (self.open.strip(), self.begin))))

    def parse(self, body: str, schemas: dict[str, Schema]) -> list[Call]:
        """The calls between `begin` and `end`; none if they are malformed."""
        if not self.body:
            return _listed_calls(body)
        if not (match := re.fullmatch(self.body, body.strip(), re.DOTALL)):
            return []
        name = match["name"]
        arguments = match["arguments"].strip() or "{}"
        if self.tag_suffix is not None and not arguments.startswith("{"):
            arguments = self._read_tags(arguments, schemas.get(name, {}))
        if not isinstance(_load(arguments), dict):
            return []
        return [Call(name, arguments, match["id"]) if "id" in match.groupdict() else Call(name, arguments)]

    def write(self, calls: list[Call], escape: Callable[[str], str] = str) -> str:
        parts = [
            self.head.format(name=escape(call.name), index=index) + self._write_arguments(call, escape) + self.tail
            for index, call in enumerate(calls)
        ]
        if not self.end:
            return f"{self.begin}[{', '.join(parts)}]"
        return self.open + self.between.join(self.begin + part + self.end for part in parts) + self.close

    def _write_arguments(self, call: Call, escape: Callable[[str], str]) -> str:
        values = _load(call.arguments)
        s = self.tag_suffix
        if s is None or not isinstance(values, dict):
            return escape(call.arguments)
        texts = {key: value if isinstance(value, str) else _dump(value) for key, value in values.items()}
        return "".join(
            f"<arg_key{s}>{escape(key)}</arg_key{s}><arg_value{s}>{escape(text)}</arg_value{s}>"
            for key, text in texts.items()
        )

    def _read_tags(self, text: str, schema: Schema) -> str:
        """As JSON, or "" if malformed. Strings are written bare, so only the schema can tell "1" from 1."""
        s = self.tag_suffix
        *pairs, rest = text.split(f"</arg_value{s}>")
        values = {}
        for pair in pairs:
            if not (
                match := re.fullmatch(rf"\s*<arg_key{s}>([^<]*)</arg_key{s}>\s*<arg_value{s}>(.*)", pair, re.DOTALL)
            ):
                return ""
            key = match[1].strip()
            raw = match[2]
            properties = schema.get("properties")
            types = _types(properties.get(key) if isinstance(properties, dict) else None, schema)
            value = _load(raw)
            kind = _JSON_TYPES.get(type(value))
            wanted = "string" not in types or kind in types or (kind == "integer" and "number" in types)
            values[key] = value if kind and wanted else raw
        return "" if rest.strip() else _dump(values)


class ToolUse(msgspec.Struct, frozen=True, kw_only=True):
    """The calls that a reply may make."""

    format: ToolFormat
    schemas: dict[str, Schema]  # each tool's parameters, by its name
    strict: frozenset[str] = frozenset()  # the names of the tools that ask for it
    forced: bool = False  # the reply must be calls
    several: bool = True


def _deepseek(head: str, tail: str, between: str, body: str) -> ToolFormat:
    open, close, begin, end = (f"<｜tool▁{noun}▁{edge}｜>" for noun in ("calls", "call") for edge in ("begin", "end"))
    return ToolFormat(open=open, begin=begin, head=head, tail=tail, end=end, between=between, close=close, body=body)


def _hy3(s: str) -> ToolFormat:
    return ToolFormat(
        open=f"<tool_calls{s}>\n",
        begin=f"<tool_call{s}>",
        head=f"{{name}}<tool_sep{s}>\n",
        tail="\n",
        end=f"</tool_call{s}>",
        between="\n",
        close=f"\n</tool_calls{s}>",
        body=rf"{_NAME}\s*<tool_sep{s}>(?P<arguments>.*)",
        tag_suffix=s,
    )


# A JSON list of names and arguments. Without its marker, it carries forced calls for models that have no format.
JSON_LIST = ToolFormat(begin="", head='{{"name": "{name}", "arguments": ', tail="}", end="", between=", ")
FORMATS = {
    "deepseek_v3": _deepseek(
        "function<｜tool▁sep｜>{name}\n```json\n",
        "\n```",
        "\n",
        rf"function<｜tool▁sep｜>{_NAME}\s*```(?:json)?(?P<arguments>.*)```",
    ),
    "deepseek_v31": _deepseek("{name}<｜tool▁sep｜>", "", "", rf"{_NAME}\s*<｜tool▁sep｜>(?P<arguments>.*)"),
    "kimi_k2": ToolFormat(
        open="<|tool_calls_section_begin|>",
        begin="<|tool_call_begin|>",
        head="functions.{name}:{index}<|tool_call_argument_begin|>",
        end="<|tool_call_end|>",
        close="<|tool_calls_section_end|>",
        body=rf"(?P<id>(?:functions\.)?{_NAME}:\d+)\s*<\|tool_call_argument_begin\|>(?P<arguments>.*)",
        ends_reasoning=True,
    ),
    "glm47": ToolFormat(
        begin="<tool_call>",
        head="{name}",
        end="</tool_call>",
        body=rf"{_NAME}\s*(?P<arguments>[<{{].*|)",
        tag_suffix="",
    ),
    "hy_v3": _hy3(""),
    "granite": msgspec.structs.replace(JSON_LIST, begin="<|tool_call|>"),
}
FORMATS["glm45"] = FORMATS["glm47"]


def choose_format(name: str | None, tokenizer: Tokenizer, template: str) -> ToolFormat | None:
    """The named format, or else the one whose markers the template writes or the tokenizer holds."""
    if name is not None and name not in FORMATS:
        raise ConfigError(f"--tool-call-parser {name} is not supported; these are: {', '.join(FORMATS)}")
    for clues in (template, "\n".join(tokenizer.added)):
        hy3 = re.search(r"<tool_sep(:\w+)?>", clues)
        if hy3 and name in (None, "hy_v3"):
            return _hy3(hy3[1] or "")
        if name is None and "<｜tool▁sep｜>" in clues:  # both generations have the same tokens
            return FORMATS["deepseek_v31" if clues is template and "```json" not in template else "deepseek_v3"]
        for family, clue in {
            "kimi_k2": "<|tool_call_begin|>",
            "glm47": "<arg_key>",
            "granite": "<|tool_call|>",
        }.items():
            if name is None and clue in clues:
                return FORMATS[family]
    return FORMATS[name] if name else None


def _listed_calls(text: str) -> list[Call]:
    items = _load(text)
    if not isinstance(items, list) or not all(
        isinstance(item, dict) and isinstance(item.get("name"), str) and isinstance(item.get("arguments", {}), dict)
        for item in items
    ):
        return []
    return [Call(item["name"], _dump(item.get("arguments", {}))) for item in items]


def _types(schema: Any, root: Schema, depth: int = 4) -> set[str]:
    """The JSON types that a schema names; empty if it does not say."""
    if not isinstance(schema, dict) or not depth:
        return set()

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := schema.get(key, []), list) else [value]

    children = listed("anyOf") + listed("oneOf") + listed("allOf")
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        children.append(target)
    types = {kind for kind in listed("type") if isinstance(kind, str)}
    types |= {_JSON_TYPES.get(type(value), "string") for value in listed("enum") + listed("const")}
    return types.union(*(_types(child, root, depth - 1) for child in children[:16]))


def _load(text: str) -> Any:
    """The value, or the text itself if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def _dump(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
