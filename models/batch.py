"""Everything that a forward pass knows about its step."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from mlaserve.kernels.reference.kda import Sequences
from mlaserve.kernels.types import PagedPlan, TokenPlaces

ANY_LENGTH = 2**31


class PagedShape(NamedTuple):
    """Of a layer's attention through pages, on one rank. Layers of one shape share a step's plans."""

    heads: int
    entry_width: int
    block_tokens: int  # how many tokens of a prompt it would have in a block
    longest_expanded: int = 0  # it can take a chunk as `Expanded` if that ends by this position
    selects: bool = False  # it chooses among the cached keys, also for an expanded chunk
    counting: Hashable = None  # how it counts keys, where its plans are not in terms of tokens
    most_absorbed: int = (
        ANY_LENGTH  # prompt tokens of a step that should attend through the pages, if there is a choice
    )


class Context(NamedTuple):
    """A bounded number of the tokens before some expanded chunks."""

    slots: Tensor  # in the pages
    segments: Tensor
    starts: Tensor  # the position of each segment's first key
    order: Tensor | None = None  # if set, `slots` are this rank's, and this is each key's place among all the ranks'


class Expanded(NamedTuple):
    """Prompt chunks that MLA attends to with per-head keys. Segments count from the first such token."""

    tokens: slice
    segments: Tensor  # each chunk against its own tokens
    starts: Tensor  # the position of each chunk
    contexts: list[Context]
    blocks: PagedPlan | None  # the same tokens, if a layer `selects`


class Carried(NamedTuple):
    """What a layer leaves for later ones of the same pass, such as the positions that its indexer chose."""

    tensors: dict[str, Tensor]  # [tokens, ...] each
    given: bool = False  # they come from an earlier pass, and no layer is to replace them


class OwnTokens(NamedTuple):
    """This rank's part in a pass under context parallelism."""

    slots: Tensor  # int32 [tokens], in its own pages; -1 where it is not to keep the token
    attended: Tensor  # int32 [paged tokens]: 0 for padding, and where it holds no key that the token sees


class Batch(NamedTuple):
    """Tokens come in this order: decode rows, chunks that attend through the pages, expanded chunks, padding.

    All data-parallel replicas run the same number of tokens.
    """

    ids: Tensor  # int32 [tokens], like the next two
    positions: Tensor
    slots: Tensor  # in the pages; -1: the token writes no state of any kind
    rows: Tensor  # in the table of requests; -1: padding. A row's tokens are neighbours, in their order
    state_slots: Tensor  # int32 [rows of the table]: where each keeps its windows and recurrent states
    valid: Tensor  # int32 [data-parallel replicas]: how many of each replica's tokens are real
    paged: tuple[dict[PagedShape, PagedPlan], ...]  # for the decode rows, then for chunks, where there are any
    paged_tokens: int
    expanded: Expanded | None = None
    carried: Carried | None = None  # set by whoever runs the layers
    page_size: int = 0
    draft_block: int = 0  # if set, each row brings so many tokens, which all see each other and write no ring
    sequences: tuple[Sequences, ...] = ()  # for recurrent layers: the decode rows, then the chunks, where there are any
    own: OwnTokens | None = None

    @property
    def places(self) -> TokenPlaces:
        return TokenPlaces(self.positions, self.slots, self.rows, self.state_slots)
