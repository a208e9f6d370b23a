"""The Responses API's tools as the plain functions that models know.

A tool in a namespace gets the namespace as a prefix. A custom tool, whose input is free text, becomes a function of
one string.
"""

import json
import re
from typing import NamedTuple

import msgspec

from mlaserve.server.api.encoding import Json
from mlaserve.server.api.responses.protocol import AdditionalToolsItem, CustomFormat, ResponsesRequest, ResponsesTool
from mlaserve.server.text.errors import RequestError

CUSTOM_KEY = "input"
_CUSTOM_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_KEY}"\s*:\s*"')
_LONGEST_OPENING = 256  # characters, blanks included
# The inside of a JSON string, up to its end or to an escape that is unfinished, or may be half of a surrogate pair.
_WHOLE_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]+
      | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
      | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
      | \\["\\/bfnrt]
    )*+""",
    re.VERBOSE,
)
_UNFINISHED_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?")
_LONGEST_ESCAPE = len(r"\ud83d\ude42")


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    def __init__(self, request: ResponsesRequest) -> None:
        # Both by the name that the model sees.
        self.functions: dict[str, Json] = {}
        self.names: dict[str, ClientTool] = {}
        added = [tool for item in request.items() if isinstance(item, AdditionalToolsItem) for tool in item.tools]
        for tool in [*(request.tools or ()), *added]:
            if tool.type != "namespace":
                self._add(tool, namespace=None, preface=None)
                continue
            for at, member in enumerate(tool.tools or ()):  # its description may be long, so only the first repeats it
                self._add(member, tool.name, preface=tool.description if at == 0 else None)

    def _add(self, tool: ResponsesTool, namespace: str | None, preface: str | None) -> None:
        if tool.type not in ("function", "custom"):
            hint = '; in Codex, set web_search = "disabled"' if tool.type == "web_search" else ""
            raise RequestError(
                "hosted and built-in tools are not supported, only the types function, custom and namespace",
                "tools",
                detail=f"one has the type {tool.type[:100]!r}{hint}",
            )
        known = ClientTool(tool.name, namespace, custom=tool.type == "custom")
        name = function_name(tool.name, namespace)
        if self.names.setdefault(name, known) != known:
            raise RequestError("two tools would have one name for the model", "tools", detail=name[:300])
        function = _custom_function(tool) if known.custom else _plain_function(tool)
        description = "\n\n".join(filter(None, [preface, function["description"]]))
        self.functions[name] = function | {"name": name, "description": description or None}


def _plain_function(tool: ResponsesTool) -> Json:
    return {"description": tool.description, "parameters": tool.parameters, "strict": tool.strict}


def _custom_function(tool: ResponsesTool) -> Json:
    """A regex is enforced, as a pattern. A Lark grammar cannot be, inside a JSON string, so it is only shown."""
    text = {"type": "string", "description": "The tool's whole input, as plain text"}
    parameters = {
        "type": "object",
        "properties": {CUSTOM_KEY: text},
        "required": [CUSTOM_KEY],
        "additionalProperties": False,
    }
    function: Json = {"description": tool.description, "parameters": parameters}
    match tool.format:
        case CustomFormat("grammar", "regex", definition):
            text["pattern"] = f"^(?:{definition.removeprefix('^')})$"
            function["strict"] = True
        case CustomFormat("grammar", syntax, definition):
            rule = f"`{CUSTOM_KEY}` must follow this {syntax} grammar:\n{definition}"
            function["description"] = f"{tool.description}\n\n{rule}" if tool.description else rule
    return function


class CustomInput:
    """Takes a custom tool's input out of the arguments of its function, as they are written."""

    def __init__(self) -> None:
        self._pending = ""
        self._inside = False  # the string
        self._ended = False  # nothing more can be read piece by piece

    def feed(self, piece: str) -> str:
        if self._ended:
            return ""
        self._pending += piece
        if not self._inside:
            opening = _CUSTOM_OPENING.match(self._pending, endpos=_LONGEST_OPENING)
            if not opening:
                self._ended = len(self._pending) >= _LONGEST_OPENING
                return ""
            self._inside = True
            self._pending = self._pending[opening.end() :]
        return self._decode_pending()

    def finish(self, arguments: str) -> str:
        """What `feed` could not give. Arguments of another form are passed on, for the tool to say what is wrong."""
        if self._inside:
            return ""
        try:
            value = msgspec.json.decode(arguments, type=dict).get(CUSTOM_KEY)
        except (msgspec.DecodeError, RecursionError):
            return arguments
        return value if isinstance(value, str) else arguments

    def _decode_pending(self) -> str:
        decoded = []
        at = 0
        while True:
            whole = _WHOLE_CHARACTERS.match(self._pending, at)
            assert whole  # it may be empty
            decoded.append(json.loads(f'"{whole[0]}"', strict=False))
            at = whole.end()
            rest = self._pending[at : at + _LONGEST_ESCAPE]
            if not rest or rest.startswith('"') or _UNFINISHED_ESCAPE.fullmatch(rest):
                break
            decoded.append("\\")  # no escape of JSON's, so it stands for itself
            at += 1
        self._ended = rest.startswith('"')
        self._pending = rest
        return "".join(decoded)


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
