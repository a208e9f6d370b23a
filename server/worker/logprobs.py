"""Log-probabilities of the model's own distribution, computed a bounded number of rows at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mlaserve.server.messages import MAX_LOGPROBS, Logprob
from mlaserve.server.worker.transfer import download

LOGITS_AT_ONCE = 2**24


def score(logits_of: Callable[[slice], Tensor], tokens: Tensor, top: int, vocabulary: int, rowwise: bool) -> Tensor:
    """On the host, once the step is done: [tokens, value | rank | top values | top ids], all in float32.

    `rowwise` makes a row's bits independent of the others.
    """
    top, step = min(MAX_LOGPROBS if rowwise else top, vocabulary), max(LOGITS_AT_ONCE // vocabulary, 1)
    parts = []
    for start in range(0, len(tokens), step):
        part = slice(start, start + step)
        logits, wanted = logits_of(part), tokens[part, None].long().clamp(0, vocabulary - 1)
        for rows, ids in zip(logits.split(1), wanted.split(1), strict=True) if rowwise else [(logits, wanted)]:
            logprobs = rows.to(torch.float32, copy=True).log_softmax(-1)
            value, best = logprobs.gather(1, ids), logprobs.topk(top)
            rank = logprobs.gt_(value).sum(1, keepdim=True) + 1  # float32 counts exactly to 2**24
            parts.append(torch.cat([value, rank, best.values, best.indices], 1))
    return download(torch.cat(parts))


def to_messages(scores: np.ndarray, top: int) -> list[Logprob]:
    values, ids = np.split(scores[:, 2:], 2, axis=1)
    order = np.lexsort((ids, -values))[:, :top]  # a tie goes to the lower id, as it does in greedy sampling
    values, ids = np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1).astype(int)
    columns = scores[:, 0].tolist(), scores[:, 1].astype(int).tolist(), ids.tolist(), values.tolist()
    return [Logprob(*entry) for entry in zip(*columns, strict=True)]
