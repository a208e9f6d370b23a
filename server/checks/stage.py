"""Made-up steps with what real ones have: pages all over the pool, cached keys, ragged lengths, sampling settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlaserve.models.cache import Allocation, Pool
from mlaserve.server.ipc.messages import Sampling
from mlaserve.server.ipc.wire import Admit, GraphShape, Plan, ReplicaPlan
from mlaserve.server.runner import dummy
from mlaserve.server.runner.runner import Runner

_ELEMENTS_AT_ONCE = 2**24
_FP8_DEVIATION = 48.0  # of made-up FP8 elements, which their scales undo


class Settings(NamedTuple):
    """How a made-up request samples."""

    sampling: dict[str, Any]
    history: tuple[int, ...] = ()  # a prompt of one token, then what was generated
    masked: bool = False


# Each is so strong that a kernel which ignored it would draw another token. Under the bias, token 0 beats token 1,
# and 1 all others, until a penalty or a ban takes 0 out.
_BIASED = {"logit_bias": {0: 1000.0, 1: 500.0}}
SETTINGS = (
    Settings({"temperature": 0.0}),
    Settings({"temperature": 0.05}),
    Settings({"temperature": 3.0, "top_k": 2}),
    Settings({"temperature": 2.0, "top_p": 0.02}),
    Settings({"temperature": 1.5, "min_p": 0.9}),
    Settings(_BIASED),
    Settings(_BIASED | {"repetition_penalty": 4.0}, history=(0,)),
    Settings(_BIASED | {"presence_penalty": 800.0}, history=(1, 0)),
    Settings(_BIASED | {"frequency_penalty": 400.0}, history=(1, 0, 0)),
    Settings(_BIASED | {"min_tokens": 2**30, "stop_token_ids": (0,)}),
    Settings({}, masked=True),
)
_PLAIN = Settings({})
_MASK_WORD = np.int32(0b10).tobytes()  # one token in 32


class Stage:
    """Owns the runner's pools and table until `clear`. Whatever a step has no business reading is NaN.

    With `preserve`, `clear` puts back what the pages and state slots held, for pools with cached prefixes.
    """

    def __init__(self, runner: Runner, preserve: bool = False) -> None:
        self._saved: list[tuple[Tensor, Tensor, Tensor]] | None = [] if preserve else None  # (tensor, places, bytes)
        self.runner = runner
        self.device = runner.model.device
        self._numbers = np.random.default_rng(0)
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._layers = [layer.index for layer in runner.model.active_layers + runner.model.draft_layers]
        self._used: dict[Pool, set[int]] = {"pages": set(), "state_slots": set()}

    def set(
        self,
        lengths: Sequence[int],
        chunks: Sequence[tuple[int, int]] = (),
        graph: GraphShape | None = None,
        settings: Sequence[Settings] = (),
    ) -> Plan:
        """Prepare a step of decode rows that have `lengths` cached tokens, and of (start, size) chunks.

        The first rows sample under `settings`.
        """
        runner = self.runner
        plan = dummy.dummy_plan(runner, len(lengths), chunks, graph=graph)
        cached = np.array([*lengths, *(start for start, _ in chunks)], np.int64)
        ends = cached + [*(0 for _ in lengths), *(count for _, count in chunks)] + 2 * runner.decode_len
        own = ReplicaPlan(chunks=plan.replicas[0].chunks, admits=[], masks=[], pages=self._place(cached, ends))
        table = runner.table.requests
        for row, slot in enumerate(self._place_states(len(cached))):
            chosen = settings[row] if row < len(settings) else _PLAIN
            sampling = Sampling(max_tokens=runner.limits.max_model_len - 1, **chosen.sampling)
            own.admits.append(Admit(row, 1, sampling, row, np.array(chosen.history, np.int32).tobytes(), slot))
            if chosen.masked:
                own.masks.append((row, _MASK_WORD * table.allowed.shape[1]))
        runner.table.apply(own)
        table.length[: len(lengths)] = torch.from_numpy(cached[: len(lengths)])
        table.pending[: len(lengths)] = torch.from_numpy(self._tokens(len(lengths), runner.decode_len))
        return plan

    def filling(self, shape: GraphShape, rows: int) -> tuple[int, list[tuple[int, int]]]:
        """For a mixed graph, up to `rows` decode rows and a chunk with a little context: most of the shape's tokens."""
        limits = self.runner.limits
        width = self.runner.decode_len
        rows = min(rows, limits.max_seqs - 1, (shape.size - 1) // width)
        start = min(3, limits.max_model_len - 2)
        return rows, [(start, min(max(shape.size - rows * width - 5, 1), limits.max_model_len - 1 - start))]

    def clear(self) -> None:
        for pool, used in self._used.items():
            places = torch.tensor(sorted(used), dtype=torch.long, device=self.device)
            for allocation in self.runner.pools.allocations(pool, self._layers):
                allocation.raw.index_fill_(0, places, 0)
        for tensor, places, saved in reversed(self._saved or ()):
            tensor[places] = saved
        table = self.runner.table
        table.host_pages[:] = 0
        for name in ("pages", "length", "pending", "integers", "floats"):
            getattr(table.requests, name).zero_()

    def _tokens(self, *shape: int) -> np.ndarray:
        return self._numbers.integers(self.runner.model.config.vocab_size, size=shape)

    def _place(self, cached: np.ndarray, ends: np.ndarray) -> bytes:
        """Give each row pages for `ends` tokens, the first `cached` of them with keys. Returns `ReplicaPlan.pages`.

        Pages come from both ends of the pool inwards, and a row takes them from its end backwards. So the first
        row writes to the highest address. A small pool's pages serve several rows.
        """
        limits = self.runner.limits
        size = self.runner.config.page_size
        counts = -(-np.minimum(ends, limits.max_model_len) // size)
        rows = np.repeat(np.arange(len(counts)), counts)
        places = counts[rows] - 1 - _counting(counts)
        turns = np.arange(len(rows)) % limits.pages
        pages = np.where(turns % 2, turns // 2, limits.pages - 1 - turns // 2)
        distinct, inverse = np.unique(pages, return_inverse=True)
        filled = np.zeros(len(distinct), np.int64)  # slots of each page
        np.maximum.at(filled, inverse, np.minimum(cached[rows] - places * size, size))
        pages_on_device = self._take("pages", distinct)
        # Under context parallelism every rank fills its turn of a round that has begun. A rank that is checked alone
        # takes its own entries for the others'.
        filled += -filled % self.runner.model.mesh.dcp.size
        entries: dict[int, Tensor] = {}  # those to fill, by the number in a page
        for allocation in self.runner.pools.allocations("pages", self._layers):
            allocation.raw.index_fill_(0, pages_on_device, _nan_byte(allocation))
            per_page = allocation.tensor.shape[1]
            if per_page not in entries:
                whole = filled * per_page // size
                places_in_pool = np.repeat(distinct * per_page, whole) + _counting(whole)
                entries[per_page] = torch.from_numpy(places_in_pool).to(self.device)
            self._randomize(allocation, allocation.tensor.flatten(0, 1), entries[per_page])
        return np.stack([rows, places, pages], 1).astype(np.int32).tobytes()

    def _place_states(self, rows: int) -> list[int]:
        """A state slot with something in it for each row, from the last one down."""
        count = self.runner.limits.state_slots
        if not count:
            return [0] * rows
        slots = count - 1 - np.arange(rows) % count
        places = self._take("state_slots", np.unique(slots))
        for allocation in self.runner.pools.allocations("state_slots", self._layers):
            self._randomize(allocation, allocation.tensor, places)
        return slots.tolist()

    def _take(self, pool: Pool, places: np.ndarray) -> Tensor:
        """Note that these pages or state slots are about to be overwritten. Returns them on the device."""
        self._used[pool].update(places.tolist())
        on_device = torch.from_numpy(places).to(self.device)
        if self._saved is not None:
            allocations = self.runner.pools.allocations(pool, self._layers)
            self._saved += ((allocation.raw, on_device, allocation.raw[on_device]) for allocation in allocations)
        return on_device

    def _randomize(self, allocation: Allocation, tensor: Tensor, places: Tensor) -> None:
        """With values that are about standard normal, once any scales are applied."""
        for part in places.split(max(_ELEMENTS_AT_ONCE // tensor[0].numel(), 1)) if len(places) else ():
            values = torch.randn(len(part), *tensor.shape[1:], generator=self._generator, device=self.device)
            if allocation.buffer.scales:
                values = (0.2 * values).exp() / _FP8_DEVIATION
            elif allocation.buffer.dtype == "fp8":
                values = values.clamp_(-4.5, 4.5).mul_(_FP8_DEVIATION)
            tensor.view(torch.uint8)[part] = values.to(tensor.dtype).view(torch.uint8)


def _counting(counts: np.ndarray) -> np.ndarray:
    """0 to count - 1, for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _nan_byte(allocation: Allocation) -> int:
    """All bits set is NaN in every float type but e4m3fnuz."""
    return 0x80 if allocation.tensor.dtype == torch.float8_e4m3fnuz else 0xFF
