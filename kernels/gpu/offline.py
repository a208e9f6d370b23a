"""Compiling for a chip that is not there: Triton asks its driver only for the target."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from mlaserve.kernels.target import Target


class _OfflineDriver:
    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_device(self) -> Any:
        return self._target.arch  # the key of Triton's in-memory caches, which so keeps the chips apart

    def get_current_stream(self, device: Any) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        arch = self._target.arch
        return GPUTarget("hip", arch, 64) if self._target.amd else GPUTarget("cuda", int(arch.removeprefix("sm")), 32)


def compile_for(target: Target) -> None:
    """From now on this process can call kernels, on meta tensors, only inside `Runtime.compiling(load=False)`."""
    triton.runtime.driver.set_active(_OfflineDriver(target))
