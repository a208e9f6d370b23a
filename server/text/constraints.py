"""What a request asks of its reply's form: the grammar that holds it, and the check of the finished reply."""

from typing import NamedTuple

from mlaserve.server.text.choice import Validator
from mlaserve.server.text.grammars import Grammar, call_grammar, either, output_grammar
from mlaserve.server.text.params import Options
from mlaserve.server.text.tokenizer import Tokenizer
from mlaserve.server.text.tools import ToolUse


class ReplyRules(NamedTuple):
    grammar: Grammar | None = None
    validator: Validator | None = None  # for what no grammar can enforce


def completion_rules(options: Options) -> ReplyRules:
    if options.structured_outputs:
        return ReplyRules(output_grammar(options.structured_outputs, False))
    return ReplyRules()


def chat_rules(options: Options, tools: ToolUse | None, after_reasoning: bool, tokenizer: Tokenizer) -> ReplyRules:
    """`tools` is None if the reply may call none."""
    if tools and tools.forced:
        return ReplyRules(call_grammar(tools.format, tools.schemas, tools.several, after_reasoning, tokenizer))
    if not options.structured_outputs:
        return ReplyRules()
    grammar = output_grammar(options.structured_outputs, after_reasoning)
    if tools:
        grammar = either(grammar, call_grammar(tools.format, tools.schemas, tools.several, after_reasoning, tokenizer))
    return ReplyRules(grammar)
