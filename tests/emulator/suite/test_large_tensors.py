"""Tensors past 2 GiB, for which Triton gives up buffer instructions and computes 64-bit addresses.

They cost no memory: nothing here poisons them, and the system provides only the pages that are touched.
"""

from dataclasses import replace

import pytest
import torch

from mlaserve.kernels.samples import random_weight
from mlaserve.kernels.types import Activations, ExpertWeights, KVCache, Rotary
from support.compare import BF16, assert_rows_close, ints
from support.interpreter import DEVICE, kernel_ops


def test_a_page_that_lies_past_32_bit_offsets():
    ops = kernel_ops()
    last = 60_000  # its first element is number 2.2e9
    cache = KVCache(torch.empty(last + 1, 64, 1, 576, dtype=BF16), None, 512, True, BF16)
    entries = torch.randn(40, 576, dtype=BF16)
    positions = torch.arange(40, dtype=torch.int32)
    rotary = Rotary(torch.rand(40, 64), True)
    ops.store_latent(entries, None, torch.ones(512), 1e-6, positions, rotary, 64 * last + positions, cache)
    assert cache.data[last, :40, 0].equal(entries)

    query = torch.randn(1, 16, 576, dtype=BF16)
    out = torch.full((1, 16, 512), torch.nan, dtype=BF16)
    plan = ops.plan_paged(ints([[last]]), ints([[0, 0, 1, 39, 40, 0, 0, 0]]), 1, 16, cache)
    ops.paged_attention(query, cache, plan, 0.07, out, torch.empty(1, 16))
    keys = entries.float()
    assert_rows_close(out[0], (0.07 * query[0].float() @ keys.T).softmax(-1) @ keys[:, :512])


def as_the_last_of(weight, stack):
    """`weight`'s one matrix at the end of a stack that is otherwise never written."""

    def stacked(tensor):
        whole = tensor.new_empty(stack, *tensor.shape[1:])
        whole[-1] = tensor[0]
        return whole

    return replace(weight, data=stacked(weight.data), scale=None if weight.scale is None else stacked(weight.scale))


@pytest.mark.parametrize("form", ["dense", "fp8", "int4", "mxfp4"])
def test_an_expert_that_lies_past_32_bit_offsets(form):
    """It has to give the same bits as it gives alone. The number of all experts picks the tiles, so that stays."""
    ops = kernel_ops(deterministic=True)
    gate_up = ops.prepare(random_weight(form, (1, 256, 256), BF16, DEVICE), BF16)
    down = ops.prepare(random_weight(form, (1, 256, 128), BF16, DEVICE), BF16)
    stack = 2**31 // down.data.nbytes + 2
    x = Activations(torch.randn(1, 256, dtype=BF16))

    def run(count):
        live = torch.ones(count, dtype=torch.int32)
        held = ExpertWeights(as_the_last_of(gate_up, count), as_the_last_of(down, count), 0, stack, live)
        return ops.experts(x, ints([[count - 1]]), torch.ones(1, 1), held)

    assert run(1).isfinite().all() and run(1).any()
    assert run(stack).equal(run(1))
