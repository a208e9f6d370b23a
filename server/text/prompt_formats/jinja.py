"""The checkpoint's own chat template. Templates drop what they do not know without a word, so it is probed first."""

import re
from typing import Any, get_args

import msgspec

from mlaserve.server.text.broken_json import read_object
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.history import Role, Turn, fold_late_system, merge_first_systems, order_results, rename_calls
from mlaserve.server.text.markups import choose_format
from mlaserve.server.text.prompt_formats.base import PromptFormat, PromptInput, PromptSources, ThinkTags
from mlaserve.server.text.prompt_formats.efforts import EFFORTS, known_effort
from mlaserve.server.text.prompt_formats.typescript import declare_functions
from mlaserve.server.text.template import Template
from mlaserve.server.text.tokenizer import KimiTokenizer
from mlaserve.server.text.tools import JSON_LIST, Call, dump_json

_NO_THINK = "no_think"  # the effort by which Hy3 and Hy4 switch reasoning off

_PROBE = "probe_0"
_ASK = {"role": "user", "content": "?"}
_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": {"properties": {}}}}


class _Abilities:
    """What reaches a template's prompts."""

    def __init__(self, template: Template) -> None:
        self._template = template
        as_text = dump_json({_PROBE: 1})
        self.tools = _PROBE in template.attempt([_ASK], [_TOOL])
        self.arguments_as_text = as_text in template.attempt(_call_and_result(as_text))
        history = _call_and_result(as_text if self.arguments_as_text else {_PROBE: 1})
        self.sample = template.attempt(history, [_TOOL]) or template.attempt([_ASK], [_TOOL])  # it shows the markup
        self.calls = _PROBE in template.attempt(history)
        self.call_ids = "id_0" in template.attempt(history)
        self.late_system = _PROBE in template.attempt([_ASK, {"role": "system", "content": _PROBE}])
        self.roles = {"user", "assistant"} | {role for role in ("system", "tool") if _PROBE in self._say(role, _PROBE)}
        self.part_separators = {role: self._part_separator(role) for role in get_args(Role)}

    def _part_separator(self, role: str) -> str | None:
        """None unless it joins parts itself."""
        prompt = self._say(role, [{"type": "text", "text": "part_0"}, {"type": "text", "text": "part_1"}])
        joined = re.search(r"part_0(\s*)part_1", prompt)
        return joined[1] if joined else None

    def _say(self, role: str, content: Any) -> str:
        message = {"role": role, "content": content}
        if role == "tool":
            ask, said, result = _call_and_result("{}" if self.arguments_as_text else {})
            return self._template.attempt([ask, said, result | message])
        return self._template.attempt({"system": [message, _ASK], "user": [message]}.get(role, [_ASK, message, _ASK]))


def _call_and_result(arguments: Any) -> list[dict[str, Any]]:
    call = {"id": "id_0", "type": "function", "function": {"name": "f", "arguments": arguments}}
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [_ASK, said, {"role": "tool", "content": "", "tool_call_id": "id_0"}]


class JinjaFormat(PromptFormat):
    def __init__(self, sources: PromptSources) -> None:
        super().__init__(sources)
        assert sources.template
        self._template = template = sources.template
        self._shows = _Abilities(template)
        if sources.config.chat_template_content_format == "string":
            self._shows.part_separators = {}
        self._sorts_tools = isinstance(sources.tokenizer, KimiTokenizer)  # as its publisher's code does
        self._efforts = _named_efforts(template.source)
        added = "\n".join(sources.tokenizer.added)
        self.tool_format = choose_format(sources.config.tool_call_parser, [self._shows.sample, added])
        if frame := self.tool_format and self.tool_format.frame:
            self.think_tags = ThinkTags(frame.think_open, frame.think_close)
        else:
            self.think_tags = _find_think_tags(template.source, self._shows.sample + added)

    def part_separator(self, role: Role) -> str:
        own = self._shows.part_separators.get(role)
        return super().part_separator(role) if own is None else own

    def render(self, given: PromptInput) -> str:
        tools: list[dict[str, Any]] = [{"type": "function", "function": function} for function in given.functions]
        if self._sorts_tools:
            tools = msgspec.to_builtins(tools, order="sorted")
        functions = [tool["function"] for tool in tools]
        turns = self._arrange(given.turns)
        messages = [self._message(turn) for turn in turns]
        if functions and given.tool_choice != "none" and not self._shows.tools:
            self._describe(functions, messages)
        if dropped := {message["role"] for message in messages} - self._shows.roles:
            raise RequestError(
                f"this model's chat template drops {min(dropped)} messages, or tools need one", "messages"
            )
        if given.documents and "documents" not in self._template.source:
            raise RequestError("this model's chat template does not read documents", "documents")
        variables = self._variables(given.variables)
        if functions and "tools_ts_str" in self._template.source:
            variables["tools_ts_str"] = self._escape.text(declare_functions(functions))
        return self._template.render(
            **variables,
            messages=messages,
            tools=self._escape.value(tools) or None,
            documents=self._escape.value(given.documents),
            add_generation_prompt=given.opens_reply,
        )

    def _arrange(self, turns: list[Turn]) -> list[Turn]:
        if not self._shows.late_system:
            turns = fold_late_system(merge_first_systems(turns), otherwise="user")
        if not self._shows.call_ids:
            turns = order_results(turns)
        if self.tool_format and self.tool_format.id:
            turns = rename_calls(turns, self.tool_format.id)
        return turns

    def _variables(self, given: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(given.keys() & (self._template.reserved | {"self"})):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        variables = self._escape.value(given)
        effort = self._effort(variables)
        return variables if effort is None else variables | {"reasoning_effort": effort}

    def _effort(self, variables: dict[str, Any]) -> Any:
        """The lowest level that the template knows and that is no lower than the one asked for."""
        effort = variables.get("reasoning_effort")
        if _NO_THINK in self._template.source:
            if variables.get("thinking") is False:
                effort = _NO_THINK
            elif variables.get("thinking") is True and effort in (None, "none", _NO_THINK):
                effort = "high"
        return known_effort(effort, self._efforts) if self._efforts and effort in EFFORTS else effort

    def _message(self, turn: Turn) -> dict[str, Any]:
        escape = self._escape
        writes_calls = bool(turn.calls) and not self._shows.calls
        # Templates look for the reasoning tags in what the assistant said, to drop its earlier thoughts.
        own_tags = self.think_tags if turn.role == "assistant" else ()
        message: dict[str, Any] = {"role": turn.role}
        if len(turn.parts) > 1 and self._shows.part_separators.get(turn.role) is not None and not writes_calls:
            message["content"] = [{"type": "text", "text": escape.text(part, own_tags)} for part in turn.parts]
        else:
            message["content"] = escape.text(self.part_separator(turn.role).join(turn.parts), own_tags)
        optional = {
            "name": turn.name,
            "tool_call_id": turn.call_id,
            "reasoning": turn.reasoning,
        }
        message |= {key: escape.text(text) for key, text in optional.items() if text is not None}
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]
        if writes_calls:
            message["content"] += (self.tool_format or JSON_LIST).write(turn.calls, escape.text)
        elif turn.calls:
            message["tool_calls"] = [self._past_call(call) for call in turn.calls]
        return message

    def _past_call(self, call: Call) -> dict[str, Any]:
        escape = self._escape
        arguments = call.arguments if self._shows.arguments_as_text else read_object(call.arguments)
        function = {"name": escape.text(call.name), "arguments": escape.value(arguments)}
        return {"id": escape.text(call.id), "type": "function", "function": function}

    def _describe(self, functions: list[dict[str, Any]], messages: list[dict[str, Any]]) -> None:
        """Put the tools into the system message, for a template that would not show them."""
        listed = self._escape.text("\n".join(map(dump_json, functions)))
        example = (self.tool_format or JSON_LIST).write([Call("TOOL_NAME", '{"PARAMETER": "VALUE"}')])
        text = f"You can call these tools:\n{listed}\n\nTo call one or more, write exactly this form:\n{example}"
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": text})
        elif isinstance(messages[0]["content"], list):
            messages[0]["content"].append({"type": "text", "text": "\n\n" + text})
        else:
            messages[0]["content"] += "\n\n" + text


def _find_think_tags(source: str, evidence: str) -> ThinkTags:
    """Hy's checkpoints add a suffix, which a template may spell out or put together."""
    start = re.search(r"<think:\w+>", source) or re.search(r"<think(:\w+)?>", evidence)
    return ThinkTags(start[0], "</" + start[0].removeprefix("<")) if start else ThinkTags()


def _named_efforts(source: str) -> list[str]:
    """The levels that a template tells apart, lowest first; none if it takes any.

    Given another, Hy's templates raise an error, and GLM's reason their hardest.
    """
    named = [effort for effort in EFFORTS[1:] if re.search(rf"""(['"]){effort}\1""", source)]
    if _NO_THINK in source:
        return named or ["low", "high"]
    return named if len(named) > 1 and "reasoning_effort" in source else []
