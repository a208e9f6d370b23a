"""Moving tiles between global memory, shared memory and registers."""

from functools import cache

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# The second names are those of Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_described = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.constexpr_function
def row_layout(warps, bits=16):
    """Each thread holds 16 bytes, and eight threads a row's 128."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def mma_layout(warps_down, warps_across, columns, depth=16):
    return gl.NVMMADistributedLayout([3, 0], [warps_down, warps_across], [16, columns // warps_across, depth])


@gluon.constexpr_function
def shared_layout(width, bits):
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits)


_host_layout = cache(lambda width, bits: shared_layout(width, bits))


def describe_rows(stack: Tensor, rows: int, width: int) -> TensorDescriptor:
    """For the copy engine: tiles of a contiguous stack of matrices, whose rows it counts through. Zeros lie beyond."""
    shape = [len(stack) * stack.shape[1], stack.shape[2]]
    layout = _host_layout(width, 8 * stack.element_size())
    return TensorDescriptor(stack, shape, [shape[1], 1], [rows, width], layout)


def describe_heads(heads: Tensor, rows: int, width: int) -> TensorDescriptor:
    """Likewise for [tokens, heads, columns], whose heads it takes for one long row, with any gaps between them."""
    shape = [len(heads), (heads.shape[1] - 1) * heads.stride(1) + heads.shape[2]]
    return TensorDescriptor(heads, shape, [heads.stride(0), 1], [rows, width], _host_layout(width, 16))


@gluon.jit
def shared_tiles(shape: gl.constexpr, dtype: gl.constexpr):
    """Room for one tile, or for a stack of them, that a matrix instruction can read."""
    return gl.allocate_shared_memory(dtype, shape, shared_layout(shape[len(shape) - 1], 16))


@gluon.jit
def row_numbers(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(1, row_layout(gl.num_warps())))


@gluon.jit
def _pointers(rows, WIDTH: gl.constexpr):
    return rows[:, None] + gl.arange(0, WIDTH, gl.SliceLayout(0, row_layout(gl.num_warps())))[None, :]


@gluon.jit
def fetch(tile, rows, present):
    """Start a copy from a pointer for each of `row_numbers`. Absent rows are not read, and become zeros."""
    copy_async(tile, _pointers(rows, tile.shape[1]), present[:, None])


@gluon.jit
def load_rows(rows, present, WIDTH: gl.constexpr):
    return gl.load(_pointers(rows, WIDTH), present[:, None], 0.0)


@gluon.jit
def store_rows(rows, present, values):
    values = gl.convert_layout(values.to(rows.dtype.element_ty), row_layout(gl.num_warps()))
    gl.store(_pointers(rows, values.shape[1]), values, present[:, None])
