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
# A grammar holds at most 65,525 symbols, and a key of a schema makes about four. So many tools are spread over several
# grammars, which the reply must all fit. Each knows every name, and leaves the arguments of the others' tools free.
_KEYS_PER_GRAMMAR = 6000
_ANY_ARGUMENTS = '%json {"type":"object"}'
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Trial(NamedTuple):
    """A grammar without control tokens, which is compiled to learn whether the field `param` can be enforced."""

    lark: str
    param: str


class Grammar(NamedTuple):
    sources: tuple[str, ...]  # for the engine; the reply must fit them all
    trials: tuple[Trial, ...]


class GrammarTrial(NamedTuple):
    """A trial under way."""

    problem: Future[str | None]
    param: str

    def wait(self) -> None:
        if problem := self.problem.result():
            raise RequestError(f"{self.param} cannot be enforced", self.param, detail=problem)


class Checker:
    def __init__(self) -> None:
        self._compiler = Compiler[str | None]()

    def start(self, trial: Trial) -> GrammarTrial:
        return GrammarTrial(
            self._compiler.submit(trial.lark, len(trial.lark), lambda: _checked(trial.lark)), trial.param
        )


def output_grammar(wanted: StructuredOutputs, after_reasoning: bool) -> Grammar:
    import llguidance

    given = [name for name, value in msgspec.structs.asdict(wanted).items() if value not in (None, False)]
    if len(given) != 1:
        raise RequestError("give exactly one of json, json_object, regex, choice and grammar", "structured_outputs")
    try:
        if wanted.grammar is not None:
            from llguidance.gbnf_to_lark import any_to_lark

            lark = _bounded(any_to_lark(_bounded(wanted.grammar)))
            return Grammar((lark,), (Trial(lark, "structured_outputs"),))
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
    source = f"start: {_GAP} answer\nanswer: {rule}" if after_reasoning else lark
    return Grammar((source,), (Trial(lark, "response_format"),))


def call_grammar(
    format: ToolFormat, schemas: dict[str, Schema], several: bool, after_reasoning: bool, tokenizer: Tokenizer
) -> Grammar:
    """Arguments are always JSON, even where the model would write tags: only JSON can be held to a whole schema."""
    for name, schema in schemas.items():
        if schema.get("type", "object") not in ("object", ["object"]):
            raise RequestError(f"the parameters of the tool {name} must have the type object", "tools")
    arguments = {
        name: _json({"type": "object"} | schema if schema else _NO_ARGUMENTS) for name, schema in schemas.items()
    }
    distinct = list(dict.fromkeys(arguments.values()))
    _bounded("".join(distinct))
    parts = [
        {name: rule if rule in enforced else _ANY_ARGUMENTS for name, rule in arguments.items()}
        for enforced in _spread(distinct)
    ]
    return Grammar(
        tuple(_calls(format, part, several, after_reasoning, tokenizer.controls) for part in parts),
        tuple(Trial(_calls(format, part, several, False, {}), "tools") for part in parts),
    )


def _spread(rules: list[str]) -> list[set[str]]:
    parts: list[set[str]] = [set()]
    keys = 0
    for rule in rules:
        if keys > _KEYS_PER_GRAMMAR:
            parts.append(set())
            keys = 0
        parts[-1].add(rule)
        keys += rule.count('":')
    return parts


def _calls(
    format: ToolFormat, arguments: dict[str, str], several: bool, after_reasoning: bool, controls: dict[str, int]
) -> str:
    """`arguments` holds each tool's rule for them."""
    example = format.write([Call("", "")])
    markers = any_of(text for text in controls if text in example)

    def literal(text: str) -> str:
        parts = enumerate(markers.split(text))
        return " ".join(f"<[{controls[part]}]>" if i % 2 else _quote(part) for i, part in parts if part)

    numbers = {rule: number for number, rule in enumerate(dict.fromkeys(arguments.values()))}
    rules = [f"arguments_{number}: {rule}" for rule, number in numbers.items()]
    tail = literal(format.tail)
    for number, (name, rule) in enumerate(arguments.items()):
        head = " /[0-9]{1,4}/ ".join(literal(part.format(name=name)) for part in format.head.split("{index}"))
        rules.append(f"call_{number}: {head} arguments_{numbers[rule]} {tail}")
    call = f"({' | '.join(f'call_{number}' for number in range(len(arguments)))})"
    open, close = (format.open, format.close) if format.end else (format.begin + "[", "]")
    if format.end:
        call = f"{literal(format.begin)} {call} {literal(format.end)}"
    more = f"({literal(format.between)} {call})*" if several else ""
    start = f"start: {_GAP if after_reasoning else ''} {literal(open)} {call} {more} {literal(close)}"
    return "\n".join([start, *rules])


def either(answer: Grammar, calls: Grammar) -> Grammar:
    """For a reply that must be in a format, unless it calls tools."""
    sources = []
    for part in calls.sources:
        named = {"top": "start: @answer | @calls", "answer": answer.sources[0], "calls": part}
        sources.append(json.dumps({"grammars": [{"name": name, "lark_grammar": lark} for name, lark in named.items()]}))
    return Grammar(tuple(sources), answer.trials + calls.trials)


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
