"""What a model is, in our own terms. Holds no tensors and imports no torch."""

from typing import ClassVar, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from mlaserve.models.errors import ConfigError
from mlaserve.models.quantization import Quantization
from mlaserve.models.specs import (
    FeedForwardSpec,
    GroupedAttention,
    HyperConnections,
    MixerSpec,
    NgramMemory,
    ResidualSpec,
)
from mlaserve.models.state import State, StateLayout, StateSettings

MOST_DRAFTS = 7  # a decode row has at most 8 tokens
DRAFT_PREFIX = "draft."  # sets a draft checkpoint's tensors apart from the model's
_MOST_TP = 256  # a refusal lists the sizes that work up to here


class LayerSpec(Struct, frozen=True):
    residual: ResidualSpec  # before the mixer, and again before the feed-forward part
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    memory: NgramMemory | None = None  # before all else

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """The mixer's, then the memory's."""
        return self.mixer.state(settings) + ((self.memory.state(),) if self.memory else ())


class DraftCheckpoint(Struct, frozen=True):
    """What a drafter that is published apart does not share with its model."""

    norm_eps: float
    quantization: Quantization


class DrafterSpec(Struct, frozen=True, kw_only=True):
    """What proposes the tokens that the next step verifies."""

    method: ClassVar[str]  # its name in --speculative-config
    # Whether its layers run on a step's tokens. Otherwise they only `remember` those, and run on a proposal's rows.
    runs_on_steps: ClassVar[bool] = False

    most_drafts: int = MOST_DRAFTS
    causal: bool = True  # where a pass has several rows a sequence, none sees a later one
    checkpoint: DraftCheckpoint | None = None  # None: it is in the model's

    @classmethod
    def methods(cls) -> list[str]:
        """Of all kinds of drafter."""
        own = [cls.method] if hasattr(cls, "method") else []
        return list(dict.fromkeys(own + [method for kind in cls.__subclasses__() for method in kind.methods()]))

    def layers(self) -> tuple[LayerSpec, ...]:
        """Those that it runs. They are numbered on from the model's, and declare their state like them."""
        raise NotImplementedError

    def modules(self, config: "ModelConfig") -> tuple[str, ...]:
        """Its modules in the checkpoint. Speculation needs the first, and may leave the others unread."""
        names = config.for_drafter().names
        return tuple(names.layer(len(config.layers) + index) for index in range(len(self.layers())))

    def lookahead(self) -> int:
        """Its state at a position depends on this many following tokens, which a prefix hit must then match too."""
        raise NotImplementedError

    def positions_ahead(self, drafts: int) -> int:
        """How far past a row's pending tokens it writes state."""
        raise NotImplementedError

    def taps(self, config: "ModelConfig") -> tuple[int, ...]:
        """The layers whose incoming residual streams it reads. The one after the last stands for the model's end."""
        return ()


class NextTokenLayer(DrafterSpec, frozen=True):
    """Multi-token prediction: one more layer, run once for each draft."""

    method: ClassVar[str] = "mtp"
    runs_on_steps: ClassVar[bool] = True

    layer: LayerSpec
    stored_layers: int  # of which only the first is used

    def layers(self) -> tuple[LayerSpec, ...]:
        return (self.layer,)

    def modules(self, config: "ModelConfig") -> tuple[str, ...]:
        return tuple(config.names.layer(len(config.layers) + index) for index in range(self.stored_layers))

    def lookahead(self) -> int:
        return 1

    def positions_ahead(self, drafts: int) -> int:
        return drafts - 1


class Mtp(NextTokenLayer, frozen=True):
    """From the model's final states."""

    norm: str  # the name of its last norm
    copies: bool  # its publisher stores the embedding and the head with it again
    shares_selection: bool = False  # under sparse attention, later drafts attend to what was chosen for the first


class StreamMtp(NextTokenLayer, frozen=True):
    """From the model's residual streams, before they are collapsed."""

    final_norm: HyperConnections

    def taps(self, config: "ModelConfig") -> tuple[int, ...]:
        return (len(config.layers),)


class Eagle3(DrafterSpec, frozen=True, kw_only=True):
    """One layer, run once for each draft, from a token and the model's inner states before it."""

    method: ClassVar[str] = "eagle3"

    layer: LayerSpec
    tapped: tuple[int, ...]
    vocab_size: int  # of its head, which may leave tokens out
    norms_taps: bool  # each before they are joined
    normed_residual: bool  # the residual stream starts from the normed state
    normed_feedback: bool  # the next draft starts from the normed output

    def layers(self) -> tuple[LayerSpec, ...]:
        return (self.layer,)

    def lookahead(self) -> int:
        return 1

    def positions_ahead(self, drafts: int) -> int:
        return drafts - 1

    def taps(self, config: "ModelConfig") -> tuple[int, ...]:
        return self.tapped

    def tap_norms(self) -> list[str]:
        return [f"{DRAFT_PREFIX}fc_norm.{index}" for index in range(len(self.tapped) * self.norms_taps)]


class DsparkNames(NamedTuple):
    """Of the modules around its layers."""

    context_proj: str
    context_norm: str
    final_norm: str
    markov_head: str
    unread: list[str]  # tensors


class Dspark(DrafterSpec, frozen=True, kw_only=True):
    """A few layers that make all drafts in one pass, over a context from the model's inner states."""

    method: ClassVar[str] = "dspark"

    stages: tuple[LayerSpec, ...]
    final_norm: ResidualSpec
    tapped: tuple[int, ...]
    noise_token_id: int  # stands in for the drafts
    markov_rank: int
    markov_names: tuple[str, str]  # of the Markov head's embedding and its projection
    causal: bool = False

    def layers(self) -> tuple[LayerSpec, ...]:
        return self.stages

    def names(self, config: "ModelConfig") -> DsparkNames:
        modules = self.modules(config)
        first = modules[0]
        last = modules[-1]
        unread = [
            f"{module}.{name}.weight" for module in modules for name in ("confidence_head.proj", "emb.tok_emb", "head")
        ]
        return DsparkNames(f"{first}.main_proj", f"{first}.main_norm", f"{last}.norm", f"{last}.markov_head", unread)

    def lookahead(self) -> int:
        return 0

    def positions_ahead(self, drafts: int) -> int:
        return 0

    def taps(self, config: "ModelConfig") -> tuple[int, ...]:
        return self.tapped


class PagedDspark(Dspark, frozen=True):
    """In a checkpoint of its own, with its context in pages. A block's keys lie there too, until the next step."""

    def names(self, config: "ModelConfig") -> DsparkNames:
        modules = (DRAFT_PREFIX + name for name in ("context_proj", "context_norm", "final_norm", "markov_head"))
        unread = ("embed_tokens.weight", "lm_head.weight", "confidence_head.proj.weight", "confidence_head.proj.bias")
        return DsparkNames._make([*modules, [DRAFT_PREFIX + name for name in unread]])

    def positions_ahead(self, drafts: int) -> int:
        return drafts


class MlpNames(NamedTuple):
    gate: str
    up: str
    down: str


class Names(Struct, frozen=True, kw_only=True):
    """A publisher's names of modules. Those inside a mixer are the mixer's own business."""

    prefix: str = ""  # before every name, where the text model is part of a larger one
    foreign: tuple[str, ...] = ()  # prefixes of the larger model's other parts
    bare: tuple[str, ...] = ()  # the ends of the names of matrices that are stored without ".weight"
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    draft_layers: tuple[str, int] | None = None  # (the list, our number for its first), if they are not in `layers`
    final_norm: str = "model.norm"
    head: str = "lm_head"

    # Below a layer:
    mixer_norm: str = "input_layernorm"
    mixer: str = "self_attn"
    feed_forward_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    router: str = "mlp.gate"
    router_bias: str = "mlp.gate.e_score_correction_bias"
    router_table: str = ""  # of hashed routing
    image_router_bias: str = ""  # which text never uses
    memory: str = "engram"
    experts: str = "mlp.experts"
    shared: str = "mlp.shared_experts"
    stacked_experts: tuple[str, str] | None = None  # 3-D tensors of all experts: gate and up, and down

    # Below an MLP or an expert:
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    expert_matrices: MlpNames | None = None  # where routed experts have other names for those

    @property
    def in_mlp(self) -> MlpNames:
        return MlpNames(self.gate, self.up, self.down)

    @property
    def in_expert(self) -> MlpNames:
        return self.expert_matrices or self.in_mlp

    def layer(self, index: int) -> str:
        if self.draft_layers:
            module, first = self.draft_layers
            if index >= first:
                return f"{module}.{index - first}"
        return f"{self.layers}.{index}"


class ModelConfig(Struct, frozen=True, kw_only=True):
    model_type: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    final_norm: ResidualSpec
    drafter: DrafterSpec | None  # the checkpoint's own, unless the launch names a draft checkpoint
    norm_eps: float
    max_positions: int
    dtype: str
    tied_head: bool
    float32_head: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    names: Names = Names()
    prompt_format: str = "jinja"  # how a conversation becomes tokens; "jinja": by the checkpoint's own chat template
    quantization: Quantization = Quantization()
    eos_token_ids: tuple[int, ...] = ()  # from config.json alone; the tokenizer knows of more

    def all_layers(self, drafting: bool = True) -> tuple[LayerSpec, ...]:
        """The model's, then the drafter's."""
        return self.layers + (self.drafter.layers() if drafting and self.drafter else ())

    def for_drafter(self) -> "ModelConfig":
        """As the drafter's parts are to see it: with the names and settings of its own checkpoint, if it has one."""
        own = self.drafter.checkpoint if self.drafter else None
        if own is None:
            return self
        names = Names(
            embedding=f"{DRAFT_PREFIX}embed_tokens",
            draft_layers=(f"{DRAFT_PREFIX}layers", len(self.layers)),
            head=f"{DRAFT_PREFIX}lm_head",
        )
        return replace(self, names=names, norm_eps=own.norm_eps, quantization=own.quantization)

    def state_layout(self, settings: StateSettings) -> StateLayout:
        layers = self.all_layers(drafting=settings.drafts > 0)
        return StateLayout(tuple(layer.state(settings) for layer in layers), settings)

    def tp_obstacle(self, tp: int) -> str | None:
        apart = bool(self.drafter and self.drafter.checkpoint)  # any other drafter has the model's heads
        for index, layer in enumerate(self.all_layers(apart)):
            drafts = index >= len(self.layers)
            config = self.for_drafter() if drafts else self
            output = f"{config.names.layer(index)}.{config.names.mixer}.o_proj"
            if reason := layer.mixer.tp_obstacle(tp, quantized=config.quantization.format_of(output) != "dense"):
                return f"in the draft checkpoint, {reason}" if drafts else reason
        return None

    def dcp_obstacle(self, drafting: bool) -> str | None:
        """A drafter's grouped-query layers are few, so they may keep all tokens, cut by head as ever."""
        drafters = (layer.mixer for layer in self.all_layers(drafting)[len(self.layers) :])
        mixers = [layer.mixer for layer in self.layers]
        mixers += (mixer for mixer in drafters if not isinstance(mixer, GroupedAttention))
        return next(filter(None, (mixer.dcp_obstacle() for mixer in mixers)), None)

    def check_dcp(self, dcp: int, drafting: bool) -> None:
        if dcp > 1 and (reason := self.dcp_obstacle(drafting)):
            raise ConfigError(
                f"--decode-context-parallel-size {dcp} is not supported for {self.model_type}: {reason}. "
                "With --data-parallel-size, each replica has a cache of its own"
            )

    def check_tp(self, tp: int) -> None:
        if reason := self.tp_obstacle(tp):
            sizes = [str(size) for size in range(1, _MOST_TP + 1) if not self.tp_obstacle(size)]
            raise ConfigError(
                f"--tensor-parallel-size {tp} is impossible: {reason}. These sizes work: {', '.join(sizes)}, "
                "each with any --data-parallel-size"
            )
