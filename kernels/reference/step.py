"""The two ends of a step: from the table of requests to tokens, and back."""

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.types import Requests, TokenInputs


def gather(table: Requests, rows: Tensor, page_size: int, draft: int, inputs: TokenInputs) -> Tensor:
    """Write the decode rows' tokens to the start of `inputs`, and return their attention blocks. Row -1 is padding.

    With `draft` 0 a row brings all its pending tokens. Otherwise it brings that one draft, one position
    early, as the draft layer wants it. A token past the row's limit repeats the last position and writes no KV.
    """
    width = 1 if draft else table.pending.shape[1]
    real = rows >= 0
    row = rows.clamp(min=0).long()
    limit = table.integers[row, t.LIMIT]
    start = table.length[row] + max(draft - 1, 0)
    wanted = start[:, None] + torch.arange(width, device=rows.device)
    positions = torch.where(real[:, None], torch.minimum(wanted, limit[:, None] - 1), 0)
    slots = table.pages[row[:, None], positions // page_size] * page_size + positions % page_size
    values = TokenInputs(
        ids=torch.where(real[:, None], table.pending[row, draft : draft + width], 0),
        positions=positions,
        slots=torch.where(real[:, None] & (wanted == positions), slots, -1),
        rows=rows[:, None].expand(-1, width),
    )
    for target, value in zip(inputs, values, strict=True):
        target[: value.numel()] = value.flatten()
    blocks = rows.new_zeros(len(rows), t.BLOCK_FIELDS)
    blocks[:, t.ROW] = row
    blocks[:, t.FIRST] = torch.arange(len(rows)) * width
    blocks[:, t.TOKENS] = real * width
    blocks[:, t.POSITION] = torch.where(real, start, 0)
    blocks[:, t.END] = torch.where(real, torch.minimum(start + width, limit), 0)
    return blocks


def commit(table: Requests, rows: Tensor, decoding: Tensor, sampled: Tensor) -> Tensor:
    """Keep each row's samples for as long as its drafts foretold them, and advance the row.

    The first decoding[0] rows have 1 + drafts samples each, the others one. Returns int32
    [rows, 2 + 1 + drafts]: how many were kept, the index in `sampled` of the last one, and the tokens.
    """
    width = table.pending.shape[1]
    verifying = int(decoding)
    out = rows.new_zeros(len(rows), 2 + width)
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        first = index + min(index, verifying) * (width - 1)
        most = width if index < verifying and not table.integers[row, t.MASKED] else 1
        kept = [int(sampled[first])]
        while len(kept) < most and kept[-1] != t.FAULT and kept[-1] == table.pending[row, len(kept)]:
            kept.append(int(sampled[first + len(kept)]))
        out[index, : 2 + len(kept)] = torch.tensor([len(kept), first + len(kept) - 1, *kept])
        table.length[row] = min(int(table.length[row]) + len(kept), int(table.integers[row, t.LIMIT]))
        table.pending[row, 0] = kept[-1]
        for token in kept if table.integers[row, t.HAS_STATS] else ():
            if token != t.FAULT and table.token_stats[row, token] >> t.COUNT_SHIFT < t.COUNT_MOST:
                table.token_stats[row, token] += 1 << t.COUNT_SHIFT
    return out
