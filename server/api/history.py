"""From the blocks and items of the Messages and Responses APIs to chat's messages, and reasoning that comes back."""

import base64

from mlaserve.server.api.encoding import Json
from mlaserve.server.text.errors import RequestError

_PACKED = "mlaserve1:"
# In a tool's result. The model chose to make that call and the client keeps its result, so a refusal would come back
# on every later turn.
MEDIA_NOTE = "[The tool returned an image or a file here. You cannot see it: this server takes only text.]"


class History:
    """Whatever the assistant thought, said and called in a row is one message, as the model wrote it in one reply."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_text(self, role: str, texts: list[str], joins: bool = False) -> None:
        """With `joins`, they continue the latest message if that has the same role."""
        if joins or role == "assistant":
            self._latest(role)["content"] += texts
        else:
            self._messages.append({"role": role, "content": list(texts)})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._latest("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "function": {"name": name, "arguments": arguments}}
        self._latest("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, texts: list[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def messages(self) -> list[Json]:
        return list(map(_chat_message, self._messages))

    def _latest(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def pack_reasoning(text: str) -> str:
    """For a field that clients hand back unread. It is only encoded: a client may write any reasoning anyway."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None, param: str) -> str:
    """Empty for what another server has signed or encrypted."""
    if not packed or not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError as error:
        raise RequestError(f"{param} has been altered: send it back as it came", param) from error


def _chat_message(message: Json) -> Json:
    texts = message["content"]
    content = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    return message | {"content": content, "reasoning": "\n".join(message.get("reasoning", ())) or None}
