"""What each kind of drafter does around its layers, written plainly. Its layers are compared like the model's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlaserve.models.config import DRAFT_PREFIX, Eagle3, ModelConfig, Mtp, PagedDspark, StreamMtp
from mlaserve.models.specs import PreNorm, ResidualSpec
from mlaserve.server.checks.deviation import Finding
from mlaserve.server.checks.reference import Reference

_LOGITS = 256  # evenly spread over the drafter's vocabulary


class DraftLayer(NamedTuple):
    """One of a drafter's layers, in the comparison."""

    number: int
    first_row: int  # the position of a proposal's
    config: ModelConfig
    reference: Reference  # with the drafter's names and settings
    model: Reference  # with the model's
    shown: Callable[[str], Tensor]  # a point of this layer: [ranks, tokens, ...]
    judge: Callable[[str, Tensor, Tensor], Finding]  # (operation, served copies, wanted)
    norm: Callable[[str, ResidualSpec, str], Finding]  # (the residual's point, its spec, its module)
    whole: Callable[[], Iterator[Finding]]  # compares all of the layer
    from_mixer: Callable[[], Iterator[Finding]]  # all but its first residual

    @property
    def module(self) -> str:
        return self.reference.names.layer(self.number)

    def own(self, point: str) -> Tensor:
        """The first rank's."""
        return self.shown(point)[0].float()

    def ids(self, point: str) -> Tensor:
        return self.shown(point)[0].long()


def _pair(x: Tensor) -> Tensor:
    """As the reference's exact and rough input."""
    return x.expand(2, *x.shape)


def _mtp(spec: Mtp, layer: DraftLayer) -> Iterator[Finding]:
    reference = layer.reference
    module = layer.module
    token = reference.norm(f"{module}.enorm", reference.embed(layer.ids("ids")))
    joined = torch.cat([token, reference.norm(f"{module}.hnorm", layer.own("states"))], 1)
    served = layer.shown("attention_norm.partial").float().sum(0, keepdim=True)
    yield layer.judge("draft_input", served, reference.linear(f"{module}.eh_proj", _pair(joined)))
    yield from layer.whole()
    yield layer.norm("draft_norm", spec.layer.residual, f"{module}.{spec.norm}")


def _stream_mtp(spec: StreamMtp, layer: DraftLayer) -> Iterator[Finding]:
    reference = layer.reference
    module = layer.module
    token = reference.norm(f"{module}.enorm", reference.embed(layer.ids("ids")))
    streams = reference.norm(f"{module}.hnorm", _pair(layer.own("states")).unflatten(2, (-1, token.shape[1])))
    from_token = reference.linear(f"{module}.e_proj", _pair(token))
    wanted = reference.linear(f"{module}.h_proj", streams) + from_token[:, :, None]
    yield layer.judge("draft_input", layer.shown("attention_norm.given"), wanted.flatten(2))
    yield from layer.whole()
    yield layer.norm("draft_norm", spec.final_norm, f"{module}.norm")


def _eagle3(spec: Eagle3, layer: DraftLayer) -> Iterator[Finding]:
    reference = layer.reference
    weights = reference.weights
    module = layer.module
    taps = [layer.own(f"context.tap.{index}") for index in range(len(spec.tapped))]
    if spec.norms_taps:
        taps = [reference.norm(name, tap) for name, tap in zip(spec.tap_norms(), taps, strict=True)]
    states = reference.linear(f"{DRAFT_PREFIX}fc", _pair(torch.cat(taps, 1)))
    normed = reference.norm(f"{module}.hidden_norm", states)
    embedder = reference if weights.has_matrix(reference.names.embedding) else layer.model
    embedded = embedder.embed(layer.ids("context.ids")) / embedder.definition.embedding_scale
    x = torch.cat([_pair(reference.norm(f"{module}.input_layernorm", embedded)), normed], 2)
    rows = slice(layer.first_row, layer.first_row + 1)
    yield layer.judge("draft_input", layer.shown("context"), x)
    yield layer.judge("attention_norm", layer.shown("attention_norm.normed"), x[:, rows])
    stream = normed if spec.normed_residual else states
    yield layer.judge("attention_norm", layer.shown("mlp_norm.residual"), stream[:, rows])
    yield from layer.from_mixer()
    yield layer.norm("draft_norm", PreNorm(), f"{DRAFT_PREFIX}norm")

    ids = _some_ids(spec.vocab_size)
    holder = reference if weights.has_matrix(reference.names.head) else layer.model
    wanted = holder.head(layer.own("draft_norm.normed"), ids) / holder.definition.logit_scale
    if spec.vocab_size < layer.config.vocab_size:
        ids = ids + weights.tensor(f"{DRAFT_PREFIX}d2t", ids.device, ids)
    yield layer.judge("draft_head", layer.shown("logits")[..., ids], wanted)


def _paged_dspark(spec: PagedDspark, layer: DraftLayer) -> Iterator[Finding]:
    reference = layer.reference
    names = spec.names(layer.config)
    stage = layer.number - len(layer.config.layers)
    if stage == 0:
        taps = torch.cat([layer.own(f"context.tap.{index}") for index in range(len(spec.tapped))], 1)
        context = reference.norm(names.context_norm, reference.linear(names.context_proj, _pair(taps)))
        yield layer.judge("draft_input", layer.shown("context"), context)
    yield from layer.whole()
    if stage == len(spec.stages) - 1:
        yield layer.norm("draft_norm", spec.final_norm, names.final_norm)
        ids = _some_ids(layer.config.vocab_size)
        embedding, head = (f"{names.markov_head}.{name}" for name in spec.markov_names)
        previous = reference.weights.matrix(embedding, reference.device, layer.ids("previous").cpu())
        bias = previous @ reference.weights.matrix(head, reference.device, ids).T
        first = layer.model.head(layer.own("draft_norm.normed")[:1], ids)
        yield layer.judge("draft_head", layer.shown("logits")[..., ids], first + bias)


def _some_ids(vocab_size: int) -> Tensor:
    return torch.linspace(0, vocab_size - 1, min(_LOGITS, vocab_size), dtype=torch.float64).long()


# For each drafter's spec: (the spec, one of its layers) to the findings there. Of any other, only weights are compared.
PLAIN_DRAFTERS: dict[type, Callable[[Any, DraftLayer], Iterator[Finding]]] = {
    Mtp: _mtp,
    StreamMtp: _stream_mtp,
    Eagle3: _eagle3,
    PagedDspark: _paged_dspark,
}
