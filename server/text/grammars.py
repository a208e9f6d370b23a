"""From what a request asks of its reply to grammars that are known to compile. All of it runs in the background."""

import hashlib
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from mlaserve.server.text import lark
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.compiler import Compiler
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import MAX_GRAMMAR_BYTES, StructuredOutputs
from mlaserve.server.text.schemas.messages import Compile, Disprove, Looseness, Relax, WriteCalls
from mlaserve.server.text.schemas.sandbox import CpuBudget
from mlaserve.server.text.tools import ToolFormat

# A grammar holds at most 65,525 symbols, and a key of a schema makes about four. So many tools are spread over several
# grammars, which the reply must all fit. Each knows every name, and leaves the arguments of the others' tools free.
_KEYS_PER_GRAMMAR = 6000
# CPU seconds for all of a request's schemas. Past the first figure it starts over, in a queue of slow requests.
QUICK_SECONDS = 1.0
SLOW_SECONDS = 120.0
_JOB_SECONDS = 10.0  # of those, for one attempt at one schema or grammar
_DISPROVE_SECONDS = 0.3


class CallRules(NamedTuple):
    format: ToolFormat
    schemas: dict[str, str | None]  # each tool's parameters as JSON; None leaves its arguments free
    several: bool
    allows_prose: bool


class GrammarSpec(NamedTuple):
    """With both an answer and calls, the reply is one or the other."""

    answer: StructuredOutputs | None  # if it is JSON, `json` holds the schema's text
    calls: CallRules | None
    after_reasoning: bool
    framed: ToolFormat | None = None  # where the model writes its reply in a frame


class Refusal(NamedTuple):
    """A `RequestError` as plain data. A cached exception would gain a traceback each time that it is raised."""

    message: str
    param: str | None
    detail: str


Outcome = tuple[str, ...] | Refusal  # the grammars that the reply must all fit


class GrammarTrial(NamedTuple):
    """Grammars that are being prepared, and the choices that cannot be submitted without them."""

    problem: Future[Outcome]
    choices: list[Choice]

    def wait(self) -> None:
        outcome = self.problem.result()
        if isinstance(outcome, Refusal):
            raise RequestError(outcome.message, outcome.param, detail=outcome.detail)
        for choice in self.choices:
            assert choice.sampling.constraint
            constraint = replace(choice.sampling.constraint, grammar=outcome[0], more_grammars=outcome[1:])
            choice.sampling = replace(choice.sampling, constraint=constraint)


class Checker:
    """Prepares the grammars of one model, once for each `cache_salt`."""

    def __init__(self, controls: dict[str, int]) -> None:
        self._controls = controls
        self._compiler = Compiler[Outcome]()

    def start(self, spec: GrammarSpec, cache_salt: str | None) -> Future[Outcome]:
        def quickly() -> Outcome:
            return self._prepare(spec, cache_salt, CpuBudget(QUICK_SECONDS))

        def slowly() -> Outcome:
            try:
                return self._prepare(spec, cache_salt, CpuBudget(SLOW_SECONDS))
            except TimeoutError:
                return Refusal(
                    "the schemas take too long to compile; simplify them", "tools" if spec.calls else None, ""
                )

        key = msgspec.json.encode([spec, cache_salt])
        return self._compiler.submit(key, len(key), quickly, after_timeout=slowly)

    def _prepare(self, spec: GrammarSpec, cache_salt: str | None, budget: CpuBudget) -> Outcome:
        # The scheduler's cache is keyed by a grammar's text, so a comment keeps the salts apart there too.
        comment = f"\n// {hashlib.sha256(cache_salt.encode()).hexdigest()}" if cache_salt else ""
        # In a frame, prose and whatever follows the reasoning are the frame's to allow.
        blank_line = spec.after_reasoning and not spec.framed
        rules = spec.calls._replace(allows_prose=False) if spec.calls and spec.framed else spec.calls
        try:
            answer = spec.answer and _answer_grammar(spec.answer, blank_line, budget) + comment
            calls = _call_grammars(rules, blank_line, self._controls, budget) if rules else []
        except RequestError as error:
            detail = str(error).removeprefix(error.summary).removeprefix(": ")
            return Refusal(error.summary, error.param, detail)
        if spec.framed:
            return tuple(
                lark.framed(
                    spec.framed,
                    self._controls,
                    answer=answer or "",
                    calls=part and part + comment,
                    allows_prose=bool(spec.calls and spec.calls.allows_prose),
                    after_reasoning=spec.after_reasoning,
                )
                for part in calls or [""]
            )
        if answer and calls:
            return tuple(lark.either(answer, part) for part in calls)
        return (answer,) if answer else tuple(part + comment for part in calls)


def check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the schema or grammar is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")


def _answer_grammar(wanted: StructuredOutputs, after_reasoning: bool, budget: CpuBudget) -> str:
    if wanted.grammar is not None:
        return _users_grammar(wanted.grammar, budget)
    if wanted.regex is not None:
        rule = lark.regex(wanted.regex)
    elif wanted.choice is not None:  # as one terminal, many cost no more than few
        rule = "LABEL\nLABEL: " + " | ".join(map(lark.quote, wanted.choice))
    else:
        assert isinstance(wanted.json, str)
        rule = lark.json_rule(msgspec.json.decode(_relaxed(wanted.json, budget)))
    # Tried without the blank line: behind it, a rule that nothing satisfies would go unnoticed.
    if problem := budget.run(Compile(f"start: {rule}"), _JOB_SECONDS).problem:
        raise RequestError("response_format cannot be enforced", "response_format", detail=problem)
    return f"start: {lark.AFTER_REASONING if after_reasoning else ''} answer\nanswer: {rule}"


def _users_grammar(text: str, budget: CpuBudget) -> str:
    finding = budget.run(Compile(text, may_be_gbnf=True), _JOB_SECONDS)
    if finding.problem:
        raise RequestError("structured_outputs cannot be enforced", "structured_outputs", detail=finding.problem)
    check_size(len(finding.text.encode()))
    return finding.text


def _call_grammars(rules: CallRules, after_reasoning: bool, controls: dict[str, int], budget: CpuBudget) -> list[str]:
    relaxed: dict[str, str] = {}  # by the original
    for name, schema in rules.schemas.items():
        if schema is not None and schema not in relaxed:
            relaxed[schema] = _relaxed(schema, budget, tool=name)

    most_keys = _KEYS_PER_GRAMMAR // (2 if rules.format.tags else 1)  # with tags, the arguments have two forms
    grammars = []
    for part in _spread(relaxed, most_keys):
        job = WriteCalls(
            format=rules.format,
            schemas={name: part.get(schema or "") for name, schema in rules.schemas.items()},
            several=rules.several,
            allows_prose=rules.allows_prose,
            after_reasoning=after_reasoning,
            controls=controls,
        )
        finding = budget.run(job, _JOB_SECONDS)
        if finding.problem and rules.format.tags:  # JSON makes the smaller grammar
            finding = budget.run(replace(job, allows_tags=False), _JOB_SECONDS)
        if finding.problem:
            raise RequestError("tools cannot be enforced", "tools", detail=finding.problem)
        grammars.append(finding.text)
    return grammars


def _spread(relaxed: dict[str, str], most_keys: int) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = [{}]
    keys = 0
    for original, schema in relaxed.items():
        own_keys = schema.count('":')
        if keys and keys + own_keys > most_keys:
            parts.append({})
            keys = 0
        parts[-1][original] = schema
        keys += own_keys
    return parts


def _relaxed(schema: str, budget: CpuBudget, tool: str | None = None) -> str:
    """As much of the schema as a grammar can enforce."""
    for looseness in Looseness:
        finding = budget.run(Relax(schema, looseness, object_only=tool is not None), _JOB_SECONDS)
        if not finding.too_complex:
            break
    problem = finding.problem
    if not problem and not finding.exact:
        disproof = budget.run(Disprove(schema), _DISPROVE_SECONDS)
        problem = None if disproof.too_complex else disproof.problem
    if problem and tool is not None:
        raise RequestError("a tool's schema cannot be used", "tools", detail=f"{tool}: {problem}")
    if problem:
        raise RequestError("the schema cannot be used", "response_format", detail=problem)
    return finding.text
