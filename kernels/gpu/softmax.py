"""The running softmax of all attention kernels. Scores times `scale`, which is positive, are in powers of two."""

import triton
import triton.language as tl


@triton.jit
def absorb_scores(scores, scale, top, mass):
    """Take in a tile [queries, keys]. Returns its weights, the factor for earlier sums, and the new top and mass."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # a query may have seen no key yet
    weights = tl.exp2(scores * scale - shift[:, None])
    decay = tl.exp2(top - shift)
    return weights, decay, new_top, mass * decay + tl.sum(weights, 1)


@triton.jit
def conclude(total, top, mass):
    """The output and its natural log-sum-exp: 0 and -inf for a query without keys."""
    safe = tl.where(mass == 0, 1.0, mass)
    return total * (1 / safe)[:, None], (top + tl.log2(safe)) * 0.6931471805599453
