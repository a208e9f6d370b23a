"""What each kind of drafter does around its layers, written plainly. Its layers are compared like the model's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlaserve.models.config import DRAFT_PREFIX, Eagle3, Mtp, PagedDspark, StreamMtp
from mlaserve.models.specs import PreNorm
from mlaserve.server.checks.deviation import Finding
from mlaserve.server.checks.reference import Reference
from mlaserve.server.checks.traced_layer import TracedLayer

_LOGITS = 256  # evenly spread over the drafter's vocabulary


@dataclass(frozen=True)
class DraftLayer(TracedLayer):
    """Its `reference` has the drafter's names and settings."""

    model: Reference  # with the model's
    whole: Callable[[TracedLayer], Iterator[Finding]]  # compares all of a layer
    from_mixer: Callable[[TracedLayer], Iterator[Finding]]  # all but its first residual


def _pair(x: Tensor) -> Tensor:
    """As the reference's exact and rough input."""
    return x.expand(2, *x.shape)


def _mtp(spec: Mtp, layer: DraftLayer) -> Iterator[Finding]:
    reference = layer.reference
    module = layer.module
    token = reference.norm(f"{module}.enorm", reference.embed(layer.ids("ids")))
    joined = torch.cat([token, reference.norm(f"{module}.hnorm", layer.own("states"))], 1)
    served = layer.summed("attention_norm.partial")
    yield layer.judge("draft_input", served, reference.linear(f"{module}.eh_proj", _pair(joined)))
    yield from layer.whole(layer)
    yield layer.norm("draft_norm", spec.layer.residual, f"{module}.{spec.norm}")


def _stream_mtp(spec: StreamMtp, layer: DraftLayer) -> Iterator[Finding]:
    reference = layer.reference
    module = layer.module
    token = reference.norm(f"{module}.enorm", reference.embed(layer.ids("ids")))
    streams = reference.norm(f"{module}.hnorm", layer.pair("states").unflatten(2, (-1, token.shape[1])))
    from_token = reference.linear(f"{module}.e_proj", _pair(token))
    wanted = reference.linear(f"{module}.h_proj", streams) + from_token[:, :, None]
    yield layer.judge("draft_input", layer.copies("attention_norm.given"), wanted.flatten(2))
    yield from layer.whole(layer)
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
    rows = slice(layer.trace.first_row, layer.trace.first_row + 1)
    yield layer.judge("draft_input", layer.copies("context"), x)
    yield layer.judge("attention_norm", layer.copies("attention_norm.normed"), x[:, rows])
    stream = normed if spec.normed_residual else states
    yield layer.judge("attention_norm", layer.copies("mlp_norm.residual"), stream[:, rows])
    yield from layer.from_mixer(layer)
    yield layer.norm("draft_norm", PreNorm(), f"{DRAFT_PREFIX}norm")

    ids = _some_ids(spec.vocab_size)
    holder = reference if weights.has_matrix(reference.names.head) else layer.model
    wanted = holder.head(layer.own("draft_norm.normed"), ids) / holder.definition.logit_scale
    if spec.vocab_size < layer.config.vocab_size:
        ids = ids + weights.tensor(f"{DRAFT_PREFIX}d2t", ids.device, ids)
    yield layer.judge("draft_head", layer.copies("logits")[..., ids], wanted)


def _paged_dspark(spec: PagedDspark, layer: DraftLayer) -> Iterator[Finding]:
    reference = layer.reference
    names = spec.names(layer.config)
    stage = layer.index - len(layer.config.layers)
    if stage == 0:
        taps = torch.cat([layer.own(f"context.tap.{index}") for index in range(len(spec.tapped))], 1)
        context = reference.norm(names.context_norm, reference.linear(names.context_proj, _pair(taps)))
        yield layer.judge("draft_input", layer.copies("context"), context)
    yield from layer.whole(layer)
    if stage == len(spec.stages) - 1:
        yield layer.norm("draft_norm", spec.final_norm, names.final_norm)
        ids = _some_ids(layer.config.vocab_size)
        embedding, head = (f"{names.markov_head}.{name}" for name in spec.markov_names)
        previous = reference.weights.matrix(embedding, reference.device, layer.ids("previous").cpu())
        bias = previous @ reference.weights.matrix(head, reference.device, ids).T
        first = layer.model.head(layer.own("draft_norm.normed")[:1], ids)
        yield layer.judge("draft_head", layer.copies("logits")[..., ids], first + bias)


def _some_ids(vocab_size: int) -> Tensor:
    return torch.linspace(0, vocab_size - 1, min(_LOGITS, vocab_size), dtype=torch.float64).long()


# For each drafter's spec: (the spec, one of its layers) to the findings there. Of any other, only weights are compared.
PLAIN_DRAFTERS: dict[type, Callable[[Any, DraftLayer], Iterator[Finding]]] = {
    Mtp: _mtp,
    StreamMtp: _stream_mtp,
    Eagle3: _eagle3,
    PagedDspark: _paged_dspark,
}
