"""A ring of shared-memory stages between four producer warps, which fetch, and two consumer warpgroups.

Each stage has a barrier for "full" and one for "empty". As in CUTLASS, no proxy fence follows a wait for copies:
one would also wait for every store that is still on its way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mlaserve.kernels.gpu.hopper.tiles import barrier

PRODUCER_THREADS = gl.constexpr(128)  # each arrives at a "full" barrier
CONSUMERS = gl.constexpr(2)  # each arrives once at an "empty" one


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def next_stage(stage, phase, STAGES: gl.constexpr):
    """A barrier's phase flips with each turn of the ring."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps


@gluon.jit
def previous_stage(stage, STAGES: gl.constexpr):
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.jit
def release(barriers, index, wanted=True):
    """One arrival, once all warps of this warpgroup have come here."""
    barrier()
    mbarrier.arrive(barriers.index(index), pred=wanted)
