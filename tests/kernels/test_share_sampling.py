"""Sampling from the ranks' shares of the vocabulary."""

import pytest
import torch

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.sampling import Share
from mlaserve.kernels.types import Requests

COUNT = 12


def from_shares(sample, logits, ranks, *request):
    """The last rank's tokens, once the others have sent their winners."""
    section, sent = -(-logits.shape[1] // ranks), []

    def all_gather(winners):
        sent.append(winners)
        return torch.cat(sent + sent[:1] * (ranks - len(sent)))

    for first in range(0, logits.shape[1], section):
        tokens = sample(logits[:, first : first + section], *request, Share(first, section, all_gather))
    return tokens.tolist()


@pytest.mark.parametrize(("vocabulary", "ranks"), [(331, 3), (4097, 2)])  # the second leaves a rank an empty span
def test_shares_give_the_token_of_the_whole_vocabulary(vocabulary, ranks, ops):
    def draw(most, *shape):
        return torch.randint(most, (COUNT, *shape), dtype=torch.int32)

    integers, floats = torch.zeros(COUNT, t.INTEGERS, dtype=torch.int32), torch.ones(COUNT, t.FLOATS)
    integers[:, t.SEED_LOW], integers[6:, t.HAS_STATS], integers[7::2, t.MASKED] = draw(99), 1, 1
    floats[:, t.MIN_P], floats[:, t.REPETITION], floats[::4, t.TEMPERATURE] = 0, 1.3, 0
    marks = draw(2, vocabulary) | draw(5, vocabulary) << t.BIAS_SHIFT | draw(3, vocabulary) << t.COUNT_SHIFT
    allowed = draw(2**31 - 1, -(-vocabulary // 32))
    table = Requests(draw(1, 1), draw(9), draw(vocabulary, 2), integers, floats, marks, torch.randn(COUNT, 4), allowed)
    rows, positions = torch.arange(COUNT, dtype=torch.int32), table.length + draw(2)
    logits = (2 * torch.randn(COUNT, vocabulary)).bfloat16()
    logits[0, [5, -1]] = 50  # a tie between two ranks
    rows[1], logits[2, 0], logits[3, -1] = -1, torch.nan, torch.inf

    wanted = Ops.sample(logits, table, rows, positions).tolist()
    assert wanted[:4] == [5, 0, t.FAULT, t.FAULT] and len({token * ranks // vocabulary for token in wanted[4:]}) > 1
    floats[4:6, t.TOP_P], wanted[5] = 0.5, t.FAULT  # a filter, which only a greedy row can ignore
    for sample in (ops.sample, Ops.sample):
        assert from_shares(sample, logits, ranks, table, rows, positions) == wanted
