"""The inside of a sandbox process: it reads an `Order` a line, and writes a `Finding` a line."""

import functools
import json
import os
import re
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import NoReturn

import jsonschema_rs
import msgspec
from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from msgspec.structs import replace

from mlaserve.server.text.compiler import explain, new_matcher
from mlaserve.server.text.schemas.call_grammar import call_grammar
from mlaserve.server.text.schemas.drafts import InvalidSchema, pointer, read_schema
from mlaserve.server.text.schemas.messages import (
    Compile,
    Disprove,
    Finding,
    Order,
    Relax,
    SandboxJob,
    Validate,
    WriteCalls,
)
from mlaserve.server.text.schemas.relax import Relaxer

_MEMORY_BYTES = 4 * 2**30
_STACK_BYTES = 2 * 2**20  # less than the scheduler's threads have, so that what compiles here cannot overflow there
_LONGEST_GRAMMAR = 2**22  # characters; with tags, each argument repeats the definitions that it uses
_LONGEST_MESSAGE = 500
_TOO_LARGE = "it is too large or too deeply nested"
_UNSATISFIABLE = "no value can satisfy it"


def relax(job: Relax) -> Finding:
    relaxer = Relaxer(read_schema(job.schema), job.looseness, _compile_json)
    while True:
        relaxed = relaxer.schema(job.object_only)
        error = _compile_json(relaxed)
        if not error:
            return Finding(text=msgspec.json.encode(relaxed).decode(), exact=relaxer.exact)
        if "NoExtension" in error:
            return Finding(_UNSATISFIABLE)
        cause = re.search(r"Unsatisfiable schema: (.*)", error)
        if not cause:
            return Finding(explain(error), too_complex=True)
        # llguidance gives up on a definition that nothing satisfies, even where its use is optional.
        definition = re.search(r"while processing \S*#/\$defs/(\d+)", error)
        if not definition:
            words = re.sub(r"Regex is empty.*", "a string's pattern, format and length exclude each other", cause[1])
            return Finding(f"{_UNSATISFIABLE}: {words}")
        relaxer.forbid(definition[1])


def disprove(job: Disprove) -> Finding:
    document = read_schema(job.schema)
    try:
        canonical = jsonschema_rs.canonicalize(document.schema, draft=document.draft.number, offline=True)
    except ValueError:  # this analysis supports less than the validator does
        return Finding()
    return Finding(_UNSATISFIABLE if canonical.satisfiability() == jsonschema_rs.canonical.Satisfiability.NO else None)


def compile_grammar(job: Compile) -> Finding:
    try:
        lark = any_to_lark(job.grammar) if job.may_be_gbnf else job.grammar
    except Exception as error:  # the GBNF reader raises nothing narrower
        return Finding(f"cannot read the grammar: {error}"[:_LONGEST_MESSAGE])
    problem = _compile(lark)
    return Finding(explain(problem)) if problem else Finding(text=lark)


def write_calls(job: WriteCalls) -> Finding:
    trial = call_grammar(replace(job, controls={}))  # a vocabulary of bytes has no control tokens
    if len(trial) > _LONGEST_GRAMMAR:
        return Finding(_TOO_LARGE, too_complex=True)
    problem = _compile(trial)
    return Finding(explain(problem)) if problem else Finding(text=call_grammar(job))


def validate(job: Validate) -> Finding:
    try:
        value = json.loads(job.text, parse_float=Decimal, parse_constant=_refuse_constant)
    except ValueError as error:
        return Finding(f"it is not JSON: {error}")
    try:
        read_schema(job.schema).validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        return Finding(error.message[:_LONGEST_MESSAGE] + pointer(error.instance_path))
    except ValueError as error:  # the library limits a value's depth
        return Finding(str(error), too_complex=True)
    return Finding()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _compile(lark: str) -> str:
    """llguidance's error, or "". A warning means "not fully enforced"."""
    matcher = new_matcher(_byte_tokenizer(), lark)
    return matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1])


def _compile_json(schema: object) -> str:
    return _compile(f"start: %json {msgspec.json.encode(schema).decode()}")


def _do(job: SandboxJob) -> Finding:
    try:
        match job:
            case Relax():
                return relax(job)
            case Disprove():
                return disprove(job)
            case Compile():
                return compile_grammar(job)
            case WriteCalls():
                return write_calls(job)
            case Validate():
                return validate(job)
    except InvalidSchema as error:
        return Finding(str(error)[:_LONGEST_MESSAGE])
    except (RecursionError, MemoryError):
        return Finding(_TOO_LARGE, too_complex=True)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # a Rust library's, whose class cannot be imported
            raise
        return Finding("it is too complex; simplify it", too_complex=True)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # service managers signal every process, and the server drains first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    thread = ThreadPoolExecutor(1)
    for line in sys.stdin.buffer:
        order = msgspec.json.decode(line, type=Order)
        signal.setitimer(signal.ITIMER_PROF, order.cpu_seconds)  # its signal kills, in native code too
        started = time.process_time()
        finding = thread.submit(_do, order.job).result()
        finding.cpu_seconds = time.process_time() - started
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode(finding) + b"\n")
        sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
