"""How each kind of mixer is compared with its plain version.

Where an indexer chooses the keys, the plain version attends to the served choice, since a near-tie may go either way.
The scores and the choice are judged by themselves.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mlaserve.models.hybrid_specs import PooledLatentAttention
from mlaserve.models.specs import MixerSpec, SparseLatentAttention, WindowedAttention
from mlaserve.server.checks import pooled, windowed
from mlaserve.server.checks.deviation import Finding
from mlaserve.server.checks.selection import index_scores, plain_scores, selected_keys, visible_keys, wrong_lists
from mlaserve.server.checks.traced_layer import TracedLayer, differing


def compare_mixer(spec: MixerSpec, layer: TracedLayer, x: Tensor) -> Iterator[Finding]:
    """`x` is its input, as [2, tokens, hidden]."""
    return SELECTING_MIXERS.get(type(spec), _causal)(spec, layer, x)


def _judge_output(layer: TracedLayer, wanted: Tensor) -> Finding:
    return layer.judge("attention", layer.summed("mlp_norm.partial"), wanted)


def _served_scores(layer: TracedLayer, ratio: int) -> Tensor:
    """[ranks, tokens, keys]. A key stands for `ratio` tokens, and is shown with the last of them."""
    query, keys, weights = (layer.copies(f"index.{name}").float() for name in ("query", "key", "weights"))
    return index_scores(query, keys[:, ratio - 1 :: ratio], weights, ratio)


def _causal(spec: MixerSpec, layer: TracedLayer, x: Tensor) -> Iterator[Finding]:
    yield _judge_output(layer, layer.reference.mixer(layer.index, x, visible_keys(x.shape[1], 1, x.device)))


def _sparse(spec: SparseLatentAttention, layer: TracedLayer, x: Tensor) -> Iterator[Finding]:
    reference = layer.reference
    lists = layer.copies("selection")
    seen = selected_keys(layer.copies("slots")[0], lists[0])
    scores = None
    if spec.indexer:
        served = _served_scores(layer, 1)
        wanted = plain_scores(spec.indexer, reference, reference.mixer_name(layer.index), x)
        yield layer.judge("index_scores", served, wanted)
        scores = served[0]
    yield layer.none_wrong("index_selection", wrong_lists(seen, spec.top_k, scores) | differing(lists))
    yield _judge_output(layer, reference.mixer(layer.index, x, seen))


def _pooled(spec: PooledLatentAttention, layer: TracedLayer, x: Tensor) -> Iterator[Finding]:
    reference = layer.reference
    lists = layer.copies("selection")
    seen = selected_keys(layer.copies("slots")[0], lists[0])
    served = _served_scores(layer, spec.block)
    if served.numel():
        wanted = pooled.plain_block_scores(spec, reference, reference.mixer_name(layer.index), x)
        yield layer.judge("index_scores", served, wanted)
    yield layer.none_wrong("index_selection", pooled.wrong_token_lists(spec, seen, served[0]) | differing(lists))
    yield _judge_output(layer, reference.mixer(layer.index, x, seen))


def _windowed(spec: WindowedAttention, layer: TracedLayer, x: Tensor) -> Iterator[Finding]:
    """An entry's slot follows from that of the token that closes it."""
    reference = layer.reference
    assert reference.definition.windowed
    sizes = reference.definition.windowed(layer.index)
    inputs = windowed.Inputs(x, layer.pair("source") if sizes.ratio else None)
    chosen = None
    if spec.selection and x.shape[1] >= sizes.ratio:
        slots = layer.copies("slots")[0, sizes.ratio - 1 :: sizes.ratio] // sizes.ratio
        visible = visible_keys(x.shape[1], sizes.ratio, x.device)
        copies = torch.stack([windowed.listed(lists, slots, visible) for lists in layer.copies("selection")])
        chosen = copies[0]
        wrong = differing(copies)
        scores = None
        if spec.indexer:
            served = _served_scores(layer, sizes.ratio)
            wanted = windowed.plain_entry_scores(reference, layer.index, sizes, inputs)
            yield layer.judge("index_scores", served, wanted)
            scores = served[0]
            if candidates := spec.selection.candidates:
                size = candidates.size
                kept = windowed.listed(layer.copies("index.candidates")[0], slots[::size] // size, visible)
                if candidates.ranks:
                    wrong |= windowed.wrong_candidates(kept, visible, scores, size, candidates.count)
                else:
                    visible &= kept.repeat_interleave(size, 1)[:, : len(slots)]
        yield layer.none_wrong("index_selection", wrong | wrong_lists(chosen, sizes.top_k, scores, visible))
    yield _judge_output(layer, windowed.plain_attention(reference, layer.index, sizes, inputs, chosen))


# Any other mixer sees all earlier tokens.
SELECTING_MIXERS: dict[type[MixerSpec], Callable[[Any, TracedLayer, Tensor], Iterator[Finding]]] = {
    SparseLatentAttention: _sparse,
    PooledLatentAttention: _pooled,
    WindowedAttention: _windowed,
}
