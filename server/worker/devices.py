"""Picks a rank's device and kernels."""

import logging
import os
from pathlib import Path

import torch

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.rowwise import RowwiseOps
from mlaserve.kernels.target import Target, detect_target
from mlaserve.kernels.tuning import Tuning, read_tuning
from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig
from mlaserve.server.memory.node import check_node
from mlaserve.server.process.versions import check_gpu_libraries

logger = logging.getLogger(__name__)

_NUMA_BALANCING = Path("/proc/sys/kernel/numa_balancing")


def choose_device(config: EngineConfig, rank: int) -> torch.device:
    local = len(config.ranks)
    index = rank - config.first_rank
    built_for_gpu = torch.version.cuda or torch.version.hip
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        if config.device == "auto":
            logger.log(logging.WARNING if built_for_gpu else logging.INFO, "no GPU is visible; running on the CPU")
        if local > 1:
            torch.set_num_threads(max(torch.get_num_threads() // local, 1))
        return torch.device("cpu")
    check_node(local)
    if torch.version.hip and index == 0:
        _warn_of_numa_balancing()
    torch.cuda.set_device(index)
    torch.set_num_threads(min(torch.get_num_threads(), 4))
    return torch.device("cuda", index)


def _warn_of_numa_balancing() -> None:
    """A kernel that was built without it has no such file."""
    if _NUMA_BALANCING.exists() and _NUMA_BALANCING.read_text().strip() != "0":
        logger.warning(
            "automatic NUMA balancing is on, which AMD says makes its GPUs slower and less steady. "
            "Turn it off on the host: sudo sysctl kernel.numa_balancing=0"
        )


def default_tuning_file(arch: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlaserve" / f"tuning-{arch}.json"


def load_tuning(config: EngineConfig, arch: str) -> Tuning:
    path = Path(config.tuning_file or default_tuning_file(arch))
    if not config.tuning_file and not path.exists():
        return Tuning(arch)
    try:
        file = read_tuning(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot use the tuning file {path}: {error}") from error
    if file.arch != arch:
        raise ConfigError(f"the tuning file {path} is for {file.arch}, not for this {arch}")
    logger.info("using %d tuned launch parameters from %s", len(file.rules), path)
    return Tuning(arch, file.rules, f"the tuning file {path}")


def gpu_ops(config: EngineConfig, target: Target) -> Ops:
    try:
        import triton

        check_gpu_libraries(torch.__version__, triton.__version__)
        from mlaserve.kernels.gpu.ops import GpuOps
        from mlaserve.kernels.gpu.runtime import Runtime
    except ImportError as error:
        raise ConfigError(
            f"the GPU kernels need Triton 3.6 or newer, which a GPU build of torch brings: {error}"
        ) from error
    tuning = load_tuning(config, target.arch)
    return GpuOps(Runtime(target, tuning, config.deterministic, ConfigError, config.portable_kernels))


def choose_ops(config: EngineConfig, device: torch.device) -> Ops:
    if device.type == "cuda":
        return gpu_ops(config, detect_target(device))
    if config.tuning_file:
        logger.warning("--tuning-file has no effect on a CPU, which runs no Triton kernel")
    return RowwiseOps() if config.deterministic else Ops()
