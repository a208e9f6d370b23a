"""Runs plans on one rank. Launching a step and reading its result are separate, so that steps overlap."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from mlaserve.kernels.types import KEPT_COUNT, KEPT_TOKENS
from mlaserve.models.cache import StatePools
from mlaserve.models.model import Model
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import TokenLogprob
from mlaserve.server.ipc.wire import SAMPLE, Limits, Masks, Plan, ReplicaPlan, Result, Transfer
from mlaserve.server.memory.sizing import state_layout
from mlaserve.server.runner.balancing import ExpertMover
from mlaserve.server.runner.copies import run_copies
from mlaserve.server.runner.graphs import Graphs
from mlaserve.server.runner.host import HostMemory
from mlaserve.server.runner.inputs import StepInputs, step_inputs
from mlaserve.server.runner.logprobs import batch_width, score, to_messages
from mlaserve.server.runner.step import StepFunction, StepOutputs
from mlaserve.server.runner.table import Table
from mlaserve.server.runner.transfer import download, upload


class Launched(NamedTuple):
    """A step on its way. The tensors are on the host, and hold their values once `done` has completed."""

    plan: ReplicaPlan
    kept: Tensor
    scores: list[tuple[list[int], Tensor]]  # some indexes into `plan.logprobs`, and 1 + drafts rows for each
    prompt_scores: list[Tensor | None]  # per chunk
    checksums: Tensor | None  # per token: not finite if the token's state is not
    offsets: tuple[int, ...]
    done: torch.cuda.Event | None
    expert_load: Tensor | None


class Unsampled(NamedTuple):
    """A step whose forward pass is on its way, and which awaits its masks."""

    plan: Plan
    inputs: StepInputs
    finish: Callable[[], StepOutputs]


class Runner:
    def __init__(self, model: Model, config: EngineConfig, limits: Limits) -> None:
        self.model = model
        self.config = config
        self.limits = limits
        self.replica = model.mesh.dp.index
        self.decode_len = 1 + config.num_speculative_tokens
        pages_per_row = -(-limits.max_model_len // config.page_size)
        self.table = Table(limits.max_seqs, pages_per_row, self.decode_len, model.config.vocab_size, model.device)
        self.graphs: Graphs | None = None
        self.host: HostMemory | None = None
        self.start_transfer: Callable[[Transfer], None] | None = None
        self.experts = ExpertMover(model) if model.mesh.layout.balanced else None
        if self.experts:
            self.limits = replace(limits, balanced_layers=self.experts.layers)
        self.state_layout = state_layout(config, model.config, model.dtype, model.mesh.tp.size, model.mesh.dcp.size)
        self.allocate(limits.pages)

    def allocate(self, pages: int, state_slots: int = 1) -> None:
        """Whatever the layers kept so far is lost."""
        self.pools = StatePools(self.state_layout, pages, state_slots, self.model.device, self.model.ops.fp8_dtype)
        self.caches: list[Any] = self.model.bind_caches(self.pools)
        self.step = StepFunction(self.model, self.caches, self.table.requests, self.config.page_size)

    def inputs(self, plan: Plan, buffer: Tensor | None = None) -> StepInputs:
        return step_inputs(plan, self.model, self.table, self.config.page_size, buffer)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Launched:
        """A whole step, which awaits no masks."""
        assert not plan.awaits_masks
        graphs = self._graphs_for(plan)
        inputs = self._prepare(plan, graphs)
        if self.step.share and self.table.needs_all_logits(plan.replicas[self.replica]):
            outputs = self._forward(plan, graphs, inputs).finish()
        else:
            outputs = graphs.replay(plan.graph) if graphs and plan.graph else self.step(inputs)
        return self._download(plan, inputs, outputs)

    @torch.inference_mode()
    def launch_forward(self, plan: Plan) -> Unsampled:
        """The first half of a step. The next launch must be its second half."""
        graphs = self._graphs_for(plan)
        return self._forward(plan, graphs, self._prepare(plan, graphs))

    def _forward(self, plan: Plan, graphs: Graphs | None, inputs: StepInputs) -> Unsampled:
        if graphs and plan.graph:
            graphs.replay_forward(plan.graph)
            return Unsampled(plan, inputs, partial(graphs.replay_finish, plan.graph))
        return Unsampled(plan, inputs, partial(self.step.finish, self.step.forward(inputs)))

    @torch.inference_mode()
    def launch_finish(self, step: Unsampled, masks: Masks) -> Launched:
        if own := masks.replicas[self.replica]:
            self.table.set_masks(own)
        return self._download(step.plan, step.inputs, step.finish())

    @torch.inference_mode()
    def launch_copies(self, plan: ReplicaPlan) -> None:
        if plan.copies:
            run_copies(plan.copies, self.pools, self.model.device, self.host)
        for transfer in plan.transfers:
            assert self.start_transfer
            self.start_transfer(transfer)

    def result(self, step: Launched) -> Result:
        if step.done:
            step.done.synchronize()
        self.model.mesh.raise_if_stalled()
        load = self.experts.checked(step.expert_load) if self.experts and step.expert_load is not None else b""
        kept = step.kept.numpy()
        logprobs: list[list[TokenLogprob]] = [[] for _ in step.plan.logprobs]
        for indexes, batch in step.scores:
            scores = np.nan_to_num(batch.numpy(), neginf=-np.inf).reshape(len(indexes), self.decode_len, -1)
            for index, rows in zip(indexes, scores, strict=True):
                sequence, top = step.plan.logprobs[index]
                logprobs[index] = to_messages(rows[: kept[sequence, KEPT_COUNT]], top)
        prompt_logprobs = []
        faulty = []
        for chunk, at, scored in zip(step.plan.chunks, step.offsets, step.prompt_scores, strict=True):
            assert step.checksums is not None
            sound = np.isfinite(step.checksums.numpy()[at : at + chunk.size]).all()
            sound &= scored is None or not np.isnan(scored.numpy()).any()
            faulty.append(not sound)
            prompt_logprobs.append(
                to_messages(scored.numpy(), chunk.prompt_logprobs or 0) if sound and scored is not None else []
            )
        return Result(self.replica, kept.tobytes(), logprobs, prompt_logprobs, faulty, load)

    def _graphs_for(self, plan: Plan) -> Graphs | None:
        """Until the graphs are captured, a plan for one runs eagerly, with the same padding."""
        return self.graphs if plan.graph and self.limits.buckets else None

    def _prepare(self, plan: Plan, graphs: Graphs | None) -> StepInputs:
        own = plan.replicas[self.replica]
        self.launch_copies(own)
        if self.experts and plan.balancing:
            self.experts.move(plan.balancing.moves)
        self.table.apply(own)
        return self.inputs(plan, graphs.inputs if graphs else None)

    def _download(self, plan: Plan, inputs: StepInputs, outputs: StepOutputs) -> Launched:
        """Score what the plan asks for, and start all that `result` needs on its way to the host."""
        self.model.mesh.end_step()
        own = plan.replicas[self.replica]
        checksums = None
        prompt_scores = []
        if own.chunks:
            assert outputs.states is not None
            checksums = download(outputs.states.sum(1, dtype=torch.float32))
            prompt_scores = self._score_prompts(own, inputs, outputs.states)
        by_width: dict[int, list[int]] = {}
        for index, (_, top) in enumerate(own.logprobs):
            by_width.setdefault(batch_width(top), []).append(index)
        scores = [(indexes, self._score_samples(own, indexes, outputs)) for indexes in by_width.values()]
        kept = download(outputs.kept[: plan.sequences[self.replica]])
        load = self.experts.read() if self.experts and plan.balancing else None
        done = None
        if self.model.device.type == "cuda":
            done = torch.cuda.Event()
            done.record()
        return Launched(own, kept, scores, prompt_scores, checksums, inputs.offsets, done, load)

    def _score_samples(self, plan: ReplicaPlan, indexes: list[int], outputs: StepOutputs) -> Tensor:
        """A chunk has only one sample; it fills its other rows with repeats."""
        logits = outputs.logits
        width = self.decode_len
        decoding = len(plan.decode) // 4
        assert logits is not None
        wanted = [plan.logprobs[index] for index in indexes]
        sequences = np.array([at for at, _ in wanted])[:, None]
        offset = np.arange(width)
        samples = sequences + np.minimum(sequences, decoding) * (width - 1) + np.where(sequences < decoding, offset, 0)
        rows, places = upload(
            [samples.ravel(), (sequences * (KEPT_TOKENS + width) + KEPT_TOKENS + offset).ravel()], self.model.device
        )
        tokens = outputs.kept.flatten().index_select(0, places)
        top = max(top for _, top in wanted)
        return score(
            lambda part: logits.index_select(0, rows[part]), tokens, top, logits.shape[1], self.config.deterministic
        )

    def _score_prompts(self, plan: ReplicaPlan, inputs: StepInputs, states: Tensor) -> list[Tensor | None]:
        def of(rows: slice, top: int) -> Tensor:
            assert inputs.prompts
            logits = self.model.vocabulary.logits
            vocabulary = self.model.config.vocab_size
            return score(
                lambda part: logits(states[rows][part]),
                inputs.prompts.following[rows],
                top,
                vocabulary,
                self.config.deterministic,
            )

        scores: list[Tensor | None] = []
        for chunk, at in zip(plan.chunks, inputs.offsets, strict=True):
            known = chunk.size - (chunk.following == SAMPLE)
            scores.append(
                of(slice(at, at + known), chunk.prompt_logprobs)
                if known and chunk.prompt_logprobs is not None
                else None
            )
        return scores
