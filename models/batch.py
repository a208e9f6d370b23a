"""Everything that a forward pass knows about its step."""

from typing import NamedTuple

from torch import Tensor

from mlaserve.kernels.types import PagedPlan


class Expanded(NamedTuple):
    """Prompt chunks that MLA attends to with per-head keys. Segments count from the first such token."""

    tokens: slice
    segments: Tensor  # each chunk against its own tokens
    contexts: list[tuple[Tensor, Tensor]]  # (cache slots, segments) for the earlier tokens, a bounded number at a time


class Batch(NamedTuple):
    """Tokens come in this order: decode rows, chunks that attend through the pages, expanded chunks, padding.

    All data-parallel replicas run the same number of tokens.
    """

    ids: Tensor  # int32 [tokens], like the next two
    positions: Tensor
    slots: Tensor  # -1: writes no KV
    valid: Tensor  # int32 [data-parallel replicas]: how many of each group's tokens are real
    paged: tuple[PagedPlan, ...]
    paged_tokens: int
    expanded: Expanded | None = None
