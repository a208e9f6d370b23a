"""Calls around context parallelism's all-to-all, against the reference."""

import math

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.partials import message_parts
from mlaserve.server.checks.calls import Outcome, Run, finite_rows, row_batches
from mlaserve.server.checks.deviation import exactly, measure, rounding_tolerance, worst

_SPREAD = 2.0  # of the log-sum-exps


def _set_apart(results: Tensor, lse: Tensor) -> None:
    """A rank that is checked alone gets its own data back as every other's. Then any order and any weights would do."""
    generator = torch.Generator(lse.device).manual_seed(0)
    factors, shifts = torch.randn(2, *lse.shape, generator=generator, device=lse.device)
    results *= factors[..., None].to(results.dtype)
    lse += _SPREAD * shifts


def pack_partials(run: Run, out: Tensor, lse: Tensor, attended: Tensor, ranks: int) -> Outcome:
    _set_apart(out, lse)
    message = run(out, lse, attended, ranks)
    same = []
    for rows in row_batches(finite_rows(out) | (attended == 0), out[0].numel()):
        wanted = Ops.pack_partials(out[rows], lse[rows], attended[rows], ranks)
        pairs = zip(message_parts(message[:, rows], out.shape[2]), message_parts(wanted, out.shape[2]), strict=True)
        same += [torch.equal(*pair) for pair in pairs]
    return message, exactly(all(same)) if same else None


def merge_partials(run: Run, message: Tensor, out: Tensor) -> Outcome:
    _set_apart(*message_parts(message, out.shape[2]))
    run(message, out.fill_(math.nan))
    deviations = []
    for rows in row_batches(torch.ones_like(out[:, 0, 0], dtype=torch.bool), message[:, 0].numel()):
        wanted = out.new_empty((len(rows), *out.shape[1:]), dtype=torch.float32)
        Ops.merge_partials(message[:, rows], wanted)
        if (real := finite_rows(wanted)).any():
            deviations.append(measure(out[rows][real], wanted[real], rounding_tolerance(out.dtype)))
    return None, worst(*deviations)
