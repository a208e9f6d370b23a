"""More specs: the parts of the models that keep a recurrent state in most layers. Imports no torch."""

from mlaserve.models.errors import ConfigError
from mlaserve.models.specs import (
    HyperConnections,
    MixerSpec,
    ResidualSpec,
    SparseLatentAttention,
    heads_obstacle,
    vector_pages,
)
from mlaserve.models.state import Buffer, Recurrent, State, StateSettings, Window


class DeltaAttention(MixerSpec, frozen=True, kw_only=True):
    """Kimi Delta Attention (KDA): a short convolution, then a gated delta rule on a [dim, dim] matrix a head."""

    heads: int
    dim: int
    taps: int  # of the convolution
    lower_bound: float | None  # of the logarithm of a token's decay
    full_rank_gate: bool  # the output's gate is one matrix. Otherwise it has the rank `dim`
    rate_shape: tuple[int, ...]  # of A_log as its publisher stores it, which may be padded

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """The convolution's last inputs, the matrices, and any log of drafts. See `kernels/reference/kda.py`."""
        heads = self.heads // settings.tp
        inputs = Window((Buffer((3, heads * self.dim), settings.dtype),), self.taps - 1)
        matrices = Recurrent((Buffer((heads, self.dim, self.dim), "float32"),))
        log = Window((Buffer((heads, 3, self.dim), "float32"), Buffer((1,), "float32")), 1)
        return (inputs, matrices, log) if settings.drafts else (inputs, matrices)

    def tp_obstacle(self, tp: int, quantized: bool) -> str | None:
        return heads_obstacle(self.heads, self.dim, tp, quantized)

    def working_elements(self, tokens: int, tp: int) -> int:
        return 15 * tokens * self.heads // tp * self.dim


class PooledLatentAttention(SparseLatentAttention, frozen=True, kw_only=True):
    """The indexer has one key for each `block` of tokens. A token attends to whole blocks, and to the open one."""

    block: int

    def state(self, settings: StateSettings) -> tuple[State, ...]:
        """The latents, the blocks' keys, and the keys and gates of the open block's tokens."""
        assert self.indexer
        if settings.page_size % self.block:
            raise ConfigError(
                f"this model keeps an index key for every {self.block} tokens, "
                f"so --block-size must be a multiple of that, not {settings.page_size}"
            )
        latents, _ = super().state(settings)
        keys = vector_pages(self.indexer.dim, settings, settings.prefers_fp8, self.block)
        return latents, keys, Window((Buffer((2 * self.indexer.dim,), settings.dtype),), self.block)

    def working_elements(self, tokens: int, tp: int) -> int:
        return super().working_elements(tokens, tp) + 2 * tokens * self.top_k // self.block


class StreamMean(HyperConnections, frozen=True):
    """At a model's end: the plain mean of the streams."""

    @property
    def weight_counts(self) -> tuple[int, ...]:
        return ()


class AttentionResiduals(ResidualSpec, frozen=True):
    """Outputs are summed by blocks of layers. An input is a softmax-weighted mean of the sums so far.

    The embedding is the first block.
    """

    blocks: int  # that are closed by the model's end
    prefixes: tuple[tuple[str, str], ...]  # for each norm, how the names of the tensors beside it begin
    closing_norm: str = ""  # in a block's first layer, the norm after which the sum starts anew

    def closes_at(self, norm_module: str) -> bool:
        return norm_module.rpartition(".")[2] == self.closing_norm

    def tensor(self, norm_module: str, name: str) -> str:
        parent, dot, norm = norm_module.rpartition(".")
        return f"{parent}{dot}{dict(self.prefixes)[norm]}{name}.weight"

    def held_rows(self) -> int:
        return self.blocks + super().held_rows()
