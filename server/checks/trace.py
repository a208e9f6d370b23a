"""One sequence through the served model, with what every part of every layer made of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlaserve.models.layers.moe import Moe
from mlaserve.models.model import Layer
from mlaserve.server.checks.standin import replaced
from mlaserve.server.ipc.messages import Sampling
from mlaserve.server.ipc.wire import SAMPLE, Admit, Chunk, Plan, ReplicaPlan
from mlaserve.server.runner.runner import Runner

ENDS = -1  # as a layer: the embedding, the final norm and the head
_CPU_TOKENS = 256  # of the largest step


class _Tap:
    """Passes for `part`, and shows `watch` the result and the arguments of each call."""

    def __init__(self, part: Any, watch: Callable[..., None]) -> None:
        self._part = part
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __call__(self, *arguments: Any) -> Any:
        result = self._part(*arguments)
        self._watch(result, *arguments)
        return result


class Trace:
    """Create on every rank. The ranks of a tensor-parallel group take turns to keep one of `layers`, on the host.

    `records[layer, name]` is [ranks of the group, tokens, ...], holding either partial sums or copies. The draft layer
    follows the last one. The sequence is as much of `prompt` as fits, then a few decoded tokens. If `crowded`, its
    first chunk ends a step of the largest size.
    """

    def __init__(self, runner: Runner, layers: Sequence[int], prompt: np.ndarray, crowded: bool) -> None:
        self.runner = runner
        self.model = runner.model
        self.tp = runner.model.mesh.tp
        self.kept = layers[self.tp.index :: self.tp.size]
        self.kinds: list[str] = []  # for each token, the kind of step that computed it
        self._layers = layers
        self._parts: dict[tuple[int, str], list[Tensor]] = defaultdict(list)
        self._seen: set[tuple[int, str]] = set()  # in this step, where the draft layer may run several times
        self._span = slice(0)  # the sequence's place among the step's tokens
        with torch.inference_mode(), ExitStack() as self._taps:
            self._tap_model()
            for kind, plan in self._steps(prompt, crowded):
                self._run(kind, plan)
        self.records = {key: torch.cat(parts, 1) for key, parts in self._parts.items()}

    def _record(self, layer: int, name: str, tensor: Tensor, span: slice | None = None) -> None:
        if (layer, name) not in self._seen:
            self._seen.add((layer, name))
            everyone = self.tp.all_gather(tensor[None, span or self._span])
            if layer in self.kept:
                self._parts[layer, name].append(everyone.to("cpu", copy=True))

    def _tap(self, owner: object, name: str, watch: Callable[..., None]) -> None:
        self._taps.enter_context(replaced(owner, **{name: _Tap(getattr(owner, name), watch)}))

    def _tap_norm(self, owner: object, attribute: str, layer: int, name: str) -> None:
        """With the partial sum and the stream that went in."""
        part = getattr(owner, attribute)

        def call(partial: Tensor, residual: Tensor | None, *rest: Any) -> Any:
            self._record(layer, f"{name}.partial", partial)  # before the all-reduce overwrites it
            if residual is not None:
                self._record(layer, f"{name}.residual", residual)
            normed, stream = result = part(partial, residual, *rest)
            self._record(layer, name, normed.values)
            self._record(layer, f"{name}.stream", stream)
            return result

        self._taps.enter_context(replaced(owner, **{attribute: call}))

    def _tap_model(self) -> None:
        model = self.model
        last = len(self.model.layers)

        def embedded(out: Tensor, ids: Tensor) -> None:
            self._record(last if (ENDS, "ids") in self._seen else ENDS, "ids", ids)
            self._record(ENDS, "embedding", out)

        def scored(logits: Tensor, hidden: Tensor) -> None:
            self._record(ENDS, "head.input", hidden, slice(None))
            self._record(ENDS, "head", logits, slice(None))

        self._tap(model.vocabulary, "embed", embedded)
        self._tap(model.vocabulary, "logits", scored)
        self._tap_norm(model, "norm", ENDS, "final_norm")
        for index, layer in enumerate(model.layers):
            if index in self._layers:
                self._tap_layer(index, layer)
        if draft := model.draft:
            self._tap_layer(last, draft.layer)
            self._tap_norm(draft, "norm", last, "draft_norm")
            self._tap(model, "draft", lambda _, states, *rest: self._record(last, "states", states))

    def _tap_layer(self, index: int, layer: Layer) -> None:
        def routed(result: tuple[Tensor, Tensor], *_: Any) -> None:
            mesh = self.model.mesh
            for name, tensor in zip(("router.ids", "router"), result, strict=True):
                if (index, name) not in self._seen:  # a rank routes a section of its group's tokens, or all groups'
                    exchanged = mesh.layout.all_to_all and mesh.world.size > 1
                    own = self.tp.all_gather(tensor) if exchanged else tensor.chunk(mesh.dp.size)[mesh.dp.index]
                    self._record(index, name, own)

        if isinstance(layer.mlp, Moe):
            self._tap(layer.mlp, "route", routed)
        self._tap(layer, "mlp", lambda out, *_: self._record(index, "mlp", out))
        for name in ("attention_norm", "mlp_norm"):
            self._tap_norm(layer, name, index, name)

    def _run(self, kind: str, own: ReplicaPlan) -> None:
        runner = self.runner
        groups = self.model.mesh.dp.size
        tokens = sum(chunk.size for chunk in own.chunks) or runner.decode_len
        sequences = int(not own.chunks or own.chunks[-1].following == SAMPLE)
        plan = Plan([own] * groups, [tokens] * groups, [sequences] * groups, None)
        runner.table.apply(own)
        inputs = runner.inputs(plan)
        start, count = (inputs.offsets[-1], own.chunks[-1].size) if own.chunks else (0, tokens)
        self._span = slice(start, start + count)
        self._seen = set()
        self.kinds += [f"{kind} in a step of {tokens} tokens"] * count
        runner.step(inputs)

    def _steps(self, prompt: np.ndarray, crowded: bool) -> Iterator[tuple[str, ReplicaPlan]]:
        """A first chunk, a long and a short one with context, then decoding. The sequence has the pool's last pages."""
        runner = self.runner
        limits = self.runner.limits
        page = self.runner.config.block_size
        decodes = min(max(3 // runner.decode_len, 1) if crowded else 1, (limits.max_model_len - 2) // runner.decode_len)
        length = max(min(len(prompt), limits.max_model_len - 1 - decodes * runner.decode_len), 1)
        count = -(-min(length + (decodes + 1) * runner.decode_len, limits.max_model_len) // page)
        pages = [(0, index, limits.pages - 1 - index) for index in range(count)]
        cuts = {0, min(page + 6, length // 3 + 6, length), max(length - 15, 0), length}
        cuts |= set(range(0, length, limits.max_tokens))
        sampling = Sampling(max_tokens=limits.max_model_len - length, temperature=0.0)
        for start, stop in pairwise(sorted(cuts)):
            plan = ReplicaPlan(chunks=[])
            if start == 0:
                plan.admits = [Admit(0, length, sampling, 0, b"")]
                plan.pages = np.array(pages, np.int32).tobytes()
                if crowded and limits.max_seqs > 1 and limits.pages > count:
                    plan.chunks += self._filler(prompt, stop)
            following = SAMPLE if stop == length else int(prompt[stop])
            plan.chunks.append(Chunk(0, start, prompt[start:stop].tobytes(), following))
            yield "prefill", plan
        for _ in range(decodes):
            yield "decode", ReplicaPlan(np.zeros(1, np.int32).tobytes())

    def _filler(self, prompt: np.ndarray, spare: int) -> list[Chunk]:
        """Chunks that fill a step but for `spare` tokens. All of them share one row and page 0."""
        limits = self.runner.limits
        most = limits.max_tokens if self.model.device.type == "cuda" else min(limits.max_tokens, _CPU_TOKENS)
        tokens = np.resize(prompt[::-1], max(most - spare, 0))
        size = limits.max_model_len - 1
        return [Chunk(1, 0, tokens[at : at + size].tobytes(), 0) for at in range(0, len(tokens), size)]
