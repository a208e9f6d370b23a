"""What a model is, in our own terms. Holds no tensors and imports no torch."""

from typing import ClassVar

from msgspec import Struct

from mlaserve.models.errors import ConfigError
from mlaserve.models.quantization import Quantization
from mlaserve.models.specs import FeedForwardSpec, HyperConnections, MixerSpec, NgramMemory, ResidualSpec
from mlaserve.models.state import State, StateLayout, StateSettings

_MOST_TP = 256  # a refusal lists the sizes that work up to here


class LayerSpec(Struct, frozen=True):
    residual: ResidualSpec  # before the mixer, and again before the feed-forward part
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    memory: NgramMemory | None = None  # before all else

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """The mixer's, then the memory's."""
        return self.mixer.state(settings) + ((self.memory.state(),) if self.memory else ())


class DrafterSpec(Struct, frozen=True):
    """What proposes the tokens that the next step verifies."""

    method: ClassVar[str] = "mtp"  # its name in --speculative-config

    def layers(self) -> tuple[LayerSpec, ...]:
        """Those that it runs. They are numbered on from the model's, and declare their state like them."""
        raise NotImplementedError

    def modules(self, config: "ModelConfig") -> tuple[str, ...]:
        """Its modules in the checkpoint. Speculation needs the first, and may leave the others unread."""
        raise NotImplementedError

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


class Dspark(DrafterSpec, frozen=True, kw_only=True):
    """A few layers that make all drafts in one pass, over a context from the model's inner states."""

    method: ClassVar[str] = "dspark"

    stages: tuple[LayerSpec, ...]
    final_norm: ResidualSpec
    tapped: tuple[int, ...]
    noise_token_id: int  # stands in for the drafts
    markov_rank: int
    markov_names: tuple[str, str]  # of the Markov head's embedding and its projection

    def layers(self) -> tuple[LayerSpec, ...]:
        return self.stages

    def modules(self, config: "ModelConfig") -> tuple[str, ...]:
        return tuple(config.names.layer(len(config.layers) + index) for index in range(len(self.stages)))

    def lookahead(self) -> int:
        return 0

    def positions_ahead(self, drafts: int) -> int:
        return 0

    def taps(self, config: "ModelConfig") -> tuple[int, ...]:
        return self.tapped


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
    drafter: DrafterSpec | None  # the checkpoint's own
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

    def state_layout(self, settings: StateSettings) -> StateLayout:
        layers = self.all_layers(drafting=settings.drafts > 0)
        return StateLayout(tuple(layer.state(settings) for layer in layers), settings)

    def tp_obstacle(self, tp: int) -> str | None:
        for index, layer in enumerate(self.layers):
            output = f"{self.names.layer(index)}.{self.names.mixer}.o_proj"
            if reason := layer.mixer.tp_obstacle(tp, quantized=self.quantization.format_of(output) != "dense"):
                return reason
        return None

    def dcp_obstacle(self, drafting: bool) -> str | None:
        return next(filter(None, (layer.mixer.dcp_obstacle() for layer in self.all_layers(drafting))), None)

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
