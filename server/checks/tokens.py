"""Calls at the two ends of a step, against the reference: gathering tokens, sampling them and keeping them."""

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.sampling import gumbel_noise
from mlaserve.kernels.types import Requests
from mlaserve.server.checks.calls import Outcome, Run, finite_rows, row_batches
from mlaserve.server.checks.deviation import exactly

_TIE_MARGIN = 1e-4  # of a score: a near-tie may go either way


def gather(run: Run, table: Requests, rows: Tensor, page_size: int, draft: int, inputs: t.TokenInputs) -> Outcome:
    wanted = t.TokenInputs(*(tensor.clone() for tensor in inputs))
    blocks = run(table, rows, page_size, draft, inputs)
    pairs = zip((blocks, *inputs), (Ops.gather(table, rows, page_size, draft, wanted), *wanted), strict=True)
    return blocks, exactly(all(torch.equal(*pair) for pair in pairs))


def sample(run: Run, logits: Tensor, table: Requests, rows: Tensor, positions: Tensor) -> Outcome:
    """Rows that set nothing but a temperature are judged together, and the few others one by one."""
    tokens = run(logits, table, rows, positions)
    real = (rows >= 0) & finite_rows(logits)
    if not real.any():
        return tokens, None
    if (real & ((tokens < 0) | (tokens >= logits.shape[1]))).any():
        return tokens, exactly(False)
    integers = table.integers[rows]
    floats = table.floats[rows]
    adjusted = (
        integers[:, [t.TOP_K, t.HAS_STATS, t.MASKED]].any(1) | (floats[:, t.TOP_P] < 1) | (floats[:, t.MIN_P] > 0)
    )
    agreed = [
        _all_win(tokens[batch], logits[batch], integers[batch], floats[batch], positions[batch])
        for batch in row_batches(real & ~adjusted, 4 * logits.shape[1])  # the noise is made in 64 bits
    ]
    for index in (real & adjusted).nonzero()[:, 0].tolist():
        agreed.append(_wins(int(tokens[index]), logits[index, None], table, rows[index, None], positions[index, None]))
    return tokens, exactly(all(agreed))


def _all_win(tokens: Tensor, logits: Tensor, integers: Tensor, floats: Tensor, positions: Tensor) -> bool:
    temperature = floats[:, t.TEMPERATURE, None]
    seed_low = integers[:, t.SEED_LOW, None].long()
    seed_high = integers[:, t.SEED_HIGH, None].long()
    vocabulary = torch.arange(logits.shape[1], device=logits.device)
    noise = gumbel_noise(seed_low, seed_high, positions[:, None].long(), vocabulary)
    scores = torch.where(temperature > 0, logits / temperature + noise, logits)
    best = scores.amax(1)
    return bool((scores.gather(1, tokens[:, None].long())[:, 0] >= best - _TIE_MARGIN * (1 + best.abs())).all())


def _wins(token: int, logits: Tensor, table: Requests, row: Tensor, position: Tensor) -> bool:
    """Whether the reference draws `token` too, or would with the least of help."""
    own = logits.to(torch.float32, copy=True)
    if int(Ops.sample(own, table, row, position)) == token:
        return True
    own[0, token] += _TIE_MARGIN * (1 + own[0, token].abs())
    return int(Ops.sample(own, table, row, position)) == token


def commit(run: Run, table: Requests, rows: Tensor, decoding: Tensor, sampled: Tensor) -> Outcome:
    """Random drafts are never right, so the rows first get one, two, ... and no right ones in turn."""
    real = rows >= 0
    own = rows[real].long()
    if not len(own):
        return run(table, rows, decoding, sampled), None
    width = table.pending.shape[1]
    verifying = int(decoding)
    right = torch.arange(1, width, device=rows.device) <= torch.arange(1, verifying + 1).to(rows)[:, None] % width
    samples = sampled[: verifying * width].view(-1, width)[:, :-1]
    table.pending[own[:verifying], 1:] = torch.where(right, samples, table.pending[own[:verifying], 1:])

    # The reference goes row by row, so it gets a table of these rows on the host. Only marked rows have token_stats.
    marked = table.integers[own, t.HAS_STATS] > 0
    token_stats = torch.empty(len(own), table.token_stats.shape[1], dtype=torch.int32)
    token_stats[marked.cpu()] = table.token_stats[own[marked]].cpu()
    fields = {name: getattr(table, name)[own].cpu() for name in ("length", "pending", "integers")}
    host = table._replace(token_stats=token_stats, **fields)
    places = torch.where(real, real.cumsum(0) - 1, -1).to("cpu", torch.int32)
    wanted = Ops.commit(host, places, decoding.cpu(), sampled.cpu())

    out = run(table, rows, decoding, sampled)
    defined = (places >= 0)[:, None] & (torch.arange(wanted.shape[1]) < t.KEPT_TOKENS + wanted[:, t.KEPT_COUNT, None])
    pairs = [
        (out.cpu()[defined], wanted[defined]),
        (table.length[own].cpu(), host.length),
        (table.pending[own, 0].cpu(), host.pending[:, 0]),
        (table.token_stats[own[marked]].cpu(), token_stats[marked.cpu()]),
    ]
    return out, exactly(all(torch.equal(*pair) for pair in pairs))
