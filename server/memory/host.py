"""How many blocks a replica keeps in host memory, and whether this machine has room for them."""

from pathlib import Path

import psutil

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import Limits, Pool
from mlaserve.server.memory.blocks import BlockFormat
from mlaserve.server.memory.sizing import GIB

_SNAPSHOT_SHARE = 4  # of a model with both kinds of state, snapshots get one part in so many
_NAMES_PER_PAGE = 4
_SPLIT_TOKENS = 2**18
_SPLIT_SNAPSHOTS = 32
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_blocks(config: EngineConfig, limits: Limits, formats: dict[Pool, BlockFormat]) -> dict[Pool, int]:
    """A split gets a size of its own unless one is given, and must hold the longest prompt on each of its sides."""
    sides = config.kv_transfer_config.sides if config.kv_transfer_config else 0
    context_pages = -(-limits.max_model_len // config.page_size)
    if sides and limits.state_slots == 1:
        raise ConfigError("--kv-transfer-config needs room for two state slots, to take snapshots; there is one")
    if not config.kv_offloading_size:
        pages = max(context_pages, min(limits.pages, _SPLIT_TOKENS // config.page_size))
        snapshots = min(limits.max_seqs, _SPLIT_SNAPSHOTS) if limits.state_slots else 0
        return {"pages": sides * pages, "state_slots": sides * snapshots}
    nbytes = int(config.kv_offloading_size * GIB)
    page = formats["pages"].stripe_bytes * config.tensor_parallel_size
    snapshot = formats["state_slots"].stripe_bytes * config.tensor_parallel_size
    snapshots = max(nbytes // (_SNAPSHOT_SHARE if page else 1) // snapshot, sides, 1) if snapshot else 0
    left = nbytes - snapshots * snapshot
    least = max(sides * context_pages, 1) * page
    if left < least:
        purpose = "the transfer of a whole context" if sides else "a prefix"
        raise ConfigError(
            f"--kv-offloading-size {config.kv_offloading_size:g} is in GiB, and too small: "
            f"it leaves {max(left, 0):,} bytes for pages, and {purpose} needs {max(least, 1):,}"
        )
    # Without paged state, pages only name the prefixes of snapshots.
    return {"pages": left // page if page else _NAMES_PER_PAGE * limits.pages, "state_slots": snapshots}


def check_host_memory(config: EngineConfig, bytes_per_rank: int) -> None:
    """Before any rank of the node has taken its part. Pinning too much would get the server killed without a word."""
    needed = len(config.ranks) * bytes_per_rank
    free = psutil.virtual_memory().available
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit))
    if needed > free:
        raise ConfigError(
            f"the KV cache in host memory needs {needed / GIB:.1f} GiB on this node, where {free / GIB:.1f} GiB are "
            "free. Give a smaller --kv-offloading-size, which counts for each data-parallel replica"
        )
