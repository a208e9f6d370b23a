"""The public Python surface. This folder installs as the top-level `mlaserve` package."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlaserve.server.llm import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """Lazily, because every process of the engine imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mlaserve.server import llm

    return getattr(llm, name)
