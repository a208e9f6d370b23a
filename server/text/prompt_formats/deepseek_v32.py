"""The prompts of DeepSeek-V3.2, as its publisher's encoder makes them. Histories that it refuses are served too."""

from mlaserve.server.text.history import Turn, fold_late_system, order_results
from mlaserve.server.text.prompt_formats.base import PromptInput
from mlaserve.server.text.prompt_formats.deepseek import ASSISTANT, BOS, USER, DeepSeekFormat


class DeepSeekV32Format(DeepSeekFormat):
    model_name = "DeepSeek-V3.2"
    encoder_name = "encoding/encoding_dsv32.py"
    markup_name = "deepseek_v32"
    tools_constant = "TOOLS_SYSTEM_TEMPLATE"

    def _render(self, given: PromptInput) -> str:
        turns = order_results(fold_late_system(given.turns, otherwise="system"))
        if turns[0].role != "system":
            turns = [Turn("system", []), *turns]
        # Reasoning is shown only from the last user message on.
        last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
        thinks = given.variables.get("thinking") is True
        thinks_from = last_user if thinks else len(turns)

        pieces = [BOS, self._content(turns[0]), self._tools(given.functions)]
        for at in range(1, len(turns)):
            pieces.append(self._turn(turns, at, thinks_from))
            if turns[at].role == "user" and (at + 1 < len(turns) or given.opens_reply):
                pieces += [ASSISTANT, self._think_tag(at >= thinks_from)]
        if given.opens_reply and turns[-1].role in ("system", "assistant"):
            pieces += [ASSISTANT, self._think_tag(thinks)]
        return "".join(pieces)

    def _turn(self, turns: list[Turn], at: int, thinks_from: int) -> str:
        turn = turns[at]
        if turn.role == "system":
            return self._content(turn)
        if turn.role == "user":
            return USER + self._content(turn)
        if turn.role == "assistant":
            return self._assistant(turn, shows_reasoning=at > thinks_from)
        # The results of one turn's calls share a block, and the assistant goes on after it without a role marker.
        text = f"\n<result>{self._content(turn)}</result>"
        if turns[at - 1].role != "tool":
            text = "\n\n<function_results>" + text
        if at + 1 == len(turns) or turns[at + 1].role != "tool":
            text += "\n</function_results>\n\n" + self._think_tag(at >= thinks_from)
        return text
