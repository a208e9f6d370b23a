"""Grammars in llguidance's dialect of Lark, for structured output and forced tool calls."""

import json
import re
from typing import Any

import msgspec

from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import MAX_GRAMMAR_BYTES, Schema, StructuredOutputs
from mlaserve.server.text.tokenizer import Tokenizer, any_of
from mlaserve.server.text.tools import Call, ToolFormat

_GAP = r"/\n{1,2}/?"  # models leave a blank line after their reasoning
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def output_grammar(wanted: StructuredOutputs, after_reasoning: bool) -> str:
    import llguidance

    given = [name for name, value in msgspec.structs.asdict(wanted).items() if value not in (None, False)]
    if len(given) != 1:
        raise RequestError("give exactly one of json, json_object, regex, choice and grammar", "structured_outputs")
    try:
        if wanted.grammar is not None:
            from llguidance.gbnf_to_lark import any_to_lark

            return _checked(any_to_lark(_bounded(wanted.grammar)), "structured_outputs")
        schema = msgspec.json.decode(wanted.json) if isinstance(wanted.json, str) else wanted.json
    except RequestError:
        raise
    except Exception as error:  # the GBNF reader raises nothing narrower
        raise RequestError(f"cannot read structured_outputs.{given[0]}: {error}", "structured_outputs") from error
    if wanted.regex is not None:
        rule = f"/{llguidance.regex_to_lark(wanted.regex, '')}/" if wanted.regex else '""'
    elif wanted.choice is not None:
        rule = " | ".join(map(_quote, wanted.choice))
    else:
        rule = _json({"type": "object"} if wanted.json is None else schema)
    grammar = _checked(f"start: {rule}", "response_format")
    return f"start: {_GAP} answer\nanswer: {rule}" if after_reasoning else grammar


def call_grammar(
    format: ToolFormat, schemas: dict[str, Schema], several: bool, after_reasoning: bool, tokenizer: Tokenizer
) -> str:
    """Arguments are always JSON, even where the model would write tags: only JSON can be held to a whole schema."""
    for name, schema in schemas.items():
        if schema.get("type", "object") not in ("object", ["object"]):
            raise RequestError(f"the parameters of the tool {name} must have the type object", "tools")
    _checked(_calls(format, schemas, several, False, {}), "tools")
    return _calls(format, schemas, several, after_reasoning, tokenizer.controls)


def _calls(
    format: ToolFormat, schemas: dict[str, Schema], several: bool, after_reasoning: bool, controls: dict[str, int]
) -> str:
    example = format.write([Call("", "")])
    markers = any_of(text for text in controls if text in example)

    def literal(text: str) -> str:
        parts = enumerate(markers.split(text))
        return " ".join(f"<[{controls[part]}]>" if i % 2 else _quote(part) for i, part in parts if part)

    rules = []
    for number, (name, schema) in enumerate(schemas.items()):
        head = " /[0-9]{1,4}/ ".join(literal(part.format(name=name)) for part in format.head.split("{index}"))
        rules += [f"call_{number}: {head} arguments_{number} {literal(format.tail)}"]
        rules += [f"arguments_{number}: {_json({'type': 'object'} | schema if schema else _NO_ARGUMENTS)}"]
    call = f"({' | '.join(f'call_{number}' for number in range(len(schemas)))})"
    open, close = (format.open, format.close) if format.end else (format.begin + "[", "]")
    if format.end:
        call = f"{literal(format.begin)} {call} {literal(format.end)}"
    more = f"({literal(format.between)} {call})*" if several else ""
    start = f"start: {_GAP if after_reasoning else ''} {literal(open)} {call} {more} {literal(close)}"
    return "\n".join([start, *rules])


def either(answer: str, calls: str) -> str:
    """For a reply that must be in a format, unless it calls tools."""
    named = {"top": "start: @answer | @calls", "answer": answer, "calls": calls}
    return json.dumps({"grammars": [{"name": name, "lark_grammar": lark} for name, lark in named.items()]})


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _json(schema: Any) -> str:
    return f"%json {msgspec.json.encode(schema).decode()}"


def _bounded(grammar: str) -> str:
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the schema or grammar is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")
    return grammar


def _checked(lark: str, param: str) -> str:
    """Compile it for a vocabulary of bytes, without the interpreter lock. A warning means "not fully enforced"."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte", slices=[]), _bounded(lark), log_level=0, limits=limits)
    matcher.compute_bitmask()
    if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1]):
        problem = re.sub(r"^at \d+\(\d+\): ", "", problem.split("\n   ")[0].removesuffix("\n<non-verbose/>"))
        problem = problem.replace("NoExtensionBias", "no text can satisfy it")
        raise RequestError(f"{param} cannot be enforced: {problem[:500]}", param)
    return lark
