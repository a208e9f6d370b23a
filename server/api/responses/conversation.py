"""From a Responses request to the one conversation."""

from mlaserve.server.api.encoding import Json
from mlaserve.server.api.history import MEDIA_NOTE, History, unpack_reasoning
from mlaserve.server.api.responses.protocol import (
    CustomCallItem,
    FunctionCallItem,
    FunctionResultItem,
    InputItem,
    ItemPart,
    MessageItem,
    ReasoningItem,
    ResponsesRequest,
    ResponsesToolChoice,
)
from mlaserve.server.api.responses.tools import CUSTOM_KEY, Toolbox, function_name
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, convert

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_MEDIA_TYPES = ("input_image", "input_file")


def responses_conversation(request: ResponsesRequest, toolbox: Toolbox) -> Conversation:
    history = History()
    if request.instructions:
        history.add_text("system", [request.instructions])
    for item in _shown_items(request):
        _add_item(history, item)
    fields = {
        "messages": history.messages(),
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning_effort": request.reasoning and request.reasoning.effort,
        "thinking_token_budget": request.thinking_token_budget,
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    return convert(fields | _tool_fields(request.tool_choice, toolbox), Conversation)


def _shown_items(request: ResponsesRequest) -> list[InputItem]:
    items = request.items()
    if not request.reasoning or request.reasoning.context != "current_turn":
        return items
    users = [at for at, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user"]
    turn_start = max(users, default=0)
    return [item for at, item in enumerate(items) if at >= turn_start or not isinstance(item, ReasoningItem)]


def _add_item(history: History, item: InputItem) -> None:
    match item:
        case MessageItem(role, content):
            history.add_text(role, _texts(content))
        case ReasoningItem():
            history.add_reasoning(_reasoning(item))
        case FunctionCallItem(call_id, name, arguments, namespace):
            history.add_call(call_id, function_name(name, namespace), arguments)
        case CustomCallItem(call_id, name, input, namespace):
            history.add_call(call_id, function_name(name, namespace), {CUSTOM_KEY: input})
        case FunctionResultItem(output, call_id):
            history.add_result(call_id, _result_texts(output))


def _reasoning(item: ReasoningItem) -> str:
    """The fullest form that the client has kept."""
    return (
        "".join(_texts(item.content or []))
        or unpack_reasoning(item.encrypted_content, "encrypted_content")
        or "\n\n".join(_texts(item.summary or []))
    )


def _texts(content: str | list[ItemPart]) -> list[str]:
    return [content] if isinstance(content, str) else list(map(_part_text, content))


def _result_texts(output: str | list[ItemPart]) -> list[str]:
    if isinstance(output, str):
        return [output]
    return [MEDIA_NOTE if part.type in _MEDIA_TYPES else _part_text(part) for part in output]


def _part_text(part: ItemPart) -> str:
    if part.type == "refusal" and part.refusal is not None:
        return part.refusal
    if part.type in _TEXT_TYPES and part.text is not None:
        return part.text
    raise RequestError("only text is supported", "input", detail=f"a part of the type {part.type[:100]!r} has none")


def _tool_fields(choice: str | ResponsesToolChoice | None, toolbox: Toolbox) -> Json:
    functions = toolbox.functions
    tool_choice: str | Json | None
    if not isinstance(choice, ResponsesToolChoice):
        tool_choice = choice
    elif choice.type == "allowed_tools":
        allowed = {function_name(tool.name, tool.namespace) for tool in choice.tools}
        if allowed - functions.keys():
            raise RequestError("tool_choice allows a tool that is not among the tools", "tool_choice")
        functions = {name: function for name, function in functions.items() if name in allowed}
        tool_choice = choice.mode
    else:
        tool_choice = {"function": {"name": function_name(choice.name, choice.namespace)}}
    return {"tools": [{"function": function} for function in functions.values()], "tool_choice": tool_choice}
