"""Made-up steps with what real ones have: pages all over the pool, cached keys, ragged lengths, sampling settings."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlaserve.kernels.reference.cache import write_cache
from mlaserve.kernels.types import KVCache
from mlaserve.server.messages import Sampling
from mlaserve.server.wire import Admit, GroupPlan, Plan, Shape
from mlaserve.server.worker import rehearsal
from mlaserve.server.worker.runner import Runner

_SLOTS_AT_ONCE = 4096
_SAMPLINGS: list[dict] = [
    {"temperature": 0.0},
    {"temperature": 0.8, "top_p": 0.7, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {1: 2.0}},
    {"temperature": 1.3, "top_k": 5, "min_p": 0.05},
    {"temperature": 1.0},
]


class Stage:
    """Owns the runner's cache and table until `clear`. Whatever a step has no business reading is NaN."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.device = runner, runner.model.device
        self._numbers = np.random.default_rng(0)
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._used: dict[int, tuple[KVCache, set[int]]] = {}  # by the cache's address

    def set(self, lengths: Sequence[int], chunks: Sequence[tuple[int, int]] = (), graph: Shape | None = None) -> Plan:
        """Prepare a step of decode rows that have `lengths` cached tokens, and of (start, size) chunks."""
        runner, size = self.runner, self.runner.config.block_size
        limits, table = runner.limits, runner.table.requests
        plan = rehearsal.made_up_plan(runner, len(lengths), chunks, graph=graph)
        cached = np.array([*lengths, *(start for start, _ in chunks)], np.int64)
        ends = cached + [*(0 for _ in lengths), *(count for _, count in chunks)] + 2 * runner.width
        counts = -(-np.minimum(ends, limits.max_model_len) // size)
        rows, places = np.repeat(np.arange(len(counts)), counts), _counting(counts)
        # From both ends of the pool inwards, the very last page first. A small pool's pages serve several rows.
        turns = np.arange(len(rows)) % limits.pages
        pages = np.where(turns % 2, turns // 2, limits.pages - 1 - turns // 2)
        positions = _counting(cached)
        slots = pages[np.repeat(counts.cumsum() - counts, cached) + positions // size] * size + positions % size
        self._fill(np.unique(pages), np.unique(slots))

        history = self._tokens(4).astype(np.int32).tobytes()
        admits = [
            Admit(row, 1, Sampling(max_tokens=limits.max_model_len - 1, **settings), row, history * (len(settings) > 3))
            for row in range(len(counts))
            for settings in [_SAMPLINGS[(row + len(counts)) % len(_SAMPLINGS) if row in (0, len(counts) - 1) else 3]]
        ]
        entries = np.stack([rows, places, pages], 1).astype(np.int32).tobytes()
        runner.table.apply(GroupPlan(chunks=plan.groups[0].chunks, admits=admits, pages=entries))
        table.length[: len(lengths)] = torch.from_numpy(cached[: len(lengths)])
        table.pending[: len(lengths)] = torch.from_numpy(self._tokens(len(lengths), runner.width))
        return plan

    def filling(self, shape: Shape, rows: int) -> tuple[int, list[tuple[int, int]]]:
        """For a mixed graph, up to `rows` decode rows and a chunk with a little context: most of the shape's tokens."""
        limits, width = self.runner.limits, self.runner.width
        rows, start = min(rows, limits.max_seqs - 1, (shape.size - 1) // width), min(3, limits.max_model_len - 2)
        return rows, [(start, min(max(shape.size - rows * width - 5, 1), limits.max_model_len - 1 - start))]

    def clear(self) -> None:
        for cache, pages in self._used.values():
            _fill_pages(cache, torch.tensor(sorted(pages), dtype=torch.long, device=self.device), poison=False)
        table = self.runner.table
        table.host_pages[:] = 0
        for name in ("pages", "length", "pending", "integers", "floats"):
            getattr(table.requests, name).zero_()

    def _tokens(self, *shape: int) -> np.ndarray:
        return self._numbers.integers(self.runner.model.config.vocab_size, size=shape)

    def _fill(self, pages: np.ndarray, slots: np.ndarray) -> None:
        device_pages, device_slots = (torch.from_numpy(array).to(self.device) for array in (pages, slots))
        for cache in self.runner.caches:
            self._used.setdefault(cache.data.data_ptr(), (cache, set()))[1].update(pages.tolist())
            _fill_pages(cache, device_pages, poison=True)
            for part in device_slots.split(_SLOTS_AT_ONCE) if len(slots) else ():
                entries = torch.randn(len(part), *cache.data.shape[2:], generator=self._generator, device=self.device)
                write_cache(cache, part, *entries.tensor_split([cache.value_dim], 2))


def _counting(counts: np.ndarray) -> np.ndarray:
    """0 to count - 1, for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _fill_pages(cache: KVCache, pages: Tensor, poison: bool) -> None:
    """All bits set is NaN in every float type but e4m3fnuz."""
    for tensor in (cache.data, cache.scales):
        if tensor is not None:
            nan = 0x80 if tensor.dtype == torch.float8_e4m3fnuz else 0xFF
            tensor.view(torch.uint8).index_fill_(0, pages, nan if poison else 0)
