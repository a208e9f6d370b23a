"""The step function: gather, forward, sample, commit, draft. It never waits for the device, so a graph can hold it.

Speculation needs no rejection rule. The noise is keyed by position, so the sample after each draft
is the very token that plain decoding would draw there; a draft counts if it equals the sample before it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlaserve.kernels.types import KVCache, Requests, TokenInputs
from mlaserve.models.batch import Batch
from mlaserve.models.model import Model
from mlaserve.server.runner.inputs import StepInputs


class StepOutputs(NamedTuple):
    kept: Tensor  # `Ops.commit`'s result
    logits: Tensor | None  # one row a sample
    states: Tensor | None  # one row a token


def run_step(model: Model, caches: list[KVCache], table: Requests, inputs: StepInputs) -> StepOutputs:
    ops = model.ops
    width = table.pending.shape[1]
    page_size = caches[0].data.shape[1]
    given = inputs.tokens
    decode_rows = inputs.decode_rows
    picks = inputs.picks
    plans = []
    fields = decode_rows.new_empty(4, len(decode_rows) * width) if given is None else given.clone()
    if len(decode_rows):
        blocks = ops.gather(table, decode_rows, page_size, 0, TokenInputs(*fields))
        plans.append(model.plan_attention(table.pages, blocks, width, caches))
    if inputs.prompt_blocks:
        plans.append(model.plan_attention(table.pages, *inputs.prompt_blocks, caches))
    if given is None:
        tokens = samples = TokenInputs(*fields)
    else:  # a graph's spare decode rows lie over prompt tokens
        assert picks is not None
        fields = torch.where(TokenInputs(*given).rows >= 0, given, fields)
        tokens = TokenInputs(*fields[:, :-1])
        samples = TokenInputs(*fields.index_select(1, picks))
    paged_tokens = len(tokens.ids) if given is None else inputs.paged_tokens
    batch = Batch(tokens.ids, tokens.positions, tokens.slots, inputs.valid, tuple(plans), paged_tokens, inputs.expanded)
    states = model(batch, caches)

    def picked(per_token: Tensor) -> Tensor:
        return per_token if picks is None else per_token.index_select(0, picks.clamp(max=len(per_token) - 1))

    logits = None
    sampled = inputs.rows[:0]
    kept = inputs.rows.new_empty(0, 2 + width)
    if inputs.sampling:
        logits = model.vocabulary.logits(picked(states))
        sampled = _sample(model, logits, table, samples.rows, samples.positions)
        kept = ops.commit(table, inputs.rows[: inputs.sampling], inputs.decoding, sampled)
    if model.draft:
        following = sampled
        if inputs.following is not None and picks is not None:
            following = inputs.following.index_put_((picks,), sampled)[:-1]
        drafted = model.draft(states, batch._replace(ids=following), caches[-1])
        if len(inputs.rows):
            _propose(model, caches, table, inputs, picked(drafted).index_select(0, kept[:, 1]))
    return StepOutputs(kept, logits, states)


def _propose(model: Model, caches: list[KVCache], table: Requests, inputs: StepInputs, states: Tensor) -> None:
    """Fill each sequence's drafts, starting from the draft layer's state at its last kept token."""
    assert model.draft
    rows = inputs.rows
    drafts = table.pending.shape[1] - 1
    page_size = caches[0].data.shape[1]
    if len(states) < len(rows):
        states = F.pad(states, (0, 0, 0, len(rows) - len(states)))
    lengths = table.length[rows]
    for draft in range(1, drafts + 1):
        positions = lengths + (draft - 1) if draft > 1 else lengths
        table.pending[:, draft][rows] = _sample(model, model.vocabulary.logits(states), table, rows, positions)
        if draft < drafts:
            tokens = TokenInputs(*rows.new_empty(4, len(rows)))
            plan = model.plan_attention(table.pages, model.ops.gather(table, rows, page_size, draft, tokens), 1, caches)
            batch = Batch(tokens.ids, tokens.positions, tokens.slots, inputs.valid_sequences, (plan,), len(rows))
            states = model.draft(states, batch, caches[-1])


def _sample(model: Model, logits: Tensor, table: Requests, rows: Tensor, positions: Tensor) -> Tensor:
    """The replica's first rank binds the others, whatever they drew."""
    return model.mesh.tp.broadcast(model.ops.sample(logits, table, rows, positions))
