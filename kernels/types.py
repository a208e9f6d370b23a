"""The tensor layouts that kernels and their callers agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.formats import UNQUANTIZED, Limit, NumberFormat

FP8_GROUP = 128  # activation channels that share a scale


@dataclass(frozen=True)
class Weight:
    """A stack of [rows, columns] matrices: the experts of a layer, or one ordinary matrix."""

    format: NumberFormat
    data: Tensor  # [stack, rows, columns]; 4-bit formats: uint8 [stack, rows, columns / 2], low nibble first
    scale: Tensor | None = None  # [stack, ceil(rows / row_group), ceil(columns / column_group)], any strides
    row_group: int = 1
    column_group: int = 0  # 0: one scale serves a whole row
    activations: NumberFormat = UNQUANTIZED  # what the other operand is quantized to
    shuffled: bool = False  # nibbles are in the order of `packing.shuffle`
    zero_points: Tensor | None = None  # uint8, with the shape and the strides of `scale`
    global_scales: Tensor | None = None  # float32 [stack, rows]: by row, since a matrix may join several stored ones

    @property
    def stack(self) -> int:
        return self.data.shape[0]

    @property
    def rows(self) -> int:
        return self.data.shape[1]

    @property
    def columns(self) -> int:
        return self.data.shape[2] * (2 if self.format.bits == 4 else 1)

    @property
    def activation_group(self) -> int:
        return self.column_group or FP8_GROUP

    @property
    def nbytes(self) -> int:
        tensors = self.data, self.scale, self.zero_points, self.global_scales
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


class Activations(NamedTuple):
    """A GEMM's input, which its producer may have quantized on the way."""

    values: Tensor  # [tokens, columns]
    quantized: tuple[Tensor, Tensor] | None = None  # (data, scales [tokens, groups])
    form: tuple[NumberFormat, int] | None = None  # to what, and in groups of how many channels

    def quantized_for(self, weight: Weight) -> tuple[Tensor, Tensor] | None:
        return self.quantized if self.form == (weight.activations, weight.activation_group) else None

    def rows(self, part: slice) -> "Activations":
        if self.quantized is None:
            return Activations(self.values[part])
        data, scales = self.quantized
        return Activations(self.values[part], (data[part], scales[part]), self.form)


class ExpertWeights(NamedTuple):
    gate_up: Weight  # [experts, 2 * width, hidden]: all gate rows, then all up rows
    down: Weight  # [experts, hidden, width]
    first: int  # the id of the first expert held here
    total: int  # how many experts there are on all ranks
    live: Tensor  # float32 [experts]: only a token with no larger element can rightly get an all-zero result
    # For the self-check. A kernel calls it for each run of tokens, in order, with the values between its two GEMMs
    # [rows, width], and with the row there of each (token, choice), or None where they lie in that order.
    observe: Callable[[Tensor, Tensor | None], None] | None = None
    swiglu_limit: Limit = None


class HashedChoice(NamedTuple):
    """Routing in which a token's id alone chooses its experts."""

    table: Tensor  # int32 [vocabulary, top_k]
    ids: Tensor  # int32 [tokens]


class Routing(NamedTuple):
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    renormalize: bool
    scaling: float
    groups: int = 1  # under sigmoid a group counts as its best two scores, under softmax as its best one
    top_groups: int = 1
    always: int = 0  # this many experts after the routed ones serve every token, with weight 1


class Rotary(NamedTuple):
    table: Tensor  # float32 [positions, dim]: cosines, then sines
    adjacent_pairs: bool


class KVCache(NamedTuple):
    """One layer's pages. An entry is a value, then a key part.

    Grouped-query attention keeps (V, K). MLA keeps (latent, rotated key) and is `latent`: there the
    value is also the first part of the key.
    """

    data: Tensor  # [pages, page size, heads, value_dim + key part]
    scales: Tensor | None  # float32 [pages, page size, heads, 2], one for each part, where `data` is FP8
    value_dim: int
    latent: bool
    dtype: torch.dtype  # of what goes in and comes out


# Paged attention works on blocks: up to a few consecutive query tokens of one sequence. A block is
# a row of int32 with these columns. Token i of it sees the keys below min(POSITION + i + 1, END).
# Callers fill the first five and zero the others, which a split plan uses. TOKENS is 0 in padding.
ROW, FIRST, TOKENS, POSITION, END, START, SLOT, SPLITS = range(8)
BLOCK_FIELDS = 8


class Splits(NamedTuple):
    work: Tensor  # the blocks, cut along the keys
    first_pages: Tensor  # int32 [work items, 2]: the pages of each item's first two tiles, which saves it a look-up
    merges: Tensor  # the blocks that were cut
    slots: int  # how many parts the scratch memory must hold
    wave: int  # how many work items run at once


class PagedPlan(NamedTuple):
    """One step's work for paged attention, shared by all layers."""

    page_table: Tensor  # int32 [rows, pages]
    blocks: Tensor  # int32 [blocks, BLOCK_FIELDS]
    block_tokens: int  # the most tokens in a block
    splits: Splits | None = None
    by_token: Tensor | None = None  # from `plan_entries`: int32 [kinds, blocks * block_tokens, BLOCK_FIELDS]


# The kinds of `by_token`. Each has a block for every token, whose keys are: the entries that it sees; the blocks of
# those; the entries in its candidate blocks, where ROW is the token, since each has a list of its own.
SEEN_ENTRIES, SEEN_BLOCKS, CANDIDATE_ENTRIES = range(3)


class IndexCache(NamedTuple):
    """Pages of single vectors: an indexer's keys, or compressed entries."""

    data: Tensor  # [pages, vectors in a page, dim]
    scales: Tensor | None = None  # float32 [pages, vectors in a page, 1], where `data` is FP8


class IndexSettings(NamedTuple):
    gain: Tensor  # of the key's LayerNorm, like the next two
    bias: Tensor
    eps: float
    rope_first: bool  # whether the rotated part begins a head or ends it
    weight_scale: float


class IndexQueries(NamedTuple):
    values: Tensor  # [tokens, heads, dim], in the dtype of the cache
    weights: Tensor  # float32 [tokens, heads], with the scales of FP8 values multiplied in


class KeyMask(NamedTuple):
    """The keys that each query of expanded attention has selected."""

    bits: Tensor  # int32 [queries, words]: position p is bit p % 32 of word p // 32. Undefined past a query's own
    starts: Tensor  # int32 [segments]: the position of each one's first key


def longest_masked(top_k: int) -> int:
    """`select_top` can give the bits of a `KeyMask` for a token that sees at most this many positions."""
    return min(8 * top_k, 2**14)


class TokenPlaces(NamedTuple):
    """Where a step's tokens stand in their requests. The first three are those of `TokenInputs`."""

    positions: Tensor
    slots: Tensor
    rows: Tensor
    state_slots: Tensor  # int32 [rows of the table], with any stride


class Pooling(NamedTuple):
    """How tokens become a compressed entry."""

    ratio: int  # tokens for each entry
    span: int  # tokens that are pooled: 1, `ratio`, or twice that where neighbouring entries overlap
    bias: Tensor | None  # float32 [ratio, gates], by position
    gain: Tensor  # of the entry's RMSNorm, like the next
    eps: float


class KeyPooling(NamedTuple):
    """How the index keys of a block of tokens become one."""

    gain: Tensor  # of each token's LayerNorm, like the next two
    bias: Tensor
    eps: float
    position_bias: Tensor  # float32 [tokens of a block, dim], on the gates


class Entries(NamedTuple):
    """The compressed entries that tokens attend to beside their windows."""

    cache: IndexCache
    ratio: int
    page_size: int  # in tokens
    page_table: Tensor
    lists: Tensor | None  # int32 [tokens, top_k] of cache slots, as `select_top` fills it. None: all that a token sees


class WindowSettings(NamedTuple):
    window: int  # tokens, with the query's own
    sinks: Tensor  # float32 [heads]
    scale: float
    query_eps: float | None  # of an RMSNorm without a gain on each head's query. None: there is none
    block: int = 0  # if set, each so many tokens see all of each other, and the `window` before their first


class Streams(NamedTuple):
    """The residual streams of hyper-connections."""

    values: Tensor  # [tokens, streams * hidden]
    # Float32 [tokens, pre | post | carry]. `pre` is each stream's part in an input, and `post` an output's part in each
    # stream. `carry` is [from, to] among the streams; without it, each goes on as it is.
    weights: Tensor


class StreamProjection(NamedTuple):
    """From the normed streams to the logits of `Streams.weights`, or of only the first one or two kinds."""

    matrix: Tensor  # float32 [weights, streams * hidden]
    scale: Tensor  # [kinds]
    base: Tensor  # [weights]


class StreamMixing(NamedTuple):
    streams: int
    projection: StreamProjection | None
    magnitude: float  # of `post`
    eps: float  # added to `pre`, and to Sinkhorn's sums
    post_eps: float
    norm_eps: float
    sinkhorn_iterations: int = 0
    delayed: bool = False  # an input is mixed with the last part's `pre`. The first is the first stream


class BlockMixing(NamedTuple):
    """Of an attention residual."""

    query: Tensor  # float32 [hidden]. A vector's score is this times its RMSNorm without a gain
    gain: Tensor  # of the mean's RMSNorm
    eps: float
    filled: int  # how many blocks are closed
    closes: bool  # the open block's sum becomes one more of those


class NgramHashing(NamedTuple):
    classes: Tensor  # int32 [vocabulary]: tokens that are spelt alike share one
    multipliers: Tensor  # int64 [longest n-gram], from the newest token back
    primes: Tensor  # int64 [heads], like the next. Equally many heads hash each length of n-gram, from 2 up
    offsets: Tensor  # of each head's rows in the table
    padding_id: int  # the token that stands before position 0


class RowTable(NamedTuple):
    """The rows of an embedding table from `first` on."""

    data: Tensor  # [rows, dim]: floats, or the bytes of e4m3fn
    scales: Tensor | None  # uint8 [rows, groups] of exponents, for the latter
    first: int


class Requests(NamedTuple):
    """The device's table of running requests, one row each."""

    pages: Tensor  # int32 [rows, pages per request]
    length: Tensor  # int32 [rows]: tokens whose keys are cached, so also the position of `pending[:, 0]`
    pending: Tensor  # int32 [rows, 1 + drafts]: the last sampled token, then the drafts that follow it
    integers: Tensor  # int32 [rows, INTEGERS]
    floats: Tensor  # float32 [rows, FLOATS]
    token_stats: Tensor  # int32 [rows, vocabulary], meaningful only where HAS_STATS
    biases: Tensor  # float32 [rows, slots], indexed by the token_stats
    allowed: Tensor  # int32 [rows, ceil(vocabulary / 32)]: one bit a token, meaningful only where MASKED


# LIMIT: no position from here on is ever computed. MIN_LENGTH: no stop token may land below this position.
LIMIT, MIN_LENGTH, TOP_K, SEED_LOW, SEED_HIGH, HAS_STATS, MASKED, STATE_SLOT = range(8)
INTEGERS = 8
TEMPERATURE, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION = range(6)  # a temperature of 0 is greedy
FLOATS = 8
# The bits of a mark: in the prompt; a stop token; 1 + its slot in `biases`; how often it was generated.
IN_PROMPT = 1
IS_STOP = 2
BIAS_SHIFT = 2
BIAS_MASK = 2**11 - 1
COUNT_SHIFT = 13
COUNT_MOST = 2**18 - 1
# The columns of what `commit` returns: how many tokens were kept, the last one's index among the samples, the tokens.
KEPT_COUNT, KEPT_LAST, KEPT_TOKENS = range(3)
FAULT = -1  # sampled in place of a token when the logits are not finite


class TokenInputs(NamedTuple):
    """int32 [tokens] each."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # page * page size + offset; -1: writes no KV
    rows: Tensor  # in `Requests`; -1: padding
