"""From choices to the engine's commands, and the limit on what their reply may hold."""

from collections.abc import Iterator

from msgspec.structs import replace

from mlaserve.server.ipc.messages import Submit
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.errors import RequestError

MAX_REPLY_LOGPROBS = 2**22
_SHARED_PROMPT_TOKENS = 1024  # a shorter prompt is as quickly sent again


def submissions(choices: dict[int, Choice], fanout: int = 1) -> Iterator[Submit]:
    """`choices` are keyed by the engine's ids. No other `Submit` may be sent between these."""
    previous: Choice | None = None
    for id, choice in choices.items():
        submit = Submit(id, choice.prompt.ids, choice.sampling, choice.priority, choice.cache_salt, fanout)
        submit.replica = choice.replica
        if previous and previous.prompt is choice.prompt and len(submit.prompt) >= _SHARED_PROMPT_TOKENS:
            submit.prompt = []
            submit.same_prompt = True
        if previous and choice.sampling.constraint and choice.sampling.constraint == previous.sampling.constraint:
            submit.sampling = replace(choice.sampling, constraint=None)
            submit.same_constraint = True
        previous = choice
        yield submit


def logprob_count(tokens: int, alternatives: int | None) -> int:
    return 0 if alternatives is None else tokens * (1 + alternatives)


def promised_logprobs(choices: list[Choice], generated: int | None, prompt_copies: int = 1) -> int:
    """In a reply whose choices have `generated` tokens each, or with None all that they may have."""
    return sum(
        prompt_copies * logprob_count(len(choice.prompt.ids), choice.sampling.prompt_logprobs)
        + logprob_count(choice.sampling.max_tokens if generated is None else generated, choice.sampling.logprobs)
        for choice in choices
    )


def check_reply_size(logprobs: int) -> None:
    if logprobs > MAX_REPLY_LOGPROBS:
        raise RequestError(
            f"the reply would hold {logprobs} logprobs, more than the limit of {MAX_REPLY_LOGPROBS}: "
            "ask for fewer alternatives, choices, prompts or tokens",
            "logprobs",
        )
