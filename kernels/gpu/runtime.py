"""What every kernel's host side needs: the chip, the launch parameters, and one way to launch."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NoReturn

import triton
import triton.language as tl
from torch import Tensor

from mlaserve.kernels import packing, types
from mlaserve.kernels.gpu.miscompiles import MiscompiledError, explain, find_miscompiles
from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import Tiles, Tuning, padded

_DETERMINISTIC_TOKENS = 512  # under --deterministic, every batch gets the tiles of this one


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Runtime:
    def __init__(
        self,
        target: Target,
        tuning: Tuning,
        deterministic: bool = False,
        user_error: type[Exception] = MiscompiledError,
        portable: bool = False,
    ) -> None:
        """`user_error` is raised where one of the user's own rules cannot run, or leads into a fault of the compiler.

        If `portable`, an NVIDIA GPU runs only the source that AMD's compile.
        """
        self.target = target
        self.tuning = tuning
        self.deterministic = deterministic
        self.ptx = not (target.amd or portable or triton.knobs.runtime.interpret)  # kernels may hold NVIDIA assembly
        self.hopper = self.ptx and target.arch == "sm90"  # whether those of the `hopper` package can run
        self.pdl = self.ptx and target.supports_pdl
        self._user_error = user_error
        self._pending: list[tuple[Any, Tiles]] | None = None
        self._inspected: set[str] = set()  # the hashes of the variants that hold no known fault

    def bucket(self, count: int) -> int:
        """All that a choice of kernel may know about a per-step count, so that warm-up can try every choice."""
        return _DETERMINISTIC_TOKENS if self.deterministic else padded(count)

    @property
    def only_compiles(self) -> bool:
        """Whether launches are inside `compiling`."""
        return self._pending is not None

    def new_indices(self, like: Tensor, *shape: int) -> Tensor:
        """For results that torch's own operations will index with, even while launches only compile."""
        return like.new_zeros(shape) if self.only_compiles else like.new_empty(shape)

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        tiles: Tiles,
        *arguments: Any,
        launch_next_early: bool = False,
        **constants: Any,
    ) -> None:
        """Only axis 0 of a grid may pass 65,535.

        The next launch starts once this one has its inputs, or at once under `launch_next_early`. So a GEMM can load
        its weights while several small kernels run ahead of it.
        """
        if 0 in grid:
            return
        constants.setdefault("enable_fp_fusion", True)  # the default only up to Triton 3.9
        if self.pdl:
            constants["launch_pdl"] = True
        compiled = kernel.run(
            *arguments,
            grid=grid,
            warmup=self.only_compiles,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            PDL=self.pdl * (1 + launch_next_early),
            **tiles.options,
            **constants,
        )
        if self._pending is not None:
            self._pending.append((compiled, tiles))
        elif self.target.amd and compiled is not None:  # the interpreter generates no code
            self._inspect(compiled, tiles)

    def refuse(self, tiles: Tiles, reason: str) -> NoReturn:
        """For a kernel that cannot run with the tiles that a rule gave it."""
        origin = self.tuning.origin(tiles)
        error = self._user_error if origin and origin.own else ValueError
        raise error(f"{reason}, but is picked by {origin or 'fixed tiles'}")

    def _inspect(self, compiled: Any, tiles: Tiles) -> None:
        """Raises if the variant's code holds a known fault of the compiler."""
        if compiled.hash in self._inspected:
            return
        if found := find_miscompiles(compiled.asm):
            origin = self.tuning.origin(tiles)
            error = self._user_error if origin and origin.own else MiscompiledError
            raise error(f"the kernel {compiled.name.lstrip('_')} {explain(found[0], origin)}")
        self._inspected.add(compiled.hash)

    @contextmanager
    def compiling(self, load: bool = True) -> Iterator[list[Any]]:
        """Inside, launches only compile, on several threads. Afterwards the list holds each variant once."""
        kernels: list[Any] = []
        self._pending = []
        try:
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
                with triton.AsyncCompileMode(pool, ignore_errors=True):  # or it stays active; `result` raises below
                    yield kernels
                built = [(k.result() if hasattr(k, "result") else k, t) for k, t in self._pending if k is not None]
                for kernel, tiles in built:
                    self._inspect(kernel, tiles)
                kernels += {kernel.hash: kernel for kernel, _ in built}.values()
                if load:  # building a launcher runs the C compiler, so do that in parallel too
                    launcher = triton.runtime.driver.active.launcher_cls
                    fresh = {str(kernel.src.signature): kernel for kernel in kernels if kernel.module is None}
                    list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), fresh.values()))
            for kernel in kernels if load else ():
                kernel._init_handles()
        finally:
            self._pending = None


# Triton's cache key leaves out constants that a kernel reads from another module, so they enter it through this one.
_CONSTANTS = tl.constexpr(
    repr([item for module in (types, packing) for item in vars(module).items() if isinstance(item[1], int | float)])
)


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """In every kernel. With overlapped launches, only weights and the like may be read before it."""
    tl.static_assert(_CONSTANTS != "")
    if PDL:
        early: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait; mov.u32 $0, 0;"
        late: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(early if PDL == 2 else late, "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def program_number(DIES: tl.constexpr):
    """The program's id on axis 0, permuted so that runs of four consecutive numbers share a die's cache."""
    number = tl.program_id(0)
    if DIES > 1:
        window: tl.constexpr = 4 * DIES
        offset = number % window
        moved = number - offset + offset % DIES * 4 + offset // DIES
        number = tl.where(number - offset + window <= tl.num_programs(0), moved, number)
    return number


@triton.jit
def dot(a, b, total=None):
    """Float32 operands are multiplied as such, not as TF32."""
    return tl.dot(a, b, total, input_precision="ieee") if a.dtype == tl.float32 else tl.dot(a, b, total)


@triton.jit
def load_columns(rows, present, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """[rows, PADDED] from a vector of row pointers; zero in absent rows and from column WIDTH on."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = present[:, None]
    if WIDTH < PADDED:
        mask = mask & (columns < WIDTH)
    return tl.load(rows[:, None] + columns, mask, 0.0)


@triton.jit
def store_columns(rows, present, values, WIDTH: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + columns, values, present[:, None] & (columns < WIDTH))


@triton.jit
def ordered_bits(x):
    """Float32 to int32, keeping the order. Applied to the result's bits, it gives the float's bits back."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
