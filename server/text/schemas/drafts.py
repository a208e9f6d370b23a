"""Reading a schema of any draft, and building its validator. Nothing is ever fetched.

A schema is read by the draft that it declares, or else by 2020-12. Many declare none, or the wrong one, and mix the
spellings of several. Those are rewritten into today's spellings.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jsonschema_rs
import referencing.jsonschema

from mlaserve.server.text.schemas.patterns import respell

Node = dict[str, Any]


class InvalidSchema(ValueError):
    pass


class Draft(NamedTuple):
    number: int  # jsonschema_rs's
    validator_class: Any
    specification: referencing.Specification[Any]  # where identifiers and anchors lie
    ref_hides_siblings: bool


_DRAFTS = {
    "draft-04": Draft(jsonschema_rs.Draft4, jsonschema_rs.Draft4Validator, referencing.jsonschema.DRAFT4, True),
    "draft-06": Draft(jsonschema_rs.Draft6, jsonschema_rs.Draft6Validator, referencing.jsonschema.DRAFT6, True),
    "draft-07": Draft(jsonschema_rs.Draft7, jsonschema_rs.Draft7Validator, referencing.jsonschema.DRAFT7, True),
    "2019-09": Draft(
        jsonschema_rs.Draft201909, jsonschema_rs.Draft201909Validator, referencing.jsonschema.DRAFT201909, False
    ),
    "2020-12": Draft(
        jsonschema_rs.Draft202012, jsonschema_rs.Draft202012Validator, referencing.jsonschema.DRAFT202012, False
    ),
}
LATEST = _DRAFTS["2020-12"]

# The keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_APPLICATORS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "extends", "disallow", "type"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")
_ANNOTATION_TYPES = {
    **dict.fromkeys(["title", "description", "$comment", "contentMediaType", "contentEncoding"], str),
    **dict.fromkeys(["readOnly", "writeOnly", "deprecated"], bool),
    "examples": list,
}
_ANCHOR = re.compile(r"[A-Za-z][-\w.]*", re.ASCII)

# Formats of pydantic's, as patterns.
_HEX = "[0-9a-fA-F]"
FORMAT_PATTERNS = {
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}
_FORMAT_CHECKS = {
    name: functools.partial(lambda pattern, text: bool(re.fullmatch(pattern, text)), pattern)
    for name, pattern in FORMAT_PATTERNS.items()
}


class Document(NamedTuple):
    schema: Node | bool
    draft: Draft
    validator: jsonschema_rs.Validator


def read_schema(text: str) -> Document:
    """Raises `InvalidSchema` if no draft makes sense of it."""
    if not isinstance(json.loads(text), dict | bool):
        raise InvalidSchema("a schema must be an object")
    problems = []
    for read in (_as_declared, _modernized, functools.partial(_modernized, keep_ids=False)):
        schema = json.loads(text)
        declared = str(schema.pop("$schema", "")) if isinstance(schema, dict) else ""
        for node in subschemas(schema):
            _tidy(node)
        draft = read(schema, declared)
        try:
            return Document(schema, draft, _validator(schema, draft))
        except ValueError as error:
            problems.append(error)
    _, modernized, without_ids = problems  # dropping the identifiers may itself have broken a `$ref`
    raise InvalidSchema(_in_plain_words(modernized if "URI" not in str(modernized) else without_ids))


def subschemas(schema: Any) -> Iterator[Node]:
    """Parents first. The caller may change a node before its children are looked up."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if not isinstance(node, dict):
            continue
        yield node
        for keyword, value in node.items():
            if keyword in _APPLICATORS:
                pending += as_list(value)
            elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
                pending += value.values()


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def pointer(path: Sequence[str | int]) -> str:
    """The end of a message, which says where in a JSON value it applies."""
    return f" (at /{'/'.join(map(str, path))[:200]})" if path else ""


def _validator(schema: Node | bool, draft: Draft) -> jsonschema_rs.Validator:
    """A format is asserted in every draft, as the grammar asserts it. An unknown one is an annotation."""
    return draft.validator_class(schema, offline=True, validate_formats=True, formats=_FORMAT_CHECKS, mask="the value")


def _in_plain_words(error: ValueError) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return str(error)
    if "not present in a registry" in error.message:
        return f"a $ref may only point inside the schema: {error.message.partition(' is not present')[0]} lies outside"
    message = re.sub(r"is not valid under any of the schemas.*", "is not allowed here", error.message)
    message = re.sub(r"^Pointer '(.*)' does not exist", r"the $ref '#\1' points to nothing", message)
    return message.replace("the value", json.dumps(error.instance, default=str)[:100], 1) + pointer(error.instance_path)


def _tidy(node: Node) -> None:
    """Changes that keep the meaning in every draft."""
    for keyword, kind in _ANNOTATION_TYPES.items():
        if keyword in node and not isinstance(node[keyword], kind):
            del node[keyword]
    for keyword in ("required", "type"):
        if isinstance(names := node.get(keyword), list) and all(isinstance(name, str) for name in names):
            node[keyword] = list(dict.fromkeys(names))


def _as_declared(schema: Node | bool, declared: str) -> Draft:
    if "draft-03" in declared:  # the library starts at draft 4
        for node in subschemas(schema):
            _modernize_draft3(node)
        return _DRAFTS["draft-04"]
    return next((draft for name, draft in _DRAFTS.items() if name in declared), LATEST)


def _modernized(schema: Node | bool, declared: str, keep_ids: bool = True) -> Draft:
    """Without `keep_ids`, it also drops the identifiers: people write any text there, and it redirects each `$ref`."""
    # A list under `items` stays where it is, as a `$ref` may point into it. 2019-09 is the last draft that has such.
    has_item_lists = any(isinstance(node.get("items"), list) for node in subschemas(schema))
    for node in subschemas(schema):
        node.pop("$schema", None)
        _modernize_draft3(node)
        _modernize_bounds(node)
        _modernize_id(node, keep_ids)
        _modernize_patterns(node)
        if has_item_lists and "prefixItems" in node:
            node["additionalItems"] = node.get("items", True)
            node["items"] = node.pop("prefixItems")
    return _DRAFTS["2019-09"] if has_item_lists else LATEST


def _modernize_draft3(node: Node) -> None:
    if isinstance(node.get("required"), bool):  # its parent has read it
        del node["required"]
    if isinstance(properties := node.get("properties"), dict) and isinstance(node.get("required", []), list):
        names = [
            name for name, child in properties.items() if isinstance(child, dict) and child.get("required") is True
        ]
        if names:
            node["required"] = names + [name for name in node.get("required", []) if name not in names]
    if node.get("items") == []:
        node["items"] = node.pop("additionalItems", {})
    if "divisibleBy" in node:
        node["multipleOf"] = node.pop("divisibleBy")
    if isinstance(dependencies := node.get("dependencies"), dict):
        node["dependencies"] = {key: [item] if isinstance(item, str) else item for key, item in dependencies.items()}

    def union(types: Any) -> Node:
        return {"anyOf": [{} if one == "any" else {"type": one} if isinstance(one, str) else one for one in types]}

    parts = [part for part in as_list(node.pop("extends", [])) if isinstance(part, dict)]
    if any(one == "any" or isinstance(one, dict) for one in as_list(node.get("type"))):
        parts.append(union(as_list(node.pop("type"))))
    if "disallow" in node:
        parts.append({"not": union(as_list(node.pop("disallow")))})
    if parts:
        node["allOf"] = as_list(node.get("allOf", [])) + parts


def _modernize_bounds(node: Node) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _modernize_id(node: Node, keep: bool) -> None:
    """Up to draft 7, an identifier's fragment was an anchor."""
    identifier = node.pop("$id", node.pop("id", None))
    if not isinstance(identifier, str):
        return
    address, _, fragment = identifier.partition("#")
    if keep and address and not fragment.startswith("/"):
        node["$id"] = address
    if _ANCHOR.fullmatch(fragment):
        node["$anchor"] = fragment


def _modernize_patterns(node: Node) -> None:
    if isinstance(node.get("pattern"), str):
        node["pattern"] = respell(node["pattern"])
    if isinstance(node.get("patternProperties"), dict):
        node["patternProperties"] = {respell(key): child for key, child in node["patternProperties"].items()}
