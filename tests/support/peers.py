"""Ranks that share memory inside one process, for the kernels over peer memory.

On a GPU a rank is a stream. Otherwise it is a thread, in the AMD emulator or in Triton's interpreter. The interpreter
serves one thread at a time, so there a rank makes way for the others whenever it polls in vain.
"""

import contextlib
import inspect
import os
import threading
import time
from unittest import mock

import pytest
import torch
import triton
from stream_ranks import Ranks, Streams
from triton.runtime import interpreter

from mlaserve.kernels.gpu.peers import links
from mlaserve.kernels.gpu.peers.memory import HANDLE_BYTES
from support.interpreter import DEVICE, EMULATED, GPU, kernel_ops
from support.ranks import Crew

POLL = 1e-6  # the seconds that `Links.restart` allows for one
# A dispatch's programs wait for each other, and the interpreter runs them one after the other.
DISPATCH_PROGRAMS = 3 if GPU or EMULATED else 1
_TURN = threading.Lock()


class HostMemory:
    """`IpcMemory` for threads. New memory is full of ones, and kernels may touch no other."""

    def __init__(self):
        self.blocks = {}

    def allocate(self, nbytes):
        block = torch.ones(nbytes // 4, dtype=torch.int32)
        self.blocks[block.data_ptr()] = block
        return block.data_ptr()

    def zero(self, address, nbytes):
        self.blocks[address][: nbytes // 4] = 0

    def export(self, address):
        return address.to_bytes(HANDLE_BYTES, "little")

    def open(self, handle):
        return int.from_bytes(handle, "little")

    def close(self, address):
        assert address in self.blocks

    def free(self, address):
        del self.blocks[address]

    def pause(self):
        """What a rank does under the interpreter while it makes way."""
        time.sleep(0.002)

    def spans(self):
        return [(address, address + block.nbytes) for address, block in list(self.blocks.items())]


@contextlib.contextmanager
def shared_memory():
    """Inside, several threads may launch kernels on this memory."""
    memory = HostMemory()
    with (_in_emulator if EMULATED else _in_interpreter)(memory):
        yield memory


@contextlib.contextmanager
def _in_emulator(memory):
    from emulator.memory import Span

    driver = triton.runtime.driver.active
    run = driver.run

    def run_with_inboxes(code, launch):
        run(code, launch._replace(spans=[*launch.spans, *(Span(*span) for span in memory.spans())]))

    with mock.patch.object(driver, "run", run_with_inboxes):
        yield


@contextlib.contextmanager
def _in_interpreter(memory):
    kernel_ops()
    executor, builder = interpreter.GridExecutor, interpreter.interpreter_builder
    prepare, execute = executor._init_args_hst, executor.__call__
    bounds = inspect.getclosurevars(prepare).nonlocals["spans"]

    def prepare_with_inboxes(self, arguments, keywords):
        prepared = prepare(self, arguments, keywords)
        bounds.extend(memory.spans())
        return prepared

    def in_turn(self, *arguments, **keywords):
        with _TURN:
            return execute(self, *arguments, **keywords)

    def make_way(self):
        own = builder.grid_idx, builder.grid_dim, list(bounds)
        _TURN.release()
        memory.pause()
        _TURN.acquire()
        builder.grid_idx, builder.grid_dim, bounds[:] = own

    # One patch of the language for all, or the first launch to end would undo it under the others.
    language = interpreter._patch_lang(links.judge.fn)
    try:
        with (
            mock.patch.object(executor, "_init_args_hst", prepare_with_inboxes),
            mock.patch.object(executor, "__call__", in_turn),
            mock.patch.object(interpreter.InterpreterBuilder, "create_barrier", make_way),
        ):
            yield
    finally:
        language.restore()


class Threads(Ranks):
    patience = 5000 * POLL

    def each(self, job):
        """job(links) on all ranks at once."""
        if EMULATED:
            with self.runtime.compiling():
                job(self.links[0])
        return Crew(len(self.links)).each(lambda rank: job(self.links[rank]))

    def delay(self):
        time.sleep(0.03)


@contextlib.contextmanager
def linked(ranks, nbytes=2**20, programs=2):
    runtime = kernel_ops().runtime
    if not GPU:
        with shared_memory() as memory:
            yield Threads(runtime, memory, DEVICE, ranks, nbytes, programs)
        return
    if ranks > 4 and int(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "8")) < 32:
        pytest.skip("so many streams need CUDA_DEVICE_MAX_CONNECTIONS=32")
    with contextlib.closing(Streams(runtime, ranks, nbytes, programs)) as streams:
        yield streams


class Clock:
    """Makes each call, and says that ours took `ours(function, tokens)` seconds and the library's one."""

    def __init__(self, ours=lambda function, tokens: 0.5, device=None):
        self.ours, self.device = ours, device

    def delay(self, cycles):
        self.device.delay(cycles) if self.device else time.sleep(cycles / 1e9)

    def seconds(self, call):
        self.device.seconds(call) if self.device else call()
        if not call.func.__module__.startswith(links.__package__):
            return 1.0
        return self.ours(call.func, len(next(x for x in call.args if torch.is_tensor(x))))
