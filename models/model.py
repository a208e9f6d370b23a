"""The decoder that every supported architecture is an instance of, and its draft layer."""

import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, KVCache, PagedPlan, Rotary
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.config import LatentAttention, Rope
from mlaserve.models.formats.base import FLOATS, Matrix, Stored
from mlaserve.models.layers.exchange import Exchange
from mlaserve.models.layers.gqa import Gqa
from mlaserve.models.layers.mla import Mla
from mlaserve.models.layers.mlp import Mlp
from mlaserve.models.layers.moe import Moe
from mlaserve.models.layers.norm import Norm
from mlaserve.models.layers.vocabulary import Vocabulary


def rotary_table(rope: Rope, positions: int, device: torch.device) -> Rotary:
    """Angles are rounded to float32, as they were in training."""
    if device.type == "meta":  # arithmetic there would import torch's compiler, which takes seconds
        return Rotary(torch.empty(positions, rope.dim, device=device), rope.adjacent_pairs)
    exponents = torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim
    frequencies = (1 / (torch.tensor(rope.divisors) * rope.theta**exponents)).to(device)
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies
    return Rotary(torch.cat([angles.cos(), angles.sin()], 1) * rope.magnitude, rope.adjacent_pairs)


class Layer:
    def __init__(self, build: Builder, index: int, rotary: Rotary, exchange: Exchange | None) -> None:
        config = build.config
        name = f"model.layers.{index}"
        self.attention_norm = Norm(build, f"{name}.input_layernorm")
        self.attention: Mla | Gqa
        if isinstance(config.attention, LatentAttention):
            self.attention = Mla(build, f"{name}.self_attn", config.attention, rotary)
        else:
            self.attention = Gqa(build, f"{name}.self_attn", config.attention, rotary)
        self.mlp_norm = Norm(build, f"{name}.post_attention_layernorm")
        sparse = index >= config.layers or config.sparse[index]
        self.mlp = (
            Moe(build, name, exchange) if sparse else Mlp(build, f"{name}.mlp", config.dense_width, build.mesh.tp)
        )

    def __call__(self, partial: Tensor, residual: Tensor | None, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(partial, residual, self.attention.first_weight)
        x, residual = self.mlp_norm(self.attention(x, batch, cache), residual, self.mlp.first_weight)
        return self.mlp(x, batch), residual


class Draft:
    """The multi-token-prediction layer: from the state at position i and token i + 1, a state for token i + 2."""

    def __init__(self, build: Builder, vocabulary: Vocabulary, rotary: Rotary, exchange: Exchange | None) -> None:
        config = build.config
        hidden = build.config.hidden_size
        name = f"model.layers.{config.layers}"
        self.vocabulary = vocabulary
        self.tp = build.mesh.tp
        self.token_norm = Norm(build, f"{name}.enorm")
        self.state_norm = Norm(build, f"{name}.hnorm")
        columns = build.width_share(2 * hidden, self.tp, f"{name}.eh_proj")
        self.columns = slice(columns.start, columns.stop)
        self.join = build.plain(Matrix(f"{name}.eh_proj", hidden, 2 * hidden, own_columns=columns))
        self.layer = Layer(build, config.layers, rotary, exchange)
        self.norm = Norm(build, f"{name}.{config.names.draft_norm}")
        for copy in ("embed_tokens", "shared_head.head"):  # the main model's serve in their place
            stored = Stored(f"{name}.{copy}.weight", (config.vocab_size, hidden), FLOATS, torch.Tensor.bfloat16)
            if config.names.draft_copies if build.headers is None else build.stored_dtype(stored.name):
                build.expect(stored)

    def __call__(self, states: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        token = self.token_norm(self.vocabulary.embed(batch.ids), None)[0]
        state = self.state_norm.of_sum(states)[0]
        joined = self.join(Activations(torch.cat([token.values, state.values], 1)[:, self.columns]))
        return self.norm(*self.layer(joined, None, batch, cache))[0].values


class Model:
    """One rank's part. `positions` bounds the context and `tokens` a step."""

    def __init__(self, build: Builder, positions: int, tokens: int, draft: bool) -> None:
        config = build.config
        mesh = build.mesh
        self.config = config
        self.mesh = mesh
        self.ops = build.ops
        self.device = build.device
        self.dtype = build.dtype
        rotary = rotary_table(config.rope, positions, build.device)
        exchange = None
        if mesh.layout.all_to_all and mesh.world.size > 1:
            spec = config.experts
            capacity = -(-tokens // mesh.tp.size)
            exchange = Exchange(
                mesh.world, spec.count, spec.top_k, config.hidden_size, capacity, self.device, self.dtype
            )
        self.vocabulary = Vocabulary(build)
        self.layers = [Layer(build, index, rotary, exchange) for index in range(config.layers)]
        self.norm = Norm(build, "model.norm")
        self.draft = Draft(build, self.vocabulary, rotary, exchange) if draft else None
        self.attention = self.layers[0].attention  # all layers have its shape
        self.weight_bytes = build.nbytes
        self.linears = build.linears  # with the next, every weight that this rank holds
        self.vectors = build.vectors
        self.headers = build.headers  # of the checkpoint; None with random weights

    def __call__(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        """The final, normalised states [tokens, hidden]."""
        partial = self.vocabulary.embed(batch.ids)
        residual = None
        for layer, cache in zip(self.layers, caches, strict=False):
            partial, residual = layer(partial, residual, batch, cache)
        return self.norm(partial, residual)[0].values

    def plan_attention(self, page_table: Tensor, blocks: Tensor, block_tokens: int, caches: list[KVCache]) -> PagedPlan:
        return self.ops.plan_paged(page_table, blocks, block_tokens, self.attention.heads, caches[0])

    def new_caches(self, pages: int, page_size: int, fp8: bool) -> list[KVCache]:
        """One allocation a layer, the draft layer's last."""
        return [self.new_cache(pages, page_size, fp8) for _ in range(len(self.layers) + bool(self.draft))]

    def new_cache(self, pages: int, page_size: int, fp8: bool) -> KVCache:
        attention = self.attention
        shape = (pages, page_size, attention.kv_heads)
        dtype = self.ops.fp8_dtype if fp8 else self.dtype
        data = torch.empty(*shape, attention.value_dim + attention.key_dim, dtype=dtype, device=self.device)
        scales = data.new_empty((*shape, 2), dtype=torch.float32) if fp8 else None
        return KVCache(data, scales, attention.value_dim, attention.latent, self.dtype)

    def kv_bytes_per_token(self, fp8: bool) -> int:
        caches = self.new_caches(1, 1, fp8)
        return sum(cache.data.nbytes + (0 if cache.scales is None else cache.scales.nbytes) for cache in caches)
