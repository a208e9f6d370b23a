"""Device memory that other processes can map, from the HIP or CUDA runtime that torch has loaded.

Torch's allocator will not do: it has no uncached memory, and HIP cannot export its expandable segments.
"""

import ctypes
from pathlib import Path
from typing import Any

import psutil
import torch

HANDLE_BYTES = 64
_GRANULE = 2**21  # ROCm carves smaller blocks out of a larger one, and may then refuse to export them
_UNCACHED = 3  # hipDeviceMallocUncached
_LAZY_PEER_ACCESS = 1  # hipIpcMemLazyEnablePeerAccess, and the same for CUDA


class _Handle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * HANDLE_BYTES)]


class IpcMemory:
    """On the current device. Addresses are plain integers."""

    def __init__(self) -> None:
        self._prefix, name = ("hip", "libamdhip64") if torch.version.hip else ("cuda", "libcudart")
        paths = [mapped.path for mapped in psutil.Process().memory_maps() if Path(mapped.path).name.startswith(name)]
        if not paths:
            raise RuntimeError(f"torch has not loaded {name}")
        self._library = ctypes.CDLL(paths[0])

    def allocate(self, nbytes: int) -> int:
        address = ctypes.c_void_p()
        size = ctypes.c_size_t(-(-nbytes // _GRANULE) * _GRANULE)
        if torch.version.hip:  # a peer's store does not reach this GPU's L2 caches, so they must hold none of it
            self._call("ExtMallocWithFlags", ctypes.byref(address), size, _UNCACHED)
        else:
            self._call("Malloc", ctypes.byref(address), size)
        return address.value or 0

    def zero(self, address: int, nbytes: int) -> None:
        """After all earlier work on the device, and complete on return."""
        torch.cuda.synchronize()
        self._call("Memset", ctypes.c_void_p(address), 0, ctypes.c_size_t(nbytes))
        torch.cuda.synchronize()

    def export(self, address: int) -> bytes:
        handle = _Handle()
        self._call("IpcGetMemHandle", ctypes.byref(handle), ctypes.c_void_p(address))
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        """Another process's allocation."""
        address = ctypes.c_void_p()
        self._call("IpcOpenMemHandle", ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
        return address.value or 0

    def close(self, address: int) -> None:
        self._call("IpcCloseMemHandle", ctypes.c_void_p(address))

    def free(self, address: int) -> None:
        """Only once every other process has closed it."""
        self._call("Free", ctypes.c_void_p(address))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._library[self._prefix + name](*arguments):
            self._library[f"{self._prefix}GetLastError"]()  # or torch would take it for the error of its next launch
            describe = self._library[f"{self._prefix}GetErrorString"]
            describe.restype = ctypes.c_char_p
            raise RuntimeError(f"{self._prefix}{name} failed: {describe(status).decode()}")
