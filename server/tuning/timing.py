"""The time of a GPU operation as a server meets it: replayed from a graph, with nothing of its own in the L2 cache."""

import statistics
from collections.abc import Callable

import torch

_EVICTED_BYTES = 2**29  # more than any chip's last-level cache


class Timer:
    def __init__(self) -> None:
        self._filler = torch.zeros(_EVICTED_BYTES // 4, dtype=torch.float32, device="cuda")
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the pool, whose memory each graph reuses

    def microseconds(self, call: Callable[[], object], repeats: int = 21) -> float:
        """The median. Reading the filler also keeps the device busy while the host queues the replay."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            call()
            graph.capture_begin(self._pool)
            try:
                call()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._latest = graph
        graph.replay()
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in spans:
            self._filler.max()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in spans) * 1e3
