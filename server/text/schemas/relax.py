"""Rewrites a schema into the keywords that llguidance enforces, so that it accepts at least what it did.

The result has no identifiers or annotations, and each `$ref` points to a numbered entry of the root's `$defs`. It is
narrower than the original only on purpose: a discriminator's tag is required, and what could go on without end is
bounded or forbidden.
"""

import json
from collections.abc import Callable
from typing import Any

import referencing
from referencing.exceptions import Unresolvable

from mlaserve.server.text.schemas.drafts import FORMAT_PATTERNS, LATEST, Document, Node, as_list, subschemas
from mlaserve.server.text.schemas.messages import Looseness
from mlaserve.server.text.schemas.patterns import literal, respell, without_assertions

Schema = Node | bool
Resolver = Any  # `referencing`'s, which knows the base address of a node

_EXACT_INTEGER = 2**53  # llguidance reads every number as a double
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_TYPES = ("null", "boolean", "number", "string", "array", "object")
_GRAMMAR_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_FORMAT_LENGTHS = {"date-time": 48, "time": 36, "duration": 48}  # their digits could go on for ever
_IN_PLACE = (
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "allOf",
    "anyOf",
    "oneOf",
    "if",
    "dependentSchemas",
    "dependencies",
)
# These can make a schema unsatisfiable in ways that the relaxed one does not show.
_INEXACT = {"not", "if", "oneOf", "contains", "uniqueItems", "propertyNames", "minProperties", "maxProperties"}
_INEXACT |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
_DEPTHS = {Looseness.SHALLOW: 1, Looseness.TYPE_ONLY: 0}


class Relaxer:
    def __init__(self, document: Document, looseness: Looseness, compile: Callable[[Schema], str]) -> None:
        """`compile` gives llguidance's error for a schema, or ""."""
        self._draft = document.draft
        self._looseness = looseness
        self._compile = compile
        self._compiles: dict[str, bool] = {}
        self._numbers: dict[tuple[int, int, str | None], str] = {}  # by the target's id, its depth and its tag
        self._references: dict[str, Node] = {}  # by number; all uses of a definition share this one object
        self._definitions: dict[str, Schema] = {}
        self._pending: list[tuple[str, Schema, Resolver, int, str | None]] = []

        nodes = list(subschemas(document.schema))
        self.exact = looseness == Looseness.LEAST and all(_INEXACT.isdisjoint(node) for node in nodes)
        # With at most one anchor to choose from, a dynamic reference is an ordinary one.
        self._is_static = sum("$dynamicAnchor" in node or "$recursiveAnchor" in node for node in nodes) <= 1

        root = self._draft.specification.create_resource(document.schema)
        self._define(document.schema, referencing.Registry().resolver_with_root(root), 0, None)
        while self._pending:  # not by recursion: a chain of references can be long
            number, target, resolver, depth, tag = self._pending.pop()
            self._definitions[number] = self._node(target, resolver, depth, tag)
        self._forbid_endless()

    def schema(self, object_only: bool) -> Node:
        root = self._definitions["0"]
        if isinstance(root, bool):
            root = {"allOf": [root]}
        if object_only and root.get("type") != "object":
            root = {"allOf": [root], "type": "object"} if "type" in root else root | {"type": "object"}
        is_recursive = '"#/$defs/0"' in json.dumps(self._definitions)
        definitions = {number: one for number, one in self._definitions.items() if number != "0" or is_recursive}
        return root | {"$defs": definitions} if definitions else root

    def forbid(self, number: str) -> None:
        """Let no value stand where this definition is used."""
        self._references[number].clear()
        self._references[number]["allOf"] = [False]
        self._forbid_endless()

    def _forbid_endless(self) -> None:
        """A reply that entered a definition which requires itself could never end."""
        finite: set[str] = set()
        unknown = list(reversed(self._definitions))  # a definition mostly uses later ones
        while True:
            for number in unknown:
                if _can_end(self._definitions[number], finite):
                    finite.add(number)
            if finite.isdisjoint(unknown):
                break
            unknown = [number for number in unknown if number not in finite]
        for number in unknown:
            self._references[number].clear()
            self._references[number]["allOf"] = [False]

    def _define(self, target: Schema, resolver: Resolver, depth: int, tag: str | None) -> Node:
        depth = depth if self._looseness in _DEPTHS else 0
        key = (id(target), depth, tag)
        if key not in self._numbers:
            number = self._numbers[key] = str(len(self._numbers))
            self._references[number] = {"$ref": f"#/$defs/{number}"}
            self._pending.append((number, target, resolver, depth, tag))
        return self._references[self._numbers[key]]

    def _reference(self, address: str, resolver: Resolver, depth: int, tag: str | None) -> Schema:
        try:
            found = resolver.lookup(address)
        except Unresolvable:  # the validator has resolved it, so it names a draft's own meta-schema
            return True
        return self._define(found.contents, found.resolver, depth, tag)

    def _child(self, node: Schema, resolver: Resolver, depth: int, tag: str | None = None) -> Schema:
        """`depth` counts the arrays and objects around the value. `tag` names a property that it must have."""
        if isinstance(node, dict):
            resolver = resolver.in_subresource(self._draft.specification.create_resource(node))
        return self._node(node, resolver, depth, tag)

    def _node(self, node: Schema, resolver: Resolver, depth: int, tag: str | None) -> Schema:
        if not isinstance(node, dict):
            return node is not False
        if "$ref" in node and self._draft.ref_hides_siblings:
            return self._reference(node["$ref"], resolver, depth, tag)
        if isinstance(node.get("discriminator"), dict) and isinstance(node["discriminator"].get("propertyName"), str):
            tag = node["discriminator"]["propertyName"]  # pydantic leaves it optional, but cannot parse without it

        # Properties are generated in the order of these parts, which is the order of the schema's text.
        own = self._own_keywords(node, resolver, depth, tag)
        parts: list[Schema] = [] if "properties" in node else [own]
        for keyword, value in node.items():
            if keyword == "properties":
                parts.append(own)
            elif keyword == "$ref" or (keyword in ("$dynamicRef", "$recursiveRef") and self._is_static):
                parts.append(self._reference(value, resolver, depth, tag))
            elif keyword == "allOf":
                parts += [self._child(part, resolver, depth, tag) for part in value]
            elif keyword in ("anyOf", "oneOf"):
                parts.append({"anyOf": [self._child(part, resolver, depth, tag) for part in value]})
        return self._intersection(parts)

    def _intersection(self, parts: list[Schema]) -> Schema:
        if False in parts:
            return False
        parts = [part for part in parts if part not in (True, {})]
        if len(parts) <= 1:
            return parts[0] if parts else True
        if self._looseness >= Looseness.PLAIN or (self._looseness and '"$ref"' in json.dumps(parts)):
            return max(parts, key=lambda part: len(json.dumps(part)))
        return {"allOf": parts}

    def _own_keywords(self, node: Node, resolver: Resolver, depth: int, tag: str | None) -> Schema:
        """All that is not a reference to other schemas or a combination of them."""
        own: Node = {"type": node["type"]} if "type" in node else {}
        if "not" in node:
            excluded = node["not"]
            if excluded in (True, {}):  # zod's spelling of "absent"
                return False
            if isinstance(excluded, dict) and excluded.keys() == {"type"}:
                own["type"] = [
                    one for one in as_list(node.get("type", [*_TYPES])) if one not in as_list(excluded["type"])
                ]
        if depth < _DEPTHS.get(self._looseness, depth + 1):
            own |= self._object_keywords(node, resolver, depth + 1, tag)
            own |= self._array_keywords(node, resolver, depth + 1)
        if self._looseness < Looseness.PLAIN:
            own |= self._string_keywords(node)
            own |= self._number_keywords(node)
        if self._looseness < Looseness.SHALLOW:
            own |= {key: node[key] for key in ("const", "enum") if key in node and _is_exact(node[key])}
        return own

    def _string_keywords(self, node: Node) -> Node:
        keywords = _counts(node, "minLength", "maxLength")
        format = node.get("format")
        if format in _GRAMMAR_FORMATS:
            keywords["format"] = format
        if format in _FORMAT_LENGTHS and not keywords.keys() & {"minLength", "maxLength"}:
            keywords["maxLength"] = _FORMAT_LENGTHS[format]
        if pattern := node.get("pattern") or FORMAT_PATTERNS.get(format or ""):
            keywords["pattern"] = without_assertions(respell(pattern))
        return self._supported("string", keywords) if "pattern" in keywords else keywords

    def _number_keywords(self, node: Node) -> Node:
        keywords = {key: node[key] for key in _BOUNDS if key in node and _is_exact(node[key])}
        if "multipleOf" in node:
            if _is_exact([node.get(key) for key in _BOUNDS]):  # or digits could go on without ever making a multiple
                keywords = {"minimum": -_EXACT_INTEGER, "maximum": _EXACT_INTEGER} | keywords
            keywords["multipleOf"] = node["multipleOf"]
        return self._supported("number", keywords) if keywords else {}

    def _supported(self, type: str, keywords: Node) -> Node:
        """As many of the keywords as llguidance can compile together."""
        if self._can_compile({"type": type} | keywords):
            return keywords
        kept: Node = {}
        for keyword, value in keywords.items():
            if self._can_compile({"type": type} | kept | {keyword: value}):
                kept[keyword] = value
        return kept

    def _can_compile(self, schema: Node) -> bool:
        key = json.dumps(schema)
        if key not in self._compiles:
            error = self._compile(schema)
            self._compiles[key] = not error or "Unsatisfiable" in error
        return self._compiles[key]

    def _array_keywords(self, node: Node, resolver: Resolver, depth: int) -> Node:
        keywords = _counts(node, "minItems", "maxItems") if self._looseness < Looseness.PLAIN else {}
        if isinstance(node.get("items"), list):
            prefix = node["items"]
            rest = node.get("additionalItems")
        else:
            prefix = node.get("prefixItems") if self._draft is LATEST else None
            rest = node.get("items")
        if rest is None and self._reads_unevaluated(node) and "contains" not in node:
            rest = node.get("unevaluatedItems")
        if prefix:
            keywords["prefixItems"] = [self._child(item, resolver, depth) for item in prefix]
        if rest is not None:
            keywords["items"] = self._child(rest, resolver, depth)
        if "contains" in node and not self._draft.ref_hides_siblings and node.get("minContains", 1) > 0:
            keywords["minItems"] = max(keywords.get("minItems", 0), 1)
        if node.get("uniqueItems") and not prefix and (values := self._target(rest, resolver).get("enum")):
            keywords["maxItems"] = min(keywords.get("maxItems", len(values)), len(values))
        return keywords

    def _object_keywords(self, node: Node, resolver: Resolver, depth: int, tag: str | None) -> Node:
        properties = {name: self._child(child, resolver, depth) for name, child in node.get("properties", {}).items()}
        required = list(node.get("required", []))
        if tag in properties and tag not in required:
            required.append(tag)
        rest = node.get("additionalProperties")
        if rest is None and self._reads_unevaluated(node):
            rest = node.get("unevaluatedProperties")
        additional = True if rest is None else self._child(rest, resolver, depth)
        patterns = {
            respell(pattern): self._child(child, resolver, depth)
            for pattern, child in node.get("patternProperties", {}).items()
        }
        if patterns and not self._can_match_keys(list(patterns)):
            patterns = {}
            additional = True  # which keys are additional is no longer known
        elif not (patterns or properties) and (names := self._key_pattern(node.get("propertyNames"), resolver)):
            patterns = {names: additional}
            additional = False

        keywords = {"properties": properties, "patternProperties": patterns, "required": required}
        result: Node = {keyword: value for keyword, value in keywords.items() if value}
        if additional is not True:
            result["additionalProperties"] = additional
        counts = _counts(node, "minProperties", "maxProperties")
        if counts and self._looseness < Looseness.PLAIN:  # with optional properties, llguidance knows only a few cases
            outline = result | {"properties": dict.fromkeys(properties, True), "additionalProperties": bool(additional)}
            outline["patternProperties"] = dict.fromkeys(patterns, True)
            result |= counts if self._can_compile(outline | counts) else {}
        return result

    def _can_match_keys(self, patterns: list[str]) -> bool:
        """llguidance wants patterns that exclude each other."""
        outline = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
        return self._looseness < Looseness.PLAIN and self._can_compile(outline)

    def _key_pattern(self, property_names: Schema | None, resolver: Resolver) -> str | None:
        """A pattern that all allowed keys match."""
        names = self._target(property_names, resolver)
        if listed := [names["const"]] if "const" in names else names.get("enum"):
            pattern = f"^(?:{'|'.join(literal(name) for name in listed if isinstance(name, str))})$"
        elif "pattern" in names:
            pattern = without_assertions(respell(names["pattern"]))
        elif lengths := _counts(names, "minLength", "maxLength"):
            pattern = rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$"
        else:
            return None
        return pattern if self._can_match_keys([pattern]) else None

    def _target(self, node: Schema | None, resolver: Resolver) -> Node:
        """Keywords that are sure to apply to the node's values: its own, or those that it refers to."""
        if isinstance(node, dict) and "$ref" in node:
            try:
                node = (
                    resolver.in_subresource(self._draft.specification.create_resource(node))
                    .lookup(node["$ref"])
                    .contents
                )
            except Unresolvable:
                return {}
        return node if isinstance(node, dict) and "$ref" not in node else {}

    def _reads_unevaluated(self, node: Node) -> bool:
        """Whether "unevaluated" means just "additional" here."""
        return not self._draft.ref_hides_siblings and node.keys().isdisjoint(_IN_PLACE)


def _counts(node: Node, *keywords: str) -> Node:
    """Without those that no reply could reach."""
    return {keyword: int(node[keyword]) for keyword in keywords if keyword in node and node[keyword] < 2**31}


def _is_exact(value: Any) -> bool:
    """Whether llguidance would keep the value of every number in it."""
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= _EXACT_INTEGER


def _can_end(schema: Schema, finite: set[str]) -> bool:
    """False only if no finite value satisfies a relaxed schema, given the definitions known to have one."""
    if isinstance(schema, bool):
        return schema
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2] in finite
    if "allOf" in schema:
        return all(_can_end(part, finite) for part in schema["allOf"])
    if "anyOf" in schema:
        return any(_can_end(part, finite) for part in schema["anyOf"])
    properties = schema.get("properties", {})
    items = [*schema.get("prefixItems", []), schema.get("items", True)]
    needed = {
        "object": [properties[name] for name in schema.get("required", []) if name in properties],
        "array": items[: schema.get("minItems", 0)],
    }
    types = as_list(schema.get("type", "null"))
    return any(all(_can_end(part, finite) for part in needed.get(type, [])) for type in types)
