"""Ranks that share one GPU and one process, for the kernels over peer memory. Nothing here crosses a link.

Streams that share one of the GPU's queues wait for each other, so set CUDA_DEVICE_MAX_CONNECTIONS=32.
"""

from collections.abc import Callable
from typing import Any

import torch

from mlaserve.kernels.gpu.peers.links import Links
from mlaserve.kernels.gpu.peers.memory import IpcMemory
from mlaserve.kernels.gpu.runtime import Runtime

Job = Callable[[Links], Any]


class Ranks:
    """`links[rank]` for each rank. A grid has at most `programs`, since all ranks' must fit on the one chip."""

    patience = 0.5  # seconds

    def __init__(
        self, runtime: Runtime, memory: IpcMemory, device: torch.device, ranks: int, nbytes: int, programs: int
    ) -> None:
        self.runtime = runtime
        self.memory = memory
        addresses = [memory.allocate(nbytes) for _ in range(ranks)]
        self.links = [Links(runtime, rank, addresses, nbytes, device) for rank in range(ranks)]
        for links in self.links:
            links.programs = programs
        self.restart()

    def restart(self, patience: float | None = None) -> None:
        for links in self.links:
            self.memory.zero(links.inbox, links.nbytes)
            links.restart(self.patience if patience is None else patience)

    @property
    def stalled(self) -> list[bool]:
        return [bool(links.stalled) for links in self.links]

    def close(self) -> None:
        for links in self.links:
            self.memory.free(links.inbox)


class Streams(Ranks):
    """Each rank replays a graph on a stream of its own."""

    def __init__(self, runtime: Runtime, ranks: int, nbytes: int, programs: int) -> None:
        super().__init__(runtime, IpcMemory(), torch.device("cuda"), ranks, nbytes, programs)
        self.streams = [torch.cuda.Stream() for _ in range(ranks)]
        self.graphs: list[torch.cuda.CUDAGraph] = []

    @property
    def stalled(self) -> list[bool]:
        torch.cuda.synchronize()
        return super().stalled

    def capture(self, job: Job) -> list[Any]:
        """Each rank's result. The job also runs twice with no patience: loading a kernel or a graph can block."""
        self.restart(0)
        self.graphs = [torch.cuda.CUDAGraph() for _ in self.links]
        results = []
        for links, stream, graph in zip(self.links, self.streams, self.graphs, strict=True):
            job(links)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                graph.capture_begin()
                results.append(job(links))
                graph.capture_end()
        self.replay()
        self.restart()
        return results

    def replay(self, times: int = 1) -> None:
        torch.cuda.synchronize()
        for _ in range(times):
            for graph, stream in zip(self.graphs, self.streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
        torch.cuda.synchronize()

    def each(self, job: Job) -> list[Any]:
        results = self.capture(job)
        self.replay()
        return results

    def delay(self) -> None:
        torch.cuda._sleep(100_000)
