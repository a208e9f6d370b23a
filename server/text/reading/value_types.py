"""Which types a tool's schema allows for an argument. Tags hold a string bare, so only this can tell "1" from 1.

It reads any JSON as a schema, without an error: what it cannot understand says nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from mlaserve.server.text.params import Schema

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Besides JSON Schema's own names, hand-written tools use Python's.
_NAMED_TYPES = {name: name for name in JSON_TYPES.values()} | {kind.__name__: name for kind, name in JSON_TYPES.items()}
_IMPLIED_TYPES = {
    "pattern": "string",
    "minLength": "string",
    "maxLength": "string",
    "items": "array",
    "properties": "object",
}
# For one argument. References may form cycles, or a tree that is exponential in the schema's size.
_MOST_VISITS = 2000
_DEEPEST = 32


class Allowed(NamedTuple):
    types: frozenset[str] = frozenset()  # none: the schema does not say. "number" comes with "integer"
    strings: frozenset[str] = frozenset()  # that it lists as values


def allowed_values(root: Schema, key: str, earlier: dict[str, Any]) -> Allowed:
    """`earlier` arguments of the call rule out those branches of a union that list other values for them."""
    allowed = _Lookup(root, key, earlier).argument(root, 0)
    if earlier and not allowed.types:  # an earlier argument may fit no branch at all
        return _Lookup(root, key, {}).argument(root, 0)
    return allowed


class _Lookup:
    def __init__(self, root: Schema, key: str, earlier: dict[str, Any]) -> None:
        self._root = root
        self._key = key
        self._earlier = earlier
        self._visits = 0

    def argument(self, schema: Any, depth: int) -> Allowed:
        """What the schema of an object allows under the key."""
        if not self._visit(schema, depth):
            return Allowed()
        properties = _mapping(schema.get("properties"))
        if self._is_ruled_out(properties):
            return Allowed()
        if self._key in properties:
            own = [properties[self._key]]
        else:  # the patterns are the caller's, and are not run
            own = [schema.get("additionalProperties"), *_mapping(schema.get("patternProperties")).values()]
        combined = self._combined(schema, depth, self.argument)
        return _all_of([_any_of(self._value(part, depth + 1) for part in own), *combined])

    def _value(self, schema: Any, depth: int) -> Allowed:
        if not self._visit(schema, depth):
            return Allowed()
        named = {_NAMED_TYPES.get(name.lower(), "") for name in _items(schema.get("type")) if isinstance(name, str)}
        named -= {""}
        named = named or {kind for keyword, kind in _IMPLIED_TYPES.items() if keyword in schema}
        values = _listed(schema)
        own = _of_types(named), _of_types({JSON_TYPES.get(type(value), "string") for value in values}, values)
        allowed = _all_of([*own, *self._combined(schema, depth, self._value)])
        return _any_of([allowed, _of_types({"null"})]) if allowed.types and schema.get("nullable") else allowed

    def _combined(self, schema: Schema, depth: int, read: Callable[[Any, int], Allowed]) -> Iterator[Allowed]:
        """What each of the keywords that combine schemas allows."""
        for part in [self._target(schema.get("$ref")), *_items(schema.get("allOf"))]:
            yield read(part, depth + 1)
        for branches in (schema.get("anyOf"), schema.get("oneOf"), [schema.get("then"), schema.get("else")]):
            yield _any_of(read(branch, depth + 1) for branch in _items(branches))

    def _is_ruled_out(self, properties: dict[str, Any]) -> bool:
        for key, given in self._earlier.items():
            listed = _listed(properties.get(key))
            if listed and given not in listed:
                return True
        return False

    def _visit(self, schema: Any, depth: int) -> bool:
        if not isinstance(schema, dict):
            return False
        self._visits += 1
        return depth <= _DEEPEST and self._visits <= _MOST_VISITS

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1 : 1 + _DEEPEST]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(_items(target))}
            target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _of_types(types: set[str], values: Iterable[Any] = ()) -> Allowed:
    numbers = {"integer"} if "number" in types else set()
    return Allowed(frozenset(types | numbers), frozenset(value for value in values if isinstance(value, str)))


def _any_of(parts: Iterable[Allowed]) -> Allowed:
    types: set[str] = set()
    strings: set[str] = set()
    for part in parts:
        types |= part.types
        strings |= part.strings
    return Allowed(frozenset(types), frozenset(strings))


def _all_of(parts: list[Allowed]) -> Allowed:
    either = _any_of(parts)
    shared = either.types.intersection(*(part.types for part in parts if part.types))
    return Allowed(shared or either.types, either.strings)


def _listed(schema: Any) -> list[Any]:
    keywords = _mapping(schema)
    return [keywords["const"]] if "const" in keywords else _items(keywords.get("enum"))


def _items(value: Any) -> list[Any]:
    return value[:_MOST_VISITS] if isinstance(value, list) else [] if value is None else [value]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
