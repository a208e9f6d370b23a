"""The form that a page or a snapshot has outside the GPUs: a block. It is the same under every parallel layout.

A block is the bytes of all layers' buffers, in the order of their declarations, as a single rank would hold them. Each
rank of a replica keeps one stripe of every block. So a latent that all ranks hold is kept once, and all their links to
the host share the work.

Which buffers tensor parallelism cuts follows from the declarations: those whose shape depends on it, along the axis
that does. The ranks' entries of that axis, end to end, must cover the whole evenly, as copies of KV heads do.
Under context parallelism the ranks take turns along a page's entries instead, which is declared.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mlaserve.models.config import LayerSpec, ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.state import ITEM_BYTES, Paged, StateLayout, StateSettings
from mlaserve.server.ipc.wire import POOLS, Pool

_ALIGNMENT = 64  # of a stripe, in bytes
_MOST_TP = 128


class Part(NamedTuple):
    """One buffer in a block: [outer, entries, inner bytes]."""

    outer: int
    entries: int
    inner: int
    own_entries: int | None = None  # those that a rank holds; None: every rank holds the same
    interleaved: bool = False  # neighbouring ranks take turns, entry by entry. Otherwise each has a run of them

    @property
    def nbytes(self) -> int:
        return self.outer * self.entries * self.inner


class BlockFormat(NamedTuple):
    parts: tuple[Part, ...]  # as `StatePools.allocations`
    tp: int

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def stripe_bytes(self) -> int:
        return -(-self.nbytes // (self.tp * _ALIGNMENT)) * _ALIGNMENT

    def stripe(self, rank: int) -> range:
        """The bytes of a block that this member of the replica keeps. The last members may have fewer, or none."""
        return range(min(rank * self.stripe_bytes, self.nbytes), min((rank + 1) * self.stripe_bytes, self.nbytes))


def block_formats(model: ModelConfig, settings: StateSettings) -> dict[Pool, BlockFormat]:
    parts: dict[Pool, list[Part]] = {pool: [] for pool in POOLS}
    for layer in model.all_layers(drafting=settings.drafts > 0):
        for pool, part in _parts(layer, settings):
            parts[pool].append(part)
    formats = {pool: BlockFormat(tuple(parts[pool]), settings.tp) for pool in POOLS}
    whole = model.state_layout(settings._replace(tp=1, dcp=1))
    assert (formats["pages"].nbytes, formats["state_slots"].nbytes) == (whole.page_bytes, whole.slot_bytes)
    return formats


class _Unit(NamedTuple):
    """One buffer of one page or state slot."""

    pool: Pool
    shape: tuple[int, ...]
    item_bytes: int
    ranks: int  # that take turns along the first axis


def _units(layer: LayerSpec, settings: StateSettings, tp: int) -> list[_Unit]:
    settings = settings._replace(tp=tp)
    layout = StateLayout((layer.state(settings),), settings)
    units: list[_Unit] = []
    for state in layout.owned():
        pool: Pool = "pages" if isinstance(state, Paged) else "state_slots"
        ranks = state.ranks if isinstance(state, Paged) else 1
        units += (_Unit(pool, layout.unit_shape(state, each), ITEM_BYTES[each.dtype], ranks) for each in state.buffers)
    return units


def _parts(layer: LayerSpec, settings: StateSettings) -> Iterator[tuple[Pool, Part]]:
    """All sizes are tried, because under some a rank has as many copies of KV heads as the model has KV heads."""
    mixer = layer.mixer
    others = [_units(layer, settings, tp) for tp in range(2, _MOST_TP + 1) if not mixer.tp_obstacle(tp, False)]
    for whole, own, *variants in zip(
        _units(layer, settings, 1), _units(layer, settings, settings.tp), *others, strict=True
    ):
        shape = whole.shape
        cut = {axis for unit in variants for axis, size in enumerate(unit.shape) if size != shape[axis]}
        if own.ranks > 1:
            assert not cut
            inner = math.prod(shape[1:]) * whole.item_bytes
            yield whole.pool, Part(1, shape[0] * own.ranks, inner, shape[0], interleaved=True)
            continue
        if not cut or settings.tp == 1:
            yield whole.pool, Part(1, 1, math.prod(shape) * whole.item_bytes)
            continue
        axis = cut.pop()
        if cut or own.shape[axis] * settings.tp % shape[axis]:
            raise ConfigError(f"the state of {type(mixer).__name__} is cut over ranks in a way that cannot be undone")
        inner = math.prod(shape[axis + 1 :]) * whole.item_bytes
        yield whole.pool, Part(math.prod(shape[:axis]), shape[axis], inner, own.shape[axis])
