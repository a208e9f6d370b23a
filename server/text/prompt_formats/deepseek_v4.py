"""The prompts of DeepSeek-V4 and V4.1, as the publisher's `deepseek-recipe` makes them.

The instructions come from the checkpoint's own encoder, since V4's releases give their efforts different texts.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any, ClassVar

from msgspec.structs import replace

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.history import Role, Turn, fold_late_system, merge_first_systems, order_results
from mlaserve.server.text.markups import dsml
from mlaserve.server.text.prompt_formats.base import JsonAnswer, PromptInput, PromptSources
from mlaserve.server.text.prompt_formats.deepseek import ASSISTANT, BOS, USER, DeepSeekFormat
from mlaserve.server.text.prompt_formats.efforts import known_effort
from mlaserve.server.text.tools import dump_json

_SYSTEM = "<｜System｜>"
_LEVELS = ("low", "high", "max")
_DEFAULT_LEVEL = "high"
_BUDGETS = range(1, 101)  # V4.1's efforts as numbers


class DeepSeekV4Format(DeepSeekFormat):
    model_name = "DeepSeek-V4"
    encoder_name = "encoding/encoding_dsv4.py"
    markup_name = "deepseek_v4"
    tools_constant = "TOOLS_TEMPLATE"
    system_marker = ""

    def __init__(self, sources: PromptSources) -> None:
        super().__init__(sources)
        encoder = self._encoder
        self._effort_writer = encoder.needed_for("reasoning", "reasoning_effort", self._read_efforts)
        self._answer_instructions = encoder.needed_for(
            "a JSON format", "response_format", lambda: encoder.pattern("response_format_template", ["schema"])
        )

    def part_separator(self, role: Role) -> str:
        return "\n\n"

    def _render(self, given: PromptInput) -> str:
        variables = given.variables
        thinks = variables.get("thinking") is not False
        functions = [] if given.tool_choice == "none" else list(map(_declared, given.functions))
        keeps_reasoning = bool(functions) or variables.get("drop_thinking") is False
        turns = order_results(self._place_system(given.turns))
        system = turns.pop(0) if turns[0].role == "system" else None

        opening = self._effort_writer()(variables.get("reasoning_effort")) if thinks else ""
        opening += self._content(system) if system else ""
        opening += self._tools(functions) + self._answer_form(given.json_answer)
        pieces = [BOS, self.system_marker if system or opening else "", opening]
        for is_input, group in groupby(turns, lambda turn: turn.role in ("user", "tool")):
            if is_input:  # results are part of a user's turn
                pieces += [USER, "\n\n".join(map(self._input, group))]
                continue
            for turn in group:
                if turn.role == "system":
                    pieces += [self.system_marker, self._content(turn)]
                    continue
                is_latest = turn is turns[-1] and not given.opens_reply
                shows_reasoning = thinks and (keeps_reasoning or is_latest)
                pieces += [ASSISTANT, self._think_tag(shows_reasoning), self._assistant(turn, shows_reasoning)]
        if given.opens_reply:
            pieces += [ASSISTANT, self._think_tag(thinks)]
        return "".join(pieces)

    def _place_system(self, turns: list[Turn]) -> list[Turn]:
        """V4 has no marker for a later system message. Moved to the front, it would make the cached prefix useless."""
        joined = [replace(turn, parts=[self.part_separator(turn.role).join(turn.parts)]) for turn in turns]
        return fold_late_system(merge_first_systems(joined), otherwise="user")

    def _input(self, turn: Turn) -> str:
        return self._content(turn) if turn.role == "user" else f"<tool_result>{self._content(turn)}</tool_result>"

    def _answer_form(self, answer: JsonAnswer | None) -> str:
        if answer is None:
            return ""
        schema = {"type": "json_object"} if answer.schema is None else answer.schema
        return "\n\n" + self._answer_instructions().format(schema=self._escape.text(dump_json(schema)))

    def _read_efforts(self) -> Callable[[Any], str]:
        """What writes the paragraph for a request's `reasoning_effort`."""
        if self._encoder.assigns("REASONING_EFFORT_MAX"):  # the first releases
            texts = {"low": "", "high": "", "max": self._encoder.constant("REASONING_EFFORT_MAX", str)}
        else:
            texts = self._by_level("REASONING_EFFORT_PROMPTS", dict[str, str])
        return lambda asked: texts[_level(asked)]

    def _by_level(self, name: str, kind: Any) -> dict[str, Any]:
        table: dict[str, Any] = self._encoder.constant(name, kind)
        if missing := [level for level in _LEVELS if level not in table]:
            raise ConfigError(f"{self._encoder.path}: {name} lacks the effort {missing[0]}")
        return table


class DeepSeekV41Format(DeepSeekV4Format):
    model_name = "DeepSeek-V4.1"
    encoder_name = "encoding/encoding.py"
    markup_name = "deepseek_v41"
    tokens = (*DeepSeekV4Format.tokens, _SYSTEM)
    system_marker = _SYSTEM
    tag_fields: ClassVar[dict[str, str]] = dict(
        zip(("tc_block_name", "tool_call_tag_name", "tool_parameter_tag_name"), dsml.V41_NAMES, strict=True)
    )

    def _place_system(self, turns: list[Turn]) -> list[Turn]:
        return turns

    def _read_efforts(self) -> Callable[[Any], str]:
        line = self._encoder.pattern("REASONING_EFFORT_TEMPLATE", ["budget"])
        budgets = self._by_level("REASONING_EFFORT_MAPPINGS", dict[str, int])

        def write(asked: Any) -> str:
            if type(asked) is not int:
                return line.format(budget=budgets[_level(asked)])
            if asked not in _BUDGETS:
                raise RequestError("as a number, reasoning_effort must be from 1 to 100", "reasoning_effort")
            return line.format(budget=asked)

        return write


def _level(asked: Any) -> str:
    """The publisher takes `xhigh` for `high`."""
    return known_effort(_DEFAULT_LEVEL if asked in (None, "xhigh") else asked, _LEVELS)


def _declared(function: dict[str, Any]) -> dict[str, Any]:
    """Always these three keys, and never `strict`."""
    return {
        "name": function["name"],
        "description": function.get("description", ""),
        "parameters": function.get("parameters", {}),
    }
