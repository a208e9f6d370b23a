"""The served model against the reference, one operation at a time. Both sides get the served input.

`verify` compares every layer on a sequence of some pages. Every start compares one layer of each kind on a few tokens,
which is what shows that the ranks' parts add up to the checkpoint's model.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from mlaserve.models.hooks import ENDS
from mlaserve.models.specs import Experts, NgramMemory
from mlaserve.models.state import Window
from mlaserve.server.checks.calls import finite_rows
from mlaserve.server.checks.deviation import ROUTER_TOLERANCE, Finding, wrong_selections
from mlaserve.server.checks.drafters import PLAIN_DRAFTERS, DraftLayer
from mlaserve.server.checks.mixers import compare_mixer
from mlaserve.server.checks.ngrams import plain_memory
from mlaserve.server.checks.reference import Definition, Reference
from mlaserve.server.checks.residuals import joined_streams
from mlaserve.server.checks.stage import Stage
from mlaserve.server.checks.stored import StoredWeights
from mlaserve.server.checks.trace import Trace
from mlaserve.server.checks.traced_layer import Scope, TracedLayer, differing
from mlaserve.server.runner.runner import Runner
from mlaserve.server.runner.transfer import upload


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
    if model.config.drafter and model.config.drafter.checkpoint:  # whose layers are plain, whatever the model's
        draft_definition = draft_definition._replace(residual_scale=1.0, clamps_shared=False)
    of_drafter = Reference(model, stored, draft_definition, fp8_cache)
    of_drafter.names = model.config.for_drafter().names
    findings = list[Finding]()
    for index in trace.kept:
        if index >= len(model.layers):
            layer = DraftLayer(index, trace, of_drafter, scope, reference, _whole_layer, _from_mixer)
            findings += PLAIN_DRAFTERS[type(model.config.drafter)](model.config.drafter, layer)
        else:
            findings += (_ends if index == ENDS else _whole_layer)(TracedLayer(index, trace, reference, scope))
        progress(index)
    return findings


def _ends(ends: TracedLayer) -> Iterator[Finding]:
    reference = ends.reference
    yield ends.judge("embedding", ends.summed("embedding"), reference.embed(ends.ids("ids")))
    yield ends.norm("final_norm", ends.config.final_norm, reference.names.final_norm)
    logits = ends.copies("head")
    ids = None
    if ends.scope.logits:
        ids = torch.linspace(0, logits.shape[2] - 1, ends.scope.logits, dtype=torch.float64).long()
        logits = logits[..., ids]
    yield ends.judge("head", logits, reference.head(ends.pair("head.input"), ids), by_position=False)


def _whole_layer(layer: TracedLayer) -> Iterator[Finding]:
    names = layer.reference.names
    spec = layer.config.all_layers()[layer.index]
    if spec.memory:
        yield _memory(spec.memory, layer)
    yield layer.norm("attention_norm", spec.residual, f"{layer.module}.{names.mixer_norm}")
    yield from _from_mixer(layer)


def _from_mixer(layer: TracedLayer) -> Iterator[Finding]:
    reference = layer.reference
    names = reference.names
    spec = layer.config.all_layers()[layer.index]
    x = layer.pair("attention_norm.normed")
    if layer.index in layer.trace.on_proposals:
        yield from _attention_of_proposal(layer, x)
    else:
        yield from compare_mixer(spec.mixer, layer, x)
    yield layer.norm("mlp_norm", spec.residual, f"{layer.module}.{names.feed_forward_norm}")
    x = layer.pair("mlp_norm.normed")
    if isinstance(spec.feed_forward, Experts):
        yield from _experts(layer, x)
    else:
        yield layer.judge("mlp", layer.summed("mlp"), reference.mlp(f"{layer.module}.{names.mlp}", x))


def _attention_of_proposal(layer: TracedLayer, rows: Tensor) -> Iterator[Finding]:
    """Its rows follow the context that the layer remembers. Any past the last position are idle."""
    first = layer.trace.first_row
    count = min(rows.shape[1], layer.trace.runner.limits.max_model_len - 1 - first)
    if count < 1:
        return
    x = torch.cat([layer.pair("context")[:, :first], rows[:, :count]], 1)
    seen = torch.ones(first + count, first + count, dtype=torch.bool, device=x.device).tril()
    assert layer.config.drafter
    seen[first:] |= not layer.config.drafter.causal
    wanted = layer.reference.mixer(layer.index, x, seen)[:, first:]
    yield layer.judge("attention", layer.summed("mlp_norm.partial")[:, :count], wanted)


def _memory(spec: NgramMemory, layer: TracedLayer) -> Finding:
    memory = layer.trace.model.layers[layer.index].memory
    assert memory
    module = f"{layer.module}.{layer.reference.names.memory}"
    streams = joined_streams(spec.streams, layer.served("memory"))
    wanted = plain_memory(spec, memory.hashing, layer.reference, module, layer.copies("memory.ids")[0], streams)
    return layer.judge("memory", layer.copies("attention_norm.given"), wanted)


def _experts(layer: TracedLayer, x: Tensor) -> Iterator[Finding]:
    """The reference uses the served ids, since a near-tie may go either way."""
    reference = layer.reference
    routing = reference.definition.routing(layer.index)
    scores, bias = reference.scores(layer.module, x[0], routing)
    copies = layer.copies("router.ids")[..., : routing.top_k].long()
    table = f"{layer.module}.{reference.names.router_table}"
    if table in reference.weights:
        wrong = (copies[0] != reference.tensor(table)[layer.ids("hashed").clamp(min=0)]).any(1)
    else:
        wrong = wrong_selections(scores, bias, copies[0], routing)
    yield layer.none_wrong("selection", wrong | differing(copies))
    ids = copies[0].clamp(0, scores.shape[1] - 1)
    shares = reference.shares(scores, ids, routing)
    yield layer.judge("router", layer.copies("router")[..., : routing.top_k], shares, ROUTER_TOLERANCE)
    last = slice(-(layer.scope.routed_tokens or len(ids)), None)
    wanted = reference.experts(layer.module, x[:, last], ids[last], shares[last])
    yield layer.judge("experts", layer.summed("mlp")[:, last], wanted)
