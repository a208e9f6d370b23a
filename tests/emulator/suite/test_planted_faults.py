"""Faults planted in the server's own machine code and launches. Each test passes its check first without the fault."""

import re

import pytest
import torch
import triton
import triton.language as tl
from emulator.code_object import CodeObject
from emulator.errors import Race, StrayAccess
from emulator.observers import Observer

from mlaserve.kernels import packing
from mlaserve.kernels.samples import random_weight
from mlaserve.kernels.types import Activations
from support.compare import BF16, assert_rows_close
from support.interpreter import DEVICE, kernel_ops


def check_gemm():
    """Three tiles of rows, the last one ragged, and several steps along the columns."""
    ops = kernel_ops()
    stored = random_weight("fp8", (1, 144, 608), BF16, DEVICE)
    matrix = packing.decode(stored, 0)
    weight = ops.prepare(stored, BF16)
    x = torch.randn(3, 608 + 16, dtype=BF16)[:, :608]
    assert_rows_close(ops.matmul(Activations(x), weight), packing.fake_quantize(x, weight) @ matrix.T)


@pytest.fixture
def plant(driver, monkeypatch, poisoned):
    """`plant(change)`: from now on, the GEMM kernel runs as `change(code, launch)` returns them."""
    check_gemm()
    run = driver.run

    def planting(change):
        def changed_run(code, launch):
            if code.name == "_gemm":
                code, launch = change(code, launch)
            run(code, launch)

        monkeypatch.setattr(driver, "run", changed_run)

    return planting


def edited(code, edit):
    """A copy of `code` in which each instruction is `edit(text)`."""
    copy = CodeObject(code.name, code.binary, code.arch)
    lines = copy.instructions.lines
    lines.update({address: line._replace(text=edit(line.text)) for address, line in lines.items()})
    assert lines != code.instructions.lines, "the edit changes nothing"
    return copy


def test_a_transposed_tile(plant):
    def swap_factors(text):
        return re.sub(r"^(v_mfma\S+ \S+) (\S+) (\S+)", r"\1 \3 \2", text)

    plant(lambda code, launch: (edited(code, swap_factors), launch))
    with pytest.raises(AssertionError, match="relative error"):
        check_gemm()


def test_a_tile_for_more_waves_than_the_launch_has(plant):
    plant(lambda code, launch: (code, launch._replace(waves_per_program=launch.waves_per_program // 2)))
    with pytest.raises(AssertionError, match="relative error"):
        check_gemm()


def test_a_store_one_element_too_far(plant):
    def moved(text):
        if not re.match(r"(buffer|global)_store", text):
            return text
        offset = re.search(r" offset:(\d+)", text)
        return text.replace(offset[0], f" offset:{int(offset[1]) + 4}") if offset else f"{text} offset:4"

    plant(lambda code, launch: (edited(code, moved), launch))
    with pytest.raises(StrayAccess, match="a global store"):
        check_gemm()


def test_too_little_lds(plant):
    plant(lambda code, launch: (code, launch._replace(lds_bytes=launch.lds_bytes // 2)))
    with pytest.raises(StrayAccess, match="of lds"):
        check_gemm()


@pytest.mark.parametrize("wave_order", ["together", "descending"])
def test_a_product_without_its_barriers(plant, driver, monkeypatch, wave_order):
    monkeypatch.setattr(driver, "wave_order", wave_order)
    check_gemm()
    plant(lambda code, launch: (edited(code, lambda text: text.replace("s_barrier", "s_nop 0")), launch))
    with pytest.raises(Race, match="no barrier in between"):
        check_gemm()


class Barriers(Observer):
    def __init__(self):
        self.reached = set()

    def instruction(self, instruction, waves):
        if instruction.opcode == "s_barrier":
            self.reached.add(instruction.next_address - 4)


@triton.jit
def _running_sums(x, out, rounds):
    """Each round passes the waves' sums through the same LDS, so it needs a barrier before and one after writing."""
    offsets = tl.arange(0, 256)
    values = tl.load(x + offsets)
    for _ in range(rounds):
        values = tl.cumsum(values, 0) & 255
    tl.store(out + offsets, values)


def test_without_any_single_barrier_there_is_a_race_or_no_order_of_waves_matters(driver, monkeypatch):
    """The compiler may emit a barrier that nothing needs."""
    x = torch.randint(256, (256,), dtype=torch.int32)

    def check_sums(wave_order):
        monkeypatch.setattr(driver, "wave_order", wave_order)
        out = torch.zeros_like(x)
        _running_sums[(1,)](x, out, 3)
        assert out.long().equal(x.cumsum(0).cumsum(0).cumsum(0) & 255)

    barriers = Barriers()
    monkeypatch.setattr(driver, "observers", [barriers])
    check_sums("together")
    run = driver.run
    races = 0
    for address in sorted(barriers.reached):

        def without_it(code, launch, address=address):
            copy = CodeObject(code.name, code.binary, code.arch)
            copy.instructions.lines[address] = copy.instructions.lines[address]._replace(text="s_nop 0")
            run(copy, launch)

        monkeypatch.setattr(driver, "run", without_it)
        try:
            check_sums("together")
        except Race:
            races += 1
        else:
            check_sums("ascending")
            check_sums("descending")
    assert races >= 2


@triton.jit
def _swap_halves(x, BARRIER: tl.constexpr):
    offsets = tl.arange(0, 256)
    values = tl.load(x + offsets)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + (offsets ^ 128), values)


@pytest.mark.parametrize("wave_order", ["ascending", "descending"])
def test_a_missing_barrier_around_global_memory_shows_when_waves_take_turns(driver, monkeypatch, wave_order):
    monkeypatch.setattr(driver, "wave_order", wave_order)
    for barrier in (True, False):
        x = torch.arange(256.0)
        _swap_halves[(1,)](x, barrier)
        assert x.equal(torch.arange(256.0).roll(128)) == barrier


@triton.jit
def _sum(x, out, first, count):
    offsets = tl.arange(0, 256)
    tl.store(out, tl.sum(tl.load(x + first + offsets, offsets < count, 0)))


@pytest.mark.parametrize(("first", "count", "offset"), [(0, 101, 400), (-1, 100, -4)])
def test_a_load_of_one_element_outside_a_tensor(first, count, offset):
    x = torch.ones(100)
    out = torch.zeros(1)
    _sum[(1,)](x, out, 0, 100)
    assert out.item() == 100
    with pytest.raises(StrayAccess, match=f"at offset {offset} "):
        _sum[(1,)](x, out, first, count)
