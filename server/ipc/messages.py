"""What a front end (HTTP or `LLM`) and the scheduler say to each other. Token ids only, never text."""

from array import array
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

from msgspec import Struct

MAX_LOGIT_BIAS = 1024  # entries per request: the size of a row's table on the device
MAX_LOGPROBS = 20  # alternatives that a whole batch is scored for at once, and the default of --max-logprobs

Fallback = Literal["kernels", "graphs"]  # what failed at the start, so that a slower path serves in its place


class Reasoning(Struct, frozen=True, kw_only=True):
    """A reply may begin with free text between two tags."""

    start: str
    end: str
    open: bool  # the prompt holds the start tag already
    interrupt: str = ""  # a marker that ends the reasoning too, and belongs to what follows
    budget: int | None = None  # after this many tokens of reasoning, the end tag is forced


class Constraint(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Limits which tokens may come next. `scheduler/guides.py` turns it into a mask for each step."""

    tokenizer: str | None = None  # its folder; None: the model's
    grammar: str | None = None  # in llguidance's serialized form; it applies after the reasoning
    reasoning: Reasoning | None = None
    more_grammars: tuple[str, ...] = ()  # the reply must fit these as well


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Already validated: ids lie inside the vocabulary, and prompt + max_tokens inside the context."""

    max_tokens: int  # at least 1
    min_tokens: int = 0  # until this many tokens exist, `stop_token_ids` cannot be sampled
    stop_token_ids: tuple[int, ...] = ()  # every id that ends the request, EOS included unless it is ignored
    temperature: float = 1.0  # under 1e-5: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None  # a signed 64-bit integer
    logprobs: int | None = None  # how many alternatives to report beside each generated token
    prompt_logprobs: int | None = None  # the same for the prompt; such a request takes no prefix hits
    constraint: Constraint | None = None


Address = tuple[str, int]  # of another server's scheduler


class Handoff(Struct, frozen=True):
    """Makes a request one leg of a prefill/decode split."""

    ticket: str  # secret, and the same on both legs
    peer: Address | None = None  # the prefill server, which the front end has checked; None: this is that server


class Submit(Struct, tag=True):
    id: int  # chosen by the sender, never reused
    prompt: list[int]
    sampling: Sampling
    priority: int = 0  # the lower, the sooner
    cache_salt: str | None = None  # only requests with the same salt share pages
    fanout: int = 1  # the sequences that its client asked for at once, itself included
    # What is large is sent once. These stand for the previous `Submit`'s, and this one's own are then empty.
    same_prompt: bool = False
    same_constraint: bool = False
    replica: int | None = None  # the one that a router chose
    handoff: Handoff | None = None


class Abort(Struct, tag=True):
    """Frees the requests without a final `Output`. Unknown or finished ids are fine."""

    ids: list[int]


class ResetPrefixCache(Struct, tag=True):
    pass


class LoadTokenizer(Struct, tag=True):
    """Names the tokenizer of the constraints to come, so that it is loaded while the workers start."""

    folder: str


class Profile(Struct, tag=True):
    """Starts or stops a trace on every rank; stopping writes it to `profile_dir`."""

    on: bool


class Stop(Struct, tag=True):
    """The engine is ending: in good order, or for `reason`."""

    reason: str | None = None
    bad_input: bool = False  # a `ConfigError`, not a crash


Command = Submit | Abort | ResetPrefixCache | LoadTokenizer | Profile | Stop


class TokenLogprob(Struct, array_like=True):
    """Of the model's own distribution, before penalties and temperature. May be -inf, never NaN."""

    value: float  # of the actual token; where that is among `top_ids`, the very same float
    rank: int  # of the actual token, from 1
    top_ids: list[int]  # best first
    top_values: list[float]


class Start(Struct, array_like=True):
    cached_tokens: int
    queued_seconds: float
    prompt_logprobs: list[TokenLogprob] | None  # for prompt[1:], but for those that came ahead
    external_tokens: int = 0  # those of `cached_tokens` that came by way of host memory


class Output(Struct, array_like=True, tag=0, gc=False):
    """One request's progress in one step."""

    id: int
    tokens: list[int]  # with finish "stop", the last one is the stop token
    finish: Literal["stop", "length", "error"] | None = None
    logprobs: list[TokenLogprob] | None = None  # one per token
    start: Start | None = None  # with the request's first token
    error: str | None = None
    # Very many prompt logprobs come ahead of `start`, in outputs without tokens: one message would stall its readers.
    prompt_logprobs: list[TokenLogprob] | None = None


class PlainOutputs(Struct, array_like=True, tag=1, gc=False):
    """A step's outputs that hold only tokens, as nearly all do. An object for each would be most of a step's cost."""

    ids: bytes  # int64
    counts: bytes  # int32, like the next
    tokens: bytes

    def unpacked(self) -> list[Output]:
        tokens = array("i", self.tokens).tolist()
        spans = pairwise(accumulate(array("i", self.counts), initial=0))
        return list(map(Output, array("q", self.ids), [tokens[start:stop] for start, stop in spans]))


Outputs = list[Output | PlainOutputs]


class ReplicaStats(Struct, array_like=True):
    """Of one data-parallel replica: three gauges, then totals since the start."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0  # pages that requests hold; cached pages that nobody holds count as free
    preemptions: int = 0
    prefix_queries: int = 0  # in tokens
    prefix_hits: int = 0
    drafts: int = 0  # rows that verified drafts
    draft_tokens: int = 0
    accepted_tokens: int = 0
    sentinel_hits: int = 0
    steps: int = 0
    graph_steps: int = 0  # those that replayed a graph
    accepted_by_position: list[int] = []  # `accepted_tokens`, for the first draft of a row, the second, and so on
    deferred: int = 0  # a gauge: those of `waiting` that wait for a transfer, or (with the first replica) a grammar
    external_queries: int = 0  # tokens that the device lacked, and that were looked up in host memory
    external_hits: int = 0
    host_usage: float = 0.0  # a gauge: the share of the host's pages that hold something
    host_stores: int = 0  # pages and snapshots, like the next
    host_loads: int = 0
    host_pinned: int = 0  # a gauge: pages and snapshots that transfers hold
    leases: int = 0  # a gauge
    leases_expired: int = 0
    transfers: int = 0  # pulls that succeeded, which the next two are of
    transferred_bytes: int = 0
    transfer_seconds: float = 0.0
    transfer_failures: int = 0
    expert_moves: int = 0  # of all ranks, and with the first replica, like the next
    expert_imbalance: float = 0.0  # a gauge: the busiest rank's load over the mean; 0: not measured


class Update(Struct, tag=True, dict=True):
    """Sent after every step, and whenever the statistics change without one."""

    packed: Outputs
    stats: list[ReplicaStats]

    @cached_property
    def outputs(self) -> list[Output]:
        outputs: list[Output] = []
        for part in self.packed:
            outputs += [part] if isinstance(part, Output) else part.unpacked()
        return outputs


class Ready(Struct, tag=True):
    max_model_len: int
    kv_tokens: int  # per data-parallel replica
    fallbacks: tuple[Fallback, ...] = ()
    kv_port: int = 0  # where decode servers claim state


Event = Update | Ready
