"""A ring of shared-memory stages between four fetching warps and two multiplying warpgroups.

Each stage has a barrier for "full" and one for "empty". As in CUTLASS, no proxy fence follows a wait for copies:
one would also wait for every store that is still on its way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mlaserve.kernels.gpu.hopper.tiles import barrier

FETCHING_THREADS = gl.constexpr(128)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def next_stage(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps


@gluon.jit
def release(barriers, index, wanted=True):
    """One arrival, once all warps of this warpgroup have come here."""
    barrier()
    mbarrier.arrive(barriers.index(index), pred=wanted)
