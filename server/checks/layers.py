"""The served model against the reference, one operation at a time. Both sides get the served input.

`verify` compares every layer on a sequence of some pages. Every start compares one layer of each kind on a few tokens,
which is what shows that the ranks' parts add up to the checkpoint's model.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlaserve.models.hooks import ENDS
from mlaserve.models.hybrid_specs import PooledLatentAttention
from mlaserve.models.specs import (
    Experts,
    MixerSpec,
    NgramMemory,
    ResidualSpec,
    SparseLatentAttention,
    WindowedAttention,
)
from mlaserve.models.state import Window
from mlaserve.server.checks import pooled, windowed
from mlaserve.server.checks.calls import finite_rows
from mlaserve.server.checks.deviation import (
    ROUTER_TOLERANCE,
    Deviation,
    Finding,
    exactly,
    rounding_tolerance,
    row_errors,
    wrong_selections,
)
from mlaserve.server.checks.drafters import PLAIN_DRAFTERS, DraftLayer
from mlaserve.server.checks.ngrams import plain_memory
from mlaserve.server.checks.reference import Definition, Reference
from mlaserve.server.checks.residuals import PLAIN_RESIDUALS, Points, joined_streams
from mlaserve.server.checks.selection import index_scores, plain_scores, selected_keys, wrong_lists
from mlaserve.server.checks.stage import Stage
from mlaserve.server.checks.stored import StoredWeights
from mlaserve.server.checks.trace import Trace
from mlaserve.server.runner.runner import Runner
from mlaserve.server.runner.transfer import upload

_HEADROOM = 3  # times the error of the reference's own rough copy
_GAIN_TOLERANCE = 0.02


class Scope(NamedTuple):
    """How much is compared."""

    every_layer: bool
    prompt_tokens: int
    routed_tokens: int | None  # the last ones, whose experts are read from the checkpoint; None: all
    logits: int | None  # evenly spread over the vocabulary; None: all
    least_tolerance: float


def full_scope(page_size: int) -> Scope:
    return Scope(True, page_size + 161, routed_tokens=None, logits=None, least_tolerance=0.0)


# The noise of so few tokens is a rough guide to what to expect, and a fault of this kind is never slight.
START_SCOPE = Scope(False, 10, routed_tokens=4, logits=256, least_tolerance=0.02)


@torch.inference_mode()
def trace_layers(runner: Runner, scope: Scope) -> Trace:
    """Call on every rank. Each data-parallel replica has tokens of its own."""
    model = runner.model
    draft_layers = model.draft_layers if type(model.config.drafter) in PLAIN_DRAFTERS else []
    layers = [layer.index for layer in (model.layers if scope.every_layer else model.distinct_layers()) + draft_layers]
    windows = [state.tokens for state in runner.state_layout.owned() if isinstance(state, Window)]
    tokens = scope.prompt_tokens + max(windows, default=0)  # so that each window fills, and then slides
    ids = np.random.default_rng(runner.replica).integers(model.config.vocab_size, size=tokens)
    embedded = model.mesh.tp.all_reduce(model.vocabulary.embed(upload([ids], model.device)[0]))
    sound = finite_rows(embedded).cpu().numpy()
    ids[~sound] = ids[sound.argmax()]  # a token whose embedding is stored as NaN is the sentinel's business
    trace = Trace(runner, [*layers, ENDS], ids.astype(np.int32), crowded=scope.every_layer)
    Stage(runner).clear()
    return trace


@torch.inference_mode()
def compare_layers(
    trace: Trace,
    stored: StoredWeights,
    definition: Definition,
    draft_definition: Definition,
    scope: Scope,
    progress: Callable[[int], None],
) -> list[Finding]:
    """This rank's share of the findings. `progress` is told each layer that is done."""
    model = trace.model
    fp8_cache = trace.runner.config.kv_cache_dtype == "fp8"
    reference = Reference(model, stored, definition, fp8_cache)
    comparison = _Comparison(trace, reference, scope)
    if model.config.drafter and model.config.drafter.checkpoint:  # whose layers are plain, whatever the model's
        draft_definition = draft_definition._replace(residual_scale=1.0, clamps_shared=False)
    of_drafter = _Comparison(trace, Reference(model, stored, draft_definition, fp8_cache), scope)
    of_drafter.reference.names = model.config.for_drafter().names
    findings = list[Finding]()
    for layer in trace.kept:
        if layer >= len(model.layers):
            findings += of_drafter.draft_layer(layer, reference)
        else:
            findings += comparison.ends() if layer == ENDS else comparison.layer(layer)
        progress(layer)
    return findings


class _Comparison:
    def __init__(self, trace: Trace, reference: Reference, scope: Scope) -> None:
        self.trace = trace
        self.reference = reference
        self.scope = scope
        self.config = trace.model.config
        self.at = ENDS  # the layer in hand

    def ends(self) -> Iterator[Finding]:
        self.at = ENDS
        reference = self.reference
        yield self._judge("embedding", self._sum("embedding"), reference.embed(self._copies("ids")[0].long()))
        yield self._norm("final_norm", self.config.final_norm, reference.names.final_norm)
        logits = self._copies("head")
        ids = None
        if self.scope.logits:
            ids = torch.linspace(0, logits.shape[2] - 1, self.scope.logits, dtype=torch.float64).long()
            logits = logits[..., ids]
        yield self._judge("head", logits, reference.head(self._pair("head.input"), ids), by_position=False)

    def draft_layer(self, index: int, model: Reference) -> Iterator[Finding]:
        self.at = index
        parts = self._copies, self._judge, self._norm, partial(self.layer, index), self._from_mixer
        layer = DraftLayer(index, self.trace.first_row, self.config, self.reference, model, *parts)
        return PLAIN_DRAFTERS[type(self.config.drafter)](self.config.drafter, layer)

    def layer(self, index: int) -> Iterator[Finding]:
        self.at = index
        names = self.reference.names
        name = names.layer(index)
        spec = self.config.all_layers()[index]
        if spec.memory:
            yield self._memory(spec.memory, f"{name}.{names.memory}")
        yield self._norm("attention_norm", spec.residual, f"{name}.{names.mixer_norm}")
        yield from self._from_mixer()

    def _from_mixer(self) -> Iterator[Finding]:
        reference = self.reference
        names = reference.names
        name = names.layer(self.at)
        spec = self.config.all_layers()[self.at]
        x = self._pair("attention_norm.normed")
        if self.at in self.trace.on_proposals:
            yield from self._attention_from_rows(x)
        elif isinstance(spec.mixer, WindowedAttention):
            yield from self._windowed(spec.mixer, x)
        else:
            yield from self._attention(spec.mixer, x)
        yield self._norm("mlp_norm", spec.residual, f"{name}.{names.feed_forward_norm}")
        x = self._pair("mlp_norm.normed")
        if isinstance(spec.feed_forward, Experts):
            yield from self._experts(name, x)
        else:
            yield self._judge("mlp", self._sum("mlp"), reference.mlp(f"{name}.{names.mlp}", x))

    def _attention_from_rows(self, rows: Tensor) -> Iterator[Finding]:
        """A proposal's, which follow the context that the layer remembers. Any past the last position are idle."""
        first = self.trace.first_row
        count = min(rows.shape[1], self.trace.runner.limits.max_model_len - 1 - first)
        if count < 1:
            return
        x = torch.cat([self._pair("context")[:, :first], rows[:, :count]], 1)
        seen = torch.ones(first + count, first + count, dtype=torch.bool, device=x.device).tril()
        assert self.config.drafter
        seen[first:] |= not self.config.drafter.causal
        wanted = self.reference.mixer(self.at, x, seen)[:, first:]
        yield self._judge("attention", self._sum("mlp_norm.partial")[:, :count], wanted)

    def _attention(self, spec: MixerSpec, x: Tensor) -> Iterator[Finding]:
        seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        if isinstance(spec, SparseLatentAttention):  # the served choice, since a near-tie may go either way
            seen = selected_keys(self._copies("slots")[0], self._copies("selection")[0])
            module = self.reference.mixer_name(self.at)
            if isinstance(spec, PooledLatentAttention):
                yield from self._pooled_selection(spec, module, x, seen)
            else:
                yield from self._selection(spec, module, x, seen)
        yield self._judge("attention", self._sum("mlp_norm.partial"), self.reference.mixer(self.at, x, seen))

    def _windowed(self, spec: WindowedAttention, x: Tensor) -> Iterator[Finding]:
        """Again with the served choice. An entry's slot follows from that of the token that closes it."""
        reference = self.reference
        assert reference.definition.windowed
        layer = reference.definition.windowed(self.at)
        inputs = windowed.Inputs(x, self._pair("source") if layer.ratio else None)
        chosen = None
        if spec.selection and x.shape[1] >= layer.ratio:
            closing = slice(layer.ratio - 1, None, layer.ratio)
            slots = self._copies("slots")[0, closing] // layer.ratio
            visible = windowed.visible_entries(x.shape[1], layer.ratio, x.device)
            copies = torch.stack([windowed.listed(lists, slots, visible) for lists in self._copies("selection")])
            chosen = copies[0]
            wrong = _differing(copies)
            scores = None
            if spec.indexer:
                query, keys, weights = (self._copies(f"index.{name}").float() for name in ("query", "key", "weights"))
                served = windowed.entry_scores(query, keys[:, closing], weights, layer.ratio)
                yield self._judge(
                    "index_scores", served, windowed.plain_entry_scores(reference, self.at, layer, inputs)
                )
                scores = served[0]
                if candidates := spec.selection.candidates:
                    size = candidates.size
                    kept = windowed.listed(self._copies("index.candidates")[0], slots[::size] // size, visible)
                    if candidates.ranks:
                        wrong |= windowed.wrong_candidates(kept, visible, scores, size, candidates.count)
                    else:
                        visible &= kept.repeat_interleave(size, 1)[:, : len(slots)]
            yield self._none_wrong("index_selection", wrong | wrong_lists(chosen, layer.top_k, scores, visible))
        wanted = windowed.plain_attention(reference, self.at, layer, inputs, chosen)
        yield self._judge("attention", self._sum("mlp_norm.partial"), wanted)

    def _memory(self, spec: NgramMemory, module: str) -> Finding:
        memory = self.trace.model.layers[self.at].memory
        assert memory
        streams = joined_streams(spec.streams, self._served("memory"))
        wanted = plain_memory(spec, memory.hashing, self.reference, module, self._copies("memory.ids")[0], streams)
        return self._judge("memory", self._copies("attention_norm.given"), wanted)

    def _selection(self, spec: SparseLatentAttention, module: str, x: Tensor, seen: Tensor) -> Iterator[Finding]:
        scores = None
        if spec.indexer:
            copies = index_scores(*(self._copies(f"index.{name}").float() for name in ("query", "key", "weights")))
            yield self._judge("index_scores", copies, plain_scores(spec.indexer, self.reference, module, x))
            scores = copies[0]
        lists = self._copies("selection")
        yield self._none_wrong("index_selection", wrong_lists(seen, spec.top_k, scores) | _differing(lists))

    def _pooled_selection(self, spec: PooledLatentAttention, module: str, x: Tensor, seen: Tensor) -> Iterator[Finding]:
        query, keys, weights = (self._copies(f"index.{name}").float() for name in ("query", "key", "weights"))
        copies = pooled.block_scores(query, keys[:, spec.block - 1 :: spec.block], weights, spec.block)
        if copies.numel():
            yield self._judge("index_scores", copies, pooled.plain_block_scores(spec, self.reference, module, x))
        wrong = pooled.wrong_token_lists(spec, seen, copies[0])
        yield self._none_wrong("index_selection", wrong | _differing(self._copies("selection")))

    def _none_wrong(self, operation: str, wrong: Tensor) -> Finding:
        where = self._place(int(wrong.int().argmax())) if wrong.any() else "all positions"
        return Finding(operation, where, exactly(not wrong.any()), self.at)

    def _experts(self, name: str, x: Tensor) -> Iterator[Finding]:
        """The reference uses the served ids, since a near-tie may go either way."""
        reference = self.reference
        routing = self.reference.definition.routing(self.at)
        scores, bias = reference.scores(name, x[0], routing)
        copies = self._copies("router.ids")[..., : routing.top_k].long()
        table = f"{name}.{reference.names.router_table}"
        if table in reference.weights:
            wrong = (copies[0] != reference.tensor(table)[self._copies("hashed")[0].clamp(min=0)]).any(1)
        else:
            wrong = wrong_selections(scores, bias, copies[0], routing)
        yield self._none_wrong("selection", wrong | _differing(copies))
        ids = copies[0].clamp(0, scores.shape[1] - 1)
        shares = reference.shares(scores, ids, routing)
        yield self._judge("router", self._copies("router")[..., : routing.top_k], shares, ROUTER_TOLERANCE)
        last = slice(-(self.scope.routed_tokens or len(ids)), None)
        wanted = reference.experts(name, x[:, last], ids[last], shares[last])
        yield self._judge("experts", self._sum("mlp")[:, last], wanted)

    def _copies(self, name: str) -> Tensor:
        """[ranks, tokens, ...]: what each rank showed."""
        return self.trace.records[self.at, name].to(self.reference.device)

    def _own(self, name: str) -> Tensor:
        """[tokens, ...]: the first rank's."""
        return self._copies(name)[0].float()

    def _pair(self, name: str) -> Tensor:
        """[2, tokens, ...]: as the reference's exact and rough input."""
        return self._own(name).expand(2, -1, -1)

    def _sum(self, name: str) -> Tensor:
        """[1, tokens, ...]: of the ranks' partial sums."""
        return self._copies(name).float().sum(0, keepdim=True)

    def _served(self, name: str) -> Points:
        """All that one part showed."""
        shown = (point for layer, point in self.trace.records if layer == self.at and point.startswith(f"{name}."))
        served = {point.removeprefix(f"{name}."): self._own(point) for point in shown}
        if "partial" in served:
            served["partial"] = self._sum(f"{name}.partial")[0]
        return served

    def _norm(self, name: str, spec: ResidualSpec, module: str) -> Finding:
        """With the all-reduce and the addition to the stream that come before it."""
        wanted = PLAIN_RESIDUALS[type(spec)](spec, self.reference, module, self._served(name))
        findings = (self._judge(name, self._copies(f"{name}.{point}"), value) for point, value in wanted.items())
        return max(findings, key=lambda finding: finding.deviation.share)

    def _judge(
        self, operation: str, copies: Tensor, wanted: Tensor, tolerance: float | None = None, by_position: bool = True
    ) -> Finding:
        """The worst token shows a local fault, their mean a slight one, and the gain a wrong scale amid much noise.

        `copies` is [copies, tokens, width], of the sequence's last tokens. `wanted` is [tokens, width], or an exact
        and a rough one of those.
        """
        exact, rough = wanted if wanted.ndim == 3 else (wanted, wanted)
        layer = None if self.at == ENDS else self.at
        tolerance = tolerance or max(rounding_tolerance(self.reference.dtype) / 2, self.scope.least_tolerance)
        if not exact.isfinite().all():
            return Finding(operation, "the reference is not finite either", Deviation(math.nan, tolerance), layer)
        errors = torch.stack([row_errors(copy, exact) for copy in copies]).amax(0)
        noise = row_errors(rough, exact).nan_to_num(posinf=0.0)
        deviations = [Deviation(float(errors.mean()), tolerance + _HEADROOM * float(noise.mean()))]
        if self.scope.every_layer:  # a few tokens are too few for these two
            deviations.append(Deviation(float(errors.max()), tolerance + _HEADROOM * float(noise.max())))
            spread = _HEADROOM * float(noise.mean()) / math.sqrt(len(exact))
            deviations.append(Deviation(abs(_gain(copies[0], exact) - _gain(rough, exact)), _GAIN_TOLERANCE + spread))
        position = len(self.trace.kinds) - len(errors) + int(errors.argmax())
        if self.at in self.trace.on_proposals:
            place = "the drafts after the prompt"
        else:
            place = self._place(position) if by_position else "sampled positions"
        return Finding(operation, place, max(deviations, key=lambda deviation: deviation.share), layer)

    def _place(self, position: int) -> str:
        return f"worst at position {position}, {self.trace.kinds[position]}"


def _differing(copies: Tensor) -> Tensor:
    """bool [tokens]: whether the ranks disagree."""
    return (copies != copies[0]).any(2).any(0)


def _gain(got: Tensor, wanted: Tensor) -> float:
    """The mean over the rows of how much of `wanted` is in `got`. Rounding noise hardly moves it."""
    along = (got.float() * wanted).sum(-1) / wanted.square().sum(-1).clamp(min=1e-30)
    return float(along.nan_to_num(0.0, 0.0, 0.0).mean())
