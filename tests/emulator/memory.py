"""Global memory, LDS and scratch. Every access passes through `Memory`, which checks its bounds and reports it."""

import bisect
import ctypes
import itertools
from typing import NamedTuple

import numpy as np

from emulator.errors import StrayAccess
from emulator.observers import Access
from emulator.waves import LANE, LANES, POISON


class Span(NamedTuple):
    start: int
    end: int

    @classmethod
    def of(cls, array):
        return cls(array.ctypes.data, array.ctypes.data + array.nbytes)


class Bytes:
    """Reads and writes a buffer in runs of bytes, at any alignment."""

    def __init__(self, buffer):
        self._buffer = buffer

    def _runs(self, size):
        return np.ndarray(len(self._buffer) - size + 1, f"V{size}", self._buffer, strides=(1,))

    def read(self, offsets, size):
        """uint8 [offsets, size]."""
        return self._runs(size)[offsets].view(np.uint8).reshape(-1, size)

    def write(self, offsets, data):
        size = data.shape[1]
        self._runs(size)[offsets] = np.ascontiguousarray(data).view(f"V{size}")[:, 0]


def selected(values, mask):
    """[lanes that take part, ...] of `values` [waves, lanes, ...]."""
    if values.shape[:2] != mask.shape:
        values = np.broadcast_to(values, mask.shape + values.shape[2:])
    return values.reshape(mask.size, *values.shape[2:]) if mask.all() else values[mask]


class GlobalMemory:
    """This process's own memory, of which only `spans` may be touched. So kernels work on CPU tensors in place."""

    def __init__(self, spans):
        self._spans = sorted(span for span in set(spans) if span.start < span.end)
        self._starts = [span.start for span in self._spans]
        self._ends = list(itertools.accumulate((span.end for span in self._spans), max))  # spans may overlap
        self._origin = self._starts[0]
        self.bytes = Bytes((ctypes.c_uint8 * (self._ends[-1] - self._origin)).from_address(self._origin))

    def locate(self, access, waves):
        """The offsets in `bytes` of the lanes that take part."""
        addresses = selected(access.addresses, access.mask)
        index = bisect.bisect_right(self._starts, addresses.min()) - 1
        if index < 0 or addresses.max() > self._ends[index] - access.size:  # not all in one tensor
            self._check_each(addresses, access)
        return addresses - self._origin

    def _check_each(self, addresses, access):
        index = np.searchsorted(self._starts, addresses, "right") - 1
        stray = (index < 0) | (addresses > np.array(self._ends)[index] - access.size)
        if stray.any():
            address = int(addresses[stray][0])
            nearest = min(self._spans, key=lambda span: max(span.start - address, address - span.end))
            raise StrayAccess(
                f"a global {access.action} of {access.size} bytes at offset {address - nearest.start} "
                f"of the nearest tensor, which has {nearest.end - nearest.start} bytes"
            )


class PrivateMemory:
    """`size` bytes of poison for each of `owners`. `owner_of(waves)` says whose they are for each lane."""

    def __init__(self, owners, size, owner_of):
        self.size = size
        self._stride = -(-size // 16) * 16
        self._owner_of = owner_of
        self.total_bytes = owners * self._stride
        self.bytes = Bytes(np.full(self.total_bytes // 4, POISON, np.uint32).view(np.uint8))

    def locate(self, access, waves):
        addresses = selected(access.addresses, access.mask)
        for address in (addresses.min(), addresses.max()):
            if not 0 <= address <= self.size - access.size:
                raise StrayAccess(
                    f"a {access.action} of {access.size} bytes at offset {address} "
                    f"of {access.space}, which has {self.size} bytes"
                )
        return self.offsets(access, self._owner_of(waves))

    def offsets(self, access, owners):
        return selected(access.addresses + owners * self._stride, access.mask)


class Memory:
    """What one batch of programs can address. An access is complete when its instruction is."""

    def __init__(self, global_memory, programs, waves_per_program, lds_bytes, scratch_bytes):
        lanes = programs * waves_per_program * LANES
        self.lds = PrivateMemory(programs, lds_bytes, lambda waves: waves.program)
        scratch = PrivateMemory(lanes, scratch_bytes, lambda waves: waves.number * LANES + LANE)
        self._spaces = {"global": global_memory, "lds": self.lds, "scratch": scratch}
        self.observers = []

    def _admit(self, access, waves):
        """(the space's bytes, the offsets in them of the lanes that take part)."""
        space = self._spaces[access.space]
        offsets = space.locate(access, waves)
        for observer in self.observers:
            observer.access(access, waves)
        return space.bytes, offsets

    def load(self, waves, space, addresses, mask, size):
        """uint8 [waves, lanes, size]; zero outside `mask`."""
        if not mask.any():
            return np.zeros((*mask.shape, size), np.uint8)
        contents, offsets = self._admit(Access(space, "load", addresses, mask, size), waves)
        if len(offsets) == mask.size:
            return contents.read(offsets, size).reshape(*mask.shape, size)
        data = np.zeros((*mask.shape, size), np.uint8)
        data[mask] = contents.read(offsets, size)
        return data

    def store(self, waves, space, addresses, mask, data):
        if mask.any():
            contents, offsets = self._admit(Access(space, "store", addresses, mask, data.shape[2], data), waves)
            contents.write(offsets, selected(data, mask))

    def atomic(self, waves, space, addresses, mask, combine, operands):
        """Lane after lane, memory becomes `combine(memory, operand)`. Returns what each lane found there."""
        found = np.zeros(mask.shape, operands.dtype)
        if not mask.any():
            return found
        size = operands.itemsize
        contents, offsets = self._admit(Access(space, "atomic", addresses, mask, size), waves)
        operands = selected(operands, mask)
        before = np.empty_like(operands)
        pending = np.arange(len(offsets))
        while len(pending):  # each round serves one lane at every address
            _, firsts = np.unique(offsets[pending], return_index=True)
            served = pending[firsts]
            before[served] = contents.read(offsets[served], size).view(operands.dtype)[:, 0]
            after = combine(before[served], operands[served])
            contents.write(offsets[served], after[:, None].view(np.uint8))
            pending = np.delete(pending, firsts)
        found[mask] = before
        return found
