"""The limits on every body, and the bodies of vLLM's routes. Unknown fields are ignored, and null means absent."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import (
    Conversation,
    Count,
    Options,
    Scheduling,
    Schema,
    StructuredOutputs,
    TopCount,
    convert,
)

MESSAGES_PATH = "/v1/messages"
RESPONSES_PATH = "/v1/responses"

MAX_HEAD_BYTES = 2**20
MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_CHOICES = 4096  # prompts times n
MAX_PROMPT_TOKENS = 2**24  # over all choices

T = TypeVar("T")
ReplyLength = Annotated[int, Meta(ge=1, le=2**31 - 1)]

# Fields of other servers that would change the reply, each with the value that does not.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["suffix", "prompt_embeds", "chat_template", "audio", "web_search_options", "functions"]),
    **dict.fromkeys(["allowed_token_ids", "bad_words", "logits_processors", "logprob_token_ids", "stop_regex"]),
    **dict.fromkeys(["use_beam_search", "no_repeat_ngram_size", "repetition_detection", "top_a", "mirostat"]),
    **dict.fromkeys(["lora_path", "guided_whitespace_pattern", "watermarking"]),
    "truncation_side": "left",
    "num_beams": 1,
    "length_penalty": 1,
    "typical_p": 1,
    "modalities": ["text"],
    "function_call": "none",
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Generation(Options, kw_only=True):
    model: str | None = None
    max_completion_tokens: Count | None = None
    best_of: int | None = None
    echo: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    # Older spellings of `structured_outputs`.
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    def normalize(self) -> None:
        """Fold synonyms into the fields of `Options`, and refuse combinations that mean nothing."""
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported: ask for n choices with logprobs", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        formats = [self.structured_outputs] if self.structured_outputs else []
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                formats.append(StructuredOutputs(**{kind: value}))
        if self.response_format and self.response_format.type == "json_object":
            formats.append(StructuredOutputs(json_object=True))
        if self.response_format and self.response_format.type == "json_schema":
            if not self.response_format.json_schema or self.response_format.json_schema.schema is None:
                raise RequestError("response_format lacks json_schema.schema", "response_format")
            formats.append(StructuredOutputs(json=self.response_format.json_schema.schema))
        if len(formats) > 1:
            raise RequestError("give only one of response_format, structured_outputs and guided_*", "response_format")
        self.structured_outputs = formats[0] if formats else None


class CompletionRequest(Generation, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: TopCount | bool | None = None
    add_special_tokens: bool | None = None

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if len(kinds) > 1 and int in kinds:
            raise RequestError("prompt must be a string, a list of token ids, or a list of those", "prompt")
        return [self.prompt] if int in kinds else self.prompt


class ChatRequest(Generation, kw_only=True):
    """Its body is read as a `Conversation` too."""

    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    include_reasoning: bool | None = None


class AgentRequest(Options, kw_only=True):
    """What the Messages and Responses APIs share with chat. Their replies have no place for choices or logprobs."""

    model: str | None = None
    stream: bool | None = None
    max_tokens: ReplyLength | None = None
    n: Literal[1] | None = None
    prompt_logprobs: None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def set_format(self, format: StructuredOutputs) -> None:
        if self.structured_outputs:
            raise RequestError("give only one of this API's format and structured_outputs", "structured_outputs")
        self.structured_outputs = format


class TokenizeRequest(Struct):
    """Without `prompt`, its body is read as a `Conversation`."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct):
    tokens: Annotated[list[int], Meta(max_length=2**21)]
    model: str | None = None


BODIES = (CompletionRequest, ChatRequest, Conversation, Scheduling, TokenizeRequest, DetokenizeRequest)


def refuse_fields(fields: dict[str, Any], reasons: dict[str, str]) -> None:
    """`reasons` says, for each field that an API has and this server lacks, what to do instead."""
    for name, reason in reasons.items():
        if fields.get(name):
            raise RequestError(f"{name} is not supported: {reason}", name)


def read_generation(fields: dict[str, Any], kind: type[T]) -> T:
    for name in _UNSUPPORTED.keys() & fields.keys():
        if fields[name] and fields[name] != _UNSUPPORTED[name]:
            raise RequestError(f"{name} is not supported", name)
    if isinstance(structured := fields.get("structured_outputs"), dict):
        given = {key: value for key, value in structured.items() if value is not None and value is not False}
        fields = fields | {"structured_outputs": given or None}
    return convert(fields, kind)
