"""Compiles kernel variants, reads what each takes from the chip, and judges that."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.cache import triton_key

from mlaserve.kernels.gpu.miscompiles import explain, find_miscompiles
from mlaserve.kernels.target import Target
from mlaserve.server.tuning.variants import Variant

_FP8_NAMES = {torch.float8_e4m3fn: "f8E4M3FN", torch.float8_e4m3fnuz: "f8E4M3FNUZ"}  # in Triton's IR
_FP8_INSTRUCTION = re.compile(r"fp8|f8f6f4|e4m3")
MOST_SECONDS = 120.0  # for one variant; some of the AMD passes take exponential time and memory in unrolled code


class ResourceReport(NamedTuple):
    faults: list[str]
    key: str = ""  # in Triton's cache; empty if the variant does not compile
    cached: bool = False
    shared: int = 0  # bytes of LDS
    registers: int = 0  # a thread's vector registers, accumulators included
    spills: int = 0  # 32-bit words a thread
    instructions: Sequence[str] = ()  # the matrix instructions
    loads: tuple[int, int] = (0, 0)  # on AMD, 16-byte loads through a buffer descriptor, and from 64-bit addresses


def build_all(variants: Sequence[Variant], target: Target, jobs: int = 0) -> Iterator[tuple[Variant, ResourceReport]]:
    """In the order in which they finish.

    Each gets a process, because half of a compilation is Python, and the other half may abort or never end. It is
    forked, because Triton's calls cannot be pickled.
    """
    triton_key()  # hashes the whole compiler, so do that once for all
    context = multiprocessing.get_context("fork")
    waiting = list(reversed(variants))
    running: dict[Any, tuple[Variant, Any]] = {}  # by the pipe that its report comes through
    try:
        while waiting or running:
            while waiting and len(running) < (jobs or len(os.sched_getaffinity(0))):
                reader, writer = context.Pipe(duplex=False)
                variant = waiting.pop()
                process = context.Process(target=_report_to, args=(writer, variant, target), daemon=True)
                process.start()
                writer.close()
                running[reader] = variant, process
            reader = wait(list(running))[0]  # type: ignore[assignment]
            variant, process = running.pop(reader)
            yield variant, _receive(reader, process)
    finally:
        for _, process in running.values():
            process.kill()


def _report_to(writer: Connection, variant: Variant, target: Target) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    writer.send(_build(variant, target))


def _receive(reader: Connection, process: Any) -> ResourceReport:
    with reader, contextlib.suppress(EOFError):
        report = reader.recv()
        process.join()
        return report
    process.join()
    if process.exitcode == -signal.SIGPROF:
        return ResourceReport([f"does not compile: the compiler was stopped after {MOST_SECONDS:g} s of CPU time"])
    return ResourceReport([f"does not compile: the compiler crashed with status {process.exitcode}"])


def _build(variant: Variant, target: Target) -> ResourceReport:
    hits: list[bool] = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    try:
        kernel = variant.build()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # the outer ones only quote the calling functions
            cause = cause.__cause__
        return ResourceReport([f"does not compile: {type(cause).__name__}: {str(cause).strip()[-600:]}"])
    registers, spills, instructions = _read_amd(kernel) if target.amd else _read_nvidia(kernel)
    report = ResourceReport(
        [], kernel.hash, all(hits), kernel.metadata.shared, registers, spills, sorted(set(instructions))
    )
    if target.amd:
        report = report._replace(loads=(_count_loads(kernel, "buffer"), _count_loads(kernel, "global")))
    return report._replace(faults=list(_faults(report, kernel, target, variant)))


def _read_amd(kernel: Any) -> tuple[int, int, list[str]]:
    code = kernel.asm["amdgcn"]
    registers, spills, scratch = (
        int(re.findall(rf"\.{name}:\s+(\d+)", code)[0])
        for name in ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
    )
    return registers, max(spills, scratch // 4), re.findall(r"^\s+v_(mfma\w+)", code, re.MULTILINE)


def _count_loads(kernel: Any, kind: str) -> int:
    return len(re.findall(rf"^\s+{kind}_load_dwordx4", kernel.asm["amdgcn"], re.MULTILINE))


def _read_nvidia(kernel: Any) -> tuple[int, int, list[str]]:
    binary = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    found = re.findall(r"\b(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.(\w+)\S*?\.f32\.(\w+)", kernel.asm["ptx"])
    return int(registers), int(stack) // 4, [".".join(parts) for parts in found]


def _faults(report: ResourceReport, kernel: Any, target: Target, variant: Variant) -> Iterator[str]:
    for found in find_miscompiles(kernel.asm):
        yield explain(found, variant.origin)
    if report.shared > target.shared_bytes:
        yield f"needs {report.shared:,} bytes of LDS, and {target.arch} has {target.shared_bytes:,}"
    if report.spills and variant.decode:
        yield f"spills {report.spills} registers in a decode step"

    lowered = kernel.asm["ttgir"]
    asked = kernel.asm.get("ttir", lowered)  # Gluon starts at the lower level
    products = re.findall(r"= tt\.dot .* : tensor<[\dx]+x(\w+)>", asked)  # each one's operand type
    # NVIDIA has no matrix instruction for true float32.
    expected = "tt.dot_scaled" in asked or any(target.amd or operand != "f32" for operand in products)
    if expected and (not report.instructions or re.search(r"= tt\.dot .* -> tensor<\w+, #blocked", lowered)):
        yield "has a product without matrix instructions"

    foreign = set(re.findall(r"f8E\dM\d\w*", asked)) - {_FP8_NAMES[target.fp8_dtype]}
    native = any(_FP8_INSTRUCTION.search(name) for name in report.instructions)
    if foreign or (not native and any(operand.startswith("f8") for operand in products)):
        yield f"emulates FP8, which {target.arch} has natively as {target.fp8_dtype}"
    if target.native_mxfp4 and "tt.dot_scaled" in asked and not native:
        yield f"emulates MXFP4, which {target.arch} has natively"
