"""The body of /v1/responses. Unknown fields, such as `prompt_cache_key`, are ignored."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from mlaserve.server.api.encoding import Json
from mlaserve.server.api.protocol import AgentRequest, ReplyLength, read_generation, refuse_fields
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import MAX_TOOLS, Count, Schema, StructuredOutputs

NOT_STORED = "this server stores nothing; send the whole conversation in input"
_NO_LOGPROBS = "use /v1/chat/completions for logprobs"
_UNSUPPORTED = {
    "previous_response_id": NOT_STORED,
    "previous_input_messages": NOT_STORED,
    "conversation": NOT_STORED,
    "prompt": NOT_STORED,
    "background": "this server stores nothing; wait for the response, or stream it",
    "context_management": "compact the conversation in the client",
    "moderation": "this server has no moderation model",
    "top_logprobs": _NO_LOGPROBS,
}


class ItemPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class CustomFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Schema | None = None  # of a function, as `strict` is
    strict: bool | None = None
    format: CustomFormat | None = None  # of a custom tool
    tools: "list[ResponsesTool] | None" = None  # of a namespace


class MessageItem(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ItemPart]


class ReasoningItem(Struct, tag="reasoning"):
    content: list[ItemPart] | None = None
    encrypted_content: str | None = None
    summary: list[ItemPart] | None = None


class FunctionCallItem(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionResultItem(Struct, tag="function_call_output"):
    output: str | list[ItemPart]
    call_id: str | None = None


class CustomResultItem(FunctionResultItem, tag="custom_tool_call_output"):
    pass


class AdditionalToolsItem(Struct, tag="additional_tools"):
    tools: list[ResponsesTool]


class ItemReference(Struct, tag="item_reference"):
    """Known only so that its refusal can say why."""


InputItem = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | FunctionResultItem
    | CustomResultItem
    | AdditionalToolsItem
    | ItemReference
)


class ResponsesToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    # Of `allowed_tools`:
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ResponsesToolChoice]" = []


class ReasoningConfig(Struct):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None


class TextSettings(Struct):
    format: TextFormat | None = None


class ResponsesRequest(AgentRequest, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: ReplyLength | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig | None = None
    thinking_token_budget: Count | None = None
    text: TextSettings | None = None
    include: list[str] | None = None

    def items(self) -> list[InputItem]:
        return [MessageItem("user", self.input)] if isinstance(self.input, str) else self.input


def read_responses_request(fields: Json) -> ResponsesRequest:
    """With its own names for sampling fields folded into those of `Options`."""
    refuse_fields(fields, _UNSUPPORTED)
    for item in fields["input"] if isinstance(fields.get("input"), list) else ():
        if isinstance(item, dict) and item.get("type") is None:  # these two kinds may leave it out
            item["type"] = "item_reference" if item.keys() <= {"id", "type"} else "message"
    request = read_generation(fields, ResponsesRequest)
    if any(isinstance(item, ItemReference) for item in request.items()):
        raise RequestError(f"item references are not supported: {NOT_STORED}, and set store to false", "input")
    if "message.output_text.logprobs" in (request.include or ()):
        raise RequestError(f"message.output_text.logprobs is not supported: {_NO_LOGPROBS}", "include")
    if fields.get("include_reasoning") is False:
        raise RequestError("include_reasoning: false is supported only in chat", "include_reasoning")
    request.max_tokens = request.max_output_tokens or request.max_tokens
    match request.text and request.text.format:
        case TextFormat("json_object"):
            request.set_format(StructuredOutputs(json_object=True))
        case TextFormat("json_schema", None):
            raise RequestError("text.format lacks its schema", "text.format.schema")
        case TextFormat("json_schema", schema):
            request.set_format(StructuredOutputs(json=schema))
    return request
