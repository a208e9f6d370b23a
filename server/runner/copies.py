"""A plan's copies of pages and state slots."""

from collections.abc import Iterator

import torch

from mlaserve.models.cache import StatePools
from mlaserve.server.ipc.wire import CLEAR, Copy
from mlaserve.server.runner.host import HostMemory
from mlaserve.server.runner.transfer import upload


def run_copies(copies: list[Copy], pools: StatePools, device: torch.device, host: HostMemory | None = None) -> None:
    """With the result of running them one by one, in a few launches for each tensor."""
    for batch in _independent(copies):
        if batch[0].route != "on_device":
            assert host
            (host.store if batch[0].route == "to_host" else host.load)(batch, pools)
            continue
        sources, targets = upload([[copy.source for copy in batch], [copy.target for copy in batch]], device)
        if batch[0].source == CLEAR:
            pools.clear(batch[0].pool, targets)
        else:
            pools.copy(batch[0].pool, sources, targets)


def _independent(copies: list[Copy]) -> Iterator[list[Copy]]:
    """Runs of copies of one sort, none of which reads or writes what an earlier one of the run wrote."""
    batch: list[Copy] = []
    written: set[int] = set()
    for copy in copies:
        alike = not batch or _sort(copy) == _sort(batch[0])
        if not alike or copy.target in written or (copy.route == "on_device" and copy.source in written):
            yield batch
            batch = []
            written = set()
        batch.append(copy)
        written.add(copy.target)
    if batch:
        yield batch


def _sort(copy: Copy) -> tuple[str, str, bool]:
    return copy.pool, copy.route, copy.source == CLEAR
