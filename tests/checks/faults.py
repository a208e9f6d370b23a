"""Faults that other servers have shipped, planted in the operations of any device."""

from dataclasses import replace

import torch

from mlaserve.kernels import packing
from mlaserve.kernels import types as t
from mlaserve.kernels.formats import FP8, INT4, UNQUANTIZED
from mlaserve.kernels.ops import Ops
from mlaserve.server.runner import warmup
from support.graphs import capture_eager_graphs


class PackedOps(Ops):
    """Keeps weights quantized, as a GPU does, and unpacks them in every product."""

    def prepare(self, weight, dtype):
        return replace(weight, activations=UNQUANTIZED)


class ChipLikeOps(Ops):
    """The number formats of both AMD chips: weights in fnuz or shuffled, and activations in FP8 or MXFP4."""

    fp8_dtype = torch.float8_e4m3fnuz

    def prepare(self, weight, dtype):
        if weight.format is FP8:
            return packing.to_fnuz(weight)
        return replace(weight, data=packing.shuffle(weight.data), shuffled=True) if weight.format is INT4 else weight


def wrap(ops, name, fault):
    """`fault(run, *arguments)` takes the operation's place."""
    run = getattr(ops, name)
    setattr(ops, name, lambda *arguments: fault(run, *arguments))
    return ops


def dropped_page(ops):
    """Attention never sees a sequence's first page: it reads the second in its place."""

    def fault(run, query, cache, plan, *rest):
        pages, blocks = plan.page_table.clone(), plan.blocks
        rows = blocks[blocks[:, t.END] >= 2 * cache.data.shape[1], t.ROW]
        rows = rows.clamp(0, len(pages) - 1)  # while kernels only compile, the blocks hold anything
        pages[rows, 0] = pages[rows, 1]
        run(query, cache, ops.plan_paged(pages, blocks, plan.block_tokens, query.shape[1], cache), *rest)

    return wrap(ops, "paged_attention", fault)


def wrong_last_head(ops):
    def fault(run, query, cache, plan, scale, out, lse):
        run(query, cache, plan, scale, out, lse)
        out[:, -1] = out[:, -2]

    return wrap(ops, "paged_attention", fault)


def zeroed_rows(ops, beyond=128):
    """Right in a small buffer. In a large one, the rows past `beyond` are never written."""

    def fault(run, *arguments):
        out = run(*arguments)
        out[beyond:] = 0
        return out

    return wrap(ops, "experts", fault)


def swapped_nibbles(ops):
    def fault(run, x, ids, weights, held, *valid):
        data = held.down.data
        return run(x, ids, weights, held._replace(down=replace(held.down, data=data << 4 | data >> 4)), *valid)

    return wrap(ops, "experts", fault)


def use_eager_graphs(monkeypatch, stale=None):
    monkeypatch.setattr(warmup, "capture_graphs", lambda runner, agree: capture_eager_graphs(runner, stale))
