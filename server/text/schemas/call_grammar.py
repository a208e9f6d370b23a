"""The grammar of a reply that calls tools, in any model's markup."""

import re
from typing import Any

import msgspec

from mlaserve.server.text.lark import AFTER_REASONING, LarkWriter, json_rule, quote, regex
from mlaserve.server.text.schemas.messages import WriteCalls
from mlaserve.server.text.tools import NOT_STRINGS, ArgumentTags, json_type

Node = dict[str, Any]  # of a relaxed schema: see relax.py

_BOUNDED_BLANKS = r"/([ \t\r\n]{0,128}[^ \t\r\n])*[ \t\r\n]{0,128}/"  # any text without an endless run of blanks
_ANY_KEY = r'/[^<>"\n]{1,256}/'
_NEWLINE = r'"\n"?'  # some models put each tag on a line of its own
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs"}
_DEFINITION = re.compile(rb'"#/\$defs/(\d+)"')


def call_grammar(spec: WriteCalls) -> str:
    lark = LarkWriter(spec.controls)
    format = spec.format
    call = lark.rule(" | ".join(_call(lark, spec, name) for name in spec.schemas))
    if spec.allows_prose:
        return lark.grammar(_prose_and_calls(lark, spec, call))
    sections = [f"{lark.markup(opener)} {rest}" for opener, rest in _sections(lark, spec, call).items()]
    start = f"{AFTER_REASONING if spec.after_reasoning else ''} ({' | '.join(sections)})"
    if spec.several and format.end and not format.open:
        start += f" ({_NEWLINE} ({' | '.join(sections)}))*"
    return lark.grammar(start)


def _sections(lark: LarkWriter, spec: WriteCalls, call: str) -> dict[str, str]:
    """For each text that opens a stretch of markup, all that follows it. Without `open`, a stretch is one call."""
    format = spec.format
    begins = (format.begin, *format.other_begins)
    if not format.end:
        more = f"({lark.markup(format.between)} {call})*" if spec.several else ""
        return dict.fromkeys(begins, f'"[" {call} {more} "]"')
    if not format.open:
        return dict.fromkeys(begins, f"{call} {lark.markup(format.end)}")
    whole = lark.rule(f"({' | '.join(map(lark.markup, begins))}) {call} {lark.markup(format.end)}")
    more = f"({lark.markup(format.between)} {whole})*" if spec.several else ""
    opener = format.open.rstrip()
    return {opener: f"{lark.markup(format.open[len(opener) :])} {whole} {more} {lark.markup(format.close)}"}


def _prose_and_calls(lark: LarkWriter, spec: WriteCalls, call: str) -> str:
    """Prose holds nothing that the reply's parser would take for the start of a call.

    Before the first call it is otherwise free, which also keeps the lexer in one state, whose mask llguidance reuses.
    After a call its blanks are bounded: a model that is barred from what it wanted there may write nothing else.
    """
    triggers = spec.format.triggers
    control = lark.other_controls(triggers)
    sections = {opener: lark.rule(rest) for opener, rest in _sections(lark, spec, call).items()}

    def prose(text: str) -> tuple[str, str]:
        """Prose that ends the reply, and prose that leads to calls."""
        # Two texts never meet, or a trigger could be spelled across them.
        lead = lark.rule(f"({text} {control})*") if control else ""
        calls = " | ".join(f"{lark.text_then(text, opener)} {rest}" for opener, rest in sections.items())
        return f"{lead} {text}", f"{lead} ({calls})"

    only_prose, first_calls = prose(lark.text_without(triggers))
    last_prose, more_calls = prose(lark.text_without(triggers, _BOUNDED_BLANKS))
    more = f"({more_calls})*" if spec.several else ""
    return f"{only_prose} | {first_calls} {more} {last_prose}"


def _call(lark: LarkWriter, spec: WriteCalls, name: str) -> str:
    """What lies between `begin` and `end`."""
    format = spec.format
    text = spec.schemas[name]
    schema = msgspec.json.decode(text) if text else None
    head_parts = format.head.split("{index}")
    head = " /[0-9]{1,4}/ ".join(lark.markup(part.format(name=format.spell(name))) for part in head_parts)
    as_json = lark.rule(json_rule(schema or {"type": "object"}))
    forms = [f"{lark.markup(format.object_open)} {as_json} {lark.markup(format.object_close + format.tail)}"]
    if format.tags and schema is None:
        forms.append(_free_pairs(lark, format.tags))
    elif format.tags and schema and spec.allows_tags and (pairs := _held_pairs(lark, format.tags, schema)):
        forms.append(pairs)
    return f"{head} {lark.rule(' | '.join(forms))}"


def _free_pairs(lark: LarkWriter, tags: ArgumentTags) -> str:
    value = lark.text_then(lark.text_without([tags.value_close]), tags.value_close)
    pair = f"{lark.markup(tags.key_open)} {_ANY_KEY} {_value_open(lark, tags, ['string', *NOT_STRINGS])} {value}"
    return f"{_NEWLINE} ({pair} {_NEWLINE})*"


def _value_open(lark: LarkWriter, tags: ArgumentTags, types: list[str]) -> str:
    """From a key's end to a value of one of these types."""
    return lark.rule(" | ".join(lark.markup(tags.key_close + text) for text in tags.value_opens(types)))


def _held_pairs(lark: LarkWriter, tags: ArgumentTags, schema: Node) -> str | None:
    """None where tags could not hold the arguments as closely as JSON does."""
    definitions = schema.get("$defs", {})
    (root, *others) = _alternatives(schema, definitions) or [{"allOf": []}]
    properties = root.get("properties", {})
    required = root.get("required", [])
    if others or not root.keys() <= _PLAIN_OBJECT or not properties.keys() >= set(required):
        return None
    if not properties and "additionalProperties" not in root:
        return _free_pairs(lark, tags)
    if root.get("additionalProperties") or not all(re.fullmatch(r'[^<>"\s]+( [^<>"\s]+)*', key) for key in properties):
        return None
    pairs = [_NEWLINE]
    for key, value in properties.items():
        if forms := _pair_forms(lark, tags, key, value, definitions):
            pair = lark.rule(f"({' | '.join(forms)}) {_NEWLINE}")
            pairs.append(pair if key in required else f"{pair}?")
        elif forms is None:
            return None
    return " ".join(pairs)


def _pair_forms(
    lark: LarkWriter, tags: ArgumentTags, key: str, value: Node | bool, definitions: Node
) -> list[str] | None:
    """A string stands bare between its tags, and any other value as JSON."""
    strings = []  # terminals
    other_types: set[str] = set()
    for leaf in _alternatives(value, definitions):
        types = _types(leaf)
        if "string" in types:
            if (text := _bare_string(leaf)) is None:
                return None
            strings.append(text)
        other_types |= types - {"string"}

    if strings and other_types and not tags.string_open:  # only its text shows a value's type
        if other_types != {"null"} and value is not True:
            return None
        strings.append(quote("null"))
        other_types = set()
    before = lark.markup(tags.key_open + tags.spell(key))
    after = tags.value_close
    forms = []
    if strings:
        text = lark.text_then(lark.text_without([after], " | ".join(strings)), after)
        forms.append(f"{before} {_value_open(lark, tags, ['string'])} {text}")
    if other_types:
        schema = {"allOf": [value], "type": NOT_STRINGS} if strings else {"allOf": [value]}
        rule = lark.rule(json_rule(schema | {"$defs": _used(value, definitions)}))
        forms.append(f"{before} {_value_open(lark, tags, sorted(other_types))} {rule} {lark.markup(after)}")
    return forms


def _alternatives(schema: Node | bool, definitions: Node) -> list[Node]:
    """The schemas, free of `$ref` and `anyOf` at their top, of which a value satisfies at least one."""
    leaves: list[Node] = []
    seen = set()
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, bool):
            leaves += [{}] if node else []
        elif "anyOf" in node:
            pending += node["anyOf"]
        elif "$ref" not in node:
            leaves += [] if node.get("allOf") == [False] else [node]
        elif node["$ref"] not in seen:
            seen.add(node["$ref"])
            pending.append(definitions[node["$ref"].rpartition("/")[2]])
    return leaves


def _listed(leaf: Node) -> list[Any] | None:
    return [leaf["const"]] if "const" in leaf else leaf.get("enum")


def _types(leaf: Node) -> set[str]:
    """The types that its values may have. Integers count as numbers."""
    declared = leaf.get("type", ["string", *NOT_STRINGS])
    names = [declared] if isinstance(declared, str) else declared
    types = {"number" if name == "integer" else name for name in names}
    values = _listed(leaf)
    return types if values is None else types.intersection(map(json_type, values))


def _bare_string(leaf: Node) -> str | None:
    """A terminal for its strings; None if only llguidance's JSON has one."""
    limits = leaf.keys() & {"minLength", "maxLength", "pattern"}
    values = _listed(leaf)
    if "allOf" in leaf or "format" in leaf or (values and limits):
        return None
    if values:
        return " | ".join(quote(value) for value in values if isinstance(value, str))
    length = f"/(?s:.{{{leaf.get('minLength', 0)},{leaf.get('maxLength', '')}}})/"
    if "pattern" not in leaf:
        return length
    pattern = leaf["pattern"]
    is_anchored = pattern.startswith("^") and pattern.endswith("$") and not pattern.endswith(r"\$")
    return f"{length} & {regex(pattern, ascii_classes=True)}" if is_anchored else None


def _used(schema: Node | bool, definitions: Node) -> Node:
    """The definitions that it refers to, at any distance."""
    used: Node = {}
    pending = [schema]
    while pending:
        for found in _DEFINITION.findall(msgspec.json.encode(pending.pop())):
            if (number := found.decode()) in definitions and number not in used:
                used[number] = definitions[number]
                pending.append(used[number])
    return used
