"""The running softmax of all attention kernels. Scores times `scale`, which is positive, are in powers of two."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def online_softmax_step(scores, scale, row_max, row_sum, SLACK: tl.constexpr = 0):
    """Take in a tile [queries, keys]. Returns its weights, the factor for earlier sums, and the new max and sum.

    A max stays until a score passes it by SLACK. The factor is then more often 1, and a weight at most 2 ** SLACK.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    if SLACK:
        new_max = tl.where(new_max > row_max + SLACK, new_max, row_max)
    shift = tl.where(new_max == -float("inf"), 0.0, new_max)  # a query may have seen no key yet
    weights = tl.exp2(scores * scale - shift[:, None])
    decay = tl.exp2(row_max - shift)
    return weights, decay, new_max, row_sum * decay + tl.sum(weights, 1)


@triton.jit
def online_softmax_finish(total, row_max, row_sum):
    """The output and its natural log-sum-exp: 0 and -inf for a query without keys."""
    safe = tl.where(row_sum == 0, 1.0, row_sum)
    return total * (1 / safe)[:, None], (row_max + tl.log2(safe)) * 0.6931471805599453
