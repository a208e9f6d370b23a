"""Clients name more levels of reasoning effort than any one model knows."""

from collections.abc import Collection

from mlaserve.server.text.errors import RequestError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def known_effort(asked: object, known: Collection[str]) -> str:
    """The lowest of the `known` levels that is no lower than the one asked for, or else the highest."""
    if not isinstance(asked, str) or asked not in EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}", "reasoning_effort")
    at = EFFORTS.index(asked)
    return next(effort for effort in (*EFFORTS[at:], *reversed(EFFORTS[:at])) if effort in known)
