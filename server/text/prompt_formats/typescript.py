"""Tools as TypeScript declarations: the variable `tools_ts_str`, which Kimi-K2.5's tokenizer gives its template.

The model was trained on exactly that text, so its oddities are kept, such as Python's `True` and `None`.
"""

from typing import Any

from mlaserve.server.text.params import Schema
from mlaserve.server.text.tools import dump_json

_INDENT = "  "
_ROOT = "parameters"  # the name of a schema that refers to itself
_UNION_MEMBERS = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_SHOWN_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_ENUM_CLASSES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "number": (int, float),
    "integer": int,
    "boolean": bool,
}


def declare_functions(functions: list[dict[str, Any]]) -> str:
    """Empty if a schema has no such form. The template then shows all tools as JSON, as under the publisher's code."""
    try:
        declarations = "\n".join(_Declaration().of(function) for function in functions)
    except (ValueError, LookupError, TypeError, AttributeError):  # a keyword is unknown, or holds the wrong kind
        return ""
    return f"# Tools\n\n## functions\nnamespace functions {{\n{declarations}\n}}\n"


class _Declaration:
    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def of(self, function: dict[str, Any]) -> str:
        parameters = function.get("parameters") or {}
        argument = self._object(parameters, "")
        lines = []
        if self._is_recursive:
            required = set(parameters.get("required", []))
            fields = [self._field(parameters, name, _INDENT, required) for name in parameters.get("properties", {})]
            lines.append(f"interface {_ROOT} {_braces(fields, '')}")
            argument = _ROOT
        for name, schema in list(self._definitions.items()):
            lines += [*_comment(schema.get("description"), ""), f"interface {name} {self._type(schema, '')}"]
        lines += [*_comment(function.get("description"), ""), f"type {function['name']} = (_: {argument}) => any;"]
        return "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool):
            return "any" if schema else "null"
        if schema == {}:
            return "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(branch, indent) for branch in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_UNION_MEMBERS[member] for member in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or {}, indent)
        return "number" if kind == "integer" else str(kind)

    def _object(self, schema: Schema, indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner = indent + _INDENT
        required = set(schema.get("required", [])) if "properties" in schema else set()
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = [self._field(schema, name, inner, required) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braces(fields, indent)

    def _field(self, parent: Schema, name: str, indent: str, required: set[str]) -> str:
        schema = parent["properties"][name]
        lines = _notes(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            lines.append(f"{indent}// Default: {default if isinstance(default, int | float) else dump_json(default)}")
        lines.append(f"{indent}{name}{'' if name in required else '?'}: {self._type(schema, indent)}")
        return "\n".join(lines)

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + _INDENT
        if notes := _notes(items, inner):
            return "\n".join(["Array<", *notes, inner + self._type(items, inner), indent + ">"])
        return f"Array<{self._type(items, indent)}>"

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._is_recursive = True
            return _ROOT
        name = reference.rpartition("/")[2]
        if not reference.startswith("#/$defs/") or name not in self._definitions:
            raise ValueError("a reference to something other than a definition")
        return name


def _enum(schema: Schema) -> str:
    kinds = schema.get("type")
    if isinstance(kinds, list):
        (kinds,) = kinds if len(kinds) == 1 else [kind for kind in kinds if kind != "null"]
    if not all(value is None or isinstance(value, _ENUM_CLASSES.get(kinds or "", object)) for value in schema["enum"]):
        raise ValueError("a listed value of another type")
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


def _notes(schema: Any, indent: str) -> list[str]:
    """The comments before a field or an array's item."""
    if isinstance(schema, bool):
        return []
    lines = _comment(schema.get("description"), indent)
    if isinstance(kind := schema.get("type"), str) and schema.keys().isdisjoint(("$ref", "anyOf", "enum")):
        limits = [f"{keyword}: {schema[keyword]}" for keyword in _SHOWN_LIMITS.get(kind, ()) if keyword in schema]
        lines += [f"{indent}// {', '.join(limits)}"] if limits else []
    return lines


def _comment(text: str | None, indent: str) -> list[str]:
    return [f"{indent}// {line}" if line else "" for line in text.split("\n")] if text else []


def _braces(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"
