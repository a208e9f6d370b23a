"""What a model is, in our own terms. Holds no tensors and imports no torch."""

from typing import Literal

from msgspec import Struct

from mlaserve.models.quantization import Quantization


class Rope(Struct, frozen=True):
    dim: int
    theta: float
    adjacent_pairs: bool  # rotate (2i, 2i+1) together, not (i, i + dim/2)
    divisors: tuple[float, ...]  # per pair: what context extension divides its frequency by
    magnitude: float  # multiplies cos and sin


class LatentAttention(Struct, frozen=True, tag=True):
    heads: int
    query_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int


class GroupedAttention(Struct, frozen=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool


class Experts(Struct, frozen=True):
    count: int
    top_k: int
    width: int
    shared: int  # always-on experts, stored as one MLP of `shared * width`
    scoring: Literal["softmax", "sigmoid"]
    biased: bool  # a learned bias takes part in the selection
    renormalize: bool
    scaling: float
    groups: int = 1
    top_groups: int = 1


class Names(Struct, frozen=True):
    """Where a publisher keeps the tensors that differ between architectures, below `model.layers.N.`."""

    router: str = "mlp.gate"
    router_bias: str = "mlp.gate.e_score_correction_bias"
    shared: str = "mlp.shared_experts"
    stacked_experts: str | None = None  # all experts in two 3-D tensors, not three matrices each
    draft_norm: str = "shared_head.norm"
    draft_copies: bool = True  # the draft layer repeats the embedding and the head
    prefix: str = ""  # before every name, where the text model is part of a larger one
    foreign: tuple[str, ...] = ()  # prefixes of the larger model's other parts


class ModelConfig(Struct, frozen=True, kw_only=True):
    model_type: str
    vocab_size: int
    hidden_size: int
    sparse: tuple[bool, ...]  # per layer: experts, or a dense MLP
    draft_layers: int
    dense_width: int
    attention: LatentAttention | GroupedAttention
    softmax_scale: float
    rope: Rope
    experts: Experts
    norm_eps: float
    max_positions: int
    dtype: str
    tied_head: bool
    float32_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    names: Names = Names()
    quantization: Quantization = Quantization()
    eos_token_ids: tuple[int, ...] = ()  # from config.json alone; the tokenizer knows of more

    @property
    def layers(self) -> int:
        return len(self.sparse)
