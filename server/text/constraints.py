"""What a request asks of its reply's form: the grammar that holds it, and the check of the finished reply."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from mlaserve.server.text.choice import Validator
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.grammars import CallRules, GrammarSpec, check_size
from mlaserve.server.text.params import Options, Schema, StructuredOutputs
from mlaserve.server.text.prompt_formats.base import JsonAnswer
from mlaserve.server.text.schemas import sandbox
from mlaserve.server.text.schemas.messages import Finding, Validate
from mlaserve.server.text.tools import Call, ToolUse

logger = logging.getLogger(__name__)

# A check that overruns the quick time starts over among the slow ones, so that it holds up no ordinary one.
QUICK_CPU_SECONDS = 0.1
SLOW_CPU_SECONDS = 2.0
_quick_checks = threading.Semaphore(4)  # at once, each in a process
_slow_checks = threading.Semaphore(2)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ReplyRules(NamedTuple):
    grammar: GrammarSpec | None = None
    validator: Validator | None = None  # for what no grammar can enforce


def reply_rules(options: Options, tools: ToolUse | None = None, after_reasoning: bool = False) -> ReplyRules:
    """A forced call takes the place of a format. Beside a format, every tool is held to its schema."""
    framed = tools.format if tools and tools.format.frame else None
    tools = tools if tools and tools.schemas else None
    forced = bool(tools and tools.forced)
    answer = _answer(options.structured_outputs) if options.structured_outputs and not forced else None
    calls = None
    if tools and (forced or answer):
        calls = _calls(tools, held=frozenset(tools.schemas), allows_prose=False)
    elif tools and tools.strict and tools.format.begin:
        calls = _calls(tools, held=tools.strict, allows_prose=True)
    if not (answer or calls):
        return ReplyRules()
    schema = answer.json if answer and isinstance(answer.json, str) else None
    validator = _ReplyValidator(schema, calls.schemas if calls else {}, forced) if schema or calls else None
    return ReplyRules(GrammarSpec(answer, calls, after_reasoning, framed), validator)


def json_answer(options: Options) -> JsonAnswer | None:
    """For the prompts that tell the model of it."""
    wanted = options.structured_outputs
    if wanted is None or (wanted.json is None and not wanted.json_object):
        return None
    text = _answer(wanted).json
    assert isinstance(text, str)
    return JsonAnswer(None if wanted.json is None else msgspec.json.decode(text))


def _answer(wanted: StructuredOutputs) -> StructuredOutputs:
    """With any kind of JSON as a schema's text."""
    given = [value for value in msgspec.structs.astuple(wanted) if value not in (None, False)]
    if len(given) != 1:
        raise RequestError("give exactly one of json, json_object, regex, choice and grammar", "structured_outputs")
    if wanted.json is None and not wanted.json_object:
        check_size(len(msgspec.json.encode(given[0])))
        return wanted
    schema = {"type": "object"} if wanted.json is None else wanted.json
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema.removeprefix("\ufeff"))
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(
                "cannot read structured_outputs.json", "structured_outputs", detail=str(error)
            ) from error
    text = msgspec.json.encode(schema)
    check_size(len(text))
    return StructuredOutputs(json=text.decode())


def _calls(tools: ToolUse, held: frozenset[str], allows_prose: bool) -> CallRules:
    schemas = {name: _parameters(name, schema) if name in held else None for name, schema in tools.schemas.items()}
    check_size(sum(len(schema.encode()) for schema in set(schemas.values()) if schema))
    return CallRules(tools.format, schemas, tools.several, allows_prose)


def _parameters(name: str, schema: Schema) -> str:
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError(f"the parameters of the tool {name} must have the type object", "tools")
    return msgspec.json.encode(schema or _NO_ARGUMENTS).decode()


class _ReplyValidator:
    """Checks all of a schema, and not just what its grammar left out. A request's choices take turns."""

    def __init__(self, answer: str | None, tools: dict[str, str | None], forced: bool) -> None:
        self._answer = answer
        self._tools = tools
        self._forced = forced
        self._thread = ThreadPoolExecutor(1, "validate")  # starts with the first reply, and ends with this object

    def __call__(self, content: str, calls: list[Call]) -> Future[str | None]:
        checks = [
            (f"the call of {call.name}", Validate(schema, call.arguments))
            for call in calls
            if (schema := self._tools.get(call.name))
        ]
        if self._answer and not calls:
            checks.append(("the reply", Validate(self._answer, content)))
        if checks:
            return self._thread.submit(_first_problem, checks)
        verdict: Future[str | None] = Future()
        verdict.set_result("the reply holds no call" if self._forced and not calls else None)
        return verdict


def _validate(job: Validate) -> Finding:
    with _quick_checks:
        finding = sandbox.run(job, QUICK_CPU_SECONDS)
    if not finding.too_complex:
        return finding
    with _slow_checks:
        return sandbox.run(job, SLOW_CPU_SECONDS)


def _first_problem(checks: list[tuple[str, Validate]]) -> str | None:
    for subject, job in checks:
        try:
            finding = _validate(job)
        except Exception:  # the reply must still be delivered
            logger.exception("A reply could not be checked against its schema")
            return f"{subject} could not be checked against its schema: internal error"
        if finding.too_complex:
            return f"{subject} could not be checked against its schema: {finding.problem}"
        if finding.problem:
            return f"{subject} does not satisfy its schema: {finding.problem}"
    return None
