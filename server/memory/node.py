"""Whether this machine has the GPUs and the shared memory for its ranks."""

import shutil

import torch

from mlaserve.models.errors import ConfigError

_SHARED_MEMORY_PER_RANK = 64 * 2**20


def check_node(ranks: int) -> None:
    if (visible := torch.cuda.device_count()) < ranks:
        hint = "" if torch.version.cuda or torch.version.hip else "; this build of torch is for CPUs only"
        raise ConfigError(
            f"this node is to run {ranks} rank(s), one on each GPU, but {visible} GPU(s) are visible{hint}"
        )
    # NCCL and RCCL keep their connections in shared memory, and die of a bus error when it fills.
    needed = ranks * _SHARED_MEMORY_PER_RANK
    if ranks > 1 and (total := shutil.disk_usage("/dev/shm").total) < needed:
        raise ConfigError(
            f"/dev/shm has {total >> 20} MiB, and {ranks} ranks need at least {needed >> 20} MiB. "
            "Start the container with --shm-size=16g or --ipc=host"
        )
