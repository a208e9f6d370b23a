"""The Triton kernels for tests: on the chip that EMULATE names, else on the GPU, else under Triton's interpreter.

The interpreter treats bfloat16 as integers, rounds to FP8 wrongly and has no scaled product, so those parts are
replaced here. Every load and store is also checked against the bounds of the kernel's arguments.
"""

import dataclasses
import functools
import os
import traceback

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.target import TARGETS, detect_target
from mlaserve.kernels.tuning import Tuning

EMULATED = os.environ.get("EMULATE")
GPU = torch.cuda.is_available() and not EMULATED
DEVICE = torch.device("cuda" if GPU else "cpu")
ARCHES = ["native", "generic"] if GPU or EMULATED else ["sm90", "gfx942", "gfx950", "generic"]

_TORCH = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
}
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def kernel_ops(arch="native", deterministic=False, rules=(), processors=6):
    """`arch` picks the launch parameters and the number formats; "generic" is the fallback's parameters.

    A GPU and an emulated chip always have their own. Without a GPU programs are slow, so the chip has few processors.
    """
    if GPU:
        target = detect_target(torch.device("cuda"))
    elif EMULATED:
        target = TARGETS[EMULATED]._replace(processors=processors)
    else:
        _patch_interpreter()
        target = TARGETS.get(arch, TARGETS["sm90"])._replace(processors=processors)
    runtime = Runtime(target, Tuning(target.arch, rules), deterministic)
    if arch == "generic":
        runtime.tuning.fall_back()
    return GpuOps(runtime)


def _convert(data, source, target, rounding=None):
    raw = torch.from_numpy(np.array(data).view(f"u{data.itemsize}" if data.itemsize == 1 else f"i{data.itemsize}"))
    values, dtype = raw.view(_TORCH[source]).float(), _TORCH[target]
    if dtype.itemsize == 1:  # the chips saturate
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype).view(_RAW[dtype.itemsize]).numpy().view(interpreter._get_np_dtype(target))


def _wide(handle):
    if handle.dtype.scalar not in _TORCH or handle.dtype.scalar == tl.float32:
        return handle
    return TensorHandle(_convert(handle.data, handle.dtype.scalar, tl.float32), tl.float32)


def _narrow(handle, dtype):
    return TensorHandle(_convert(handle.data.astype(np.float32), tl.float32, dtype), dtype)


def _mxfp4(pairs, scales):
    """[rows, columns / 2] bytes and [rows, columns / 32] exponents to float64."""
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    return sizes * np.repeat(np.where(scales == 255, np.nan, 2.0 ** (scales.astype(int) - 127)), 32, 1)


def _joins_two_arguments():
    """Whether this is the one load that takes some of a tile's columns from one argument and the rest from another."""
    return any(frame.f_code.co_name == "_load_tail" for frame, _ in traceback.walk_stack(None))


@functools.cache
def _patch_interpreter():
    builder = InterpreterBuilder
    cast, binary, load, store = (
        builder.cast_impl,
        builder.binary_op,
        builder.create_masked_load,
        builder.create_masked_store,
    )
    prepare, patch_language = GridExecutor._init_args_hst, interpreter._patch_lang
    patch_core, spans, patched = interpreter._patch_lang_core, [], set()

    def patch_core_further(language, scope):
        patch_core(language, scope)
        to_ir = tl.dtype.to_ir
        scope.set_attr(tl.dtype, "to_ir", lambda self, ir: self if self == tl.float8e4b8 else to_ir(self, ir))
        scope.set_attr(tl, "dot_scaled", dot_scaled)
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))

    def cast_impl(self, source, target):
        if tl.bfloat16 not in (source.dtype.scalar, target.scalar):
            return cast(self, source, target)
        return _narrow(_wide(source), target.scalar) if target.scalar in _TORCH else cast(self, _wide(source), target)

    def binary_op(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary(self, left, right, op)
        result = binary(self, _wide(left), _wide(right), op)
        return result if result.data.dtype == bool else _narrow(result, tl.bfloat16)

    def dot(self, a, b, total, *_):
        return TensorHandle(_wide(a).data @ _wide(b).data + total.data, tl.float32)

    def dot_scaled(a, a_scale, a_format, b, b_scale, b_format, total):
        assert a_format == b_format == "e2m1"
        product = _mxfp4(a.handle.data, a_scale.handle.data) @ _mxfp4(b.handle.data.T, b_scale.handle.data).T
        return tl.tensor(TensorHandle((product + total.handle.data).astype(np.float32), tl.float32), total.type)

    def within_an_argument(addresses):
        low, high = int(addresses.min()), int(addresses.max())
        return any(start <= low and high < end for start, end in spans)

    def check_bounds(pointers, mask):
        wanted = np.broadcast_to(mask.data.astype(bool), pointers.data.shape)
        used = pointers.data[wanted]
        if used.size and not within_an_argument(used):
            assert _joins_two_arguments(), "an access outside every argument"
            columns = zip(pointers.data.T, wanted.T, strict=True)
            assert all(within_an_argument(column[kept]) for column, kept in columns if kept.any())

    def checked_load(self, pointers, mask, *rest):
        check_bounds(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check_bounds(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def init_args(self, arguments, keywords):
        arguments, keywords = prepare(self, arguments, keywords)
        storages = [argument.untyped_storage() for argument in arguments if isinstance(argument, torch.Tensor)]
        spans[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        patched.clear()
        return arguments, keywords

    def call(self, *arguments, **keywords):
        """Patching the language anew for every call of a device function is most of the interpreter's time."""
        if (kind := self.fn.__module__.startswith("triton")) not in patched:
            patched.add(kind)
            patch_language(self.fn)
        return self.rewrite()(*arguments, **keywords)

    interpreter._convert_float, interpreter._patch_lang_core = _convert, patch_core_further
    builder.cast_impl, builder.binary_op, builder.create_dot = cast_impl, binary_op, dot
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.get_bf16 = lambda self, value: _narrow(TensorHandle(np.array([value], np.float32), tl.float32), tl.bfloat16)
    GridExecutor._init_args_hst, InterpretedFunction.__call__ = init_args, call
    shared = interpreter.interpreter_builder
    shared.options = dataclasses.replace(shared.options, sanitize_overflow=False)
