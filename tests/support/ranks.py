"""Ranks as threads of this process, joined by real gloo groups. They start far sooner than processes do."""

import functools
import threading
from collections import deque
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from msgspec.structs import replace

from mlaserve.kernels.ops import Ops
from mlaserve.models.mesh import Mesh, RankGroup
from mlaserve.server.config import make_config
from mlaserve.server.scheduler.scheduler import Scheduler
from mlaserve.server.worker import startup
from mlaserve.server.worker.devices import choose_ops
from support.engines import SMALL, Driver, poison
from support.graphs import capture_eager_graphs

CPU = torch.device("cpu")
_INTERPRETER = threading.Lock()
_SIZE_FLAGS = {"tp": "tensor_parallel_size", "dp": "data_parallel_size", "dcp": "decode_context_parallel_size"}


class Crew:
    def __init__(self, ranks):
        self.ranks, self.pool = ranks, ThreadPoolExecutor(ranks)

    def each(self, job):
        """job(rank) on all ranks at once. The first failure is raised without waiting for the ranks that it strands."""
        futures = [self.pool.submit(job, rank) for rank in range(self.ranks)]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]


@functools.cache
def _gloo_device(member):
    """Shared by all engines: a device's thread wakes 100 times a second, and a started rank is never collected."""
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")


class Threads(Crew):
    def __init__(self, layout, ordered=False):
        super().__init__(layout.world)
        store = dist.HashStore()

        def group(name, size, index):
            if size == 1:
                return RankGroup()
            options = dist.ProcessGroupGloo._Options()
            options._devices = [_gloo_device(index)]
            options._timeout, options._threads = timedelta(seconds=60), 1
            handle, kind = dist.ProcessGroup(store, index, size), dist.ProcessGroup.BackendType.GLOO
            handle._set_default_backend(kind)
            handle._register_backend(
                CPU, kind, dist.ProcessGroupGloo(dist.PrefixStore(name, store), index, size, options)
            )
            return RankGroup(size, index, handle, ordered)

        def mesh(rank):
            replica, member = divmod(rank, layout.tp)
            tp, dp = group(f"tp{replica}", layout.tp, member), group(f"dp{member}", layout.dp, replica)
            world = tp if layout.dp == 1 else dp if layout.tp == 1 else group("world", layout.world, rank)
            dcp = group(f"dcp{rank // layout.dcp}", layout.dcp, rank % layout.dcp)
            return Mesh(layout, tp, dp, world, dcp)

        self.meshes = self.each(mesh)


class ThreadEngine(Driver):
    """The real scheduler and runners of any layout, with short steps padded as for graphs. The caches start poisoned.

    `ops(rank)` replaces a rank's operations.
    """

    def __init__(self, folder, layout="tp1", ops=None, **flags):
        super().__init__()
        flags = SMALL | {"self_check": False} | layout_flags(layout) | flags
        self.config = config = make_config(model=str(folder), **flags)
        self.threads = Threads(config.layout, config.deterministic)
        self.runners = [
            startup.start(config, Path(folder), CPU, mesh, ops(rank) if ops else choose_ops(config, CPU))
            for rank, mesh in enumerate(self.threads.meshes)
        ]
        for runner in self.runners:
            capture_eager_graphs(runner)
            runner.limits = replace(runner.limits, token_buckets=runner.limits.token_buckets[:1])  # longer: eager
            poison(runner, "pages", slice(None))
        self.scheduler = Scheduler(config, self.runners[0].limits)
        self.flying, self.plans, self.overlap = deque(), [], True

    def send(self, submit):
        self.scheduler.submit(submit)

    def receive(self):
        while (self.overlap or not self.flying) and (plan := self.scheduler.plan()):
            self.plans.append(plan)
            self.flying.append(self.threads.each(lambda rank, plan=plan: self.runners[rank].launch(plan)))
        if self.flying:
            for runner, step in zip(self.runners, self.flying.popleft(), strict=True):
                if runner.model.mesh.tp.index == 0:
                    self.scheduler.update(runner.result(step))
        return self.scheduler.take_update()


def layout_flags(name):
    """From a name such as "dp2-tp4-a2a": "ep" is expert parallelism by all-gather, "a2a" by all-to-all."""
    flags = {}
    for word in name.split("-"):
        if word in ("ep", "a2a"):
            flags |= {"enable_expert_parallel": True} | ({"all2all_backend": "all_to_all"} if word == "a2a" else {})
        else:
            kind = word.rstrip("0123456789")
            flags[_SIZE_FLAGS[kind]] = int(word.removeprefix(kind))
    return flags


def interpreted_ops(*names):
    """The Triton kernels under the interpreter, which serves one thread at a time: those named, or all of them."""
    from support.interpreter import kernel_ops

    kernels = kernel_ops("sm90", processors=2)
    launch = kernels.runtime.launch

    def in_turn(*arguments, **constants):
        with _INTERPRETER:
            launch(*arguments, **constants)

    kernels.runtime.launch = in_turn
    ops = Ops() if names else kernels
    for name in names:
        setattr(ops, name, getattr(kernels, name))
    return ops
