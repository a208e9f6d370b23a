"""A launch, as the runtime and the chip's dispatcher do it: the arguments, then each wave's first registers."""

import math
import struct
from typing import NamedTuple

import numpy as np

from emulator import scheduler
from emulator.errors import Fault, Unsupported
from emulator.memory import GlobalMemory, Memory, Span
from emulator.races import RaceDetector
from emulator.waves import LANE, LANES, POISON, Waves

_BATCH_WAVES = 64  # more no longer fit a CPU's cache


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    waves_per_program: int
    lds_bytes: int
    arguments: list[bytes]  # all but the hidden ones
    spans: list[Span]  # the global memory that the kernel may touch

    @property
    def threads(self):
        return LANES * self.waves_per_program


def dispatch(code, launch, observers=(), wave_order="together"):
    descriptor = code.descriptor
    if not descriptor.keeps_denormals:
        raise Unsupported(f"{code.name} flushes denormals")
    arguments = _argument_block(code, launch)
    packet = _dispatch_packet(descriptor, launch)
    user_sgprs = _user_sgprs(descriptor, arguments, packet)
    global_memory = GlobalMemory([*launch.spans, *map(Span.of, (arguments, packet, code.image))])
    for observer in observers:
        observer.launch(code, launch)

    programs = math.prod(launch.grid)
    at_once = max(_BATCH_WAVES // launch.waves_per_program, 1)
    for first in range(0, programs, at_once):
        numbers = np.arange(first, min(first + at_once, programs))
        waves = _start_waves(code, launch, numbers, user_sgprs, global_memory)
        waves.memory.observers += [RaceDetector(waves.memory.lds), *observers]
        try:
            with np.errstate(all="ignore"):  # poison, and the lanes that EXEC masks, are computed too
                scheduler.run(code.instructions, code.entry, waves, waves.memory.observers, wave_order)
        except (Fault, Unsupported) as error:
            error.add_note(f"in {code.name} for {code.arch}, programs {first} to {numbers[-1]} of {launch.grid}")
            raise


def _start_waves(code, launch, numbers, user_sgprs, global_memory):
    """Those of the programs with these `numbers`, which count along axis 0 first."""
    descriptor = code.descriptor
    shape = len(numbers), launch.waves_per_program
    memory = Memory(global_memory, *shape, descriptor.lds_bytes + launch.lds_bytes, descriptor.scratch_bytes)
    waves = Waves(*shape, descriptor.vgprs, descriptor.agprs, memory, code.image.ctypes.data)
    waves.sgpr[: len(user_sgprs)] = user_sgprs[:, None, None]
    program_ids = np.unravel_index(numbers, launch.grid, order="F")
    for register, axis in enumerate(descriptor.program_id_axes, len(user_sgprs)):
        waves.sgpr[register] = program_ids[axis][waves.program]
    waves.vgpr[0] = LANES * waves.index + LANE
    return waves


def _argument_block(code, launch):
    explicit = [argument for argument in code.arguments if not argument.kind.startswith("hidden_")]
    values = dict(zip(explicit, launch.arguments, strict=True))
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": launch.lds_bytes}  # others are zero: no queue, no heap
    for axis, programs, threads in zip("xyz", launch.grid, (launch.threads, 1, 1), strict=True):
        hidden[f"hidden_block_count_{axis}"] = programs
        hidden[f"hidden_group_size_{axis}"] = threads
    block = np.zeros(-(-code.descriptor.argument_bytes // 64) * 64, np.uint8)  # wide loads pass the last argument
    for argument in code.arguments:
        value = values.get(argument) or hidden.get(argument.kind, 0).to_bytes(argument.size, "little")
        if len(value) != argument.size:
            raise Fault(f"{code.name} takes {argument}, and is given {len(value)} bytes")
        block[argument.offset : argument.offset + argument.size] = np.frombuffer(value, np.uint8)
    return block


def _dispatch_packet(descriptor, launch):
    """HSA's `hsa_kernel_dispatch_packet_t`, without its pointers. Its grid counts threads."""
    x, y, z = launch.grid
    group = struct.pack("<2xH3H2x", 3, launch.threads, 1, 1)
    grid = struct.pack("<3I", x * launch.threads, y, z)
    segments = struct.pack("<2I", descriptor.scratch_bytes, descriptor.lds_bytes + launch.lds_bytes)
    return np.frombuffer((group + grid + segments).ljust(64, b"\0"), np.uint8)


def _user_sgprs(descriptor, arguments, packet):
    """uint32: the values that the descriptor asks for, and then the preloaded arguments."""
    offered = [  # in the order of the bits of `descriptor.properties`
        bytes(16),  # the scratch buffer
        struct.pack("<Q", packet.ctypes.data),
        bytes(8),  # the queue
        struct.pack("<Q", arguments.ctypes.data),
        bytes(8),  # the dispatch's id
        bytes(8),  # flat scratch
        struct.pack("<I", descriptor.scratch_bytes),
    ]
    enabled = b"".join(value for bit, value in enumerate(offered) if descriptor.properties >> bit & 1)
    words = np.concatenate([np.frombuffer(enabled, np.uint32), arguments.view(np.uint32)[descriptor.preloaded_words]])
    return np.pad(words, (0, descriptor.user_sgprs - len(words)), constant_values=POISON)
