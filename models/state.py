"""What a layer keeps from one step to the next, as plain data. Imports no torch.

Allocation, `plan`, the scheduler's limits and the self-check's made-up contents all follow from these declarations.

| Kind      | Lives in                   | A buffer's tensor                                     |
|-----------|----------------------------|-------------------------------------------------------|
| Paged     | the request's pages        | [pages, ceil(page size / tokens an entry), *shape]    |
| Window    | the request's state slot   | [state slots, tokens + 2 * drafts, *shape]            |
| Recurrent | the request's state slot   | [state slots, *shape]                                 |
| Shared    | another layer's tensors    | those                                                 |

What a layer with a state slot can rely on, and must provide:

1. A slot is all zeros when a request starts at position 0. A token whose `Batch.slots` is -1 must not change it: that
   is padding, or a draft past the request's last position.
2. A row's tokens in a step have consecutive positions. After a chunk, the row goes on at the chunk's end. After a
   decode row's step over the positions s to s + drafts, it goes on at *any* p from s + 1 to s + drafts + 1, with a
   chunk or a decode row. The slot must then act as if nothing from p on had been computed, and only the next step's
   positions say what p is. So a layer stores its state by position, or applies a token once a later step shows that
   it was kept. Either way it declares the room for that.
3. A snapshot at position p is a plain copy of the slot, made after the step that computed position p - 1 and before
   the next. That step may have run past p, with drafts that were rejected or kept. Resuming from the snapshot is
   the same as rejecting them all. So all that a layer needs must be in the slot, and nothing may depend on the row.
4. A drafter runs several passes a step, up to drafts - 1 positions past the kept tokens. A ring has room for those too,
   but a recurrent state has no way back from them, so a drafter's layers cannot have one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from mlaserve.models.errors import ConfigError

ITEM_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


class Buffer(Struct, frozen=True):
    """One tensor of a state, on one rank."""

    shape: tuple[int, ...]  # for one entry, token or request
    dtype: str  # a key of ITEM_BYTES; "fp8" is the chip's own kind
    scales: bool = False  # it holds the scales of the FP8 buffer before it


class Paged(Struct, frozen=True):
    """Grows with the context. A prefix hit shares its pages."""

    buffers: tuple[Buffer, ...]
    tokens_per_entry: int = 1  # an entry lies in the page of its last token. Shorter pages each have room for one
    ranks: int = 1  # that take turns: entry i of a page is entry i // ranks on the rank i % ranks


class Window(Struct, frozen=True):
    """The last tokens, in a ring by position with room for drafts. A prefix hit needs a snapshot."""

    buffers: tuple[Buffer, ...]
    tokens: int


class Recurrent(Struct, frozen=True):
    """One value for the whole context, zero at its start. A prefix hit needs a snapshot."""

    buffers: tuple[Buffer, ...]


class Shared(Struct, frozen=True):
    """Another layer's state, which takes no memory of its own."""

    layer: int  # an earlier one
    index: int = 0  # among that layer's states


Owned = Paged | Window | Recurrent
State = Owned | Shared


class StateSettings(NamedTuple):
    """All that a declaration may depend on, apart from the layer's own spec."""

    tp: int
    dtype: str  # of the activations
    fp8_cache: bool
    page_size: int
    drafts: int
    wide_cache: bool = False  # --kv-cache-dtype names a 16-bit type
    dcp: int = 1  # the ranks that are to share out a page

    @property
    def prefers_fp8(self) -> bool:
        """For what its publisher keeps in FP8: unless all is in float32."""
        return self.fp8_cache or self.dtype != "float32"


class StateLayout(NamedTuple):
    """The declarations of a rank's layers, the drafter's last."""

    layers: tuple[tuple[State, ...], ...]
    settings: StateSettings

    def owned(self) -> Iterator[Owned]:
        return (state for layer in self.layers for state in layer if not isinstance(state, Shared))

    def unit_shape(self, state: Owned, buffer: Buffer) -> tuple[int, ...]:
        """Of one page or one state slot."""
        if isinstance(state, Recurrent):
            return buffer.shape
        if isinstance(state, Window):
            return state.tokens + 2 * self.settings.drafts, *buffer.shape
        entries = -(-self.settings.page_size // state.tokens_per_entry)
        if self.settings.page_size % state.tokens_per_entry and state.tokens_per_entry % self.settings.page_size:
            raise ConfigError(
                f"this model keeps an entry for every {state.tokens_per_entry} tokens, "
                f"so --block-size must be a multiple or a divisor of that, not {self.settings.page_size}"
            )
        return entries // state.ranks, *buffer.shape

    @property
    def page_bytes(self) -> int:
        return sum(self._unit_bytes(state) for state in self.owned() if isinstance(state, Paged))

    @property
    def slot_bytes(self) -> int:
        return sum(self._unit_bytes(state) for state in self.owned() if not isinstance(state, Paged))

    def _unit_bytes(self, state: Owned) -> int:
        return sum(math.prod(self.unit_shape(state, buffer)) * ITEM_BYTES[buffer.dtype] for buffer in state.buffers)
