"""One sequence through the served model, with what every part of every layer made of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mlaserve.server.ipc.messages import Sampling
from mlaserve.server.ipc.wire import CLEAR, SAMPLE, Admit, Chunk, Copy, Plan, ReplicaPlan
from mlaserve.server.runner.copies import run_copies
from mlaserve.server.runner.runner import Runner

_CPU_TOKENS = 256  # of the largest step
_BY_SAMPLE = ("head.input", "head")  # points with a row for each sample, not for each token
_ROUTED = ("router.ids", "router")  # points for the tokens that a rank routes


class Trace:
    """Create on every rank. The ranks of a tensor-parallel group take turns to keep one of `layers`, on the host.

    `records[layer, point]`, for each point that the model's parts show, is [ranks of the group, tokens, ...], holding
    either partial sums or copies. The sequence is as much of `prompt` as fits, then a few decoded tokens. If
    `crowded`, its first chunk ends a step of the largest size.

    Of the layers in `on_proposals`, only the context is kept by token. Their other points are those of the first pass
    after the prompt.
    """

    def __init__(self, runner: Runner, layers: Sequence[int], prompt: np.ndarray, crowded: bool) -> None:
        self.runner = runner
        self.model = runner.model
        self.tp = runner.model.mesh.tp
        self.kept = layers[self.tp.index :: self.tp.size]
        self.kinds: list[str] = []  # for each token, the kind of step that computed it
        drafter = self.model.config.drafter
        self.on_proposals = [layer.index for layer in self.model.draft_layers if drafter and not drafter.runs_on_steps]
        self._layers = layers
        self._parts: dict[tuple[int, str], list[Tensor]] = defaultdict(list)
        self._seen: set[tuple[int, str]] = set()  # in this step, where the draft layer may run several times
        self._span = slice(0)  # the sequence's place among the step's tokens
        self._decoding = False
        with torch.inference_mode(), self.model.hooks.watching(self._record):
            for kind, plan in self._steps(prompt, crowded):
                self._run(kind, plan)
        prompt_tokens = sum(kind.startswith("prefill") for kind in self.kinds)
        self.first_row = prompt_tokens - (drafter.lookahead() if drafter else 0)  # the position of that pass
        self.records = {key: torch.cat(parts, 1) for key, parts in self._parts.items()}

    def _record(self, layer: int, point: str, tensor: Tensor) -> None:
        if layer not in self._layers or (layer, point) in self._seen:
            return
        self._seen.add((layer, point))
        of_rows = layer in self.on_proposals and not point.startswith("context")
        if of_rows and self._decoding:
            return
        if tensor.element_size() == 1:  # no collective takes FP8
            tensor = tensor.float()
        if point in _ROUTED:
            tensor = self._of_own_replica(tensor)
        everyone = self.tp.all_gather(tensor[None] if of_rows or point in _BY_SAMPLE else tensor[None, self._span])
        if layer in self.kept:
            self._parts[layer, point].append(everyone.to("cpu", copy=True))

    def _of_own_replica(self, routed: Tensor) -> Tensor:
        """Under all-to-all a rank routes a section of its replica's tokens, and otherwise those of all replicas."""
        mesh = self.model.mesh
        if mesh.layout.all_to_all and mesh.world.size > 1:
            return self.tp.all_gather(routed)
        return routed.chunk(mesh.dp.size)[mesh.dp.index]

    def _run(self, kind: str, own: ReplicaPlan) -> None:
        runner = self.runner
        replicas = self.model.mesh.dp.size
        tokens = sum(chunk.size for chunk in own.chunks) or runner.decode_len
        sequences = int(not own.chunks or own.chunks[-1].following == SAMPLE)
        plan = Plan([own] * replicas, [tokens] * replicas, [sequences] * replicas, None)
        run_copies(own.copies, runner.pools, self.model.device)
        runner.table.apply(own)
        inputs = runner.inputs(plan)
        start, count = (inputs.offsets[-1], own.chunks[-1].size) if own.chunks else (0, tokens)
        self._span = slice(start, start + count)
        self._seen = set()
        self._decoding = not own.chunks
        self.kinds += [f"{kind} in a step of {tokens} tokens"] * count
        runner.step(inputs)

    def _steps(self, prompt: np.ndarray, crowded: bool) -> Iterator[tuple[str, ReplicaPlan]]:
        """A first chunk, a long and a short one with context, then decoding, in the last places of the pools."""
        runner = self.runner
        limits = self.runner.limits
        page = self.runner.config.page_size
        decodes = min(max(3 // runner.decode_len, 1) if crowded else 1, (limits.max_model_len - 2) // runner.decode_len)
        length = max(min(len(prompt), limits.max_model_len - 1 - decodes * runner.decode_len), 1)
        count = -(-min(length + (decodes + 1) * runner.decode_len, limits.max_model_len) // page)
        pages = [(0, index, limits.pages - 1 - index) for index in range(count)]
        cuts = {0, min(page + 6, length // 3 + 6, length), max(length - 15, 0), length}
        cuts |= set(range(0, length, limits.max_tokens))
        sampling = Sampling(max_tokens=limits.max_model_len - length, temperature=0.0)
        slot = max(limits.state_slots - 1, 0)
        for start, stop in pairwise(sorted(cuts)):
            plan = ReplicaPlan(chunks=[])
            if start == 0:
                plan.admits = [Admit(0, length, sampling, 0, b"", slot)]
                plan.copies = [Copy("state_slots", CLEAR, slot)] if limits.state_slots else []
                plan.pages = np.array(pages, np.int32).tobytes()
                if crowded and limits.max_seqs > 1 and limits.pages > count and limits.state_slots != 1:
                    plan.chunks += self._filler(prompt, stop)
            following = SAMPLE if stop == length else int(prompt[stop])
            plan.chunks.append(Chunk(0, start, prompt[start:stop].tobytes(), following))
            yield "prefill", plan
        for _ in range(decodes):
            yield "decode", ReplicaPlan(np.zeros(1, np.int32).tobytes())

    def _filler(self, prompt: np.ndarray, spare: int) -> list[Chunk]:
        """Chunks that fill a step but for `spare` tokens. All of them share one row, page 0 and state slot 0."""
        limits = self.runner.limits
        most = limits.max_tokens if self.model.device.type == "cuda" else min(limits.max_tokens, _CPU_TOKENS)
        tokens = np.resize(prompt[::-1], max(most - spare, 0))
        size = limits.max_model_len - 1
        return [Chunk(1, 0, tokens[at : at + size].tobytes(), 0) for at in range(0, len(tokens), size)]
