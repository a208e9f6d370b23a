"""The kernels around context parallelism's all-to-all."""

import pytest
import torch

from mlaserve.kernels.ops import Ops
from support.compare import BF16, assert_rows_close, ints, slow_on_cpu


def attention_in_turns(ops, scores, values, positions, ranks):
    """For `scores` [tokens, heads, keys]. What a rank without a key would leave unwritten is NaN."""
    messages = []
    for rank in range(ranks):
        own = scores[..., rank::ranks]
        out = (own.softmax(-1) @ values[rank::ranks].float()).to(values.dtype)
        attended = positions >= rank
        lse = torch.where(attended[:, None], own.logsumexp(-1), torch.nan)
        messages.append(ops.pack_partials(out, lse, attended.int(), ranks))
    merged = [values.new_empty(len(scores), scores.shape[1] // ranks, values.shape[1]) for _ in range(ranks)]
    for received, out in zip(torch.stack(messages, 1), merged, strict=True):
        ops.merge_partials(received, out)
    return torch.cat(merged, 1)


@pytest.mark.parametrize(
    ("ranks", "heads", "value", "dtype"),
    [(3, 3, 37, BF16), (2, 1, 64, torch.float32), slow_on_cpu(8, 2, 512, torch.float16)],
)
def test_the_merged_parts_are_one_softmax(ops, ranks, heads, value, dtype):
    """With ranks that hold no key of a token, and with scores whose exponentials would overflow."""
    positions = ints([0, 1, 19])
    scores = 3 * torch.randn(3, ranks * heads, 20) + torch.tensor([0.0, -200.0, 100.0])[:, None, None]
    scores.masked_fill_(torch.arange(20) > positions[:, None, None], -torch.inf)
    values = torch.randn(20, value, dtype=dtype)
    for each in (ops, Ops):
        assert_rows_close(
            attention_in_turns(each, scores, values, positions, ranks), scores.softmax(-1) @ values.float()
        )


def test_a_damaged_part_spoils_its_token_and_no_other(ops):
    scores = torch.randn(2, 2, 6)
    scores[0, :, 3] = torch.nan
    merged = attention_in_turns(ops, scores, torch.randn(6, 16), ints([5, 5]), 2)
    assert merged[0].isnan().all() and merged[1].isfinite().all()
