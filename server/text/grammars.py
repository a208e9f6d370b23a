"""Grammars in llguidance's dialect of Lark, for structured output and forced tool calls."""

import json
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec

from mlaserve.server.text.compiler import Compiler, explain, new_matcher
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import MAX_GRAMMAR_BYTES, Schema, StructuredOutputs
from mlaserve.server.text.tokenizer import Tokenizer, any_of
from mlaserve.server.text.tools import Call, ToolFormat

_GAP = r"/\n{1,2}/?"  # models leave a blank line after their reasoning
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Trial(NamedTuple):
    """A grammar without control tokens, which is compiled to learn whether the field `param` can be enforced."""

    lark: str
    param: str


class Grammar(NamedTuple):
    source: str  # for the engine
    trials: tuple[Trial, ...]


class Check(NamedTuple):
    """A trial under way."""

    problem: Future[str | None]
    param: str

    def wait(self) -> None:
        if problem := self.problem.result():
            raise RequestError(f"{self.param} cannot be enforced", self.param, detail=problem)


class Checker:
    def __init__(self) -> None:
        self._compiler = Compiler[str | None]()

    def start(self, trial: Trial) -> Check:
        return Check(self._compiler.submit(trial.lark, len(trial.lark), lambda: _checked(trial.lark)), trial.param)


def output_grammar(wanted: StructuredOutputs, after_reasoning: bool) -> Grammar:
    import llguidance

    given = [name for name, value in msgspec.structs.asdict(wanted).items() if value not in (None, False)]
    if len(given) != 1:
        raise RequestError("give exactly one of json, json_object, regex, choice and grammar", "structured_outputs")
    try:
        if wanted.grammar is not None:
            from llguidance.gbnf_to_lark import any_to_lark

            lark = _bounded(any_to_lark(_bounded(wanted.grammar)))
            return Grammar(lark, (Trial(lark, "structured_outputs"),))
        schema = msgspec.json.decode(wanted.json) if isinstance(wanted.json, str) else wanted.json
    except RequestError:
        raise
    except Exception as error:  # the GBNF reader raises nothing narrower
        raise RequestError(
            f"cannot read structured_outputs.{given[0]}", "structured_outputs", detail=str(error)
        ) from error
    if wanted.regex is not None:
        rule = f"/{llguidance.regex_to_lark(wanted.regex, '')}/" if wanted.regex else '""'
    elif wanted.choice is not None:
        rule = "LABEL\nLABEL: " + " | ".join(map(_quote, wanted.choice))  # as one terminal, many cost no more than few
    else:
        rule = _json({"type": "object"} if wanted.json is None else schema)
    lark = _bounded(f"start: {rule}")
    return Grammar(
        f"start: {_GAP} answer\nanswer: {rule}" if after_reasoning else lark, (Trial(lark, "response_format"),)
    )


def call_grammar(
    format: ToolFormat, schemas: dict[str, Schema], several: bool, after_reasoning: bool, tokenizer: Tokenizer
) -> Grammar:
    """Arguments are always JSON, even where the model would write tags: only JSON can be held to a whole schema."""
    for name, schema in schemas.items():
        if schema.get("type", "object") not in ("object", ["object"]):
            raise RequestError(f"the parameters of the tool {name} must have the type object", "tools")
    trial = Trial(_bounded(_calls(format, schemas, several, False, {})), "tools")
    return Grammar(_calls(format, schemas, several, after_reasoning, tokenizer.controls), (trial,))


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


def either(answer: Grammar, calls: Grammar) -> Grammar:
    """For a reply that must be in a format, unless it calls tools."""
    named = {"top": "start: @answer | @calls", "answer": answer.source, "calls": calls.source}
    source = json.dumps({"grammars": [{"name": name, "lark_grammar": lark} for name, lark in named.items()]})
    return Grammar(source, answer.trials + calls.trials)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _json(schema: Any) -> str:
    return f"%json {msgspec.json.encode(schema).decode()}"


def _bounded(grammar: str) -> str:
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the schema or grammar is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")
    return grammar


def _checked(lark: str) -> str | None:
    """The problem, if compiling it for a vocabulary of bytes finds one. A warning means "not fully enforced"."""
    from llguidance import LLTokenizer

    matcher = new_matcher(LLTokenizer("byte", slices=[]), lark)
    problem = matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1])
    return explain(problem) if problem else None
