"""From a Messages request to the one conversation."""

from collections.abc import Sequence

from mlaserve.server.api.encoding import Json, encode
from mlaserve.server.api.history import MEDIA_NOTE, History, unpack_reasoning
from mlaserve.server.api.messages.protocol import (
    INVALID_JSON,
    ContentBlock,
    DocumentBlock,
    ImageBlock,
    MessagesRequest,
    MessagesTool,
    MessagesToolChoice,
    MessagesTurn,
    ReadableBlock,
    RedactedThinkingBlock,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolAdditionBlock,
    ToolByDefinition,
    ToolByName,
    ToolReferenceBlock,
    ToolRemovalBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, convert

# Claude Code's first system block. It is for Anthropic's servers, and it varies, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_DEFAULT_EFFORT = "high"  # the API's


class _ToolList:
    """The tools that the model sees, as the history loads, adds and removes them."""

    def __init__(self, tools: list[MessagesTool]) -> None:
        self._functions: dict[str, Json] = {}
        self._hidden: set[str] = set()
        for tool in tools:
            self.define(tool)
            if tool.defer_loading:
                self.hide(tool.name)

    def define(self, tool: MessagesTool) -> None:
        if tool.type not in (None, "custom"):
            message = "only tools with an input_schema, which the client runs, are supported"
            raise RequestError(message, "tools", detail=f"one has the type {tool.type[:100]!r}")
        description = tool.description
        if tool.input_examples:
            description = f"{description or ''}\n\nExamples of its input: {encode(tool.input_examples).decode()}"
        function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
        self._functions[tool.name] = function | {"strict": tool.strict}
        self.show(tool.name)

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def hide(self, name: str) -> None:
        self._hidden.add(name)

    def visible(self) -> list[Json]:
        return [{"function": function} for name, function in self._functions.items() if name not in self._hidden]


def messages_conversation(request: MessagesRequest, parses_reasoning: bool) -> Conversation:
    history = History()
    tools = _ToolList(request.tools or [])
    system = [block.text for block in _blocks(request.system) if isinstance(block, TextBlock)]
    if system := [text for text in system if text and not _is_billing_header(text)]:
        history.add_text("system", system)
    for turn in _shown_turns(request.messages):
        # An empty user message is still a turn: without it, the reply before it would be continued.
        for block in _blocks(turn.content) or ([TextBlock("")] if turn.role == "user" else []):
            _add_block(history, tools, turn.role, block)

    messages = history.messages()
    fields: Json = {"messages": messages, "chat_template_kwargs": request.chat_template_kwargs}
    if messages and messages[-1]["role"] == "assistant":
        fields["continue_final_message"] = _check_prefill(messages)
    if choice := request.tool_choice:
        tools.show(choice.name)
        fields["tool_choice"] = _tool_choice(choice)
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    fields["tools"] = tools.visible()
    fields |= _reasoning_fields(request, parses_reasoning)
    return convert(fields, Conversation)


def _blocks(content: str | Sequence[ContentBlock] | None) -> Sequence[ContentBlock]:
    return [TextBlock(content)] if isinstance(content, str) else content or []


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text.rstrip()


def _shown_turns(turns: list[MessagesTurn]) -> list[MessagesTurn]:
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [turn for at, turn in enumerate(turns) if turn.clear_at != "next_user_message" or at >= last_user]


def _add_block(history: History, tools: _ToolList, role: str, block: ContentBlock) -> None:
    match role, block:
        case _, TextBlock(text):
            history.add_text(role, [text], joins=True)
        case _, ImageBlock() | DocumentBlock() | SearchResultBlock():
            history.add_text(role, [_required_text(block)], joins=True)
        case "assistant", ThinkingBlock(thinking, signature):
            history.add_reasoning(thinking or unpack_reasoning(signature, "signature"))
        case "assistant", RedactedThinkingBlock():
            pass
        case "assistant", ToolUseBlock(id, name, input):
            history.add_call(id, name, _arguments(input))
        case "user", ToolResultBlock() as result:
            history.add_result(result.tool_use_id, _result_texts(result, tools))
        case "system", ToolAdditionBlock(ToolByName(name)):
            tools.show(name)
        case "system", ToolAdditionBlock(ToolByDefinition(definition)):
            tools.define(definition)
        case "system", ToolRemovalBlock(ToolByName(name)):
            tools.hide(name)
        case _:
            raise RequestError(f"a {role} message cannot hold a {block.__struct_config__.tag} block", "messages")


def _arguments(input: Json) -> str | Json:
    """A malformed call goes back to the model as it was written."""
    written = input.get(INVALID_JSON)
    return written if len(input) == 1 and isinstance(written, str) else input


def _result_texts(result: ToolResultBlock, tools: _ToolList) -> list[str]:
    texts = []
    for block in [TextBlock(result.content)] if isinstance(result.content, str) else result.content or []:
        if isinstance(block, ToolReferenceBlock):
            tools.show(block.tool_name)
            texts.append(f"The tool {block.tool_name} is now available.")
        else:
            text = _text(block)
            texts.append(MEDIA_NOTE if text is None else text)
    if result.is_error or result.status == "failed":  # no chat template has a flag for it
        first, *rest = texts or [""]
        return [first if first.startswith("Error") else f"Error: {first}", *rest]
    return texts


def _required_text(block: ReadableBlock) -> str:
    text = _text(block)
    if text is None:
        kind = "image" if isinstance(block, ImageBlock) else "document"
        raise RequestError(f"Could not process {kind}: this server takes only text", "messages")
    return text


def _text(block: ReadableBlock) -> str | None:
    """None if it is not all text."""
    if isinstance(block, TextBlock):
        return block.text
    if isinstance(block, ImageBlock):
        return None
    if block.citations and block.citations.enabled:
        raise RequestError("citations are not supported", "messages")
    if isinstance(block, SearchResultBlock):
        return "\n".join([block.title, block.source, *(part.text for part in block.content)])
    source = block.source
    parts = _blocks(source.data if source.type == "text" else source.content)
    texts = [part.text for part in parts if isinstance(part, TextBlock)]
    if source.type not in ("text", "content") or len(texts) < len(parts):
        return None
    return "\n".join(filter(None, [block.title, block.context, *texts]))


def _check_prefill(messages: list[Json]) -> bool:
    """Whether the final assistant message holds anything to continue. If it does not, it is removed."""
    prefill = messages[-1]
    if prefill.get("tool_calls"):
        raise RequestError("the last message calls a tool: add a user message with its tool_result", "messages")
    if prefill["content"] or prefill["reasoning"]:
        return True
    messages.pop()
    return False


def _tool_choice(choice: MessagesToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _reasoning_fields(request: MessagesRequest, parses_reasoning: bool) -> Json:
    thinking = request.thinking
    if thinking and thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    # Agents ask every model to think. Without a parser, its reasoning would end up in the answer.
    if not parses_reasoning:
        return {}
    configs = [request.output_config, *(turn.output_config for turn in request.messages)]
    efforts = [config.effort for config in configs if config and config.effort]
    fields: Json = {}
    if efforts or thinking:
        fields["reasoning_effort"] = efforts[-1] if efforts else _DEFAULT_EFFORT
    if thinking and thinking.budget_tokens is not None:
        # Claude Code's budget is max_tokens - 1. Watching for that would slow every step and change no reply.
        can_bind = request.max_tokens is None or thinking.budget_tokens < request.max_tokens - 1
        fields["thinking_token_budget"] = thinking.budget_tokens if can_bind else None
    return fields
