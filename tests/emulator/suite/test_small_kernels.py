"""The emulator itself: small Triton kernels as machine code, against torch and against Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from emulator.observers import Counts

from mlaserve.kernels.gpu.miscompiles import find_miscompiles
from mlaserve.kernels.target import TARGETS
from support.interpreter import EMULATED

FP8 = TARGETS[EMULATED].fp8_dtype
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
TRITON_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
gfx950_only = pytest.mark.skipif(EMULATED != "gfx950", reason="only gfx950 has the MX instructions")


def assert_float32_close(actual, exact):
    """Each MFMA rounds its sum to float32 once."""
    assert (actual - exact).abs().max() <= 1e-6 * exact.abs().max()


@triton.jit
def _tile(base, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return base + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _dot(a, b, c, M: tl.constexpr, K: tl.constexpr):
    """c += a·bᵀ"""
    total = tl.load(_tile(c, M, M))
    total = tl.dot(tl.load(_tile(a, M, K)), tl.load(_tile(b, M, K)).T, total, input_precision="ieee")
    tl.store(_tile(c, M, M), total)


@pytest.mark.parametrize("mfma", [16, 32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.float16, torch.float32], ids=str)
def test_a_dot(dtype, mfma):
    a, b = torch.randn(2, 64, 128).to(dtype)
    c = torch.randn(64, 64)
    exact = c + a.double() @ b.double().T
    compiled = _dot[(1,)](a, b, c, 64, 128, matrix_instr_nonkdim=mfma)
    assert f"_f32_{mfma}x{mfma}x" in compiled.asm["amdgcn"]
    assert_float32_close(c, exact)


@triton.jit
def _scaled_dot(a, a_scales, b, b_scales, c, M: tl.constexpr, K: tl.constexpr, A_FORMAT: tl.constexpr):
    left = tl.load(_tile(a, M, K // 2 if A_FORMAT == "e2m1" else K))
    right = tl.load(_tile(b, M, K // 2)).T
    left_scales = tl.load(_tile(a_scales, M, K // 32))
    right_scales = tl.load(_tile(b_scales, M, K // 32))
    tl.store(_tile(c, M, M), tl.dot_scaled(left, left_scales, A_FORMAT, right, right_scales, "e2m1"))


def decode_mx(data, scales):
    if data.dtype == torch.uint8:  # two values, the first in the low bits
        data = FP4_VALUES[torch.stack([data & 15, data >> 4], 2).flatten(1).long()]
    return data.double() * scales.view(torch.float8_e8m0fnu).double().repeat_interleave(32, 1)


@gfx950_only
@pytest.mark.parametrize("mfma", [16, 32])
@pytest.mark.parametrize("a_format", ["e2m1", "e4m3"])
def test_a_scaled_dot(a_format, mfma):
    a, b = torch.randint(256, (2, 64, 128), dtype=torch.uint8)
    if a_format == "e4m3":
        a = torch.randn(64, 256).to(FP8)
    a_scales, b_scales = torch.randint(122, 132, (2, 64, 8), dtype=torch.uint8)
    c = torch.full((64, 64), torch.nan)
    compiled = _scaled_dot[(1,)](a, a_scales, b, b_scales, c, 64, 256, a_format, matrix_instr_nonkdim=mfma)
    assert f"v_mfma_scale_f32_{mfma}x{mfma}x" in compiled.asm["amdgcn"]
    assert_float32_close(c, decode_mx(a, a_scales) @ decode_mx(b, b_scales).T)


@pytest.mark.skipif(EMULATED != "gfx942", reason="only gfx942 has kpack")
@pytest.mark.parametrize(
    ("dtype", "depth", "kpack", "too_shallow"),
    [
        (torch.bfloat16, 16, 2, True),
        (torch.bfloat16, 16, 1, False),
        (torch.bfloat16, 32, 2, False),
        (FP8, 32, 2, True),
        (FP8, 64, 2, False),
    ],
)
def test_triton_3_6_halves_the_accumulator_of_a_shallow_dot(dtype, depth, kpack, too_shallow):
    """The rule that refuses such code has to fire exactly where running it gives a wrong result."""
    a, b = torch.randn(2, 16, depth).to(dtype)
    c = torch.full((16, 16), 100.0)
    compiled = _dot[(1,)](a, b, c, 16, depth, num_warps=1, matrix_instr_nonkdim=16, kpack=kpack)
    refused = bool(find_miscompiles(compiled.asm))
    assert_float32_close(c, (50 if refused else 100) + a.double() @ b.double().T)
    if TRITON_RELEASE == (3, 6):
        assert refused == too_shallow


@triton.jit
def _cast(source, target):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + offsets, tl.load(source + offsets).to(target.dtype.element_ty))


def cast(source, dtype):
    target = torch.zeros(len(source), dtype=dtype)
    _cast[(len(source) // 1024,)](source, target)
    return target


def test_casts_to_and_from_fp8_are_torchs_bit_for_bit():
    """Triton's saturate, and torch's do not."""
    every_bf16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().nan_to_num(0, 0, 0)
    most = torch.finfo(FP8).max
    assert cast(every_bf16, FP8).view(torch.uint8).equal(every_bf16.clamp(-most, most).to(FP8).view(torch.uint8))
    every_fp8 = torch.arange(256, dtype=torch.uint8).repeat(4).view(FP8)
    for dtype in (torch.float32, torch.bfloat16):
        torch.testing.assert_close(cast(every_fp8, dtype), every_fp8.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casts_of_random_bits_to_16_bits_are_torchs(dtype):
    source = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)
    source[::2] &= ~0xFFF  # ties
    source = source.view(torch.float32)
    torch.testing.assert_close(cast(source, dtype), source.to(dtype), rtol=0, atol=0, equal_nan=True)


@triton.jit
def _functions(x, y, out):
    offsets = tl.arange(0, 1024)
    a = tl.load(x + offsets)
    b = tl.load(y + offsets)
    results = tl.div_rn(a, b), tl.exp2(a), tl.log2(b), tl.sqrt_rn(b), tl.rsqrt(b), tl.floor(a), tl.fma(a, b, a)
    for row in tl.static_range(len(results)):
        tl.store(out + row * 1024 + offsets, results[row])


def test_float_functions():
    x = 5 * torch.randn(1024)
    y = (5 * torch.randn(1024)).exp()
    out = torch.full((7, 1024), torch.nan)
    _functions[(1,)](x, y, out)
    a = x.double()
    b = y.double()
    exact = torch.stack([a / b, a.exp2(), b.log2(), b.sqrt(), b.rsqrt(), a.floor(), a * b + a])
    torch.testing.assert_close(out, exact.float(), rtol=2**-23, atol=0)


@triton.jit
def _integers(x, out, totals, divisor):
    """Division, 64-bit products, a loop whose length differs between programs, scans, a sort and atomics."""
    program = tl.program_id(0)
    offsets = program * 512 + tl.arange(0, 512)
    values = tl.load(x + offsets)
    mixed = values.to(tl.int64)
    for step in range(program % 4):
        mixed = (mixed * 0x9E3779B97F4A7C1 + step) ^ (mixed >> 17)
    small = (values >> 8) & 63
    results = values // divisor, values % divisor, mixed, mixed // divisor, tl.cumsum(small, 0), tl.sort(values)
    for row in tl.static_range(len(results)):
        tl.store(out + offsets * 8 + row, results[row])
    tl.store(out + offsets * 8 + 6, tl.argmax(small, 0))
    tl.store(out + offsets * 8 + 7, tl.sum(small) * program)
    tl.atomic_add(totals + small, values & 255)


def run_integers():
    x = torch.randint(-(2**31), 2**31, (6 * 512,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    out = torch.zeros(len(x), 8, dtype=torch.int64)
    totals = torch.zeros(64, dtype=torch.int32)
    _integers[(6,)](x, out, totals, 1237)
    return out, totals


def test_integer_work_gives_what_tritons_interpreter_gives(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-P", __file__, tmp_path / "results"], env=environment, check=True)
    torch.testing.assert_close(run_integers(), torch.load(tmp_path / "results"), rtol=0, atol=0)


@triton.jit
def _center(x, out, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), values - tl.max(values))


def test_registers_that_spill():
    """128 values a lane, and 16 waves leave each lane 128 registers."""
    x = torch.randn(2**17)
    out = torch.full_like(x, torch.nan)
    compiled = _center[(1,)](x, out, len(x), num_warps=16)
    assert compiled.n_spills
    assert out.equal(x - x.max())


def test_an_observer_counts_instructions_and_bytes(driver, monkeypatch):
    counts = Counts()
    monkeypatch.setattr(driver, "observers", [counts])
    _dot[(1,)](*torch.randn(2, 64, 128).bfloat16(), torch.zeros(64, 64), 64, 128, matrix_instr_nonkdim=16)
    (mfma,) = (opcode for opcode in counts.instructions if "mfma" in opcode)
    depth = {"v_mfma_f32_16x16x16_bf16": 16, "v_mfma_f32_16x16x32_bf16": 32}[mfma]
    assert counts.launches == {"_dot": 1}
    assert counts.instructions[mfma] == 4 * 4 * 128 // depth
    assert counts.bytes["global", "store"] == 64 * 64 * 4
    assert counts.bytes["lds", "store"] >= 2 * 64 * 128 * 2


if __name__ == "__main__":  # under the interpreter
    torch.save(run_integers(), sys.argv[1])
