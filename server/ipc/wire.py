"""What the scheduler says to workers and to other nodes, and what they answer. Arrays are int32 bytes."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from mlaserve.models.layout import Move
from mlaserve.server.ipc.messages import Fallback, Profile, Sampling, Stop, TokenLogprob

SAMPLE = -1  # as `Chunk.following`: the next token is not known, so sample it
GRAPH_CHUNKS = 32  # the most chunks of a replica in a step that replays a graph
CLEAR = -1  # as `Copy.source`: fill the target with zeros
KEPT_COUNT = 0  # columns of `Result.samples`, which are those of the kernels' `commit`
KEPT_TOKENS = 2
MOST_PULLS = 128  # under way at once in a replica
FIRST_PHASE = "starting its process"  # as `Phase.name`, until the rank names one itself

Pool = Literal["pages", "state_slots"]
POOLS: tuple[Pool, ...] = ("pages", "state_slots")

# A row, and the tokens that it may sample next, one bit each. While it has such bits, its drafts are all rejected.
# No bits: any token, but still no drafts. None: the row is free of masks from here on.
RowMask = tuple[int, bytes | None]


class GraphShape(NamedTuple):
    """What a graph's step is padded to."""

    size: int  # decode rows, or tokens if it is mixed
    mixed: bool = False  # it may hold chunks

    def __str__(self) -> str:
        return f"{self.size} {'tokens' if self.mixed else 'rows'}"


class Limits(Struct, frozen=True, tag=True):
    """Settled by the workers once they know the device. Sending it means "ready"."""

    max_model_len: int
    max_seqs: int  # per replica, like the next two
    max_tokens: int
    pages: int
    buckets: tuple[int, ...]  # the numbers of decode rows that have a graph, ascending
    token_buckets: tuple[int, ...] = ()  # the same for the tokens of steps with chunks
    graph_pairs: int = 0  # (query, key) pairs in a replica's chunks; past this many, an eager step is faster
    fallbacks: tuple[Fallback, ...] = ()
    state_slots: int = 0  # for running requests and for snapshots; 0: no layer keeps a window or a recurrent state
    draft_lookahead: int = 0  # the drafter's state at a position depends on this many following tokens
    draft_positions: int = 0  # it writes state this far past a row's pending tokens
    host_pages: int = 0  # blocks in host memory, like the next
    host_snapshots: int = 0
    step_loads: int = 0  # pages that can come from host memory beside one step; 0: any number
    graph_tokens: int = 0  # no graph with chunks is to have more; 0: any number
    balanced_layers: tuple[int, ...] = ()  # under --enable-eplb, the experts of each layer that has any


class Admit(Struct, array_like=True):
    """A request takes over a row of the device's table."""

    row: int
    prompt_length: int
    sampling: Sampling
    seed: int
    history: bytes  # all its tokens so far, if a penalty needs them
    state_slot: int = 0  # where its windows and recurrent states are, if the model has any


class Copy(Struct, array_like=True):
    """All layers' state in one page or one state slot, to another. A step's copies run before it, in their order."""

    pool: Pool
    source: int
    target: int
    route: Literal["on_device", "to_host", "from_host"] = "on_device"  # the host's end is a block of that pool


class Contact(Struct):
    """Where another server finds a rank's stripes."""

    engine: bytes  # the transfer engine's own
    starts: dict[Pool, int]  # addresses


class Grant(Struct):
    """Blocks that a prefill server lets a decode server read."""

    blocks: dict[Pool, list[int]]
    contacts: list[Contact]  # of its replica's ranks
    checksums: list[list[bytes]]  # for each of those, and each rank that reads


class Seal(Struct, tag=True):
    """Make the checksums of blocks that a replica of `ranks` will read."""

    id: int
    blocks: dict[Pool, list[int]]
    ranks: int


class Pull(Struct, tag=True):
    """Read another server's blocks into these, and check them."""

    id: int
    grant: Grant
    targets: dict[Pool, list[int]]
    seconds: float  # that it may take


Transfer = Seal | Pull


class Chunk(Struct, array_like=True):
    """Known tokens to compute: part of a prompt, or of what a preempted request had."""

    row: int
    start: int
    tokens: bytes
    following: int
    prompt_logprobs: int | None = None

    @property
    def size(self) -> int:
        return len(self.tokens) // 4


class ReplicaPlan(Struct, array_like=True):
    """The step's sequences are the decode rows, then the chunks that sample."""

    decode: bytes = b""  # rows, each with its 1 + drafts pending tokens
    chunks: list[Chunk] = []
    admits: list[Admit] = []
    pages: bytes = b""  # (row, index in the row, page) for each new entry of the page table
    masks: list[RowMask] = []  # of the chunks that sample; those of decode rows come later, in `Masks`
    logprobs: list[tuple[int, int]] = []  # (sequence, alternatives)
    copies: list[Copy] = []
    transfers: list[Transfer] = []  # they follow the copies, and run beside the steps. Each rank sends a `Report`


class Balancing(Struct):
    """Move these experts before a step, in their order, and report the experts' load after it."""

    moves: list[Move]


class Plan(Struct, tag=True):
    """One step, the same to every worker, so that ranks never have to agree on anything."""

    replicas: list[ReplicaPlan]
    tokens: list[int]  # per replica
    sequences: list[int]
    graph: GraphShape | None  # the one to replay; None: run eagerly
    awaits_masks: bool = False  # run its forward pass, and sample only once `Masks` has come
    balancing: Balancing | None = None


class Copies(Struct, tag=True):
    """A plan without a step, for copies and transfers that cannot wait for one. It has no `Result`."""

    replicas: list[ReplicaPlan]


class Masks(Struct, tag=True):
    """For the decode rows of the last plan. They depend on the result of the step before it, so they come apart."""

    replicas: list[list[RowMask]]


class Result(Struct, tag=True):
    """From the first rank of each replica, for each plan."""

    replica: int
    samples: bytes  # per sequence: tokens kept, a spare, then 1 + drafts tokens
    logprobs: list[list[TokenLogprob]]  # as `ReplicaPlan.logprobs`, one for each token kept
    prompt_logprobs: list[list[TokenLogprob]]  # per chunk
    faulty: list[bool]  # per chunk: some state was not finite
    expert_load: bytes = b""  # after a `Balancing`: int64, each layer's `SlotTable.load` of all ranks since the last


class Report(Struct, tag=True):
    """A rank has done its part of a `Seal` or a `Pull`."""

    id: int
    member: int  # its place in the replica
    checksums: list[bytes] = []  # of a seal
    nbytes: int = 0  # of a pull
    error: str | None = None


class Reachable(Struct, tag=True):
    """Start-up only. From each rank of a split, over the socket that its reports will take."""

    rank: int
    contact: Contact
    identity: dict[str, str]  # what the other server must have in common with this one; from rank 0


class Recheck(Struct, tag=True):
    """To all workers, while no request is running: compare one graph with an eager step."""

    turn: int


class Vote(Struct, tag=True):
    """Start-up only. Once all ranks have voted, each gets the least value. Waiting has no time-out."""

    rank: int
    value: int


Agree = Callable[[int], int]  # a rank's side of a vote


class Phase(Struct, tag=True):
    """Start-up only. A rank enters a phase, or repeats its name to say that it has made progress there."""

    rank: int
    name: str  # such as "loading weights"


class Join(Struct, tag=True):
    """From another node, before it starts its ranks. These fields must stay, so that any two versions can disagree."""

    ranks: list[int]
    settings: dict[str, Any]


class Pulse(Struct, tag=True):
    """Between the scheduler and each other node, every second. The first one accepts a `Join`."""

    ready: bool = False  # from the scheduler: every rank has started


class Leave(Struct, tag=True):
    """From a node that was told to end, through the scheduler to the front end. Its ranks run until `Stop` comes."""

    ranks: list[int]


ToWorker = Plan | Copies | Masks | Recheck | Vote | Profile
ToNode = Pulse | Stop
ToScheduler = Result | Report | Reachable | Vote | Phase | Limits | Join | Pulse | Leave | Stop
