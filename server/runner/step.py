"""The step function: gather, forward, sample, commit, draft. It never waits for the device, so a graph can hold it.

Speculation needs no rejection rule. The noise is keyed by position, so the sample after each draft
is the very token that plain decoding would draw there; a draft counts if it equals the sample before it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.types import PagedPlan, Requests, TokenInputs
from mlaserve.models.batch import Batch, Expanded, PagedShape
from mlaserve.models.model import Model
from mlaserve.server.runner.inputs import PromptInputs, StepInputs

_FIELDS = len(TokenInputs._fields)
_Plans = dict[PagedShape, PagedPlan]


class StepOutputs(NamedTuple):
    kept: Tensor  # `Ops.commit`'s result
    logits: Tensor | None  # one row a sample
    states: Tensor | None  # one row a token


def run_step(model: Model, caches: list[Any], table: Requests, page_size: int, inputs: StepInputs) -> StepOutputs:
    step = _Step(model, caches, table, page_size, inputs)
    return step.run_decode() if inputs.prompts is None else step.run_mixed(inputs.prompts)


class _Step:
    def __init__(self, model: Model, caches: list[Any], table: Requests, page_size: int, inputs: StepInputs) -> None:
        self.model = model
        self.caches = caches
        self.table = table
        self.page_size = page_size
        self.inputs = inputs
        self.decode_len = table.pending.shape[1]

    def run_decode(self) -> StepOutputs:
        """Decode rows alone: every token is sampled after."""
        rows = self.inputs.decode_rows
        tokens = TokenInputs(*rows.new_empty(_FIELDS, len(rows) * self.decode_len))
        plans = [self.gather(rows, tokens)]
        batch = self.batch(tokens, self.inputs.valid, plans, len(tokens.ids))
        states = self.model(batch, self.caches)
        logits, sampled, kept = self._sample_and_commit(states, tokens)
        if self.model.drafter:
            self.model.drafter(states, batch._replace(ids=sampled), self.caches, _Proposal(self, kept))
        return StepOutputs(kept, logits, states)

    def run_mixed(self, prompts: PromptInputs) -> StepOutputs:
        """Decode rows and prompt chunks: only the decode tokens and the ends of prompts are sampled after."""
        inputs = self.inputs
        fields, plans = self._mixed_tokens(prompts)
        tokens = TokenInputs(*fields[:, :-1])
        samples = TokenInputs(*fields.index_select(1, prompts.sample_indices))
        batch = self.batch(tokens, inputs.valid, plans, prompts.paged_tokens, prompts.expanded)
        states = self.model(batch, self.caches)
        if inputs.sampling:
            logits, sampled, kept = self._sample_and_commit(prompts.at_samples(states), samples)
        else:  # no prompt ends here
            logits = None
            sampled = inputs.rows[:0]
            kept = inputs.rows.new_empty(0, t.KEPT_TOKENS + self.decode_len)
        if self.model.drafter:
            following = prompts.following.index_put_((prompts.sample_indices,), sampled)[:-1]
            proposal = _Proposal(self, kept) if len(inputs.rows) else None
            self.model.drafter(states, batch._replace(ids=following), self.caches, proposal)
        return StepOutputs(kept, logits, states)

    def gather(self, rows: Tensor, tokens: TokenInputs, draft: int = 0) -> _Plans:
        """Fill `tokens` from the table, with the rows' pending tokens or one draft of each. Plans their attention."""
        blocks = self.model.ops.gather(self.table, rows, self.page_size, draft, tokens)
        return self.model.plan_attention(self.table.pages, blocks, 1 if draft else self.decode_len, self.caches)

    def batch(
        self, tokens: TokenInputs, valid: Tensor, plans: list[_Plans], paged: int, expanded: Expanded | None = None
    ) -> Batch:
        return Batch(
            ids=tokens.ids,
            positions=tokens.positions,
            slots=tokens.slots,
            rows=tokens.rows,
            state_slots=self.table.integers[:, t.STATE_SLOT],
            valid=valid,
            paged=tuple(plans),
            paged_tokens=paged,
            expanded=expanded,
        )

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """The replica's first rank binds the others, whatever they drew."""
        return self.model.mesh.tp.broadcast(self.model.ops.sample(logits, self.table, rows, positions))

    def _mixed_tokens(self, prompts: PromptInputs) -> tuple[Tensor, list[_Plans]]:
        """The prompts' tokens from the host, with the decode rows' from the table in front."""
        fields = prompts.tokens.clone()
        plans = []
        if len(self.inputs.decode_rows):
            plans.append(self.gather(self.inputs.decode_rows, TokenInputs(*fields)))
        if prompts.blocks is not None:
            plans.append(self.model.plan_attention(self.table.pages, prompts.blocks, prompts.block_tokens, self.caches))
        from_host = TokenInputs(*prompts.tokens).rows >= 0  # a graph's spare decode rows lie over prompt tokens
        return torch.where(from_host, prompts.tokens, fields), plans

    def _sample_and_commit(self, states: Tensor, samples: TokenInputs) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the token drawn from each row of them, and what was kept of those."""
        inputs = self.inputs
        logits = self.model.vocabulary.logits(states)
        sampled = self.sample(logits, samples.rows, samples.positions)
        kept = self.model.ops.commit(self.table, inputs.rows[: inputs.sampling], inputs.decoding, sampled)
        return logits, sampled, kept


class _Proposal:
    """The step's side of `drafters.base.Proposal`."""

    def __init__(self, step: _Step, kept: Tensor) -> None:
        self.drafts = step.decode_len - 1
        self._step = step
        self._kept = kept
        self._rows = step.inputs.rows
        self._lengths = step.table.length[self._rows]

    def at_last_kept(self, per_token: Tensor) -> Tensor:
        prompts = self._step.inputs.prompts
        per_sample = per_token if prompts is None else prompts.at_samples(per_token)
        last = per_sample.index_select(0, self._kept[:, t.KEPT_LAST])
        missing = len(self._rows) - len(last)  # every replica drafts for as many rows
        return F.pad(last, (0, 0, 0, missing)) if missing else last

    def choose(self, draft: int, logits: Tensor) -> None:
        positions = self._lengths + (draft - 1) if draft > 1 else self._lengths
        self._step.table.pending[:, draft][self._rows] = self._step.sample(logits, self._rows, positions)

    def batch_of(self, draft: int) -> Batch:
        tokens = TokenInputs(*self._rows.new_empty(_FIELDS, len(self._rows)))
        plans = [self._step.gather(self._rows, tokens, draft)]
        return self._step.batch(tokens, self._step.inputs.valid_sequences, plans, len(self._rows))
