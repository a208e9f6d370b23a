"""Log-probabilities of the model's own distribution, computed a bounded number of rows at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mlaserve.server.ipc.messages import MAX_LOGPROBS, TokenLogprob

LOGITS_AT_ONCE = 2**24
_FLOATS_PER_ALTERNATIVE = 16  # values, 64-bit ids, the sort's scratch and the joined copies


def batch_width(top: int) -> int:
    """Rows of one width are scored together. A request for very many alternatives must not widen all the others."""
    return max(top, MAX_LOGPROBS)


def score(logits_of: Callable[[slice], Tensor], tokens: Tensor, top: int, vocabulary: int, rowwise: bool) -> Tensor:
    """On the host, once the step is done: [tokens, value | rank | top values | top ids], all in float32.

    `rowwise` makes a row's bits independent of the others.
    """
    top = min(batch_width(top) if rowwise else top, vocabulary)
    # A wide selection takes memory of its own, for which fewer rows make room.
    step = max(LOGITS_AT_ONCE // (vocabulary + _FLOATS_PER_ALTERNATIVE * max(top - MAX_LOGPROBS, 0)), 1)
    host = "meta" if tokens.is_meta else "cpu"  # `compile` runs steps that have no values
    scores = torch.empty(len(tokens), 2 + 2 * top, dtype=torch.float32, device=host, pin_memory=tokens.is_cuda)
    for start in range(0, len(tokens), step):
        part = slice(start, start + step)
        logits = logits_of(part)
        wanted = tokens[part, None].long().clamp(0, vocabulary - 1)
        batches = zip(logits.split(1), wanted.split(1), strict=True) if rowwise else [(logits, wanted)]
        scores[part].copy_(torch.cat([_score_rows(rows, ids, top) for rows, ids in batches]), non_blocking=True)
    return scores


def _score_rows(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    logprobs = logits.to(torch.float32, copy=True).log_softmax(-1)
    value = logprobs.gather(1, tokens)
    best = logprobs.topk(top)
    rank = logprobs.gt_(value).sum(1, keepdim=True) + 1  # float32 counts exactly to 2**24
    return torch.cat([value, rank, best.values, best.indices], 1)


def to_messages(scores: np.ndarray, top: int) -> list[TokenLogprob]:
    values, ids = np.split(scores[:, 2:], 2, axis=1)
    order = np.lexsort((ids, -values))[:, :top]  # a tie goes to the lower id, as it does in greedy sampling
    values = np.take_along_axis(values, order, 1)
    ids = np.take_along_axis(ids, order, 1).astype(int)
    columns = scores[:, 0].tolist(), scores[:, 1].astype(int).tolist(), ids.tolist(), values.tolist()
    return [TokenLogprob(*entry) for entry in zip(*columns, strict=True)]
