"""Steps as CUDA or HIP graphs: one for each bucket of decode rows, and one for each bucket of a short mixed step."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mlaserve.models.model import Model
from mlaserve.server.ipc.wire import GRAPH_CHUNKS, GraphShape, Limits
from mlaserve.server.runner.inputs import StepInputs
from mlaserve.server.runner.step import StepFunction, StepOutputs

T = TypeVar("T")

# Past the last, the device takes longer over a step than the host takes to launch it.
_TOKEN_BUCKETS = (64, 128, 256, 384, 512, 768, 1024, 1280, 1536)


def graph_shapes(limits: Limits) -> list[GraphShape]:
    """In each kind, ascending."""
    seqs = limits.max_seqs
    tokens = min(limits.max_tokens, limits.graph_tokens or _TOKEN_BUCKETS[-1])
    rows = [1, 2, 4, 8, 16, 24, 32, *range(48, 256, 16), *range(256, 512, 32), *range(512, seqs, 64)]
    shapes = [*(GraphShape(size) for size in rows if size < seqs), GraphShape(seqs)]
    return [*shapes, *(GraphShape(size, True) for size in _TOKEN_BUCKETS if size < tokens), GraphShape(tokens, True)]


def input_buffer(model: Model, limits: Limits) -> Tensor:
    """Room for any graph's `StepInputs`."""
    size = 16 * (_TOKEN_BUCKETS[-1] + GRAPH_CHUNKS) + limits.max_seqs + 2 * model.mesh.dp.size
    return torch.zeros(size, dtype=torch.int32, device=model.device)


class _Captured(NamedTuple):
    """A step as one graph, and as its two halves for when it awaits masks or needs all logits."""

    whole: torch.cuda.CUDAGraph
    forward: torch.cuda.CUDAGraph
    finish: torch.cuda.CUDAGraph
    outputs: StepOutputs
    outputs_of_halves: StepOutputs


class Graphs:
    """Owns all that a replay reads or leaves behind, apart from the weights, the caches and the table.

    The graphs share one memory pool, since only one runs at a time and its results are copied out of the pool.
    Only a first half leaves its results there, so no other graph may run before its second half.
    """

    def __init__(self, model: Model, limits: Limits, width: int) -> None:
        config = model.config
        self._mesh = model.mesh
        self.inputs = input_buffer(model, limits)
        samples = limits.max_seqs * width + GRAPH_CHUNKS
        logit = torch.float32 if config.float32_head else model.dtype
        self._kept = self.inputs.new_empty(limits.max_seqs, 2 + width)
        self._logits = self.inputs.new_empty((samples, config.vocab_size), dtype=logit)
        self._states = self.inputs.new_empty((graph_shapes(limits)[-1].size, config.hidden_size), dtype=model.dtype)
        self._graphs: dict[GraphShape, _Captured] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, shape: GraphShape, inputs: StepInputs, step: StepFunction) -> None:
        """`inputs` must be all padding, since the step also runs once for real. Capture the largest shapes first."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # Libraries set up their workspaces and connections on first use, which no graph can hold.
            self._keep(shape, step(inputs))
            if step.share:
                step.finish(step.forward(inputs))
            self._stream.synchronize()
            self._mesh.await_watchdogs()
            whole, outputs = self._record(lambda: self._keep(shape, step(inputs)))
            forward, forward_pass = self._record(lambda: step.forward(inputs))
            finish, of_halves = self._record(lambda: self._keep(shape, step.finish(forward_pass)))
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs[shape] = _Captured(whole, forward, finish, outputs, of_halves)

    def replay(self, shape: GraphShape) -> StepOutputs:
        captured = self._graphs[shape]
        captured.whole.replay()
        return captured.outputs

    def replay_forward(self, shape: GraphShape) -> None:
        self._graphs[shape].forward.replay()

    def replay_finish(self, shape: GraphShape) -> StepOutputs:
        captured = self._graphs[shape]
        captured.finish.replay()
        return captured.outputs_of_halves

    def _record(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()

    def _keep(self, shape: GraphShape, outputs: StepOutputs) -> StepOutputs:
        """Copies, outside the pool."""
        kept, logits, states = outputs
        assert logits is not None and states is not None
        states = _copied(states, self._states) if shape.mixed else None
        return StepOutputs(_copied(kept, self._kept), _copied(logits, self._logits), states)


def _copied(tensor: Tensor, buffer: Tensor) -> Tensor:
    return buffer[: len(tensor), : tensor.shape[1]].copy_(tensor)
