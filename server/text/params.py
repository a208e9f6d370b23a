"""What a caller may ask for, over HTTP or from Python, with the limits on it. None always means "not given"."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from mlaserve.server.ipc.messages import MAX_LOGIT_BIAS
from mlaserve.server.text.errors import RequestError

MAX_N = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 64
MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_TOOL_NAME = 256
NOT_IN_TOOL_NAME = r'\x00-\x1f<>{}"\\'  # as a character class. These would end the name in some markup
MAX_GRAMMAR_BYTES = 2**20

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1: the whole vocabulary
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
CacheSalt = Annotated[str, Meta(min_length=1, max_length=1024)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Schema = dict[str, Any]


class StructuredOutputs(Struct, kw_only=True, forbid_unknown_fields=True):
    """Exactly one of these."""

    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None  # Lark or GBNF


class Options(Struct, kw_only=True):
    """The sampling fields that mean the same on every route."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    logit_bias: (
        Annotated[dict[int, Annotated[float, Meta(ge=-1e38, le=1e38)]], Meta(max_length=MAX_LOGIT_BIAS)] | None
    ) = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_IDS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: TopCount | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    structured_outputs: StructuredOutputs | None = None


class Scheduling(Struct, kw_only=True):
    """The fields that decide when a request runs and whose pages it shares, but not its reply."""

    priority: Priority | None = None
    cache_salt: CacheSalt | None = None


class SamplingParams(Options, kw_only=True):
    """How `LLM` generates. The fields have the names, ranges and defaults of `/v1/completions`.

    `max_tokens=None` allows the rest of the context.
    """

    max_tokens: Count | None = 16
    logprobs: TopCount | None = None


class Function(Struct):
    name: str | None = None
    arguments: Any = None  # JSON text, or the value itself


class PastCall(Struct, kw_only=True):
    id: str | None = None
    function: Function


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part | str] | dict[str, Any] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: Function | None = None  # what `tool_calls` was before, as the role "function" was "tool"


class FunctionDefinition(Struct, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_TOOL_NAME)]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None  # hold the arguments to `parameters` even where the model chooses to call

    def __post_init__(self) -> None:
        if self.name != self.name.strip() or re.search(f"[{NOT_IN_TOOL_NAME}]", self.name):
            raise RequestError(
                "a tool's name cannot start or end with a blank, or hold a control character or any of <>{}\"\\",
                "tools",
            )


class Tool(Struct, kw_only=True):
    type: Literal["function"] | None = None
    function: FunctionDefinition


class Conversation(Struct, kw_only=True):
    """Everything that shapes a chat prompt."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Annotated[str, Meta(max_length=32)] | None = None
    thinking_token_budget: Count | None = None


def convert(value: Any, kind: type[T]) -> T:
    """Check types and ranges of decoded JSON or plain Python values."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `")
        if not problem:
            raise RequestError(str(error)[:500]) from error
        field = path.rpartition("$")[2].strip(".`")
        raise RequestError(field, field, detail=problem[:500]) from error
