"""From a text's windows of ids to a prompt, holding no more of them than the context can."""

from collections.abc import Iterable

from mlaserve.server.text.errors import ContextOverflow


def collect(windows: Iterable[list[int]], keep: int | None, max_model_len: int) -> tuple[list[int], bool]:
    """The last `keep` ids, or all, and whether any were dropped. Stops reading once they cannot fit the context."""
    ids: list[int] = []
    dropped = False
    for window in windows:
        if len(ids) > max_model_len:
            raise ContextOverflow(
                f"This model's maximum context length is {max_model_len} tokens, "
                f"but the prompt has at least {len(ids)}",
                "prompt",
                len(ids),
                max_model_len,
            )
        ids += window
        if keep is not None and len(ids) > keep:
            del ids[:-keep]
            dropped = True
    return ids, dropped
