"""From messages and tools to a prompt, and to what is needed to constrain and parse the reply."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from mlaserve.models.errors import ConfigError
from mlaserve.server.ipc.messages import Reasoning
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.markers import Markers
from mlaserve.server.text.params import Conversation, Message, Part
from mlaserve.server.text.template import Template
from mlaserve.server.text.tokenizer import KimiTokenizer, Tokenizer, any_of
from mlaserve.server.text.tools import JSON_LIST, Call, choose_format

# vLLM's names. All of these models write the same tags, and the prompt shows whether one is open.
REASONING_PARSERS = ("deepseek_r1", "deepseek_v3", "kimi_k2", "glm45", "glm47", "hy_v3")
_HY3_EFFORTS = {"none": "no_think", "minimal": "low", "medium": "high", "xhigh": "high", "max": "high"}


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, template: Template, tool_parser: str | None, reasoning_parser: str | None
    ) -> None:
        if reasoning_parser not in (None, *REASONING_PARSERS):
            names = ", ".join(REASONING_PARSERS)
            raise ConfigError(f"--reasoning-parser {reasoning_parser} is not supported; these are: {names}")
        self._tokenizer = tokenizer
        self._template = template
        self.format = choose_format(tool_parser, tokenizer, template.source)
        self._parses_reasoning = reasoning_parser is not None
        tags = re.search(r"<think:\w+>", template.source) or re.search(r"<think(:\w+)?>", "".join(tokenizer.added))
        self._think = tags[0] if tags else "<think>"
        self._unthink = f"</{self._think[1:]}"

        # Put inside a marker, this keeps it from being one. Letters survive `tojson`, and no client can guess them.
        self._escape = "z" + secrets.token_hex(12)
        self._controls = any_of(tokenizer.controls)
        self._control_starts = Markers(tokenizer.controls)

        ask = {"role": "user", "content": "?"}
        probe = "probe_0"
        tool = {"type": "function", "function": {"name": probe, "description": "", "parameters": {"properties": {}}}}

        def shows_call(text: str, arguments: Any) -> bool:
            call = {"id": "0", "type": "function", "function": {"name": "f", "arguments": arguments}}
            said = {"role": "assistant", "content": "", "tool_calls": [call]}
            return template.shows(text, ask, said, {"role": "tool", "content": "result_0", "tool_call_id": "0"})

        self._shows_tools = template.shows(probe, ask, tools=[tool])
        self._takes_json = shows_call(f'{{"{probe}": 1}}', f'{{"{probe}": 1}}')
        self._shows_calls = self._takes_json or shows_call(probe, {probe: 1})
        self._shows_role = {
            "system": template.shows(probe, {"role": "system", "content": probe}, ask),
            "tool": shows_call("result_0", "{}" if self._takes_json else {}),
        }

    def render(self, conversation: Conversation, defaults: dict[str, Any]) -> str:
        """The prompt, in which the markers that came from the caller are escaped."""
        continues = bool(conversation.continue_final_message)
        opens = not continues if conversation.add_generation_prompt is None else conversation.add_generation_prompt
        if continues and opens:
            raise RequestError("continue_final_message excludes add_generation_prompt", "continue_final_message")
        messages = [self._message(message) for message in conversation.messages]
        tools = [{"type": "function", "function": msgspec.to_builtins(t.function)} for t in conversation.tools or []]
        if isinstance(self._tokenizer, KimiTokenizer):  # as its publisher's code does
            tools = msgspec.to_builtins(tools, order="sorted")
        tools = self._guard(tools)
        if tools and not self._shows_tools and conversation.tool_choice != "none":
            self._describe(tools, messages)
        for role in {message["role"] for message in messages}:
            if not self._shows_role.get(role, True):
                raise RequestError(f"this model's chat template drops {role} messages, or tools need one", "messages")
        if conversation.documents and "documents" not in self._template.source:
            raise RequestError("this model's chat template does not read documents", "documents")
        end = self._escape[::-1]
        if continues:
            messages[-1]["content"] += end
        text = self._template.render(
            **self._variables(conversation, defaults),
            messages=messages,
            tools=tools or None,
            documents=self._guard(conversation.documents),
            add_generation_prompt=opens,
        )
        if continues and end not in text:
            raise RequestError("the chat template drops the message to be continued", "continue_final_message")
        return text.partition(end)[0]

    def length(self, text: str) -> int:
        return len(text) - text.count(self._escape) * len(self._escape)

    def windows(self, text: str) -> Iterator[list[int]]:
        if self._escape in text:
            return self._tokenizer.split_windows(text, self._escape)
        return self._tokenizer.windows(text)

    def reasoning(self, ids: list[int], budget: int | None, calls_allowed: bool) -> Reasoning | None:
        """How the reply to this prompt may reason; None if it will not, or if reasoning is not parsed."""
        if not self._parses_reasoning:
            if budget is not None:
                raise RequestError("a budget needs a server started with --reasoning-parser", "thinking_token_budget")
            return None
        controls = {id for text, id in self._tokenizer.controls.items() if text not in (self._think, self._unthink)}
        start = next((at for at in range(len(ids), 0, -1) if ids[at - 1] in controls), 0)
        turn = self._tokenizer.decode(ids[start:])
        opened = turn.rfind(self._think)
        closed = turn.rfind(self._unthink)
        if closed > opened:
            return None
        interrupt = self.format.open if calls_allowed and self.format and self.format.ends_reasoning else ""
        return Reasoning(start=self._think, end=self._unthink, interrupt=interrupt, open=opened >= 0, budget=budget)

    def _variables(self, conversation: Conversation, defaults: dict[str, Any]) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if effort := conversation.reasoning_effort:  # each family has its own switch
            thinks = effort not in ("none", "no_think")
            effort = _HY3_EFFORTS.get(effort, effort) if "no_think" in self._template.source else effort
            variables = {"reasoning_effort": effort, "thinking": thinks, "enable_thinking": thinks}
        variables = defaults | self._guard(variables | (conversation.chat_template_kwargs or {}))
        if taken := sorted(variables.keys() & (self._template.reserved | {"self"})):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        return variables

    def _message(self, message: Message) -> dict[str, Any]:
        role = "system" if message.role == "developer" else message.role
        if message.content is None and role in ("system", "user"):
            raise RequestError(f"a {message.role} message has no content", "messages")
        content = message.content or ""
        if not isinstance(content, str):
            content = "\n".join(map(_part_text, content))
        names = {"name": message.name, "tool_call_id": message.tool_call_id}
        result = self._guard({key: value for key, value in names.items() if value is not None})
        # Templates look for the reasoning tags in what the assistant said, to drop its earlier thoughts.
        own = (self._think, self._unthink) if role == "assistant" else ()
        result |= {"role": role, "content": self._guard(content, own)}
        if thought := message.reasoning_content or message.reasoning:
            result["reasoning_content"] = result["reasoning"] = self._guard(thought)
        calls = []
        for past in message.tool_calls or []:
            arguments = past.function.arguments or "{}"
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            calls.append(Call(past.function.name, text, past.id or ""))
        if calls and self._shows_calls:
            result["tool_calls"] = self._guard([self._past_call(call) for call in calls])
        elif calls:
            result["content"] += (self.format or JSON_LIST).write(calls, self._guard)
        return result

    def _past_call(self, call: Call) -> dict[str, Any]:
        try:
            arguments = call.arguments if self._takes_json else msgspec.json.decode(call.arguments, type=dict)
            self._guard(arguments)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(
                "a tool call's arguments are not a JSON object", "messages", detail=f"{call.name!r}: {error}"
            ) from error
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _describe(self, tools: list[dict[str, Any]], messages: list[dict[str, Any]]) -> None:
        """Put the tools into the system message, for a template that would not show them."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = (self.format or JSON_LIST).write([Call("TOOL_NAME", '{"PARAMETER": "VALUE"}')])
        text = f"You can call these tools:\n{listed}\n\nTo call one or more, write exactly this form:\n{example}"
        if messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + text
        else:
            messages.insert(0, {"role": "system", "content": text})

    def _guard(self, value: Any, allowed: tuple[str, ...] = ()) -> Any:
        """Escape every marker in a JSON value, and any start of one that the next text might complete."""
        if isinstance(value, list):
            return [self._guard(item) for item in value]
        if isinstance(value, dict):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        text = self._controls.sub(lambda m: m[0] if m[0] in allowed else m[0][0] + self._escape + m[0][1:], value)
        at = self._control_starts.unfinished(trimmed := text.rstrip())
        return text if at == len(trimmed) else text[: at + 1] + self._escape + text[at + 1 :]


def _part_text(part: Part | str) -> str:
    text = part if isinstance(part, str) else part.refusal if part.type == "refusal" else part.text
    if text is None or (isinstance(part, Part) and part.type not in ("text", "input_text", "output_text", "refusal")):
        raise RequestError("only text is supported: each content part needs type 'text' and a text", "messages")
    return text
