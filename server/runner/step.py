"""The step function: gather, forward, sample, commit, draft. It never waits for the device, so a graph can hold it.

It has two halves, because a grammar's masks may come late: `forward` reads no mask, and `finish` starts by sampling.

Speculation needs no rejection rule. The noise is keyed by position, so the sample after each draft
is the very token that plain decoding would draw there; a draft counts if it equals the sample before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.reference.sampling import Share
from mlaserve.kernels.types import PagedPlan, Requests, TokenInputs
from mlaserve.models.batch import Batch, Carried, Expanded, PagedShape
from mlaserve.models.model import Model
from mlaserve.models.turns import with_own_tokens
from mlaserve.server.ipc.wire import GRAPH_CHUNKS
from mlaserve.server.runner.inputs import PromptInputs, StepInputs

_FIELDS = len(TokenInputs._fields)
_Plans = dict[PagedShape, PagedPlan]


class StepOutputs(NamedTuple):
    kept: Tensor  # `Ops.commit`'s result
    logits: Tensor | None  # one row a sample; only this rank's share, if it was sampled from
    states: Tensor | None  # one row a token


class ForwardPass(NamedTuple):
    """What a step's first half leaves for the second."""

    inputs: StepInputs
    batch: Batch
    states: Tensor  # one row a token
    samples: TokenInputs  # the tokens whose successors are sampled
    logits: Tensor | None  # one row for each of those; None: nothing is sampled


class StepFunction:
    def __init__(self, model: Model, caches: list[Any], table: Requests, page_size: int) -> None:
        self.model = model
        self.caches = caches
        self.table = table
        self.page_size = page_size
        self.decode_len = table.pending.shape[1]
        self.share: Share | None = None

    def __call__(self, inputs: StepInputs) -> StepOutputs:
        """With a `share`, this gathers no logits. A step with a filter or with logprobs must then run as its halves."""
        checked = self.model.hooks.watcher or self.model.hooks.interceptor
        return self.finish(self.forward(inputs, gather_logits=not self.share or bool(checked)))

    def forward(self, inputs: StepInputs, gather_logits: bool = True) -> ForwardPass:
        head = self.model.vocabulary.logits if gather_logits else self.model.vocabulary.own_logits
        if inputs.prompts is None:
            return self._forward_decode(inputs, head)
        return self._forward_mixed(inputs, inputs.prompts, head)

    def finish(self, forward: ForwardPass) -> StepOutputs:
        sampled, kept = self._sample_and_commit(forward)
        if self.model.drafter:
            batch = forward.batch._replace(ids=_following(forward.inputs.prompts, sampled))
            proposal = _Proposal(self, forward.inputs, kept) if len(forward.inputs.rows) else None
            self.model.drafter(forward.states, batch, self.caches, proposal)
        return StepOutputs(kept, forward.logits, forward.states)

    def gather(self, rows: Tensor, tokens: TokenInputs) -> _Plans:
        """Fill `tokens` from the table, with the rows' pending tokens. Plans their attention."""
        blocks = self.model.ops.gather(self.table, rows, self.page_size, 0, tokens)
        return self.model.plan_attention(self.table.pages, blocks, self.decode_len, self.caches)

    def batch(
        self, tokens: TokenInputs, valid: Tensor, plans: list[_Plans], paged: int, expanded: Expanded | None = None
    ) -> Batch:
        batch = Batch(
            ids=tokens.ids,
            positions=tokens.positions,
            slots=tokens.slots,
            rows=tokens.rows,
            state_slots=self.table.integers[:, t.STATE_SLOT],
            valid=valid,
            paged=tuple(plans),
            paged_tokens=paged,
            expanded=expanded,
            carried=Carried({}),
            page_size=self.page_size,
        )
        return with_own_tokens(batch, self.model.mesh.dcp)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """From all logits, the replica's first rank binds the others, whatever they drew."""
        if logits.shape[1] < self.model.config.vocab_size:
            return self.model.ops.sample(logits, self.table, rows, positions, self.share)
        return self.model.mesh.tp.broadcast(self.model.ops.sample(logits, self.table, rows, positions))

    def _forward_decode(self, inputs: StepInputs, head: Callable[[Tensor], Tensor]) -> ForwardPass:
        """Decode rows alone: every token is sampled after."""
        rows = inputs.decode_rows
        tokens = TokenInputs(*rows.new_empty(_FIELDS, len(rows) * self.decode_len))
        plans = [self.gather(rows, tokens)]
        batch = self.batch(tokens, inputs.valid, plans, len(tokens.ids))
        states = self.model(self._with_sequences(batch, inputs), self.caches)
        return ForwardPass(inputs, batch, states, tokens, head(states))

    def _forward_mixed(
        self, inputs: StepInputs, prompts: PromptInputs, head: Callable[[Tensor], Tensor]
    ) -> ForwardPass:
        """Decode rows and prompt chunks: only the decode tokens and the ends of prompts are sampled after."""
        fields, plans = self._mixed_tokens(inputs.decode_rows, prompts)
        tokens = TokenInputs(*fields[:, :-1])
        samples = TokenInputs(*fields.index_select(1, prompts.sample_indices))
        batch = self.batch(tokens, inputs.valid, plans, prompts.paged_tokens, prompts.expanded)
        states = self.model(self._with_sequences(batch, inputs), self.caches)
        logits = head(prompts.at_samples(states)) if inputs.sampling else None
        return ForwardPass(inputs, batch, states, samples, logits)

    def _with_sequences(self, batch: Batch, inputs: StepInputs) -> Batch:
        """In a graph, only the device knows where the decode rows end, and how many chunks follow."""
        if not self.model.recurrent:
            return batch
        prompts = inputs.prompts
        may_be_mixed_graph = prompts is not None and prompts.blocks is not None and not prompts.expanded
        counts = {False: len(inputs.decode_rows), True: max(len(inputs.offsets), GRAPH_CHUNKS * may_be_mixed_graph)}
        plan = partial(self.model.ops.plan_sequences, batch.places, inputs.decoding, self.decode_len)
        return batch._replace(sequences=tuple(plan(count, chunks) for chunks, count in counts.items() if count))

    def _mixed_tokens(self, decode_rows: Tensor, prompts: PromptInputs) -> tuple[Tensor, list[_Plans]]:
        """The prompts' tokens from the host, with the decode rows' from the table in front."""
        fields = prompts.tokens.clone()
        plans = []
        if len(decode_rows):
            plans.append(self.gather(decode_rows, TokenInputs(*fields)))
        if prompts.blocks is not None:
            plans.append(self.model.plan_attention(self.table.pages, prompts.blocks, prompts.block_tokens, self.caches))
        from_host = TokenInputs(*prompts.tokens).rows >= 0  # a graph's spare decode rows lie over prompt tokens
        return torch.where(from_host, prompts.tokens, fields), plans

    def _sample_and_commit(self, forward: ForwardPass) -> tuple[Tensor, Tensor]:
        """The token drawn from each row of the logits, and what was kept of those."""
        inputs = forward.inputs
        if forward.logits is None:
            return inputs.rows[:0], inputs.rows.new_empty(0, t.KEPT_TOKENS + self.decode_len)
        sampled = self.sample(forward.logits, forward.samples.rows, forward.samples.positions)
        kept = self.model.ops.commit(self.table, inputs.rows[: inputs.sampling], inputs.decoding, sampled)
        return sampled, kept


def _following(prompts: PromptInputs | None, sampled: Tensor) -> Tensor:
    """The successor of each of a step's tokens: the next of its prompt, or else its sample."""
    if prompts is None:
        return sampled
    return prompts.following.index_put_((prompts.sample_indices,), sampled)[:-1]


class _Proposal:
    """The step's side of `drafters.base.Proposal`."""

    def __init__(self, step: StepFunction, inputs: StepInputs, kept: Tensor) -> None:
        self.drafts = step.decode_len - 1
        self._step = step
        self._inputs = inputs
        self._kept = kept
        self._rows = inputs.rows
        self._lengths = step.table.length[self._rows]

    def at_last_kept(self, per_token: Tensor) -> Tensor:
        prompts = self._inputs.prompts
        per_sample = per_token if prompts is None else prompts.at_samples(per_token)
        last = per_sample.index_select(0, self._kept[:, t.KEPT_LAST])
        missing = len(self._rows) - len(last)  # every replica drafts for as many rows
        return F.pad(last, (0, 0, 0, missing)) if missing else last

    def choose(self, draft: int, logits: Tensor) -> Tensor:
        positions = self._lengths + (draft - 1) if draft > 1 else self._lengths
        chosen = self._step.sample(logits, self._rows, positions)
        self._step.table.pending[:, draft][self._rows] = chosen
        return chosen

    def last_kept(self) -> Batch:
        fields, blocks = self._gather(1)
        blocks[:, t.END] = blocks[:, t.POSITION]  # the row's length, or 0 for padding
        tokens = TokenInputs(*fields)
        torch.sub(blocks[:, t.END], blocks[:, t.TOKENS], out=tokens.positions)
        tokens.slots.fill_(-1)
        return self._batch(fields, blocks, 1)

    def batch_of(self, draft: int) -> Batch:
        return self._batch(*self._gather(draft), 1)

    def block(self, filler: int, paged: bool, causal: bool) -> Batch:
        drafts = self.drafts
        pending, blocks = self._gather(0)
        fields = pending.unflatten(1, (-1, 1 + drafts))[..., :drafts].contiguous()
        TokenInputs(*fields).ids[:, 1:] = filler
        if paged:  # each of `blocks` has one token too many
            blocks[:, t.FIRST] -= torch.arange(len(blocks), dtype=blocks.dtype, device=blocks.device)
            blocks[:, t.TOKENS].clamp_(max=drafts)
            blocks[:, t.END].clamp_(max=blocks[:, t.POSITION] + drafts)
            if not causal:
                blocks[:, t.POSITION] = blocks[:, t.END]
        batch = self._batch(fields.flatten(1), blocks if paged else None, drafts)
        return batch._replace(draft_block=0 if causal else drafts)

    def _gather(self, draft: int) -> tuple[Tensor, Tensor]:
        """The fields of `TokenInputs` and the attention blocks: of that draft, or of all pending tokens."""
        step = self._step
        fields = self._rows.new_empty(_FIELDS, len(self._rows) * (1 if draft else step.decode_len))
        return fields, step.model.ops.gather(step.table, self._rows, step.page_size, draft, TokenInputs(*fields))

    def _batch(self, fields: Tensor, blocks: Tensor | None, width: int) -> Batch:
        """Of `width` tokens a sequence."""
        step = self._step
        valid = self._inputs.valid_sequences * width if width > 1 else self._inputs.valid_sequences
        if blocks is None:
            return step.batch(TokenInputs(*fields), valid, [], 0)
        plans = step.model.plan_attention(step.table.pages, blocks, width, step.caches, drafting=True)
        return step.batch(TokenInputs(*fields), valid, [plans], fields.shape[1])
