"""The parts of a decoder layer, as plain data: a residual scheme, a mixer and a feed-forward part. Imports no torch.

A spec says all that can be known without weights. `parts.py` names the class that runs it.
"""

import math
from typing import Literal

from msgspec import Struct

from mlaserve.kernels.formats import Limit
from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import SMALLEST_GROUP, Layout
from mlaserve.models.rope import Rope
from mlaserve.models.state import Buffer, Paged, Shared, State, StateSettings, Window

CONTEXT_KEYS = 16384  # cached tokens that MLA expands at a time
SCORE_BYTES = 2**29  # of an indexer's scores at a time. Its top-k needs up to a third as much again
_EXPERT_SCRATCH_ELEMENTS = 2**31  # the fused experts take a larger step in several rounds


class ResidualSpec(Struct, frozen=True):
    """How a part's output joins the residual stream, and how the next part's input is made from that."""

    def held_rows(self) -> int:
        """About how many vectors of the hidden size a token has at once, for `plan`."""
        return 4


class MixerSpec(Struct, frozen=True):
    """The part that lets tokens see each other, and the only one with state."""

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """What one rank keeps for this layer."""
        raise NotImplementedError

    def tp_obstacle(self, tp: int, quantized: bool) -> str | None:
        """Why it cannot be cut over `tp` ranks. `quantized`: its output projection is."""
        raise NotImplementedError

    def working_elements(self, tokens: int, tp: int) -> int:
        """About the activations that a step of `tokens` holds at once, for `plan`."""
        raise NotImplementedError

    def dcp_obstacle(self) -> str | None:
        """Why it cannot run under context parallelism. That leaves state slots alone, so only pages need support."""
        states = self.state(StateSettings(tp=1, dtype="float32", fp8_cache=False, page_size=256, drafts=0))
        has_pages = any(isinstance(state, Paged | Shared) for state in states)
        return f"only dense MLA can share out its cache, and {type(self).__name__} cannot" if has_pages else None

    def gathered_elements(self, tokens: int, layout: Layout) -> int:
        """What context parallelism adds to `working_elements`, if `tokens` attend through the pages."""
        return 0


class FeedForwardSpec(Struct, frozen=True):
    def working_elements(self, tokens: int, hidden: int, layout: Layout) -> int:
        """About the activations that a step of `tokens` holds at once, for `plan`."""
        raise NotImplementedError


class PreNorm(ResidualSpec, frozen=True):
    """One stream, to which each output is added. Each input is its RMSNorm."""

    scale: float = 1.0  # of an output


class HyperConnections(ResidualSpec, frozen=True):
    """Several streams. From them come the weights that mix a part's input, and those that add its output to each."""

    streams: int
    eps: float  # added to each weight
    magnitude: float | None  # the largest weight of an output. None: no part follows, as at the model's end
    prefixes: tuple[tuple[str, str], ...]  # for each norm, how the names of the tensors beside it begin
    sinkhorn_iterations: int = 0  # if any, the streams also mix among themselves, by a doubly stochastic matrix (mHC)
    delayed: bool = False  # an input is mixed with the weights that the part before it computed

    @property
    def weight_counts(self) -> tuple[int, ...]:
        """How many weights of each kind it computes: for the input, for the output, and among the streams."""
        if self.magnitude is None:
            return () if self.delayed else (self.streams,)
        return (self.streams, self.streams, self.streams**2)[: 3 if self.sinkhorn_iterations else 2]

    def tensor(self, norm_module: str, name: str) -> str:
        parent, dot, norm = norm_module.rpartition(".")
        return f"{parent}{dot}{dict(self.prefixes)[norm]}{name}"


class NgramMemory(Struct, frozen=True, kw_only=True):
    """Rows of a table, found by hashing a token with those before it, and gated into the streams (Engram)."""

    streams: int
    longest: int  # of the n-grams, which start at 2
    primes: tuple[int, ...]  # the rows of each hash head
    rows: int  # of the stored table
    dim: int
    classes: int  # of tokens
    padding_id: int
    seed: int  # of the hash's multipliers

    def state(self) -> State:
        """The last tokens' classes."""
        return Window((Buffer((1,), "float32"),), self.longest)


class LatentAttention(MixerSpec, frozen=True, kw_only=True):
    heads: int
    query_rank: int | None
    kv_rank: int
    nope_dim: int
    value_dim: int
    rope: Rope
    softmax_scale: float
    norm_eps: float = 1e-6  # of the two latents' norms, to which DeepSeek's code does not pass rms_norm_eps
    gate: str = ""  # the name of a projection of the input, whose sigmoid scales the heads' outputs

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """Every rank keeps the whole latent: of all tokens, or under context parallelism of its turns."""
        return (Paged(_kv_pages(1, self.kv_rank + self.rope.dim, settings).buffers, ranks=settings.dcp),)

    def dcp_obstacle(self) -> str | None:
        return None

    def gathered_elements(self, tokens: int, layout: Layout) -> int:
        """The group's queries, their results, and those as sent and as received."""
        heads = self.heads // layout.tp * layout.dcp
        return 4 * tokens * heads * (self.kv_rank + self.rope.dim) if layout.dcp > 1 else 0

    def tp_obstacle(self, tp: int, quantized: bool) -> str | None:
        return heads_obstacle(self.heads, self.value_dim, tp, quantized)

    def working_elements(self, tokens: int, tp: int) -> int:
        queries = tokens * (self.nope_dim + self.rope.dim + self.value_dim)
        keys = max(tokens, CONTEXT_KEYS) * (self.nope_dim + self.value_dim)
        return (queries + keys) * self.heads // tp


class IndexerSpec(Struct, frozen=True):
    """A few small heads that score every earlier token against one key a token."""

    heads: int
    dim: int
    rope: Rope
    rope_first: bool  # whether the rotated part begins a head or ends it
    norm_eps: float

    @property
    def weight_scale(self) -> float:
        return (self.heads * self.dim) ** -0.5


class SparseLatentAttention(LatentAttention, frozen=True):
    """MLA in which a token attends to only the `top_k` positions that an indexer scores highest (DSA)."""

    top_k: int
    indexer: IndexerSpec | None  # None: it takes the positions that the nearest indexer below chose
    sinks: bool = False  # each head's softmax has one more, learned score, with no value

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """Every rank keeps all index keys. They are in FP8, as the publishers' are, unless all is in float32."""
        latents = super().state(settings)
        if self.indexer is None:
            return latents
        return *latents, vector_pages(self.indexer.dim, settings, settings.prefers_fp8)

    def dcp_obstacle(self) -> str | None:
        return "its sparse attention chooses the best of all keys, and a rank would see only its own"

    def working_elements(self, tokens: int, tp: int) -> int:
        absorbed = tokens * self.heads // tp * (2 * self.kv_rank + self.rope.dim)
        selected = 2 * tokens * (self.top_k + self.top_k // 4)  # lists and masks, of int32
        scoring = 2 * tokens * self.indexer.heads * self.indexer.dim + SCORE_BYTES * 2 // 3 if self.indexer else 0
        return super().working_elements(tokens, tp) + absorbed + selected + scoring


class Compression(Struct, frozen=True):
    """One entry for every `ratio` tokens: a softmax-weighted sum of them, channel by channel."""

    ratio: int
    overlap: bool = False  # an entry also takes in the tokens of the one before it
    biased: bool = False  # the softmax has a learned bias for each position
    keys_from_entries: bool = False  # an index key is a projection of its entry. Otherwise it is pooled likewise
    source: int | None = None  # where layers share entries, the one that makes them
    owns: bool = True

    @property
    def span(self) -> int:
        return self.ratio * (2 if self.overlap else 1)


class Candidates(Struct, frozen=True):
    """The best `count` blocks of `size` entries, with the newest always among them."""

    size: int
    count: int
    ranks: bool = True  # this layer finds them. Otherwise it chooses only among those found


class Selection(Struct, frozen=True):
    top_k: int
    indexer: IndexerSpec | None  # None: it takes the entries that the nearest indexer below chose
    candidates: Candidates | None = None


class WindowedAttention(MixerSpec, frozen=True, kw_only=True):
    """Over the last `window` tokens, and over compressed entries or a selection of them. Keys are values too."""

    heads: int
    dim: int
    query_rank: int
    query_norm: bool  # each head's query gets an RMSNorm without a gain
    output_groups: int  # of heads, each with a projection to `output_rank`
    output_rank: int
    window: int
    rope: Rope  # at the end of a head
    compression: Compression | None = None
    selection: Selection | None = None

    @property
    def indexer(self) -> IndexerSpec | None:
        return self.selection.indexer if self.selection else None

    @property
    def makes_entries(self) -> bool:
        return bool(self.compression and self.compression.owns)

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """The window; any entries; any index keys; and the rows of tokens whose entries are still open."""
        window = Window((Buffer((self.dim,), settings.dtype),), self.window)
        compression = self.compression
        if compression is None:
            return (window,)
        if not compression.owns:
            assert compression.source is not None
            return window, *(Shared(compression.source, index) for index in ((1, 2) if self.indexer else (1,)))

        ratio = compression.ratio
        states: list[State] = [window]
        states.append(vector_pages(self.dim, settings, settings.prefers_fp8 and not settings.wide_cache, ratio))
        pooled = self.dim
        if self.indexer:
            states.append(vector_pages(self.indexer.dim, settings, settings.prefers_fp8, ratio))
            pooled += 0 if compression.keys_from_entries else self.indexer.dim
        if compression.span > 1:
            states.append(Window((Buffer((2 * pooled * compression.span // ratio,), "float32"),), compression.span))
        return tuple(states)

    def tp_obstacle(self, tp: int, quantized: bool) -> str | None:
        if self.output_groups % tp:
            return f"it does not divide the model's {self.output_groups} groups of attention heads"
        return heads_obstacle(self.output_groups, self.output_rank, tp, quantized)

    def working_elements(self, tokens: int, tp: int) -> int:
        heads = 3 * tokens * self.heads // tp * self.dim
        pooled = 12 * tokens * self.dim if self.makes_entries else 0  # in float32
        lists = 2 * tokens * self.selection.top_k if self.selection else 0
        scoring = 2 * tokens * self.indexer.heads * self.indexer.dim + SCORE_BYTES * 2 // 3 if self.indexer else 0
        return heads + pooled + lists + scoring


def vector_pages(dim: int, settings: StateSettings, fp8: bool, tokens_per_entry: int = 1) -> Paged:
    """The tensors of the kernels' `IndexCache`."""
    if fp8:
        return Paged((Buffer((dim,), "fp8"), Buffer((1,), "float32", scales=True)), tokens_per_entry)
    return Paged((Buffer((dim,), settings.dtype),), tokens_per_entry)


class GroupedAttention(MixerSpec, frozen=True):
    heads: int
    kv_heads: int
    rope: Rope  # over the whole head
    softmax_scale: float
    qk_norm: bool

    @property
    def head_dim(self) -> int:
        return self.rope.dim

    def heads_per_kv_copy(self, tp: int) -> int:
        """Each run of this many of a rank's query heads lies within one KV head, and gets its own copy of that."""
        return math.gcd(self.heads // tp, self.heads // self.kv_heads)

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        copies = self.heads // settings.tp // self.heads_per_kv_copy(settings.tp)
        return (_kv_pages(copies, 2 * self.head_dim, settings),)

    def tp_obstacle(self, tp: int, quantized: bool) -> str | None:
        return heads_obstacle(self.heads, self.head_dim, tp, quantized)

    def working_elements(self, tokens: int, tp: int) -> int:
        return 3 * tokens * self.head_dim * self.heads // tp


def _kv_pages(kv_heads: int, width: int, settings: StateSettings) -> Paged:
    """The tensors of the kernels' `KVCache`."""
    if settings.fp8_cache:
        return Paged((Buffer((kv_heads, width), "fp8"), Buffer((kv_heads, 2), "float32", scales=True)))
    return Paged((Buffer((kv_heads, width), settings.dtype),))


def heads_obstacle(heads: int, value_dim: int, tp: int, quantized: bool) -> str | None:
    if heads % tp:
        return f"it does not divide the model's {heads} attention heads"
    columns = heads // tp * value_dim
    if tp > 1 and quantized and columns % SMALLEST_GROUP:
        return f"it cuts the quantized o_proj every {columns} columns, which is no multiple of {SMALLEST_GROUP}"
    return None


class DenseMlp(FeedForwardSpec, frozen=True):
    width: int
    swiglu_limit: Limit = None

    def working_elements(self, tokens: int, hidden: int, layout: Layout) -> int:
        return 3 * tokens * self.width // layout.tp


class Experts(FeedForwardSpec, frozen=True):
    count: int
    top_k: int
    width: int
    shared: int  # always-on experts, stored as one MLP of `shared * width`
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    biased: bool  # a learned bias takes part in the selection
    renormalize: bool
    scaling: float
    groups: int = 1
    top_groups: int = 1
    swiglu_limit: Limit = None  # bounds the gate and up values of the routed experts
    clamps_shared: bool = False  # and those of the shared ones
    hashed: bool = False  # a table gives each token id its experts, and the scores only weigh them
    latent: int = 0  # the width of the routed experts' inputs and outputs, in `LatentExperts`

    def __post_init__(self) -> None:
        per_group, spare = divmod(self.count, self.groups)
        if spare or self.top_groups > self.groups or self.top_k > self.top_groups * per_group:
            raise ConfigError(
                f"config.json: cannot choose {self.top_k} of {self.count} experts "
                f"from the best {self.top_groups} of {self.groups} equal groups"
            )

    def working_elements(self, tokens: int, hidden: int, layout: Layout) -> int:
        gathered = tokens * layout.dp
        width = self.width // (1 if layout.expert_parallel else layout.world)
        pairs = min(gathered * (self.top_k + self.shared), _EXPERT_SCRATCH_ELEMENTS // hidden)
        return pairs * (hidden + 2 * width) + gathered * hidden * (5 if layout.all_to_all else 3)


class LatentExperts(Experts, frozen=True):
    """The routed experts stand between a projection down to `latent`, and an RMSNorm with a projection back."""

    def modules(self, experts_module: str) -> tuple[str, ...]:
        """Those three, which lie beside the experts."""
        parent = experts_module.rpartition(".")[0]
        return tuple(f"{parent}.routed_expert_{name}" for name in ("down_proj", "norm", "up_proj"))
