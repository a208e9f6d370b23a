"""Takes the place of Triton's HIP driver, so that unchanged kernels compile for an AMD chip and run on CPU tensors."""

import struct

import triton
from triton.backends.compiler import GPUTarget

from emulator.code_object import CodeObject
from emulator.dispatch import Launch, dispatch
from emulator.errors import Unsupported
from emulator.memory import Span
from emulator.waves import LANES

LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}
_MOST_THREADS = 1024
_SCALAR_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_NULL = bytes(8)


def install(arch):
    """Triton must have been imported without TRITON_INTERPRET."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter compiles nothing")
    driver = Driver(arch)
    triton.runtime.driver.set_active(driver)
    return driver


class Driver:
    def __init__(self, arch):
        if arch not in LDS_BYTES:
            raise ValueError(f"cannot emulate {arch!r}, only {' and '.join(LDS_BYTES)}")
        self.arch = arch
        self.observers = []
        self.wave_order = "together"  # a key of `scheduler.WAVE_ORDERS`
        self.launched = set()  # the kernels so far, each as "module.function"
        self.utils = self  # where Triton looks for the next three methods

    def load_binary(self, name, binary, shared, device):
        """(module, function, registers, spills, the most threads of a program)."""
        code = CodeObject(name, binary, self.arch)
        return code, code, code.descriptor.vgprs, code.descriptor.scratch_bytes // 4, _MOST_THREADS

    def unload_module(self, module):
        pass

    def get_device_properties(self, device):
        return {"max_shared_mem": LDS_BYTES[self.arch]}

    def get_current_device(self):
        return self.arch  # the key of Triton's in-memory caches

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("hip", self.arch, LANES)

    def launcher_cls(self, source, metadata):
        if getattr(metadata, "global_scratch_size", 0) or metadata.profile_scratch_size:
            raise Unsupported(f"{metadata.name} needs a scratch buffer from Triton")
        function = source.fn.fn

        def launcher(x, y, z, _stream, code, _packed_metadata, _launch_metadata, _enter_hook, _exit_hook, *values):
            launch = Launch((x, y, z), metadata.num_warps, metadata.shared, arguments=[], spans=[])
            _add_argument(launch, tuple(source.signature.values()), values)
            launch.arguments.extend([_NULL, _NULL])  # Triton's two scratch buffers
            self.launched.add(f"{function.__module__}.{function.__name__}")
            self.run(code, launch)

        return launcher

    def run(self, code, launch):
        dispatch(code, launch, self.observers, self.wave_order)


def _add_argument(launch, kind, value):
    """A pointer opens its tensor's whole storage to the kernel."""
    if isinstance(kind, tuple):
        for field_kind, field in zip(kind, value, strict=True):
            _add_argument(launch, field_kind, field)
    elif kind.startswith("*"):
        tensor = getattr(value, "base", value)  # of `triton.reinterpret`
        if tensor.device.type != "cpu":
            raise ValueError(f"the emulator takes CPU tensors, not one on {tensor.device}")
        storage = tensor.untyped_storage()
        launch.spans.append(Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        launch.arguments.append(struct.pack("<Q", value.data_ptr()))
    elif kind in _SCALAR_FORMATS:
        launch.arguments.append(struct.pack("<" + _SCALAR_FORMATS[kind], value))
    elif kind != "constexpr":
        raise Unsupported(f"an argument of type {kind}")
