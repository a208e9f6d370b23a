"""How a checkpoint's files reach host memory: `--safetensors-load-strategy`, with vLLM's names."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import psutil

logger = logging.getLogger(__name__)

Strategy = Literal["lazy", "eager", "prefetch"]

_NETWORK = ("nfs", "lustre", "cifs", "smb", "ceph", "gpfs", "beegfs", "wekafs", "panfs", "9p", "virtiofs", "fuse")
_LOCAL_FUSE = ("fuseblk", "fuse.fuse-overlayfs")
_PREFETCH_BYTES = 2**26  # in one system call


def choose_strategy(asked: Strategy | None, paths: Iterable[Path]) -> Strategy:
    """On network storage, each page fault in a mapped file is a round trip, so there the default is to prefetch."""
    if asked:
        logger.info("reading the weights with --safetensors-load-strategy %s", asked)
        return asked
    if kinds := _network_file_systems(paths):
        logger.info("the weights are on %s, so --safetensors-load-strategy defaults to prefetch", " and ".join(kinds))
        return "prefetch"
    return "lazy"


def _network_file_systems(paths: Iterable[Path]) -> list[str]:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kinds = set()
    for path in paths:  # resolved one by one, since a folder may hold links to another file system
        kinds.add(next((mounts[parent] for parent in path.resolve().parents if parent in mounts), ""))
    return sorted(kind for kind in kinds if kind.startswith(_NETWORK) and kind not in _LOCAL_FUSE)


def prefetch(path: Path) -> None:
    """Read a file into the page cache, from start to end, without copying it into this process.

    A node's ranks share that cache and take the files in one order. So the first to want a page fetches it, and the
    others find it there.
    """
    with path.open("rb") as file, open(os.devnull, "wb") as sink:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        offset = 0
        while sent := os.sendfile(sink.fileno(), file.fileno(), offset, _PREFETCH_BYTES):
            offset += sent
