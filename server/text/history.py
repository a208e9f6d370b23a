"""Messages as clients really send them, brought to one form. Nothing that the model itself has said is refused."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import count, groupby, takewhile
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Message, Part, PastCall
from mlaserve.server.text.tools import Call, arguments_text, dump_json, id_index

Role = Literal["system", "user", "assistant", "tool"]
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file")  # in the types of parts, such as `image_url` and `input_audio`
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")


class Turn(Struct, frozen=True):
    """One message. Its texts are not yet escaped."""

    role: Role
    parts: list[str]  # of its content
    name: str | None = None
    reasoning: str | None = None
    calls: list[Call] = []  # one that came without an id has ""
    call_id: str | None = None  # of a tool's result


def read_history(messages: list[Message]) -> list[Turn]:
    if messages[-1].role == "user" and messages[-1].content is None:  # more likely a misspelt key than meant
        raise RequestError("the last user message has no content", "messages")
    return [_turn(message) for message in messages]


def _turn(message: Message) -> Turn:
    role = _ROLES[message.role]
    parts = []
    thoughts = []
    for part in _content_parts(message):
        if isinstance(part, Part) and part.type in _REASONING_PARTS and role == "assistant":
            thoughts.append(part.thinking or part.text or "")
        else:
            parts.append(_part_text(part))
    # The last of these keeps an empty text apart from none, as templates do.
    reasoning = message.reasoning_content or message.reasoning or "".join(thoughts) or message.reasoning_content
    return Turn(role, parts, message.name, reasoning, _past_calls(message), message.tool_call_id)


def _content_parts(message: Message) -> list[Part | str]:
    content = message.refusal if message.content is None else message.content
    if isinstance(content, dict):  # a tool's result that the client has not encoded
        return [dump_json(content)]
    return [content] if isinstance(content, str) else content or []


def _past_calls(message: Message) -> list[Call]:
    past = message.tool_calls or ([PastCall(function=message.function_call)] if message.function_call else [])
    return [Call(call.function.name or "", arguments_text(call.function.arguments), call.id or "") for call in past]


def _part_text(part: Part | str) -> str:
    if isinstance(part, str):
        return part
    text = part.refusal if part.type == "refusal" else part.text if part.type in _TEXT_PARTS else None
    if any(kind in part.type for kind in _MEDIA):
        raise RequestError("only text is supported: this server takes no images, audio, video or files", "messages")
    if text is None:
        raise RequestError("only text is supported: each content part needs type 'text' and a text", "messages")
    return text


def fold_late_system(turns: list[Turn], otherwise: Role) -> list[Turn]:
    """Add each later system message to the user's or tool's message before it, or else give it the role `otherwise`."""
    folded: list[Turn] = []
    for is_system, group in groupby(turns, lambda turn: turn.role == "system"):
        if not is_system or not folded:
            folded += group
        elif folded[-1].role == "assistant":
            folded += [replace(turn, role=otherwise) for turn in group]
        else:
            *parts, last = folded[-1].parts or [""]
            folded[-1] = replace(folded[-1], parts=[*parts, f"{last}\n\n{_paragraphs(group)}"])
    return folded


def merge_first_systems(turns: list[Turn]) -> list[Turn]:
    """Make one of the system messages that open a conversation."""
    leading = list(takewhile(lambda turn: turn.role == "system", turns))
    if len(leading) < 2:
        return turns
    return [replace(leading[0], parts=[_paragraphs(leading)]), *turns[len(leading) :]]


def _paragraphs(turns: Iterable[Turn]) -> str:
    return "\n\n".join("\n".join(turn.parts) for turn in turns)


def order_results(turns: list[Turn]) -> list[Turn]:
    """Put tools' results in the order of their calls, for a prompt in which only that pairs them."""
    ordered: list[Turn] = []
    for is_result, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        calls = ordered[-1].calls if ordered and is_result else []
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        if len(places) == len(calls) and all(turn.call_id in places for turn in run):
            run.sort(key=lambda turn: places[turn.call_id])
        ordered += run
    return ordered


def rename_calls(turns: list[Turn], id_form: str) -> list[Turn]:
    """Give calls and their results ids of the form that the model knows. Those that have it already keep theirs."""
    renamer = _Renamer(id_form)
    renamed = []
    for turn in turns:
        if turn.calls:
            turn = replace(turn, calls=renamer.calls(turn.calls))
        elif turn.role == "tool":
            turn = replace(turn, call_id=renamer.result(turn.call_id or ""))
        renamed.append(turn)
    return renamed


class _Renamer:
    """An id depends only on what comes before it, so a longer conversation still finds its prefix in the cache."""

    def __init__(self, id_form: str) -> None:
        self._form = id_form
        self._indices = count()
        self._used: set[str] = set()
        self._latest: dict[str, str] = {}  # the new id, by the old
        # Of the latest message with calls. Old ids may repeat, or be missing.
        self._waiting: dict[str, deque[str]] = {}
        self._in_order: deque[str] = deque()

    def calls(self, calls: list[Call]) -> list[Call]:
        self._waiting = defaultdict(deque)
        renamed = []
        for call in calls:
            id = self._id(call)
            self._used.add(id)
            self._latest[call.id] = id
            self._waiting[call.id].append(id)
            renamed.append(Call(call.name, call.arguments, id))
        self._in_order = deque(call.id for call in renamed)
        return renamed

    def result(self, old: str) -> str:
        if waiting := self._waiting.get(old) or self._waiting.get(""):
            return waiting.popleft()
        if not old and self._in_order:
            return self._in_order.popleft()
        return self._latest.get(old, old)

    def _id(self, call: Call) -> str:
        index = next(self._indices)
        if id_index(call, self._form) and call.id not in self._used:
            return call.id
        while (id := self._form.format(name=call.name, index=index)) in self._used:
            index = next(self._indices)
        return id
