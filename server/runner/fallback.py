"""What a rank does when its specialised kernels or its graphs fail at the start: go on more slowly, and say so."""

import logging

from msgspec.structs import replace

from mlaserve.server.ipc.messages import Fallback
from mlaserve.server.runner.runner import Runner

logger = logging.getLogger(__name__)


def fall_back(runner: Runner, reason: str) -> bool:
    """Switch to the generic kernels, which then need compiling. False if nothing plainer is left."""
    model = runner.model
    runtime = getattr(model.ops, "runtime", None)
    if runtime is None or runtime.tuning.generic:
        return False
    logger.error("FALLING BACK TO THE GENERIC KERNELS, which are much slower: %s. Please report this", reason)
    runtime.tuning.fall_back()
    runtime.pdl = False
    for linear in model.linears:
        if linear.weight.activations.bits == 4:  # the chip's 4-bit instructions may be the fault
            linear.weight = model.ops.prepare(linear.weight, model.dtype)
    _record(runner, "kernels")
    return True


def give_up_graphs(runner: Runner) -> None:
    logger.error("RUNNING WITHOUT GRAPHS on all ranks, which is much slower; --enforce-eager skips the attempt")
    runner.graphs = None
    _record(runner, "graphs")


def _record(runner: Runner, kind: Fallback) -> None:
    """For `/metrics` and `verify`."""
    runner.limits = replace(runner.limits, fallbacks=(*runner.limits.fallbacks, kind))
