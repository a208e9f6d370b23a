"""The body of /v1/messages and of its count_tokens. Unknown fields, such as `cache_control`, are ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mlaserve.server.api.encoding import Json
from mlaserve.server.api.protocol import AgentRequest, read_generation, refuse_fields
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS, Count, Schema, StopString, StructuredOutputs

# Stands for a call's arguments where they are not a JSON object, under the key that Anthropic's docs use for that.
INVALID_JSON = "INVALID_JSON"

_UNSUPPORTED = {
    "thread": "nothing is stored; send the whole conversation",
    "mcp_servers": "this server runs no tools; connect the client to them",
    "container": "this server runs no tools",
    "compaction": "compact the conversation in the client",
    "resumption": "nothing is stored; send the whole conversation",
}


class TextBlock(Struct, tag="text"):
    text: str


class ImageBlock(Struct, tag="image"):
    """Never read."""


class CitationsConfig(Struct):
    enabled: bool | None = None


class DocumentSource(Struct):
    type: str
    data: str | None = None  # the text itself, if the type is "text"
    content: str | list[TextBlock | ImageBlock] | None = None


class DocumentBlock(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: CitationsConfig | None = None


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: CitationsConfig | None = None


ReadableBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""
    signature: str | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Only its maker could read it."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """A tool search's finding: the deferred tool of this name is loaded from here on."""

    tool_name: str


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[ReadableBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class MessagesTool(Struct):
    type: str | None = None  # "custom", unless Anthropic defines or runs it
    name: str = ""
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolByName(Struct, tag="tool_reference"):
    name: str


class ToolByDefinition(Struct, tag="tool_definition"):
    definition: MessagesTool


class ToolAdditionBlock(Struct, tag="tool_addition"):
    tool: ToolByName | ToolByDefinition


class ToolRemovalBlock(Struct, tag="tool_removal"):
    tool: ToolByName


ContentBlock = (
    ReadableBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | ToolAdditionBlock
    | ToolRemovalBlock
)


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: Any = None


class MessagesTurn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None
    # Of system messages:
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class ContextEdit(Struct):
    type: str
    keep: Any = None

    def changes_nothing(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class MessagesRequest(AgentRequest, kw_only=True):
    messages: Annotated[list[MessagesTurn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextBlock] | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOPS)] | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None


def read_messages_request(fields: Json) -> MessagesRequest:
    """With its own names for sampling fields folded into those of `Options`."""
    refuse_fields(fields, _UNSUPPORTED)
    request = read_generation(fields, MessagesRequest)
    last = request.messages[-1]
    if last.role == "user" and last.content is None:  # more likely a misspelt key than meant
        raise RequestError("the last user message has no content", "messages")
    edits = request.context_management and request.context_management.edits
    if not all(edit.changes_nothing() for edit in edits or ()):
        raise RequestError("context_management is not supported: edit the history in the client", "context_management")
    config = request.output_config or OutputConfig()
    if config.task_budget:
        raise RequestError("output_config.task_budget is not supported", "output_config.task_budget")
    if request.stop_sequences:
        if request.stop:
            raise RequestError("give only one of stop_sequences and stop", "stop")
        request.stop = request.stop_sequences
    if format := config.format or request.output_format:
        request.set_format(StructuredOutputs(json=format.schema))
    return request
